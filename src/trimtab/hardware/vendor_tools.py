"""Runs a vendor's tool or another program, which may be missing, hang, fail or print anything."""

import csv
import shutil
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TypeVar

import psutil

from trimtab.core.text import excerpt

T = TypeVar("T")

TIME_LIMIT_SECONDS = 8.0
PARSE_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    SyntaxError,
    RecursionError,
    OverflowError,
    csv.Error,
)
"""What a parser may raise on text that it does not expect."""
_POLL_SECONDS = 0.2
_MAX_OUTPUT_BYTES = 2**24


class ToolError(Exception):
    """A tool or a library gave no usable answer. The message says why in one line, and `output` has all its output."""

    def __init__(self, message: str, output: str = "") -> None:
        super().__init__(message)
        self.output = output


class ToolHungError(ToolError):
    """A tool or a library did not answer within its time limit."""


def is_installed(tool: str) -> bool:
    return shutil.which(tool) is not None


def query_tool(command: Sequence[str], parse: Callable[[str], T | None]) -> T:
    """Run a command and parse its output. Raises `ToolError` if it fails, or if `parse` fails or returns None."""
    output, stderr = _run(command, TIME_LIMIT_SECONDS, None)
    with suppress(*PARSE_ERRORS):
        if (parsed := parse(output)) is not None:
            return parsed
    shown = excerpt(output.strip() or stderr.strip(), 60)
    raise ToolError(f'{command[0]} printed something unexpected: "{shown}"', output + stderr)


def run_tool(command: Sequence[str], seconds: float, environment: Mapping[str, str] | None = None) -> str:
    """Return a command's standard output. Raises `ToolError` if it fails, and `ToolHungError` if it takes too long."""
    return _run(command, seconds, environment)[0]


def _run(command: Sequence[str], seconds: float, environment: Mapping[str, str] | None) -> tuple[str, str]:
    name = Path(command[0]).name
    try:
        process = subprocess.Popen(
            [shutil.which(command[0]) or command[0], *command[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=environment,
        )
    except OSError as error:
        raise ToolError(f"{name} could not be started: {error.strerror}.") from None
    try:
        output, stderr = map(_decode, _collect(process, name, seconds))
    finally:
        if process.returncode is None:
            _kill(process)
    if process.returncode:
        summary = _summarize(stderr.strip() or output.strip() or "it printed nothing")
        raise ToolError(f"{name} failed with status {process.returncode}: {summary}", output + stderr)
    return output, stderr


def _collect(process: subprocess.Popen[bytes], name: str, seconds: float) -> tuple[bytes, bytes]:
    """Wait for the process, and return its stdout and stderr. A child that it leaves behind may keep the pipes open."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        had_ended = process.poll() is not None
        try:
            return process.communicate(timeout=_POLL_SECONDS)
        except subprocess.TimeoutExpired as partial:
            output, stderr = partial.stdout or b"", partial.stderr or b""
        if had_ended:
            return output, stderr
        if len(output) + len(stderr) > _MAX_OUTPUT_BYTES:
            raise ToolError(f"{name} printed without end.")
    raise ToolHungError(f"{name} gave no answer in {seconds:g} s.")


def _decode(output: bytes) -> str:
    return output.decode("utf-8-sig", errors="replace").replace("\r\n", "\n")


def _summarize(stderr: str) -> str:
    """Return the last line of a traceback, or else the last few lines, as nvidia-smi gives details after the cause."""
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    return excerpt("; ".join(lines[-1:] if "Traceback" in stderr else lines[-3:]), 200)


def _kill(process: subprocess.Popen[bytes]) -> None:
    """Kill a process and its children. One that is stuck inside a driver survives that, so the wait is short."""
    with suppress(psutil.Error):
        for child in psutil.Process(process.pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    with suppress(PermissionError):  # A wrapper may have run it as another user.
        process.kill()
    with suppress(subprocess.TimeoutExpired):
        process.wait(timeout=0.5)
