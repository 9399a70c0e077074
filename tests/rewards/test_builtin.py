from types import SimpleNamespace

import pytest

from trimtab.rewards.builtin import contains, exact, length, regex, valid_json
from trimtab.rewards.math_answer import math_answer


def test_text_rewards():
    assert [exact(" 7\n", 7), exact("7.", "7"), exact("b", ["a", "b"]), exact("A", "a")] == [1, 0, 1, 0]
    assert [exact("A", "a", ignore_case=True), contains("it is Lima.", "Lima"), contains("Rome", "Lima")] == [1, 1, 0]
    assert [regex("so <a>1</a>", r"<a>\d</a>"), regex("<a></a>", r"<a>\d</a>")] == [1, 0]
    assert [length(SimpleNamespace(token_count=n), 10) for n in (5, 10, 20)] == [0.5, 1, 0.5]


@pytest.mark.parametrize("reward", [exact, contains, valid_json, math_answer])
@pytest.mark.parametrize("answer", [None, ""])
def test_an_empty_answer_scores_nothing(reward, answer):
    assert reward("", answer) is None


@pytest.mark.parametrize(
    ("completion", "score"),
    [
        ('{\n "ok": true, "n": 1}', 1),
        ('{"n": "1", "ok": true}', 0),
        ('{"n": 1, "ok": 1}', 0),
        ('{"n": 1, "ok": true, "more": 0}', 0),
        ('Here: {"n": 1, "ok": true}', 0),
        pytest.param("[" * 100000, 0, id="bottomless"),
    ],
)
def test_json_must_equal_the_answer(completion, score):
    assert valid_json(completion, '{"n": 1, "ok": true}') == valid_json(completion, {"n": 1, "ok": True}) == score


def test_without_an_answer_json_must_be_an_object_or_array():
    assert [valid_json(text) for text in ("{}", "[1]", "1", "[NaN]", "{")] == [1, 1, 0, 0, 0]


@pytest.mark.parametrize(
    ("completion", "answer", "score"),
    [
        ("She sold 48 + 24 = 72 clips.", "48/2 = <<48/2=24>>24 in May.\n#### 72", 1),
        ("She sold 24.", "48/2 = <<48/2=24>>24 in May.\n#### 72", 0),
        ("#### 72\nQuestion: 5 more", "72", 1),
        ("It costs $1,200.", "#### 1200", 1),
        ("1200", "#### 1,200", 1),
        (r"So \boxed{\frac{1}{2}}, not 3", 0.5, 1),
        ("0.5", r"\frac{1}{2}", 1),
        (r"\boxed{2\sqrt{2}}", r"\sqrt{8}", 1),
        (r"\boxed{2}", r"2\sqrt{2}", 0),
        ("The answer is 4", r"Adding gives $\boxed{4}$, as 2 + 2.", 1),
        ("-3", 3, 0),
        ("0", 0, 1),
        ("It is 2^{3}.", "8", 1),
        ("3^2 is 9, so 12", "12", 1),
        ("No idea.", "3", 0),
        ("9^{9^{9^9}}", "9", 0),
        (r"\boxed{9^{9^{9^9}}}", "3", 0),
        (r"$(10^{10})!$", "3", 0),
    ],
)
def test_math_compares_final_answers(completion, answer, score):
    assert math_answer(completion, answer) == score
