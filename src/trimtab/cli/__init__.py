"""The command line. The docstring of each `*_command` function is that command's `--help`.

The work is done in `trimtab.commands`. Each command imports what it needs only when it runs, and loads the recipe
first, so that `--help` and a mistake in a recipe are answered at once.
"""

import io
import sys
from typing import Annotated, Literal, NoReturn

from cyclopts import App, CycloptsError, Parameter

from trimtab.core.errors import DoesNotFitError, InputError, TrimtabError, require_package
from trimtab.core.text import printable

Flag = Annotated[bool, Parameter(negative="")]
LogLevel = Literal["debug", "info", "warning", "error"]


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


def train_command(
    recipe: str, /, *overrides: str, restart: Flag = False, from_step: int | None = None, log_level: LogLevel = "info"
) -> None:
    """Train a model from a recipe, or resume its run from the latest checkpoint.

    It checks the data, plans the memory, and scores the held-out rows before and after training.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as run.steps=20.
    restart
        Start over. The old run in the folder is replaced once the new one has a checkpoint.
    from_step
        Resume from the checkpoint of this step. Later results are moved aside, not deleted.
    log_level
        The lowest level of message to show. train.log always has info and above.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from trimtab.cli.display import open_display
    from trimtab.commands.train import run_training

    screen, progress = open_display()
    screen.setLevel(log_level.upper())
    run_training(loaded, restart=restart, from_step=from_step, screen=screen, progress=progress)


def check_command(recipe: str, /, *overrides: str) -> None:
    """Try a recipe without training, to see whether there is anything to learn from.

    It shows a row as the model sees it, token lengths and, for RL, some scored samples. It writes no run folder.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as sampling.temperature=0.8.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from trimtab.cli.check_view import show_check_report
    from trimtab.cli.display import open_display
    from trimtab.commands.check import run_check
    from trimtab.recipe.stored import secrets_of

    screen, progress = open_display()
    show_check_report(run_check(loaded, screen=screen, progress=progress), secrets_of(loaded))


def plan_command(recipe: str, /, *overrides: str, machine: str | None = None, json: Flag = False) -> None:
    """Show how a recipe would run and how much memory it needs, without loading weights.

    The exit status is 3 if it does not fit.

    Parameters
    ----------
    recipe
        A YAML or JSON recipe file, or demo for the built-in example.
    overrides
        Changes to the recipe as key=value, such as model=Qwen/Qwen3-8B.
    machine
        Plan for another machine: a name such as rtx3070 or 8xh100, or a file with the output of trimtab doctor --json
        or of a vendor's tool such as nvidia-smi.
    json
        Print only JSON.
    """
    from trimtab.recipe.schema import Recipe

    loaded = Recipe.load(recipe, overrides)

    from dataclasses import asdict

    from trimtab import commands
    from trimtab.runs.files import to_json

    result = commands.plan(loaded, machine)
    if json:
        print(to_json(asdict(result), indent=2), end="")
    else:
        from trimtab.cli.plan_view import show_plan

        show_plan(result, loaded)
    if not result.fits:
        sys.exit(DoesNotFitError.exit_status)


def doctor_command(
    *,
    full: Flag = False,
    json: Flag = False,
    watch: Flag = False,
    free: int | None = None,
    yes: Flag = False,
    machine: str | None = None,
) -> None:
    """Check this machine's hardware, drivers and packages, and say what to fix.

    The exit status is 3 if the machine is unhealthy.

    Parameters
    ----------
    full
        Also test each accelerated path against stock transformers, on random weights. Include this in a bug report.
    json
        Print only JSON. Save it to a file to use with --machine elsewhere.
    watch
        Show a live table of device readings until Ctrl-C.
    free
        List the processes on the GPU with this id, and after confirmation stop those that are yours.
    yes
        With --free, skip the confirmation.
    machine
        Show another machine, such as rtx3070, or one saved by doctor --json.
    """
    modes = {"--watch": watch, "--free": free is not None, "--json": json, "--machine": machine is not None}
    flags = [flag for flag, is_given in (modes | {"--full": full}).items() if is_given]
    if len(flags) > 1 and flags[0] in ("--watch", "--free"):
        raise InputError(f"{flags[0]} cannot be used with {flags[1]}.")
    if full and machine is not None:
        raise InputError("--full tests this machine, so it cannot be used with --machine.")
    if yes and free is None:
        raise InputError("--yes only skips the confirmation of --free.", remedy="Add --free and a GPU's id.")

    from trimtab.cli.doctor_view import free_and_report, show_checkup, watch_readings

    if free is not None:
        free_and_report(free, ask=not yes)
    elif watch:
        watch_readings()
    else:
        show_checkup(machine, full=full, as_json=json)


def eval_command(run_or_recipe: str, /, *, step: str | None = None) -> None:
    """Score a model on the held-out rows, with a confidence interval.

    It writes nothing, so it is safe to use while the run is training.

    Parameters
    ----------
    run_or_recipe
        A run folder or its recipe. If the recipe has never been trained, the starting model is scored.
    step
        The step of a kept checkpoint, the word "best", or 0 for the starting model. The default is the last step.
    """
    from trimtab.cli.display import open_display
    from trimtab.commands.eval import run_eval

    screen, progress = open_display()
    run_eval(run_or_recipe, step, screen=screen, progress=progress)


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


def export_command(
    run_or_recipe: str,
    /,
    *overrides: str,
    to: str,
    out: str,
    step: str | None = None,
    dtype: Literal["float32", "bfloat16", "float16"] | None = None,
    machine: str | None = None,
    force: Flag = False,
) -> None:
    """Export a run's weights for inference, or a recipe as a job for another trainer.

    Parameters
    ----------
    run_or_recipe
        A run folder or a recipe file.
    overrides
        For a job, changes to the recipe as key=value, such as tuning.method=full.
    to
        For weights: adapter (for peft), hf (merged, for transformers and vLLM) or ollama (merged, with a Modelfile).
        For a job: verl, trl, slime or trinity.
    out
        A new or empty folder to write to.
    step
        The step of a kept checkpoint, or the word "best". The default is the last step.
    dtype
        The dtype of merged weights. The default is the narrowest that keeps 90% of the update.
    machine
        Lay out a job for another machine, such as 8xh100, or one saved by doctor --json.
    force
        Overwrite an earlier export. Also write a job even if the other trainer would learn something different.
    """
    from rich.console import Console
    from rich.text import Text

    from trimtab.commands.export import run_export

    with Console(stderr=True).status("Exporting"):
        report = run_export(
            run_or_recipe, to=to, out=out, step=step, dtype=dtype, force=force, machine=machine, overrides=overrides
        )
    console = Console()
    for index, line in enumerate(report.lines):
        console.print(Text(printable(line), style="bold" if index == 0 else ""), soft_wrap=True)
    for warning in report.warnings:
        console.print(Text(printable(f"Warning: {warning}"), style="yellow"), soft_wrap=not console.is_terminal)


def studio_command(recipe: str | None = None, /, *, port: int | None = None, runs: str = "runs") -> None:
    """Edit recipes, start and watch runs, read samples and export, all in a browser.

    Runs keep training after the studio is closed.

    Parameters
    ----------
    recipe
        A recipe file to edit. By default the editor starts from the demo.
    port
        The port to listen on, at 127.0.0.1. The default is 8642, or any free port if that is taken.
    runs
        The folder that holds the run folders.
    """
    require_package("nicegui", "studio", "trimtab studio")

    from trimtab.studio.server import serve_studio

    serve_studio(recipe, port, runs)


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
    app.command(init_command, name="init", sort_key=1)
    app.command(check_command, name="check", sort_key=2)
    app.command(plan_command, name="plan", sort_key=3)
    app.command(train_command, name="train", sort_key=4)
    app.command(eval_command, name="eval", sort_key=5)
    app.command(chat_command, name="chat", sort_key=6)
    app.command(export_command, name="export", sort_key=7)
    app.command(doctor_command, name="doctor", sort_key=8)
    app.command(studio_command, name="studio", sort_key=9)
    try:
        command, bound, _ = app.parse_args(arguments, exit_on_error=False, print_error=False)
        command(*bound.args, **bound.kwargs)
    except CycloptsError as error:
        _exit(f"Error: {error} See trimtab --help.", 2)
    except TrimtabError as error:
        _exit(f"Error: {error}", error.exit_status)
    except KeyboardInterrupt:
        _exit("Interrupted.", 130)


def _version() -> str:
    from importlib.metadata import version

    return version("trimtab")


def _exit(message: str, status: int) -> NoReturn:
    print(printable(message), file=sys.stderr)
    sys.exit(status)
