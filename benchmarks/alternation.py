"""Runs several trainers that take turns, one step each, so that a change in the machine's speed affects them alike.

Only one runs at a time, and the others are suspended. Nothing reads a trainer's memory while it runs. Linux only.
"""

import json
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

_POLL_SECONDS = 0.02
_BUSY_LOOP = [sys.executable, "-c", "while True: pass"]


class Side:
    """A trainer's process, which adds a line to `run/metrics.jsonl` in its folder after each step."""

    def __init__(self, command: Sequence[str], folder: Path, env: Mapping[str, str], *, is_busy: bool = False) -> None:
        """With `is_busy`, another process keeps one core busy during this side's steps."""
        self._command, self.folder, self._env, self._is_busy = command, folder, env, is_busy
        self._process: psutil.Popen | None = None
        self.seconds: list[float] = []
        """The time of each step, measured from outside. The first includes the start."""
        self.peak_bytes = 0
        """The sum of the peak resident memory of its processes, as the kernel has recorded it."""

    def take_step(self) -> None:
        busy = subprocess.Popen(_BUSY_LOOP) if self._is_busy and self._process else None
        began = time.perf_counter()
        try:
            if self._process is None:
                with (self.folder / "output.txt").open("w") as output:
                    self._process = psutil.Popen(self._command, stdout=output, stderr=output, env=self._env)
            for process in self._processes():
                process.resume()
            while self._metrics_text().count(b"\n") <= len(self.seconds):
                if self._process.poll() is not None:
                    sys.exit(f"{' '.join(self._command)} ended early:\n{(self.folder / 'output.txt').read_text()}")
                time.sleep(_POLL_SECONDS)
            self.seconds.append(time.perf_counter() - began)
            self._process.suspend()
        finally:
            if busy:
                busy.kill()
                busy.wait()
        for process in self._processes():
            process.suspend()
        self.peak_bytes = sum(map(_peak_resident_bytes, self._processes()))

    def metrics(self) -> list[dict]:
        return list(map(json.loads, self._metrics_text().split(b"\n")[:-1]))

    def close(self) -> None:
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        if self._process:
            self._process.wait()

    def _metrics_text(self) -> bytes:
        path = self.folder / "run/metrics.jsonl"
        return path.read_bytes() if path.exists() else b""

    def _processes(self) -> list[psutil.Process]:
        if self._process is None or self._process.poll() is not None:
            return []
        return [self._process, *self._process.children(recursive=True)]


def _peak_resident_bytes(process: psutil.Process) -> int:
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0
