"""Decides whether two answers have the same value. Numbers are compared here, and algebra by Math-Verify."""

import logging
import re
from dataclasses import dataclass
from decimal import Context, Decimal
from fractions import Fraction
from functools import cache, lru_cache
from typing import Any

from trimtab.rewards.math_notation import (
    CHANGES_THE_NUMBER,
    FUNCTIONS,
    GROUPED_NUMBER,
    MAGNITUDES,
    UNITS,
    as_latex,
    closing_bracket,
    with_digits,
)

_MAX_EXPONENT = 10_000
_MAX_VALUES = 64
_SPARE_CHARACTERS = 400
"""An answer this much longer than expected comes from a model repeating itself, and would take seconds to parse."""
_ROUNDED_DIGITS = 5
"""A decimal with this many significant digits may stand for a non-terminating one, as 0.33333 does for 1/3."""
_FLOAT_DIGITS = 12
"""A decimal with more significant digits than this was printed from a float, and its last ones are noise."""

_TEXT = re.compile(r"\\(?:text[a-z]*|math(?:rm|bf|it|sf)|mbox|operatorname|boldsymbol) *\{((?:[^{}]|\{[^{}]*\})*)\}")
_SEPARATOR = re.compile(rf"(?P<kept>(?<![\d.,]\d)(?<![\d.])(?:{GROUPED_NUMBER}))|[(\[{{}}\])]|[,;]|\b(?:and|or)\b")
_DECIMAL = re.compile(r"([-+]?(?:\d+\.?\d*|\.\d+))(?: *(?:\\times|\\cdot|\*) *10\^\{([-+]?\d{1,4})\})?")
_FRACTION = re.compile(r"(-?) *(?:(\d+)(?: +| *(?=\\)))?(?:(\d+) */ *(\d+)|\\frac *\{(\d+)\} *\{(\d+)\})")
_REPEATING = re.compile(r"(-?)(\d*)\.(\d*?)(?:\\(?:overline|bar|dot) *\{?(\d+)\}?|(\d+?)\5+\d?(?:\.\.\.|\\l?dots))")
_UNFINISHED = re.compile(
    r".*[\d)}] *[-+] *[\d(\\a-z].*|.*\\(?:arc)?(?:sin|cos|tan).*|[-\d. ()]+(?:(?:\*|\\times|\\cdot)[-\d. ()]+)+"
)
"""A sum, a product of plain numbers or a trigonometric function that has not been worked out."""
_CURRENCY = re.compile(r"\\?\$|[€£¥₹]|\\(?:pounds|euro)\b|\b(?:Rs\.?|USD|EUR)(?= *\d)")
_LEAD = re.compile(
    r"^(?:(?:the|final|answer|is|about|approximately|option)\b[ :]*|\\approx|=>?|->|→| )+", re.IGNORECASE
)
_UNIT = re.compile(
    r"(?<=[\d})i°])(?P<unit> *° ?[CF]?| *[a-zA-Z\u4e00-\u9fff](?:[a-zA-Z\u4e00-\u9fff ./'-]|\^\{?-?\d\}?|\\cdot)*)$"
)
_CHANGES_THE_VALUE = re.compile(rf"\b(?:{FUNCTIONS}|{CHANGES_THE_NUMBER}|dozen|not|wrong|incorrect|infinity)\b")
_CHOICE_WITH_VALUE = re.compile(r"\( ?([A-E]) ?\)(?!.*\b[A-E]\b).+")
_RELATION = re.compile(r"[<>]|\\[lgn]eq?(?![a-z])|\\[lg]t\b")
_COMMAND_OR_SUBSCRIPT = re.compile(r"\\(?:begin|end)\{\w+\*?\}|\\[a-zA-Z]+|_\{[^{}]*\}")


@dataclass(frozen=True)
class _Value:
    """One value of an answer, separated from its variable name, unit and scale."""

    formula: str
    name: str | None = None
    """The `x` of `x = 5`."""
    unit: str | None = None
    is_percentage: bool = False
    factor: int = 1
    """The 1,000,000 of "2.5 million"."""


def same_answer(expected: str, given: str) -> bool:
    """Whether two answers in plain notation hold the same values, no more and no fewer."""
    if len(given) > _SPARE_CHARACTERS + 2 * len(expected):
        return False
    expected, given = _strip_markup(expected), _strip_markup(given)
    if not given:
        return False
    if "." in expected and "," not in expected:  # Then the comma of 2,74 is a decimal one.
        given = re.sub(r"^(-?\d+),(\d\d?)(?![\d,.])", r"\1.\2", given)
    if _as_words(expected) == _as_words(given):
        return True
    if (choice := _CHOICE_WITH_VALUE.fullmatch(given)) and _as_words(expected) == choice[1].casefold():
        return True
    (expected_brackets, wanted), (given_brackets, offered) = _elements(expected), _elements(given)
    if len(offered) > _MAX_VALUES + len(wanted):
        return False
    if expected_brackets or given_brackets:  # A point, a vector or an interval.
        if _RELATION.search(expected + given):
            return _same_by_algebra(expected, given)
        are_alike = len({expected_brackets, given_brackets} - {""}) == 1 and len(wanted) == len(offered)
        return are_alike and all(map(same_answer, wanted, offered))
    if len(wanted) == len(offered) == 1:
        return _same_value(wanted[0], offered[0])
    if len(wanted) == 1 and re.fullmatch(r"[1-9]\d{1,2}(?:,[1-9]\d\d)+", expected):  # 45,135 may be two numbers.
        wanted = wanted if all(same_answer(expected, value) for value in offered) else expected.split(",")
    matches = [[same_answer(one, other) for other in offered] for one in wanted]
    # A value may be said twice, as in "1/2, or 0.5", unless the expected answer itself counts repeats.
    is_complete = all(map(any, matches)) and all(map(any, zip(*matches, strict=True)))
    return is_complete and (len(wanted) in (1, len(offered)) or len(set(wanted)) == len(wanted))


def _strip_markup(answer: str) -> str:
    """Remove markup, currency signs and the words that lead up to a value."""
    count = 1
    while count:
        answer, count = _TEXT.subn(lambda match: match[1] if match[1] in ("e", "i") else f" {match[1]} ", answer)
    answer = re.sub(r"\\(?:begin|end)\{(?:align|equation|gather)[a-z]*\*?\}|\*\*|\\[()\[\]]", " ", answer)
    if "matrix" not in answer and "array" not in answer:
        answer = answer.replace("&", "").replace("\\\\", " ")
    answer = _LEAD.sub("", " ".join(_CURRENCY.sub("", answer).split()))
    answer = re.sub(r"(?<!\.)\.$", "", answer).strip(' ,"')
    answer = re.sub(r"^[a-z] ?\\in(?![a-z]) ?|\( ?[a-z](?: ?, ?[a-z])+ ?\) ?= ?", "", answer)
    if answer.startswith("{") and closing_bracket(answer, 0) == len(answer) - 1:
        return _strip_markup(answer[1:-1])
    return answer if re.search(r"\d", answer) else with_digits(answer)


def _as_words(answer: str) -> str:
    """Normalize an answer for comparison as text, as a name or the letter of a choice needs."""
    answer = re.sub(r"^\(? ?([A-Ea-e]) ?\)$", r"\1", answer)
    return re.sub(r"(?<!\d) | (?!\d)", "", answer).casefold()


def _elements(answer: str) -> tuple[str, list[str]]:
    """Return an answer's values. If their order matters, also return the brackets around them."""
    if answer.startswith(r"\{") and closing_bracket(answer, 1) == len(answer) - 1:
        return "", _split(answer[2:-2], is_bracketed=True) or [r"\emptyset"]
    if answer[:1] in ("(", "[") and closing_bracket(answer, 0) == len(answer) - 1:
        inner = _split(answer[1:-1], is_bracketed=True)
        return (answer[0] + answer[-1], inner) if len(inner) > 1 else ("", inner or [answer])
    parts = [piece.strip() for part in _split(answer) for piece in part.split(r"\cup")]
    values = []
    for part in parts:
        values += [part.replace(r"\pm", sign) for sign in "+-"] if r"\pm" in part else [part]
    return "", values or [answer]


def _split(text: str, *, is_bracketed: bool = False) -> list[str]:
    """Split at the commas and conjunctions outside brackets. In `(1,200)`, the comma is not that of thousands."""
    if is_bracketed and ", " not in text:
        text = text.replace(",", ", ")
    parts, start, depth = [], 0, 0
    for match in _SEPARATOR.finditer(text):
        if match[0] in "([{)]}":
            depth += 1 if match[0] in "([{" else -1
        elif depth == 0 and not match["kept"]:
            parts.append(text[start : match.start()])
            start = match.end()
    return [stripped for part in (*parts, text[start:]) if (stripped := part.strip())]


def _same_value(expected: str, given: str) -> bool:
    if _RELATION.search(expected) or _RELATION.search(given):
        return _same_by_algebra(expected, given)
    if _is_equation(expected) or ("=" in expected and _is_equation(given)):
        return _same_by_algebra(expected, given)
    # The letter of "5m" is a unit, unless the expected answer has it as a variable.
    attached = re.search(r"(?<=\d)[mgsLNJWV](?=(?:\^\{?\d\}?|/s.*)?$)", given)
    if attached and any(_number(value.formula) is not None for value in _readings(expected)):
        given = f"{given[: attached.start()]} {given[attached.start() :]}"
    return any(_agree(one, other) for one in _readings(expected) for other in _readings(given))


def _is_equation(answer: str) -> bool:
    """Whether it relates variables, as `x + y = 1` does, and does not just name or work out a value."""
    left, *right = answer.split("=")
    has_variable = re.search(r"(?<![a-zA-Z\\])[a-z](?![a-zA-Z])", left)
    return len(right) == 1 and bool(has_variable) and bool(re.search(r"[-+^]|^\d", left.strip()))


def _readings(answer: str) -> list[_Value]:
    """Return the last value in a chain of equalities. Both sides of `1/3 ≈ 0.33` count, and neither of `3 ≈ 4`."""
    *earlier, last = re.split(r"(=|\\approx)", answer)
    name = earlier[0].replace(" ", "") if earlier and re.fullmatch(r"[a-zA-Z]\s*", earlier[0]) else None
    rounded = _value(last, name)
    if not earlier or earlier[-1] == "=":
        return [rounded]
    exact = _value(earlier[-2], name)
    one, other = _number(exact.formula), _number(rounded.formula)
    if one is None or other is None or (exact.unit != rounded.unit and None not in (exact.unit, rounded.unit)):
        return [rounded]
    scales = [1, 100] if rounded.is_percentage and not exact.is_percentage else [1]
    last_place = _precision(rounded.formula)[1] or 1
    is_close = any(abs(one * scale - other) < max(abs(other) / 50, last_place) for scale in scales)
    return [rounded, exact] if is_close else []


def _value(text: str, name: str | None) -> _Value:
    text = re.sub(rf"(?<![\d.])(?:{GROUPED_NUMBER})", lambda match: match[0].replace(",", ""), text.strip())
    text = re.sub(r"(?<=\d)(?:\^\{? *)?(?:st|nd|rd|th)\b *\}?", "", text)
    text = re.sub(r"^\( ?[A-E] ?\) *(?=[-\d\\])", "", text)  # The letter of a choice, before its value.
    factor = 1
    unit = None
    if magnitude := re.search(rf"(?<=\d) ?({'|'.join(MAGNITUDES)})\b", text):
        factor, text = MAGNITUDES[magnitude[1]], text[: magnitude.start()] + text[magnitude.end() :]
    if percentage := re.fullmatch(r"(.*?) *%[a-zA-Z ]*", text):
        text = percentage[1]
    elif based := re.fullmatch(r"(\d[\dA-F.]*)_\{?(\d+)\}?", text):
        text, unit = based[1], f"base {based[2]}"
    elif match := next((ending for ending in _unit_candidates(text) if _is_unit(ending["unit"])), None):
        text, unit = text[: match.start()], _known_unit(match["unit"])
    return _Value(as_latex(text.strip()), name, unit, bool(percentage), factor)


def _unit_candidates(text: str) -> list[re.Match[str]]:
    """Return the endings that may be a unit, longest first. None starts inside a word."""
    starts = [match.start() for match in re.finditer(r"(?<=[\d})])|(?<=\\pi)", text)]
    return [match for start in starts[-8:] if (match := _UNIT.match(text, start))]


def _is_unit(ending: str) -> bool:
    """Whether what follows a number is a unit or a noun. A letter right after it, as in `5m`, is a variable."""
    first = re.split(r"[ ./^\\-]", ending.strip())[0]
    if _CHANGES_THE_VALUE.search(ending) and not re.search(r"\w squared|\w cubed", ending):
        return False
    if "°" in ending or not first.isascii():
        return True
    if first in UNITS:
        return len(first) > 1 or ending.startswith(" ")
    is_word = first in ("sq", "in", "a", "of", "C") or (len(first) > 2 and bool(re.search("[aeiouy]", first[1:])))
    return ending.startswith(" ") and is_word and first != "xyz" and (first != "a" or ending.strip() != "a")


def _known_unit(ending: str) -> str | None:
    """Return the canonical spelling of a single common unit, or None for other words, which cannot be compared."""
    return "deg" if ending.strip() == "°" else UNITS.get(ending.strip(" ."))


def _agree(expected: _Value, given: _Value) -> bool:
    if len({expected.name, given.name} - {None}) > 1 or len({expected.unit, given.unit} - {None}) > 1:
        return False
    if re.fullmatch(r"\d\d?:[0-5]\d", expected.formula):  # A time of day is no ratio: 4:30 is not 2:15.
        return expected.formula.lstrip("0") == given.formula.lstrip("0")
    is_plain = _DECIMAL.fullmatch(expected.formula) or _FRACTION.fullmatch(expected.formula)
    if is_plain and _UNFINISHED.fullmatch(given.formula):
        return False  # To repeat what the question asks to work out is not to answer it.
    one, other = _number(expected.formula), _number(given.formula)
    if one is None or other is None:
        return expected.factor == given.factor and _same_by_algebra(expected.formula, given.formula)
    scales = [Fraction(given.factor, expected.factor)]
    if expected.is_percentage != given.is_percentage:  # Datasets write 25% as 25 or as 0.25.
        scales.append(scales[0] * (100 if expected.is_percentage else Fraction(1, 100)))
    allowed = (
        _allowed_error(expected.formula, given.formula, other),
        _allowed_error(given.formula, expected.formula, one),
    )
    return any(abs(one - other * scale) <= max(allowed[0], allowed[1] * scale) for scale in scales)


def _allowed_error(formula: str, other_formula: str, other: Fraction) -> Fraction:
    """Return how far rounding may have moved a number from the other. Two exact numbers must be equal."""
    digits, last_place = _precision(formula)
    other_digits, _ = _precision(other_formula)
    if digits > _FLOAT_DIGITS:
        return last_place * 10 ** (digits - _FLOAT_DIGITS) / 2
    is_non_terminating = other_digits > _FLOAT_DIGITS or (not other_digits and not _has_short_decimal(other))
    return last_place / 2 if digits >= _ROUNDED_DIGITS and is_non_terminating else Fraction(0)


def _has_short_decimal(number: Fraction) -> bool:
    """Whether it can be written exactly in 20 significant digits, so that nobody need round it."""
    return Fraction(Context(prec=20).divide(Decimal(number.numerator), Decimal(number.denominator))) == number


def _precision(formula: str) -> tuple[int, Fraction]:
    """Return the significant digits of a decimal and the value of its last place, or zeros if it is not a decimal."""
    match = _DECIMAL.fullmatch(formula)
    whole, _, decimals = match[1].lstrip("+-").partition(".") if match else ("", "", "")
    if not match or not decimals.strip("0"):
        return 0, Fraction(0)
    return len((whole + decimals).lstrip("0")), Fraction(10) ** (int(match[2] or 0) - len(decimals))


@lru_cache(maxsize=1024)
def _number(formula: str) -> Fraction | None:
    """Return the value of a real number: exact if it is rational, and otherwise to 40 digits."""
    try:
        if match := _DECIMAL.fullmatch(re.sub(r"^([-+]) +", r"\1", formula)):
            return Fraction(match[1]) * Fraction(10) ** int(match[2] or 0)
        if match := _FRACTION.fullmatch(formula):
            sign, whole, *terms = match.groups()
            return (int(whole or 0) + Fraction(*map(int, filter(None, terms)))) * (-1 if sign else 1)
        if match := _REPEATING.fullmatch(formula):
            sign, whole, head, period = match[1], match[2], match[3], match[4] or match[5]
            tail = Fraction(int(period), 10 ** len(period) - 1)
            return (int(whole + head or 0) + tail) / 10 ** len(head) * (-1 if sign else 1)
        expression = _expression(formula)
        if not getattr(expression, "is_number", False):
            return None
        if (exact := expression.doit()).is_Rational:
            return Fraction(exact.p, exact.q)
        # Rounding makes two forms of one irrational number the same fraction.
        return Fraction(str(exact.evalf(60).evalf(40)))
    except Exception:  # Such as a division by zero, or a number that is not real.
        return None


def _same_by_algebra(expected: str, given: str) -> bool:
    one, other = _expression(as_latex(expected)), _expression(as_latex(given))
    is_word = re.fullmatch(r"[a-zA-Z ]{2,}", expected) and not _is_product(expected)
    if one is None or other is None or is_word:
        return False
    options = {"timeout_seconds": None, "allow_set_relation_comp": True}
    return bool(_math_verify().verify(one, other, **options))


def _is_product(letters: str) -> bool:
    """Whether letters are variables, which may be reordered. The letters of a word may not: "eat" is not "tea"."""
    return list(letters) == sorted(letters)


def _has_words(formula: str) -> bool:
    """Whether a text has words, and not only variables, products such as `2xy`, and LaTeX's commands."""
    bare = _COMMAND_OR_SUBSCRIPT.sub("_", formula)
    if re.search(r"(?:[^\W\d_]{2,} ){2}[^\W\d_]{2}|[^\W\d_]{8}", bare):  # Three runs of letters, or a long one.
        return True
    runs = re.findall(r"[a-zA-Z]{3,}+(?![(^_])", bare)
    return any(re.search("[aeiou]", run[1:].lower()) and not _is_product(run) for run in runs)


@lru_cache(maxsize=1024)
def _expression(formula: str) -> Any:
    """Parse all of a formula, with its decimals as exact fractions. Return None if that cannot be done."""
    import sympy
    from latex2sympy2_extended import latex2sympy

    if _has_words(formula):  # The parser would take seconds to read each letter as a variable.
        return None
    if re.search(r"\d +\d", formula):  # The parser would add or multiply them.
        return None
    exact = re.sub(r"(\d*)\.(\d+)", lambda d: rf"(\frac{{{int(d[1] + d[2])}}}{{{10 ** len(d[2])}}})", formula)
    exact = re.sub(r"^([^:]+):([^:]+)$", r"\\frac{\1}{\2}", exact).replace("°", r"^\circ")
    try:
        expression = latex2sympy(exact.replace("%", r"\%"), normalization_config=None)
        if not isinstance(expression, sympy.Basic):
            return expression
        return None if _is_too_large(expression) else expression.subs(sympy.Symbol("i"), sympy.I)
    except Exception:  # The parser raises plain exceptions, and SymPy many kinds.
        return None


def _is_too_large(expression: Any) -> bool:
    """Whether it holds a power or factorial that is far too large to evaluate, such as 9^9^9^9."""
    import sympy

    for node in sympy.postorder_traversal(expression):  # Innermost first, so each size is safe to evaluate.
        if isinstance(node, sympy.Pow | sympy.factorial) and node.args[-1].is_number:
            size = abs(node.args[-1].evalf(5))
            if size.is_comparable and size > _MAX_EXPONENT:
                return True
    return False


@cache
def _math_verify() -> Any:
    import math_verify

    # Its own time limits need SIGALRM, so they are off, which it would warn of. The worker has a time limit.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify
