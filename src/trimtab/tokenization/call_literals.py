"""Reads the arguments of a tool call that are not JSON: Python's literals, and Gemma 4's."""

import re
import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Item = TypeVar("_Item")

_SPACE = re.compile(r"\s*")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_CONSTANTS = {"true": True, "True": True, "false": False, "False": False, "null": None, "None": None}
_CONSTANT = re.compile("|".join(_CONSTANTS))
_GEMMA_STRING = re.compile(r'<\|"\|>(.*?)<\|"\|>', re.DOTALL)
_QUOTED_STRING = re.compile(r"""(\"\"\"|'''|["'])((?:\\.|[^\\])*?)\1""", re.DOTALL)
_ESCAPE = re.compile(r"\\(u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|.)", re.DOTALL)
_ESCAPED = {"n": "\n", "r": "\r", "t": "\t", "b": "\b", "f": "\f", "\\": "\\", "'": "'", '"': '"', "/": "/"}
# Tools from MCP servers have names such as `get-weather`, and parameters such as `from`, which Python would reject.
_NAME = re.compile(r"[\w.$@/-]+")
_BARE_KEY = re.compile(r"[^:,{}\[\]<]+")


class LiteralReader:
    """Reads values from a text, from `position` on. It evaluates nothing, and raises `ValueError` on bad syntax."""

    def __init__(self, text: str, position: int) -> None:
        self._text = text
        self.position = position

    def skip(self, expected: str) -> bool:
        """Move past any white space, and past `expected` if that comes next. Return whether it did."""
        self._match(_SPACE)
        is_next = self._text.startswith(expected, self.position)
        self.position += len(expected) if is_next else 0
        return is_next

    def value(self) -> Any:
        if self.skip("{"):
            return dict(self.items(self._pair, "}"))
        for opening, closing in ("[]", "()"):
            if self.skip(opening):
                return self.items(self.value, closing)
        if constant := self._match(_CONSTANT):
            return _CONSTANTS[constant[0]]
        if number := self._match(_NUMBER):
            return int(number[0]) if number[0].lstrip("+-").isdigit() else float(number[0])
        if (string := self._string()) is None:
            raise ValueError("expected a value")
        return string

    def python_call(self) -> tuple[str, dict[str, Any]]:
        """Read `name(key=value, ...)`."""
        return self._name_before("("), dict(self.items(lambda: (self._name_before("="), self.value()), ")"))

    def items(self, read_item: Callable[[], _Item], closing: str) -> list[_Item]:
        """Read items that are separated by commas, and the bracket that closes them."""
        items = []
        while not self.skip(closing):
            items.append(read_item())
            if not self.skip(",") and not self._text.startswith(closing, self.position):
                raise ValueError(f"expected a comma or {closing}")
        return items

    def _pair(self) -> tuple[str, Any]:
        key = self._string()
        if key is None and (bare := self._match(_BARE_KEY)):
            key = bare[0].strip()
        if key is None or not self.skip(":"):
            raise ValueError("expected a key")
        return key, self.value()

    def _name_before(self, symbol: str) -> str:
        self._match(_SPACE)
        if not (name := self._match(_NAME)) or not self.skip(symbol):
            raise ValueError(f"expected a name and {symbol}")
        return name[0]

    def _string(self) -> str | None:
        if verbatim := self._match(_GEMMA_STRING):
            return verbatim[1]
        if quoted := self._match(_QUOTED_STRING):
            # JSON writes a character beyond U+FFFF as two escapes, which this joins.
            return _ESCAPE.sub(_unescape, quoted[2]).encode("utf-16", "surrogatepass").decode("utf-16")
        return None

    def _match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if match := pattern.match(self._text, self.position):
            self.position = match.end()
        return match


def _unescape(escape: re.Match[str]) -> str:
    """An unknown escape, such as a regular expression's `\\d`, keeps its backslash, as it does in Python."""
    code = escape[1]
    if len(code) == 1:
        return _ESCAPED.get(code, escape[0])
    if (code_point := int(code[1:], 16)) > sys.maxunicode:
        raise ValueError("no such character")
    return chr(code_point)
