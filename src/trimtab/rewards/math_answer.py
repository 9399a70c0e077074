"""The `math` reward. `math_extraction` finds the stated answer, and `math_equivalence` compares it with the row's."""

import math
import re
from functools import lru_cache
from typing import Any

from trimtab.rewards.final_answer import final_answer
from trimtab.rewards.math_equivalence import same_answer
from trimtab.rewards.math_extraction import is_prose, stated_answer
from trimtab.rewards.math_notation import plain_notation

# A marked answer, several lines or sentences, a label before a colon, or a script other than Latin and Greek.
_SIGNS_OF_A_SOLUTION = re.compile(
    r"####|\\boxed|\\fbox|\n(?!.*\\end)|\. |[^\W\d][\"'*]*: |[\u0400-\u1fff\u3040-\ud7af]", re.DOTALL
)


def math_answer(completion: str, answer: Any) -> float | None:
    """Score 1 if the completion's final answer has the value of the row's, which may be a worked solution."""
    values = answer if isinstance(answer, list | tuple) else [answer]
    present = [value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value))]
    expected = ", ".join(filter(None, (_extract_answer(str(value)) for value in present)))
    if not expected:
        return None
    return float(same_answer(expected, _extract_answer(completion)))


def warm_up() -> None:
    """Import SymPy and call the parser once. That takes seconds, which must not count against the time limit."""
    math_answer(r"\boxed{\frac{x}{2}}", "0.5x")


math_answer.warm_up = warm_up  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def _extract_answer(text: str) -> str:
    """Return a single line without words as it is. Treat any other text as a solution, and extract its answer."""
    text = final_answer(text)
    is_solution = _SIGNS_OF_A_SOLUTION.search(text) or is_prose(text)
    return stated_answer(text) if is_solution else plain_notation(text)
