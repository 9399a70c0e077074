"""Running another program, which may be missing, hang, fail or print anything."""

import csv
import shutil
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from trimtab.core.text import excerpt

T = TypeVar("T")

TIME_LIMIT_SECONDS = 8.0
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, SyntaxError, RecursionError, OverflowError, csv.Error)
"""What a parser raises on text of another shape."""


class ToolError(Exception):
    """Its message is one line that says why there is no answer."""


class ToolHungError(ToolError):
    pass


def installed(tool: str) -> bool:
    return shutil.which(tool) is not None


def ask(command: Sequence[str], parse: Callable[[str], T | None]) -> T:
    """What `parse` makes of the command's output. Raises ToolError."""
    output = run(command, TIME_LIMIT_SECONDS)
    with suppress(*MALFORMED):
        if (parsed := parse(output)) is not None:
            return parsed
    raise ToolError(f'{command[0]} printed something unexpected: "{excerpt(output.strip(), 60)}"')


def run(command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None) -> str:
    name = Path(command[0]).name
    try:
        process = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
            encoding="utf-8-sig",
            errors="replace",
        )
    except OSError as error:
        raise ToolError(f"{name} could not be started: {error.strerror}.") from None
    try:
        output, complaint = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        raise ToolHungError(f"{name} gave no answer in {seconds:g} s.") from None
    finally:
        if process.returncode is None:
            _abandon(process)
    if process.returncode:
        last = (complaint.strip() or output.strip() or "it printed nothing").splitlines()[-1]
        raise ToolError(f"{name} failed with status {process.returncode}: {excerpt(last, 200)}")
    return output


def _abandon(process: subprocess.Popen[str]) -> None:
    """A process that is stuck inside a driver outlives even a kill, so the wait is short."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.communicate(timeout=0.5)
