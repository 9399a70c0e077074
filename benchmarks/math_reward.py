"""Counts the errors of the `math` reward, and of plain Math-Verify, on model-labelled pairs.

python -m benchmarks.math_reward [--show]
"""

import logging
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from trimtab.rewards.math_answer import math_answer

FOLDER = Path(__file__).with_name("math_pairs")


class Pair(NamedTuple):
    """A row's answer and a completion, with a label that says whether the completion is right."""

    is_right: bool
    answer: str
    completion: str


def read_pairs(path: Path) -> list[Pair]:
    lines = [line for line in path.read_text(encoding="utf-8").splitlines() if not line.startswith("#")]
    fields = (line.replace("⏎", "\n").split(" ¦ ") for line in lines)
    return [Pair(label == "1", answer, completion) for label, answer, completion in fields]


def math_verify(completion: str, answer: str) -> bool:
    """Math-Verify with its defaults. It finds LaTeX only between delimiters, so a bare answer is given them."""
    from math_verify import parse, verify

    is_bare = not any(mark in answer.replace(r"\$", "") for mark in ("$", "####", r"\boxed"))
    return verify(parse(f"${answer}$" if is_bare else answer), parse(completion))


def errors(reward: Callable[[str, str], object], pairs: list[Pair]) -> list[Pair]:
    return [pair for pair in pairs if bool(reward(pair.completion, pair.answer)) != pair.is_right]


def main() -> None:
    logging.disable()
    print("| Pairs | Reward | Wrong answers accepted | Right answers rejected |\n|---|---|--:|--:|")
    for path in sorted(FOLDER.glob("*.txt")):
        pairs = read_pairs(path)
        right = sum(pair.is_right for pair in pairs)
        for name, reward in {"`math`": math_answer, "Math-Verify": math_verify}.items():
            mistakes = errors(reward, pairs)
            rejected = sum(pair.is_right for pair in mistakes)
            print(
                f"| {path.stem} | {name} | {len(mistakes) - rejected} of {len(pairs) - right} | {rejected} of {right} |"
            )
            if "--show" in sys.argv and reward is math_answer:
                print(*mistakes, sep="\n")


if __name__ == "__main__":
    main()
