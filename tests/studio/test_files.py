"""What the studio reads and writes, without a browser."""

import socket
from pathlib import Path

import pytest

from tests.studio_support import made_run
from trimtab.cli import main
from trimtab.core.errors import InputError
from trimtab.studio.draft import Draft
from trimtab.studio.run_index import Shelf

TEXT = "# Mine.\nmodel: org/small  # é\ndata: {train: rows.jsonl}\nreward: exact\n"


def test_runs_are_found_at_any_depth_but_not_within_a_run():
    for name in ("runs/a", "runs/sweep/b", "runs/a/inner", "runs/.hidden"):
        made_run(name)
    assert sorted(Shelf("runs").names()) == ["a", "sweep/b"]
    assert Shelf("nowhere").names() == []


@pytest.mark.parametrize("name", ["../other", "a/../../other", "/", "", ".studio", "a\0", "linked"])
def test_no_name_leads_out_of_the_runs_folder(name):
    made_run("runs/a")
    Path("runs/linked").symlink_to(made_run("other").absolute())
    with pytest.raises(InputError):
        Shelf("runs").folder(name)


@pytest.mark.parametrize("file", ["summary.json", "metrics.jsonl", "samples.jsonl", "recipe.yaml", "train.log"])
def test_a_file_that_links_out_of_the_runs_folder_is_not_read(file):
    (made_run("runs/a") / file).unlink(missing_ok=True)
    Path("runs/a", file).symlink_to(made_run("other").absolute() / file)
    assert f"{file} leads out of" in Shelf("runs").overview("a").problem
    with pytest.raises(InputError, match="leads out of"):
        Shelf("runs").follow("a")


def test_a_stored_recipe_is_not_trusted_with_code_or_with_rows_that_it_brings():
    made_run("runs/a", recipe="data: {train: samples.jsonl, eval: org/rows}\nreward: score.py:f\n")
    shelf, draft = Shelf("runs"), Draft()
    draft.open_stored("a", shelf.recipe("a"), shelf.code("a"))
    assert draft.untrusted == ["score.py:f", "any command in the rows of samples.jsonl"]
    assert draft.recipe.run.dir is None


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_saving_keeps_comments_and_line_ends(ending):
    Path("project").mkdir()
    (file := Path("project/mine.yaml").absolute()).write_bytes(TEXT.replace("\n", ending).encode("utf-8-sig"))
    (draft := Draft()).open_file(file)
    assert draft.recipe.data.train[0].path == str(file.with_name("rows.jsonl"))
    draft.set(("model",), "org/large")
    assert not draft.would_replace(file)
    draft.save(file)
    assert file.read_bytes() == TEXT.replace("small", "large").replace("\n", ending).encode()
    file.write_text("# Changed in another editor.")
    assert draft.would_replace(file)


def test_a_form_cannot_overwrite_yaml_that_is_half_typed():
    (draft := Draft()).write("model: [a")
    with pytest.raises(InputError, match="Mend it first"):
        draft.set(("model",), "b")
    assert (draft.text, "line 1" in draft.faults[0].text) == ("model: [a", True)


def test_bad_arguments_are_refused_by_name(capsys):
    made_run("run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {"--runs=run": "above it", "--port=70000": "no port", "gone.yaml": "gone.yaml: No such file"}
        for argument, words in (cases | {f"--port={taken.getsockname()[1]}": "in use"}).items():
            with pytest.raises(SystemExit, match="2"):
                main(["studio", argument])
            assert words in capsys.readouterr().err
