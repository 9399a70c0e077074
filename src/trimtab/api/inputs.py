"""The first checks of any command: devices, rewards and rows. They need no torch, so a mistake is reported at once."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from trimtab.core.errors import TrimtabError
from trimtab.core.event_loop import EventLoop
from trimtab.core.extras import require
from trimtab.hardware.detection import detect
from trimtab.hardware.process import set_allocator_options
from trimtab.hardware.selection import candidates
from trimtab.recipe.resolved import to_tree
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets
from trimtab.rewards.scorer import Scorer
from trimtab.rollout.example_survey import ExampleSurvey
from trimtab.rollout.survey import Survey
from trimtab.runs.log import RunLog

Surveys = list[Survey] | list[ExampleSurvey]


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    scorer: Scorer
    surveys: Surveys
    loop: EventLoop


@contextmanager
def checked_inputs(recipe: Recipe) -> Iterator[Inputs]:
    """The rewards' workers run until the block ends."""
    machine = detect()
    candidates(machine, recipe.resources.device, recipe.resources.devices)
    set_allocator_options(machine)
    _check_packages(recipe)
    scorer = scorer_for(recipe)
    surveys = surveyed(recipe, scorer)
    with closing(EventLoop()) as loop:
        try:
            loop.run(scorer.start())
            yield Inputs(recipe, scorer, surveys, loop)
        finally:
            loop.run(scorer.close())


def scorer_for(recipe: Recipe) -> Scorer:
    scorer = Scorer(recipe.reward, recipe.sampling.max_new_tokens)
    if recipe.algorithm.resample:
        scorer.check_metric(recipe.algorithm.resample.metric, "algorithm.resample.metric")
    if recipe.eval.metric and not recipe.eval.pass_k:
        scorer.check_metric(recipe.eval.metric, "eval.metric")
    return scorer


def surveyed(recipe: Recipe, scorer: Scorer) -> Surveys:
    parts = {"data.train": recipe.data.train, "data.eval": recipe.data.eval}
    named = {key: sources for key, sources in parts.items() if isinstance(sources, tuple)}
    if (kind := recipe.algorithm.kind) in ("sft", "dpo"):
        return [ExampleSurvey(sources, recipe.data, key, kind) for key, sources in named.items()]
    return [Survey(sources, recipe.data, key, scorer) for key, sources in named.items()]


def can_split(recipe: Recipe, surveys: Surveys) -> bool:
    return recipe.data.splits_text and isinstance(surveys[0], ExampleSurvey) and surveys[0].has_documents


def _check_packages(recipe: Recipe) -> None:
    optimizers = [recipe.optimizer, *([recipe.algorithm.critic.optimizer] if recipe.algorithm.critic else [])]
    if recipe.tuning.method == "qlora":
        require("bitsandbytes", "quantized", "tuning.method: qlora")
    if any(optimizer.name == "adamw_8bit" for optimizer in optimizers):
        require("bitsandbytes", "quantized", "optimizer.name: adamw_8bit")


def secrets_of(recipe: Recipe) -> Secrets:
    return Secrets(str(to_tree(recipe)))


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
