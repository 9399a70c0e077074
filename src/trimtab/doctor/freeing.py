"""Stops the user's own processes on a GPU, for `trimtab doctor --free`."""

import os
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import psutil

from trimtab.hardware.machine import Device, GpuProcess

GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class StopCandidate:
    """A process on the GPU, with either a handle to stop it or the reason to leave it running."""

    holder: GpuProcess
    process: psutil.Process | None = None
    """psutil remembers the process's start time, and will not signal a later process that reuses its pid."""
    spared_because: str | None = None


@dataclass(frozen=True)
class StopResult:
    """What became of a process that was to be stopped."""

    holder: GpuProcess
    text: str
    gone: bool


def stop_candidates(device: Device) -> list[StopCandidate]:
    holders = {holder.pid: holder for part in (device, *(device.mig_instances or ())) for holder in part.holders}
    return [_candidate(holder) for holder in holders.values()]


def _candidate(holder: GpuProcess) -> StopCandidate:
    spare, me = partial(StopCandidate, holder, None), psutil.Process()
    if holder.user is None:
        return spare("its owner cannot be seen from here")
    if holder.pid in (me.pid, *(parent.pid for parent in me.parents())):
        return spare("this command runs inside it")
    try:
        process = psutil.Process(holder.pid)
        is_own = holder.user == me.username() and (sys.platform == "win32" or process.uids().real == os.getuid())
    except psutil.Error:
        return spare("it has ended")
    if not is_own:
        return spare("it is another user's")
    return spare("it draws on a screen") if holder.graphics else StopCandidate(holder, process)


def stop_processes(candidates: Sequence[StopCandidate]) -> list[StopResult]:
    """Terminate each process, wait, and kill those that remain."""
    alive = {candidate.process: candidate.holder for candidate in candidates if candidate.process}
    results: list[StopResult] = []

    def collect_ended(text: str) -> None:
        results.extend(StopResult(alive.pop(process), text, gone=True) for process in [*alive] if _has_ended(process))

    collect_ended("had already ended")
    for method, text in (("terminate", "stopped"), ("kill", f"killed, after {GRACE_SECONDS:g} s without stopping")):
        for process in [*alive]:
            try:
                with suppress(psutil.NoSuchProcess):
                    getattr(process, method)()
            except psutil.AccessDenied:
                results.append(StopResult(alive.pop(process), "may not be stopped by you", gone=False))
        deadline = time.monotonic() + GRACE_SECONDS
        while not all(map(_has_ended, alive)) and time.monotonic() < deadline:
            time.sleep(0.02)
        collect_ended(text)
    text = "still runs after a kill; restart the machine"
    return results + [StopResult(holder, text, gone=False) for holder in alive.values()]


def _has_ended(process: psutil.Process) -> bool:
    """Whether a process has ended. A zombie counts, because it has released its memory."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
