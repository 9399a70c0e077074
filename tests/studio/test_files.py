"""What the studio reads and writes, without a browser."""

import asyncio
import json
import socket
import sys
import time
from pathlib import Path

import pytest

from tests.studio_support import make_run
from trimtab.cli import main
from trimtab.core.errors import InputError, TrimtabError
from trimtab.job.defaults import with_answer_sampling
from trimtab.recipe.changes import given_keys
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.run_index import RunIndex
from trimtab.studio.worker import TaskWorker

TEXT = "# Mine.\nmodel: org/small  # é\ndata: {train: rows.jsonl}\nreward: exact\n"


def test_runs_are_found_at_any_depth_but_not_among_a_runs_own_files():
    for name in ("runs/a", "runs/sweep/b", "runs/a/inner", "runs/a/set-aside/1", "runs/.hidden"):
        make_run(name)
    assert sorted(RunIndex("runs").names()) == ["a", "a/inner", "sweep/b"]
    assert RunIndex("nowhere").names() == []


@pytest.mark.parametrize("name", ["../other", "a/../../other", "/", "", ".studio", "a\0", "linked"])
def test_no_name_leads_out_of_the_runs_folder(name):
    make_run("runs/a")
    Path("runs/linked").symlink_to(make_run("other").absolute())
    with pytest.raises(InputError):
        RunIndex("runs").folder(name)


@pytest.mark.parametrize("file", ["summary.json", "metrics.jsonl", "samples.jsonl", "recipe.yaml", "train.log"])
def test_a_file_that_links_out_of_the_runs_folder_is_not_read(file):
    (make_run("runs/a") / file).unlink(missing_ok=True)
    Path("runs/a", file).symlink_to(make_run("other").absolute() / file)
    assert f"{file} leads out of" in RunIndex("runs").overview("a").problem
    with pytest.raises(InputError, match="leads out of"):
        RunIndex("runs").tail("a")


def test_a_stored_recipe_is_not_trusted_with_code_or_with_rows_that_it_brings():
    make_run("runs/a", recipe="data: {train: samples.jsonl, eval: org/rows}\nreward: score.py:f\n")
    runs, draft = RunIndex("runs"), RecipeDraft()
    draft.open_stored("a", runs.stored_recipe("a"), runs.untrusted_code("a"))
    assert draft.untrusted == ["score.py:f", "any command in the rows of samples.jsonl"]
    assert draft.recipe.run.dir is None


@pytest.mark.parametrize("ending", ["\n", "\r\n"])
def test_saving_keeps_comments_and_line_ends(ending):
    Path("project").mkdir()
    (file := Path("project/mine.yaml").absolute()).write_bytes(TEXT.replace("\n", ending).encode("utf-8-sig"))
    (draft := RecipeDraft()).open_file(file)
    assert draft.recipe.data.train[0].path == str(file.with_name("rows.jsonl"))
    draft.set_value(("model",), "org/large")
    assert not draft.would_replace(file)
    draft.save(file)
    assert file.read_bytes() == TEXT.replace("small", "large").replace("\n", ending).encode()
    file.write_text("# Changed in another editor.")
    assert draft.would_replace(file)


def opened(text=TEXT):
    (file := Path("mine.yaml").absolute()).write_text(text, "utf-8")
    (draft := RecipeDraft()).open_file(file)
    return draft, file


def test_a_field_that_is_cleared_and_filled_again_stays_in_its_place():
    text = "model: a/b\nrun:\n  seed: 1\n  # Enough.\n  steps: 5  # so far\n  keep: 3\ndata: {train: a/b}\n"
    draft, _ = opened(text)
    for key in ("steps", "seed"):
        draft.set_value(("run", key), None)
    assert draft.tree["run"] == {"keep": "3"} and "# Enough.\n  # steps: 5  # so far\n" in draft.text
    for key, value in {"steps": "7", "seed": "2"}.items():
        draft.set_value(("run", key), value)
    assert draft.text == text.replace("5", "7").replace("1", "2")


def test_an_override_removes_the_key_that_it_replaces():
    draft, _ = opened(TEXT + "run: {epochs: 2}\n")
    draft.apply_overrides(["run.steps=5", "resources.workers=null"])
    assert draft.text.startswith(TEXT + "run: {steps: 5}\n") and "null" not in draft.text


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_files_mode(mode):
    draft, file = opened()
    file.chmod(mode)
    draft.set_value(("model",), "org/large")
    draft.save(file)
    assert (file.stat().st_mode & 0o777, "large" in file.read_text("utf-8")) == (mode, True)


def test_a_name_that_ends_in_json_gets_json_with_the_same_meaning():
    draft, file = opened(TEXT + "run: {dir: 1.10, keep: '3'}\noptimizer: {lr: .5}\nchat: {system: '007'}\n")
    draft.save(draft.path_to_save("x.json"))
    assert json.loads(Path("x.json").read_text())["optimizer"] == {"lr": 0.5}
    assert Recipe.load("x.json") == Recipe.load(file)
    assert draft.is_saved and draft.text == Path("x.json").read_text()


def test_a_change_on_disk_is_followed_unless_it_would_lose_an_edit():
    draft, file = opened()
    file.write_text("model: org/other\n")
    draft.follow_file()
    assert (draft.text, draft.is_saved) == ("model: org/other\n", True)
    draft.set_value(("model",), "org/typed")
    file.write_text("model: org/third\n")
    draft.follow_file()
    assert (draft.text, draft.would_replace(file)) == ("model: org/typed\n", True)
    assert "changed on disk" in draft.file_problem


@pytest.mark.parametrize("damage", [Path.unlink, lambda file: file.write_bytes(b"caf\xe9 au lait")])
def test_a_file_that_is_damaged_or_deleted_can_be_saved_again(damage):
    draft, file = opened()
    damage(file)
    draft.follow_file()
    assert (draft.text, draft.is_saved, "can no longer be read" in draft.file_problem) == (TEXT, False, True)
    draft.save(file)
    assert draft.is_saved and file.read_text("utf-8") == TEXT


def test_a_form_cannot_overwrite_yaml_that_is_half_typed():
    (draft := RecipeDraft()).set_text("model: [a")
    with pytest.raises(InputError, match="Fix it first"):
        draft.set_value(("model",), "b")
    assert (draft.text, "line 1" in draft.mistakes[0].place) == ("model: [a", True)


def test_an_error_from_planning_reaches_the_form_with_its_key():
    draft, worker = RecipeDraft(), TaskWorker()
    text = TEXT.replace("exact", "[exact, absent.py:f]").replace("rows.jsonl", "demo:train")
    try:
        with pytest.raises(TrimtabError) as caught:
            asyncio.run(worker.call("plan_draft", text, Path.cwd(), "cpu"))
    finally:
        worker.kill()
    draft.set_plan_error(caught.value)
    (mistake,) = draft.plan_mistakes
    assert (mistake.path, "absent.py" in mistake.problem) == (("reward",), True)
    assert mistake.remedy == "A path in a recipe is relative to the recipe."


def test_a_start_that_crashes_shows_its_exit_status_and_its_output(monkeypatch):
    monkeypatch.setattr("trimtab.studio.launcher._TRIMTAB", [sys.executable, "-S", "-c", "raise KeyError('lost')"])
    runs = RunIndex("runs")
    runs.launcher.train("a", Path("a.yaml"), runs.folder("a"))
    while runs.launcher.holder("a"):
        time.sleep(0.01)
    overview = runs.overview("a")
    assert overview.state == "failed"
    assert overview.problem.startswith("The process exited with status 1.")
    assert overview.problem.endswith("KeyError: 'lost'")


def test_bad_arguments_are_refused_by_name(capsys):
    make_run("run")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        cases = {"--runs=run": "above it", "--port=70000": "not a valid port", "gone.yaml": "gone.yaml: No such file"}
        for argument, words in (cases | {f"--port={taken.getsockname()[1]}": "in use"}).items():
            with pytest.raises(SystemExit, match="2"):
                main(["studio", argument])
            assert words in capsys.readouterr().err


SCORED_SFT = "model: a/b\ndata: {train: rows.csv, eval: 0.1}\nreward: exact\nalgorithm: {name: sft}\n"


@pytest.mark.parametrize(
    "text",
    [
        SCORED_SFT,
        SCORED_SFT + "sampling: {temperature: 1}",
        TEXT + "algorithm: {name: grpo, resample: {}}",
        TEXT + "algorithm: {name: dapo, resample: null}\nenv: {tools: [python]}",
        "model: a/b\ndata: {train: [{path: a.csv, columns: {system: null}, reward: {use: regex, args: {a: []}}}]}",
    ],
)
def test_start_trains_the_recipe_that_the_terminal_would(text):
    Path("mine.yaml").write_text(text)
    (draft := RecipeDraft()).open_file(Path("mine.yaml"))
    written = RunIndex("runs").launcher.write_recipe("a", draft.require_recipe())
    started, typed = (Recipe.load(file, "run.dir=runs/a") for file in (written, "mine.yaml"))
    assert to_tree(with_answer_sampling(started, 10)) == to_tree(with_answer_sampling(typed, 10))
    assert given_keys(started) == given_keys(typed)


def test_a_copy_of_an_sft_run_decodes_as_the_run_did():
    Path("mine.yaml").write_text(SCORED_SFT + "sampling: {temperature: 1, max_new_tokens: 256}")
    run = Recipe.load("mine.yaml")
    (draft := RecipeDraft()).open_stored("a", to_tree(run), [])
    assert with_answer_sampling(draft.require_recipe(), 10).sampling.model_dump() == run.sampling.model_dump()
