"""Held-out rows never reach training, whatever way they were named or repeated."""

import random
from array import array

import pytest

from trimtab.data.splits import InputHashes, split_rows
from trimtab.recipe.data_keys import Data
from trimtab.rollout.survey import Survey


def turns(*texts):
    return [{"role": ("user", "assistant")[number % 2], "content": text} for number, text in enumerate(texts)]


def numbers(part):
    return [part[place] for place in range(len(part))]


def split(rows, held_out, kind="rl", needs_prompt=True, **settings):
    data = Data(train=rows, eval=held_out, **settings)
    train = Survey(data.train, data, "data.train", kind, needs_prompt=needs_prompt).index.inputs
    named = Survey(data.eval, data, "data.eval", kind).index.inputs if isinstance(held_out, list) else None
    return split_rows(data, train, named)


ROWS = {
    "rl": lambda question, copy: {"id": copy, "prompt": question, "answer": copy},
    "sft": lambda question, copy: {"messages": turns(question, f"A{copy}", f"More {copy}", "B")},
    "dpo": lambda question, copy: {"prompt": question, "chosen": f"A{copy}", "rejected": "B"},
}


@pytest.mark.parametrize("kind", ROWS)
@pytest.mark.parametrize("rule", ["by_input", "random", "last"])
def test_rows_with_the_same_input_fall_on_one_side(kind, rule):
    rows = [ROWS[kind](f"Q{number // 20}" + " " * (number % 2), number) for number in range(200)]
    found = split(rows, 0.1 if rule == "by_input" else 0.02, kind, hold_out=rule)
    train, held = ({number // 20 for number in numbers(part)} for part in (found.train, found.held_out))
    assert (train & held, train | held, found.held_out_is_trained_on) == (set(), set(range(10)), False)
    assert len(found.train) + len(found.held_out) + found.left_out == 200
    if rule == "by_input":
        assert (len(found.held_out), found.left_out) == (20, 0)


@pytest.mark.parametrize("seed", range(20))
def test_a_share_is_met_as_nearly_as_whole_inputs_allow(seed):
    draw = random.Random(seed)
    inputs = array("q", [int(draw.paretovariate(0.4)) for _ in range(300)])
    found = split_rows(Data(train="rows", eval=0.2), InputHashes(inputs, inputs), None)
    train, held = numbers(found.train), numbers(found.held_out)
    assert sorted(train + held) == list(range(300))
    assert not {inputs[number] for number in train} & (distinct := {inputs[number] for number in held})
    assert 40 <= len(held) <= 90
    assert {inputs[number] for number in held[: len(distinct)]} == distinct


def test_rows_of_an_eval_file_are_left_out_of_training_in_any_spelling():
    rows = [{"question": f"Q{number}"} for number in range(6)]
    found = split(rows, [{"messages": turns("Q1", "A")}, {"Prompt": " Q4\n", "id": "x"}, {"prompt": "New"}])
    assert (numbers(found.train), found.left_out, found.held_out_is_trained_on) == ([0, 2, 3, 5], 2, False)


@pytest.mark.parametrize("held_out", [[{"prompt": "B"}, {"prompt": "A"}], [{"prompt": text} for text in "ABC"]])
def test_training_on_the_held_out_rows_themselves_goes_on_and_is_marked(held_out):
    found = split([{"prompt": "A"}, {"prompt": "B"}], held_out)
    assert (numbers(found.train), found.left_out, found.held_out_is_trained_on) == ([0, 1], 0, True)


def test_one_prompt_in_every_row_is_marked_unless_an_environment_makes_the_input():
    rows = [{"prompt": "Play", "seed": number} for number in range(10)]
    assert split(rows, 0.2).held_out_is_trained_on
    assert not split(rows, 0.2, needs_prompt=False).held_out_is_trained_on


def test_a_greeting_that_opens_every_conversation_does_not_make_them_one():
    rows = [{"messages": turns("Hello", "Welcome", f"Q{number % 10}", "A")} for number in range(20)]
    found = split(rows, 0.2, "sft")
    train, held = ({number % 10 for number in numbers(part)} for part in (found.train, found.held_out))
    assert (len(train), len(held), train & held, found.held_out_is_trained_on) == (8, 2, set(), False)


def test_a_system_prompt_and_tools_are_part_of_the_input():
    rows = [{"prompt": "Q"}, {"prompt": "Q", "system": "S"}, {"prompt": "Q", "tools": [{"name": "add"}]}]
    assert numbers(split(rows, [{"prompt": "Q"}]).train) == [1, 2]


def test_a_stored_run_keeps_its_rows_and_their_order_and_its_leak_is_marked():
    stored = {"reader_version": 1, "hold_out": "random"}
    found = split([{"prompt": f"Q{number % 2}"} for number in range(10)], 0.3, **stored)
    assert (numbers(found.train), numbers(found.held_out)) == ([9, 8, 2, 7, 4, 5, 1], [6, 0, 3])
    assert found.held_out_is_trained_on
    found = split([{"prompt": "A"}, {"prompt": "B"}], [{"prompt": "A"}], **stored)
    assert (numbers(found.train), found.held_out_is_trained_on) == ([0, 1], True)
