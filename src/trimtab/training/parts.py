"""The parts of the loop, as a recipe names them."""

import pkgutil
from dataclasses import dataclass

from trimtab.core.progress import Progress
from trimtab.core.protocols import Algorithm, BatchSource
from trimtab.evaluation.evaluators import Evaluator, RecordedEvaluator, RolloutEvaluator, RowEvaluator
from trimtab.evaluation.history import Scores
from trimtab.job.inputs import secrets_of
from trimtab.preprocess.dataset import ExampleSets
from trimtab.preprocess.examples import RowSource
from trimtab.recipe.registry import ALGORITHMS
from trimtab.recipe.stored import decoding, evaluation_interval, to_tree
from trimtab.rollout.batches import RolloutSource
from trimtab.rollout.one_step_off import AheadSource, Overlapped
from trimtab.runs.eval_log import ScoreLines
from trimtab.runs.folder import RunFolder
from trimtab.runs.stages import stages_behind
from trimtab.runs.trackers import Trackers
from trimtab.training.health import Concerns
from trimtab.training.loading import Loaded
from trimtab.training.logger import Journal
from trimtab.training.planning import Job
from trimtab.training.provenance import score_record
from trimtab.training.reward_signal import watch_for
from trimtab.training.step_format import SHOWN
from trimtab.training.trends import Trends


@dataclass(frozen=True)
class Parts:
    source: BatchSource
    algorithm: Algorithm
    evaluator: RecordedEvaluator | None


def parts_for(job: Job, loaded: Loaded) -> Parts:
    recipe, settings, tasks = job.recipe, job.recipe.algorithm, job.tasks
    make_algorithm, evaluator = pkgutil.resolve_name(ALGORITHMS[settings.kind]), evaluator_for(job, loaded)
    if isinstance(tasks, ExampleSets):
        return Parts(
            RowSource(tasks.train, settings.rows_per_step, recipe.run.seed), make_algorithm(settings), evaluator
        )
    source = RolloutSource(loaded.rollouts, tasks.train, settings, decoding(recipe.sampling))
    algorithm = make_algorithm(settings, recipe.sampling.max_new_tokens)
    if settings.staleness:
        ahead = AheadSource(source, job.steps)
        return Parts(ahead, Overlapped(algorithm, ahead, loaded.placement), evaluator)
    return Parts(source, algorithm, evaluator)


def evaluator_for(job: Job, loaded: Loaded) -> RecordedEvaluator | None:
    evaluator, tasks = _plain_evaluator(job, loaded), job.tasks
    if evaluator is None:
        return None
    is_trained_on = tasks.held_out_is_trained_on or _was_learned_by_an_earlier_stage(job)
    return RecordedEvaluator(evaluator, score_record(job), tasks.held_out_inputs, on_training_rows=is_trained_on)


def _was_learned_by_an_earlier_stage(job: Job) -> bool:
    """Whether the held-out rows come from the training data of a run that made the starting model."""
    data, start = job.recipe.data, job.problem.files.folder
    share = (data.eval, data.hold_out) if isinstance(data.eval, float) else None
    source = job.tasks.fingerprints["data.train" if share else "data.eval"]
    return any(stage.has_learned(source, share) for stage in stages_behind(start))


def _plain_evaluator(job: Job, loaded: Loaded) -> Evaluator | None:
    recipe, tasks, learners = job.recipe, job.tasks, loaded.placement.learners
    if tasks.held_out is None:
        return None
    if isinstance(tasks, ExampleSets):
        beta = recipe.algorithm.beta if recipe.algorithm.kind == "dpo" else None
        return RowEvaluator(tasks.held_out, recipe.eval, learners.policy, beta)
    teacher = None if recipe.reward else learners.teacher
    evaluation = decoding(recipe.sampling, recipe.eval.sampling)
    return RolloutEvaluator(loaded.rollouts, tasks.held_out, recipe.eval, evaluation, teacher)


def scores_for(job: Job, evaluator: RecordedEvaluator | None, folder: RunFolder, progress: Progress) -> Scores | None:
    if evaluator is None:
        return None
    return Scores(evaluator, evaluation_interval(job.recipe), ScoreLines(folder, evaluator.record), progress)


def journal_for(job: Job, loaded: Loaded, folder: RunFolder, progress: Progress) -> Journal:
    recipe, kind, secrets = job.recipe, job.recipe.algorithm.kind, secrets_of(job.recipe)
    return Journal(
        folder=folder,
        steps=job.steps,
        shown=SHOWN[kind],
        concerns=Concerns(Trends(SHOWN[kind]), watch_for(kind)),
        trackers=Trackers(recipe.run.trackers, folder.path, to_tree(recipe), secrets),
        progress=progress,
        secrets=secrets,
        memory=loaded.memory,
        device=None if recipe.resources.ray_address else job.problem.target.device,
    )
