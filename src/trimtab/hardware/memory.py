"""Measures a run's peak memory, and on a CPU returns freed memory to the system."""

import ctypes
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

import psutil
import torch

from trimtab.core.text import format_bytes

_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 0.008, 0.05
_MAX_GROWTH_PER_SECOND = 2 * 2**30
"""Each reading interrupts a computing thread. So the next one waits until memory could have reached the ceiling."""
_LIST_CHILDREN_SECONDS, _MEASURE_CHILDREN_SECONDS = 2.0, 0.1
_MEASURED_FORKS = 4
_MIN_TRIM_BYTES = 8 * 2**20

_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_MAX_MMAP_THRESHOLD = 32 * 2**20
"""glibc raises its own threshold to this as a program frees large blocks, and trims at twice as much."""


class MemoryMonitor:
    """Tracks peak memory: on a GPU what torch has reserved, and on a CPU the RSS of this process and its children.

    glibc seldom reuses the gaps that torch's temporaries leave, so RSS could exceed the live tensors by 40–100% of the
    activations, unpredictably. The heap is therefore trimmed whenever RSS passes `ceiling`.
    """

    _min_interval = _MIN_INTERVAL_SECONDS

    def __init__(self, device: str, ceiling: int | None = None, limit: int | None = None) -> None:
        self._device, self._ceiling, self._limit = device, ceiling, limit
        self._peak = self._excess = 0
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._device in ("cuda", "xpu"):
            torch.get_device_module(self._device).reset_peak_memory_stats()
        else:
            threading.Thread(target=self._poll, daemon=True).start()
        if self._device == "cpu" and self._ceiling:  # glibc would return what the next micro-batch needs again.
            _set_trim_threshold(2**31 - 1)
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        if self._device == "cpu" and self._ceiling:
            _set_trim_threshold(2 * _MAX_MMAP_THRESHOLD)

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
        """Raise `MemoryError` if RSS has passed `limit` since the last call, even after the heap was trimmed."""
        if used := self._excess:
            self._excess = 0
            raise MemoryError(f"{format_bytes(used)} were in use, and the limit is {format_bytes(self._limit or 0)}")

    def _poll(self) -> None:
        process, children = psutil.Process(), _Children([], [], 0)
        children_rss = lowest = 0
        listed_at = measured_at = -_LIST_CHILDREN_SECONDS
        while True:
            now, interval = time.monotonic(), self._min_interval
            if self._device == "mps":
                self._peak = max(self._peak, torch.mps.driver_allocated_memory())
            else:
                if now - listed_at >= _LIST_CHILDREN_SECONDS:
                    children, listed_at = _Children.of(process), now
                if now - measured_at >= _MEASURE_CHILDREN_SECONDS:
                    children_rss, measured_at = children.resident_bytes(), now
                used = children_rss + _rss(process)
                self._peak, lowest = max(self._peak, used), min(lowest, used)
                if used > max(self._ceiling or used, lowest + _MIN_TRIM_BYTES):
                    trim_heap()
                    used = lowest = children_rss + _rss(process)
                if used > (self._limit or used):
                    self._excess = used
                headroom = min(self._ceiling or used, self._limit or sys.maxsize) - used
                interval = max(interval, min(headroom / _MAX_GROWTH_PER_SECOND, _MAX_INTERVAL_SECONDS))
            if self._done.wait(interval):
                return


def trim_heap() -> None:
    """Return glibc's free memory to the system. Elsewhere this does nothing."""
    if _malloc_trim:
        _malloc_trim(0)


def _set_trim_threshold(size: int) -> None:
    """Setting one of these thresholds stops glibc from adapting either, so both are set."""
    if _malloc_trim:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _MAX_MMAP_THRESHOLD)
        mallopt(_M_TRIM_THRESHOLD, size)


def resident_memory() -> int:
    """Return the RSS of this process and its children, after trimming the heap."""
    trim_heap()
    return _rss(psutil.Process()) + _Children.of(psutil.Process()).resident_bytes()


@dataclass(frozen=True)
class _Children:
    """A process's descendants. A fork, such as an agent's process, counts only the pages that it does not share."""

    programs: list[psutil.Process]
    forks: list[psutil.Process]
    bytes_per_fork: int
    """The mean of a few, since it takes long to read."""

    @classmethod
    def of(cls, process: psutil.Process) -> Self:
        programs: list[psutil.Process] = []
        forks: list[psutil.Process] = []
        private: list[int] = []
        for child in process.children(recursive=True):
            with suppress(psutil.Error):
                is_fork = child.cmdline() == psutil.Process(child.ppid()).cmdline()
                if is_fork and len(private) < _MEASURED_FORKS:
                    private.append(child.memory_full_info().uss)
                (forks if is_fork else programs).append(child)
        return cls(programs, forks, sum(private) // max(1, len(private)))

    def resident_bytes(self) -> int:
        return sum(map(_rss, self.programs)) + self.bytes_per_fork * sum(psutil.pid_exists(p.pid) for p in self.forks)


def _rss(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
