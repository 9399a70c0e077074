"""`trimtab compare`, up to the point where it needs torch. `compare_run.py` scores the models and pairs the scores."""

import logging
from collections.abc import Iterable, Sequence

from trimtab.commands.eval import scoring_inputs
from trimtab.commands.eval_models import find_candidate, recipe_candidate
from trimtab.commands.eval_recipes import ScoringRecipes, scoring_overrides
from trimtab.commands.eval_results import ComparedModel, CompletionsFile
from trimtab.core.errors import InputError
from trimtab.core.progress import Progress
from trimtab.core.text import plural

log = logging.getLogger(__name__)


def run_compare(
    names: Sequence[str],
    *,
    recipe: str | None = None,
    overrides: Iterable[str] = (),
    out: str | None = None,
    force: bool = False,
    screen: logging.Handler,
    progress: Progress,
) -> list[ComparedModel]:
    """Score the models on the held-out rows of `recipe`, or else of the first that is a run or a recipe."""
    if len(names) < 2:
        remedy = f"To compare a run with its starting model, name {names[0]}@0 {names[0]}." if names else None
        raise InputError("compare needs at least two models.", remedy=remedy)
    changes = scoring_overrides(overrides)
    for key in changes.within("model", "run.dir", "revision"):
        raise InputError(
            "compare takes its models as arguments.", key=key, remedy="Write RUN, RUN@STEP or ID@REVISION."
        )
    candidates = [find_candidate(name) for name in names]
    base = recipe_candidate(recipe) if recipe else next((c for c in candidates if c.has_recipe), candidates[0])
    recipes = ScoringRecipes(base, candidates, changes)
    first, *_ = [recipes.for_model(candidate) for candidate in candidates]
    file = CompletionsFile(out, first, [base, *candidates], force=force) if out is not None else None
    with scoring_inputs(recipes, candidates[0], screen, progress) as inputs:
        from trimtab.commands.compare_run import compare_models

        models = compare_models(inputs, recipes, candidates, progress)
        if file:
            samples = [{"model": model.name} | sample for model in models for sample in model.evaluation.samples]
            file.write(samples)
            log.info("Wrote %s to %s.", plural(len(samples), "completion"), file.path)
    return models
