import csv
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from datetime import date
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.export.saved_run_support import make_run, status_of
from tests.images_support import noise, saved
from tests.inference.greedy_support import greedy_answers
from tests.runs_support import write_rows
from trimtab.data.readers.base import ReadOptions
from trimtab.data.readers.csv import CsvFile
from trimtab.inference import answers
from trimtab.inference.model import InferenceModel
from trimtab.inference.output_file import OutputFile, claim_output
from trimtab.sampler.engine import BuiltinSampler

PROMPTS = ["One", "A much longer second prompt", "Three", "One", "Five?"]
ROWS = [{"n": number, "Review": text} for number, text in enumerate(PROMPTS)]
RECIPE = {"data": {"columns": {"prompt": "Review", "completion": "Mood"}}, "chat": {"system": "Be brief."}}


@pytest.fixture
def stock(tiny):
    write_rows("in.jsonl", ROWS)
    return make_run(tiny(), steps=(1, 2), recipe=RECIPE | {"sampling": {"max_new_tokens": 6}}, size=0.2)


@pytest.fixture
def generate(stock, capsys):
    def run(*options, data="in.jsonl", out="out.jsonl", model="run"):
        capsys.readouterr()
        status = status_of("generate", model, "--data", data, "--out", out, *options)
        return status, "".join(capsys.readouterr())

    return run


def read(name="out.jsonl"):
    if name.endswith(".parquet"):
        return pq.read_table(name).to_pylist()
    with Path(name).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if name.endswith(".csv") else map(json.loads, file))


def interrupt_after(monkeypatch, count):
    """Stop the job, as Ctrl-C would, once it has saved this many answers. Return the numbers of the rows it saves."""
    add, numbers = OutputFile.add, []

    def adding(self, number, answer):
        add(self, number, answer)
        numbers.append(number)
        if len(numbers) == count:
            raise KeyboardInterrupt

    monkeypatch.setattr(OutputFile, "add", adding)
    monkeypatch.setattr("trimtab.inference.output_file._SYNC_SECONDS", -1)
    return numbers


def test_rows_keep_their_order_and_columns_and_get_the_greedy_answer(tiny, stock, generate, monkeypatch):
    monkeypatch.setattr(answers, "_WINDOW_BATCHES", 2)
    monkeypatch.setattr(answers, "_SHORT_SEQUENCE_TOKENS", 64)
    status, text = generate("resources.parallel_episodes=2")
    expected = greedy_answers(stock, tiny(), PROMPTS, "Be brief.")
    assert len(set(expected)) > 2
    assert status == 0
    assert read() == [row | {"completion": a, "finish_reason": "length"} for row, a in zip(ROWS, expected, strict=True)]
    assert "5 completions stopped at sampling.max_new_tokens" in text
    monkeypatch.delattr(InferenceModel, "load")
    assert generate() == (0, "out.jsonl is complete already, with 5 rows.\n")


def test_a_sources_own_column_is_found_below_a_title_which_is_mentioned_once(tiny, generate):
    sources = [{"path": f"/gone/{name}.csv", "columns": {"prompt": name}} for name in ("Review", "Ticket")]
    make_run(tiny(), "mixed", recipe={"data": {"train": sources}, "sampling": {"max_new_tokens": 2}})
    Path("in.csv").write_text("Open tickets\n\nTicket,n\nOne,1\n")
    status, shown = generate(data="in.csv", model="mixed")
    assert (status, shown.count("the header is on line 3")) == (0, 1)
    assert [(row["Ticket"], row.get("error")) for row in read()] == [("One", None)]


def test_equal_prompts_are_sampled_once_under_greedy_decoding(generate, monkeypatch):
    sample, requests = BuiltinSampler.generate, []
    monkeypatch.setattr(BuiltinSampler, "generate", lambda *both: requests.append(both[1]) or sample(*both))
    generate()
    before = len(requests)
    generate(out="again.jsonl")  # The self-check, which samples too, is cached by now.
    assert (len(requests) - before, len(read())) == (4, 5)


def test_a_row_that_fails_is_reported_in_its_place_and_no_column_is_lost(generate):
    good = {"Review": "One", "completion": "label", "input_completion": 1, "error": "theirs"}
    lines = [json.dumps(good), '{"Review": "Two', json.dumps({"Review": "b" * 300}), '{"Review": ""}', "{}", "7"]
    Path("in.jsonl").write_text("\n".join([*lines, json.dumps(good)]))
    status, text = generate()
    first, *failed, last = read()
    assert status == 0
    assert "5 rows failed" in text
    assert first == last
    assert (first["input_input_completion"], first["input_completion"], first["error"]) == ("label", 1, "theirs")
    assert {(row["finish_reason"], row["completion"]) for row in failed} == {("error", None)}
    assert [row.get("raw_line") for row in failed] == ['{"Review": "Two', None, None, None, "7"]
    causes = ["not valid JSON", "context is 256", "empty prompt", 'no "Review" column', "the row is a int"]
    for line, (row, cause) in enumerate(zip(failed, causes, strict=True), start=2):
        assert row["generation_error"].startswith(f"in.jsonl line {line}: ")
        assert cause in row["generation_error"]


def test_csv_text_stays_text_in_a_spreadsheet(generate, monkeypatch):
    monkeypatch.setattr("trimtab.tokenization.chat_tokenizer.ChatTokenizer.completion_text", lambda *_: "=1+1\né")
    Path("in.csv").write_text("\ufeffTitle\nReview;@b;c\n@SUM(A1);-5;+x\nTwo;1;2;3\n", encoding="utf-8")
    assert generate(data="in.csv", out="out.csv")[0] == 0
    first, second = read("out.csv")
    cells = {"Review": "'@SUM(A1)", "'@b": "-5", "c": "'+x", "completion": "'=1+1\né"}
    assert first == cells | {"finish_reason": "length", "error": "", "raw_line": ""}
    assert second["raw_line"] == "Two;1;2;3"
    assert "4 cells under a header of 3" in second["error"]
    assert Path("out.csv").read_bytes().startswith(b"\xef\xbb\xbf")


def test_an_error_in_a_workbook_fails_its_row_only_if_the_prompt_needs_the_cell(generate):
    book = openpyxl.Workbook()
    for row in (["Review", "f"], ["One", 1], ["One", "#N/A"], ["#REF!", 2], ["Review", "f"]):
        book.active.append(row)
    book.save("in.xlsx")
    assert generate(data="in.xlsx", out="out.parquet")[0] == 0
    clean, unused, needed, header = read("out.parquet")
    assert unused == clean | {"f": "#N/A"} and clean["completion"]
    assert (needed["Review"], needed["f"], needed["completion"]) == ("#REF!", "2", None)
    assert "A4 shows the error #REF!" in needed["error"] and "header is repeated" in header["error"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
def test_a_table_whose_labels_are_all_blank_keeps_its_columns(separator):
    Path("in.csv").write_text("Subject|Team\nhi|\nyo|\nthere|\n".replace("|", separator))
    rows = [row for _, _, row in CsvFile(Path("in.csv"), ReadOptions()).scan()]
    assert rows == [{"Subject": text, "Team": ""} for text in ("hi", "yo", "there")]


@pytest.mark.slow
def test_parquet_keeps_its_types_and_a_column_without_one_is_refused_before_any_work(generate, monkeypatch):
    rows = [{"Review": "One", "day": date(2020, 1, 2), "raw": b"\xff", "list": [1.5]}]
    pq.write_table(pa.Table.from_pylist(rows), "in.parquet")
    assert generate(data="in.parquet", out="out.parquet")[0] == generate(data="in.parquet")[0] == 0
    (line,) = read()
    assert read("out.parquet") == [
        rows[0] | {"completion": line["completion"], "finish_reason": "length", "error": None}
    ]
    assert line["day"] == "2020-01-02"
    write_rows("in.jsonl", [{"Review": "One", "n": 1}, {"Review": "Two", "n": "x"}])
    monkeypatch.delattr(InferenceModel, "load")
    status, text = generate(out="mixed.parquet")
    assert status == 2
    assert 'the column "n"' in text


@pytest.mark.parametrize(
    "out", ["out.jsonl", *(pytest.param(n, marks=pytest.mark.slow) for n in ("out.csv", "out.parquet"))]
)
def test_a_resumed_job_samples_only_the_missing_rows_and_writes_the_same_bytes(generate, monkeypatch, out):
    options = ["sampling.temperature=1"]
    generate(*options, out=f"whole-{out}")
    numbers = interrupt_after(monkeypatch, 3)
    assert generate(*options, out=out)[0] == 130
    with Path(f".{out}.job").open("ab") as journal:
        journal.write(b'[4, "torn')
    if Path(out).exists():
        os.truncate(out, Path(out).stat().st_size - 9)
    assert generate(*options, "run.seed=1", out=out)[0] == 2
    status, text = generate(*options, "resources.parallel_episodes=1", out=out)
    assert (status, sorted(numbers)) == (0, [0, 1, 2, 3, 4])
    assert "Resuming: 3 of 5" in text
    assert Path(out).read_bytes() == Path(f"whole-{out}").read_bytes()
    assert read(out)[0]["completion"] != read(out)[3]["completion"]


def test_another_jobs_output_is_never_changed(tiny, generate, monkeypatch):
    generate()
    before = Path("out.jsonl").read_bytes()
    write_rows("other.jsonl", ROWS[:2])
    for (status, text), part in [
        (generate("--step", "1"), "model"),
        (generate(data="other.jsonl"), "rows"),
        (generate("chat.system=Hi"), "prompt format"),
        (generate("sampling.max_new_tokens=7"), "sampling settings"),
    ]:
        assert status == 2
        assert f"(run at step 2, on in.jsonl). This one differs in its {part}." in text
    with claim_output("out.jsonl", "in.jsonl"):
        assert "another job is writing" in generate()[1]
    assert Path("out.jsonl").read_bytes() == before
    Path("out.jsonl").write_text("mine")
    assert "has been changed" in generate()[1]
    Path("out.jsonl").unlink()
    interrupt_after(monkeypatch, 2)
    assert generate("--step", "1")[0] == 130
    Path("out.jsonl").write_text("mine")
    assert "has been changed" in generate("--step", "1")[1]
    assert Path("out.jsonl").read_text() == "mine"


def test_bad_arguments_are_refused_and_leave_every_file_as_it_was(generate):
    Path("link.jsonl").symlink_to("in.jsonl")
    Path("folder").mkdir()
    write_rows("folder/rows.jsonl", [{"Other": "One"}])
    Path("empty.jsonl").touch()
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    for (status, text), words in [
        (generate(out="./in.jsonl"), "is the input"),
        (generate(out="link.jsonl"), "is the input"),
        (generate(out="folder/rows.jsonl"), "no job of trimtab generate wrote it"),
        (generate(data="folder", out="folder/out.jsonl"), "would be read as input"),
        (generate(out="out.xlsx"), "End its name with"),
        (generate(out="in.jsonl/out.csv"), "cannot write"),
        (generate(data="folder"), 'no "Review" column (found: Other). Set data.columns.prompt'),
        (generate(data="empty.jsonl"), "has no rows"),
        (generate(data="{path: in.jsonl, sheet: A}"), "applies only to an .xlsx"),
        (generate("--limit", "0"), "limit: must be greater"),
        (generate("sampling.top_p=0.5"), "greedy decoding has no use"),
        (generate("data.columns.promt=Review"), "no such part"),
    ]:
        assert status == 2
        assert words in text
    assert generate("resources.memory_limit=1MB", out="out.csv")[0] == 3
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == files


@pytest.mark.slow
def test_a_vision_model_answers_by_each_rows_image_on_both_paths(tiny, generate):
    make_run(tiny("qwen3_vl"), "vision", size=0.2)
    Path("rows").mkdir()
    for seed in (0, 1):
        Path(f"rows/{seed}.png").write_bytes(saved(noise(seed=seed)))
    write_rows("rows/in.jsonl", [{"prompt": "What?", "image": f"{name}.png"} for name in (0, 1, "gone")])
    for fast in ("true", "false"):
        options = ["sampling.max_new_tokens=8", f"resources.fast_path={fast}"]
        assert generate(*options, model="vision", data="rows/in.jsonl", out=f"{fast}.jsonl")[0] == 0
    first, second, third = read("true.jsonl")
    assert read("false.jsonl") == [first, second, third]
    assert first["completion"] != second["completion"]
    assert "gone.png" in third["error"]


@pytest.mark.slow
def test_the_runs_of_a_release_answer_by_folder_and_by_recipe(generate):
    shutil.copytree(Path(__file__).parents[1] / "runs/released/fb1cf46", ".", dirs_exist_ok=True)
    write_rows("in.jsonl", [{"prompt": "One"}])
    for number, name in enumerate(["runs/grpo", "grpo.yaml", "runs/sft", "runs/sharded"]):
        status, text = generate("sampling.max_new_tokens=4", model=name, out=f"{number}.jsonl")
        assert status == 0, text
    assert read("0.jsonl") == read("1.jsonl")


@pytest.mark.slow
def test_it_resumes_after_kill_9(generate):
    write_rows("in.jsonl", [{"Review": f"Row {number}"} for number in range(400)])
    command = ["generate", "run", "--data", "in.jsonl", "--out", "out.jsonl", "resources.parallel_episodes=1"]
    with subprocess.Popen([sys.executable, "-m", "trimtab", *command]) as process:
        while process.poll() is None and not (Path("out.jsonl").exists() and Path("out.jsonl").stat().st_size):
            time.sleep(0.01)
        process.kill()
    assert process.returncode == -signal.SIGKILL
    assert "Resuming" in generate()[1]
    generate(out="whole.jsonl")
    assert read() == read("whole.jsonl")
