"""Numbers and other people's text, made fit to show."""

import re

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Spell out control characters, so that no text can drive the terminal that shows it."""
    return _CONTROLS.sub(lambda found: ascii(found.group())[1:-1], text)


def excerpt(text: str, width: int) -> str:
    """One printable line of at most `width` characters."""
    line = printable(text[: width + 1]).replace("\n", "\\n").replace("\t", " ")
    return line if len(line) <= width else line[: width - 1] + "…"


def format_bytes(count: float) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"


def format_count(count: int) -> str:
    size, suffix = next(((size, suffix) for size, suffix in ((1e9, "B"), (1e6, "M")) if count >= size), (1e3, "K"))
    return f"{count / size:.3g}{suffix}"


def format_seconds(seconds: float) -> str:
    minutes, rest = divmod(round(seconds), 60)
    if minutes >= 60:
        return f"{minutes // 60} h {minutes % 60:02} min"
    return f"{minutes} min {rest:02} s" if minutes else f"{rest} s"


def format_number(value: float | None, spec: str = ".3f") -> str:
    return "n/a" if value is None else format(value, spec)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
