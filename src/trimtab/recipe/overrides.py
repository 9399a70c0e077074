"""The overrides of a command that uses a model without training it, and so accepts only some of a recipe's keys."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import reduce
from typing import Any

from trimtab.recipe.fields import is_within, schema_keys
from trimtab.recipe.schema import EvalSamplingConfig, Recipe
from trimtab.recipe.validation_errors import RecipeError
from trimtab.recipe.yaml_io import parse_override, with_tree_value

SAMPLING_KEYS = tuple(f"sampling.{name}" for name in EvalSamplingConfig.model_fields)
"""Outside training, each of these means the same as the key of that name in `eval.sampling`."""


@dataclass(frozen=True)
class Overrides:
    """The user's changes to the recipe, as dotted keys with their values."""

    items: Sequence[tuple[str, Any]]

    @property
    def keys(self) -> list[str]:
        return [key for key, _ in self.items]

    def get(self, key: str) -> Any:
        return dict(self.items).get(key)

    def within(self, *sections: str) -> list[str]:
        """Return the keys that are among `sections`, or inside one of them."""
        return [key for key in self.keys if is_within(key, sections)]

    def apply(self, tree: dict[str, Any], *, without: Sequence[str] = ()) -> dict[str, Any]:
        items = (item for item in self.items if item[0] not in without)
        return reduce(lambda changed, item: with_tree_value(changed, *item), items, tree)


@dataclass(frozen=True, kw_only=True)
class OverrideRules:
    """The keys that a command accepts as overrides."""

    keys: Sequence[str]
    """Each also stands for the keys inside it."""
    result: str
    """What the command makes, as in `a score`, for the message that a key has no effect on it."""
    renamed: Mapping[str, str]
    """The keys that are accepted in place of others."""
    excepted: Sequence[str] = ()

    def parse(self, texts: Iterable[str], values: Mapping[str, Any] = {}) -> Overrides:
        """Read each `key=value` and the Python `values`, and refuse any key that would have no effect."""
        given = [*map(parse_override, texts), *values.items()]
        return Overrides([item for key, value in given for item in self._accepted(key, value)])

    def _accepted(self, key: str, value: Any) -> Iterator[tuple[str, Any]]:
        """A mapping replaces the stored section, unless the command takes that section's keys one by one."""
        key = self.renamed.get(key, key)
        is_split = any(known.startswith(f"{key}.") for known in (*self.keys, *self.renamed))
        if is_split and isinstance(value, Mapping) and value:
            for name, inner in value.items():
                yield from self._accepted(f"{key}.{name}", inner)
        elif self._applies(key):
            yield key, value
        else:
            raise self._refusal(key)

    def _applies(self, key: str) -> bool:
        return is_within(key, self.keys) and key not in self.excepted

    def _refusal(self, key: str) -> RecipeError:
        known = [dotted for dotted, _ in schema_keys(Recipe)]
        usable = list(filter(self._applies, known))
        same_name = [other for other in usable if other.rpartition(".")[2] == key.rpartition(".")[2]]
        if key in known:
            return override_error(key, f"this key has no effect on {self.result}.")
        near = same_name or get_close_matches(key, usable, n=1)
        remedy = f"Did you mean {near[0]}?" if near else f"The keys that apply are: {', '.join(self.keys)}."
        return override_error(key, "there is no such key.", remedy)


def override_error(key: str, problem: str, remedy: str = "Remove it.") -> RecipeError:
    return RecipeError(problem, place="override", key=key, remedy=remedy)
