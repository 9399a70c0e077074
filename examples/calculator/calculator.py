"""The calculator tool that the model calls, and the reward for its final answer."""

import operator
import re

OPERATIONS = {"+": operator.add, "-": operator.sub, "*": operator.mul}


def calculate(expression: str) -> int:
    """Add, subtract or multiply two whole numbers."""
    # The model writes the expression, so it is parsed here and never passed to eval().
    found = re.fullmatch(r"\s*(\d{1,18})\s*([-+*])\s*(\d{1,18})\s*", expression)
    if not found:
        raise ValueError("write two whole numbers with +, - or * between them")
    return OPERATIONS[found[2]](int(found[1]), int(found[3]))


def correct(completion: str, answer: int) -> float:
    """Give 1 if the last number in the last turn is the answer. A turn that is still a tool call gets 0."""
    numbers = re.findall(r"-?\d+", completion.replace(",", ""))
    return float("<tool_call>" not in completion and numbers[-1:] == [str(answer)])
