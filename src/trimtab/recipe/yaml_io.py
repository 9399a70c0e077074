"""Reads a recipe's file and its `key=value` overrides into a tree, and writes a tree as YAML.

A tree is made of dicts, lists and `RawScalar`s, which stay text until the schema knows their types.
"""

import io
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.comments import CommentedMap
from ruamel.yaml.error import MarkedYAMLError, YAMLError
from ruamel.yaml.scalarstring import DoubleQuotedScalarString

from trimtab.core.errors import first_line
from trimtab.recipe.scalars import RawScalar
from trimtab.recipe.validation_errors import RecipeError

DEMO = Path(__file__).with_name("demo.yaml")
_SHORTHAND_KEYS = {
    **dict.fromkeys(("data.train", "data.eval"), "path"),
    **dict.fromkeys(("reward", "data.train.reward", "data.eval.reward"), "use"),
    "env.hud": "python",
}
"""For each list whose entries may be a single value, the key that this value is for."""

MAX_BYTES = 2**20
MAX_NODES = 100_000
MAX_DEPTH = 100
MAX_ADDED_CHARACTERS = 4_000_000
"""How much longer than its text a recipe may get, with its aliases expanded and each key spelled in full."""

_REPLACED_KEYS = {"run.steps": "run.epochs", "run.epochs": "run.steps"}
_NULLS = ("", "~", "null", "Null", "NULL")
_NOT_FINITE = re.compile(r"[-+]?\.(nan|inf)", re.IGNORECASE)
_ANY_CASE = re.compile(r"true|false|[-+]?\.(nan|inf)", re.IGNORECASE)
_SYNTAX_REMEDIES = {
    r"\s*```": "Delete the ``` lines of the Markdown code fence.",
    r"\s*//": "A comment starts with #, not with //.",
    r" *\t": "Indent with spaces, not with tabs.",
    r"[ -]*([\w.]+:)?\xa0": "The line has a no-break space, perhaps copied from a web page. Type a plain space.",
}


def read_recipe_tree(name: str, overrides: Iterable[str], text: str | None = None) -> dict[str, Any]:
    """Read the recipe file `name`, or the demo, apply the overrides, and fill in the default `run.dir`.

    `text` stands in for the file's content, which an editor may not have saved.
    """
    path = DEMO if name == "demo" else Path(name).absolute()
    folder = Path.cwd() if name == "demo" else path.parent
    tree = require_mapping(parse_yaml(read_recipe_text(path, name) if text is None else text, name, folder), name)
    for override in overrides:
        tree = apply_override(tree, override)
    run = tree.get("run") or {}
    if isinstance(run, dict) and run.get("dir") is None:
        tree["run"] = run | {"dir": RawScalar.at(f"runs/{path.stem}", name, folder)}
    return tree


def read_recipe_text(path: Path, name: str) -> str:
    """Return the text of a recipe file. `name` is what errors call it."""
    try:
        with path.open("rb") as file:
            return decode_recipe(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise RecipeError(f"{error.strerror}.", place=name, remedy="Give the path of a recipe file, or demo.") from None


def decode_recipe(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES:
        raise RecipeError("larger than 1 MiB, the limit for a recipe.", place=name, remedy="Put rows in a data file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise RecipeError("not UTF-8 text.", place=name, remedy="Save the file as UTF-8.") from None


def require_mapping(tree: Any, name: str) -> dict[str, Any]:
    if not isinstance(tree, dict):
        raise RecipeError("a recipe is a mapping with at least the keys model, data and reward.", place=name)
    return tree


def apply_override(tree: dict[str, Any], override: str) -> dict[str, Any]:
    """Return a copy of `tree` with one `key=value` applied. `run.steps` and `run.epochs` replace each other."""
    return with_tree_value(tree, *parse_override(override))


def parse_override(override: str) -> tuple[str, Any]:
    """Return the dotted key and the value of a `key=value`."""
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise RecipeError("an override is written key=value, such as run.steps=20.", place=override)
    return key, parse_override_value(text)


def with_tree_value(tree: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy of `tree` in which a dotted key has this value."""
    if key in _REPLACED_KEYS and value is not None:
        tree = _with_value(tree, "", _REPLACED_KEYS[key].split("."), None)
    return _with_value(tree, "", key.split("."), value)


def parse_override_value(text: str) -> Any:
    """Parse a list, a mapping or quoted text as YAML. Take anything else literally, even if it contains a colon."""
    if text in ("", "null") or (text[0] in "[{'\"" and not text.startswith(("{{", "{%"))):
        return parse_yaml(text, f"override {text}", Path.cwd())
    return RawScalar.at(text, "override", Path.cwd())


def _with_value(node: Any, key: str, names: list[str], value: Any) -> Any:
    """Return a copy of the node at `key`, with `value` set under `names`. A YAML alias may share the original."""
    if not names:
        return value
    name, *rest = names
    refusal = partial(RecipeError, place="override", key=f"{key}.{name}")
    if key in _SHORTHAND_KEYS and node is not None and not isinstance(node, list) and name.isdecimal():
        node = [node]
    if isinstance(node, list):
        if not name.isdecimal() and (by_index := _with_index_for_name(node, names)):
            return _with_value(node, key, by_index, value)
        if not name.isdecimal() and len(node) == 1:
            return [_with_value(node[0], key, names, value)]
        if not name.isdecimal() or int(name) >= len(node):
            labels = [f"{key}.{entry['name']}" for entry in node if isinstance(entry, dict) and entry.get("name")]
            examples = " or ".join([f"{key}.0", *labels[:1]])
            raise refusal(f"{key} is a list of {len(node)}.", remedy=f"Pick one entry, as in {examples}.")
        return [_with_value(item, key, rest, value) if i == int(name) else item for i, item in enumerate(node)]
    if isinstance(node, str) and key in _SHORTHAND_KEYS:
        node = {_SHORTHAND_KEYS[key]: node}
    if node is not None and not isinstance(node, dict):
        raise refusal(f"{key} is a single value.", remedy=f"Write {key}=VALUE.")
    node = node or {}
    inner = _with_value(node.get(name), f"{key}.{name}".lstrip("."), rest, value)
    return node | {RawScalar.at(name, "override", Path.cwd()): inner}


def _with_index_for_name(entries: list[Any], names: list[str]) -> list[str] | None:
    """Return a path into a list with an entry's index in place of its `name`, which may have dots, if it names one."""
    if len(entries) == 1 and (len(names) == 1 or names[0] in ("reward", "columns", "args")):
        return None  # It is a key of the only entry, which needs no index.
    labels = [entry.get("name") if isinstance(entry, dict) else None for entry in entries]
    for length in range(len(names), 0, -1):
        if (label := ".".join(names[:length])) in labels:
            return [str(labels.index(label)), *names[length:]]
    return None


def parse_yaml(text: str, name: str, folder: Path) -> Any:
    """Parse YAML or JSON into a tree. `name` is what errors call the text, and its paths are relative to `folder`."""
    try:
        return _TreeBuilder(text, name, folder).document()
    except MarkedYAMLError as error:
        line, remedy = _diagnose_syntax(text, error.problem_mark.line)
        raise RecipeError(f"not valid YAML: {error.problem}.", place=f"{name} line {line + 1}", remedy=remedy) from None
    except YAMLError as error:
        remedy = "Save it as plain UTF-8 text."
        raise RecipeError(f"not valid YAML: {first_line(error)}.", place=name, remedy=remedy) from None


def _diagnose_syntax(text: str, line: int) -> tuple[int, str]:
    """Return the line to fix, counted from 0, and the remedy. The parser may notice a mistake a few lines late."""
    lines = re.split(r"\r\n?|\n", text)
    for nearby in range(min(line, len(lines) - 1), max(line - 3, -1), -1):
        for pattern, remedy in _SYNTAX_REMEDIES.items():
            if re.match(pattern, lines[nearby]):
                return nearby, remedy
    return line, "Indent with spaces, and put single quotes around a value that contains ': ', '#' or a backslash."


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


class _TreeBuilder:
    """Builds a tree from the parser's events, so that the size limits apply before any alias is expanded."""

    def __init__(self, text: str, name: str, folder: Path) -> None:
        self._events = iter(YAML(typ="safe", pure=True).parse(text))
        self._name, self._folder = name, folder
        self._anchors: dict[str, _Anchor] = {}
        self._nodes = self._characters = self._deepest = 0
        self._max_characters = len(text) + MAX_ADDED_CHARACTERS

    def document(self) -> Any:
        documents = [
            (event, self._node(next(self._events), "", 0))
            for event in self._events
            if isinstance(event, events.DocumentStartEvent)
        ]
        nonempty = [(event, tree) for event, tree in documents if tree is not None]
        if len(nonempty) > 1:
            second, _ = nonempty[1]
            raise self._error(second, "a second document starts here.", "A recipe is one document: remove the ---.")
        return nonempty[0][1] if nonempty else None

    def _node(self, event: Any, key: str, depth: int) -> Any:
        if isinstance(event, events.AliasEvent):
            if event.anchor not in self._anchors:
                problem = f"the alias *{event.anchor} is undefined or forms a cycle."
                raise self._error(event, problem, "Write the value.")
            anchor = self._anchors[event.anchor]
            self._count(event, anchor.nodes, anchor.characters + anchor.nodes * len(key), depth + anchor.height)
            return anchor.value
        if event.tag is not None:
            raise self._error(event, f"YAML tags ({event.tag}) are not allowed.", "Write a plain value.", key)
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
            raise self._error(event, f"{event.value} is not a finite number.", "Write one that is.", key)
        # JSON spells a character beyond U+FFFF as two escapes, which the YAML parser leaves apart.
        text = event.value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        return RawScalar.at(text, self._place(event), self._folder, quoted=quoted)

    def _mapping(self, parent: str, depth: int) -> dict[str, Any]:
        own: dict[str, Any] = {}
        while not isinstance(event := next(self._events), events.MappingEndEvent):
            name = self._node(event, parent, depth + 1)
            if not isinstance(name, str):
                raise self._error(event, "a key must be a name.", "Quote a value that starts with { or [.")
            key = f"{parent}.{name}" if parent else name
            if name in own:
                raise self._error(event, f"the key {key} is repeated.", "Keep one of the two.")
            own[name] = self._node(next(self._events), key, depth + 1)
        merged = own.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise self._error(event, "<< must name a mapping.", key=parent)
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
        if self._characters > self._max_characters:
            raise self._error(event, f"aliases add more than {MAX_ADDED_CHARACTERS:,} characters, which is the limit.")

    def _place(self, event: Any) -> str:
        return f"{self._name} line {event.start_mark.line + 1}"

    def _error(self, event: Any, problem: str, remedy: str = "", key: str = "") -> RecipeError:
        return RecipeError(problem, place=self._place(event), key=key, remedy=remedy)
