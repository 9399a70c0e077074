"""The batch source, the algorithm and the evaluator that a recipe names."""

import pkgutil
from dataclasses import dataclass
from functools import partial

from trimtab.api.job import Job
from trimtab.api.loading import Loaded
from trimtab.core.protocols import Algorithm, BatchSource
from trimtab.recipe.resolved import decoding
from trimtab.recipe.tables import ALGORITHMS
from trimtab.rollout import held_out_loss
from trimtab.rollout.evaluation import Evaluator, LossEvaluator
from trimtab.rollout.examples import ExampleSets, RowSource
from trimtab.rollout.source import RolloutSource


@dataclass(frozen=True)
class Parts:
    source: BatchSource
    algorithm: Algorithm
    evaluator: Evaluator | LossEvaluator | None


def parts_for(job: Job, loaded: Loaded) -> Parts:
    recipe, settings, tasks, learners = job.recipe, job.recipe.algorithm, job.tasks, loaded.placement.learners
    make_algorithm = pkgutil.resolve_name(ALGORITHMS[settings.kind])
    if isinstance(tasks, ExampleSets):
        losses = partial(held_out_loss.likelihood_losses, learner=learners.policy)
        if settings.kind == "dpo":
            losses = partial(held_out_loss.preference_losses, learner=learners.policy, beta=settings.beta)
        return Parts(
            RowSource(tasks.train, settings.rows_per_step, recipe.run.seed),
            make_algorithm(settings),
            None if tasks.held_out is None else LossEvaluator(tasks.held_out, recipe.eval, losses),
        )
    teacher = None if recipe.reward else learners.teacher
    evaluation = decoding(recipe.sampling, recipe.eval.sampling)
    return Parts(
        RolloutSource(loaded.rollouts, tasks.train, settings, decoding(recipe.sampling)),
        make_algorithm(settings, recipe.sampling.max_new_tokens),
        None
        if tasks.held_out is None
        else Evaluator(loaded.rollouts, tasks.held_out, recipe.eval, evaluation, teacher),
    )
