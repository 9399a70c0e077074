"""Searches text, and formats numbers and the text of users and models for a terminal."""

import re
from collections.abc import Iterable

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape control characters, so that no text can send commands to the terminal that shows it."""
    return _CONTROLS.sub(lambda match: ascii(match.group())[1:-1], text)


def excerpt(text: str, width: int) -> str:
    """Return the start of a text as one printable line of at most `width` characters."""
    line = printable(text[: width + 1]).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= width else line[: width - 1] + "…"


def pattern_of_any(texts: Iterable[str]) -> str:
    """Return a regular expression that matches the longest of these texts, or nothing if there are none."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def find_partial(text: str, needles: Iterable[str]) -> int:
    """Return the first index at which a needle stands, or would if the text went on. If none, return its length."""
    first = len(text)
    for needle in needles:
        starts = range(max(0, len(text) - len(needle) + 1), len(text))
        found = text.find(needle)
        first = min(first, found if found >= 0 else next((i for i in starts if needle.startswith(text[i:])), first))
    return first


def cut_after_first(text: str, needles: Iterable[str]) -> str:
    """Return the text up to the end of the needle that ends first, or all of it if it has none."""
    return text[: min((text.index(needle) + len(needle) for needle in needles if needle in text), default=len(text))]


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_count(count: int) -> str:
    if count >= 1e9:
        return f"{count / 1e9:.3g}B"
    return f"{count / 1e6:.3g}M" if count >= 1e6 else f"{count / 1e3:.3g}K"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def format_number(value: float | None, spec: str = ".3f") -> str:
    return "n/a" if value is None else format(value, spec)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
