"""Kills the processes of a private Ray whose driver was killed, and removes its folder.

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
def reap_if_killed(folder: str, processes: Iterable[psutil.Process]) -> Iterator[None]:
    """Start a reaper, which kills `processes` and removes `folder` if this process dies inside the block."""
    command = [sys.executable, "-P", "-m", __name__, folder, *(str(process.pid) for process in processes)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True) as reaper:
        try:
            yield
        finally:
            reaper.kill()


def main() -> None:
    folder, *pids = sys.argv[1:]
    processes = []
    for pid in pids:  # psutil remembers when each started, so it never kills a later process with the same pid.
        with suppress(psutil.Error):
            processes.append(psutil.Process(int(pid)))
    sys.stdin.read()  # This returns when the driver dies.
    for process in processes:
        with suppress(psutil.Error):
            process.kill()
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    main()
