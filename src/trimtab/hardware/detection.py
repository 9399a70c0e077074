"""Detects this machine's GPUs by asking every vendor at once, each in a thread that may hang."""

import os
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from trimtab.core.errors import first_line
from trimtab.core.runtime import in_background
from trimtab.hardware.catalog import complete_device
from trimtab.hardware.faults import find_driverless_gpu, report_errors
from trimtab.hardware.host import read_host
from trimtab.hardware.machine import Backend, Device, DriverFault, Machine
from trimtab.hardware.parsing import as_int, coalesce, read_kernel_file
from trimtab.hardware.selection import active_masks, apply_masks, asks_for_cpu
from trimtab.hardware.vendor_tools import ToolError, ToolHungError
from trimtab.hardware.vendors import amd, apple, intel, nvidia, through_torch
from trimtab.hardware.versions import installed_versions


class GpuVendor(NamedTuple):
    """A vendor's name, and the function that reads its GPUs."""

    name: str
    read: Callable[[], Machine]


VENDORS: dict[Backend, GpuVendor] = {
    "cuda": GpuVendor("NVIDIA", nvidia.read_nvidia),
    "rocm": GpuVendor("AMD", amd.read_amd),
    "xpu": GpuVendor("Intel", intel.read_intel),
    "mps": GpuVendor("Apple", apple.read_apple),
}
"""The vendors, in order of preference."""
_TIME_LIMIT_SECONDS = 30.0
_NO_GPU = "No GPU: nvidia-smi, amd-smi, rocm-smi and xpu-smi are missing or list none."
_PCI_DEVICES = Path("/sys/bus/pci/devices")


def detect() -> Machine:
    """Return this machine as it is now: its GPUs, its host and its library versions. torch is not imported.

    Whatever cannot be read is None, and `notes` says why. A driver that fails or hangs is listed in `faults`.
    """
    deadline = time.monotonic() + _TIME_LIMIT_SECONDS
    futures = {backend: in_background(vendor.read) for backend, vendor in VENDORS.items()}
    host, versions = read_host(), installed_versions()
    reports = {backend: _await_report(backend, future, deadline) for backend, future in futures.items()}
    notes = [note for report in reports.values() for note in report.notes]

    # A build of torch supports one vendor's GPUs, so that vendor is preferred if the machine has any of them.
    built_for = next((backend for backend in VENDORS if versions.get(backend)), None)
    asks_torch = built_for in ("rocm", "xpu") and not reports[built_for].devices
    if built_for and asks_torch:
        from_torch = through_torch.read_through_torch(built_for)
        notes += from_torch.notes
        if from_torch.devices or not reports[built_for].faults:
            reports[built_for] = from_torch
    faults = [fault for backend, report in reports.items() for fault in _faults(backend, report, built_for)]
    present = [backend for backend, report in reports.items() if report.devices]
    if not present:
        notes += [fault.text for fault in faults if fault.text not in notes]
        return Machine(host=host, versions=versions, notes=tuple(notes or [_NO_GPU]), faults=_unmasked(faults, ()))
    backend = built_for if built_for in present else present[0]
    reason = f"torch drives one vendor's, and here that is {VENDORS[backend].name}'s"
    notes += [f"{VENDORS[other].name}'s GPU is left out: {reason}." for other in present if other != backend]
    if backend in (built_for, "mps"):  # Another vendor's failure then does not keep a run from its GPU.
        faults = [fault for fault in faults if fault.backend == backend]

    report = replace(reports[backend], notes=tuple(notes))
    if backend == "cuda":
        report = nvidia.sort_in_cuda_order(report)
    gpus = [complete_device(_with_numa_node(gpu), host) for gpu in report.devices]
    masks = active_masks(backend, os.environ)
    visible = apply_masks(gpus, {} if asks_torch and backend == built_for else masks)  # torch has applied them.
    return Machine(
        host=host,
        devices=visible,
        versions=versions | dict(report.versions),
        notes=report.notes,
        hidden_devices=tuple(gpu for gpu in gpus if all(gpu.index != device.index for device in visible)),
        masks=masks,
        faults=_unmasked(faults, visible),
    )


def _await_report(backend: Backend, future: Future[Machine], deadline: float) -> Machine:
    vendor = VENDORS[backend].name
    try:
        return future.result(max(0, deadline - time.monotonic()))
    except TimeoutError:
        return report_errors(backend, ToolHungError(f"{vendor}'s driver gave no answer in {_TIME_LIMIT_SECONDS:g} s."))
    except ToolError as error:
        return report_errors(backend, error)
    except Exception as error:  # One vendor's failure must not hide another's GPUs, or the CPU.
        return report_errors(backend, ToolError(f"{vendor}'s GPUs could not be read: {first_line(error)}"))


def _faults(backend: Backend, report: Machine, built_for: Backend | None) -> tuple[DriverFault, ...]:
    """Return the faults that a vendor reported, or else the fault of a GPU that has no driver.

    AMD's and Intel's graphics often only drive a screen, so they count only if torch or a tool is installed for them.
    """
    is_wanted = backend in ("cuda", built_for) or bool(report.notes)
    if report.devices or report.faults or not is_wanted:
        return report.faults
    fault = find_driverless_gpu(backend, VENDORS[backend].name, _PCI_DEVICES)
    return (fault,) if fault else ()


def _unmasked(faults: Sequence[DriverFault], visible: Sequence[Device]) -> tuple[DriverFault, ...]:
    """Leave out the faults of GPUs that a mask hides."""
    shown = {(device.backend, device.index) for device in visible}
    relevant = (fault for fault in faults if fault.index is None or (fault.backend, fault.index) in shown)
    return tuple(fault for fault in relevant if not asks_for_cpu(fault.backend, os.environ))


def _with_numa_node(gpu: Device) -> Device:
    node = as_int(read_kernel_file(_PCI_DEVICES / gpu.pci_address / "numa_node")) if gpu.pci_address else None
    instances = gpu.mig_instances and tuple(map(_with_numa_node, gpu.mig_instances))
    return replace(gpu, numa_node=coalesce(gpu.numa_node, node), mig_instances=instances)
