"""The first checks of any command: devices, rewards and rows. They need no torch, so a mistake is reported at once."""

import logging
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass

from trimtab.core.errors import TrimtabError
from trimtab.core.event_loop import EventLoop
from trimtab.hardware.detection import detect
from trimtab.hardware.process import set_allocator_options
from trimtab.hardware.selection import candidates
from trimtab.recipe.resolved import to_tree
from trimtab.recipe.schema import Recipe
from trimtab.recipe.variables import Secrets
from trimtab.rewards.scorer import Scorer
from trimtab.rollout.survey import Survey
from trimtab.runs.log import RunLog


@dataclass(frozen=True)
class Inputs:
    recipe: Recipe
    scorer: Scorer
    surveys: list[Survey]
    loop: EventLoop


@contextmanager
def checked_inputs(recipe: Recipe) -> Iterator[Inputs]:
    """The rewards' workers run until the block ends."""
    machine = detect()
    candidates(machine, recipe.resources.device, recipe.resources.devices)
    set_allocator_options(machine)
    scorer = Scorer(recipe.reward, recipe.sampling.max_new_tokens)
    surveys = surveyed(recipe, scorer)
    with closing(EventLoop()) as loop:
        try:
            loop.run(scorer.start())
            yield Inputs(recipe, scorer, surveys, loop)
        finally:
            loop.run(scorer.close())


def surveyed(recipe: Recipe, scorer: Scorer) -> list[Survey]:
    parts = {"data.train": recipe.data.train, "data.eval": recipe.data.eval}
    return [Survey(sources, recipe.data, key, scorer) for key, sources in parts.items() if isinstance(sources, tuple)]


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
