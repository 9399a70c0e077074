"""`check`: a dry run that writes nothing."""

import logging

from trimtab.api.inputs import checked_inputs, logged
from trimtab.api.results import Findings
from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.doctor.preflight import preflight
from trimtab.recipe.schema import Recipe


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> Findings:
    with logged(recipe, screen), Interrupts(), checked_inputs(recipe) as inputs:
        from trimtab.api.job import Settled, announce, plan_to_run, prepare
        from trimtab.api.model_checks import check_tokens_can_be_learned
        from trimtab.api.row_findings import inspect_rows
        from trimtab.api.sample_findings import inspect_samples
        from trimtab.rollout.row_sets import ExampleSets

        job = prepare(inputs, Settled())
        planned = plan_to_run(job)
        if recipe.algorithm.samples or job.problem.files.root.weight_files():  # For SFT and DPO, nothing is downloaded.
            check_tokens_can_be_learned(job.problem, job.architecture, job.codec, job.tasks.train)
        announce(job, planned)
        preflight(job.machine, planned.devices)
        if isinstance(job.tasks, ExampleSets):
            return inspect_rows(job.tasks.train, job.codec, pairs=recipe.algorithm.kind == "dpo")
        return inspect_samples(job, job.tasks, planned, progress)
