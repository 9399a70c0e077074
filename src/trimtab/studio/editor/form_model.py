"""A recipe as a form sees it: key by key, and also while it is wrong."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.env import URL_STARTS
from trimtab.recipe.fields import as_list, schema_keys, section_of
from trimtab.recipe.registry import REWARDS, TRACKERS
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.validation_errors import listed
from trimtab.recipe.yaml_io import parse_override_value
from trimtab.studio.editor.yaml_edit import inline

Place = tuple[str | int, ...]
_BOUNDS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_REMOVAL = re.compile(r"Remove (?:it|each), or override it: ([\w.]+)=null\.?")


@dataclass(frozen=True)
class Key:
    place: Place
    field: FieldInfo

    @property
    def name(self) -> str:
        return ".".join(part for part in self.place if isinstance(part, str))

    @property
    def section(self) -> type[BaseModel] | None:
        return section_of(self.field.annotation)

    @property
    def is_nested(self) -> bool:
        return any(get_origin(kind) in (tuple, dict) for kind in _kinds(self.field.annotation))

    @property
    def is_list(self) -> bool:
        """Whether it holds a list of sections."""
        return bool(self.section) and self.is_nested

    @property
    def is_text(self) -> bool:
        return str in _kinds(self.field.annotation) and not self.is_nested

    @property
    def choices(self) -> list[str]:
        """Its values, if it has only a few."""
        kinds, description = [] if self.is_nested else list(_kinds(self.field.annotation)), self.field.description or ""
        if bool in kinds:
            return ["true", "false"]
        if description.startswith("One of "):
            return re.findall(r"`(\w+)`", description.partition(". ")[0])
        return [str(choice) for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]

    @property
    def bounds(self) -> str:
        notes = [note for kind in _kinds(self.field.annotation) for note in getattr(kind, "__metadata__", ())]
        limits = [*self.field.metadata, *(limit for note in notes for limit in getattr(note, "metadata", ()))]
        pairs = [(sign, getattr(limit, name, None)) for name, sign in _BOUNDS.items() for limit in limits]
        return ", ".join(dict.fromkeys(f"{sign} {edge:,.10g}" for sign, edge in pairs if edge is not None))

    def inner(self, *entry: int) -> list["Key"]:
        return keys_of(self.section, (*self.place, *entry)) if self.section else []

    def parsed(self, text: str) -> Any:
        """What is typed in a field is read as an override is."""
        if not text.strip():
            return None
        return text if self.is_text else parse_override_value(text.strip())

    def spelt(self, value: Any) -> str:
        return "" if value is None else str(value) if isinstance(value, str) else inline(value)


@dataclass(frozen=True)
class Fault:
    place: Place
    text: str
    removable: str | None = None
    """A key whose removal mends it."""


def keys_of(section: type[BaseModel] = Recipe, place: Place = ()) -> list[Key]:
    return [Key((*place, name), field) for name, field in section.model_fields.items()]


def key_named(name: str) -> Key:
    return Key(tuple(name.split(".")), dict(schema_keys(Recipe))[name])


def value_at(node: Any, place: Place) -> Any:
    for depth, part in enumerate(place):
        if isinstance(part, int):
            entries = [] if node is None else as_list(node)
            node = entries[part] if part < len(entries) else None
            node = _spelt_out(node, place[:depth]) if depth + 1 < len(place) else node
        else:
            node = node.get(part) if isinstance(node, Mapping) else getattr(node, "__dict__", {}).get(part)
    return node


def with_value(node: Any, place: Place, value: Any, depth: int = 0) -> Any:
    """None removes. A list's entry that was written short is spelt out only when it must be."""
    if depth == len(place):
        return value
    if isinstance(part := place[depth], int):
        entries = [] if node is None else as_list(node)
        old = _spelt_out(entries[part], place[:depth]) if part < len(entries) else None
        new = with_value(old, place, value, depth + 1)
        entries[part : part + 1] = [] if new is None else [new]
        return entries[0] if len(entries) == 1 and not isinstance(node, list) else entries or None
    inner = with_value(value_at(node, (part,)), place, value, depth + 1)
    changed = {
        name: item for name, item in {**_mapping(node), part: inner}.items() if name != part or inner is not None
    }
    # An empty section that is off by default is on, with its defaults.
    is_kept = not depth or isinstance(place[depth - 1], int) or _key_at(place[:depth]).field.default is None
    return changed if changed or (is_kept and node is not None) else None


def checked(tree: Mapping[str, Any]) -> tuple[Recipe | None, list[Fault]]:
    try:
        return Recipe.model_validate(tree if tree.get("data") else {**tree, "data": {}}), []  # So its key is named.
    except ValidationError as error:
        return None, [fault for place, text in listed(error, Recipe) for fault in _faults(place, text)]


def as_far_as_valid(section: type[BaseModel], given: Any) -> Any:
    """Enough of a wrong recipe to tell which keys apply, and what their defaults are."""
    with suppress(ValidationError):
        return section.model_validate(given)
    values: dict[str, Any] = {}
    for key in keys_of(section):
        value = _mapping(given).get(key.name)
        if key.section and not key.is_list and (value is not None or key.field.is_required()):
            values[key.name] = as_far_as_valid(key.section, value)
        elif value is not None and (key.is_list or value in key.choices):
            values[key.name] = infer_types(value)
    with suppress(ValidationError):  # An algorithm's name brings its own defaults.
        return section.model_validate(values)
    return section.model_construct(**values)


def without_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    """A stored recipe spells every key out. This leaves those that say something."""
    if not (recipe := checked(tree)[0]):
        return tree

    def prune(keys: list[Key]) -> None:
        nonlocal tree
        for key in keys:
            if (value := value_at(tree, key.place)) is None:
                continue
            shorter = with_value(tree, key.place, None)
            if (other := checked(shorter)[0]) and to_tree(other) == to_tree(recipe):
                tree = shorter
            else:
                entries = [(number,) for number in range(len(as_list(value)))] if key.is_list else [()]
                prune([inner for entry in entries for inner in key.inner(*entry)])

    prune(keys_of())
    return tree


def code_in(tree: Any) -> list[str]:
    """What in a recipe would run on this machine, or send its variables elsewhere."""
    if isinstance(tree, str):
        return [tree] if re.search(r"\.py:\w+$|^https?://|\$\{\w+\}", tree) else []
    if isinstance(tree, Mapping):
        own = [inline([tree["command"], *as_list(tree.get("args") or [])])] if tree.get("command") else []
        own += ["trust_remote_code"] * (str(tree.get("trust_remote_code") or "false").lower() != "false")
        return own + code_in(list(tree.values()))
    return [found for item in tree for found in code_in(item)] if isinstance(tree, list) else []


def _faults(place: Place, text: str) -> Iterator[Fault]:
    """A section's own check names the key at fault in its sentence."""
    names = dict(schema_keys(Recipe))
    above = "".join(f"{part}." for part in place if isinstance(part, str))
    is_of_section = not place or (above[:-1] in names and section_of(names[above[:-1]].annotation))
    for sentence in re.split(r"\n  |(?<==null\.) ", text) if is_of_section else [text]:
        removal = _REMOVAL.search(sentence)
        words = [removal[1]] if removal else re.findall(r"\w+(?:\.\w+)*", sentence)
        inner = [word.removeprefix(above) for word in words if above + word.removeprefix(above) in names]
        at = (*place, *inner[0].split(".")) if inner and is_of_section and not sentence.startswith("missing") else place
        shown = re.sub(r"^[\w.]+: " if not place else "^", "", _REMOVAL.sub("", sentence))
        yield Fault(at, shown.strip(), removal[1] if removal else None)


def _key_at(place: Place) -> Key:
    return key_named(".".join(part for part in place if isinstance(part, str)))


def _spelt_out(entry: Any, place: Place) -> Any:
    if entry is None or isinstance(entry, Mapping | BaseModel):
        return entry
    names = [key.place[-1] for key in _key_at(place).inner()]
    return {"url" if "url" in names and str(entry).startswith(URL_STARTS) else names[0]: entry}


def _mapping(node: Any) -> Mapping[str, Any]:
    return node if isinstance(node, Mapping) else {}


def _kinds(annotation: Any) -> Iterator[Any]:
    """An annotation, and all that it is made of."""
    yield annotation
    if get_origin(annotation) is not Literal:
        for inner in get_args(annotation)[: 1 if get_origin(annotation) is Annotated else None]:
            yield from _kinds(inner)


FIRST = (
    *("model", "data.train", "data.eval", "reward", "algorithm.name", "algorithm.rows_per_step"),
    *("algorithm.group_size", "tuning.method", "tuning.rank", "optimizer.lr", "run.steps"),
    *("sampling.max_new_tokens", "sampling.temperature"),
)
"""The keys that matter most."""
SUGGESTED: Mapping[str, Iterable[str]] = {"reward.use": REWARDS, "run.trackers": TRACKERS}
"""Usual values of keys that take any text."""


def idle_keys(recipe: Recipe, *, gpus: int) -> set[str]:
    """The keys and sections that have no use as the recipe stands, on a machine with so many GPUs."""
    algorithm, resources, megatron = recipe.algorithm, recipe.resources, recipe.export.megatron
    recomputed = megatron.recompute_granularity if megatron else None
    is_cluster = gpus > 1 or (resources.workers or 1) > 1 or resources.ray_address is not None
    applies = {
        "tuning.rank tuning.alpha tuning.targets tuning.train_modules": recipe.tuning.method != "full",
        "resources.sharding resources.sequence_parallel resources.tensor_parallel": is_cluster,
        "resources.sampler_devices resources.collective_backend resources.collective_timeout_minutes": is_cluster,
        "resources.sampler_parallel": is_cluster and recipe.sampling.engine == "vllm",
        "eval run.keep_best": recipe.data.eval is not None,
        "eval.metric": bool(recipe.reward or recipe.env),
        "data.train_on": algorithm.spec.rows == RowFormat.EXAMPLES,
        "data.max_prompt_tokens": algorithm.spec.rows != RowFormat.EXAMPLES,
        "data.max_tokens": not algorithm.uses_rollouts,
        "algorithm.kl_estimator": algorithm.needs_reference,
        "algorithm.kl_in_reward.horizon": bool(algorithm.kl_in_reward and algorithm.kl_in_reward.target),
        "export.megatron.recompute_modules": recomputed == "selective",
        "export.megatron.recompute_method export.megatron.recompute_num_layers": recomputed == "full",
    }
    idle = {*recipe.unused_keys(), *(key for keys, holds in applies.items() if not holds for key in keys.split())}
    return {key for key, _ in schema_keys(Recipe) if any(f"{key}.".startswith(f"{above}.") for above in idle)}
