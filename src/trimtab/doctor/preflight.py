"""doctor's checks for the device that a run is about to use."""

import logging
from pathlib import Path

from trimtab.core.errors import DoesNotFitError
from trimtab.doctor import problems
from trimtab.doctor.probe import probe
from trimtab.doctor.problems import Problem
from trimtab.hardware.host import free_disk
from trimtab.hardware.machine import Device, Machine
from trimtab.hardware.versions import torch_supports

log = logging.getLogger(__name__)


def preflight(machine: Machine, device: Device | None, folder: Path, needed_disk_bytes: int) -> None:
    """Raises DoesNotFitError with all that would stop the run, and warns of the rest. None is the CPU.

    Call it before this process starts CUDA: a GPU is tried in a child process, and may admit only one at a time.
    """
    fatal = [*problems.too_little_disk(free_disk(folder), folder, needed_disk_bytes)]
    if device is None:
        warnings = [*problems.wrong_build(machine, machine.devices), *problems.old_driver(machine, machine.devices)]
    else:
        warnings = [*problems.busy([device])]
        fatal += problems.wrong_build(machine, [device])
        if torch_supports(machine, device.backend):
            fatal += problems.failed_devices(machine, [device], {device.index: probe(device)})
    for problem in warnings:
        log.warning(_sentence(problem))
    if len(fatal) > 1:
        raise DoesNotFitError("\n  ".join([f"This machine has {len(fatal)} problems:", *map(_sentence, fatal)]))
    if fatal:
        raise DoesNotFitError(_sentence(fatal[0]))


def _sentence(problem: Problem) -> str:
    return " ".join(filter(None, (problem.text, problem.remedy, problem.command)))
