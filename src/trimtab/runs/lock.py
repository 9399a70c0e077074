"""One process to a run folder. The system frees the lock when its holder dies, however it dies."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from trimtab.core.errors import InputError

LOCK_FILES = (".lock", ".owner")


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Makes the folder, and takes it away again if nothing was put in it."""
    lock_file, owner = (folder / name for name in LOCK_FILES)
    lock = FileLock(lock_file)
    try:
        made = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except Timeout:
        holder = "another process"
        with suppress(OSError):
            holder = owner.read_text(encoding="utf-8") or holder
        raise InputError(f"run.dir: {folder} is in use by {holder}. Wait for it, or choose another run.dir.") from None
    except OSError as error:
        raise InputError(f"run.dir: cannot write in {folder}: {error.strerror}. Choose another run.dir.") from None
    try:
        with suppress(OSError):  # On a full disk the lock still holds, and the first write that matters says so.
            owner.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
        yield
    finally:
        owner.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            if {path.name for path in folder.iterdir()} <= set(LOCK_FILES):
                lock_file.unlink(missing_ok=True)
                for path in made:
                    path.rmdir()


@dataclass(frozen=True)
class LockHolder:
    name: str
    since: float
    process: psutil.Process | None
    """None if it is another user's or on another host, and so can only be taken at its word."""


def find_lock_holder(folder: Path) -> LockHolder | None:
    """The lock is not tried, since that would turn away a run that is just starting."""
    lock_file, owner = (folder / name for name in LOCK_FILES)
    try:
        with owner.open(encoding="utf-8", errors="replace") as file:
            named = re.fullmatch(r"process (\d{1,9}) on (.*)", file.read(1024))
            since = os.fstat(file.fileno()).st_mtime
        if not named:
            return None
        if named[2] != socket.gethostname():
            return LockHolder(named[0], since, None)
        with suppress(psutil.AccessDenied):
            process = psutil.Process(int(named[1]))
            # After a kill the note stays, and its number may have passed to any other program.
            holds = any(Path(file.path) == lock_file.resolve() for file in process.open_files())
            return LockHolder(named[0], since, process) if holds else None
        return LockHolder(named[0], since, None)
    except (OSError, psutil.Error):
        return None
