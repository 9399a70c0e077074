"""Edits a recipe's YAML text in place, touching only the values that differ, so that comments and layout survive.

ruamel's round trip cannot do this. It drops the comments that follow a removed key, reformats the whole file to one
indentation style, joins JSON into one line, and applies an edit to every alias of the edited value.
"""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events

from trimtab.core.errors import InputError
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.yaml_io import parse_yaml

_PLAIN = re.compile(r"(?!(null|Null|NULL|[-+]?\.(?i:nan|inf))$)(-?[\w./+]|~/)([\w./+@=-]| (?=\w)|:(?=[\w/]))*")
_JSON_LITERAL = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
_MAX_EDITS = 1000


@dataclass
class _Span:
    """The range of the text that a node occupies, and its entries if it is a mapping or a list."""

    event: Any
    start: int
    end: int
    entries: list["_Entry"] = field(default_factory=list)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))


@dataclass
class _Entry:
    """A key with its value, or an item of a list."""

    start: int  # Where the key starts, or the list's dash.
    key: _Span | None
    value: _Span


def edit_yaml(text: str, tree: Mapping[str, Any]) -> str:
    """Return `text`, valid YAML with Unix line endings, edited so that `parse_yaml` reads it as `tree`."""
    for _ in range(_MAX_EDITS):  # One edit at a time, because each may change other values through an alias.
        try:
            old = parse_yaml(text, "recipe", Path())
        except InputError:
            break
        if (old or {}) == tree:
            return text
        if (edited := _Editor(text).edit_toward(old, tree)) == text:
            break
        text = edited
    raise InputError("The recipe's aliases or layout prevent this change in the form.", remedy="Make it in the YAML.")


def inline_yaml(value: Any) -> str:
    """Return a value as one line of YAML."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inline_yaml(key)}: {inline_yaml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline_yaml, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value) and not getattr(value, "quoted", False):
        return str(value)
    return '"' + "".join(json.dumps(letter, ensure_ascii=not letter.isprintable())[1:-1] for letter in value) + '"'


def as_json_text(tree: Any, indent: str = "") -> str:
    """Return a tree as JSON. Numbers keep their spelling, since the schema may read `1.10` as a folder's name."""
    inner = f"{indent}  "
    if isinstance(tree, Mapping) and tree:
        lines = [f"{inner}{json.dumps(key, ensure_ascii=False)}: {as_json_text(v, inner)}" for key, v in tree.items()]
        return "{\n" + ",\n".join(lines) + f"\n{indent}}}"
    if isinstance(tree, list):
        return f"[{', '.join(as_json_text(item, indent) for item in tree)}]"
    if isinstance(tree, str) and not getattr(tree, "quoted", True) and _JSON_LITERAL.fullmatch(tree):
        return str(tree)
    return json.dumps(infer_types(tree), ensure_ascii=False)


def _block_lines(head: str, value: Any) -> list[str]:
    """Return an entry's lines in block style. `head` is its key with the colon, or a dash."""
    if isinstance(value, Mapping) and value:
        inner = [line for key, item in value.items() for line in _block_lines(f"{inline_yaml(key)}:", item)]
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        inner = [line for item in value for line in _block_lines("-", item)]
    else:
        return [f"{head} {inline_yaml(value)}"]
    first = f"- {inner.pop(0)}" if head == "-" else head
    return [first, *(f"  {line}" for line in inner)]


class _Editor:
    """Makes one edit to a text, using the positions that the YAML parser reports."""

    def __init__(self, text: str) -> None:
        self._text = text
        self._events = iter(YAML(typ="safe", pure=True).parse(text))
        self._scalars: list[tuple[int, int]] = []
        self._is_json = bool(re.match(r'\s*\{\s*"', text))

    def edit_toward(self, old: Any, new: Mapping[str, Any]) -> str:
        if old is None:
            lines = [line for key, item in new.items() for line in _block_lines(f"{inline_yaml(key)}:", item)]
            return "\n".join([*self._text.splitlines(), *lines, ""])
        first = next(event for event in self._events if isinstance(event, events.MappingStartEvent))
        return self._edit_within(self._span(first, 0), old, new)

    def _span(self, event: Any, after: int) -> _Span:
        """Consume a node's events, and return its span. `after` is the end of the colon or dash before it."""
        span = _Span(event, event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.CollectionStartEvent):
            offset = span.start
            while not isinstance(inner := next(self._events), events.CollectionEndEvent):
                span.entries.append(self._entry(span, inner, offset))
                offset = span.entries[-1].value.end
            span.end = inner.end_mark.index if span.is_flow else offset
        elif isinstance(event, events.ScalarEvent) and not event.value and event.style is None:
            span.start = span.end = after  # The parser puts an empty value at whatever comes next.
        else:
            span.end = span.start + len(self._text[span.start : span.end].rstrip())
            is_block_scalar = getattr(event, "style", None) in ("|", ">")  # Its first line may end in a comment.
            self._scalars.append((self._line_end(span.start) if is_block_scalar else span.start, span.end))
        return span

    def _entry(self, parent: _Span, event: Any, offset: int) -> _Entry:
        if isinstance(parent.event, events.MappingStartEvent):
            key = self._span(event, offset)
            colon = re.compile(r"\s*:|").match(self._text, key.end)
            return _Entry(key.start, key, self._span(next(self._events), colon.end() if colon else key.end))
        if parent.is_flow:
            return _Entry(event.start_mark.index, None, self._span(event, offset))
        before = re.compile(r"(\s|#.*|&\S+)*").match(self._text, offset)
        dash = before.end() if before else offset
        return _Entry(dash, None, self._span(event, dash + 1))

    def _edit_within(self, span: _Span, old: Any, new: Any) -> str:
        """Fix the first difference between two mappings, or between two lists."""
        if isinstance(old, list):
            pairs = enumerate(zip(old, new, strict=False))
            index = next((n for n, (a, b) in pairs if a != b), min(len(old), len(new)))
            if index == len(old):
                return self._append(span, None, new[index])
            if len(new) < len(old):
                return self._remove(span, index)
            return self._change(span, span.entries[index], old[index], new[index])
        indexes = {getattr(entry.key and entry.key.event, "value", None): n for n, entry in enumerate(span.entries)}
        differing = [key for key in {**new, **old} if key not in old or key not in new or old[key] != new[key]]
        key = min(differing, key=lambda key: key not in new)  # Removals come last: a block cannot be empty.
        if key not in new:  # One that has no entry comes from a merge key, and cannot be removed here.
            return self._remove(span, indexes[key]) if key in indexes else self._text
        if key not in indexes:
            return self._append(span, key, new[key])
        return self._change(span, span.entries[indexes[key]], old[key], new[key])

    def _change(self, parent: _Span, entry: _Entry, old: Any, new: Any) -> str:
        span, is_nested = entry.value, isinstance(new, Mapping | list)
        if span.entries and is_nested and new and isinstance(old, list) == isinstance(new, list):
            return self._edit_within(span, old, new)
        anchor = "" if isinstance(span.event, events.AliasEvent) or not span.event.anchor else f"&{span.event.anchor} "
        if parent.is_flow or span.is_flow or not (is_nested or span.entries):
            space = " " if span.start == span.end else ""  # An empty value starts right after its colon.
            return self._splice(span.start, span.end, space + anchor + self._inline(new))
        head = f"{self._text[entry.key.start : entry.key.end]}:" if entry.key else "-"
        lines, newline = _block_lines(head, new), self._newline(entry.start)
        if (end := self._line_end(entry.start)) < span.end:
            return self._splice(entry.start, span.end, newline.join(lines))
        lines[0] += self._text[span.end : end]  # The comment beside a value stays on the entry's first line.
        return self._text[: entry.start] + newline.join(lines) + self._text[end:]

    def _append(self, span: _Span, key: str | None, value: Any) -> str:
        last = span.entries[-1] if span.entries else _Entry(span.start, None, _Span(None, 0, span.end - 1))
        if span.is_flow:
            gap = self._newline(last.start) if self._begins_line(last.start) else " "
            added = ("" if key is None else f"{self._inline(key)}: ") + self._inline(value)
            return self._splice(last.value.end, last.value.end, f",{gap}{added}" if span.entries else added)
        lines = _block_lines("-" if key is None else f"{inline_yaml(key)}:", value)
        end = self._line_end(last.value.end)
        return self._splice(end, end, "".join(self._newline(last.start) + line for line in lines))

    def _remove(self, span: _Span, index: int) -> str:
        entry, later = span.entries[index], span.entries[index + 1 :]
        if not span.is_flow and self._begins_line(entry.start):
            start, end = self._line_start(entry.start), self._line_end(entry.value.end)
            if not (self._follows_comment(start) or any(self._comments(start, end))):
                return self._text[:start] + self._text[end + 1 :]
            # It is commented out instead, or else its comment would come to head the next key.
            indent = self._text[start : entry.start]
            lines = [f"{indent}# {line.removeprefix(indent)}".rstrip() for line in self._text[start:end].split("\n")]
            return self._text[:start] + "\n".join(lines) + self._text[end:]
        if later:
            return self._splice(entry.start, later[0].start, "")
        return self._splice(span.entries[index - 1].value.end if index else entry.start, entry.value.end, "")

    def _splice(self, start: int, end: int, new: str) -> str:
        """Replace a range of the text. Comments in that range are kept, on their own lines above it."""
        text, line = self._text, self._line_start(start)
        indent = " " * (len(text[line:end]) - len(text[line:end].lstrip(" ")))
        kept = "".join(f"{indent}{comment}\n" for comment in self._comments(start, end))
        return text[:line] + kept + text[line:start] + new + text[end:]

    def _comments(self, start: int, end: int) -> Iterator[str]:
        for first, last in [*(pair for pair in self._scalars if start <= pair[0] < end), (end, end)]:
            yield from re.findall("#.*", self._text[start:first])
            start = last

    def _follows_comment(self, line_start: int) -> bool:
        above = self._line_start(max(0, line_start - 1))
        is_in_scalar = any(first <= above < last for first, last in self._scalars)
        return self._text[above:line_start].lstrip().startswith("#") and not is_in_scalar

    def _inline(self, value: Any) -> str:
        return json.dumps(infer_types(value), ensure_ascii=False) if self._is_json else inline_yaml(value)

    def _newline(self, offset: int) -> str:
        """Return a line break, with indentation up to the column of `offset`."""
        return "\n" + " " * (offset - self._line_start(offset))

    def _begins_line(self, offset: int) -> bool:
        return not self._text[self._line_start(offset) : offset].strip()

    def _line_start(self, offset: int) -> int:
        return self._text.rfind("\n", 0, offset) + 1

    def _line_end(self, offset: int) -> int:
        return (self._text + "\n").index("\n", offset)
