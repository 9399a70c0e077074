"""One line of `samples.jsonl` or `eval_samples.jsonl`, and the texts in it. The file may be anyone's."""

import json
import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError, field_validator

from trimtab.core.agent_calls import CallRecord
from trimtab.rewards.code_listing import Outcomes, parse_listing
from trimtab.studio.run_reader.tail import parse_line

SearchScope = Literal["anywhere", "model", "prompt"]


@dataclass(frozen=True)
class ProgramTests:
    """What one `code` reward found of a completion's program."""

    key: str
    """The entry of the sample's `rewards` that lists them."""
    outcomes: Outcomes
    passed: int
    total: int
    """It includes the tests that a long listing only counts."""


class SampleLine(BaseModel):
    """An episode, with its rewards."""

    step: int
    group: int = 0
    task_id: Any = None
    source: str | None = None
    prompt: Any = None
    answer: Any = None
    completion: str = ""
    messages: list[dict[str, Any]] | None = None
    calls: list[CallRecord] = []
    reward: float | None = None
    rewards: dict[str, Any] | None = None
    advantage: float | None = None
    finish_reason: str | None = None
    error: str | None = None
    settings: Any = None
    """In `eval_samples.jsonl`, the digest of what produced its evaluation."""

    @classmethod
    def parse(cls, line: bytes) -> Self | None:
        """Return None for a damaged line."""
        try:
            return cls.model_validate(parse_line(line))
        except ValidationError:
            return None

    @field_validator("reward", "advantage")
    @classmethod
    def _only_finite(cls, value: float | None) -> float | None:
        return value if value is not None and math.isfinite(value) else None

    @cached_property
    def conversation(self) -> list[dict[str, Any]]:
        return self.messages or [*self._row_prompt, {"role": "assistant", "content": self.completion}]

    @cached_property
    def opening(self) -> list[dict[str, Any]]:
        """The messages before the model's first turn. An `Env` or an agent may have written them, and not the row."""
        if not self.messages:
            return self._row_prompt
        if self.calls:
            return self.messages[: self.calls[0].message]
        examples = sum(message.get("role") == "assistant" for message in self._row_prompt[:-1])
        turns = [index for index, message in enumerate(self.messages) if message.get("role") == "assistant"]
        return self.messages[: turns[examples]] if examples < len(turns) else self.messages

    @property
    def program_tests(self) -> list[ProgramTests]:
        found = []
        for key, value in (rewards := self.rewards or {}).items():
            share = rewards.get(f"{key.removesuffix('/tests')}/passed")
            if key.endswith("/tests") and isinstance(value, str) and isinstance(share, int | float) and 0 <= share <= 1:
                outcomes, unlisted = parse_listing(value)
                total = len(outcomes) + unlisted
                found.append(ProgramTests(key, outcomes, round(share * total), total))
        return [tests for tests in found if tests.outcomes]

    def texts(self, scope: SearchScope) -> Iterator[tuple[str, str]]:
        """Yield each text that a search reads, after the name of its place. The completion comes first."""
        if scope != "prompt":
            yield "completion", self.completion
            for number, message in enumerate(self.conversation[len(self.opening) :], len(self.opening) + 1):
                if scope == "anywhere" or message.get("role") == "assistant":
                    place = f"message {number:,}, {message.get('role')}"
                    yield from ((place, text) for text in texts_of_message(message))
        if scope == "anywhere":
            yield "error", self.error or ""
            yield from ((key, value) for key, value in (self.rewards or {}).items() if isinstance(value, str))
        if scope != "model":
            yield from (("prompt", text) for message in self.opening for text in texts_of_message(message))

    @property
    def _row_prompt(self) -> list[dict[str, Any]]:
        given = self.prompt if isinstance(self.prompt, list) else [self.prompt] if self.prompt else []
        return [message if isinstance(message, dict) else {"role": "user", "content": message} for message in given]


def texts_of_message(message: Mapping[str, Any]) -> Iterator[str]:
    yield str(message.get("reasoning_content") or "")
    yield from map(text_of_part, parts_of(message))
    yield from map(format_tool_call, tool_calls_of(message))


def parts_of(message: Mapping[str, Any]) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else [content] if content else []


def text_of_part(part: Any) -> str:
    return str(part.get("text", f"[{part.get('type', 'unknown')}]") if isinstance(part, Mapping) else part)


def tool_calls_of(message: Mapping[str, Any]) -> list[Any]:
    return calls if isinstance(calls := message.get("tool_calls"), list) else []


def format_tool_call(call: Any) -> str:
    """Return a text such as `read(path="a.txt")`. Strings are not escaped, so that code keeps its lines and quotes."""
    function = call.get("function", call) if isinstance(call, Mapping) else call
    if not isinstance(function, Mapping):
        return str(function)
    arguments = function.get("arguments", {})
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    if isinstance(arguments, Mapping):
        arguments = ", ".join(f"{name}={_format_argument(value)}" for name, value in arguments.items())
    return f"{function.get('name')}({arguments})"


def _format_argument(value: Any) -> str:
    if not isinstance(value, str):
        return json.dumps(value, ensure_ascii=False)
    return f'"""\n{value}"""' if "\n" in value else f'"{value}"'
