"""`check`: a dry run that writes nothing."""

import logging

from trimtab.core.interrupts import Interrupts
from trimtab.core.progress import Progress
from trimtab.doctor.preflight import preflight
from trimtab.job.inputs import open_inputs
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.runs.log import run_log_for
from trimtab.training.results import Findings


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> Findings:
    with run_log_for(recipe, screen), Interrupts(), open_inputs(recipe) as inputs:
        from trimtab.commands.check_rollouts import inspect_samples
        from trimtab.commands.check_rows import inspect_rows
        from trimtab.job.model_checks import check_tokens_can_be_learned
        from trimtab.preprocess.dataset import ExampleDataset
        from trimtab.training.planning import announce, plan_to_run
        from trimtab.training.resolve import job_to_run

        job = job_to_run(inputs)
        execution = plan_to_run(job)
        if recipe.algorithm.samples or job.files.root.weight_files():  # For SFT and DPO, nothing is downloaded.
            check_tokens_can_be_learned(job)
        announce(job, execution.plan)
        preflight(job.machine, execution.devices)
        if isinstance(job.dataset, ExampleDataset):
            return inspect_rows(job.dataset.train, job.tokenizer, pairs=recipe.algorithm.spec.rows == RowFormat.PAIRS)
        return inspect_samples(job, job.dataset, execution, progress)
