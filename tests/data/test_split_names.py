"""Which files of a folder a source reads."""

import gzip
import json
from pathlib import Path

import pytest

from tests.data.test_folders import write
from trimtab import InputError, Recipe
from trimtab.data.readers.base import Skipped
from trimtab.data.sources import open_tables
from trimtab.recipe.changes import given_keys, inherit_stored_values, refused_changes
from trimtab.recipe.data import SourceConfig
from trimtab.recipe.stored import to_tree
from trimtab.runs.formats import migrate


def folder(*names):
    """Each file holds its own name."""
    for name in names:
        content = (json.dumps({"text": name}) if ".json" in name.lower() else name).encode()
        write({f"d/{name}": gzip.compress(content) if name.endswith(".gz") else content})


def texts(source, key="data.train"):
    tables = open_tables(source, key, (), accepts_text=True)
    return [row["text"] for table in tables for *_, row in table.scan() if not isinstance(row, Skipped)]


def read(key="data.train", path="d", **keys):
    return texts(SourceConfig(path=path, **keys), key)


@pytest.mark.parametrize(
    ("train", "held_out", "unread"),
    [
        (["train.jsonl"], ["test.jsonl"], ["validation.jsonl", "README.md"]),
        (["Quiz_Train.JSONL"], ["quiz_dev.json"], ["dataset_info.json"]),
        (["train.jsonl.gz"], ["test.jsonl.gz"], ["README.md"]),
        (["train.jsonl"], ["test.jsonl"], ["train.jsonl.gz", "train.xlsx", "prepare.py", "stats.json"]),
        (["quiz_train.json"], ["quiz_test.json"], ["notes.txt"]),
        (["contest.jsonl", "latest.jsonl"], ["test-1.jsonl", "test-2.jsonl"], []),
        (["code_eval_train.jsonl"], ["code_eval_test.jsonl"], []),
        (["data/train-00000-of-00001.jsonl"], ["data/test-00000-of-00001.jsonl"], ["README.md"]),
        (["train/a.jsonl", "train/unit_test.jsonl"], ["val/a.jsonl"], []),
        (["wiki.train.txt.gz"], ["wiki.test.txt"], ["wiki.valid.txt", "README.md"]),
    ],
)
def test_files_that_are_named_after_splits_are_splits(train, held_out, unread):
    folder(*train, *held_out, *unread)
    assert (read(), read("data.eval")) == (train, held_out)


def test_split_and_include_choose_among_the_splits():
    folder("train.jsonl", "test.jsonl", "val.jsonl", "more/a.jsonl")
    assert read(split="validation") == read("data.eval", split="val") == ["val.jsonl"]
    assert read(include="*.jsonl") == ["more/a.jsonl", "train.jsonl"]
    assert read(include="test*") == ["test.jsonl"]
    assert read(include=["train.jsonl", "val.jsonl"]) == ["train.jsonl", "val.jsonl"]
    assert read(split="all") == read(flat=True) == ["test.jsonl", "train.jsonl", "val.jsonl"]


def test_source_code_has_no_splits():
    folder("train.py", "test.py", "train_config.json", "data/a.jsonl")
    assert len(read()) == 4


@pytest.mark.parametrize(
    ("names", "key", "message"),
    [
        (["test.jsonl"], "data.train", r"has no train split \(found: test\)"),
        (["train.jsonl"], "data.eval", "has no test or validation split"),
        (["main/train.jsonl", "hard/train.jsonl"], "data.train", "several datasets: hard, main"),
        (["rows.jsonl", "prepare.py"], "data.train", r"both rows \(rows.jsonl\) and other files \(prepare.py\)"),
        (["quiz.csv", "notes.txt"], "data.train", r"both rows \(quiz.csv\)"),
        (["README.md", "train.tar.gz"], "data.train", "no text but its README or license, and train.tar.gz"),
    ],
)
def test_a_folder_with_no_clear_meaning_is_refused(names, key, message):
    folder(*names)
    with pytest.raises(InputError, match=message):
        read(key)


def test_text_files_in_other_encodings_are_read():
    write({"d/a.txt": "café\r\n".encode("utf-16"), "e/a.txt": "café\n".encode("cp1252")})
    assert read() == read(path="e/a.txt", encoding="cp1252") == ["café\n"]


def test_a_folder_from_save_to_disk_gives_its_rows():
    datasets = pytest.importorskip("datasets")
    splits = {name: datasets.Dataset.from_list([{"text": name}]) for name in ("test", "train")}
    datasets.DatasetDict(splits).save_to_disk("d")
    assert (read(), read("data.eval"), read(path="d/test")) == (["train"], ["test"], ["test"])
    (table,) = open_tables(SourceConfig(path="d"), "data.train", (), accepts_text=False)
    datasets.Dataset.from_list([{"text": "another row"}]).save_to_disk("d/train")
    with pytest.raises(InputError, match="changed during the run"):
        table.fetch(0)


def test_a_run_of_format_1_resumes_on_the_files_that_it_began_with():
    folder("train.jsonl", "test.jsonl", "more/a.jsonl")
    Path("a.tsv").write_text('text\tid\n"a\t1\nb"\t2\n')
    sections = {"data": {"train": ["d", "a.tsv"]}, "algorithm": {"name": "sft"}, "run": {"dir": "run"}}
    recipe = Recipe(model="a/b", tuning={"rank": 16}, **sections)
    summary, stored = {"format": 1}, to_tree(recipe)
    migrate(summary, stored)
    resumed = inherit_stored_values(recipe, stored, summary["given_keys"])
    assert not refused_changes(stored, resumed, given_keys(resumed))
    assert [texts(source) for source in resumed.data.train] == [["test.jsonl", "train.jsonl"], ["a\t1\nb"]]
