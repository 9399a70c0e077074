"""What a sweep's child processes do: check runs, or train one. The sweep's own process never imports torch."""

import logging
import sys
import traceback
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TextIO

from trimtab.commands.train import open_trainer
from trimtab.core.errors import DevicesMissingError, TrimtabError, first_line
from trimtab.core.progress import Progress
from trimtab.core.text import printable
from trimtab.recipe.resources import ResourcesConfig
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import secrets_of
from trimtab.recipe.user_code import UserFile, pin_files
from trimtab.sweeps.folder import CodeDigests
from trimtab.sweeps.messages import ClusterWait, RunFailure, RunWarning, StepsDone
from trimtab.sweeps.process import Send


def check_runs(runs: Sequence[tuple[Recipe, CodeDigests]], send: Send, *, restart: bool) -> None:
    """Do all that `train` does before it loads weights. For each run, send a `CheckedRun` or a `RunFailure`."""
    missing: list[tuple[ResourcesConfig, RunFailure]] = []
    for recipe, earlier_code in runs:
        if failure := next((failure for resources, failure in missing if resources == recipe.resources), None):
            send(failure)  # The same devices are not waited for again.
            continue
        try:
            with open_trainer(recipe, restart=restart, screen=_SentWaits(send), progress=Progress()) as trainer:
                from trimtab.sweeps.check import check_run

                checked = check_run(trainer.job, trainer.folder, earlier_code, restart=restart)
            send(checked)
        except Exception as error:
            send(failure := _report(error, recipe))
            if isinstance(error, DevicesMissingError):
                missing.append((recipe.resources, failure))


def train_run(recipe: Recipe, files: Mapping[Path, UserFile], send: Send) -> None:
    """Train or resume one run. Send its `StepsDone` and `RunWarning` as it goes, and a `RunFailure` if it fails."""
    pin_files(files)
    try:
        with open_trainer(recipe, restart=False, screen=_SentWarnings(send), progress=_SentProgress(send)) as trainer:
            trainer.train()
    except Exception as error:
        failure = _report(error, recipe)
        send(failure)
        sys.exit(failure.exit_status)


class _SentWaits(logging.StreamHandler[TextIO]):
    def __init__(self, send: Send) -> None:
        super().__init__()
        self._send = send

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if hasattr(record, "waiting"):
            self._send(ClusterWait(record.getMessage()))


class _SentWarnings(_SentWaits):
    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno == logging.WARNING:
            self._send(RunWarning(record.getMessage().removeprefix("Warning: ")))


class _SentProgress(Progress):
    def __init__(self, send: Send) -> None:
        self._send = send

    def set_position(self, step: int, steps: int, name: str, curve: Sequence[float]) -> None:
        self._send(StepsDone(step, steps))


def _report(error: Exception, recipe: Recipe) -> RunFailure:
    """Print an error as `train` would, and return it without the recipe's secrets."""
    hide = secrets_of(recipe).hide
    if isinstance(error, TrimtabError):
        print(printable(hide(f"Error: {error}")), file=sys.stderr)
        return RunFailure(hide(str(error)), error.exit_status)
    print(printable(hide("".join(traceback.format_exception(error)))), file=sys.stderr)
    return RunFailure(hide(f"{type(error).__name__}: {first_line(error)}"))
