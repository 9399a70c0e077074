"""A recipe file and its `key=value` overrides, as one tree ready for the schema."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.scalars import Typed
from trimtab.recipe.yaml_io import parse

MAX_BYTES = 2**20
DEMO = Path(__file__).with_name("demo.yaml")
_SHORTHAND = {"data.train": "path", "data.eval": "path", "reward": "use"}
_RIVALS = {"run.steps": "run.epochs", "run.epochs": "run.steps"}


def read_tree(name: str, overrides: Iterable[str]) -> dict[str, Any]:
    path = DEMO if name == "demo" else Path(name).absolute()
    folder = Path.cwd() if name == "demo" else path.parent
    tree = parse(read_text(path, name), name, folder)
    if not isinstance(tree, dict):
        raise InputError(f"{name}: a recipe is a mapping with at least the keys model, data and reward.")
    for override in overrides:
        tree = overridden(tree, override)
    run = tree.get("run") or {}
    if isinstance(run, dict) and run.get("dir") is None:
        tree["run"] = run | {"dir": Typed.at(f"runs/{path.stem}", name, folder)}
    return tree


def read_text(path: Path, name: str) -> str:
    try:
        with path.open("rb") as file:
            return decoded(file.read(MAX_BYTES + 1), name)
    except OSError as error:
        raise InputError(f"{name}: {error.strerror}. Give the path of a recipe file, or demo.") from None


def decoded(content: bytes, name: str) -> str:
    if len(content) > MAX_BYTES:
        raise InputError(f"{name}: larger than 1 MiB, the limit for a recipe. Put rows in a data file.")
    try:
        return content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        raise InputError(f"{name}: not UTF-8 text. Save the file as UTF-8.") from None


def overridden(tree: dict[str, Any], override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    key = key.strip()
    if not equals or not all(key.split(".")):
        raise InputError(f"{override}: an override is written key=value, such as run.steps=20.")
    value = typed_value(text)
    if key in _RIVALS and value is not None:
        tree = _with(tree, "", _RIVALS[key].split("."), None)
    return _with(tree, "", key.split("."), value)


def typed_value(text: str) -> Any:
    """Lists, mappings and quoted text are YAML. Anything else is taken as typed, colons and all."""
    if text in ("", "null") or (text[0] in "[{'\"" and not text.startswith(("{{", "{%"))):
        return parse(text, f"override {text}", Path.cwd())
    return Typed.at(text, "override", Path.cwd())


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
    return node | {Typed.at(name, "override", Path.cwd()): inner}
