"""Trains by running the `trimtab` command in a separate process."""

import os
import signal
import subprocess
import sys
import time
import zlib
from contextlib import suppress
from pathlib import Path

import psutil

from trimtab.core.errors import InputError
from trimtab.recipe.credentials import credentials_in, without_credentials
from trimtab.recipe.schema import Recipe
from trimtab.recipe.stored import to_tree
from trimtab.recipe.yaml_io import dump_yaml
from trimtab.runs.lock import LockHolder

_TRIMTAB = [sys.executable, "-P", "-m", "trimtab"]
_DETACHED = getattr(subprocess, "DETACHED_PROCESS", 0)  # Windows's equivalent of `start_new_session`.
_MAX_ERROR_LENGTH = 4000
_CLEAN_EXITS = (0, 130, -signal.SIGTERM)


class Launcher:
    """Starts and stops training runs. `folder` holds the recipes that they are given, and their output."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: dict[str, tuple[subprocess.Popen[bytes], LockHolder]] = {}
        self._stopped: set[psutil.Process] = set()
        self._credentials: dict[str, dict[str, str]] = {}

    def write_recipe(self, name: str, recipe: Recipe) -> Path:
        """Write a recipe for a command. Its paths are absolute, and its credentials go through `environment`."""
        file = self.output_file(name).with_suffix(".yaml")
        tree = to_tree(recipe)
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
        since = time.time()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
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
        except OSError as error:
            raise InputError(f"The run cannot start: {error.strerror}: {error.filename}.") from None
        self._started[name] = child, LockHolder(f"process {child.pid}", since, psutil.Process(child.pid))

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
        """Return the process that this studio started for a run, if it is still alive."""
        child, holder = self._started.get(name, (None, None))
        return holder if child and child.poll() is None else None

    def running_or_failed(self) -> list[str]:
        """Return the runs started here that are running or have failed, and so may not have a folder."""
        return [name for name, (child, _) in list(self._started.items()) if child.poll() not in _CLEAN_EXITS]

    def start_error(self, name: str, folder: Path) -> str | None:
        """Return the exit status and output of a run that was started here, and failed before it wrote its summary."""
        if name not in self.running_or_failed() or self.holder(name):
            return None
        child, holder = self._started[name]
        with suppress(OSError):
            if (folder / "summary.json").stat().st_mtime > holder.since:
                return None
        text = ""
        with suppress(OSError):
            text = self.output_file(name).read_text(encoding="utf-8", errors="replace")[-_MAX_ERROR_LENGTH:]
        return f"The process exited with status {child.poll()}.\n{text}".strip()

    def output_file(self, name: str) -> Path:
        return self._folder / f"{zlib.crc32(name.encode(errors='replace')):08x}.log"
