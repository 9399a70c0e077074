"""`trimtab export`."""

from typing import Annotated, Literal

from cyclopts import Parameter

from trimtab.cli.options import Switch
from trimtab.core.errors import InputError
from trimtab.core.text import printable


def export(
    run_or_recipe: str,
    /,
    *,
    to: str,
    out: str,
    step: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    force: Switch = False,
    machine: Annotated[str | None, Parameter(show=False)] = None,
) -> None:
    """Write a run's result for other programs, with its tokenizer, chat template and stop tokens.

    Parameters
    ----------
    run_or_recipe
        A run folder, or the recipe that made it.
    to
        adapter (for peft), hf (merged, for transformers and vLLM), or ollama (merged, with a Modelfile).
    out
        A new or empty folder.
    step
        A kept step's number, or best. By default the last.
    dtype
        Precision of merged weights. By default that of training.
    force
        Replace the files of an earlier export.
    """
    from rich.console import Console
    from rich.text import Text

    from trimtab.api.exporting import run_export

    if machine is not None:
        raise InputError("--machine: exported weights are the same for every machine. Leave it out.")
    with Console(stderr=True).status("Exporting"):
        report = run_export(run_or_recipe, to=to, out=out, step=step, dtype=dtype, force=force)
    console = Console()
    for number, line in enumerate(report.lines):
        console.print(Text(printable(line), style="" if number else "bold"), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(printable(f"Warning: {warning}"), style="yellow"), soft_wrap=not console.is_terminal)
