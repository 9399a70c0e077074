"""Clears up after a local Ray whose driver was killed.

Ray's servers die with the driver, but its agents stay for a minute more, trying to report that.

Usage: python -m trimtab.cluster.reaper FOLDER [PID ...]
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

import psutil


@contextmanager
def janitor(folder: str, processes: Iterable[psutil.Process]) -> Iterator[None]:
    """If this process dies within the block, the processes are ended and the folder is removed."""
    command = [sys.executable, "-P", "-m", __name__, folder, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as watcher:
        try:
            yield
        finally:
            watcher.kill()


def main() -> None:
    folder, *pids = sys.argv[1:]
    processes = []
    for pid in pids:  # A Process knows when it began, so one that later gets its number is safe.
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
