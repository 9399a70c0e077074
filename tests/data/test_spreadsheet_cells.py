"""Error cells and wrapped headers, as real spreadsheets have them."""

import logging
from pathlib import Path

import pytest

from tests.data.test_formats import workbook
from trimtab import InputError, Recipe
from trimtab.commands.init_columns import ColumnChoice, read_sample
from trimtab.job.inputs import scan_rows, scorer_for

ORDERS = [["prompt", "answer", "total"], ["a", "x", 1], ["b", "y", "#DIV/0!"], ["c", "#N/A", 3], ["d", "z", "=1+1"]]
SFT = {"algorithm": {"name": "sft"}}


def index_of(train, data=None, **keys):
    recipe = Recipe(model="any/model", data={"train": train, **(data or {})}, **keys)
    return scan_rows(recipe, scorer_for(recipe))[0].index


@pytest.mark.parametrize("keys", [{"reward": "exact"}, SFT, SFT | {"reward": "exact", "data": {"eval": 0.5}}])
def test_an_error_cell_drops_its_row_only_if_the_job_reads_it(keys):
    workbook(A=ORDERS)
    index = index_of("a.xlsx", **keys)
    assert index.dropped == {'the error #N/A in "answer"': 1}
    rows = [index[number] for number in range(len(index))]
    assert [row.conversations[0].text_prompt if "algorithm" in keys else row.prompt for row in rows] == ["a", "b", "d"]


@pytest.mark.parametrize(
    "keys",
    [
        {"reward": "own.py:by_name"},
        {"reward": "own.py:by_row"},
        {"reward": "exact", "data": {"map": "own.py:same"}},
        SFT | {"reward": "own.py:by_name", "data": {"eval": 0.5}},
    ],
)
def test_the_users_code_never_gets_an_error_cell(keys):
    Path("own.py").write_text("def by_name(completion, total): ...\ndef by_row(**row): ...\ndef same(row): return row")
    workbook(A=ORDERS[:3])
    assert index_of("a.xlsx", **keys).dropped == {'the error #DIV/0! in "total"': 1}


def test_a_column_that_the_map_does_not_need_can_be_ignored():
    workbook(A=ORDERS[:3])
    assert len(index_of("a.xlsx", {"map": lambda row: row, "ignore": ["Total"]}, reward="exact")) == 2


def test_an_errors_text_in_a_csv_file_is_kept_with_a_warning(caplog):
    Path("a.csv").write_text("prompt;answer;total\na;x;#REF!\nb;#N/A;1\nc;#DIV/0!;1\nd;N/A;1\n")
    with caplog.at_level(logging.WARNING):
        assert len(index_of("a.csv", reward="exact")) == 4
    (warning,) = caplog.messages
    assert 'line 3: "answer" is #N/A' in warning and "in 2 rows" in warning


def test_init_offers_the_columns_of_rows_with_error_cells():
    workbook(A=[ORDERS[0], ["a", "x", "#REF!"], ["b", "#N/A", "#REF!"]])
    sample = read_sample("a.xlsx")
    assert (sample.values("prompt"), sample.values("answer"), sample.values("total")) == (["a", "b"], ["x"], [])


def test_a_wrapped_header_is_named_with_spaces():
    header = ["Note\n(free text)", "Due\xa0date"]
    workbook(Clerks=[["Name", "Phone"], ["Ann", 1]], Orders=[["Log", "2024"], header, ["a", "x"]])
    columns = {"prompt": "note (free text)", "answer": "Due date"}
    assert index_of("a.xlsx", {"columns": columns}, reward="exact")[0].roles == {"prompt": "a", "answer": "x"}
    sample = read_sample("a.xlsx", list(columns.values()))
    assert sample.choose([columns["prompt"]], columns["answer"]) == ColumnChoice((header[0],), header[1])
    with pytest.raises(InputError, match=r"found: Note \(free text\), Due date"):
        index_of("a.xlsx", {"columns": columns | {"answer": "Due"}}, reward="exact")
