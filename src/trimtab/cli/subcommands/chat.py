"""The arguments of `trimtab chat`."""

import sys

from trimtab.cli.subcommands import Flag
from trimtab.core.text import printable


def chat_command(run: str, /, *, step: str | None = None, compare: Flag = False) -> None:
    """Chat with a trained model, using the chat template and sampling settings of its run.

    With a vision model, the line /image PATH attaches an image to the next message.

    Parameters
    ----------
    run
        A run folder.
    step
        The step of a kept checkpoint, or the word "best". The default is the last step.
    compare
        Also show the base model's answers.
    """
    from rich.console import Console

    from trimtab.runs.saved_run import open_run

    saved = open_run(run, step)
    for warning in saved.secrets.hide(list(saved.warnings)):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    with saved.hiding_secrets(), Console(stderr=True).status("Loading the model"):
        from trimtab.cli.chat_view import run_chat
        from trimtab.commands.chat import open_chat

        sessions = open_chat(saved, compare=compare)
    run_chat(saved, sessions)
