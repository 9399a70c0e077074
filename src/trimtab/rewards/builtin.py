"""The built-in rewards, except `math` and `judge`. Those that need an answer return None if the row's is empty."""

from __future__ import annotations

import json
import math
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import partial
from typing import TYPE_CHECKING, Any

from trimtab.core.errors import InputError, did_you_mean
from trimtab.rewards.final_answer import final_answer
from trimtab.rewards.math_notation import CHANGES_THE_NUMBER, MAGNITUDES

if TYPE_CHECKING:
    from trimtab.rewards.conventions import EpisodeView

_NO_ANSWER: Any = object()
_NUMBER = re.compile(r"[-+]?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}\b)?")
# Scripts without spaces between words, such as Chinese and Thai, have no boundary to respect.
_LETTER = r"[^\W_\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u9fff\uac00-\ud7af]"
_OR_BEFORE = r"[\w*$\"',)] or (?:maybe |perhaps )?[*$\"'(]*\Z"
_OR_AFTER = r"[*$\"',)]* or\b"
# Text before or after a number that makes it part of a larger number, or one item of a list.
_JOINED_BEFORE = re.compile(rf"(?:{_LETTER}|\d[-–.,/:]|[\^√]\{{?|\d[,;]?\s+|\d,? and |{_OR_BEFORE})\Z")
_COUNTS_SOMETHING = r" (?!or\b|and\b|maybe\b|perhaps\b)[a-z]"
_JOINED_AFTER = re.compile(
    rf"[-–.,/:]\d|\^|;?[ ]+-?\d|,[ ]+-?\d++(?!{_COUNTS_SOMETHING})|\n-?\d+(?:\n|\Z)|,? and -?\d+\b(?! [a-z])"
    rf"|{_OR_AFTER}| (?:{'|'.join(MAGNITUDES)}|{CHANGES_THE_NUMBER}|and a half)\b"
)
_DAY_OF_A_DATE = re.compile(r"(?i)\b(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*\.? \d\d?,? \Z")
# Text that makes a word one of several alternatives, as in `yes/no` and `A, B, C`, or part of a name such as `C++`.
_OFFERED_BEFORE = re.compile(rf"{_OR_BEFORE}|\w/\Z")
_OFFERED_AFTER = rf"{_OR_AFTER}|/\w|\+\+|#"
_LIST_OF_LETTERS = re.compile(r"\b[A-Za-z]\b\)?(?:(?:[,;]? and |[,;] ?)\(?[A-Za-z]\b(?!'| (?!and\b)[a-z])\)?)+")


def exact(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """Score 1 if the final answer equals the row's, ignoring outer whitespace. Numbers are compared by value."""
    accepted = _accepted_answers(answer)
    predicted = _normalize(final_answer(completion), ignore_case)

    def equals(item: Any) -> bool:
        if _is_number(item):
            return bool(_NUMBER.fullmatch(predicted)) and _decimal(predicted) == _decimal(str(item))
        return predicted in _spellings(item, ignore_case)

    return float(any(map(equals, accepted))) if accepted else None


def contains(completion: str, answer: Any, ignore_case: bool = False) -> float | None:
    """Score 1 if the final answer has the row's as a whole word or number, and not as one of several alternatives."""
    accepted = _accepted_answers(answer)
    predicted = _normalize(final_answer(completion), ignore_case)

    def occurs(item: Any) -> bool:
        if _is_number(item) or _NUMBER.fullmatch(str(item).strip()):
            return _has_number(predicted, _decimal(str(item).strip()))
        return any(_has_words(predicted, words) for words in _spellings(item, ignore_case))

    return float(any(map(occurs, accepted))) if accepted else None


def regex(completion: str, pattern: str | None) -> float | None:
    """Score 1 if the pattern occurs in the completion. Reasoning is searched too, so that it can check a format."""
    return None if pattern in (None, "") else float(re.search(str(pattern), completion) is not None)


def valid_json(completion: str, answer: Any = _NO_ANSWER) -> float | None:
    """Score 1 if the final answer is JSON that equals the row's. With no answer column, any object or array does."""
    if _is_empty(answer):
        return None
    # A columnar file pads each object with the other rows' keys, as nulls. JSON that is stored as text is not padded.
    may_be_padded = not isinstance(answer, str)
    if isinstance(answer, str):
        try:
            answer = json.loads(answer)
        except ValueError:
            raise ValueError(f"the json reward compares with the answer, which is not JSON: {answer[:60]!r}") from None
    for text in (completion, final_answer(completion)):  # A tag within one of the JSON's strings is only text.
        try:
            value = json.loads(text, parse_constant=_reject_constant, object_pairs_hook=_reject_duplicate_keys)
        except (ValueError, RecursionError):
            continue
        if answer is _NO_ANSWER:
            return float(isinstance(value, dict | list))
        return float(_json_equal(value, answer, may_be_padded))
    return 0.0


def length(episode: Any, target: Any) -> float | None:
    """Score 1 at `target` tokens, and proportionally less on either side: 0.5 at half or twice as many."""
    if _is_empty(target):
        return None
    return min(episode.token_count, int(target)) / max(episode.token_count, int(target))


def _accepted_answers(answer: Any) -> list[Any]:
    return [item for item in (answer if isinstance(answer, list | tuple) else [answer]) if not _is_empty(item)]


def _is_empty(answer: Any) -> bool:
    is_missing = answer is None or (isinstance(answer, float) and math.isnan(answer))
    return is_missing or (isinstance(answer, str) and not answer.strip())


def _is_number(answer: Any) -> bool:
    return isinstance(answer, int | float | Decimal) and not isinstance(answer, bool)


def _decimal(number: str) -> Decimal:
    return Decimal(number.replace(",", ""))


def _spellings(answer: Any, ignore_case: bool) -> set[str]:
    """Return the texts that match a row's answer: without its reasoning, and a boolean as in Python or JSON."""
    texts = [str(answer), json.dumps(answer)] if isinstance(answer, bool) else [final_answer(str(answer))]
    return {_normalize(text, ignore_case) for text in texts} - {""}


def _normalize(text: str, ignore_case: bool) -> str:
    text = unicodedata.normalize("NFC", text).replace("\r\n", "\n").replace("−", "-")
    return text.casefold() if ignore_case else text


def _has_number(text: str, number: Decimal) -> bool:
    for match in _NUMBER.finditer(text):
        before = text[max(0, match.start() - 20) : match.start()]
        value = -_decimal(match[0]) if before.endswith("-$") else _decimal(match[0])
        is_joined_before = _JOINED_BEFORE.search(before) and not _DAY_OF_A_DATE.search(before)
        if value == number and not (is_joined_before or _JOINED_AFTER.match(text, match.end())):
            return True
    return False


def _has_words(text: str, words: str) -> bool:
    start = rf"(?<!{_LETTER})" if re.match(_LETTER, words[0]) else ""
    end = rf"(?!{_LETTER}|[.,]\d)" if words[-1].isdigit() else rf"(?!{_LETTER})" if re.match(_LETTER, words[-1]) else ""
    if len(words) == 1:
        text = _LIST_OF_LETTERS.sub("", text)
    return any(
        not _OFFERED_BEFORE.search(text[max(0, match.start() - 20) : match.start()])
        for match in re.finditer(rf"{start}{re.escape(words)}{end}(?!{_OFFERED_AFTER})", text)
    )


def _reject_constant(constant: str) -> None:
    raise ValueError(f"{constant} is not JSON")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(mapping := dict(pairs)) < len(pairs):
        raise ValueError("a key with two values offers two answers")
    return mapping


def _json_equal(value: Any, answer: Any, may_be_padded: bool) -> bool:
    """Compare JSON values. True does not equal 1, and a key that is null in a padded answer may be absent."""
    if isinstance(value, dict) and isinstance(answer, dict):
        has_keys = value.keys() <= answer.keys() if may_be_padded else value.keys() == answer.keys()
        return has_keys and all(_json_equal(value.get(key), answer[key], may_be_padded) for key in answer)
    if isinstance(value, list) and isinstance(answer, list):
        return len(value) == len(answer) and all(map(partial(_json_equal, may_be_padded=may_be_padded), value, answer))
    return value == answer and isinstance(value, bool) == isinstance(answer, bool)


def check_builtin_args(name: str, args: Mapping[str, Any]) -> None:
    """Refuse values in `args` with which one of the functions above could never work."""
    key = f"reward {name}"
    if name == "regex" and "pattern" in args:
        try:
            re.compile(str(args["pattern"]))
        except re.error as error:
            raise InputError(f"args.pattern is not a regular expression: {error}.", key=key) from None
    if name == "length" and "target" in args and not (type(args["target"]) is int and args["target"] > 0):
        raise InputError(f"args.target must be a number of tokens, 1 or more, not {args['target']!r}.", key=key)
    if not isinstance(args.get("ignore_case", False), bool):
        raise InputError(f"args.ignore_case must be true or false, not {args['ignore_case']!r}.", key=key)


@dataclass(frozen=True, repr=False)
class BuiltinConfig:
    """The constructor argument of a built-in reward that is a class. It has no repr, since `args` may hold secrets."""

    key: str
    args: Mapping[str, Any]
    raw_args: Mapping[str, Any]
    """The arguments as the recipe has them, with `${VARIABLE}` unexpanded."""
    time_limit: float
    max_new_tokens: int | None

    def error(self, name: str, problem: str, remedy: str | None = None) -> InputError:
        return InputError(f"args.{name} {problem}", key=self.key, remedy=remedy)

    def allow_only(self, names: Sequence[str]) -> None:
        for name in self.args:
            if name not in names:
                raise self.error(name, "is not an argument that this reward takes.", did_you_mean(name, names))


class Overlong:
    """The `overlong` reward, which is DAPO's soft overlong punishment (Yu et al., 2025)."""

    def __init__(self, config: BuiltinConfig) -> None:
        config.allow_only(["buffer"])
        if config.max_new_tokens is None:
            problem = "it needs a run that samples, up to sampling.max_new_tokens."
            raise InputError(problem, key=config.key, remedy="Remove it.")
        self._limit = config.max_new_tokens
        buffer = config.args.get("buffer")
        self._buffer = default_overlong_buffer(self._limit) if buffer is None else buffer
        if type(self._buffer) is not int or not 1 <= self._buffer <= self._limit:
            problem = f"must be a number of tokens from 1 to sampling.max_new_tokens ({self._limit}), not {buffer!r}."
            raise config.error("buffer", problem)

    # It is async so that no worker process is started for a subtraction.
    async def __call__(self, episode: EpisodeView) -> float:
        return overlong_penalty(max(episode.turn_tokens), self._limit, self._buffer)


def overlong_penalty(tokens: int, limit: int, buffer: int) -> float:
    """Return 0 up to `buffer` tokens before the limit, and from there fall linearly to −1 at the limit."""
    return max(-1.0, min(0.0, (limit - buffer - tokens) / buffer))


def default_overlong_buffer(limit: int) -> int:
    return max(1, limit // 5)
