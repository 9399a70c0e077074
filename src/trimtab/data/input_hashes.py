"""Hashes of what the model is given before each answer of a row, by which rows that share an input are found.

These are Python's own 64-bit hashes, which differ between processes. Only whether two are equal has a meaning.
"""

import json
import re
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from trimtab.core.records import Message, Task
from trimtab.data.messages import images_in, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of

Turn = tuple[int, int, bool]
"""An assistant's turn: a hash of its input, a hash of that input with the answer, and whether it is learned.

The second equals the first where the row gives no single answer, as in the last turn for RL and DPO.
"""

_ANSWER_LABEL = re.compile(
    r"\b(?:Assistant|ASSISTANT|Response|Answer):|\[/INST\]|<\|assistant\|>|<\|im_start\|>assistant"
    r"|assistant<\|end_header_id\|>|<start_of_turn>model"
)


@dataclass
class InputHashes:
    """The turns of all rows, one row after another. Each row's turns end with its last learned one."""

    inputs: "array[int]" = field(default_factory=lambda: array("q"))
    exchanges: "array[int]" = field(default_factory=lambda: array("q"))
    is_learned: "array[int]" = field(default_factory=lambda: array("b"))
    bounds: "array[int]" = field(default_factory=lambda: array("q", [0]))
    """The turns of row `n` are those from `bounds[n]` up to `bounds[n + 1]`."""

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def append(self, turns: Iterable[Turn]) -> None:
        for given, exchange, is_learned in turns:
            self.inputs.append(given)
            self.exchanges.append(exchange)
            self.is_learned.append(is_learned)
        self.bounds.append(len(self.inputs))

    def select(self, numbers: Sequence[int]) -> "InputHashes":
        """Return the hashes of these rows only."""
        selected = InputHashes()
        for number in numbers:
            turns = range(self.bounds[number], self.bounds[number + 1])
            selected.append((self.inputs[n], self.exchanges[n], bool(self.is_learned[n])) for n in turns)
        return selected


def only_turn(given: int) -> list[Turn]:
    """Return the turns of a row that has one input and no answer to tell apart from it."""
    return [(given, given, True)]


def hash_turns(item: ParsedRow, default_system: str | None, *, learns_last_only: bool) -> list[Turn]:
    """Hash a row's turns. `default_system` is the system prompt that a row without one of its own gets."""
    if isinstance(item, Document):
        return only_turn(hash(item.text.strip()))
    if isinstance(item, Task) and isinstance(item.prompt, str) and not item.tools:
        return only_turn(_hash_text_prompt(item.prompt))
    side = conversations_of(item)[0]
    if side.is_raw:
        return _hash_transcript(side.messages[0]["content"])
    has_one_answer = isinstance(item, ChatRow) and len(item.sides) == 1
    if side.was_text and not side.tools:
        given = _hash_text_prompt(side.messages[0]["content"])
        return [(given, _extended(given, side.messages[1]) if has_one_answer else given, True)]
    turns = _hash_conversation(side, side.answers[-1:] if learns_last_only else side.answers, default_system)
    return turns if has_one_answer else turns[:-1] + only_turn(turns[-1][0])


def _hash_conversation(side: Conversation, learned: Sequence[int], default_system: str | None) -> list[Turn]:
    messages = side.messages[: learned[-1] + 1] if learned else side.messages
    given = hash(json.dumps(side.tools, sort_keys=True, default=str)) if side.tools else 0
    turns = []
    for index, message in enumerate(messages):
        is_first_system = index == 0 and message["role"] == "system" and default_system is not None
        if is_first_system and text_of(message["content"]).strip() == str(default_system).strip():
            continue  # A row without it gives the model the same input.
        before, given = given, _extended(given, message)
        if message["role"] == "assistant":
            turns.append((before, given, index in learned))
    return turns if learned else turns + only_turn(given)


def _hash_transcript(shared: str) -> list[Turn]:
    """Hash the text with which both sides of a pair begin. Words after its last speaker's label are the answers'."""
    ends = [label.end() for label in _ANSWER_LABEL.finditer(shared)] or [len(shared)]
    inputs = [_hash_text_prompt(shared[:end]) for end in ends]
    return [(given, given, False) for given in inputs[:-1]] + only_turn(inputs[-1])


def _hash_text_prompt(text: str) -> int:
    return hash((0, "user", text.strip()))


def _extended(before: int, message: Message) -> int:
    """Add a message to a hash, whatever its spelling, ids and outer white space."""
    content = message["content"]
    if isinstance(content, str) and "tool_calls" not in message:
        return hash((before, message["role"], content.strip()))
    calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls", ())]
    return hash((before, message["role"], text_of(content).strip(), *images_in([message]), *calls))
