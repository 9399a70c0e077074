"""Measuring a run's peak memory."""

import threading
from contextlib import suppress
from itertools import count
from typing import Self

import psutil
import torch

_INTERVAL_SECONDS = 0.05
_READINGS_PER_CENSUS = 40


class PeakMemory:
    """On a GPU, what torch has reserved. On a CPU, the resident memory of this process and its children."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._peak = 0
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        if self._device == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @property
    def bytes(self) -> int:
        return torch.cuda.max_memory_reserved() if self._device == "cuda" else self._peak

    def _watch(self) -> None:
        family = [psutil.Process()]
        for reading in count():
            if self._device == "cpu" and reading % _READINGS_PER_CENSUS == 0:
                family[1:] = family[0].children(recursive=True)
            used = torch.mps.driver_allocated_memory() if self._device == "mps" else sum(map(_resident, family))
            self._peak = max(self._peak, used)
            if self._done.wait(_INTERVAL_SECONDS):
                return


def _resident(process: psutil.Process) -> int:
    with suppress(psutil.Error):
        return process.memory_info().rss
    return 0
