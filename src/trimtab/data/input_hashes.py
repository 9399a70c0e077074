"""Hashes the input that the model gets before each answer of a row, so that rows which share an input can be found.

These are Python's own 64-bit hashes, which differ between processes. They are only compared, and never stored.
"""

import json
import re
from array import array
from collections.abc import Iterable, Sequence

from trimtab.core.records import Message, Task
from trimtab.data.messages import images_in, text_of
from trimtab.data.parsed_rows import ChatRow, Conversation, Document, ParsedRow, conversations_of

TurnHashes = tuple[int, int, bool]
"""For one assistant turn: a hash of its input, a hash of the exchange (input and answer), and whether it is learned.

The two hashes are equal where the row gives no single answer, as in the last turn for RL and DPO.
"""

_ASSISTANT_LABEL = re.compile(
    r"\b(?:Assistant|ASSISTANT|Response|Answer):|\[/INST\]|<\|assistant\|>|<\|im_start\|>assistant"
    r"|assistant<\|end_header_id\|>|<start_of_turn>model"
)


class InputHashes:
    """The `TurnHashes` of all rows, in flat arrays. Each row's turns end with its last learned one."""

    def __init__(self) -> None:
        self.inputs, self.exchanges, self.is_learned = array("q"), array("q"), array("b")
        self.offsets = array("q", [0])
        """The turns of row `n` are those from `offsets[n]` up to `offsets[n + 1]`."""

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def append(self, turns: Iterable[TurnHashes]) -> None:
        for input_hash, exchange_hash, is_learned in turns:
            self.inputs.append(input_hash)
            self.exchanges.append(exchange_hash)
            self.is_learned.append(is_learned)
        self.offsets.append(len(self.inputs))

    def select(self, numbers: Sequence[int]) -> "InputHashes":
        """Return the hashes of these rows only."""
        selected = InputHashes()
        for number in numbers:
            turns = range(self.offsets[number], self.offsets[number + 1])
            selected.append((self.inputs[n], self.exchanges[n], bool(self.is_learned[n])) for n in turns)
        return selected


def single_turn(input_hash: int) -> list[TurnHashes]:
    """Return the turns of a row that has one input and no single answer."""
    return [(input_hash, input_hash, True)]


def hash_turns(row: ParsedRow, default_system: str | None, *, learns_last_only: bool) -> list[TurnHashes]:
    """Hash a row's turns. `default_system` is the system prompt of a row that has none of its own."""
    if isinstance(row, Document):
        return single_turn(hash(row.text.strip()))
    if isinstance(row, Task) and isinstance(row.prompt, str) and not row.tools:
        return single_turn(_hash_text_prompt(row.prompt))
    conversation = conversations_of(row)[0]
    if conversation.is_raw:
        return _hash_transcript(conversation.messages[0]["content"])
    has_one_answer = isinstance(row, ChatRow) and len(row.conversations) == 1
    if conversation.is_text_only and not conversation.tools:
        prompt = _hash_text_prompt(conversation.messages[0]["content"])
        return [(prompt, _extend_hash(prompt, conversation.messages[1]) if has_one_answer else prompt, True)]
    learned = conversation.answer_turns[-1:] if learns_last_only else conversation.answer_turns
    turns = _hash_conversation(conversation, learned, default_system and default_system.strip())
    return turns if has_one_answer else turns[:-1] + single_turn(turns[-1][0])


def _hash_conversation(chat: Conversation, learned: Sequence[int], default_system: str | None) -> list[TurnHashes]:
    messages = chat.messages[: learned[-1] + 1] if learned else chat.messages
    running = hash(json.dumps(chat.tools, sort_keys=True, default=str)) if chat.tools else 0
    turns = []
    for index, message in enumerate(messages):
        if index == 0 and message["role"] == "system" and text_of(message["content"]).strip() == default_system:
            continue  # A row without this message gives the model the same input.
        before, running = running, _extend_hash(running, message)
        if message["role"] == "assistant":
            turns.append((before, running, index in learned))
    return turns if learned else turns + single_turn(running)


def _hash_transcript(shared: str) -> list[TurnHashes]:
    """Hash the text with which both sides of a pair begin. What follows its last assistant label is not input."""
    ends = [label.end() for label in _ASSISTANT_LABEL.finditer(shared)] or [len(shared)]
    *earlier, last = (_hash_text_prompt(shared[:end]) for end in ends)
    return [(input_hash, input_hash, False) for input_hash in earlier] + single_turn(last)


def _hash_text_prompt(text: str) -> int:
    """Return the hash that the text would have as the only user message."""
    return hash((0, "user", text.strip()))


def _extend_hash(before: int, message: Message) -> int:
    """Add a message to a hash, ignoring its call ids and outer white space."""
    content = message["content"]
    if isinstance(content, str) and "tool_calls" not in message:
        return hash((before, message["role"], content.strip()))
    calls = [json.dumps(call["function"], sort_keys=True, default=str) for call in message.get("tool_calls", ())]
    return hash((before, message["role"], text_of(content).strip(), *images_in([message]), *calls))
