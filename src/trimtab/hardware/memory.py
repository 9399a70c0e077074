"""Measuring a run's peak memory, and on a CPU holding it down."""

import ctypes
import sys
import threading
from contextlib import suppress
from itertools import count
from typing import Self

import psutil
import torch

from trimtab.core.text import format_bytes

_INTERVAL_SECONDS = 0.008
_READINGS_PER_CENSUS = 250
_READINGS_PER_CHILDREN = 12
_WORTH_TRIMMING = 8 * 2**20

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


class MemoryMonitor:
    """On a GPU, what torch has reserved. On a CPU, the resident memory of this process and its children.

    glibc seldom reuses the gaps that aligned temporaries leave, so resident memory would run 40–100% of the
    activations above the live tensors, by chance. Whenever it passes `ceiling`, the gaps go back to the system.
    """

    def __init__(self, device: str, ceiling: int | None = None, limit: int | None = None) -> None:
        self._device, self._ceiling, self._limit = device, ceiling, limit
        self._peak = self._excess = 0
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._device in ("cuda", "xpu"):
            torch.get_device_module(self._device).reset_peak_memory_stats()
        else:
            self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @property
    def peak_bytes(self) -> int:
        if self._device in ("cuda", "xpu"):
            return torch.get_device_module(self._device).max_memory_reserved()
        return self._peak

    @property
    def worker_peak_bytes(self) -> dict[str, int]:
        """The peak of each of a run's Ray workers."""
        return {}

    def check(self, *_: object) -> None:
        """Raises MemoryError if the limit was passed since the last call, by memory that was really in use."""
        if used := self._excess:
            self._excess = 0
            raise MemoryError(f"{format_bytes(used)} were in use, and the limit is {format_bytes(self._limit or 0)}")

    def _watch(self) -> None:
        process, children, theirs, lowest = psutil.Process(), [], 0, 0
        for reading in count():
            if self._device == "mps":
                self._peak = max(self._peak, torch.mps.driver_allocated_memory())
            else:
                if reading % _READINGS_PER_CENSUS == 0:
                    children = process.children(recursive=True)
                if reading % _READINGS_PER_CHILDREN == 0:
                    theirs = sum(map(_resident, children))
                used = theirs + _resident(process)
                self._peak, lowest = max(self._peak, used), min(lowest, used)
                if used > max(self._ceiling or used, lowest + _WORTH_TRIMMING):
                    trim_heap()
                    used = lowest = theirs + _resident(process)
                if used > (self._limit or used):
                    self._excess = used
            if self._done.wait(_INTERVAL_SECONDS):
                return


def trim_heap() -> None:
    if _trim:
        _trim(0)


def resident_memory() -> int:
    """Of this process and its children."""
    trim_heap()
    return sum(map(_resident, [psutil.Process(), *psutil.Process().children(recursive=True)]))


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
