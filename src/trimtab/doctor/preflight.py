"""doctor's checks for the devices that a run is about to use."""

import logging
from collections.abc import Sequence
from pathlib import Path

from trimtab.core.errors import DoesNotFitError
from trimtab.doctor import problems
from trimtab.doctor.probe import probe
from trimtab.doctor.problems import Problem
from trimtab.hardware.background import in_background
from trimtab.hardware.host import free_disk
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.versions import torch_supports

log = logging.getLogger(__name__)


def preflight(machine: Machine, devices: Sequence[Device], folder: Path, needed_disk_bytes: int) -> None:
    """Raises DoesNotFitError with all that would stop the run, and warns of the rest. No device means the CPU.

    Call it before this process starts CUDA: a GPU is tried in a child process, and may admit only one at a time.
    """
    fatal = [*problems.too_little_disk(free_disk(folder), folder, needed_disk_bytes)]
    if not devices:
        warnings = [*problems.wrong_build(machine, machine.devices), *problems.old_driver(machine, machine.devices)]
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


def _sentence(problem: Problem) -> str:
    return " ".join(filter(None, (problem.text, problem.remedy, problem.command)))
