"""The arguments of `trimtab export`."""

from typing import Literal

from trimtab.cli.subcommands import Flag
from trimtab.core.text import printable


def export_command(
    run_or_recipe: str,
    /,
    *overrides: str,
    to: str,
    out: str | None = None,
    step: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    quantize: str | None = None,
    machine: str | None = None,
    force: Flag = False,
) -> None:
    """Export a run's weights for inference, or a recipe as a job for another trainer.

    Parameters
    ----------
    run_or_recipe
        A run folder or a recipe file.
    overrides
        For a job, changes to the recipe as key=value, such as tuning.method=full.
    to
        For weights: adapter (for peft), hf (merged, for transformers and vLLM), gguf (for llama.cpp) or ollama
        (GGUF with a Modelfile). For a job: verl, trl, slime or trinity.
    out
        A new or empty folder to write to, or for gguf also a file such as model.gguf. The default is exports/NAME-TO.
    step
        The step of a kept checkpoint, or the word "best". The default is the last step.
    dtype
        The dtype of merged weights. The default is the narrowest whose rounding error is within 10% of the update.
    quantize
        The type of a GGUF file: f32, f16, bf16, q8_0 or q4_k_m. The default is chosen as for dtype.
    machine
        Lay out a job for another machine, such as 8xh100, or one saved by doctor --json.
    force
        Overwrite an earlier export, keeping any file that you edited as NAME.bak. Also write a job even if the other
        trainer would learn something different.
    """
    from rich.console import Console
    from rich.text import Text

    from trimtab.commands.export import run_export

    with Console(stderr=True).status("Exporting") as status:
        report = run_export(
            run_or_recipe,
            to=to,
            out=out,
            step=step,
            dtype=dtype,
            quantize=quantize,
            force=force,
            machine=machine,
            overrides=overrides,
            on_progress=lambda fraction: status.update(f"Exporting: {fraction:.0%} written"),
        )
    console = Console()
    for index, line in enumerate(report.lines):
        console.print(Text(printable(line), style="bold" if index == 0 else ""), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(printable(f"Warning: {warning}"), style="yellow"), soft_wrap=not console.is_terminal)
