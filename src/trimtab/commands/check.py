"""`trimtab check`, a dry run that writes nothing, and the studio's preview of the rows, which is a part of it."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from trimtab.commands.check_report import CheckReport, RowText, check_examples, row_text
from trimtab.core.errors import InputError
from trimtab.core.progress import Progress
from trimtab.core.runtime import Interrupts
from trimtab.data.index import describe_dropped
from trimtab.data.splits import source_label
from trimtab.doctor.preflight import preflight
from trimtab.job.inputs import open_inputs, scan_rows, scorer_for
from trimtab.models.files import locate_model
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import job_to_run, model_location

_PREVIEW_ROWS = 8


@dataclass(frozen=True)
class DataPreview:
    """The first training rows as the model sees them."""

    rows: Sequence[RowText]
    counts: Mapping[str, int]
    longest: int
    """The number of tokens in the longest prompt for RL, and otherwise in the longest row."""
    remarks: Sequence[str]


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> CheckReport:
    with run_log_for(recipe, screen), Interrupts(), open_inputs(recipe) as inputs:
        from trimtab.commands.check_answers import with_scored_answers
        from trimtab.commands.check_rollouts import check_rollouts
        from trimtab.job.model_checks import check_tokens_can_be_learned
        from trimtab.preprocess.dataset import ExampleDataset
        from trimtab.training.callback_trial import try_callbacks
        from trimtab.training.callbacks import load_callbacks
        from trimtab.training.planning import announce, plan_to_run

        try_callbacks(load_callbacks(recipe), recipe)
        job = job_to_run(inputs)
        execution = plan_to_run(job)
        if recipe.generates or job.files.root.weight_files():  # Otherwise the check needs no weights.
            check_tokens_can_be_learned(job)
        announce(job, execution.plan)
        preflight(job.machine, execution.devices)
        if isinstance(job.dataset, ExampleDataset):
            pairs = recipe.algorithm.spec.rows == RowFormat.PAIRS
            report = check_examples(job.dataset.train, job.tokenizer, pairs=pairs)
            if recipe.data.is_mixture:
                firsts = (job.dataset.train.without_pixels(rows[0]).samples for rows in job.dataset.mixture.sources)
                texts = enumerate(row_text(samples, job.tokenizer, pairs=pairs) for samples in firsts)
                report = replace(report, source_rows={source_label(recipe.data.train, n): text for n, text in texts})
            if recipe.scores_answers and job.dataset.held_out:
                return with_scored_answers(report, job, job.dataset.held_out, execution, progress)
            return report
        return check_rollouts(job, job.dataset, execution, progress)


def run_preview(recipe: Recipe) -> DataPreview:
    """Tokenize the rows, and return the first few. Unlike `run_check`, this never loads weights."""
    from trimtab.job.tokenize import tokenize_rows
    from trimtab.preprocess.dataset import ExampleDataset

    with run_log_for(recipe, logging.NullHandler()):
        files = locate_model(model_location(recipe.model), recipe.revision, to_plan=True, refresh=True)
        if not files.has_tokenizer:
            problem = f"{files.name} has no tokenizer, so its rows cannot be shown as tokens."
            raise InputError(problem, key="model", remedy="Add one with the tokenizer's save_pretrained.")
        _, tokenizer, dataset = tokenize_rows(recipe, files, scan_rows(recipe, scorer_for(recipe)))
        hide = secrets_of(recipe).hide
        first = range(min(_PREVIEW_ROWS, len(dataset.train)))
        if isinstance(dataset, ExampleDataset):
            longest = max(map(sum, dataset.lengths))
            pairs = recipe.algorithm.spec.rows == RowFormat.PAIRS
            rows = [row_text(dataset.train.without_pixels(i).samples, tokenizer, hide, pairs=pairs) for i in first]
        else:
            longest = max(dataset.prompt_lengths)
            tasks = [dataset.train[i] for i in first]
            prompts = [tokenizer.display(tokenizer.encode_task(task).tolist()) if task.prompt else "" for task in tasks]
            rows = [{"": [(hide(prompt), False)]} for prompt in prompts]
    remarks = [f"{key}: {describe_dropped(dropped)}" for key, dropped in dataset.dropped.items()]
    if recipe.env is not None:
        remarks.append("What the environment and its tools add to a prompt is not shown.")
    return DataPreview(rows, dataset.counts(), longest, hide(remarks))
