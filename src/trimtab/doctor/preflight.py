"""Runs doctor's checks on the devices that a command is about to use."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import DoesNotFitError
from trimtab.doctor import problems
from trimtab.doctor.probe import probe, probe_all
from trimtab.hardware.host import free_disk
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.selection import asks_for_cpu, describe_fault, select_gpus, unusable_gpu_error
from trimtab.hardware.vendors.nvidia import try_starting_cuda
from trimtab.hardware.versions import torch_supports

log = logging.getLogger(__name__)


def check_gpus(
    machine: Machine, device: str | None = None, ids: Sequence[int] | None = None, *, is_here: bool = True
) -> tuple[Device, ...]:
    """Call `require_healthy`, and warn about each GPU that is left out unasked. A command calls this once."""
    gpus = require_healthy(machine, device, ids, is_here=is_here)
    if device != "cpu" and not any(asks_for_cpu(gpu.backend, os.environ) for gpu in machine.hidden_devices):
        for fault in machine.faults:
            log.warning("%s Meanwhile the other GPUs are used.", describe_fault(fault))
        for problem in (*problems.wrong_torch_build(machine, machine.devices), *problems.unusable_gpus(machine)):
            log.warning(str(problem))
    return gpus


def require_healthy(
    machine: Machine, device: str | None = None, ids: Sequence[int] | None = None, *, is_here: bool = True
) -> tuple[Device, ...]:
    """Return the GPUs that a command may use. Raise `DoesNotFitError` rather than fall back to the CPU unasked.

    This is cheap enough for `plan`. Call it before importing torch, since a hung driver can hang torch too. Nothing is
    run for a machine that is not this one.
    """
    gpus = select_gpus(machine, device, ids)
    usable = tuple(gpu for gpu in gpus if torch_supports(machine, gpu.backend))
    if not usable and device != "cpu" and not (is_here and asks_for_cpu("cuda", os.environ)):
        causes = (*problems.wrong_torch_build(machine, gpus), *problems.unusable_gpus(machine))
        if fatal := [problem for problem in causes if problem.fatal]:
            raise unusable_gpu_error(list(map(str, fatal)))
    if is_here and usable and machine.versions.get("cuda"):
        _require_cuda(machine, usable)
    return usable


def _require_cuda(machine: Machine, gpus: Sequence[Device]) -> None:
    """Check that CUDA starts. A driver that looks too old is tested with torch, since cuda-compat may make it work."""
    if fault := try_starting_cuda():
        raise unusable_gpu_error([describe_fault(fault)])
    if (too_old := [*problems.old_driver(machine, gpus)]) and probe(gpus[0]).fault:
        raise unusable_gpu_error(list(map(str, too_old)))


def preflight(machine: Machine, devices: Sequence[Device], folder: Path = Path(), needed_disk_bytes: int = 0) -> None:
    """Test a run's GPUs and its disk. Raise `DoesNotFitError` with all that would stop it, and warn about the rest.

    No devices means the CPU. Call it before this process starts CUDA, because a GPU is tested in a child process, and
    may admit only one process at a time.
    """
    fatal = [*problems.too_little_disk(free_disk(folder), folder, needed_disk_bytes)]
    if not devices:
        idle = [*problems.wrong_torch_build(machine, machine.devices), *problems.old_driver(machine, machine.devices)]
        warnings = [problem for problem in idle if problem.fatal]  # `check_gpus` has warned about the others.
    else:
        warnings = [*problems.busy_gpus(devices)]
        fatal += problems.wrong_torch_build(machine, devices)
        if torch_supports(machine, devices[0].backend):
            fatal += problems.failed_gpus(machine, devices, probe_all(devices))
    for problem in warnings:
        log.warning(str(problem))
    if len(fatal) > 1:
        raise DoesNotFitError("\n  ".join([f"This machine has {len(fatal)} problems:", *map(str, fatal)]))
    if fatal:
        raise DoesNotFitError(fatal[0].text, remedy=fatal[0].advice)
