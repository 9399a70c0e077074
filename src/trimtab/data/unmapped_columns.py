"""Checks the columns that have no role, but whose names say that they are meant for the model or for the loss.

Training without such a column would teach something other than what the row says, so the row is refused. Any other
column without a role is treated as metadata, and is listed when the run starts.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from trimtab.core.records import Message
from trimtab.data.columns import CHAT_NAMES
from trimtab.data.errors import RowError, or_ignore
from trimtab.data.message_formats import is_empty, read_flag
from trimtab.data.messages import text_of
from trimtab.recipe.algorithm_specs import RowFormat

PROMPT_PARTS = ("input", "context", "passage", "choices", "options", "documents", "instruction")
_SYSTEM_PROMPTS = ("system", "system_prompt", "system_message")
_REASONING = ("reasoning", "thinking", "thought", "cot", "complex_cot", "chain_of_thought", "rationale")
_WEIGHTS = ("weight", "sample_weight", "loss", "loss_weight", "loss_scale", "loss_mask")
_MEDIA = ("audio", "audios", "video", "videos", "rejected_images")
_CALLS = ("tool_calls", "function_call", "tools", "functions")
_FLAG_TO_LEARN = re.compile(
    r"((is|do|should|use|used|include|keep)_)?((for|in)_)?(train|training|trainable|learn)(_on)?"
    r"|(should_)?(keep|include)"
)
_FLAG_TO_SKIP = re.compile(
    r"((is|should)_)?(skip|skipped|excluded?|ignored?|masked|discard|drop)(_((from|in|for)_)?(train|training|loss))?"
    r"|(no|not|dont|do_not)_(for_)?(train|training|learn|loss)"
)


def must_be_checked(column: str, row_format: RowFormat) -> bool:
    """Whether a column with this name and no role must not be left out silently."""
    name = column.strip().lower()
    if name in (*PROMPT_PARTS, *_SYSTEM_PROMPTS, *_MEDIA) or value_that_skips(name) is not None:
        return True
    if row_format == RowFormat.PROMPTS:
        return name in CHAT_NAMES
    return name in (*_WEIGHTS, *_CALLS) or (row_format == RowFormat.EXAMPLES and name in _REASONING)


def check_unmapped(column: str, value: Any, messages: Sequence[Message]) -> None:
    """Refuse a column that `must_be_checked`, unless it is empty or the row's messages already hold what it says."""
    name = column.strip().lower()
    if value_that_skips(name) is not None:
        check_skip_flag(column, value)
        return
    if is_empty(value) or (name in _WEIGHTS and read_flag(value)):
        return
    if name in CHAT_NAMES:
        if not _adds_turns(value, messages):
            return
        problem, fix = "has turns that the prompt lacks", f"Set data.columns.messages: {column}"
    elif name in _WEIGHTS:
        problem, fix = "may be a loss weight, and every row has the same one", 'Remove rows or give turns "weight": 0'
    elif name in _MEDIA:
        problem, fix = "holds media that cannot be shown to the model", "Remove those rows"
    elif name in _CALLS:
        problem, fix = "would not reach the model", "Write calls in the assistant's message, and tools in one column"
    elif appears_in(value, messages):
        return
    else:
        role = "reasoning" if name in _REASONING else "system" if name in _SYSTEM_PROMPTS else "prompt_suffix"
        problem, fix = "would not reach the model", f"Set data.columns.{role}: {column}"
    raise RowError(f'the column "{column}" {problem}.', remedy=or_ignore(fix, column))


def check_skip_flag(column: str, value: Any) -> None:
    """Refuse a row with a flag that may mean that it should not be trained on."""
    name = column.strip().lower()
    skips = False if name in _WEIGHTS else value_that_skips(name)
    if skips is not None and read_flag(value) is skips:
        problem = f'the column "{column}" is {value}, which may say not to learn the row.'
        raise RowError(problem, remedy=f"Remove such rows, or set data.ignore: [{column}] to learn them.")


def appears_in(value: Any, messages: Sequence[Message]) -> bool:
    """Whether every text in a cell occurs somewhere in the messages."""
    whole = "\n".join(text_of(message["content"]) + message.get("reasoning_content", "") for message in messages)
    return all(text.strip() in whole for text in _texts_in(value))


def value_that_skips(name: str) -> bool | None:
    """Return the value with which a flag of this name keeps its row out of training, or None if it is no flag."""
    name = re.sub("[ -]", "_", name)
    if _FLAG_TO_SKIP.fullmatch(name):
        return True
    return False if _FLAG_TO_LEARN.fullmatch(name) else None


def _adds_turns(chat: Any, prompt: Sequence[Message]) -> bool:
    """Whether a conversation beside a prompt is longer than that prompt and one answer, and begins differently."""
    if not isinstance(chat, list | tuple) or len(chat) <= len(prompt) + 1:
        return False
    without_system = [message for message in prompt if message["role"] != "system"]
    return not (_begins_with(chat, prompt) or _begins_with(chat, without_system))


def _begins_with(chat: Sequence[Any], prompt: Sequence[Message]) -> bool:
    pairs = zip(chat, prompt, strict=False)
    return all(text_of(message["content"]).strip() in map(str.strip, _texts_in(turn)) for turn, message in pairs)


def _texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)
    elif value is not None:
        yield str(value)
