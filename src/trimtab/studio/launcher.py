"""Training and exporting are the commands themselves, each in a process of its own."""

import asyncio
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
_DETACHED = getattr(subprocess, "DETACHED_PROCESS", 0)  # What a new session is elsewhere.
_LONGEST_REFUSAL = 4000
_GOOD_ENDS = (0, 130, -signal.SIGTERM)


class Launcher:
    """`folder` takes the recipes that the commands are given, and their output."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._started: dict[str, tuple[subprocess.Popen[bytes], LockHolder]] = {}
        self._stopped: set[psutil.Process] = set()
        self._credentials: dict[str, dict[str, str]] = {}

    def stage(self, name: str, recipe: Recipe) -> Path:
        """With absolute paths, so that it means the same there. Its credentials go through `environment`."""
        file, tree = self.output(name).with_suffix(".yaml"), to_tree(recipe)
        self._credentials[name] = credentials_in(tree)
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            file.write_text(dump_yaml(without_credentials(tree)), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{self._folder} cannot be written: {error.strerror}. Choose another --runs.") from None
        return file

    def environment(self, name: str) -> dict[str, str]:
        """The variables for a command on the recipe that was last staged under this name."""
        return {**os.environ, **self._credentials.get(name, {})}

    def train(self, name: str, recipe: Path, folder: Path, *overrides: str) -> None:
        if self.holder(name):
            raise InputError(f"{name} is running already.")
        since = time.time()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            with self.output(name).open("wb") as output:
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
        """The run saves its last whole step. It is asked only once, since a second signal would lose that."""
        if not holder.process:
            raise InputError(f"The run is held by {holder.name}, which this studio cannot reach. Stop it there.")
        if not self.is_stopping(holder):
            self._stopped.add(holder.process)
            with suppress(psutil.NoSuchProcess):
                holder.process.terminate()

    def is_stopping(self, holder: LockHolder | None) -> bool:
        return holder is not None and holder.process in self._stopped

    def holder(self, name: str) -> LockHolder | None:
        """A start from this studio, while it lives."""
        child, holder = self._started.get(name, (None, None))
        return holder if child and child.poll() is None else None

    def pending(self) -> list[str]:
        """Starts that may have no folder to show for themselves."""
        return [name for name, (child, _) in list(self._started.items()) if child.poll() not in _GOOD_ENDS]

    def refusal(self, name: str, folder: Path) -> str | None:
        """Why the last start from this studio failed, if it did so before it could say that in the summary."""
        if name not in self.pending() or self.holder(name):
            return None
        (child, holder), text = self._started[name], ""
        with suppress(OSError):
            if (folder / "summary.json").stat().st_mtime > holder.since:
                return None
        with suppress(OSError):
            text = self.output(name).read_text(encoding="utf-8", errors="replace")[-_LONGEST_REFUSAL:]
        return f"\n{text}".partition("\nError: ")[2].strip() or f"The start ended with status {child.poll()}."

    def output(self, name: str) -> Path:
        return self._folder / f"{zlib.crc32(name.encode(errors='replace')):08x}.log"


async def run_command(*arguments: str, env: dict[str, str] | None = None) -> tuple[bool, str]:
    """Whether it succeeded, and all that it said."""
    process = await asyncio.create_subprocess_exec(
        *_TRIMTAB, *arguments, env=env, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    output, _ = await process.communicate()
    return process.returncode == 0, output.decode(errors="replace").strip()
