"""The first rows as the model sees them. Unlike `check`, it needs no weights."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trimtab.data.index import describe_dropped
from trimtab.job.inputs import scan_rows, scorer_for
from trimtab.models.files import locate
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.runs.log import run_log_for
from trimtab.training.resolve import model_location

_ROWS = 8


@dataclass(frozen=True)
class Preview:
    rows: Sequence[Mapping[str, Sequence[tuple[str, bool]]]]
    """Each as `Findings.row`."""
    counts: Mapping[str, int]
    longest: int
    """In tokens: of the prompts in RL, and otherwise of whole rows."""
    remarks: Sequence[str]


def run_preview(recipe: Recipe) -> Preview:
    from trimtab.commands.check_rows import sequences
    from trimtab.job.tokenize import tokenize_rows
    from trimtab.preprocess.dataset import ExampleDataset

    with run_log_for(recipe, logging.NullHandler()):
        files = locate(model_location(recipe.model), recipe.revision, to_plan=True, refresh=True)
        _, codec, tasks = tokenize_rows(recipe, files, scan_rows(recipe, scorer_for(recipe)))
        hide = secrets_of(recipe).hide
        numbers = range(min(_ROWS, len(tasks.train)))
        if isinstance(tasks, ExampleDataset):
            pairs, longest = recipe.algorithm.spec.rows == RowFormat.PAIRS, max(map(sum, tasks.lengths))
            rows = [sequences(tasks.train.outline(number).samples, codec, pairs=pairs) for number in numbers]
        else:
            first, longest = [tasks.train[number] for number in numbers], max(tasks.prompt_lengths)
            rows = [{"": [(codec.display(codec.encode_task(t).tolist()) if t.prompt else "", False)]} for t in first]
    remarks = [f"{key}: {describe_dropped(dropped)}" for key, dropped in tasks.dropped.items()]
    remarks += ["What the environment and its tools add to a prompt is not shown."] * (recipe.env is not None)
    hidden = [{name: [(hide(text), learned) for text, learned in parts] for name, parts in r.items()} for r in rows]
    return Preview(hidden, tasks.counts(), longest, hide(remarks))
