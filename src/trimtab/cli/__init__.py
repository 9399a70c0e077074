"""The command line. It parses, calls `api`, and shows the outcome."""

import io
import sys
from typing import Annotated, Literal

from cyclopts import App, CycloptsError, Parameter

from trimtab.core.errors import InputError, TrimtabError, require_package
from trimtab.core.text import printable

Switch = Annotated[bool, Parameter(negative="")]
LogLevel = Literal["debug", "info", "warning", "error"]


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

    from trimtab.cli.check_view import show_findings
    from trimtab.cli.display import open_display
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


def plan(recipe: str, /, *overrides: str, machine: str | None = None, json: Switch = False) -> None:
    """The plan and its memory by phase, without loading a weight. Exits 3 if nothing fits.

    Parameters
    ----------
    recipe
        A YAML or JSON file, or demo.
    overrides
        Changes to the recipe, such as model=Qwen/Qwen3-8B.
    machine
        Plan for another machine: a name such as rtx3070 or 8xh100, or saved output of doctor --json or a vendor's tool.
    json
        Print only JSON.
    """
    from trimtab.recipe.schema import Recipe

    checked = Recipe.load(recipe, overrides)

    from dataclasses import asdict

    from trimtab import commands
    from trimtab.core.errors import DoesNotFitError
    from trimtab.runs.files import to_json

    found = commands.plan(checked, machine)
    if json:
        print(to_json(asdict(found), indent=2), end="")
    else:
        from trimtab.cli.plan_view import show_plan

        show_plan(found, checked)
    if not found.fits:
        sys.exit(DoesNotFitError.exit_status)


def doctor(
    *,
    full: Switch = False,
    json: Switch = False,
    watch: Switch = False,
    free: int | None = None,
    yes: Switch = False,
    machine: str | None = None,
) -> None:
    """Hardware, health, versions, and what to mend. Exits 3 if the machine is unhealthy.

    Parameters
    ----------
    full
        Also test each accelerated path against stock transformers, on random weights. Paste this into a bug report.
    json
        Print only JSON, which --machine reads back.
    watch
        A live table of readings, until Ctrl-C.
    free
        List the processes on the GPU with this id, ask, and stop those that are yours.
    yes
        With --free, do not ask.
    machine
        Show another machine: a name such as rtx3070 or 2x8xh100, or the saved output of --json or of a vendor's tool.
    """
    given = {"--watch": watch, "--free": free is not None, "--json": json, "--machine": machine is not None}
    given["--full"] = full
    flags = [flag for flag, is_given in given.items() if is_given]
    if len(flags) > 1 and flags[0] in ("--watch", "--free"):
        raise InputError(f"{flags[0]} cannot be used with {flags[1]}.")
    if full and machine is not None:
        raise InputError("--full tests this machine, so it cannot be used with --machine.")
    if yes and free is None:
        raise InputError("--yes answers the question of --free. Add --free and a GPU's id.")

    if free is not None:
        from trimtab.cli.doctor_view import free_and_report

        free_and_report(free, ask=not yes)
    elif watch:
        from trimtab.cli.doctor_view import watch_readings

        watch_readings()
    else:
        from trimtab.cli.doctor_view import show_checkup

        show_checkup(machine, full=full, as_json=json)


def evaluate(run_or_recipe: str, /, *, step: str | None = None) -> None:
    """The held-out score, with its confidence interval. Nothing is written, and the run may be going on.

    Parameters
    ----------
    run_or_recipe
        A run folder or its recipe. Of a recipe that was never trained, the starting model is scored.
    step
        A kept step's number, best, or 0 for the starting model. By default the last.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.eval import run_eval

    screen, progress = open_display()
    run_eval(run_or_recipe, step, screen=screen, progress=progress)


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
        from trimtab.cli.chat_view import run_chat
        from trimtab.commands.chat import open_chat

        speakers = open_chat(kept, compare=compare)
    run_chat(kept, speakers)


def export(
    run_or_recipe: str,
    /,
    *overrides: str,
    to: str,
    out: str,
    step: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    machine: str | None = None,
    force: Switch = False,
) -> None:
    """Write a run's weights for other programs, or a recipe as a job for another trainer.

    Parameters
    ----------
    run_or_recipe
        A run folder, or a recipe.
    overrides
        For a job: changes to the recipe, such as tuning.method=full.
    to
        Weights: adapter (for peft), hf (merged, for transformers and vLLM), or ollama (merged, with a Modelfile).
        A job: verl, trl, slime or trinity.
    out
        A new or empty folder.
    step
        A kept step's number, or best. By default the last.
    dtype
        Precision of merged weights. By default that of training.
    machine
        Lay a job out for another machine, such as 8xh100. It is named as in plan.
    force
        Replace the files of an earlier export. Write a job even if the other trainer would learn something else.
    """
    from rich.console import Console
    from rich.text import Text

    from trimtab.commands.export import run_export

    with Console(stderr=True).status("Exporting"):
        report = run_export(
            run_or_recipe, to=to, out=out, step=step, dtype=dtype, force=force, machine=machine, overrides=overrides
        )
    console = Console()
    for number, line in enumerate(report.lines):
        console.print(Text(printable(line), style="" if number else "bold"), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(printable(f"Warning: {warning}"), style="yellow"), soft_wrap=not console.is_terminal)


def studio(recipe: str | None = None, /, *, port: int | None = None, runs: str = "runs") -> None:
    """Edit recipes, start and watch runs, read samples and export, in a browser. Runs go on after it ends.

    Parameters
    ----------
    recipe
        A recipe file to edit. By default the editor starts from the demo.
    port
        The port on 127.0.0.1. By default 8642, or any free one if that is taken.
    runs
        The folder that holds the run folders.
    """
    require_package("nicegui", "studio", "trimtab studio")

    from trimtab.studio.server import serve_studio

    serve_studio(recipe, port, runs)
