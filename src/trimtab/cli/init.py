"""The options of `trimtab init`. All else is imported only when it runs."""

import sys
from typing import Literal

from trimtab.cli.options import Switch


def init(
    file: str = "recipe.yaml",
    /,
    *,
    model: str | None = None,
    data: str | None = None,
    preset: Literal["quick", "balanced", "thorough"] | None = None,
    machine: str | None = None,
    yes: Switch = False,
) -> None:
    """A few questions, then a commented recipe that fits. Exits 3 if none does.

    Parameters
    ----------
    file
        The recipe to write.
    model
        A hub id, a model folder or an adapter folder.
    data
        A file of rows, a folder of text or source files, or a hub dataset id.
    preset
        How much to train. By default balanced.
    machine
        Size it for another machine: a name such as rtx3070, or saved output of doctor --json or a vendor's tool.
    yes
        Ask nothing, and take what is proposed. It never overwrites a file.
    """
    from trimtab.cli.init_interview import Interview

    Interview(asks=not yes and sys.stdin.isatty() and sys.stdout.isatty()).run(file, model, data, preset, machine)
