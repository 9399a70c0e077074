"""The `math` reward: does the completion's final answer equal the row's?"""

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
    """1 if the completion's final answer has the same value as the row's, which may be a whole worked solution."""
    values = answer if isinstance(answer, list | tuple) else [answer]
    present = [value for value in values if value is not None and not (isinstance(value, float) and math.isnan(value))]
    expected = ", ".join(filter(None, (_answer_in(str(value)) for value in present)))
    if not expected:
        return None
    return float(same_answer(expected, _answer_in(completion)))


def warm_up() -> None:
    """SymPy's import and the parser's first call take seconds, which must not count against a time limit."""
    math_answer(r"\boxed{\frac{x}{2}}", "0.5x")


math_answer.warm_up = warm_up  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def _answer_in(text: str) -> str:
    """A single line without words is all answer. Anything else is a solution that states one."""
    text = final_answer(text)
    is_solution = _SIGNS_OF_A_SOLUTION.search(text) or is_prose(text)
    return stated_answer(text) if is_solution else plain_notation(text)
