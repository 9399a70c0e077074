"""Stopping the user's own processes on one GPU."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from trimtab.hardware.machine import Device, GpuProcess

GRACE_SECONDS = 3.0


@dataclass(frozen=True)
class Claim:
    """A holder, and the process to stop or the reason to leave it."""

    holder: GpuProcess
    process: psutil.Process | None = None
    """It remembers when the process started, and signals no later one that is given the same id."""
    spared: str | None = None


@dataclass(frozen=True)
class StopResult:
    holder: GpuProcess
    text: str
    gone: bool


def claims_on(device: Device) -> list[Claim]:
    holders = {holder.pid: holder for part in (device, *(device.mig_instances or ())) for holder in part.holders}
    return [_claim(holder) for holder in holders.values()]


def _claim(holder: GpuProcess) -> Claim:
    me = psutil.Process()
    if holder.user is None:
        return Claim(holder, spared="its owner cannot be seen from here")
    if holder.pid in (me.pid, *(parent.pid for parent in me.parents())):
        return Claim(holder, spared="this command runs inside it")
    try:
        process = psutil.Process(holder.pid)
        is_own = holder.user == me.username() and (sys.platform == "win32" or process.uids().real == os.getuid())
    except psutil.Error:
        return Claim(holder, spared="it has ended")
    if not is_own:
        return Claim(holder, spared="it is another user's")
    return Claim(holder, spared="it draws on a screen") if holder.graphics else Claim(holder, process)


def stop(claims: Sequence[Claim]) -> list[StopResult]:
    """Asks each process to end, waits, and kills those that remain."""
    alive = {claim.process: claim.holder for claim in claims if claim.process}
    outcomes = [
        StopResult(alive.pop(process), "had already ended", True) for process in [*alive] if _has_ended(process)
    ]
    steps: dict[str, Callable[[psutil.Process], None]] = {
        "stopped": psutil.Process.terminate,
        f"killed, after {GRACE_SECONDS:g} s without stopping": psutil.Process.kill,
    }
    for text, signal in steps.items():
        for process in [*alive]:
            try:
                signal(process)
            except psutil.NoSuchProcess:
                pass
            except psutil.AccessDenied:
                outcomes.append(StopResult(alive.pop(process), "may not be stopped by you", False))
        deadline = time.monotonic() + GRACE_SECONDS
        while not all(map(_has_ended, alive)) and time.monotonic() < deadline:
            time.sleep(0.02)
        outcomes += [StopResult(alive.pop(process), text, True) for process in [*alive] if _has_ended(process)]
    return outcomes + [
        StopResult(holder, "still runs after a kill; restart the machine", False) for holder in alive.values()
    ]


def _has_ended(process: psutil.Process) -> bool:
    """A zombie has given its memory back, though its parent has yet to notice."""
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
