"""Parses values as vendors' tools and the kernel write them. N/A, and anything else that is not a value, is None."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

T = TypeVar("T")

MIB = 2**20
GIB = 2**30
# Vendors write MB for MiB.
_BYTES = {"b": 1, "kb": 2**10, "kib": 2**10, "mb": MIB, "mib": MIB, "gb": GIB, "gib": GIB}
_QUANTITY = re.compile(r"(\d{1,20}(?:\.\d+)?)\s*([a-z%°]*)", re.IGNORECASE)
_ABSENT = re.compile(r"|n/a|unknown|none|not supported|insufficient permissions|\[.*\]", re.IGNORECASE)


def as_text(value: object) -> str | None:
    return " ".join(value.split()) if isinstance(value, str) and not _ABSENT.fullmatch(value.strip()) else None


def as_number(value: object) -> float | None:
    return quantity[0] if (quantity := _quantity(value)) else None


def as_int(value: object) -> int | None:
    return None if (number := as_number(value)) is None else int(number)


def as_bytes(value: object, unit: str = "b") -> int | None:
    """Parse a size, which is in `unit` if it does not name its own."""
    quantity = _quantity(value)
    scale = quantity and _BYTES.get((quantity[1] or unit).lower())
    return round(quantity[0] * scale) if quantity and scale else None


def _quantity(value: object) -> tuple[float, str] | None:
    if isinstance(value, Mapping):
        value = f"{value.get('value')} {value.get('unit', '')}"
    match = _QUANTITY.fullmatch(str(value).strip())
    return (float(match[1]), match[2]) if match else None


def scaled(value: float | None, divisor: float) -> float | None:
    return None if value is None else value / divisor


def remainder(total: int | None, part: int | None) -> int | None:
    return None if total is None or part is None else max(0, total - part)


def coalesce(*values: T | None) -> T | None:
    """Return the first value that is not None."""
    return next((value for value in values if value is not None), None)


def as_pci_address(value: object) -> str | None:
    """Return a PCI address as Linux spells it, such as 0000:3b:00.0."""
    match = re.fullmatch(r"([0-9a-f]+):([0-9a-f]{2}:[0-9a-f]{2}\.\d)", str(value).strip().lower())
    return f"{int(match[1], 16):04x}:{match[2]}" if match else None


def find_json(output: str) -> Any:
    """Parse the JSON in a tool's output, ignoring any warnings around it."""
    start = re.search(r"^[ \t]*(?=\{|\[\s*[{\]])", output, re.MULTILINE)
    if not start:
        raise ValueError("it holds no JSON")
    return json.JSONDecoder().raw_decode(output, start.end())[0]


def read_kernel_file(path: Path) -> str:
    """Return the text of a file such as those in /proc or /sys, or an empty string if it cannot be read."""
    try:
        return path.read_text("utf-8", "replace").strip("\0\n ")
    except OSError:
        return ""


def parse_pairs(lines: str, separator: str = r"\s") -> dict[str, str]:
    """Parse lines that each hold a key, a separator and a value."""
    split = (re.split(separator, line.strip(), maxsplit=1) for line in lines.splitlines())
    return {parts[0].strip(): parts[1].strip() for parts in split if len(parts) == 2}
