"""NVIDIA's management library. Each query may fail alone, and leaves only its own field unknown."""

from dataclasses import replace
from typing import Any

import pynvml

from trimtab.hardware.faults import remedy_for
from trimtab.hardware.holders import identified, is_namesake
from trimtab.hardware.machine import Device, DriverFault, GpuProcess, Machine
from trimtab.hardware.parsing import first, pci_address, scaled
from trimtab.hardware.vendor_tools import ToolError


def read() -> Machine:
    """Empty if the library is not installed. Raises ToolError if the driver does not start."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError as error:
        if error.value == pynvml.NVML_ERROR_LIBRARY_NOT_FOUND:
            return Machine()
        raise ToolError(f"NVIDIA's driver does not start: {error}.") from None
    try:
        devices, faults = [], []
        for index in range(pynvml.nvmlDeviceGetCount()):
            try:
                devices.append(_card(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                devices.append(Device(backend="cuda", index=index))  # It keeps the later cards' places in a mask.
                text = f"NVIDIA's driver cannot reach GPU {index}: {error}."
                faults.append(DriverFault(backend="cuda", index=index, text=text, remedy=remedy_for(text)))
        cuda = _ask("nvmlSystemGetCudaDriverVersion")
        versions = {
            "driver": _ask("nvmlSystemGetDriverVersion"),
            "driver_cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        }
        notes = tuple(fault.text for fault in faults)
        return Machine(devices=tuple(devices), versions=versions, notes=notes, faults=tuple(faults))
    finally:
        _ask("nvmlShutdown")


def _ask(function: str, *arguments: object) -> Any:
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):  # Older bindings lack the newer functions.
        return None


def _card(index: int, handle: object) -> Device:
    capability = _ask("nvmlDeviceGetCudaComputeCapability", handle)
    sensor = pynvml.NVML_TEMPERATURE_GPU
    card = Device(
        backend="cuda",
        index=index,
        compute_capability=capability and f"{capability[0]}.{capability[1]}",
        load_percent=getattr(_ask("nvmlDeviceGetUtilizationRates", handle), "gpu", None),
        temperature_celsius=first(
            _ask("nvmlDeviceGetTemperatureV", handle, sensor), _ask("nvmlDeviceGetTemperature", handle, sensor)
        ),
        power_watts=scaled(_ask("nvmlDeviceGetPowerUsage", handle), 1000),
        power_limit_watts=scaled(_ask("nvmlDeviceGetEnforcedPowerLimit", handle), 1000),
        pci_address=pci_address(getattr(_ask("nvmlDeviceGetPciInfo", handle), "busId", None)),
    )
    mode = _ask("nvmlDeviceGetMigMode", handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return _with_contents(card, handle)
    slots = range(_ask("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    handles = (_ask("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
    parts = tuple(_with_contents(card, part) for part in handles if part is not None)
    return replace(_with_contents(card, handle), mig_instances=parts, shared_memory=False)


def _with_contents(device: Device, handle: object) -> Device:
    """Adds what a MIG instance has of its own, as a card does."""
    # Only the second version keeps the driver's reserve out of what is used.
    memory, shared = _ask("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2), False
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        shared = error.value == pynvml.NVML_ERROR_NOT_SUPPORTED
    return replace(
        device,
        name=_ask("nvmlDeviceGetName", handle),
        uuid=_ask("nvmlDeviceGetUUID", handle),
        memory_bytes=memory and memory.total,
        used_bytes=memory and memory.used,
        free_bytes=memory and memory.free,
        shared_memory=shared,
        holders=_holders(handle),
    )


def _holders(handle: object) -> tuple[GpuProcess, ...]:
    holders = {
        process.pid: GpuProcess(pid=process.pid, memory_bytes=process.usedGpuMemory, graphics=kind == "Graphics")
        for kind in ("Compute", "MPSCompute", "Graphics")
        for process in _ask(f"nvmlDeviceGet{kind}RunningProcesses", handle) or ()
    }
    return tuple(holder if is_namesake(pid) else identified(holder) for pid, holder in holders.items())
