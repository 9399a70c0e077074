"""Finds the run or the model that a name leads to, and its settings with the overrides applied. It imports no torch."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from trimtab.core.errors import InputError
from trimtab.core.nested import get_nested
from trimtab.recipe import fields as f
from trimtab.recipe.algorithm_specs import RowFormat, algorithm_of
from trimtab.recipe.data import DataConfig, Sources
from trimtab.recipe.overrides import SAMPLING_KEYS, OverrideRules, Overrides, override_error
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.scalars import resolve_path_or_hub_id
from trimtab.recipe.schema import ChatConfig, EvalSamplingConfig, RunConfig, TuningConfig
from trimtab.recipe.trust import relocate_paths
from trimtab.recipe.validation_errors import as_error, list_mistakes
from trimtab.recipe.variables import Secrets
from trimtab.runs.saved_run import SavedRun, holds_run, open_run

STARTING_STEPS = ("0", "start", "base")
ROW_KEYS = ("data.columns", "data.ignore", "data.map")
"""The keys that say how a row becomes a prompt. A command that reads no rows refuses them."""
_RESOURCE_KEYS = ("device", "devices", "memory_limit", "parallel_episodes", "cache_tokens", "micro_batch_tokens")
_KEYS = (
    *SAMPLING_KEYS,
    *("chat.system", "chat.template", "chat.template_args", "chat.max_pixels"),
    *ROW_KEYS,
    *(f"resources.{name}" for name in (*_RESOURCE_KEYS, "sampling_copy", "fast_path")),
    *("data.max_prompt_tokens", "tuning.dtype", "run.seed", "revision", "trust_remote_code"),
)
"""The keys of a recipe that mean something outside training."""
_OVERRIDE_RULES = OverrideRules(
    keys=_KEYS, result="generated text", renamed={f"eval.{key}": key for key in SAMPLING_KEYS}
)


class RowsConfig(DataConfig):
    """The `data` section, without any rows to train on."""

    train: Sources = ()


class InferenceConfig(f.Section):
    """The part of a recipe that applies outside training."""

    revision: f.NonEmptyStr | None = None
    trust_remote_code: bool = False
    data: RowsConfig = RowsConfig.model_construct()
    chat: ChatConfig = ChatConfig.model_construct()
    sampling: EvalSamplingConfig = EvalSamplingConfig.model_construct()
    """Only the overrides. `InferenceModel.sampling` has the model's defaults too."""
    tuning: TuningConfig = TuningConfig.model_construct()
    run: RunConfig = RunConfig.model_construct()
    resources: ResourcesConfig = ResourcesConfig.model_construct()


@dataclass(frozen=True)
class ModelChoice:
    """The model that a user has named, with its settings. None of the model's files has been read."""

    name: str
    """The name as it was given."""
    run: SavedRun | None
    """None for a model folder, an adapter folder or a hub id."""
    config: InferenceConfig
    changes: Overrides
    is_start: bool
    """Whether step 0 was asked for, which is the model that the run started from."""
    stored_data: Mapping[str, Any]
    """The keys of `config.data` as the run had them, with the own `columns` and `map` of its first source."""
    other_sources: tuple["ModelChoice", ...] = ()
    """The same choice for each training source that reads its rows in another way than the first."""

    @property
    def row_format(self) -> RowFormat | None:
        """The kind of row that the run was trained on."""
        spec = self.run and algorithm_of(self.run.tree)
        return spec.rows if spec else None

    @property
    def secrets(self) -> Secrets:
        return Secrets.of(self.run.tree if self.run else {})

    def overrides(self, *keys: str) -> list[str]:
        """Return the overridden keys that are among `keys`, or inside one of them."""
        return self.changes.within(*keys)

    def refuse_row_keys(self, command: str, *others: str) -> None:
        """Refuse the overrides that a command without rows would ignore, and those of any `others` among the keys."""
        for key in self.overrides(*ROW_KEYS, *others):
            raise override_error(key, f"{command} reads no rows.")


def choose_model(
    name: str, overrides: Iterable[str] = (), step: str | None = None, *, allows_start: bool = False
) -> ModelChoice:
    """Find what `name` leads to: a run's folder or recipe, a model folder, an adapter folder or a hub id."""
    overrides = [overrides] if isinstance(overrides, str) else list(overrides)
    is_start = allows_start and step in STARTING_STEPS
    run = (_find_run(name, None) if is_start else None) or _find_run(name, step)
    changes = _OVERRIDE_RULES.parse(overrides)
    if run and changes.within("revision"):
        raise override_error("revision", "a run keeps the revision that it was trained from.")
    stored = relocate_paths(run.tree, run.relocate_path) if run else {}
    kept = _kept_keys(stored) | {"trust_remote_code": run.trust_remote_code} if run else {}
    choices: list[ModelChoice] = []
    for data in _data_of_each_source(stored):
        # `PromptFormat` asks for a function that was passed from Python, if there are rows to read.
        usable = {key: value for key, value in data.items() if not str(value).startswith(f.IN_MEMORY)}
        tree = changes.apply(kept | {"data": usable} if run else {})
        try:
            config = InferenceConfig.model_validate(tree)
        except ValidationError as error:
            raise as_error(list_mistakes(error, tree, _KEYS)) from None
        trusted = run and replace(run, trust_remote_code=config.trust_remote_code)
        choices.append(ModelChoice(name, trusted, config, changes, is_start, data))
    return replace(choices[0], other_sources=tuple(choices[1:]))


def _find_run(name: str, step: str | None) -> SavedRun | None:
    """Open the run that `name` leads to, or return None if it names a model or an adapter."""
    location = resolve_path_or_hub_id(name) if name.strip() and "\0" not in name else ""
    path = Path(location)
    if name == "demo" or os.path.isfile(location):  # noqa: PTH113 (Path.is_file raises on a name that is too long)
        return open_run(name, step)
    if not location or (path.is_absolute() and not os.path.isdir(path)) or _is_missing_child(location):  # noqa: PTH112
        raise InputError(f"{name}: no such folder or file.", remedy="Name a run, a model folder or a hub id.")
    if path.is_absolute():
        if not any((path / file).is_file() for file in ("config.json", "adapter_config.json")) or holds_run(path):
            return open_run(location, step)
        if step is None and path.name == "model" and holds_run(path.parent):
            # A run's own model/ is used with its run, which knows the columns and the length of an answer.
            try:
                run = open_run(str(path.parent), verify=False)
                return open_run(str(path.parent), str(run.folder.summary["model_step"]))
            except (InputError, KeyError):
                return None
    if step is not None:
        raise InputError(f"{name} is not a run, so it has no steps.", key="--step", remedy="Leave it out.")
    return None


def _is_missing_child(location: str) -> bool:
    """Whether a name such as `runs/typo` is a mistyped path, although it has the form of a hub id."""
    return not Path(location).is_absolute() and location.partition("/")[0] == "runs"


def kept_resources(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return those of a recipe's `resources` that apply outside training. The others were chosen for training."""
    is_on_cpu = get_nested(tree, "resources", "device") == "cpu"
    return _picked(tree.get("resources"), "fast_path") | ({"device": "cpu"} if is_on_cpu else {})


def _kept_keys(tree: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a run's recipe that still apply, apart from `data`."""
    chat, run = _picked(tree.get("chat"), *ChatConfig.model_fields), _picked(tree.get("run"), "seed")
    return {"chat": chat, "run": run, "resources": kept_resources(tree)}


def _data_of_each_source(tree: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return each distinct way in which a run read its training rows, as a `data` section. There is at least one."""
    shared = _picked(tree.get("data"), "columns", "ignore", "map", "reader_version")
    distinct = []
    for source in f.as_list(get_nested(tree, "data", "train")):
        data = shared | _picked(source, "map")
        columns, own = shared.get("columns", {}), get_nested(source, "columns")
        if own and isinstance(own, dict) and isinstance(columns, dict):
            data["columns"] = {role: name for role, name in (columns | own).items() if name is not None}
        if data not in distinct:
            distinct.append(data)
    return distinct or [shared]


def _picked(section: Any, *keys: str) -> dict[str, Any]:
    return {key: value for key in keys if (value := get_nested(section, key)) is not None}
