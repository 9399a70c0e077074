"""One process to a run folder. The system frees the lock when its holder dies, however it dies."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from trimtab.core.errors import InputError

LOCK_FILES = (".lock", ".owner")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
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
