"""The tags that enclose a model's reasoning, and the conversion of reasoning channels into `<think>` tags.

gpt-oss and Gemma 4 mark their reasoning with special tokens and a channel's name. Rewards, messages and `trimtab chat`
get it in `<think>` tags, as from most other models. A longer completion always converts to a longer text with the same
start, so the result can be streamed.
"""

import re

THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
_TAG = r"think|thinking|thought|reasoning|seed:think"
REASONING_OPENING = re.compile(rf"<(?:{_TAG})>|\[THINK\]|<\|begin_of_thought\|>|<start_working_out>", re.IGNORECASE)
REASONING_CLOSING = re.compile(rf"</(?:{_TAG})>|\[/THINK\]|<\|end_of_thought\|>|<end_working_out>", re.IGNORECASE)

HARMONY_CALL = "<|start|>to="
"""How `from_harmony` opens a tool call. The recipient, `<|message|>` and the arguments follow."""
_HARMONY_END = re.compile(r"(<\|(?:end|call|return)\|>)")
_HARMONY_HEADER = re.compile(r"\s*(?:<\|(?:start|channel|constrain|message)\|>|to=)")
_HARMONY_CHANNEL = re.compile(r"<\|channel\|>\s*([a-z]*)")
_HARMONY_RECIPIENT = re.compile(r"\bto=([^\s<]*)")
_GEMMA_CHANNEL = re.compile(r"<\|channel>[a-z]*(.*?)(<channel\|>|\Z)", re.DOTALL)


def with_plain_calls(text: str) -> str:
    """Spell the tool calls in a result of `from_harmony` without their special tokens."""
    return text.replace(HARMONY_CALL, "to=").replace("<|message|>", " ")


def from_harmony(completion: str) -> str:
    """Convert a completion in gpt-oss's Harmony format, which is a series of messages that each have a header.

    The analysis channel is reasoning. A message with a recipient is a tool call, whatever its channel.
    """
    parts = _HARMONY_END.split(completion)
    text, has_answered = "", False
    for message, end in zip(parts[::2], [*parts[1::2], ""], strict=True):
        if not _HARMONY_HEADER.match(message):  # The prompt has the header, and `<|end|>` shows that more follows.
            text += _as_reasoning(message) + THINK_CLOSE if end == "<|end|>" and not text else message
            continue
        header, separator, body = message.partition("<|message|>")
        channel = _HARMONY_CHANNEL.search(header)
        if recipient := _HARMONY_RECIPIENT.search(header):
            text += HARMONY_CALL + recipient[1] + separator + body
        elif separator and channel and channel[1] == "analysis":
            text += THINK_OPEN + _as_reasoning(body) + (THINK_CLOSE if end else "")
        elif body:
            text += "\n" + body if has_answered else body
            has_answered = True
    return text


def from_gemma_channel(completion: str) -> str:
    """Convert a completion in Gemma 4's format. A channel that the prompt opened gets only the closing tag."""
    text = _GEMMA_CHANNEL.sub(lambda match: THINK_OPEN + _as_reasoning(match[1]) + match[2], completion)
    return text.replace("<channel|>", THINK_CLOSE)


def from_any_channels(completion: str) -> str:
    """Convert the text of an unknown model, such as another trainer gives to an exported reward."""
    if "<|channel|>" in completion:
        return from_harmony(completion)
    if completion.startswith("analysis") and "assistantfinal" in completion:  # Harmony, without its special tokens.
        reasoning, _, answer = completion.removeprefix("analysis").rpartition("assistantfinal")
        return THINK_OPEN + reasoning + THINK_CLOSE + answer
    return from_gemma_channel(completion)


def _as_reasoning(text: str) -> str:
    """Break any closing tag in a channel's text, where it is only text and must not end the reasoning."""
    return REASONING_CLOSING.sub(lambda tag: f"{tag[0][:-1]} {tag[0][-1]}", text)
