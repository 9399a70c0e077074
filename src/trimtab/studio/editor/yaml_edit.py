"""A recipe's text changed to say something else. Only what differs is touched, so comments and layout stay."""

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
_MOST_EDITS = 1000


@dataclass
class _Span:
    """Where a node stands in the text."""

    event: Any
    start: int
    end: int
    entries: list["_Entry"] = field(default_factory=list)

    @property
    def is_flow(self) -> bool:
        return bool(getattr(self.event, "flow_style", False))


@dataclass
class _Entry:
    start: int
    """Of the key, or of a list's dash."""
    key: _Span | None
    value: _Span


def rewritten(text: str, tree: Mapping[str, Any]) -> str:
    """`text` is valid YAML, with \\n between its lines. Scalars in `tree` are text, as `yaml_text.parse` gives them."""
    for _ in range(_MOST_EDITS):  # One edit at a time, since it may reach other places through an alias.
        try:
            old = parse_yaml(text, "recipe", Path())
        except InputError:
            break
        if _meaning(old or {}) == _meaning(tree):
            return text
        text = _Editor(text).step_towards(old, tree)
    raise InputError("This change cannot be made here, because of the recipe's aliases or layout. Make it in the YAML.")


def inline(value: Any) -> str:
    """As YAML on one line."""
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{inline(key)}: {inline(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(inline, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    if _PLAIN.fullmatch(value) and not getattr(value, "quoted", False):
        return str(value)
    return '"' + "".join(json.dumps(letter, ensure_ascii=not letter.isprintable())[1:-1] for letter in value) + '"'


def _meaning(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _meaning(item) for key, item in value.items() if item is not None}
    return [_meaning(item) for item in value] if isinstance(value, list) else value


def _block(head: str, value: Any) -> list[str]:
    """An entry's lines. `head` is its key with the colon, or a dash."""
    if isinstance(value, Mapping) and value:
        inner = [line for key, item in value.items() for line in _block(f"{inline(key)}:", item)]
    elif isinstance(value, list) and any(isinstance(item, Mapping) for item in value):
        inner = [line for item in value for line in _block("-", item)]
    else:
        return [f"{head} {inline(value)}"]
    first = f"- {inner.pop(0)}" if head == "-" else head
    return [first, *(f"  {line}" for line in inner)]


class _Editor:
    def __init__(self, text: str) -> None:
        self._text = text
        self._events = iter(YAML(typ="safe", pure=True).parse(text))
        self._scalars: list[tuple[int, int]] = []
        self._is_json = bool(re.match(r'\s*\{\s*"', text))

    def step_towards(self, old: Any, new: Mapping[str, Any]) -> str:
        if old is None:
            lines = [line for key, item in new.items() for line in _block(f"{inline(key)}:", item)]
            return "\n".join([*self._text.splitlines(), *lines, ""])
        first = next(event for event in self._events if isinstance(event, events.MappingStartEvent))
        return self._inside(self._span(first, 0), old, new)

    def _span(self, event: Any, after: int) -> _Span:
        """`after` is where the colon or the dash before it ends."""
        span = _Span(event, event.start_mark.index, event.end_mark.index)
        if isinstance(event, events.CollectionStartEvent):
            place = span.start
            while not isinstance(inner := next(self._events), events.CollectionEndEvent):
                span.entries.append(self._entry(span, inner, place))
                place = span.entries[-1].value.end
            span.end = inner.end_mark.index if span.is_flow else place
        elif isinstance(event, events.ScalarEvent) and not event.value and event.style is None:
            span.start = span.end = after  # The parser puts an empty value at whatever comes next.
        else:
            span.end = span.start + len(self._text[span.start : span.end].rstrip())
            is_long = getattr(event, "style", None) in ("|", ">")  # Its first line may end in a comment.
            self._scalars.append((self._line_end(span.start) if is_long else span.start, span.end))
        return span

    def _entry(self, parent: _Span, event: Any, place: int) -> _Entry:
        if isinstance(parent.event, events.MappingStartEvent):
            key = self._span(event, place)
            colon = re.compile(r"\s*:|").match(self._text, key.end)
            return _Entry(key.start, key, self._span(next(self._events), colon.end() if colon else key.end))
        if parent.is_flow:
            return _Entry(event.start_mark.index, None, self._span(event, place))
        before = re.compile(r"(\s|#.*|&\S+)*").match(self._text, place)
        dash = before.end() if before else place
        return _Entry(dash, None, self._span(event, dash + 1))

    def _inside(self, span: _Span, old: Any, new: Any) -> str:
        """Both are mappings or both are lists, and they differ."""
        if isinstance(old, list):
            pairs = enumerate(zip(old, new, strict=False))
            place = next((n for n, (was, now) in pairs if _meaning(was) != _meaning(now)), min(len(old), len(new)))
            if place == len(old):
                return self._append(span, None, new[place])
            if len(new) < len(old):
                return self._remove(span, place)
            return self._change(span, span.entries[place], old[place], new[place])
        own = {getattr(entry.key and entry.key.event, "value", None): n for n, entry in enumerate(span.entries)}
        differing = [key for key in {**new, **old} if _meaning(old.get(key)) != _meaning(new.get(key))]
        key = min(differing, key=lambda key: new.get(key) is None)  # Removals come last: a block cannot be empty.
        if key not in own:
            return self._append(span, key, new.get(key))
        if new.get(key) is None:
            return self._remove(span, own[key])
        return self._change(span, span.entries[own[key]], old[key], new[key])

    def _change(self, parent: _Span, entry: _Entry, old: Any, new: Any) -> str:
        span, is_nested = entry.value, isinstance(new, Mapping | list)
        if span.entries and is_nested and _meaning(new) and isinstance(old, list) == isinstance(new, list):
            return self._inside(span, old, new)
        anchor = "" if isinstance(span.event, events.AliasEvent) or not span.event.anchor else f"&{span.event.anchor} "
        if parent.is_flow or span.is_flow or not (is_nested or span.entries):
            return self._splice(span.start, span.end, " " * (span.start == span.end) + anchor + self._inline(new))
        head = f"{self._text[entry.key.start : entry.key.end]}:" if entry.key else "-"
        return self._splice(entry.start, span.end, self._break(entry.start).join(_block(head, new)))

    def _append(self, span: _Span, key: str | None, value: Any) -> str:
        last = span.entries[-1] if span.entries else _Entry(span.start, None, _Span(None, 0, span.end - 1))
        if span.is_flow:
            gap = self._break(last.start) if self._begins_line(last.start) else " "
            added = ("" if key is None else f"{self._inline(key)}: ") + self._inline(value)
            return self._splice(last.value.end, last.value.end, f",{gap}" * bool(span.entries) + added)
        lines, end = _block("-" if key is None else f"{inline(key)}:", value), self._line_end(last.value.end)
        return self._splice(end, end, "".join(self._break(last.start) + line for line in lines))

    def _remove(self, span: _Span, place: int) -> str:
        entry, later = span.entries[place], span.entries[place + 1 :]
        if not span.is_flow and self._begins_line(entry.start):
            return self._splice(self._line_start(entry.start), self._line_end(entry.value.end) + 1, "")
        if later:
            return self._splice(entry.start, later[0].start, "")
        return self._splice(span.entries[place - 1].value.end if place else entry.start, entry.value.end, "")

    def _splice(self, start: int, end: int, new: str) -> str:
        """Comments in the stretch that goes are kept, on lines of their own above it."""
        text, line = self._text, self._line_start(start)
        indent = " " * (len(text[line:end]) - len(text[line:end].lstrip(" ")))
        kept = "".join(f"{indent}{comment}\n" for comment in self._comments(start, end))
        return text[:line] + kept + text[line:start] + new + text[end:]

    def _comments(self, start: int, end: int) -> Iterator[str]:
        for first, last in [*(pair for pair in self._scalars if start <= pair[0] < end), (end, end)]:
            yield from re.findall("#.*", self._text[start:first])
            start = last

    def _inline(self, value: Any) -> str:
        return json.dumps(infer_types(value), ensure_ascii=False) if self._is_json else inline(value)

    def _break(self, place: int) -> str:
        """A new line, indented as far as `place`."""
        return "\n" + " " * (place - self._line_start(place))

    def _begins_line(self, place: int) -> bool:
        return not self._text[self._line_start(place) : place].strip()

    def _line_start(self, place: int) -> int:
        return self._text.rfind("\n", 0, place) + 1

    def _line_end(self, place: int) -> int:
        return (self._text + "\n").index("\n", place)
