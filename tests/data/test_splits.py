"""Held-out rows never reach training, whatever way they were named or repeated."""

import random

import pytest

from trimtab import Recipe
from trimtab.data.input_hashes import InputHashes, single_turn
from trimtab.data.splits import split_rows
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.data import DataConfig


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def numbers(part):
    return [part[place] for place in range(len(part))]


def split(rows, held_out, row_format="rl", needs_prompt=True, **settings):
    data = DataConfig(train=rows, eval=held_out, **settings)
    train = RowScan(data.train, data, "data.train", row_format, needs_prompt=needs_prompt).index.input_hashes
    named = RowScan(data.eval, data, "data.eval", row_format).index.input_hashes if isinstance(held_out, list) else None
    return split_rows(data, train, named)


ROWS = {
    "rl": lambda question, copy: {"id": copy, "prompt": question, "answer": copy},
    "sft": lambda question, copy: {"messages": turns(question, f"A{copy}", f"More {copy}", "B")},
    "dpo": lambda question, copy: {"prompt": question, "chosen": f"A{copy}", "rejected": "B"},
}


@pytest.mark.parametrize("row_format", ROWS)
@pytest.mark.parametrize("rule", ["by_input", "random", "last"])
def test_rows_with_the_same_input_fall_on_one_side(row_format, rule):
    rows = [ROWS[row_format](f"Q{number // 20}" + " " * (number % 2), number) for number in range(200)]
    result = split(rows, 0.1 if rule == "by_input" else 0.02, row_format, hold_out=rule)
    train, held = ({number // 20 for number in numbers(part)} for part in (result.train, result.held_out))
    assert (train & held, train | held, result.held_out_is_trained_on) == (set(), set(range(10)), False)
    assert len(result.train) + len(result.held_out) + result.left_out == 200
    if rule == "by_input":
        assert (len(result.held_out), result.left_out) == (20, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_share_is_met_as_nearly_as_whole_inputs_allow(seed):
    draw = random.Random(seed)
    inputs, hashes = [int(draw.paretovariate(0.4)) for _ in range(300)], InputHashes()
    for given in inputs:
        hashes.append(single_turn(given))
    result = split_rows(DataConfig(train="rows", eval=0.2), hashes, None)
    train, held = numbers(result.train), numbers(result.held_out)
    assert sorted(train + held) == list(range(300))
    assert not {inputs[number] for number in train} & (distinct := {inputs[number] for number in held})
    assert 40 <= len(held) <= 90
    assert {inputs[number] for number in held[: len(distinct)]} == distinct


def test_rows_of_an_eval_file_are_left_out_of_training_in_any_spelling():
    rows = [{"question": f"Q{number}"} for number in range(6)]
    result = split(rows, [{"messages": turns("Q1", "A")}, {"Prompt": " Q4\n", "id": "x"}, {"prompt": "New"}])
    assert (numbers(result.train), result.left_out, result.held_out_is_trained_on) == ([0, 2, 3, 5], 2, False)


@pytest.mark.parametrize("held_out", [[{"prompt": "B"}, {"prompt": "A"}], [{"prompt": text} for text in "ABC"]])
def test_training_on_the_held_out_rows_themselves_goes_on_and_is_marked(held_out):
    result = split([{"prompt": "A"}, {"prompt": "B"}], held_out)
    assert (numbers(result.train), result.left_out, result.held_out_is_trained_on) == ([0, 1], 0, True)


def test_one_prompt_in_every_row_is_marked_unless_an_environment_makes_the_input():
    rows = [{"prompt": "Play", "seed": number} for number in range(10)]
    assert split(rows, 0.2).held_out_is_trained_on
    assert not split(rows, 0.2, needs_prompt=False).held_out_is_trained_on


def test_a_greeting_that_opens_every_conversation_does_not_make_them_one():
    rows = [{"messages": turns("Hello", "Welcome", f"Q{number % 10}", "A")} for number in range(20)]
    result = split(rows, 0.2, "sft")
    train, held = ({number % 10 for number in numbers(part)} for part in (result.train, result.held_out))
    assert (len(train), len(held), train & held, result.held_out_is_trained_on) == (8, 2, set(), False)


def test_a_system_prompt_and_tools_are_part_of_the_input():
    rows = [{"prompt": "Q"}, {"prompt": "Q", "system": "S"}, {"prompt": "Q", "tools": [{"name": "add"}]}]
    assert numbers(split(rows, [{"prompt": "Q"}]).train) == [1, 2]


def test_a_stored_run_keeps_its_rows_and_their_order_and_its_leak_is_marked():
    stored = {"reader_version": 1, "hold_out": "random"}
    result = split([{"prompt": f"Q{number % 2}"} for number in range(10)], 0.3, **stored)
    assert (numbers(result.train), numbers(result.held_out)) == ([9, 8, 2, 7, 4, 5, 1], [6, 0, 3])
    assert result.held_out_is_trained_on
    result = split([{"prompt": "A"}, {"prompt": "B"}], [{"prompt": "A"}], **stored)
    assert (numbers(result.train), result.held_out_is_trained_on) == ([0, 1], True)


def chat(*texts, unlearned=()):
    return {"messages": [turn | {"weight": 0} if n in unlearned else turn for n, turn in enumerate(turns(*texts))]}


def transcript(question, chosen, rejected):
    start = f"\n\nHuman: {question}\n\nAssistant: "
    return {"chosen": start + chosen, "rejected": start + rejected}


SAME_INPUTS = {
    "longer": ("sft", lambda q: chat("Hi", "Hello", q, "A", "Thanks", "OK"), lambda q: chat("Hi", "Hello", q, "A")),
    "shorter": ("sft", lambda q: chat("Hi", "Hello", q, "A"), lambda q: chat("Hi", "Hello", q, "A", "Thanks", "OK")),
    "flagged": ("sft", lambda q: chat(q, "A", "More", "B"), lambda q: chat(q, "A", "More", "B", unlearned=[1])),
    "context": ("sft", lambda q: chat(q, "A", "More", "B", unlearned=[1]), lambda q: chat(q, "A")),
    "prompt": ("rl", lambda q: chat(q, "A", "More"), lambda q: {"prompt": q}),
    "texts": ("dpo", lambda q: transcript(q, "I am good", "I am bad"), lambda q: transcript(q, "Sure", "No")),
}


@pytest.mark.parametrize(("row_format", "one", "other"), SAME_INPUTS.values(), ids=SAME_INPUTS)
def test_a_held_out_conversation_is_not_trained_on_in_another_form(row_format, one, other):
    rows, others = ([form(f"Q{number}") for number in range(12)] for form in (one, other))
    result = split(rows, others[:4], row_format)
    assert (numbers(result.train), result.held_out_is_trained_on) == (list(range(4, 12)), False)
    result = split(rows + others, 0.25, row_format)
    train, held = ({number % 12 for number in numbers(part)} for part in (result.train, result.held_out))
    assert (len(train), len(held), train & held) == (9, 3, set())


@pytest.mark.parametrize("job", [{"algorithm": {"name": "sft"}}, {"reward": "exact"}])
def test_the_recipes_system_prompt_is_part_of_the_input(job):
    rows = [{"prompt": f"Q{number}", "answer": "A"} for number in range(3)]
    data = {"train": rows, "eval": [rows[0] | {"system": "Be brief."}, rows[1] | {"system": "Be kind."}]}
    recipe = Recipe(model="any/model", data=data, chat={"system": "Be brief."}, **job)
    train, held_out = (scan.index.input_hashes for scan in scan_rows(recipe, scorer_for(recipe)))
    assert numbers(split_rows(recipe.data, train, held_out).train) == [1, 2]


def test_few_shot_examples_do_not_make_rows_one():
    rows = [chat(f"Example {number % 2}", "Yes", "Another", "No", f"Q{number}", "A") for number in range(40)]
    result = split(rows, 0.1, "sft")
    assert (len(result.train), len(result.held_out), result.warning) == (36, 4, None)
    prompts = [chat(f"Example {number % 20}", "Yes", f"Q{number}") for number in range(50)]
    assert len(split(prompts[:40], prompts[40:]).train) == 40


def test_a_row_that_is_only_the_opening_of_others_is_not_held_out_unnoticed():
    rows = [chat("Hi", "Hello", f"Q{number}", "A") for number in range(9)]
    for place in range(10):
        assert place not in numbers(split([*rows[:place], chat("Hi", "Hello"), *rows[place:]], 0.5, "sft").held_out)
    assert split(rows, [chat("Hi", "Hello")], "sft").held_out_is_trained_on


def test_a_share_that_is_missed_by_far_is_reported():
    result = split([{"prompt": f"Q{number % 2}"} for number in range(40)], 0.1)
    assert "asks for 4 rows, and holds out 20 of 40" in result.warning


def test_answers_to_one_prompt_are_held_out_by_their_text():
    rows = [{"prompt": "Write a poem", "completion": f"Poem {number % 20}"} for number in range(40)]
    result = split(rows, 0.2, "sft")
    train, held = ({number % 20 for number in numbers(part)} for part in (result.train, result.held_out))
    assert (len(held), train & held, result.held_out_is_trained_on) == (4, set(), False)
    assert len(set(result.held_out_inputs)) == 4
    assert split(rows, rows, "sft").held_out_is_trained_on
