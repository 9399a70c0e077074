"""The first checks of any command: devices, rewards and rows. They need no torch, so a mistake is reported at once."""

import logging
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.event_loop import EventLoop
from trimtab.core.extras import require
from trimtab.doctor.preflight import require_healthy
from trimtab.envs.factory import Environments
from trimtab.hardware.detection import detect
from trimtab.hardware.process import set_allocator_options
from trimtab.preprocess.scan import Survey
from trimtab.recipe.data import Source
from trimtab.recipe.registry import GENERATED_ROWS
from trimtab.recipe.scalars import anchor_unless_hub_id
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.variables import Secrets, expand
from trimtab.rewards.scorer import Scorer
from trimtab.rollout.limits import Acting
from trimtab.runs.log import RunLog

Surveys = list[Survey]


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    scorer: Scorer
    environments: Environments
    surveys: Surveys
    loop: EventLoop

    @property
    def acting(self) -> Acting | None:
        return acting_of(self.recipe, self.environments)


@contextmanager
def checked_inputs(recipe: Recipe, foreign: Path | None = None) -> Iterator[Inputs]:
    """The workers of rewards and tools run until the block ends. Task files under `foreign` are not trusted."""
    machine = detect()
    if recipe.resources.ray_address is None:  # A cluster's head may have no GPU.
        require_healthy(machine, recipe.resources.device, recipe.resources.devices)
    set_allocator_options(machine)
    _check_packages(recipe)
    scorer, environments = scorer_for(recipe), environments_for(recipe, foreign)
    surveys = surveyed(recipe, scorer, environments)
    with closing(EventLoop()) as loop, closing(environments):
        try:
            environments.start()
            loop.run(scorer.start())
            yield Inputs(recipe, scorer, environments, surveys, loop)
        finally:
            loop.run(scorer.close())


def scorer_for(recipe: Recipe) -> Scorer:
    return Scorer(recipe.reward, recipe.sampling.max_new_tokens)


def environments_for(recipe: Recipe, foreign: Path | None = None) -> Environments:
    folders, distrust = [], None
    for key, sources in _named_sources(recipe).items():
        for name in (source.path for source in sources if isinstance(source.path, str)):
            path = Path(anchor_unless_hub_id(expand(name, key)))
            if path.is_absolute():
                folders.append(path if os.path.isdir(path) else path.parent)  # noqa: PTH112 (never raises)
                if foreign and path.resolve().is_relative_to(foreign.resolve()):
                    distrust = f"It came with the run folder. If you trust it, name {foreign / 'recipe.yaml'} instead."
            elif name not in GENERATED_ROWS and not recipe.trust_remote_code:
                distrust = f"The rows of {name} come from a hub. If you trust them, set trust_remote_code: true."
    return Environments(recipe.env, folders, distrust)


def acting_of(recipe: Recipe, environments: Environments) -> Acting | None:
    """Once the rows have been surveyed. None if a task is one prompt and one answer."""
    if not environments.are_used:
        return None
    settings, pinned = environments.settings, recipe.resources.parallel_episodes is not None
    return Acting(settings.max_turns, settings.max_tokens, environments.local_servers, environments.has_workers, pinned)


def surveyed(recipe: Recipe, scorer: Scorer, environments: Environments | None = None) -> Surveys:
    """`environments` learn of the servers that the rows name."""
    named, system = _named_sources(recipe), recipe.chat.system
    if (kind := recipe.algorithm.kind) in ("sft", "dpo"):
        return [Survey(sources, recipe.data, key, kind, default_system=system) for key, sources in named.items()]
    environments = environments or environments_for(recipe)
    check = partial(environments.note, needs_reward=kind != "distill" and not recipe.reward)
    needs_prompt = environments.settings.use is None
    surveys = [
        Survey(each, recipe.data, key, "rl", scorer, needs_prompt=needs_prompt, check=check, default_system=system)
        for key, each in named.items()
    ]
    if recipe.env and not environments.are_used:
        raise InputError("env: the model has nothing to act in. Set env.tools or env.use, or remove the section.")
    if recipe.algorithm.resample:
        scorer.check_metric(
            recipe.algorithm.resample.metric, "algorithm.resample.metric", with_env=environments.are_used
        )
    if recipe.eval.metric and not recipe.eval.pass_k:
        scorer.check_metric(recipe.eval.metric, "eval.metric", with_env=environments.are_used)
    return surveys


def _named_sources(recipe: Recipe) -> dict[str, tuple[Source, ...]]:
    parts = {"data.train": recipe.data.train, "data.eval": recipe.data.eval}
    return {key: sources for key, sources in parts.items() if isinstance(sources, tuple)}


def can_split(recipe: Recipe, surveys: Surveys) -> bool:
    return recipe.data.splits_text and surveys[0].has_documents


def _check_packages(recipe: Recipe) -> None:
    optimizers = [recipe.optimizer, *([recipe.algorithm.critic.optimizer] if recipe.algorithm.critic else [])]
    if recipe.tuning.method == "qlora":
        require("bitsandbytes", "quantized", "tuning.method: qlora")
    if any(optimizer.name == "adamw_8bit" for optimizer in optimizers):
        require("bitsandbytes", "quantized", "optimizer.name: adamw_8bit")


def secrets_of(recipe: Recipe) -> Secrets:
    return Secrets.of(to_tree(recipe))


@contextmanager
def logged(recipe: Recipe, screen: logging.Handler) -> Iterator[RunLog]:
    """Neither the log nor an error shows the value of a `${VARIABLE}`."""
    secrets = secrets_of(recipe)
    with RunLog(screen, secrets) as run_log:
        try:
            yield run_log
        except TrimtabError as error:
            error.args = (secrets.hide(str(error)),)
            raise
