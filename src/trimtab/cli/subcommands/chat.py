"""The arguments of `trimtab chat`."""

import logging
from contextlib import ExitStack

from trimtab.cli.subcommands import Flag


def chat_command(model: str, /, *overrides: str, step: str | None = None, compare: Flag = False) -> None:
    """Chat with a model, using the chat template and sampling settings of its training.

    With a vision model, the line /image PATH attaches an image to the next message.

    Parameters
    ----------
    model
        A run folder or its recipe, a model folder, an adapter folder or a hub id.
    overrides
        Settings as key=value, such as sampling.temperature=0.7 or chat.system="Be brief."
    step
        The step of a kept checkpoint, or the word "best". The default is the last step.
    compare
        Also show the base model's answers.
    """
    from rich.console import Console

    from trimtab.inference.settings import choose_model
    from trimtab.runs.log import RunLog, redact_errors

    choice = choose_model(model, overrides, step)
    choice.refuse_row_keys("chat", "data.max_prompt_tokens")
    with redact_errors(choice.secrets), ExitStack() as stack:
        with Console(stderr=True).status("Loading the model"), RunLog(logging.StreamHandler(), choice.secrets):
            from trimtab.cli.chat_view import run_chat
            from trimtab.commands.chat import open_chat

            sessions = stack.enter_context(open_chat(choice, compare=compare))
        run_chat(sessions)
