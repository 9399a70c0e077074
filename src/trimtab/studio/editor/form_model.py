"""The model behind the recipe form: its keys, their values in a tree that may be invalid, and which keys apply."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any, get_origin

from pydantic import BaseModel, ValidationError
from pydantic.fields import FieldInfo

from trimtab.recipe.algorithm_specs import ADVANTAGES, LOSSES, RowFormat
from trimtab.recipe.changes import given_keys
from trimtab.recipe.env import URL_SCHEMES
from trimtab.recipe.fields import Mark, as_list, choices_of, is_within, schema_keys, section_of, type_parts
from trimtab.recipe.registry import BUILTIN_TOOLS, REWARDS, TRACKERS
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.schema import Recipe, recipe_mistakes
from trimtab.recipe.stored import to_tree
from trimtab.recipe.validation_errors import KeyPath, Mistake, schema_key
from trimtab.recipe.yaml_io import parse_override_value
from trimtab.studio.editor.yaml_edit import inline_yaml

ESSENTIAL_KEYS = (
    *("model", "data.train", "data.eval", "reward", "algorithm.name", "algorithm.rows_per_step"),
    *("algorithm.group_size", "tuning.method", "tuning.rank", "optimizer.lr", "run.steps"),
    *("sampling.max_new_tokens", "sampling.temperature"),
)
"""The keys at the top of the form."""
AUTOCOMPLETE: Mapping[str, Iterable[str]] = {
    **dict.fromkeys(("reward", "reward.use", "data.train.reward.use", "data.eval.reward.use"), REWARDS),
    "algorithm.loss": LOSSES,
    "algorithm.advantage": ADVANTAGES,
    "env.tools.use": BUILTIN_TOOLS,
    "run.trackers": TRACKERS,
}
"""The built-in names that each of these keys takes."""
_SHORT_SECTIONS = (("env", "agent"), ("env", "hud"))
_BOUND_SIGNS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}
_ANSWER_KEYS = {"sampling.temperature", "sampling.max_new_tokens"}
"""If SFT or DPO leaves these out, their values are chosen when the run starts, and are not the schema's defaults."""


@dataclass(frozen=True)
class FormKey:
    """One key of the recipe, with what the schema says about it."""

    path: KeyPath
    field: FieldInfo

    @property
    def name(self) -> str:
        return schema_key(self.path)

    @property
    def section(self) -> type[BaseModel] | None:
        return section_of(self.field)

    @property
    def is_container(self) -> bool:
        return any(get_origin(part) in (tuple, dict) for part in type_parts(self.field))

    @property
    def is_section_list(self) -> bool:
        return bool(self.section) and self.is_container

    @property
    def is_text(self) -> bool:
        return str in type_parts(self.field) and not self.is_container

    @property
    def is_prose(self) -> bool:
        """Whether it may have several lines, and spaces that matter at its ends."""
        return self.name in ("chat.system", "chat.template")

    @property
    def choices(self) -> list[str]:
        """The values to pick from, if the key takes one of a fixed set."""
        if self.is_container:
            return []
        return ["true", "false"] if bool in type_parts(self.field) else choices_of(self.field)

    @property
    def bounds(self) -> str:
        """The range of a number, such as `> 0, ≤ 1`."""
        parts = type_parts(self.field)
        pairs = [(sign, getattr(part, name, None)) for name, sign in _BOUND_SIGNS.items() for part in parts]
        return ", ".join(dict.fromkeys(f"{sign} {bound:,.10g}" for sign, bound in pairs if bound is not None))

    def children(self, *index: int) -> list["FormKey"]:
        """Return the keys of its section or, given an index, of that entry in its list of sections."""
        return section_keys(self.section, (*self.path, *index)) if self.section else []

    def parse(self, text: str) -> Any:
        """Read what the user typed in the key's field, as an override on the command line would be read."""
        if not text.strip():
            return None
        if self.is_prose:
            return text
        return text.strip() if self.is_text else parse_override_value(text.strip())


def field_text(value: Any) -> str:
    """Return a value as it is shown in a field."""
    if value is None:
        return ""
    return str(value) if isinstance(value, str) else inline_yaml(value)


def section_keys(section: type[BaseModel] = Recipe, path: KeyPath = ()) -> list[FormKey]:
    return [FormKey((*path, name), field) for name, field in section.model_fields.items()]


def key_named(name: str) -> FormKey:
    return FormKey(tuple(name.split(".")), dict(schema_keys(Recipe))[name])


def value_at(node: Any, path: KeyPath) -> Any:
    """Return the value at `path` in a tree or a recipe, or None. Shorthands are read as if they were expanded."""
    for depth, part in enumerate(path):
        if isinstance(part, int):
            entries = [] if node is None else as_list(node)
            node = entries[part] if part < len(entries) else None
        else:
            node = _expand_shorthand(node, path[:depth])
            node = node.get(part) if isinstance(node, Mapping) else getattr(node, "__dict__", {}).get(part)
    return node


def with_value(node: Any, path: KeyPath, value: Any, depth: int = 0) -> Any:
    """Return a copy of a tree with `value` at `path`. None removes the key. A shorthand is expanded only if needed."""
    if depth == len(path):
        return value
    if isinstance(part := path[depth], int):
        entries = [] if node is None else as_list(node)
        old = entries[part] if part < len(entries) else None
        new = with_value(old, path, value, depth + 1)
        entries[part : part + 1] = [] if new is None else [new]
        return entries[0] if len(entries) == 1 and not isinstance(node, list) else entries or None
    mapping = _as_mapping(_expand_shorthand(node, path[:depth]))
    changed = {**mapping, part: with_value(mapping.get(part), path, value, depth + 1)}
    if changed[part] is None:
        del changed[part]
    # An optional section stays when its last key is removed, because an empty one turns it on with its defaults.
    keeps_empty = (
        not depth or isinstance(path[depth - 1], int) or key_named(schema_key(path[:depth])).field.default is None
    )
    return changed if changed or (keeps_empty and node is not None) else None


def validate_tree(tree: Mapping[str, Any]) -> tuple[Recipe | None, list[Mistake]]:
    """Return the recipe, or else None and the tree's mistakes."""
    if not tree.get("data"):
        tree = {**tree, "data": {}}  # Then the mistake is at `data.train`, which has a field in the form.
    try:
        return Recipe.model_validate(tree), []
    except ValidationError as error:
        return None, recipe_mistakes(error, tree)


def find_all_mistakes(tree: dict[str, Any]) -> tuple[list[Mistake], dict[str, Any] | None]:
    """Return a tree's mistakes, and a valid tree without the keys at fault, if leaving them out gives one.

    Keys are checked against each other only once each is valid by itself. So this leaves out the wrong keys on which
    no others depend, and validates again.
    """
    found: dict[KeyPath, list[Mistake]] = {}
    while mistakes := validate_tree(tree)[1]:
        new = [mistake for mistake in mistakes if mistake.path not in found]
        inapplicable = hidden_keys(validate_leniently(Recipe, tree), gpus=2)
        for mistake in new:
            is_set = value_at(tree, mistake.path) is not None
            is_unused = is_set and (schema_key(mistake.path) in inapplicable or mistake.remedy == "Remove it.")
            found.setdefault(mistake.path, []).append(replace(mistake, removable=mistake.removable or is_unused))
        if not (paths := [m.path for m in new if found[m.path][-1].removable or _is_number(m.path)]):
            break
        for path in paths:
            tree = with_value(tree, path, None)
    return [mistake for group in found.values() for mistake in group], None if mistakes else tree


def _is_number(path: KeyPath) -> bool:
    field = dict(schema_keys(Recipe)).get(schema_key(path))
    return field is not None and not section_of(field) and any(part in (int, float) for part in type_parts(field))


def default_text(key: FormKey, recipe: Recipe) -> str:
    """Return the value that a key would have in this recipe if it were left out, or "" if that is not one value."""
    if recipe.scores_answers and key.name in _ANSWER_KEYS:
        return "0" if key.name == "sampling.temperature" else ""
    value = None if key.field.is_required() or key.section else key.field.default
    if key.path[:-1] == ("algorithm",) and not key.section:
        value = recipe.algorithm.spec.defaults.get(str(key.path[-1]), value)
    return "" if value in (None, (), {}) else field_text(value)


def validate_leniently(section: type[BaseModel], given: Any) -> Any:
    """Build enough of an invalid section to tell which keys apply, and what their defaults are."""
    with suppress(ValidationError):
        return section.model_validate(given)
    values: dict[str, Any] = {}
    for key in section_keys(section):
        value = _as_mapping(given).get(key.name)
        if key.section and not key.is_section_list and (value is not None or key.field.is_required()):
            values[key.name] = validate_leniently(key.section, value)
        elif value is not None and (key.is_section_list or value in key.choices or _names_function(key, value)):
            values[key.name] = infer_types(value)
    with suppress(ValidationError):  # Validation fills in the defaults of the algorithm that is named.
        return section.model_validate(values)
    return section.model_construct(**values)


def without_defaults(tree: dict[str, Any]) -> dict[str, Any]:
    """Remove from a stored recipe, which spells out every key, the keys whose removal changes nothing."""
    if not (recipe := validate_tree(tree)[0]):
        return tree

    def prune(keys: list[FormKey]) -> None:
        nonlocal tree
        for key in keys:
            if (value := value_at(tree, key.path)) is None:
                continue
            shorter = with_value(tree, key.path, None)
            if (other := validate_tree(shorter)[0]) and _meaning(other) == _meaning(recipe):
                tree = shorter
            elif key.is_section_list:
                prune([child for index in range(len(as_list(value))) for child in key.children(index)])
            else:
                prune(key.children())

    prune(section_keys())
    return tree


def _meaning(recipe: Recipe) -> tuple[Any, set[str]]:
    """Return what two recipes must share to train and score alike."""
    return to_tree(recipe), _ANSWER_KEYS.intersection(given_keys(recipe) if recipe.scores_answers else ())


def hidden_keys(recipe: Recipe, *, gpus: int) -> set[str]:
    """Return the keys and sections that have no effect in this recipe, on a machine with this many GPUs."""
    algorithm, resources, megatron = recipe.algorithm, recipe.resources, recipe.export.megatron
    env = recipe.env
    granularity = megatron.recompute_granularity if megatron else None
    is_cluster = gpus > 1 or (resources.workers or 1) > 1 or resources.ray_address is not None
    applies = {
        "tuning.rank tuning.alpha tuning.targets tuning.train_modules": recipe.tuning.method != "full",
        "tuning.expert_rank tuning.layers_version": recipe.tuning.method != "full",
        "resources.sharding resources.sequence_parallel resources.tensor_parallel": is_cluster,
        "resources.expert_parallel": is_cluster,
        "resources.sampler_devices resources.collective_backend resources.collective_timeout_minutes": is_cluster,
        "resources.node_wait_minutes": resources.ray_address is not None,
        "resources.sampler_parallel": is_cluster and recipe.sampling.engine == "vllm",
        "eval run.keep_best": recipe.data.eval is not None,
        "eval.metric": bool(recipe.has_reward or recipe.env),
        "data.train_on": algorithm.spec.rows == RowFormat.EXAMPLES,
        "data.max_prompt_tokens": algorithm.spec.rows != RowFormat.EXAMPLES,
        "data.max_tokens": not algorithm.uses_rollouts,
        "data.eval.weight": False,
        "env.args": bool(env and env.use),
        "env.use env.tools env.hud env.tool_choice": not (env and env.agent),
        "env.agent.args env.agent.env env.agent.cwd": not (env and env.agent and env.agent.use),
        "algorithm.kl_estimator": algorithm.has_kl_term,
        "algorithm.loss_args": "loss" in algorithm.function_keys,
        "algorithm.advantage_args": "advantage" in algorithm.function_keys,
        "algorithm.kl_in_reward.horizon": bool(algorithm.kl_in_reward and algorithm.kl_in_reward.target),
        "export.megatron.recompute_modules": granularity == "selective",
        "export.megatron.recompute_method export.megatron.recompute_num_layers": granularity == "full",
    }
    hidden = {*recipe.unused_keys(), *(key for keys, apply in applies.items() if not apply for key in keys.split())}
    return {key for key, _ in schema_keys(Recipe) if is_within(key, hidden)}


def _names_function(key: FormKey, value: Any) -> bool:
    return isinstance(value, str) and Mark.CODE in type_parts(key.field)


def _expand_shorthand(node: Any, path: KeyPath) -> Any:
    """Return the mapping that a single value stands for, in a list of sections or in a section that takes one."""
    if not (isinstance(node, str) and path and (isinstance(path[-1], int) or path in _SHORT_SECTIONS)):
        return node
    names = [key.path[-1] for key in key_named(schema_key(path)).children()]
    is_url = isinstance(path[-1], int) and "url" in names and node.startswith(URL_SCHEMES)
    return {"url" if is_url else names[0]: node} if names else node


def _as_mapping(node: Any) -> Mapping[str, Any]:
    return node if isinstance(node, Mapping) else {}
