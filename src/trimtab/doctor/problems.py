"""Finds what is wrong with a machine. Each function yields the problems of one kind, with their remedies."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from trimtab.core.text import excerpt, format_bytes
from trimtab.doctor.probe import ProbeResult
from trimtab.hardware.detection import VENDORS
from trimtab.hardware.faults import remedy_for
from trimtab.hardware.machine import Device, GpuProcess, Machine
from trimtab.hardware.parsing import GIB, as_int, as_number
from trimtab.hardware.selection import describe_masks
from trimtab.hardware.versions import torch_supports, version_of

_BUSY_FRACTION = 0.7
_LOW_DISK_BYTES = 10 * GIB
_OLDEST_DRIVER = {12: 525, 13: 580}
"""The oldest driver for each major version of CUDA. It runs every minor version."""
_BUILD_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU"}
_NON_FEATURE_EXTRAS = ("all", "bench", "dev", "docs", "test")
_HOLDERS_SHOWN = 3
_DISK_REMEDY = "Delete files, or set run.dir to a folder on another disk."


@dataclass(frozen=True)
class MachineProblem:
    """A problem with a machine, and how to fix it. Its fields are part of `trimtab doctor --json`."""

    text: str
    remedy: str
    command: str | None = None
    fatal: bool = True
    """Whether it makes the machine unhealthy."""

    @property
    def advice(self) -> str:
        return f"{self.remedy} {self.command}" if self.command else self.remedy

    def __str__(self) -> str:
        return f"{self.text} {self.advice}"


def failed_drivers(machine: Machine) -> Iterator[MachineProblem]:
    for fault in machine.faults:
        yield MachineProblem(fault.text, fault.remedy)


def wrong_torch_build(machine: Machine, devices: Sequence[Device]) -> Iterator[MachineProblem]:
    if devices and not torch_supports(machine, backend := devices[0].backend):
        built = next((name for key, name in _BUILD_NAMES.items() if machine.versions.get(key)), "CPU")
        # The graphics in a laptop's processor are no reason to call it unhealthy.
        integrated = backend != "cuda" and all(device.shared_memory for device in devices)
        yield MachineProblem(
            f"torch {machine.versions['torch']} is a {built} build, which cannot use {VENDORS[backend].name}'s GPUs.",
            *_install_torch(machine, devices),
            fatal=not integrated,
        )


def old_driver(machine: Machine, devices: Sequence[Device]) -> Iterator[MachineProblem]:
    needed, offered = _major(machine.versions.get("cuda")), _driver_cuda(machine)
    if devices and devices[0].backend == "cuda" and needed and offered and offered < needed:
        text = f"Driver {machine.versions.get('driver')} is too old for torch's CUDA {machine.versions['cuda']}."
        update = f"Update NVIDIA's driver to {_OLDEST_DRIVER.get(needed, f'one for CUDA {needed}')} or later"
        if _cuda_for(machine, devices) <= offered:
            yield MachineProblem(text, f"{update}, or install an older build:", _install_torch(machine, devices)[1])
        else:
            yield MachineProblem(text, f"{update}.")


def _install_torch(machine: Machine, devices: Sequence[Device]) -> tuple[str, str | None]:
    """Return the remedy and the command that install the right build of torch."""
    backend = devices[0].backend
    remedy = f"Install the {_BUILD_NAMES.get(backend, 'standard')} build:"
    if re.search("Jetson|nvgpu", devices[0].name or ""):
        return "Install NVIDIA's build of torch for this version of JetPack.", None
    if backend == "rocm" and machine.host.system == "Windows":
        return "Install AMD's build of torch for Windows, from rocm.docs.amd.com.", None
    index = {"rocm": "rocm7.2", "xpu": "xpu"}.get(backend)
    if backend == "cuda":
        cuda = _cuda_for(machine, devices)
        index = "cu126" if cuda == 12 else "cu130"
        if (_driver_cuda(machine) or cuda) < cuda:
            remedy = f"Update NVIDIA's driver to {_OLDEST_DRIVER[cuda]} or later, and install the CUDA build:"
    source = f" --index-url https://download.pytorch.org/whl/{index}" if index else ""
    return remedy, f"pip install --force-reinstall torch{source}"


def _cuda_for(machine: Machine, devices: Sequence[Device]) -> int:
    """Choose CUDA 12 or 13. torch for 13 has no code for GPUs before Turing, nor torch for 12.6 for Blackwell."""
    capabilities = [value for device in devices if (value := as_number(device.compute_capability))]
    if any(value >= 10 for value in capabilities):
        return 13
    return 12 if any(value < 7.5 for value in capabilities) or (_driver_cuda(machine) or 13) < 13 else 13


def _driver_cuda(machine: Machine) -> int | None:
    """Return the newest major version of CUDA that the driver supports."""
    driver = _major(machine.versions.get("driver"))
    implied = driver and max((cuda for cuda, oldest in _OLDEST_DRIVER.items() if driver >= oldest), default=11)
    return _major(machine.versions.get("driver_cuda")) or implied


def _major(version: str | None) -> int | None:
    return as_int((version or "").partition(".")[0])


def _fraction_used_by_others(device: Device) -> float | None:
    if device.used_bytes is None or not device.memory_bytes:
        return None
    own = sum(holder.memory_bytes or 0 for holder in device.holders if holder.pid == os.getpid())
    return (device.used_bytes - own) / device.memory_bytes


def is_busy(device: Device) -> bool:
    return (_fraction_used_by_others(device) or 0) > _BUSY_FRACTION


def busy_gpus(devices: Iterable[Device]) -> Iterator[MachineProblem]:
    for device in filter(is_busy, devices):
        text = f"GPU {device.index} is busy: {_fraction_used_by_others(device):.0%} full"
        holders = sorted(device.holders, key=lambda holder: -(holder.memory_bytes or 0))
        if not holders:
            # Memory that is shared with the host is mostly in use on any desktop, and is freed on demand.
            remedy = "Close other programs." if device.shared_memory else "Its processes cannot be seen from here."
            yield MachineProblem(f"{text}.", remedy, fatal=not device.shared_memory)
            continue
        named = ", ".join(map(describe_gpu_process, holders[:_HOLDERS_SHOWN]))
        more = f" and {len(holders) - _HOLDERS_SHOWN} more" if len(holders) > _HOLDERS_SHOWN else ""
        command = f"trimtab doctor --free {device.index}"
        yield MachineProblem(f"{text}, held by {named}{more}.", "Wait, or stop those that are yours:", command)


def describe_gpu_process(holder: GpuProcess) -> str:
    program = re.split(r"[/\\]", holder.name or "")[-1] or "a process"
    details = (f"pid {holder.pid}", holder.user, holder.memory_bytes and format_bytes(holder.memory_bytes))
    return f"{excerpt(program, 30)} ({', '.join(str(detail) for detail in details if detail)})"


def failed_gpus(machine: Machine, gpus: Sequence[Device], probes: Mapping[int, ProbeResult]) -> list[MachineProblem]:
    """Explain the failed tests, with one problem for all the GPUs that failed in the same way.

    An old driver explains every failure, unless a test has passed, as it may with NVIDIA's cuda-compat.
    """
    if all(probe.fault for probe in probes.values()) and (too_old := list(old_driver(machine, gpus))):
        return too_old
    groups = defaultdict(list)
    for gpu in gpus:
        if (probe := probes.get(gpu.index)) and probe.fault:
            groups[probe.fault, probe.cause].append(gpu)
    return [_explain_failure(machine, group, fault, cause) for (fault, cause), group in groups.items()]


def _explain_failure(machine: Machine, gpus: Sequence[Device], fault: str, cause: str | None) -> MachineProblem:
    names = f"GPU{'s' if len(gpus) > 1 else ''} {', '.join(str(gpu.index) for gpu in gpus)}"
    text = f"{names} failed the test: {fault.rstrip('.')}."
    if cause == "oom":
        return MachineProblem(text, "Stop what holds its memory:", f"trimtab doctor --free {gpus[0].index}")
    if cause == "wrong_build":
        return MachineProblem(text, *_install_torch(machine, gpus))
    if cause == "not_visible" and gpus[0].backend == "rocm":
        command = "sudo usermod -aG render,video $USER"
        return MachineProblem(text, "Join the groups that may use it, and log in again:", command)
    return MachineProblem(text, remedy_for(fault))


def failed_cpu_probe(probe: ProbeResult) -> Iterator[MachineProblem]:
    if probe.fault:
        text = f"The CPU failed the test: {probe.fault.rstrip('.')}."
        yield MachineProblem(text, "Install torch again:", "pip install --force-reinstall torch")


def unusable_gpus(machine: Machine) -> Iterator[MachineProblem]:
    for device in machine.devices:
        if device.mig_instances == ():
            text = f"GPU {device.index} has MIG on and no instance."
            yield MachineProblem(text, "Create one, or turn MIG off:", f"sudo nvidia-smi -i {device.index} -mig 0")
    if machine.hidden_devices and not machine.devices:
        remedy = "To train on one, unset it, or list valid ids, each once."
        yield MachineProblem(f"{describe_masks(machine)} hides every GPU.", remedy, fatal=False)


def too_little_disk(free: int | None, folder: Path, needed: int) -> Iterator[MachineProblem]:
    if free is not None and free < needed:
        text = f"The disk of {folder} has {format_bytes(free)} free, and the run needs {format_bytes(needed)}."
        yield MachineProblem(text, _DISK_REMEDY)


def low_disk_space(free: int | None) -> Iterator[MachineProblem]:
    """Check the free space without a particular run in mind."""
    if free is not None and free < _LOW_DISK_BYTES:
        text = f"This folder's disk has only {format_bytes(free)} free for models and checkpoints."
        yield MachineProblem(text, _DISK_REMEDY, fatal=free < GIB)


def missing_packages(machine: Machine) -> Iterator[MachineProblem]:
    for package in ("torch", "transformers"):
        if not machine.versions.get(package):
            yield MachineProblem(f"{package} is not installed.", "Install it:", f"pip install {package}")
    missing: dict[str, None] = {}
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("trimtab") or ():
            match = re.fullmatch(r"""([\w.-]+)[^;]*; *extra *== *['"]([\w-]+)['"]""", requirement)
            if match and match[2] not in _NON_FEATURE_EXTRAS and not version_of(match[1]):
                missing[match[2]] = None
    if missing:
        text, command = f"Extras not installed: {', '.join(missing)}.", f'pip install "trimtab[{",".join(missing)}]"'
        yield MachineProblem(text, "If a recipe needs one:", command, fatal=False)
