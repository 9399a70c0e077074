"""Trains by running the `trimtab` command in a separate process."""

import json
import os
import re
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from pydantic import BaseModel

from trimtab.core.errors import InputError
from trimtab.recipe.credentials import credentials_in, without_credentials
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import given_tree
from trimtab.recipe.yaml_io import dump_yaml
from trimtab.runs.files import write_atomically
from trimtab.runs.lock import LockHolder
from trimtab.studio.run_reader.tail import read_end

_TRIMTAB = [sys.executable, "-P", "-m", "trimtab"]
_DETACHED = getattr(subprocess, "DETACHED_PROCESS", 0)  # Windows's equivalent of `start_new_session`.
_MAX_ERROR_LENGTH = 4000
_MAX_OUTPUT_BYTES = 2**16
_MAX_RECORD_BYTES = 2**14
_CLOCK_SLACK_SECONDS = 2  # A process's creation time is computed from the boot time, which follows the clock.
_STOPPED_EXITS = (0, 130, -signal.SIGINT, -signal.SIGTERM, -9)  # Windows has no name for SIGKILL.
_ERROR_LINE = re.compile(r"^Error: ", re.MULTILINE)
_TRACEBACK = re.compile(r'^(Traceback |  File ")', re.MULTILINE)


class _Start(BaseModel):
    """The record of a process that the studio started. It is a file, so that it outlasts the studio."""

    name: str
    pid: int
    created: float
    """The process's creation time, which tells it from a later one with the same pid."""
    since: float
    summary_written: int | None
    """When the run's `summary.json` had last been written. Once that changes, the run has begun."""


@dataclass(frozen=True)
class FailedStart:
    """A process that ended before it wrote anything in its run folder."""

    error: str | None
    """What went wrong, or None if the process was stopped."""


class Launcher:
    """Starts and stops training runs. `folder` holds each one's recipe, its output and the record of its start."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        self._stopped: set[psutil.Process] = set()
        self._credentials: dict[str, dict[str, str]] = {}

    def write_recipe(self, name: str, recipe: Recipe) -> Path:
        """Write a recipe for a command. Its paths are absolute, and its credentials go through `environment`."""
        file = self.output_file(name).with_suffix(".yaml")
        tree = given_tree(recipe)
        self._credentials[name] = credentials_in(tree)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file.write_text(dump_yaml(without_credentials(tree)), encoding="utf-8")
        except OSError as error:
            problem = f"{self._folder} cannot be written: {error.strerror}."
            raise InputError(problem, remedy="Choose another --runs.") from None
        return file

    def environment(self, name: str) -> dict[str, str]:
        """Return the environment for a command that reads the recipe last written under this name."""
        return {**os.environ, **self._credentials.get(name, {})}

    def train(self, name: str, recipe: Path, folder: Path, *overrides: str) -> None:
        if self.holder(name):
            raise InputError(f"{name} is already running.")
        since, summary_written = time.time(), _summary_written(folder)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            folder.mkdir(parents=True, exist_ok=True)  # The run is listed for as long as it has a folder.
            with self.output_file(name).open("wb") as output:
                child = subprocess.Popen(
                    [*_TRIMTAB, "train", recipe, f"run.dir={folder}", *overrides],
                    env=self.environment(name),
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                    creationflags=_DETACHED,
                )
            self._children[name] = child
            created = psutil.Process(child.pid).create_time()
            start = _Start(name=name, pid=child.pid, created=created, since=since, summary_written=summary_written)
            write_atomically(self._record_file(name), json.dumps(start.model_dump()))
        except OSError as error:
            raise InputError(f"The run cannot start: {error.strerror}: {error.filename}.") from None

    def stop(self, holder: LockHolder) -> None:
        """Ask a run to save its last completed step and exit. It is asked once, as a second signal would lose that."""
        if not holder.process:
            raise InputError(f"The run belongs to {holder.name}, which is out of reach.", remedy="Stop it there.")
        if not self.is_stopping(holder):
            self._stopped.add(holder.process)
            with suppress(psutil.NoSuchProcess):
                holder.process.terminate()

    def is_stopping(self, holder: LockHolder | None) -> bool:
        return holder is not None and holder.process in self._stopped

    def holder(self, name: str) -> LockHolder | None:
        """Return the process that a studio started for a run, if it is still alive."""
        self._exit_status(name)  # This reaps a child that has ended.
        if start := self._read_record(self._record_file(name)):
            with suppress(psutil.Error, ValueError, OverflowError):
                process = psutil.Process(start.pid)
                is_same = abs(process.create_time() - start.created) < _CLOCK_SLACK_SECONDS
                if is_same and process.status() != psutil.STATUS_ZOMBIE:
                    return LockHolder(f"process {start.pid}", start.since, process)
        return None

    def started_names(self) -> list[str]:
        """Return the runs that a studio has started. The folder of one that has not begun is empty."""
        return [start.name for file in self._folder.glob("*.start") if (start := self._read_record(file))]

    def failed_start(self, name: str, folder: Path) -> FailedStart | None:
        """Return how a run's latest start ended, if that was before the run began and nothing has trained since."""
        start = self._read_record(self._record_file(name))
        if not start or self.holder(name) or _summary_written(folder) != start.summary_written:
            return None
        output = read_end(self.output_file(name), _MAX_OUTPUT_BYTES)
        status = self._exit_status(name)  # It is unknown if an earlier studio started the process.
        if errors := list(_ERROR_LINE.finditer(output)):
            return FailedStart(output[errors[-1].end() :])
        if status in _STOPPED_EXITS or (status is None and not _TRACEBACK.search(output)):
            return FailedStart(None)
        ending = "The process failed." if status is None else f"The process exited with status {status}."
        return FailedStart(f"{ending}\n{output[-_MAX_ERROR_LENGTH:]}".strip())

    def forget(self, name: str) -> None:
        """Delete the record, the recipe and the output of a start that has ended."""
        if not self.holder(name):
            for suffix in (".start", ".yaml", ".log"):
                with suppress(OSError):
                    self.output_file(name).with_suffix(suffix).unlink()

    def output_file(self, name: str) -> Path:
        return self._folder / f"{zlib.crc32(name.encode(errors='replace')):08x}.log"

    def _record_file(self, name: str) -> Path:
        return self.output_file(name).with_suffix(".start")

    def _read_record(self, file: Path) -> _Start | None:
        try:
            return _Start.model_validate(json.loads(read_end(file, _MAX_RECORD_BYTES)))
        except (ValueError, RecursionError):
            return None

    def _exit_status(self, name: str) -> int | None:
        child = self._children.get(name)
        return child.poll() if child else None


def _summary_written(folder: Path) -> int | None:
    with suppress(OSError):
        return (folder / "summary.json").stat().st_mtime_ns
    return None
