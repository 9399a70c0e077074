"""Merges what the user typed in the browser with a change that was made to the same text in the meantime."""

import re
from difflib import SequenceMatcher


def merge_edits(base: str, typed: str, other: str) -> str:
    """Return `base` with the changes of both `typed` and `other`. Where they overlap, what was typed wins."""
    if other == base:
        return typed
    words = _words(base)
    own = _changes(words, _words(typed))
    others = [
        (start, end, text)
        for start, end, text in _changes(words, _words(other))
        if not any(start < own_end and own_start < end for own_start, own_end, _ in own)
    ]
    in_order = sorted([*others, *own], key=lambda change: change[:2])
    for start, end, text in reversed(in_order):
        words[start:end] = [text]
    return "".join(words)


def _words(text: str) -> list[str]:
    return re.findall(r"\w+|\W", text)


def _changes(old: list[str], new: list[str]) -> list[tuple[int, int, str]]:
    """Return each range of `old` that differs, with the text that replaces it."""
    steps = SequenceMatcher(None, old, new).get_opcodes()
    return [(start, end, "".join(new[first:last])) for kind, start, end, first, last in steps if kind != "equal"]
