"""doctor's checks for the devices that a run is about to use."""

import logging
import os
from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import DoesNotFitError
from trimtab.core.runtime import in_background
from trimtab.doctor import problems
from trimtab.doctor.probe import probe
from trimtab.doctor.problems import MachineProblem
from trimtab.hardware.host import free_disk
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.selection import asks_for_cpu, describe_fault, select_gpus, unhealthy
from trimtab.hardware.vendors.nvidia import cuda_fault
from trimtab.hardware.versions import torch_supports

log = logging.getLogger(__name__)


def check_gpus(
    machine: Machine, device: str | None = None, ids: Sequence[int] | None = None, *, is_here: bool = True
) -> tuple[Device, ...]:
    """As `require_healthy`, with a warning for each GPU that is left out. A command calls it once."""
    gpus = require_healthy(machine, device, ids, is_here=is_here)
    _warn_of_unused_gpus(machine, device)
    return gpus


def require_healthy(
    machine: Machine, device: str | None = None, ids: Sequence[int] | None = None, *, is_here: bool = True
) -> tuple[Device, ...]:
    """Return the GPUs that a command may use, and raise DoesNotFitError where it would fall back to the CPU unasked.

    It is cheap enough for `plan`, and belongs before torch is imported, since a hung driver can hang torch too.
    Nothing is tried on a machine that is not this one.
    """
    gpus = select_gpus(machine, device, ids)
    usable = tuple(gpu for gpu in gpus if torch_supports(machine, gpu.backend))
    if not usable and device != "cpu" and not (is_here and asks_for_cpu("cuda", os.environ)):
        found = (*problems.wrong_build(machine, gpus), *problems.unusable(machine))
        if fatal := [problem for problem in found if problem.fatal]:
            raise unhealthy([*map(_sentence, fatal)])
    if is_here and usable and machine.versions.get("cuda"):
        _require_cuda(machine, usable)
    return usable


def _warn_of_unused_gpus(machine: Machine, device: str | None) -> None:
    """Say why a GPU is left out, in the cases that `require_healthy` lets pass and the user did not ask for."""
    if device == "cpu" or any(asks_for_cpu(gpu.backend, os.environ) for gpu in machine.hidden_devices):
        return
    for fault in machine.faults:
        log.warning("%s Meanwhile the other GPUs are used.", describe_fault(fault))
    for problem in (*problems.wrong_build(machine, machine.devices), *problems.unusable(machine)):
        log.warning("%s", _sentence(problem))


def _require_cuda(machine: Machine, gpus: Sequence[Device]) -> None:
    """A driver that looks too old is tried with torch, since NVIDIA's cuda-compat may make up for it."""
    if fault := cuda_fault():
        raise unhealthy([describe_fault(fault)])
    if (too_old := [*problems.old_driver(machine, gpus)]) and probe(gpus[0]).fault:
        raise unhealthy([*map(_sentence, too_old)])


def preflight(machine: Machine, devices: Sequence[Device], folder: Path = Path(), needed_disk_bytes: int = 0) -> None:
    """Raises DoesNotFitError with all that would stop the run, and warns of the rest. No device means the CPU.

    Call it before this process starts CUDA: a GPU is tried in a child process, and may admit only one at a time.
    """
    fatal = [*problems.too_little_disk(free_disk(folder), folder, needed_disk_bytes)]
    if not devices:
        idle = [*problems.wrong_build(machine, machine.devices), *problems.old_driver(machine, machine.devices)]
        warnings = [problem for problem in idle if problem.fatal]  # `check_gpus` has given the others.
    else:
        warnings = [*problems.busy(devices)]
        fatal += problems.wrong_build(machine, devices)
        if torch_supports(machine, devices[0].backend):
            probes = {device.index: in_background(probe, device) for device in devices}
            fatal += problems.failed_devices(machine, devices, {i: each.result() for i, each in probes.items()})
    for problem in warnings:
        log.warning(_sentence(problem))
    if len(fatal) > 1:
        raise DoesNotFitError("\n  ".join([f"This machine has {len(fatal)} problems:", *map(_sentence, fatal)]))
    if fatal:
        raise DoesNotFitError(_sentence(fatal[0]))


def _sentence(problem: MachineProblem) -> str:
    return " ".join(filter(None, (problem.text, problem.remedy, problem.command)))
