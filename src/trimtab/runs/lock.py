"""Lets only one process train in a run folder. The operating system frees the lock however its holder dies."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil
from filelock import FileLock, Timeout

from trimtab.core.errors import InputError

LOCK_FILES = (".lock", ".owner")
_WAIT_SECONDS = 0.25
"""How long to wait for the lock, which `find_lock_holder` may have taken for an instant."""


@contextmanager
def lock_folder(folder: Path) -> Iterator[None]:
    """Create and lock a folder. If it is still empty afterwards, the folders that this created are removed."""
    lock_file, owner_file = (folder / name for name in LOCK_FILES)
    lock = FileLock(lock_file)
    try:
        created = [path for path in (folder, *folder.parents) if not path.exists()]
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire(timeout=_WAIT_SECONDS)
    except Timeout:
        holder = "another process"
        with suppress(OSError):
            holder = owner_file.read_text(encoding="utf-8") or holder
        remedy = "Wait for it, or choose another run.dir."
        raise InputError(f"{folder} is in use by {holder}.", key="run.dir", remedy=remedy) from None
    except OSError as error:
        problem = f"cannot write in {folder}: {error.strerror}."
        raise InputError(problem, key="run.dir", remedy="Choose another run.dir.") from None
    try:
        with suppress(OSError):  # On a full disk the lock still holds, and the first write that matters reports it.
            owner_file.write_text(f"process {os.getpid()} on {socket.gethostname()}", encoding="utf-8")
        yield
    finally:
        owner_file.unlink(missing_ok=True)
        lock.release()
        with suppress(OSError):
            if {path.name for path in folder.iterdir()} <= set(LOCK_FILES):
                lock_file.unlink(missing_ok=True)
                for path in created:
                    path.rmdir()


@dataclass(frozen=True)
class LockHolder:
    """The process that has locked a run folder."""

    name: str
    since: float
    process: psutil.Process | None
    """None if it belongs to another user or runs on another host, so that it cannot be verified."""


def find_lock_holder(folder: Path) -> LockHolder | None:
    """Return the process that holds the lock, or None if `lock_folder` would succeed. It writes nothing."""
    lock_file, owner_file = (folder / name for name in LOCK_FILES)
    try:
        with owner_file.open(encoding="utf-8", errors="replace") as file:
            owner = re.fullmatch(r"process (\d{1,9}) on (.*)", file.read(1024))
            since = os.fstat(file.fileno()).st_mtime
    except OSError:
        return None
    if not owner:
        return None
    is_out_of_sight = owner[2] != socket.gethostname()
    if not is_out_of_sight:
        try:
            process = psutil.Process(int(owner[1]))
            # The file outlives a killed process, whose pid may since have passed to another program.
            if any(Path(file.path) == lock_file.resolve() for file in process.open_files()):
                return LockHolder(owner[0], since, process)
        except (OSError, psutil.Error) as error:
            is_out_of_sight = isinstance(error, psutil.AccessDenied)
    # A host name proves nothing: a new container has another one, and two containers may share one.
    return LockHolder(owner[0], since, None) if _is_locked(lock_file, if_unknown=is_out_of_sight) else None


def _is_locked(lock_file: Path, *, if_unknown: bool) -> bool:
    """Ask the file system whether any process has the lock. A shared lock lets several readers ask at once."""
    if sys.platform == "win32":
        return if_unknown
    import fcntl

    try:
        descriptor = os.open(lock_file, os.O_RDONLY | os.O_NONBLOCK)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # Closing would not free it if another thread has forked meanwhile.
        finally:
            os.close(descriptor)
    except BlockingIOError:
        return True
    except OSError as error:
        return if_unknown and not isinstance(error, FileNotFoundError)
    return False
