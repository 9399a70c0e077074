"""The arguments of `trimtab serve`."""

import logging
import signal
from contextlib import suppress

from trimtab.cli.subcommands import LogLevel


def serve_command(
    model: str,
    /,
    *overrides: str,
    port: int = 8000,
    host: str = "127.0.0.1",
    api_key: str | None = None,
    step: str | None = None,
    max_queue: int = 256,
    log_level: LogLevel = "info",
) -> None:
    """Serve a model with OpenAI's chat API, at /v1/chat/completions and /v1/models.

    A run answers with the chat template, system prompt and sampling settings of its training. Ctrl-C stops the server.

    Parameters
    ----------
    model
        A run folder, a model folder, an adapter folder or a Hugging Face id.
    overrides
        Recipe keys, as in sampling.temperature=0, chat.system="Be brief." or resources.device=cpu.
    port
        The port to listen on. 0 takes any free one.
    host
        The address to listen on. Any but a loopback address, such as 0.0.0.0, needs an API key.
    api_key
        The key that clients must send. The variable TRIMTAB_API_KEY keeps it out of the process list.
    step
        For a run: the step of a kept checkpoint, or the word "best". The default is the last step.
    max_queue
        How many completions may wait beyond a full batch. Further requests get 429.
    log_level
        How much to print. "info" gives a line per request, without its text.
    """
    from trimtab.commands.serve import run_serve

    screen = logging.StreamHandler()
    screen.setLevel(log_level.upper())
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # SIGTERM shuts down as cleanly as Ctrl-C.
    with suppress(KeyboardInterrupt):
        run_serve(model, overrides, step, host=host, port=port, api_key=api_key, max_queue=max_queue, screen=screen)
