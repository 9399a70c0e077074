import csv
import json
import subprocess
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from trimtab import InputError
from trimtab.data.parsed_rows import Document
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig
from trimtab.recipe.stored import to_tree

Q, A, B = ({"role": role, "content": text} for role, text in [("user", "Q"), ("assistant", "A"), ("assistant", "B")])


def scan(rows, row_format="sft", **settings):
    Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = DataConfig(train="rows.jsonl", **settings)
    return RowScan(data.train, data, "data.train", row_format)


def conversations(row, *row_format, **settings):
    return [
        (conversation.messages, conversation.answer_turns)
        for conversation in scan([row], *row_format, **settings).index[0].conversations
    ]


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [Q, A]},
        {"messages": json.dumps([Q, A])},
        {"prompt": "Q", "prompt_id": "x", "messages": [Q, A]},
        {"messages": [Q], "answer": "A"},
        {"Prompt": "Q", " COMPLETION ": "A", "answer": "other"},
        {"prompt": [Q], "completion": [A]},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A"},
        {"Conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        {"instruction": "Q", "input": "", "output": "A", "text": "### Instruction: Q"},
    ],
)
def test_every_sft_format_gives_the_same_conversation(row):
    assert conversations(row) == [([Q, A], (1,))]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Q", "chosen": "A", "rejected": "B"},
        {"Question": "Q", "Chosen": "A", "Rejected": "B", "system": ""},
        {"prompt": [Q], "chosen": [A], "rejected": [B]},
        {"chosen": [Q, A], "rejected": [Q, B]},
        {"chosen": json.dumps([Q, A]), "rejected": json.dumps([Q, B])},
        {"prompt": "Q", "chosen": [Q, A], "rejected": [Q, B], "messages": [Q, A]},
        {"conversations": [Q], "chosen": {"from": "gpt", "value": "A"}, "rejected": {"from": "gpt", "value": "B"}},
    ],
)
def test_every_dpo_format_gives_the_same_pair(row):
    assert conversations(row, "dpo") == [([Q, A], (1,)), ([Q, B], (1,))]


@pytest.mark.parametrize("row_format", ["rl", "sft", "dpo"])
def test_the_fast_path_for_simple_rows_gives_what_the_full_reading_does(row_format):
    texts = ["Q", " é ", "", " ", "[1]", "<think>x</think>A", 7, None]
    answers = {"rl": ["answer"], "sft": ["completion"], "dpo": ["chosen", "rejected"]}[row_format]
    rows = [
        {"ID": one, "prompt": prompt} | dict(zip(answers, (one, other), strict=False))
        for prompt in texts[:-2]
        for one in texts
        for other in texts[:3]
    ]
    quick, full = (scan(rows, row_format, ignore=ignore).index for ignore in ([], ["unrelated"]))
    assert (list(quick), quick.dropped) == (list(full), full.dropped)


def test_columns_name_the_roles_and_find_the_header():
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([["Export", "May"], ["Ask", "Say", "text"], ["Q", "A", "T"]])
    data = DataConfig(train="rows.csv", columns={"prompt": "ask", "answer": "say"})
    assert RowScan(data.train, data, "data.train", "sft").index[0].conversations[0].messages == [Q, A]
    assert scan([{"body": "T", "messages": [Q, A]}], columns={"text": "body"}).index[0] == Document("0", "T")


def test_the_rest_of_a_row_reaches_the_conversation():
    ((messages, answers),) = conversations({"system": "S", "instruction": "Add", "input": "1 2", "output": 0})
    assert ([message["content"] for message in messages], answers) == (["S", "Add\n\n1 2", "0"], (2,))


def test_only_real_answers_are_to_be_learned():
    assert conversations({"messages": [A, Q, A | {"weight": 0}, Q, A | {"content": " "}, Q, B, Q]})[0][1] == (6,)
    assert conversations({"prompt": [Q, A, Q], "completion": "B"})[0][1] == (3,)


def test_rows_with_nothing_to_learn_are_dropped_and_counted():
    rows = [{"text": " "}, {"prompt": None, "completion": "A"}, {"prompt": "Q", "completion": ""}, {"messages": [Q]}]
    index = scan([*rows, {"text": "T"}]).index
    assert (len(index), list(index.dropped.values())) == (1, [1, 1, 1, 1])
    pairs = [{"prompt": "Q", "chosen": "A", "rejected": other} for other in ("A ", "A", "B")]
    assert scan(pairs, "dpo").index.dropped == {"a chosen answer that equals the rejected one": 2}
    with pytest.raises(InputError, match=r"no usable row\. Dropped 2 rows for a chosen answer"):
        scan(pairs[:2], "dpo")


@pytest.mark.parametrize(
    ("row_format", "row", "message"),
    [
        ("sft", {"prompt": "Q", "chosen": "A", "rejected": "B"}, 'no "completion" column.*algorithm.name: dpo'),
        ("sft", {"prompt": "Q"}, "data.columns.completion.*algorithm.name: grpo"),
        ("sft", {"body": "T"}, r"SFT needs messages, text, or prompt and completion \(found: body\)"),
        ("sft", {"messages": [Q, A], "text": "T"}, "data.columns.messages: messages or data.columns.text: text"),
        ("sft", {"problem": "Q", "solution": "A", "answer": "B"}, "could be solution or answer"),
        ("sft", {"prompt": "Q", "completion": [Q, A]}, "data.columns.messages"),
        ("sft", {"prompt": "Q", "completion": {"a": 1}}, "the completion is a dict"),
        ("sft", {"text": "\ud800"}, "the text holds half a character"),
        ("sft", {"messages": [Q, A], "tools": "hammer"}, "not a list of JSON schemas"),
        ("dpo", {"messages": [Q, A]}, 'no "chosen" column.*algorithm.name: sft'),
        ("dpo", {"chosen": "A", "rejected": "B"}, 'no "prompt" column'),
        ("dpo", {"chosen": [Q, A], "rejected": [Q | {"content": "Other"}, B]}, "do not answer the same prompt"),
        ("rl", {"text": "T"}, 'no "prompt" column.*algorithm.name: sft'),
    ],
)
def test_a_row_that_does_not_suit_is_refused_with_its_line(row_format, row, message):
    with pytest.raises(InputError, match=f"rows.jsonl line 2: .*{message}"):
        scan([{"prompt": "Q", "completion": "A", "chosen": "A", "rejected": "B"}, row], row_format)


@pytest.mark.parametrize(
    ("settings", "refused_by"),
    [
        ({}, ""),
        ({"overlong": "error"}, ""),
        ({"max_tokens": 64}, "rl"),
        ({"max_prompt_tokens": 64}, "sft"),
        ({"train_on": "last"}, "rl dpo"),
        ({"overlong": "split"}, "rl dpo"),
        ({"columns": {"chosen": "a"}}, "sft"),
        ({"columns": {"text": "a", "prompt": "b"}}, "sft dpo"),
    ],
)
def test_a_key_that_a_job_cannot_honor_is_named_even_in_a_stored_recipe(settings, refused_by):
    stored = DataConfig(**to_tree(DataConfig(train={"path": ".", "include": "*.py"}, **settings)))
    assert stored.train[0].include == ("*.py",)
    problems = {
        row_format: list(stored.unsupported_keys(row_format, has_reward=False)) for row_format in ("rl", "sft", "dpo")
    }
    assert [row_format for row_format in problems if problems[row_format]] == refused_by.split()
    assert all(str(line).startswith(f"data.{next(iter(settings))}") for lines in problems.values() for line in lines)


def test_a_key_that_the_rows_cannot_honor_is_refused():
    with pytest.raises(InputError, match="only plain text can be split"):
        scan([{"messages": [Q, A]}], overlong="split")
    with pytest.raises(InputError, match="plain text, which has no turns"):
        scan([{"text": "T"}], train_on="last")


def test_sizes_are_known_without_a_tokenizer():
    rows = [{"prompt": "é" * 3, "chosen": "A", "rejected": "B" * size} for size in [2] * 300 + [50]]
    assert set(scan(rows, "dpo").byte_sizes) == {(6, 2), (6, 50)}
    assert max(scan([{"text": "T" * 9000}], max_tokens=100).byte_sizes) == (0, 400)
    code = "import sys, trimtab.preprocess.dataset; sys.exit(bool({'torch', 'transformers'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_parquet_does_not_lend_one_tool_anothers_arguments():
    def row(name):
        call = {"role": "assistant", "content": "", "tool_calls": [{"name": name, "arguments": {name: 1}}]}
        return {"messages": [Q, call], "tools": [{"name": name, "parameters": {name: {"type": "integer"}}}]}

    rows = [row("add"), row("negate")]
    pq.write_table(pa.Table.from_pylist(rows), "rows.parquet")
    data = DataConfig(train="rows.parquet")
    index = RowScan(data.train, data, "data.train", "sft").index
    assert [index[number] for number in range(2)] == [scan(rows).index[number] for number in range(2)]


def test_a_line_may_hold_several_rows():
    index = scan([{"prompt": "A"}, [{"prompt": "B"}, {"prompt": "é"}], [], {"prompt": "D"}], "rl").index
    assert [index[number].prompt for number in range(len(index))] == ["A", "B", "é", "D"]


def test_only_a_stored_run_may_give_one_column_two_places_in_the_prompt():
    row, columns = {"prompt": "Q", "completion": "A"}, {"prompt": "prompt", "system": "prompt"}
    assert conversations(row, columns=columns, reader_version=1) == [([{"role": "system", "content": "Q"}, Q, A], (2,))]
    with pytest.raises(InputError, match="both the prompt and the system"):
        conversations(row, columns=columns)
