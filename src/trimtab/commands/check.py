"""`check`: a dry run that writes nothing."""

import logging

from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.doctor.preflight import preflight
from trimtab.job.inputs import checked_inputs, logged
from trimtab.recipe.schema import Recipe
from trimtab.training.results import Findings


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> Findings:
    with logged(recipe, screen), Interrupts(), checked_inputs(recipe) as inputs:
        from trimtab.commands.check_rollouts import inspect_samples
        from trimtab.commands.check_rows import inspect_rows
        from trimtab.preprocess.dataset import ExampleSets
        from trimtab.training.model_checks import check_tokens_can_be_learned
        from trimtab.training.planning import Settled, announce, plan_to_run, prepare

        job = prepare(inputs, Settled())
        planned = plan_to_run(job)
        if recipe.algorithm.samples or job.problem.files.root.weight_files():  # For SFT and DPO, nothing is downloaded.
            check_tokens_can_be_learned(job.problem, job.architecture, job.codec, job.tasks.train)
        announce(job, planned)
        preflight(job.machine, planned.devices)
        if isinstance(job.tasks, ExampleSets):
            return inspect_rows(job.tasks.train, job.codec, pairs=recipe.algorithm.kind == "dpo")
        return inspect_samples(job, job.tasks, planned, progress)
