"""Separates a completion's final answer, which the built-in rewards score, from its reasoning."""

import re

from trimtab.core.reasoning_tags import REASONING_CLOSING, REASONING_OPENING, from_any_channels

_REASONING_TAG = re.compile(f"({REASONING_OPENING.pattern})|{REASONING_CLOSING.pattern}", re.IGNORECASE)
_ANSWER = re.compile(r"<(answer|solution|final_answer)>((?:(?!<\1>).)*?)(?:</\1>|\Z)", re.IGNORECASE | re.DOTALL)


def strip_reasoning(completion: str) -> str:
    """Return the text outside `<think>` blocks, similar tags and reasoning channels.

    A block that is never closed runs to the end.
    """
    completion = from_any_channels(completion)
    kept: list[str] = []
    start = 0
    is_reasoning = False
    for tag in _REASONING_TAG.finditer(completion):
        if tag[1] and not is_reasoning:
            kept.append(completion[start : tag.start()])
        elif not tag[1] and not is_reasoning:
            kept.clear()  # The chat template opened the block, so all that came before was reasoning.
        start, is_reasoning = tag.end(), bool(tag[1])
    return "".join(kept if is_reasoning else [*kept, completion[start:]])


def final_answer(completion: str) -> str:
    """Return the text outside any reasoning, or only what its `<answer>` tags hold.

    Tags that hold different answers are joined with "or", because offering several answers is hedging.
    """
    text = strip_reasoning(completion)
    tagged = dict.fromkeys(match[2].strip() for match in _ANSWER.finditer(text))
    return " or ".join(filter(None, tagged)) if tagged else text.strip()


def is_all_reasoning(prompt: str, completion: str) -> bool:
    """Whether a prompt ends by opening a block of reasoning, as many templates do, that the completion never closes."""
    tags = list(REASONING_OPENING.finditer(prompt))
    return bool(tags) and not prompt[tags[-1].end() :].strip() and not REASONING_CLOSING.search(completion)
