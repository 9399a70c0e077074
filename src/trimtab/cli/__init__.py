"""The command line: it finds the command in `subcommands/`, and turns an error into a message and an exit status."""

import io
import shutil
import sys
import textwrap
from collections.abc import Callable
from inspect import signature
from typing import NoReturn

from cyclopts import App, CycloptsError, UnknownOptionError

from trimtab.cli.subcommands.chat import chat_command
from trimtab.cli.subcommands.check import check_command
from trimtab.cli.subcommands.compare import compare_command
from trimtab.cli.subcommands.doctor import doctor_command
from trimtab.cli.subcommands.eval import eval_command
from trimtab.cli.subcommands.export import export_command
from trimtab.cli.subcommands.generate import generate_command
from trimtab.cli.subcommands.init import init_command
from trimtab.cli.subcommands.plan import plan_command
from trimtab.cli.subcommands.serve import serve_command
from trimtab.cli.subcommands.studio import studio_command
from trimtab.cli.subcommands.sweep import sweep_command
from trimtab.cli.subcommands.train import train_command
from trimtab.core.errors import TrimtabError
from trimtab.core.text import printable

_COMMANDS: tuple[Callable[..., None], ...] = (
    init_command,
    check_command,
    plan_command,
    train_command,
    sweep_command,
    eval_command,
    compare_command,
    chat_command,
    generate_command,
    serve_command,
    export_command,
    doctor_command,
    studio_command,
)
"""In the order of `--help`."""


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model can write characters that a console's code page lacks.
            stream.reconfigure(errors="replace")
    app = App(
        name="trimtab",
        help="Post-train language models on the hardware you have. To see it work, run: trimtab train demo",
        help_format="plaintext",
        version=_version,
        result_action="return_value",
    )
    for position, function in enumerate(_COMMANDS):
        app.command(function, name=function.__name__.removesuffix("_command"), sort_key=position)
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        _exit(f"Error: {error} {_usage_advice(error)}", 2)
    except TrimtabError as error:
        _exit(f"Error: {error}", error.exit_status)
    except KeyboardInterrupt:
        _exit("Interrupted.", 130)


def _usage_advice(error: CycloptsError) -> str:
    """Point to the command's own help. Other trainers take their settings as flags, so a flag may mean a recipe key."""
    advice = f"See {' '.join(['trimtab', *(error.command_chain or ())])} --help."
    if isinstance(error, UnknownOptionError) and error.target and "overrides" in signature(error.target).parameters:
        return f"A recipe key is given without dashes, as in sampling.max_new_tokens=64. {advice}"
    return advice


def _version() -> str:
    from importlib.metadata import version

    return version("trimtab")


def _exit(message: str, status: int) -> NoReturn:
    lines = printable(message).split("\n")
    if sys.stderr.isatty():  # The terminal itself would break lines inside words. Indented lines are code.
        width = shutil.get_terminal_size().columns
        wrapper = textwrap.TextWrapper(width, break_long_words=False, break_on_hyphens=False)
        lines = [line if line[:1].isspace() else wrapper.fill(line) for line in lines]
    print("\n".join(lines), file=sys.stderr)
    sys.exit(status)
