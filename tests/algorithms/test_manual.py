"""The pages on algorithms and options say what the schema does."""

import re
from pathlib import Path

import trimtab
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.recipe.fields import schema_keys

DOCS = Path(__file__).parents[2] / "docs"


def table_rows(page):
    lines = (DOCS / page).read_text(encoding="utf-8").splitlines()
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines if line.startswith("| `")]


def names(text):
    return re.findall(r"`(\w[\w.]*)`", text)


def test_each_of_the_63_options_is_mapped_once_and_to_keys_that_exist():
    rows, keys = table_rows("options.md"), {key for key, _ in schema_keys(trimtab.Recipe)}
    options = [name for row in rows for name in names(row[0])]
    assert len(options) == len(set(options)) == 63
    for _, here, note in rows:
        assert names(here) or (here in ("The planner chooses", "Export only", "None") and note)
        assert set(names(here + note)) <= keys


def test_the_table_of_keys_says_which_each_algorithm_uses():
    rows = [row for row in table_rows("algorithms.md") if "✓" in row]
    for column, name in enumerate(("grpo", "ppo", "distill", "sft", "dpo"), start=1):
        unticked = {key for row in rows if not row[column] for key in names(row[0])}
        assert unticked == set(AlgorithmConfig.model_construct(name=name).unused_keys())
