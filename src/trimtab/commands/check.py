"""`check`: a dry run that writes nothing."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimtab.commands.check_report import CheckReport
from trimtab.core.progress import Progress
from trimtab.core.runtime import Interrupts
from trimtab.data.index import describe_dropped
from trimtab.doctor.preflight import preflight
from trimtab.job.inputs import open_inputs, scan_rows, scorer_for
from trimtab.models.files import locate_model
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import model_location


def run_check(recipe: Recipe, *, screen: logging.Handler, progress: Progress) -> CheckReport:
    with run_log_for(recipe, screen), Interrupts(), open_inputs(recipe) as inputs:
        from trimtab.commands.check_report import inspect_rows
        from trimtab.commands.check_rollouts import inspect_samples
        from trimtab.job.model_checks import check_tokens_can_be_learned
        from trimtab.preprocess.dataset import ExampleDataset
        from trimtab.training.planning import announce, plan_to_run
        from trimtab.training.resolve import job_to_run

        job = job_to_run(inputs)
        execution = plan_to_run(job)
        if recipe.algorithm.uses_rollouts or job.files.root.weight_files():  # For SFT and DPO, nothing is downloaded.
            check_tokens_can_be_learned(job)
        announce(job, execution.plan)
        preflight(job.machine, execution.devices)
        if isinstance(job.dataset, ExampleDataset):
            return inspect_rows(job.dataset.train, job.tokenizer, pairs=recipe.algorithm.spec.rows == RowFormat.PAIRS)
        return inspect_samples(job, job.dataset, execution, progress)


_ROWS = 8


@dataclass(frozen=True)
class DataPreview:
    rows: Sequence[Mapping[str, Sequence[tuple[str, bool]]]]
    """Each as `CheckReport.row`."""
    counts: Mapping[str, int]
    longest: int
    """In tokens: of the prompts in RL, and otherwise of whole rows."""
    remarks: Sequence[str]


def run_preview(recipe: Recipe) -> DataPreview:
    from trimtab.commands.check_report import sequences
    from trimtab.job.tokenize import tokenize_rows
    from trimtab.preprocess.dataset import ExampleDataset

    with run_log_for(recipe, logging.NullHandler()):
        files = locate_model(model_location(recipe.model), recipe.revision, to_plan=True, refresh=True)
        _, tokenizer, tasks = tokenize_rows(recipe, files, scan_rows(recipe, scorer_for(recipe)))
        hide = secrets_of(recipe).hide
        numbers = range(min(_ROWS, len(tasks.train)))
        if isinstance(tasks, ExampleDataset):
            pairs, longest = recipe.algorithm.spec.rows == RowFormat.PAIRS, max(map(sum, tasks.lengths))
            rows = [sequences(tasks.train.without_pixels(number).samples, tokenizer, pairs=pairs) for number in numbers]
        else:
            first, longest = [tasks.train[number] for number in numbers], max(tasks.prompt_lengths)
            rows = [
                {"": [(tokenizer.display(tokenizer.encode_task(t).tolist()) if t.prompt else "", False)]} for t in first
            ]
    remarks = [f"{key}: {describe_dropped(dropped)}" for key, dropped in tasks.dropped.items()]
    remarks += ["What the environment and its tools add to a prompt is not shown."] * (recipe.env is not None)
    hidden = [{name: [(hide(text), learned) for text, learned in parts] for name, parts in r.items()} for r in rows]
    return DataPreview(hidden, tasks.counts(), longest, hide(remarks))
