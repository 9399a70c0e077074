"""Runs a command, and measures its time and memory from outside."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import psutil


def run_watched(command: Sequence[str], status: int = 0, **options: Any) -> tuple[float, int]:
    """Return the seconds, and the peak resident memory of the process and its children, sampled every 10 ms."""
    with tempfile.TemporaryFile("w+") as output:
        start, peak, children = time.perf_counter(), 0, []
        process = psutil.Popen(command, stdout=output, stderr=subprocess.STDOUT, **options)
        for reading in count():
            if process.poll() is not None:
                break
            with suppress(psutil.Error):
                if reading % 50 == 0:
                    children = process.children(recursive=True)
                peak = max(peak, sum(member.memory_info().rss for member in [process, *children]))
            time.sleep(0.01)
        seconds = time.perf_counter() - start
        if process.returncode != status:
            output.seek(0)
            sys.exit(f"{' '.join(command)} gave status {process.returncode}, not {status}:\n{output.read()}")
    return seconds, peak
