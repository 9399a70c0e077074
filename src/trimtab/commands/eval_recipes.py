"""Makes the recipe by which `eval` or `compare` scores a model. It imports no torch.

The rows, the reward and the sampling settings come from one run or recipe, the `base`. The model, its chat settings and
its tuning come from each candidate. The user's overrides apply over both.
"""

import logging
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import reduce
from typing import Any

from trimtab.commands.eval_models import Candidate
from trimtab.core.errors import InputError
from trimtab.core.nested import get_nested
from trimtab.data.trained_columns import TrainedColumns
from trimtab.inference.run_columns import trained_columns
from trimtab.inference.settings import kept_resources
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.models.files import locate_model
from trimtab.recipe.algorithm_specs import RowFormat, algorithm_of
from trimtab.recipe.changes import given_keys
from trimtab.recipe.data import SourceConfig, is_source_entry
from trimtab.recipe.fields import as_list, is_within
from trimtab.recipe.overrides import SAMPLING_KEYS, OverrideRules, Overrides, override_error
from trimtab.recipe.schema import SAMPLER_KEYS, Recipe
from trimtab.recipe.stored import dotted_items, to_tree
from trimtab.recipe.trust import refuse_untrusted
from trimtab.recipe.yaml_io import with_tree_value
from trimtab.sampler.vllm import checks as vllm_checks
from trimtab.training.resolve import model_location

log = logging.getLogger(__name__)

Tree = dict[str, Any]

_MODEL_KEYS = ("model", "revision", "trust_remote_code", "chat", "tuning")
_UNTRAINED_KEYS = ("revision", "tuning.method")
"""The keys that can change only for a model that has no trained weights."""
_SCORING_KEYS = (
    *("model", "trust_remote_code", "data", "chat", "reward", "env", "sampling", "resources", "tuning.dtype"),
    *("eval.samples", "eval.limit", "eval.sampling", "eval.metric", "run.seed", "run.dir"),
    *("algorithm.name", "algorithm.beta", "algorithm.teacher", *_UNTRAINED_KEYS),
)
_TRAINING_KEYS = (
    *("algorithm.loss", "algorithm.loss_args", "algorithm.advantage", "algorithm.advantage_args"),
    *("optimizer", "export", "eval.every", "eval.patience"),
    *("run.keep_best", "run.trackers", "run.callbacks"),
)
_DEVICE_KEYS = (
    *("device", "devices", "memory_limit"),
    *("ray_address", "collective_backend", "collective_timeout_minutes", "node_wait_minutes"),
)


_OVERRIDE_RULES = OverrideRules(
    keys=_SCORING_KEYS,
    result="a score",
    renamed={key: f"eval.{key}" for key in SAMPLING_KEYS},  # A run's own `eval.sampling` would take precedence.
    excepted=["resources.checkpointing"],
)


def scoring_overrides(texts: Iterable[str], values: Mapping[str, Any] = {}) -> Overrides:
    """Read each `key=value` and the Python `values`, and refuse any key that has no effect on a score."""
    overrides = _OVERRIDE_RULES.parse(texts, values)
    for key, value in overrides.items:
        if key in ("model", "run.dir") and not isinstance(value, str):
            raise override_error(key, "must be a name or a path.", "Give one, or remove it.")
    return overrides


class ScoringRecipes:
    """The recipes that score candidates on the rows of `base`, with its reward and its settings."""

    def __init__(self, base: Candidate, candidates: Sequence[Candidate], overrides: Overrides) -> None:
        self.base, self.overrides = base, overrides
        for key in overrides.within(*_UNTRAINED_KEYS):
            if all(candidate.run for candidate in candidates):
                raise override_error(key, "a run is scored with the model and the tuning that it was trained with.")
        self._candidates = candidates
        self._tree = self._tree_of_base() if base.has_recipe else self._tree_for_bare_rows()

    def for_model(self, candidate: Candidate) -> Recipe:
        """Return the recipe that scores a candidate, or that finds the held-out rows of `base`."""
        is_scored = any(candidate is other for other in self._candidates)
        skipped = ("model", "run.dir", *(_UNTRAINED_KEYS if candidate.run or not is_scored else ()))
        tree = {key: value for key, value in self._tree.items() if key not in _MODEL_KEYS} | self._model_keys(candidate)
        with self.base.run.hiding_secrets() if self.base.run else nullcontext():
            recipe = Recipe(**self._without_unused_keys(self.overrides.apply(tree, without=skipped)))
        own_keys = [key for key in self.overrides.keys if key not in skipped]
        if "data.eval" in own_keys and not isinstance(recipe.data.eval, float):
            # `data.train` is then a copy of the user's sources, but with rewards that came with the run.
            names = SourceConfig.model_fields.keys() - {"reward"}
            own_keys += [f"data.train.{number}.{name}" for number in range(len(recipe.data.train)) for name in names]
        if folder := self.base.untrusted_folder:
            refuse_untrusted(recipe, folder, own_keys if candidate is self.base else [*own_keys, *_MODEL_KEYS])
        if folder := candidate.untrusted_folder:
            refuse_untrusted(recipe, folder, [*own_keys, *(Recipe.model_fields.keys() - {*_MODEL_KEYS})])
        return recipe

    def reader_of_rows(self, first: Candidate) -> Candidate:
        """Return the model whose tokenizer decides which rows are too long. A share is split off as `base` did it."""
        return self.base if isinstance(self.for_model(first).data.eval, float) else first

    def columns_for_new_rows(self) -> TrainedColumns | None:
        """Return the roles that columns had in the run of `base`, unless the rows to score are its own."""
        if not self.base.run or not self.overrides.within("data"):
            return None
        row_map, stored = self.overrides.get("data.map"), get_nested(self.base.tree, "data", "map")
        return trained_columns(self.base.run, has_new_map=row_map is not None and to_tree(row_map) != stored)

    def warn_of_edits(self) -> None:
        """Say so if the recipe file by which a run was named would score it in another way than the run did."""
        if not self.base.named_recipe:
            return
        with suppress(InputError):
            named = Recipe(**self.base.named_recipe)
            now, then = dict(dotted_items(to_tree(named))), dict(dotted_items(self.base.tree))
            sections = ("reward", "data.eval", "sampling", "eval.samples", "eval.limit", "eval.sampling", "eval.metric")
            keys = [key for key in given_keys(named) if is_within(key, sections) and now.get(key) != then.get(key)]
            edited = [section for section in sections if any(is_within(key, [section]) for key in keys)]
            if edited := [key for key in edited if not self.overrides.within(key, f"eval.{key}")]:
                log.warning(
                    "%s differs from its run in %s. The run's own settings are used, unless you give an override.",
                    self.base.name,
                    " and ".join(edited),
                )

    def _tree_of_base(self) -> Tree:
        base, overrides = self.base, self.overrides
        tree = _without(dict(base.tree), *_TRAINING_KEYS)
        if get_nested(base.tree, "algorithm", "advantage") and get_nested(tree, "algorithm", "group_size") == 1:
            tree = _without(tree, "algorithm.group_size")  # Only the user's own advantage allowed it.
        tree["resources"] = _resources_for_scoring(base)
        if base.run and not _uses_rollouts(tree):  # Its defaults suited its own held-out rows.
            defaults = {"sampling.max_new_tokens", "sampling.temperature"} - {*base.run.folder.given_keys()}
            tree = _without(tree, *defaults)
        if get_nested(tree, "sampling", "engine") == "vllm":
            try:
                vllm_checks.check_installed(qlora=get_nested(tree, "tuning", "method") == "qlora")
            except InputError:
                tree = _without(tree, "sampling.engine")
        metric = str(get_nested(tree, "eval", "metric"))
        if "reward" in overrides.keys and (not overrides.get("reward") or not metric.startswith(("pass@", "loss"))):
            tree = _without(tree, "eval.metric")
        if "algorithm.name" in overrides.keys:
            tree = _without(tree, "algorithm")
        if "data.eval" in overrides.keys and not _is_share(overrides.get("data.eval")):
            tree = _without(tree, "data.hold_out")
        return tree

    def _tree_for_bare_rows(self) -> Tree:
        """Without a recipe, rows are read as prompts if the reward allows that, and otherwise as SFT reads them."""
        if not self.overrides.within("data"):
            remedy = "Give data.eval=FILE and reward=NAME, or name a run or a recipe that has them."
            raise InputError(f"{self.base.name} is not a run, so there are no rows to score it on.", remedy=remedy)
        as_examples: Tree = {"algorithm": {"name": "sft"}}
        if not self.overrides.within("reward", "env") and "algorithm.name" not in self.overrides.keys:
            return as_examples
        as_prompts: Tree = {"eval": {"sampling": {"temperature": 0}}}
        errors = []
        for self._tree in (as_prompts, as_examples):
            try:
                recipe = self.for_model(self.base)
                scan_rows(recipe, scorer_for(recipe), trains=False)
                return self._tree
            except InputError as error:
                errors.append(error)
        raise errors[0]

    def _model_keys(self, candidate: Candidate) -> Tree:
        if candidate.has_recipe:
            keys = {key: candidate.tree.get(key) for key in _MODEL_KEYS}
            return _without(keys, "tuning.dtype") if candidate.run else keys  # `auto` then prefers the run's dtype.
        model, base = candidate.tree["model"], self.base.tree
        revision = self.overrides.get("revision") or candidate.tree["revision"]
        is_adapter = locate_model(model_location(model), revision and str(revision), to_plan=True).base is not None
        chat = dict(base.get("chat") or {})
        if model != str(base.get("model")):  # The system prompt is part of the task, but a template is the model's.
            chat = _without(chat, "template", "format_version")
        dtype = None if self.base.run else get_nested(base, "tuning", "dtype")
        tuning = {"method": "lora" if is_adapter else "full", "dtype": dtype}
        return {**candidate.tree, "trust_remote_code": base.get("trust_remote_code"), "chat": chat, "tuning": tuning}

    def _without_unused_keys(self, tree: Tree) -> Tree:
        """Remove what the overrides have made unnecessary, and refuse a recipe that leaves nothing to score."""
        held_out = get_nested(tree, "data", "eval")
        if held_out is None:
            remedy = "Give the rows to score, as in data.eval=test.csv."
            raise InputError(f"{self.base.name}: nothing is held out, so there is nothing to score.", remedy=remedy)
        if "reward" in self.overrides.keys:
            for section in ("train", "eval"):
                tree = _without_own_rewards(tree, section)
            held_out = get_nested(tree, "data", "eval")
        if not _is_share(held_out):
            for key in self.overrides.within("data.train"):
                raise override_error(key, "only the rows of data.eval are scored.", "Give them as data.eval.")
            stand_ins = _with_training_rewards(held_out, get_nested(tree, "data", "train"))
            self._require_reward_for(stand_ins, tree)
            tree = with_tree_value(tree, "data.train", stand_ins)  # The training rows are not read, and may be gone.
        sources = [*_entries(get_nested(tree, "data", "train")), *_entries(held_out)]
        if not any(part.get("reward") for part in (tree, *sources)) and not _uses_rollouts(tree):
            tree = _without(tree, *(key for key in SAMPLER_KEYS if not self.overrides.within(key)))
        return tree

    def _require_reward_for(self, held_out: Any, tree: Tree) -> None:
        """If only the training sources have rewards, new rows have to name the source whose reward scores them."""
        train = _entries(get_nested(tree, "data", "train"))
        has_other_score = tree.get("reward") or tree.get("env") or get_nested(tree, "algorithm", "teacher")
        if has_other_score or not _uses_rollouts(tree):
            return
        if train and all(e.get("reward") for e in train) and not any(e.get("reward") for e in _entries(held_out)):
            remedy = "Give one, as in reward=exact."
            if names := [str(entry["name"]) for entry in train if entry.get("name")]:
                example = f"data.eval='{{path: FILE, name: {names[0]}}}'"
                remedy = f"Name their source ({', '.join(names)}), as in {example}, or give reward=NAME."
            problem = "these rows have no reward, since each training source has its own."
            raise InputError(problem, key="data.eval", remedy=remedy)


def _entries(sources: Any) -> list[Mapping[str, Any]]:
    """Return those entries of `data.train` or `data.eval` that have more keys than a path."""
    entries = (dict(entry) if isinstance(entry, SourceConfig) else entry for entry in as_list(sources))
    return [entry for entry in entries if isinstance(entry, Mapping) and is_source_entry(entry)]


def _with_training_rewards(held_out: Any, train: Any) -> Any:
    """Return the held-out sources as training sources, each with the reward of the training source of its name."""
    rewards = {str(entry["name"]): entry.get("reward") for entry in _entries(train) if entry.get("name")}
    if not (entries := _entries(held_out)):
        return held_out
    return [{**e, "reward": None if e.get("reward") else rewards.get(str(e.get("name")))} for e in entries]


def _without_own_rewards(tree: Tree, section: str) -> Tree:
    """Remove the rewards of the sources in `data.train` or `data.eval`, so that the recipe's scores their rows."""
    sources = get_nested(tree, "data", section)
    if not any(entry.get("reward") for entry in _entries(sources)):
        return tree
    # A weight keeps the training sources a mixture, so that they hold out the same rows.
    changes = {"reward": None, "weight": 1 if section == "train" else None}
    entries = [_entries([source]) or [{"path": source}] for source in as_list(sources)]
    return with_tree_value(tree, f"data.{section}", [{**entry, **changes} for (entry,) in entries])


def _resources_for_scoring(base: Candidate) -> Tree:
    """Leave out what was chosen for training. The devices are those of the user's recipe file, if there is one."""
    own_recipe = base.named_recipe if base.run else base.tree
    return {key: get_nested(own_recipe, "resources", key) for key in _DEVICE_KEYS} | kept_resources(base.tree)


def _uses_rollouts(tree: Tree) -> bool:
    spec = algorithm_of(tree)
    return spec is None or spec.rows == RowFormat.PROMPTS


def _is_share(held_out: Any) -> bool:
    """Whether a value of `data.eval` is a fraction of `data.train`, and does not name rows."""
    return isinstance(held_out, float) or (isinstance(held_out, str) and not held_out.strip("0123456789.,%e- "))


def _without(tree: Tree, *keys: str) -> Tree:
    present = (key for key in keys if get_nested(tree, *key.split(".")) is not None)
    return reduce(lambda changed, key: with_tree_value(changed, key, None), present, tree)
