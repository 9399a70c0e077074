import csv
import io
import json
import re
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from trimtab import InputError
from trimtab.data.index import RowIndex
from trimtab.data.readers import contents
from trimtab.data.readers import json as json_files
from trimtab.data.splits import shuffle_index
from trimtab.recipe.data import DataConfig

ROWS = [
    {"question": "Agent, name?", "answer": "007"},
    {"question": 'Say "none"; then\nstop', "answer": "None"},
    {"question": "Café\u2028two", "answer": "N/A"},
    {"question": "Version", "answer": "1.10"},
]


def index(source, **settings):
    data = DataConfig(train=source, **settings)
    return RowIndex(data.train, data, "data.train", lambda task: None)


def read(name, content, keys=(), **settings):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [task.row for task in index({"path": name, **dict(keys)}, **settings)]


def as_csv(rows=ROWS, **dialect):
    stream = io.StringIO()
    csv.writer(stream, **{"lineterminator": "\n"} | dialect).writerows([rows[0].keys(), *map(dict.values, rows)])
    return stream.getvalue()


def as_jsonl(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


SAVED = {
    "clean.csv": as_csv(),
    "marked.csv": "\ufeff" + as_csv(quoting=csv.QUOTE_ALL),
    "semicolons.csv": as_csv(delimiter=";"),
    "tabs.csv": as_csv(delimiter="\t"),
    "tabs.tsv": as_csv(delimiter="\t"),
    "UPPER.CSV": as_csv(),
    "title.csv": "Quiz, spring term\n\n" + as_csv(delimiter=";"),
    "title-named-like-a-column.csv": "Question,\n" + as_csv(),
    "blank-rows.csv": "\n,\n" + as_csv(lineterminator="\n\n,\n"),
    "padded-header.csv": as_csv().replace("question,answer", " question , answer "),
    "trailing.csv": as_csv(lineterminator=",,\n"),
    "crlf.csv": as_csv().replace("\n", "\r\n"),
    "cr.csv": as_csv().replace("\n", "\r"),
    "declared.csv": "sep=;\n" + as_csv(delimiter=";"),
    "typed-with-spaces.csv": as_csv(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "spaces-before-plain-cells.csv": re.sub(r",(\w.*)$", r", \1", as_csv(), flags=re.MULTILINE),
    "clean.jsonl": as_jsonl(),
    "windows.jsonl": "\ufeff" + as_jsonl().replace("\n", "\r\n\r\n"),
    "cr.jsonl": as_jsonl().replace("\n", "\r"),
    "array.jsonl": json.dumps(ROWS),
    "lines.json": as_jsonl(),
    "array.json": "\ufeff" + json.dumps(ROWS, indent=2, ensure_ascii=False),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=1) for row in ROWS),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_clean_rows(name):
    assert read(name, SAVED[name]) == ROWS


def test_a_title_is_skipped_whatever_the_columns_are_called():
    text = "My quiz\nQ;A\nOne, two;1\nThree;2\n"
    assert read("a.csv", text, map=lambda row: {"prompt": row["Q"]}) == [{"prompt": "One, two"}, {"prompt": "Three"}]
    assert read("a.csv", text, columns={"prompt": "q"})[1] == {"Q": "Three", "A": "2"}


cells = st.text(st.characters(codec="utf-8", exclude_characters="\r\0\ufeff"), max_size=12)
tables = st.lists(st.builds(lambda a, b, c: {"prompt": f"p{a}", "b": b, "c": c}, cells, cells, cells), min_size=1)


@given(
    tables, st.sampled_from(",;\t|"), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from(["", "\ufeff", "T\n\n"])
)
def test_any_table_comes_back_from_csv(rows, separator, ending, lead):
    content = (lead + as_csv(rows, delimiter=separator)).replace("\n", ending)
    assert read("any.csv", content, keys={"quoted": True}) == rows


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=5,
)


@given(st.lists(st.fixed_dictionaries({"prompt": cells.map("p{}".format), "x": values}), min_size=1), st.booleans())
def test_any_rows_come_back_from_json_wherever_the_buffer_ends(monkeypatch, rows, escaped):
    monkeypatch.setattr(json_files, "_BLOCK_BYTES", 7)
    assert read("any.json", json.dumps(rows, ensure_ascii=escaped, indent=1)) == rows
    assert read("any.jsonl", as_jsonl(rows)) == rows


@given(st.sampled_from(sorted(SAVED)), st.integers(0, 200), st.integers(0, 5), st.binary(max_size=3))
def test_a_damaged_file_gives_rows_or_a_message_and_never_a_crash(name, place, removed, inserted):
    content = SAVED[name].encode()
    try:
        assert read(name, content[:place] + inserted + content[place + removed :])
    except InputError as error:
        assert name in str(error) or "no usable row" in str(error)


GOOD = '{"prompt": "a"}\n'


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", 'prompt,answer\na,1\n"b,2\nc,3\n', "a.csv line 3: a quote in this row is not closed"),
        ("a.csv", 'prompt,answer\n"a\nb",1\nc,2,3\n', "a.csv line 4: 3 cells under a header of 2 columns"),
        ("a.csv", "prompt,answer,answer\na,1,2\n", 'a.csv line 1: the header "answer" is repeated'),
        ("a.csv", "prompt,answer\na,1\nprompt,answer\n", "a.csv line 3: the header is repeated"),
        ("a.csv", "prompt\na\ncafé\n".encode("cp1252"), "a.csv line 3: not UTF-8. Save the file as UTF-8"),
        ("a.csv", "prompt\na\n".encode("utf-16")[:-1], "a.csv: not valid utf-16"),
        ("a.tsv", 'prompt\tanswer\n"a\t1\nb\t2\nc"\t3\n', "a.tsv line 2: a quote opens here.*quoted: false"),
        ("a.tsv", 'prompt\tanswer\na\t"1\n\nb\t2"\n', "a.tsv line 2: a quote opens here"),
        ("a.jsonl", '{"prompt": "a",}', "line 1: .*no comma after the last item"),
        ("a.jsonl.gz", GOOD, "a.jsonl.gz: cannot be decompressed"),
        ("a.xlsx", "PK", "not readable as an Excel workbook"),
        (
            "a.csv",
            "Query,Result\na,1\n",
            r'line 2: no "prompt" column \(found: Query, Result\). Set data.columns.prompt',
        ),
        ("a.csv", "```csv\nprompt,answer\na,1\n```\n", "a.csv line 4: a Markdown code fence"),
        ("a.csv", "", "the file is empty"),
        ("a.csv", "prompt\n", "no usable row"),
        ("a.jsonl", GOOD + '{"prompt": "b"\n' + GOOD, "a.jsonl line 2: not valid JSON"),
        ("a.jsonl", f"```json\n{GOOD}```\n", "line 1: a Markdown code fence"),
        ("a.jsonl", f"{GOOD}// note\n", "line 2: JSON has no comments"),
        ("a.jsonl", GOOD + "5\n", "line 2: the row is a int"),
        ("a.jsonl", '{"prompt": "a", "prompt": "b"}', 'line 1: the key "prompt" is repeated'),
        ("a.jsonl", '{"prompt": "\\ud83d"}', "line 1: the prompt holds half a character"),
        ("a.jsonl", '{"prompt": {"text": "a"}}', "line 1: the prompt is a dict"),
        ("a.jsonl", '{"prompt": [{"role": "robot", "content": "a"}]}', "message 1 has the role 'robot'"),
        ("a.jsonl", '{"prompt": "a", "Question": "b"}', "could be prompt or Question .* Set data.columns.prompt"),
        pytest.param("a.jsonl", f'{{"prompt": "a", "x": {"[" * 100}{"]" * 100}}}', "more than 100 deep", id="deep"),
        pytest.param("a.json", "[" * 100000, "more than 100 deep", id="bottomless"),
        ("a.json", f'[\n{GOOD},\n{{"prompt": b}}]', "a.json line 4: not valid JSON"),
        ("a.json", f"[\n{GOOD}{GOOD}]", "a.json line 3: not valid JSON: a comma"),
        ("a.json", f"[{GOOD}", "not valid JSON"),
        ("a.parquet", "text", "not readable as Parquet"),
        ("a.xls", "PK", "Save it as one of"),
    ],
)
def test_a_broken_file_is_refused_with_its_line_and_cause(name, content, message):
    with pytest.raises(InputError, match=message):
        read(name, content)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv"])
def test_a_row_past_the_size_limit_is_refused(name):
    lead = {"a.jsonl": '{"prompt": "', "a.json": '[{"prompt": "', "a.csv": 'prompt\n"'}[name]
    with pytest.raises(InputError, match="larger than 64 MiB"):
        read(name, lead + "x" * (2**26 + 1))


def test_a_missing_file_gets_the_nearest_name():
    Path("train.jsonl").write_text(GOOD)
    with pytest.raises(InputError, match=r"trian\.jsonl does not exist\. Did you mean train\.jsonl\?"):
        index("trian.jsonl")


def test_an_error_keeps_its_key_and_its_remedy_as_fields():
    with pytest.raises(InputError) as refusal:
        read("a.csv", "Query\na\n")
    assert refusal.value.problem.endswith('a.csv line 2: no "prompt" column (found: Query).')
    assert refusal.value.remedy == "Set data.columns.prompt."
    with pytest.raises(InputError) as refusal:
        read("a.csv", "prompt\na\n", keys={"sheet": "A"})
    assert (refusal.value.key, refusal.value.remedy) == ("data.train", "Remove it.")


def test_empty_prompts_are_dropped_and_counted():
    indexed = index([{"prompt": value} for value in (None, "", " \n", [], float("nan"), "kept")])
    assert ([task.prompt for task in indexed], indexed.dropped) == (["kept"], {"an empty prompt": 5})


CHAT = [{"role": "user", "content": "Q"}]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"Question": "Q", "ANSWER": "A"}, "Q"),
        ({"problem": "Q", "Solution": "A"}, "Q"),
        ({"problem": "Q", "solution": "Long", "answer": "A"}, "Q"),
        ({"prompt": CHAT, "answer": "A"}, CHAT),
        ({"messages": [*CHAT, {"role": "assistant", "content": "A"}]}, CHAT),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, CHAT),
        ({"Instruction": "Q", "Input": "more", "Output": "A"}, "Q\n\nmore"),
        ({"prompt": CHAT, "question": "raw", "reward_model": {"ground_truth": "A"}}, CHAT),
    ],
)
def test_common_formats_are_recognized(row, prompt):
    pq.write_table(pa.Table.from_pylist([row]), "rows.parquet")
    for source in ([row], "rows.parquet"):
        assert (index(source)[0].prompt, index(source)[0].roles["answer"]) == (prompt, "A")


def test_folders_lists_and_limits_join_in_order():
    Path("folder").mkdir()
    pq.write_table(pa.table({"prompt": [f"p{n}" for n in range(3000)]}), "folder/b.parquet", row_group_size=1300)
    Path("folder/a.csv").write_text("prompt\nfirst\n")
    Path("folder/notes.md").write_text("Not data.")
    Path("last.jsonl").write_text(GOOD + "not read")
    indexed = index(["folder", {"path": "last.jsonl", "limit": 1}])
    numbers = [0, 1, 1025, 1301, 2999, 3001]
    assert (len(indexed), [indexed[n].prompt for n in numbers]) == (
        3002,
        ["first", "p0", "p1024", "p1300", "p2998", "a"],
    )


def test_a_hub_dataset_is_asked_for_by_subset_and_split(monkeypatch):
    datasets = pytest.importorskip("datasets")
    hub = {("some/quiz", "main", "validation"): datasets.Dataset.from_list(ROWS)}
    monkeypatch.setattr(datasets, "load_dataset", lambda name, subset, split: hub[name, subset, split])
    assert [task.row for task in index({"path": "some/quiz", "subset": "main", "split": "validation"})] == ROWS
    assert [task.row for task in index(hub["some/quiz", "main", "validation"])] == ROWS
    with pytest.raises(InputError, match="some/other is not a local file or folder"):
        index("some/other")


def test_a_failing_map_names_the_row_and_shows_the_users_code():
    Path("m.py").write_text("def f(row):\n    return {'prompt': row['text']}\n")
    with pytest.raises(InputError, match=r"(?s)a\.jsonl line 1: data\.map failed.*row\['text'\].*KeyError"):
        read("a.jsonl", GOOD, map="m.py:f")


@pytest.mark.parametrize("name", ["big.jsonl", "big.json", "big.csv"])
def test_a_large_file_is_indexed_and_not_loaded(name, monkeypatch):
    monkeypatch.setattr(contents, "_MAX_COPIED_FILE_BYTES", 0)
    rows = [{"prompt": f"{n} " + "x" * 4000} for n in range(2500)]
    Path(name).write_text({"big.jsonl": as_jsonl, "big.json": json.dumps, "big.csv": as_csv}[name](rows))
    index([rows[0]])
    tracemalloc.start()
    indexed = index(name)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(name).stat().st_size / 5
    assert indexed[2345].row == rows[2345]
    Path(name).write_text("changed")
    with pytest.raises(InputError, match="changed during the run"):
        indexed[0]


@given(st.integers(1, 70), st.text(max_size=3))
def test_a_shuffle_is_a_permutation(count, key):
    assert sorted(shuffle_index(n, count, key) for n in range(count)) == list(range(count))
