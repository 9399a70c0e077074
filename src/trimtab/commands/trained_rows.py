"""Finds which of the rows that are about to be scored a model was trained on.

A run stores no list of its rows. So its training data is read and split again, and matched by each row's input.
"""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from trimtab.commands.eval_models import Candidate, stored_tree
from trimtab.core.errors import InputError
from trimtab.core.nested import get_nested
from trimtab.core.text import plural
from trimtab.export.trained_model import open_trained_model
from trimtab.inference.settings import choose_model
from trimtab.job.inputs import scorer_for
from trimtab.job.job import RunnableJob
from trimtab.preprocess.dataset import build_dataset
from trimtab.preprocess.scan import RowScan
from trimtab.recipe.algorithm_specs import RowFormat, algorithm_of
from trimtab.recipe.fields import IN_MEMORY, replace_key
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import dotted_items
from trimtab.recipe.trust import refuse_untrusted
from trimtab.runs.saved_run import SavedRun
from trimtab.runs.stages import earlier_stages, stage_of_run, stages_of_model
from trimtab.training.evaluator import may_have_learned

log = logging.getLogger(__name__)


class TrainedRows:
    """Checks models against the scored rows of one job. Each run's data is read only once."""

    def __init__(self, job: RunnableJob, held_out_by: SavedRun | None) -> None:
        """`held_out_by` is the run whose own held-out rows these are, if any. It has checked them already."""
        self._job, self._held_out_by = job, held_out_by
        self._inputs = np.array(job.dataset.held_out_inputs[: job.recipe.eval.limit], dtype=np.int64)
        self.count = len(self._inputs)
        self._by_run: dict[Path, NDArray[np.bool_]] = {}

    def of(self, candidate: Candidate) -> set[int]:
        """Return the positions of the rows that the candidate, or a model that it was made from, has learned."""
        is_learned = np.zeros(len(self._inputs), dtype=np.bool_)
        start = Path(str(candidate.tree["model"]))
        runs = list(_runs_behind(start))
        if candidate.run and candidate.is_trained:
            is_learned |= self._learned_by(candidate.run)
        for run in runs:
            is_learned |= self._learned_by(run)
        # The folders of any earlier runs are gone, or the model was exported from them. Only their digests are left.
        if oldest := runs[-1] if runs else candidate.run:
            stages = earlier_stages(oldest.folder, None)
        else:
            stages = stages_of_model(start) if start.is_absolute() else []
        return set(np.flatnonzero(is_learned | may_have_learned(stages, self._job)).tolist())

    def describe(self, rows: Collection[int]) -> str:
        """Return a phrase such as "3 of these 40 rows"."""
        share = "all" if len(rows) == self.count else f"{len(rows):,}"
        return f"{share} of these {plural(self.count, 'row')}"

    def _learned_by(self, run: SavedRun) -> NDArray[np.bool_]:
        if (path := run.folder.path) not in self._by_run:
            self._by_run[path] = self._check(run)
        return self._by_run[path]

    def _maps_in_use(self) -> list[Any]:
        data = self._job.recipe.data
        return [data.map, *(source.map for source in data.sources[data.held_out_key])]

    def _check(self, run: SavedRun) -> NDArray[np.bool_]:
        are_its_own = self._held_out_by is not None and self._held_out_by.folder.path == run.folder.path
        own_finding = run.folder.summary.get("eval_on_training_rows") if are_its_own else None
        if own_finding is False:
            return np.full(self.count, False)
        # The check is no reason to run a folder's `map` functions, unless these rows have been read with them anyway.
        if not run.named_by_folder or all(use in self._maps_in_use() for use in _row_maps(stored_tree(run))):
            with suppress(InputError):
                return np.isin(self._inputs, _learned_inputs(run))
        if own_finding or may_have_learned([stage_of_run(run.folder, run.step)], self._job):
            return np.full(self.count, True)
        log.info(
            "The training rows of %s cannot be read again, so these rows are not checked against them.", run.folder.path
        )
        return np.full(self.count, False)


def _row_maps(tree: Mapping[str, Any]) -> list[Any]:
    """Return the `data.map` of a stored recipe, and those of its sources."""
    items = dotted_items(tree.get("data") or {})
    return [use for key, use in items if use and re.fullmatch(r"((train|eval)\.(\d+\.)?)?map", key)]


def _runs_behind(model: Path) -> Iterator[SavedRun]:
    """Yield the run whose `model/` this is, then the run that made its starting model, and so on."""
    seen = set()
    with suppress(InputError):
        while model.is_absolute() and model not in seen and (run := choose_model(str(model)).run):
            yield run
            seen.add(model)
            model = Path(run.relocate_path(run.settings.model))


def _learned_inputs(run: SavedRun) -> NDArray[np.int64]:
    """Return the hashes of what a run learned. Raises `InputError` if its rows are gone, changed or not trusted."""
    recipe, model = _recipe_for_reading(run), open_trained_model(run)
    data, scorer = recipe.data, scorer_for(recipe) if recipe.has_reward else None
    scan = partial(
        RowScan,
        data=data,
        row_format=recipe.algorithm.spec.rows,
        scorer=scorer,
        needs_prompt=not any(get_nested(run.tree, "env", key) for key in ("use", "hud", "agent")),
        default_system=recipe.chat.system,
    )
    scans = [scan(data.train, key="data.train")]
    if isinstance(data.eval, tuple):  # The run left out the training rows that repeat one of these.
        with suppress(InputError):
            scans.append(scan(data.eval, key="data.eval"))
    dataset = build_dataset(scans, data, model.tokenizer, model.spec.context_length)
    if dataset.fingerprints["data.train"] != get_nested(run.folder.summary, "fingerprints", "data.train"):
        raise InputError("the rows have changed since training.", key="data.train")
    hashes = dataset.training_hashes()
    is_learned = np.asarray(hashes.is_learned) != 0
    return np.concatenate([np.asarray(hashes.inputs)[is_learned], np.asarray(hashes.exchanges)[is_learned]])


def _recipe_for_reading(run: SavedRun) -> Recipe:
    """Return the part of a run's recipe that decides its rows. A reward that takes any column stands in for its own."""
    tree = stored_tree(run)
    spec = algorithm_of(tree)
    if spec is None:
        raise InputError("it is unknown.", key="algorithm.name")
    is_rl = spec.rows == RowFormat.PROMPTS
    data = dict(tree.get("data") or {})
    stand_in = {"use": _takes_any_column, "isolate": False}
    has_own_rewards = False
    for section in ("train", "eval"):
        if isinstance(sources := data.get(section), list):
            has_reward = [isinstance(source, dict) and "reward" in source for source in sources]
            data[section] = [s | {"reward": stand_in} if own else s for s, own in zip(sources, has_reward, strict=True)]
            has_own_rewards |= any(has_reward)
    held_out = data.get("eval")
    if IN_MEMORY in str(held_out):
        data["eval"] = "unused"
    recipe = Recipe(
        model="unused",
        data=data,
        chat={"system": get_nested(tree, "chat", "system")},
        algorithm={"name": "grpo" if is_rl else spec.kind},
        reward=stand_in if is_rl or has_own_rewards or tree.get("reward") else None,
    )
    if run.named_by_folder:
        refuse_untrusted(recipe, run.folder.path)
    return replace_key(recipe, "data.eval", None) if IN_MEMORY in str(held_out) else recipe


def _takes_any_column(completion: str, **row: object) -> None:
    """Never called."""
