"""The studio's presets, previews and new recipes, against those of `trimtab init`."""

import json
from dataclasses import replace
from pathlib import Path

import openpyxl
import pytest

from tests.cli.test_commands import status_of
from tests.runs_support import write_rows
from trimtab.core.errors import DoesNotFitError, InputError
from trimtab.planner.presets import PRESETS, Preset
from trimtab.studio import tasks
from trimtab.studio.draft import RecipeDraft
from trimtab.studio.editor.new_recipe import NewRecipeAnswers, find_data_files, store_upload
from trimtab.studio.new_recipe_tasks import list_choices, review_new_recipe, show_first_row

TICKETS = [["Nr", "Subject", "Ticket body", "Team"]]
TICKETS += [
    [n, f"Order {n}", f"Please help me with the café order {n}", ["Billing", "Sales"][n % 2]] for n in range(12)
]
CSV = "".join(";".join(map(str, row)) + "\r\n" for row in TICKETS)


@pytest.fixture(autouse=True)
def _small_preset(monkeypatch):
    """As in the tests of init, whose traces then serve here too."""
    monkeypatch.setitem(PRESETS, "quick", Preset(600, (2, 2), epochs=1, eval_rows=2, rl=(2, 8), supervised=(2, 256)))


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save("t.xlsx")


def init(model, *options):
    assert status_of("init", "--yes", "--model", str(model), "--preset", "quick", "--machine", "cpu", *options) == 0
    return Path("recipe.yaml").read_text("utf-8")


@pytest.mark.parametrize(
    ("answers", "options"),
    [
        ({"data": "t.csv"}, ""),
        ({"data": "old.csv", "encoding": "cp1252", "system": ""}, "--encoding cp1252 --system="),
        (
            {"data": "t.xlsx", "sheet": "May", "prompt": "Subject", "suffix": "Nr", "reward": "none"},
            "--sheet May --prompt Subject --prompt Nr --answer Team --reward none",
        ),
    ],
)
def test_a_new_recipe_is_the_one_that_init_writes(tiny, answers, options):
    Path("t.csv").write_bytes(CSV.encode("utf-8-sig"))
    Path("old.csv").write_bytes(CSV.encode("cp1252"))
    workbook(April=[["a", "b"], [1, 2]], May=[["Tickets of May"], [], *TICKETS])
    text, review, _ = review_new_recipe(NewRecipeAnswers(model=str(tiny()), **answers), "quick", "cpu")
    assert text == init(tiny(), "--data", answers["data"], *options.split())
    assert "11 to train on, 1 held out" in review["Data"] and "demo" not in text


def test_a_file_that_needs_a_sheet_or_an_encoding_names_the_control_or_the_flag(tiny, capsys):
    workbook(April=TICKETS, May=TICKETS)
    Path("old.csv").write_bytes(CSV.encode("cp1252"))
    assert list_choices(NewRecipeAnswers(data="t.xlsx")).sheets == ["April", "May"]
    for data, control, flag in [("t.xlsx", "Sheet", "--sheet April"), ("old.csv", "Encoding", "--encoding cp1252")]:
        assert f"Choose it under {control}." in list_choices(NewRecipeAnswers(data=data)).problem
        assert status_of("init", "--yes", "--model", str(tiny()), "--data", data) == 2
        assert flag in capsys.readouterr().err


def test_a_wrong_answer_leaves_the_others_to_change(tiny):
    Path("t.csv").write_text(CSV, "utf-8")
    answers = NewRecipeAnswers(data="t.csv", model=str(tiny()))
    for change, words in [({"answer": "Ticket body"}, "chosen twice"), ({"prompt": ""}, "Choose other columns")]:
        choices = list_choices(replace(answers, **change))
        assert words in choices.problem and "--" not in choices.problem and choices.columns == TICKETS[0]
    with pytest.raises(InputError, match='Fill in "Length in tokens"'):
        show_first_row(replace(answers, reward="length"))
    row, unused, system = show_first_row(answers)
    assert next(text for text, is_learned in row[""] if is_learned).startswith("Billing")
    assert (unused, system.endswith("Billing, Sales")) == (["Nr", "Subject"], True)


def test_an_upload_replaces_no_file_and_stays_in_the_folder():
    names = [store_upload(name, content) for name, content in [("a.csv", b"1"), ("../a.csv", b"2"), ("a.csv", b"1")]]
    assert (names, Path("a.csv").read_bytes()) == (["a.csv", "a-2.csv", "a.csv"], b"1")
    with pytest.raises(InputError, match="ends in one of"):
        store_upload("score.py", b"")
    Path("model").mkdir()
    for name in ("model/config.json", "~$a.xlsx"):
        Path(name).touch()
    assert find_data_files() == ["a-2.csv", "a.csv"]


def test_a_preset_keeps_long_rows_as_init_does_and_dropped_rows_are_a_warning(tiny):
    write_rows("rows.jsonl", [{"prompt": f"Row {n}", "completion": "word " * (190 if n else 1)} for n in range(10)])
    model = tiny(max_position_embeddings=2048)
    expected = init(model, "--data", "rows.jsonl")
    (draft := RecipeDraft()).open_file(Path("recipe.yaml"))
    draft.apply_overrides(["data.max_tokens=64", "data.eval=null", "eval=null", "run.steps=9"])
    assert tasks.plan_draft(draft.text, draft.folder, "cpu")[2] == [
        "9 rows will be dropped for having more than 64 tokens (data.max_tokens)."
    ]
    draft.apply_overrides(["data.eval=0.1"])
    overrides, warnings = tasks.preset_for_draft(draft.text, draft.folder, "cpu", "quick")
    draft.apply_overrides(overrides)
    assert (draft.text, warnings) == (expected, [])
    assert draft.recipe.data.max_tokens > 256


@pytest.mark.slow
def test_a_preset_that_cannot_fit_is_refused():
    Path("large").mkdir()
    Path("large/config.json").write_text(
        json.dumps({"model_type": "llama", "intermediate_size": 2**17, "num_hidden_layers": 16})
    )
    write_rows("rows.jsonl", [{"text": "a"}] * 2)
    text = "model: ./large\ndata: {train: rows.jsonl}\nalgorithm: {name: sft}\n"
    with pytest.raises(DoesNotFitError, match=r"quick preset does not fit on .*3070.* The recipe is unchanged"):
        tasks.preset_for_draft(text, Path.cwd(), "rtx3070", "quick")


def test_a_preview_without_a_tokenizer_says_so(tiny):
    Path("bare").mkdir()
    Path("bare/config.json").write_bytes((tiny() / "config.json").read_bytes())
    with pytest.raises(InputError, match="bare has no tokenizer") as caught:
        tasks.preview_draft("model: ./bare\ndata: {train: demo:train}\nreward: json\n", Path.cwd())
    assert caught.value.key == "model"


@pytest.mark.parametrize(
    ("data", "key"),
    [
        ("{train: t.csv, columns: {prompt: Subjct}}", "data.columns.prompt"),
        ("{train: [demo:train, {path: t.csv, columns: {prompt: Subjct}}]}", "data.train.1.columns.prompt"),
    ],
)
def test_a_misspelt_column_is_found_beside_other_mistakes(data, key):
    Path("t.csv").write_text(CSV, "utf-8")
    (draft := RecipeDraft()).set_text(f"model: a/b\nbogus: 1\ndata: {data}\nreward: json\n")
    with pytest.raises(InputError, match="Subjct") as caught:
        tasks.check_draft_rows(draft.plannable_text, draft.folder)
    draft.set_plan_error(caught.value)
    assert [(m.key, m.removable) for m in draft.mistakes + draft.plan_mistakes] == [("bogus", True), (key, True)]
