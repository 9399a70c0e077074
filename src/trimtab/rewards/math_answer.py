"""The `math` reward: does the completion's final answer equal the row's?"""

import logging
import re
from decimal import Decimal
from functools import cache, lru_cache
from typing import Any

_LARGEST_EXPONENT = 10_000
_NUMBER = re.compile(r"[-+]?[\d,]*\.?\d+")
_DELIMITER = re.compile(r"\$|\\boxed|\\\(|\\\[")
_PROSE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]{2,} +\w")


def math_answer(completion: str, answer: Any) -> float | None:
    """1 if math-verify finds the two equal. In either, what follows the last `####` is the answer."""
    if answer is None or not str(answer).strip():
        return None
    expected = _expected(format(Decimal(repr(answer)), "f") if isinstance(answer, float) else str(answer))
    if not expected:
        return None
    _, marker, final = completion.rpartition("####")
    given = (_given(final.strip().partition("\n")[0]) if marker else []) or _given(completion)
    if any(map(_is_astronomical, given)):
        return 0.0
    return float(_math_verify().verify(expected, given, timeout_seconds=None))


def warm_up() -> None:
    """SymPy's import and the parser's first call take seconds, which must not count against a time limit."""
    math_answer(r"\boxed{\frac{1}{2}}", "0.5")


math_answer.warm_up = warm_up  # type: ignore[attr-defined]


@cache
def _math_verify() -> Any:
    import math_verify

    # Its own time limits need SIGALRM, so they are off and it would warn of that. The worker's limit stands in.
    logging.getLogger("math_verify").setLevel(logging.ERROR)
    return math_verify


def _parse(text: str) -> list[Any]:
    return _math_verify().parse(text, parsing_timeout=None)


def _given(text: str) -> list[Any]:
    """A formula at the end is read whole even without delimiters. Otherwise 2^{9} would count as 9."""
    last = next((word.rstrip(".,") for word in reversed(text.split()) if any(map(str.isdigit, word))), "")
    if re.search(r"\^|\\[a-z]", last) and not _DELIMITER.search(text):
        return _parse(f"${last}$")
    return _parse(text)


@lru_cache(maxsize=256)
def _expected(answer: str) -> list[Any]:
    final = answer.rpartition("####")[2].strip()
    is_bare_formula = not (_NUMBER.fullmatch(final) or _DELIMITER.search(final) or _PROSE.search(final))
    return (_parse(f"${final}$") if is_bare_formula else []) or _parse(final)


def _is_astronomical(expression: Any) -> bool:
    """Whether it holds a power or factorial that could not be worked out in a lifetime, such as 9^9^9^9."""
    import sympy

    if not isinstance(expression, sympy.Basic):
        return False
    for node in sympy.postorder_traversal(expression):  # Innermost first, so each size is safe to evaluate.
        if isinstance(node, sympy.Pow | sympy.factorial) and node.args[-1].is_number:
            size = abs(node.args[-1].evalf(5))
            if size.is_comparable and size > _LARGEST_EXPONENT:
                return True
    return False
