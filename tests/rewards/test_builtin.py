from types import SimpleNamespace

import latex2sympy2_extended
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.math_reward import FOLDER, errors, read_pairs
from trimtab import Recipe
from trimtab.data.index import RowIndex
from trimtab.rewards import math_equivalence
from trimtab.rewards.builtin import contains, exact, length, regex, valid_json
from trimtab.rewards.math_answer import math_answer


def test_text_rewards():
    assert [exact(" 7\n", 7), exact("7.", "7"), exact("b", ["a", "b"]), exact("A", "a")] == [1, 0, 1, 0]
    assert [exact("A", "a", ignore_case=True), contains("it is Lima.", "Lima"), contains("Rome", "Lima")] == [1, 1, 0]
    assert [regex("so <a>1</a>", r"<a>\d</a>"), regex("<a></a>", r"<a>\d</a>")] == [1, 0]
    assert [length(SimpleNamespace(token_count=n), 10) for n in (5, 10, 20)] == [0.5, 1, 0.5]


@pytest.mark.parametrize("reward", [exact, contains, valid_json, math_answer, regex, length])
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
        ("She earns **18** a day.", "18", 1),
        ("Total = **7** + **2** = **9**", "9", 1),
        ("9^{9^{9^9}}", "9", 0),
        (r"\boxed{9^{9^{9^9}}}", "3", 0),
        (r"$(10^{10})!$", "3", 0),
    ],
)
def test_math_compares_final_answers(completion, answer, score):
    assert math_answer(completion, answer) == score


@pytest.mark.parametrize("path", sorted(FOLDER.glob("*.txt")), ids=lambda path: path.stem)
def test_math_accepts_no_wrong_answer_and_rejects_at_most_one_right_answer_in_a_hundred(path):
    pairs = read_pairs(path)
    found = errors(math_answer, pairs)
    assert [pair for pair in found if not pair.is_right] == []
    assert len(found) <= sum(pair.is_right for pair in pairs) / 100, found


@pytest.mark.parametrize("text", ["0." + "12" * 4000, "(" * 3000 + "7" + ")" * 3000, "answer " + "* " * 8000], ids=len)
def test_a_model_that_repeats_itself_is_simply_wrong(text):
    assert math_answer(text, "7") == 0


@pytest.mark.parametrize("answer", ["15", "x + 1", "x < 3", "(1, 2)"])
@pytest.mark.parametrize(
    "prose",
    [
        "A friendly mix of filled out fun! Here's the step-by-step",
        "Here's-the-step-by-step!",
        "OK so it is up to us",
        "LET'S GO!",
        "The answer is somewhere in the text above",
        r"\boxed{\text{I can't tell from what's given!}}",
        "The total is $price * count + what's left$.",
        "x = what's left > what's spent",
        "Я не знаю ответа",
    ],
)
def test_prose_never_reaches_the_algebra_parser(prose, answer, monkeypatch):
    parsed, parse = [], latex2sympy2_extended.latex2sympy
    monkeypatch.setattr(latex2sympy2_extended, "latex2sympy", lambda text, **k: parsed.append(text) or parse(text, **k))
    math_equivalence._expression.cache_clear()
    math_equivalence._number.cache_clear()
    assert math_answer(prose, answer) == 0
    assert set(parsed) <= {answer}


@pytest.mark.parametrize(
    ("completion", "answer"),
    [("2xyz", "2zyx"), ("xye^x", "e^x yx"), ("2xy zw", "2wxyz"), ("2ace + 1", "1 + 2ace"), ("2v_{max}", "v_{max} 2")],
)
def test_a_product_of_letters_is_not_prose(completion, answer):
    assert math_answer(rf"\boxed{{{completion}}}", answer) == 1


def test_a_list_of_answers_is_needed_whole_by_math():
    assert [math_answer(text, [2, 3]) for text in ("3, 2", "2")] == [1, 0]
    assert math_answer("1/2", ["0.5"]) == 1


@pytest.mark.parametrize(
    ("reward", "right", "wrong"),
    [(exact, "Lima", "Rome"), (contains, "Lima", "Rome"), (valid_json, "[4]", "[9]"), (math_answer, "4", "9")],
)
@pytest.mark.parametrize(
    ("form", "score"),
    [
        ("<think>WRONG</think>\nRIGHT", 1),
        ("WRONG</think>RIGHT", 1),
        ("<think>WRONG</think><answer> RIGHT </answer>", 1),
        ("<think>RIGHT</think>WRONG", 0),
        ("<think><answer>RIGHT</answer>", 0),
        ("<answer>WRONG</answer><answer>RIGHT</answer>", 0),
        ("WRONG or RIGHT", 0),
        ("RIGHT or WRONG", 0),
    ],
)
def test_only_the_one_final_answer_counts(reward, right, wrong, form, score):
    assert reward(form.replace("RIGHT", right).replace("WRONG", wrong), right) == score


@pytest.mark.parametrize(
    "text", ["It is 142.", "4.5", "0.4", "-4", "-$4", "4,000", "3/4", "A4", "2^4", "1, 2, 3, 4", "4 5 6", "3\n4\n5"]
)
def test_contains_takes_no_part_of_a_number_and_no_list_of_guesses(text):
    assert contains(text, 4) == contains(text, "4") == 0


@pytest.mark.parametrize("text", ["4", "It is 4.", "3 + 1 = 4", "**4**", "$4.00", "4kg", "答案是4。", "4, I think"])
def test_contains_finds_a_whole_number(text):
    assert contains(text, 4) == contains(text, "4") == contains(text, 4.0) == 1


def test_contains_finds_whole_words():
    assert [contains("Limassol", "Lima"), contains("I know", "no"), contains("Lima's", "Lima")] == [0, 0, 1]
    assert [contains("首都是北京市", "北京"), contains("Use C++.", "C++"), contains("cafe\u0301", "café")] == [1, 1, 1]


def test_exact_compares_a_number_by_its_value_and_text_as_text():
    assert [exact("7", 7.0), exact("7.0", 7), exact("1,200", 1200), exact("true", True), exact("0.00001", 1e-5)] == [
        1
    ] * 5
    assert [exact("7.1", 7), exact("3.1", "3.10"), exact("1", True), exact("nan", float("nan"))] == [0, 0, 0, None]


def test_json_ignores_the_nulls_with_which_parquet_pads_an_answer():
    answers = [{"name": "Ada", "pets": [{"cat": 1}]}, {"age": 3, "pets": [{"dog": 2}]}]
    pq.write_table(pa.table({"prompt": ["a", "b"], "answer": answers}), "rows.parquet")
    data = Recipe(model="a/b", data={"train": "rows.parquet"}, reward="json").data
    answer = RowIndex(data.train, data, "data.train", lambda task: None)[0].roles["answer"]
    assert valid_json('{"name": "Ada", "pets": [{"cat": 1}]}', answer) == 1
    assert valid_json('{"name": "Ada", "pets": [{"cat": 1}], "age": 3}', answer) == 0
    assert valid_json('{"pets": [{"cat": 1}]}', answer) == 0
    assert valid_json("{}", '{"name": null}') == valid_json('{"a": 1, "a": 2}', {"a": 2}) == 0


@pytest.mark.parametrize(
    ("reward", "completion", "answer", "score"),
    [
        (contains, "On July 20, 1969.", 1969, 1),
        (contains, "In 1969, 3 men flew.", 1969, 1),
        (contains, "It is 3, 4 or 5.", 3, 0),
        (contains, "It is 4 million", 4, 0),
        (contains, "It is 3-4", 3, 0),
        (contains, "A, B, C, D", "C", 0),
        (contains, "A, B and C", "A", 0),
        (contains, "It is C, I think.", "C", 1),
        (contains, "yes/no", "no", 0),
        (contains, "yes/no", "yes", 0),
        (contains, "C++", "C", 0),
        (math_answer, r"\boxed{5\text{ thousandths}}", "5", 0),
        (math_answer, "The answer is 5 squared.", "5", 0),
        (math_answer, "The answer is 2 and a half.", "2", 0),
        (math_answer, "The answer is 2 and a half.", "2.5", 1),
        (math_answer, r"\boxed{\textbf{(C) } 12}", "C", 1),
        (math_answer, r"\boxed{\textbf{(B) } 12}", "C", 0),
        (math_answer, r"\boxed{(C) \text{ or } (D)}", "C", 0),
    ],
)
def test_the_words_around_a_value_decide_whether_it_is_the_answer(reward, completion, answer, score):
    assert reward(completion, answer) == score
