"""`trimtab eval`, up to the point where it needs torch. `eval_run.py` does the scoring."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from trimtab.commands.eval_models import Candidate, find_candidate
from trimtab.commands.eval_recipes import ScoringRecipes, scoring_overrides
from trimtab.commands.eval_results import CompletionsFile, Evaluation
from trimtab.core.progress import Progress
from trimtab.core.runtime import Interrupts
from trimtab.core.text import plural
from trimtab.evaluation.format import describe_comparison, describe_left_out, describe_score, score_label, source_table
from trimtab.hardware.process import restore_allocator_options
from trimtab.job.inputs import Inputs, open_inputs
from trimtab.recipe.scalars import resolve_path
from trimtab.runs.log import HEADLINE, run_log_for

log = logging.getLogger(__name__)


def run_eval(
    name: str,
    step: str | None = None,
    *,
    overrides: Iterable[str] = (),
    values: Mapping[str, Any] = {},
    trusted: bool = False,
    out: str | None = None,
    force: bool = False,
    screen: logging.Handler,
    progress: Progress,
) -> Evaluation:
    """Score a step of the run that `name` leads to, the starting model of an untrained recipe, or any other model.

    `overrides` are `key=value` texts, and `values` gives dotted keys Python objects, such as rows or a reward function.
    If the run folder `name` is `trusted`, its code may run, as if the user had named its recipe.
    """
    changes = scoring_overrides(overrides, values)
    run_dir, model = changes.get("run.dir"), changes.get("model")
    source = str(Path(name, "recipe.yaml")) if trusted else name
    base = find_candidate(source, None if model else step, run_dir=run_dir and resolve_path(run_dir))
    base = replace(base, name=name)
    candidate = find_candidate(str(model), step) if model else base
    recipes = ScoringRecipes(base, [candidate], changes)
    recipe = recipes.for_model(candidate)
    file = CompletionsFile(out, recipe, [base, candidate], force=force) if out is not None else None
    with scoring_inputs(recipes, candidate, screen, progress) as inputs:
        from trimtab.commands.eval_run import evaluate_model

        evaluation = evaluate_model(inputs, recipes, candidate, progress)
        progress.set_activity(None)
        _report(evaluation, candidate)
        if file:
            file.write(evaluation.samples)
            log.info("Wrote %s to %s.", plural(len(evaluation.samples), "completion"), file.path)
    return evaluation


@contextmanager
def scoring_inputs(
    recipes: ScoringRecipes, first: Candidate, screen: logging.Handler, progress: Progress
) -> Iterator[Inputs]:
    """Open the log, the rewards and the rows of a command that only scores, and then set torch up."""
    recipe = recipes.for_model(recipes.reader_of_rows(first))
    with run_log_for(recipe, screen), Interrupts(), restore_allocator_options():
        recipes.warn_of_edits()
        folder, trained = recipes.base.untrusted_folder, recipes.columns_for_new_rows()
        with open_inputs(recipe, folder, trains=False, trained=trained) as inputs, progress.showing("Planning"):
            from trimtab.hardware.library_defaults import torch_settings

            with torch_settings():
                yield inputs


def _report(evaluation: Evaluation, candidate: Candidate) -> None:
    score, comparison = evaluation.score, evaluation.since_start
    when = f"at step {evaluation.step}" if evaluation.step else "of the starting model"
    for result in (score, *score.others.values()):
        label = score_label(score, result.metric)
        log.info("%s %s: %s", label, when if candidate.has_recipe else f"of {candidate.name}", describe_score(result))
    if left_out := describe_left_out(score, evaluation.samples):
        log.warning("%s", left_out)
    if unseen := evaluation.unseen:
        log.info("The %s on the rows that it was not trained on: %s", unseen.metric, describe_score(unseen))
    if evaluation.cut_off:
        completions = plural(len(evaluation.samples), "completion")
        log.info(
            "%s of %s were cut off. sampling.max_new_tokens raises the limit.", f"{evaluation.cut_off:,}", completions
        )
    if comparison and comparison.change:
        log.info("Change since the start: %s", describe_score(comparison.change, "+.3f"))
    if table := source_table(evaluation.unseen or score, comparison):
        log.info("\n%s\n", "\n".join(table))
    if comparison:
        log.info("%s", describe_comparison(comparison), extra=HEADLINE)
