"""The end of a run: did it learn, and how is the result loaded?"""

import logging

from trimtab.api.results import Result
from trimtab.core.records import Score
from trimtab.core.text import format_bytes, format_seconds, plural
from trimtab.loop.scores import describe_score
from trimtab.recipe.schema import Recipe

log = logging.getLogger(__name__)


def say(
    result: Result, recipe: Recipe, before: Score | None, after: Score | None, seconds: float, peaks: tuple[int, int]
) -> None:
    """`peaks` is the measured one and the predicted one."""
    log.info("")
    finished = f"Finished {plural(result.steps, 'step')} in {format_seconds(seconds)}"
    log.info("%s. Peak memory %s (predicted %s).", finished, *map(format_bytes, peaks))
    if before and after:
        log.info("  Before  %s", describe_score(before))
        log.info("  After   %s", describe_score(after))
        if verdict := _verdict(before, after):
            log.info("%s", verdict, extra={"headline": True})
    for warning in result.warnings:
        log.warning("%s", warning)
    log.info("")
    log.info("Load the result:\n%s", "\n".join(f"  {line}" for line in loading_lines(result, recipe)))


def loading_lines(result: Result, recipe: Recipe) -> list[str]:
    arguments = "path, trust_remote_code=True" if recipe.trust_remote_code else "path"
    return [
        "from transformers import AutoModelForCausalLM, AutoTokenizer",
        f"path = {str(result.model_dir)!r}",
        f"model = AutoModelForCausalLM.from_pretrained({arguments}, dtype={recipe.tuning.dtype!r})",
        f"tokenizer = AutoTokenizer.from_pretrained({arguments})",
    ]


def _verdict(before: Score, after: Score) -> str | None:
    if before.mean is None or after.mean is None:
        return None
    change = after.mean - before.mean
    if change == 0:
        return "The held-out score did not change."
    text = f"The held-out score {'rose' if change > 0 else 'fell'} by {abs(change):.3f}"
    if before.interval and after.interval:
        lower, higher = sorted([before.interval, after.interval])
        if lower[1] < higher[0]:
            return f"{text}."
    return f"{text}. The intervals overlap, so this may be chance."
