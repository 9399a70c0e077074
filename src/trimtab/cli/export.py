"""`trimtab export`."""

from typing import Literal

from trimtab.cli.options import Switch
from trimtab.core.text import printable


def export(
    run_or_recipe: str,
    /,
    *overrides: str,
    to: str,
    out: str,
    step: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    machine: str | None = None,
    force: Switch = False,
) -> None:
    """Write a run's weights for other programs, or a recipe as a job for another trainer.

    Parameters
    ----------
    run_or_recipe
        A run folder, or a recipe.
    overrides
        For a job: changes to the recipe, such as tuning.method=full.
    to
        Weights: adapter (for peft), hf (merged, for transformers and vLLM), or ollama (merged, with a Modelfile).
        A job: verl, trl, slime or trinity.
    out
        A new or empty folder.
    step
        A kept step's number, or best. By default the last.
    dtype
        Precision of merged weights. By default that of training.
    machine
        Lay a job out for another machine, such as 8xh100. It is named as in plan.
    force
        Replace the files of an earlier export. Write a job even if the other trainer would learn something else.
    """
    from rich.console import Console
    from rich.text import Text

    from trimtab.commands.export import run_export

    with Console(stderr=True).status("Exporting"):
        report = run_export(
            run_or_recipe, to=to, out=out, step=step, dtype=dtype, force=force, machine=machine, overrides=overrides
        )
    console = Console()
    for number, line in enumerate(report.lines):
        console.print(Text(printable(line), style="" if number else "bold"), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(printable(f"Warning: {warning}"), style="yellow"), soft_wrap=not console.is_terminal)
