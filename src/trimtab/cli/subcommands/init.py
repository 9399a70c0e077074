"""The arguments of `trimtab init`."""

import sys
from typing import Annotated, Literal

from cyclopts import Parameter

from trimtab.cli.subcommands import Flag


def init_command(
    file: str = "recipe.yaml",
    /,
    *,
    model: str | None = None,
    data: str | None = None,
    sheet: str | None = None,
    encoding: str | None = None,
    prompt: Annotated[tuple[str, ...], Parameter(negative="", json_list=False, show_default=False)] = (),
    answer: str | None = None,
    algorithm: Literal["sft", "grpo", "dpo"] | None = None,
    reward: str | None = None,
    system: str | None = None,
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
    sheet
        The worksheet to read, if an .xlsx file has several with rows.
    encoding
        The file's encoding, such as cp1252, if it is not UTF-8 or UTF-16.
    prompt
        The column with the prompt. Give the option twice to join two columns.
    answer
        The column with the answer, such as a classifier's labels.
    algorithm
        How the model learns. The default suits the rows.
    reward
        A built-in reward such as exact, or file.py:function. Under sft and dpo it only scores the held-out rows. Give
        "none" to score those by their loss.
    system
        The system prompt, or "" for none. The default for a classifier lists its labels.
    preset
        How much to train. The default is balanced.
    machine
        Size the recipe for another machine, such as rtx3070, or one saved by doctor --json.
    yes
        Accept every proposed answer without asking. An existing file is never overwritten.
    """
    from trimtab.cli.init_interview import GivenAnswers, Interview

    given = GivenAnswers(
        file=file,
        model=model,
        data=data,
        sheet=sheet,
        encoding=encoding,
        prompt=prompt,
        answer=answer,
        algorithm=algorithm,
        reward=reward,
        system=system,
        preset=preset,
        machine=machine,
    )
    Interview(given, asks=not yes and sys.stdin.isatty() and sys.stdout.isatty()).run()
