"""The command line. It parses, calls `api`, and shows the outcome."""

import io
import sys

from cyclopts import App, CycloptsError

from trimtab.cli.chat import chat
from trimtab.cli.doctor import doctor
from trimtab.cli.eval import evaluate
from trimtab.cli.export import export
from trimtab.cli.init import init
from trimtab.cli.options import LogLevel, Switch
from trimtab.cli.plan import plan
from trimtab.cli.studio import studio
from trimtab.core.errors import TrimtabError
from trimtab.core.text import printable


def train(
    recipe: str, /, *overrides: str, restart: Switch = False, from_step: int | None = None, log_level: LogLevel = "info"
) -> None:
    """Check, plan, evaluate, train, and evaluate again. Resumes from the run folder's latest checkpoint.

    Parameters
    ----------
    recipe
        A YAML or JSON file, or demo.
    overrides
        Changes to the recipe, such as run.steps=20.
    restart
        Start over. The run in the folder is replaced once the new one has a checkpoint.
    from_step
        Resume from this kept step. What came after it is set aside.
    log_level
        The least that is shown. train.log always has info and above.
    """
    from trimtab.recipe.schema import Recipe

    checked = Recipe.load(recipe, overrides)

    from trimtab.cli.display import open_display
    from trimtab.commands.train import run_training

    screen, progress = open_display()
    screen.setLevel(log_level.upper())
    run_training(checked, restart=restart, from_step=from_step, screen=screen, progress=progress)


def check(recipe: str, /, *overrides: str) -> None:
    """A dry run: a row as the model sees it, token lengths, some samples, and whether there is anything to learn from.

    Parameters
    ----------
    recipe
        A YAML or JSON file, or demo.
    overrides
        Changes to the recipe, such as sampling.temperature=0.8.
    """
    from trimtab.recipe.schema import Recipe

    checked = Recipe.load(recipe, overrides)

    from trimtab.cli.display import open_display
    from trimtab.cli.findings import show_findings
    from trimtab.commands.check import run_check
    from trimtab.recipe.stored import secrets_of

    screen, progress = open_display()
    show_findings(run_check(checked, screen=screen, progress=progress), secrets_of(checked))


def main(arguments: list[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # A model can write what a console's code page lacks.
            stream.reconfigure(errors="replace")
    app = App(
        name="trimtab",
        help="Post-train language models on the hardware you have. To see it work, run: trimtab train demo",
        help_format="plaintext",
        version=_version,
        result_action="return_value",
    )
    app.command(init)
    app.command(train)
    app.command(check)
    app.command(plan)
    app.command(doctor)
    app.command(evaluate, name="eval")
    app.command(chat)
    app.command(export)
    app.command(studio)
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        _fail(f"Error: {error} See trimtab --help.", 2)
    except TrimtabError as error:
        _fail(f"Error: {error}", error.exit_status)
    except KeyboardInterrupt:
        _fail("Interrupted.", 130)


def _version() -> str:
    from importlib.metadata import version

    return version("trimtab")


def _fail(message: str, status: int) -> None:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
