"""What can be wrong with a machine, each with its remedy."""

import os
import re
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
from trimtab.hardware.parsing import GIB, integer, number
from trimtab.hardware.selection import masks_of
from trimtab.hardware.versions import torch_supports, version_of

BUSY_SHARE = 0.7
_LITTLE_DISK_BYTES = 10 * GIB
_OLDEST_DRIVER = {12: 525, 13: 580}
"""By major version of CUDA. Any minor version runs on it."""
_BUILD_NAMES = {"cuda": "CUDA", "rocm": "ROCm", "xpu": "XPU"}
_NOT_FEATURES = ("all", "bench", "dev")
_HOLDERS_SHOWN = 3
_MAKE_ROOM = "Delete files, or set run.dir to a folder on another disk."


@dataclass(frozen=True)
class MachineProblem:
    text: str
    remedy: str
    command: str | None = None
    fatal: bool = True
    """Whether it makes the machine unhealthy."""


def failed_drivers(machine: Machine) -> Iterator[MachineProblem]:
    for fault in machine.faults:
        yield MachineProblem(fault.text, fault.remedy)


def wrong_build(machine: Machine, devices: Sequence[Device]) -> Iterator[MachineProblem]:
    if devices and not torch_supports(machine, backend := devices[0].backend):
        built = next((name for key, name in _BUILD_NAMES.items() if machine.versions.get(key)), "CPU")
        # The graphics in a laptop's processor are no reason to call it unhealthy.
        integrated = backend != "cuda" and all(device.shared_memory for device in devices)
        yield MachineProblem(
            f"torch {machine.versions['torch']} is a {built} build, which cannot use {VENDORS[backend][0]}'s GPUs.",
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
    backend, remedy = devices[0].backend, f"Install the {_BUILD_NAMES.get(devices[0].backend, 'standard')} build:"
    if "Jetson" in (devices[0].name or "") or "nvgpu" in (devices[0].name or ""):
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
    """torch for CUDA 13 has no code for cards before Turing, and torch for 12.6 none for Blackwell."""
    capabilities = [value for device in devices if (value := number(device.compute_capability))]
    if any(value >= 10 for value in capabilities):
        return 13
    return 12 if any(value < 7.5 for value in capabilities) or (_driver_cuda(machine) or 13) < 13 else 13


def _driver_cuda(machine: Machine) -> int | None:
    """The newest major version of CUDA that the driver runs."""
    driver = _major(machine.versions.get("driver"))
    implied = driver and max((cuda for cuda, oldest in _OLDEST_DRIVER.items() if driver >= oldest), default=11)
    return _major(machine.versions.get("driver_cuda")) or implied


def _major(version: str | None) -> int | None:
    return integer((version or "").partition(".")[0])


def share_taken(device: Device) -> float | None:
    """By other processes."""
    if device.used_bytes is None or not device.memory_bytes:
        return None
    own = sum(holder.memory_bytes or 0 for holder in device.holders if holder.pid == os.getpid())
    return (device.used_bytes - own) / device.memory_bytes


def is_busy(device: Device) -> bool:
    return (share_taken(device) or 0) > BUSY_SHARE


def busy(devices: Iterable[Device]) -> Iterator[MachineProblem]:
    for device in filter(is_busy, devices):
        text = f"GPU {device.index} is busy: {share_taken(device):.0%} full"
        holders = sorted(device.holders, key=lambda holder: -(holder.memory_bytes or 0))
        if not holders:
            # A pool that the host shares is mostly in use on any desktop, and is given up on demand.
            remedy = "Close other programs." if device.shared_memory else "Its processes cannot be seen from here."
            yield MachineProblem(f"{text}.", remedy, fatal=not device.shared_memory)
            continue
        named = ", ".join(map(describe_gpu_process, holders[:_HOLDERS_SHOWN]))
        more = f" and {len(holders) - _HOLDERS_SHOWN} more" if len(holders) > _HOLDERS_SHOWN else ""
        command = f"trimtab doctor --free {device.index}"
        yield MachineProblem(f"{text}, held by {named}{more}.", "Wait, or stop those that are yours:", command)


def describe_gpu_process(holder: GpuProcess) -> str:
    program = re.split(r"[/\\]", holder.name or "")[-1] or "a process"
    facts = (f"pid {holder.pid}", holder.user, holder.memory_bytes and format_bytes(holder.memory_bytes))
    return f"{excerpt(program, 30)} ({', '.join(str(fact) for fact in facts if fact)})"


def failed_devices(
    machine: Machine, devices: Sequence[Device], probes: Mapping[int, ProbeResult]
) -> list[MachineProblem]:
    """An old driver explains every failure. It is no problem where a test passes, as with NVIDIA's cuda-compat."""
    passed = any(probe.fault is None for probe in probes.values())
    return [*(() if passed else old_driver(machine, devices))] or [*_failed_probes(machine, devices, probes)]


def _failed_probes(
    machine: Machine, devices: Iterable[Device], probes: Mapping[int, ProbeResult]
) -> Iterator[MachineProblem]:
    """One problem for all the devices that failed alike."""
    failed: dict[str, list[Device]] = {}
    for device in devices:
        if fault := probes.get(device.index, ProbeResult()).fault:
            failed.setdefault(fault, []).append(device)
    for fault, alike in failed.items():
        names = f"GPU{'s' if len(alike) > 1 else ''} {', '.join(str(device.index) for device in alike)}"
        text = f"{names} failed the test: {fault.rstrip('.')}."
        if fault == "out of memory":
            yield MachineProblem(text, "Stop what holds its memory:", f"trimtab doctor --free {alike[0].index}")
        elif re.search("no kernel image|invalid device function|does not load", fault):
            yield MachineProblem(text, *_install_torch(machine, alike))
        elif alike[0].backend == "rocm" and re.search("No HIP GPUs|does not see", fault):
            yield MachineProblem(
                text, "Join the groups that may use it, and log in again:", "sudo usermod -aG render,video $USER"
            )
        else:
            yield MachineProblem(text, remedy_for(fault))


def failed_cpu_probe(probe: ProbeResult) -> Iterator[MachineProblem]:
    if probe.fault:
        text = f"The CPU failed the test: {probe.fault.rstrip('.')}."
        yield MachineProblem(text, "Install torch again:", "pip install --force-reinstall torch")


def unusable(machine: Machine) -> Iterator[MachineProblem]:
    for device in machine.devices:
        if device.mig_instances == ():
            command = f"sudo nvidia-smi -i {device.index} -mig 0"
            yield MachineProblem(
                f"GPU {device.index} has MIG on and no instance.", "Create one, or turn MIG off:", command
            )
    if machine.hidden_devices and not machine.devices:
        remedy = "To train on one, unset it, or list valid ids, each once."
        yield MachineProblem(f"{masks_of(machine)} hides every GPU.", remedy, fatal=False)


def too_little_disk(free: int | None, folder: Path, needed: int) -> Iterator[MachineProblem]:
    if free is not None and free < needed:
        text = f"The disk of {folder} has {format_bytes(free)} free, and the run needs {format_bytes(needed)}."
        yield MachineProblem(text, _MAKE_ROOM)


def little_disk(free: int | None) -> Iterator[MachineProblem]:
    """For no run in particular."""
    if free is not None and free < _LITTLE_DISK_BYTES:
        text = f"This folder's disk has only {format_bytes(free)} free for models and checkpoints."
        yield MachineProblem(text, _MAKE_ROOM, fatal=free < GIB)


def missing_packages(machine: Machine) -> Iterator[MachineProblem]:
    for package in ("torch", "transformers"):
        if not machine.versions.get(package):
            yield MachineProblem(f"{package} is not installed.", "Install it:", f"pip install {package}")
    missing: dict[str, None] = {}
    with suppress(metadata.PackageNotFoundError):
        for requirement in metadata.requires("trimtab") or ():
            found = re.fullmatch(r"""([\w.-]+)[^;]*; *extra *== *['"]([\w-]+)['"]""", requirement)
            if found and found[2] not in _NOT_FEATURES and not version_of(found[1]):
                missing[found[2]] = None
    if missing:
        command = f'pip install "trimtab[{",".join(missing)}]"'
        yield MachineProblem(
            f"Extras not installed: {', '.join(missing)}.", "If a recipe needs one:", command, fatal=False
        )
