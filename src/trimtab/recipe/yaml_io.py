"""Recipe text to plain containers of `RawScalar` scalars, and back."""

import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from trimtab.core.errors import InputError, first_line
from trimtab.recipe.scalars import RawScalar

MAX_BYTES = 2**20
DEMO = Path(__file__).with_name("demo.yaml")
_SHORTHAND = {"data.train": "path", "data.eval": "path", "reward": "use"}
_RIVALS = {"run.steps": "run.epochs", "run.epochs": "run.steps"}


def read_recipe_tree(name: str, overrides: Iterable[str]) -> dict[str, Any]:
    path = DEMO if name == "demo" else Path(name).absolute()
    folder = Path.cwd() if name == "demo" else path.parent
    tree = parse_yaml(read_recipe_text(path, name), name, folder)
    if not isinstance(tree, dict):
        raise InputError(f"{name}: a recipe is a mapping with at least the keys model, data and reward.")
    for override in overrides:
        tree = apply_override(tree, override)
    run = tree.get("run") or {}
    if isinstance(run, dict) and run.get("dir") is None:
        tree["run"] = run | {"dir": RawScalar.at(f"runs/{path.stem}", name, folder)}
    return tree


def read_recipe_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            return decode_recipe(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a recipe file, or demo.") from None


def decode_recipe(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}: larger than 1 MiB, the limit for a recipe. Put rows in a data file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text. Save the file as UTF-8.") from None


def apply_override(tree: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise InputError(f"{override}: an override is written key=value, such as run.steps=20.")
    value = parse_override_value(text)
    if key in _RIVALS and value is not None:
        tree = _with(tree, "", _RIVALS[key].split("."), None)
    return _with(tree, "", key.split("."), value)


def parse_override_value(text: str) -> Any:
    """Lists, mappings and quoted text are YAML. Anything else is taken as typed, colons and all."""
    if text in ("", "null") or (text[0] in "[{'\"" and not text.startswith(("{{", "{%"))):
        return parse_yaml(text, f"override {text}", Path.cwd())
    return RawScalar.at(text, "override", Path.cwd())


def _with(node: Any, place: str, names: list[str], value: Any) -> Any:
    """A copy of `node` with one value set. Copying keeps an override out of the other users of a YAML alias."""
    if not names:
        return value
    name, *rest = names
    if place in _SHORTHAND and node is not None and not isinstance(node, list) and name.isdecimal():
        node = [node]
    if isinstance(node, list):
        if not name.isdecimal() and len(node) == 1:
            return [_with(node[0], place, names, value)]
        if not name.isdecimal() or int(name) >= len(node):
            raise InputError(f"override {place}.{name}: {place} is a list of {len(node)}. Pick one, as in {place}.0.")
        return [_with(item, place, rest, value) if i == int(name) else item for i, item in enumerate(node)]
    if isinstance(node, str) and place in _SHORTHAND:
        node = {_SHORTHAND[place]: node}
    if node is not None and not isinstance(node, dict):
        raise InputError(f"override {place}.{name}: {place} is a single value. Write {place}=VALUE.")
    node = node or {}
    inner = _with(node.get(name), f"{place}.{name}".lstrip("."), rest, value)
    return node | {RawScalar.at(name, "override", Path.cwd()): inner}


MAX_NODES = 100_000
MAX_DEPTH = 100
MAX_ADDED_CHARACTERS = 4_000_000
"""How much longer than its text a recipe may get, with its aliases expanded and each key spelled in full."""
_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_FINITE = re.compile(r"[-+]?\.(nan|inf)", re.IGNORECASE)
_ANY_CASE = re.compile(r"true|false|[-+]?\.(nan|inf)", re.IGNORECASE)
_MISTAKES = {
    r"\s*```": "Delete the ``` lines of the Markdown code fence.",
    r"\s*//": "A comment starts with #, not with //.",
    r" *\t": "Indent with spaces, not with tabs.",
    r"[ -]*([\w.]+:)?\xa0": "The line holds a no-break space, as text from a web page may. Type a plain space.",
}


def parse_yaml(text: str, name: str, folder: Path) -> Any:
    try:
        return _Builder(text, name, folder).document()
    except MarkedYAMLError as error:
        number, remedy = _remedy(text, error.problem_mark.line)
        raise InputError(f"{name} line {number + 1}: not valid YAML: {error.problem}. {remedy}") from None
    except YAMLError as error:
        raise InputError(f"{name}: not valid YAML: {first_line(error)}. Save it as plain UTF-8 text.") from None


def _remedy(text: str, number: int) -> tuple[int, str]:
    """The line to mend, counted from 0, and how. The parser may notice a mistake some lines after it."""
    lines = re.split(r"\r\n?|\n", text)
    for near in range(min(number, len(lines) - 1), max(number - 3, -1), -1):
        for pattern, remedy in _MISTAKES.items():
            if re.match(pattern, lines[near]):
                return near, remedy
    return number, "Indent with spaces, and put single quotes around a value that holds ': ', '#' or a backslash."


def dump_yaml(tree: Any, comments: Mapping[str, str] | None = None) -> str:
    """Return a tree as YAML that reads back unchanged. `comments` go above the dotted keys that they are given for."""
    yaml = YAML(pure=True)
    yaml.width = 4096
    stream = io.StringIO()
    yaml.dump(_for_ruamel(tree, comments or {}), stream)
    return stream.getvalue()


def _for_ruamel(node: Any, comments: Mapping[str, str], prefix: str = "") -> Any:
    if isinstance(node, list):
        return [_for_ruamel(item, {}) for item in node]
    if isinstance(node, Mapping):
        mapping = CommentedMap()
        for name, item in node.items():
            mapping[name] = _for_ruamel(item, comments, f"{prefix}{name}.")
            if comment := comments.get(f"{prefix}{name}"):
                mapping.yaml_set_comment_before_after_key(name, before=comment, indent=2 * prefix.count("."))
        return mapping
    # Only double quotes can escape a control character, and ruamel would leave text such as tRue unquoted.
    if isinstance(node, str) and (not node.isprintable() or _ANY_CASE.fullmatch(node)):
        return DoubleQuotedScalarString(node)
    return node


@dataclass(frozen=True)
class _Anchor:
    """A value that aliases can repeat, and what each of them adds to the recipe."""

    value: Any
    nodes: int
    characters: int
    height: int


class _Builder:
    """Builds from the parser's events, so that limits apply before an alias is ever expanded."""

    def __init__(self, text: str, name: str, folder: Path) -> None:
        self._events = iter(YAML(typ="safe", pure=True).parse(text))
        self._name, self._folder = name, folder
        self._anchors: dict[str, _Anchor] = {}
        self._nodes = self._characters = self._deepest = 0
        self._most_characters = len(text) + MAX_ADDED_CHARACTERS

    def document(self) -> Any:
        documents = [
            (event, self._node(next(self._events), "", 0))
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        filled = [(event, tree) for event, tree in documents if tree is not None]
        if len(filled) > 1:
            raise self._error(filled[1][0], "a second document starts here. A recipe is one document: remove the ---.")
        return filled[0][1] if filled else None

    def _node(self, event: Any, key: str, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                raise self._error(event, f"the alias *{event.anchor} is undefined or forms a cycle. Write the value.")
            anchor = self._anchors[event.anchor]
            self._count(event, anchor.nodes, anchor.characters + anchor.nodes * len(key), depth + anchor.height)
            return anchor.value
        if event.tag is not None:
            raise self._error(event, f"{key}: YAML tags ({event.tag}) are not allowed. Write a plain value.")
        nodes_before, characters_before, deepest_before = self._nodes, self._characters, self._deepest
        self._deepest = depth
        self._count(event, 1, len(key) + len(getattr(event, "value", "")), depth)
        if isinstance(event, events.ScalarEvent):
            value: Any = self._scalar(event, key)
        elif isinstance(event, events.SequenceStartEvent):
            value = []
            while not isinstance(item := next(self._events), events.SequenceEndEvent):
                value.append(self._node(item, key, depth + 1))
        else:
            value = self._mapping(key, depth)
        if event.anchor:
            nodes, characters = self._nodes - nodes_before, self._characters - characters_before
            self._anchors[event.anchor] = _Anchor(value, nodes, characters, self._deepest - depth)
        self._deepest = max(self._deepest, deepest_before)
        return value

    def _scalar(self, event: Any, key: str) -> RawScalar | None:
        quoted = event.style is not None
        if not quoted and event.value in _NULLS:
            return None
        if not quoted and _NOT_FINITE.fullmatch(event.value):
            raise self._error(event, f"{key}: {event.value} is not a finite number. Write one that is.")
        # JSON spells a character beyond U+FFFF as two escapes, which the YAML parser leaves apart.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return RawScalar.at(text, self._place(event), self._folder, quoted=quoted)

    def _mapping(self, parent: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            name = self._node(event, parent, depth + 1)
            if not isinstance(name, str):
                raise self._error(event, "a key must be a name. Quote a value that starts with { or [.")
            key = f"{parent}.{name}" if parent else name
            if name in own:
                raise self._error(event, f"the key {key} is repeated. Keep one of the two.")
            own[name] = self._node(next(self._events), key, depth + 1)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self._error(event, f"{parent}: << must name a mapping.")
            own = other | own
        return own

    def _count(self, event: Any, nodes: int, characters: int, depth: int) -> None:
        self._nodes += nodes
        self._characters += characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise self._error(event, f"nested more than {MAX_DEPTH} deep, which is the limit.")
        if self._nodes > MAX_NODES:
            raise self._error(event, f"more than {MAX_NODES:,} nodes with aliases expanded, which is the limit.")
        if self._characters > self._most_characters:
            raise self._error(event, f"aliases add more than {MAX_ADDED_CHARACTERS:,} characters, which is the limit.")

    def _place(self, event: Any) -> str:
        return f"{self._name} line {event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str) -> InputError:
        return InputError(f"{self._place(event)}: {problem}")
