"""Turns a recipe into the plain tree that is stored in a run folder."""

from collections.abc import Iterator, Mapping
from typing import Any

from pydantic import BaseModel

from trimtab.recipe.data import SourceConfig
from trimtab.recipe.fields import IN_MEMORY
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets


def to_tree(value: Any) -> Any:
    """Return a recipe or a part of one as plain containers, without empty keys. Python objects become placeholders."""
    if isinstance(value, SourceConfig) and not isinstance(value.path, str):
        value = value.model_copy(update={"path": f"{IN_MEMORY} rows>"})
    if isinstance(value, BaseModel):
        tree = {name: to_tree(item) for name, item in value}
        for key in value.unused_keys() if isinstance(value, Recipe) else ():
            section, _, name = key.rpartition(".")
            (tree[section] if section else tree).pop(name, None)
        return {name: item for name, item in tree.items() if item not in (None, {}, [])}
    if isinstance(value, Mapping):
        return {str(key): to_tree(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_tree(item) for item in value]
    if value is None or type(value) in (str, int, float, bool):
        return value
    return f"{IN_MEMORY} {getattr(value, '__name__', type(value).__name__)}>"


def given_tree(value: Any) -> Any:
    """Like `to_tree`, but with just the keys that the user set. Some defaults apply only to a key that is left out."""
    if isinstance(value, BaseModel):
        return {name: given_tree(item) for name, item in value if name in value.model_fields_set}
    return [given_tree(item) for item in value] if isinstance(value, list | tuple) else to_tree(value)


def secrets_of(recipe: Recipe) -> Secrets:
    """Return the recipe's credentials and the values of its variables, which no log or record may show."""
    return Secrets.of(to_tree(recipe))


def dotted_items(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each value of a tree after its dotted key, such as `reward.0.use`. A list of scalars is one value."""
    if isinstance(node, list) and any(isinstance(item, Mapping) for item in node):
        node = dict(enumerate(node))
    if isinstance(node, Mapping):
        for name, item in node.items():
            yield from dotted_items(item, f"{prefix}{name}.")
    else:
        yield prefix[:-1], node
