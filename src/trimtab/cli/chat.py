"""`trimtab chat`."""

import sys

from trimtab.cli.options import Switch


def chat(run: str, /, *, step: str | None = None, compare: Switch = False) -> None:
    """Talk to a run's result, with the template and sampling settings of its training.

    For a vision model, the line `/image PATH` attaches a picture to the next message.

    Parameters
    ----------
    run
        A run folder.
    step
        A kept step's number, or best. By default the last.
    compare
        Show the base model's answers too.
    """
    from rich.console import Console

    from trimtab.core.text import printable
    from trimtab.runs.saved_run import open_run

    kept = open_run(run, step)
    for warning in kept.secrets.hide(list(kept.warnings)):
        print(printable(f"Warning: {warning}"), file=sys.stderr)
    with kept.hiding_secrets(), Console(stderr=True).status("Loading the model"):
        from trimtab.cli.conversation import converse
        from trimtab.commands.chat import open_chat

        speakers = open_chat(kept, compare=compare)
    converse(kept, speakers)
