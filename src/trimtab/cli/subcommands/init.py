"""The arguments of `trimtab init`."""

import sys
from typing import Literal

from trimtab.cli.subcommands import Flag


def init_command(
    file: str = "recipe.yaml",
    /,
    *,
    model: str | None = None,
    data: str | None = None,
    preset: Literal["quick", "balanced", "thorough"] | None = None,
    machine: str | None = None,
    yes: Flag = False,
) -> None:
    """Ask a few questions, and write a commented recipe that fits your hardware.

    The exit status is 3 if no recipe fits.

    Parameters
    ----------
    file
        The recipe file to write.
    model
        The model to train: a Hugging Face hub id, a model folder or an adapter folder.
    data
        The training data: a file of rows, a folder of text or source files, or a hub dataset id.
    preset
        How much to train. The default is balanced.
    machine
        Size the recipe for another machine, such as rtx3070, or one saved by doctor --json.
    yes
        Accept every proposed answer without asking. An existing file is never overwritten.
    """
    from trimtab.cli.init_interview import Interview

    Interview(asks=not yes and sys.stdin.isatty() and sys.stdout.isatty()).run(file, model, data, preset, machine)
