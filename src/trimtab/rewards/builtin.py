"""The built-in rewards that compare text. Each returns None for a row whose answer is empty."""

import json
import re
from typing import Any

_NO_ANSWER: Any = object()


def exact(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """1 if the completion is the answer, white space around them aside."""
    accepted = _accepted(answer, ignore_case)
    return float(_folded(completion, ignore_case) in accepted) if accepted else None


def contains(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """1 if the answer occurs in the completion."""
    accepted = _accepted(answer, ignore_case)
    return float(any(text in _folded(completion, ignore_case) for text in accepted)) if accepted else None


def regex(completion: str, pattern: str) -> float:
    """1 if the pattern is found in the completion."""
    return float(re.search(str(pattern), completion) is not None)


def valid_json(completion: str, answer: Any = _NO_ANSWER) -> float | None:
    """1 if the whole completion is JSON that equals the answer; without an answer column, any object or array."""
    if answer is None or answer == "":
        return None
    if isinstance(answer, str):
        try:
            answer = json.loads(answer)
        except ValueError:
            raise ValueError(f"the json reward compares with the answer, which is not JSON: {answer[:60]!r}") from None
    try:
        value = json.loads(completion, parse_constant=_refuse)
    except (ValueError, RecursionError):
        return 0.0
    return float(isinstance(value, dict | list) if answer is _NO_ANSWER else _same(value, answer))


def length(episode: Any, target: int) -> float:
    """1 at `target` tokens, falling in proportion on either side: 0.5 at half or twice as many."""
    return min(episode.token_count, int(target)) / max(episode.token_count, int(target))


def _accepted(answer: Any, ignore_case: bool) -> list[str]:
    answers = answer if isinstance(answer, list | tuple) else [answer]
    return [text for item in answers if item is not None and (text := _folded(str(item), ignore_case))]


def _folded(text: str, ignore_case: bool) -> str:
    return text.strip().casefold() if ignore_case else text.strip()


def _refuse(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _same(value: Any, answer: Any) -> bool:
    """Equality in which true is not 1."""
    if isinstance(value, dict) and isinstance(answer, dict):
        return value.keys() == answer.keys() and all(_same(value[key], answer[key]) for key in value)
    if isinstance(value, list) and isinstance(answer, list):
        return len(value) == len(answer) and all(map(_same, value, answer))
    return value == answer and isinstance(value, bool) == isinstance(answer, bool)
