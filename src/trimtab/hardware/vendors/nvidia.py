"""Reads NVIDIA's GPUs with NVML, or else nvidia-smi, or else from a Jetson's device tree."""

import functools
import os
import re
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import pynvml

from trimtab.hardware import vendor_tools
from trimtab.hardware.faults import remedy_for, report_errors
from trimtab.hardware.gpu_processes import identify_holders, identify_process, is_unrelated_pid
from trimtab.hardware.machine import Device, DriverFault, GpuProcess, Host, Machine
from trimtab.hardware.parsing import MIB, as_pci_address, coalesce, read_kernel_file, scaled
from trimtab.hardware.selection import names_uuids
from trimtab.hardware.vendor_tools import ToolError, ToolHungError, is_installed, query_tool, run_tool
from trimtab.hardware.vendors import cuda_order, nvidia_smi

START_LIMIT_SECONDS = 60.0
"""The time that CUDA has to start. Without persistence mode, each GPU adds seconds."""
_QUERY = (
    "--query-gpu=index,name,uuid,pci.bus_id,driver_version,compute_cap,memory.total,memory.used,memory.free,"
    "utilization.gpu,temperature.gpu,power.draw,power.limit"
)
_DEVICE_TREE = Path("/proc/device-tree")
_CAPABILITIES = {"tegra210": "5.3", "tegra186": "6.2", "tegra194": "7.2", "tegra234": "8.7", "tegra264": "11.0"}


def read_nvidia() -> Machine:
    errors = []
    for source in (_read_nvml, _read_nvidia_smi) if is_installed("nvidia-smi") else (_read_nvml,):
        try:
            if (report := source()).devices:
                return report
        except ToolError as error:
            errors.append(error)
    return _read_jetson() or report_errors("cuda", *errors)


def try_starting_cuda() -> DriverFault | None:
    """Start CUDA in a child process, without torch. That can fail or hang while NVML and nvidia-smi still answer."""
    try:
        _start_cuda(cuda_order.__file__)
    except ToolHungError:
        text = f"NVIDIA's driver did not start CUDA in {START_LIMIT_SECONDS:g} s."
    except ToolError as error:
        # If libcuda is not found here, torch may still find it through a search path of its own.
        if not (status := re.search(r"CUDA error \d+", error.output)):
            return None
        text = f"NVIDIA's driver cannot start CUDA: {status[0]}."
    else:
        return None
    return DriverFault(backend="cuda", text=text, remedy=remedy_for(text))


@functools.cache
def _start_cuda(program: str) -> None:
    """Run the program that starts CUDA. A success is cached, so that a command that checks twice waits once."""
    run_tool([sys.executable, "-I", program], START_LIMIT_SECONDS)


def _query_smi(*options: str) -> Machine:
    return query_tool(["nvidia-smi", *options], nvidia_smi.parse_nvidia_smi)


def _read_nvidia_smi() -> Machine:
    """Combine the XML's processes and MIG instances, the CSV's compute capability, and the list's instance UUIDs."""
    try:
        report = _query_smi("-q", "-x")
    except ToolHungError:
        raise
    except ToolError:
        return _query_smi(_QUERY, "--format=csv")
    gpus = [identify_holders(gpu) for gpu in report.devices]
    with suppress(ToolError):  # Drivers before 510 do not know compute_cap.
        capabilities = {gpu.index: gpu.compute_capability for gpu in _query_smi(_QUERY, "--format=csv").devices}
        gpus = [replace(gpu, compute_capability=capabilities.get(gpu.index)) for gpu in gpus]
    if any(gpu.mig_instances for gpu in gpus):
        with suppress(ToolError):
            listed = {gpu.uuid: gpu.mig_instances or () for gpu in _query_smi("-L").devices}
            gpus = [_with_instances_named(gpu, listed.get(gpu.uuid, ())) for gpu in gpus]
    return replace(report, devices=tuple(gpus))


def _with_instances_named(gpu: Device, listed: tuple[Device, ...]) -> Device:
    if not gpu.mig_instances or len(listed) != len(gpu.mig_instances):
        return gpu
    pairs = zip(gpu.mig_instances, listed, strict=True)
    instances = tuple(replace(instance, name=named.name, uuid=named.uuid) for instance, named in pairs)
    return replace(gpu, mig_instances=instances)


def sort_in_cuda_order(report: Machine) -> Machine:
    """Sort the GPUs as CUDA numbers them for a mask. It puts the fastest first, whereas NVML goes by PCI address."""
    environment = dict(os.environ)
    mask = environment.pop("CUDA_VISIBLE_DEVICES", "")
    are_alike = len({gpu.name for gpu in report.devices if gpu.name}) < 2
    if are_alike or mask in ("", "-1") or names_uuids(mask) or environment.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID":
        return report
    try:
        command = [sys.executable, "-I", cuda_order.__file__]
        order = run_tool(command, vendor_tools.TIME_LIMIT_SECONDS, environment).split()
    except ToolError:
        note = "CUDA and nvidia-smi may number these mixed GPUs differently. Set CUDA_DEVICE_ORDER=PCI_BUS_ID."
        return replace(report, notes=(*report.notes, note))
    gpus = sorted(report.devices, key=lambda gpu: order.index(gpu.uuid) if gpu.uuid in order else len(order))
    return replace(report, devices=tuple(gpus))


def _read_nvml() -> Machine:
    """Read the GPUs with NVML, or none if it is not installed. Raises `ToolError` if the driver does not start."""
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
                devices.append(_nvml_device(index, pynvml.nvmlDeviceGetHandleByIndex(index)))
            except pynvml.NVMLError as error:
                devices.append(Device(backend="cuda", index=index))  # The later GPUs keep their mask indices.
                text = f"NVIDIA's driver cannot reach GPU {index}: {error}."
                faults.append(DriverFault(backend="cuda", index=index, text=text, remedy=remedy_for(text)))
        cuda = _nvml("nvmlSystemGetCudaDriverVersion")
        versions = {
            "driver": _nvml("nvmlSystemGetDriverVersion"),
            "driver_cuda": f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None,
        }
        notes = tuple(fault.text for fault in faults)
        return Machine(devices=tuple(devices), versions=versions, notes=notes, faults=tuple(faults))
    finally:
        _nvml("nvmlShutdown")


def _nvml(function: str, *arguments: object) -> Any:
    """Call an NVML function, or return None if it fails, so that only its own field is unknown."""
    try:
        return getattr(pynvml, function)(*arguments)
    except (pynvml.NVMLError, AttributeError, UnicodeDecodeError):  # Older bindings lack the newer functions.
        return None


def _nvml_device(index: int, handle: object) -> Device:
    capability = _nvml("nvmlDeviceGetCudaComputeCapability", handle)
    sensor = pynvml.NVML_TEMPERATURE_GPU
    gpu = Device(
        backend="cuda",
        index=index,
        compute_capability=capability and f"{capability[0]}.{capability[1]}",
        load_percent=getattr(_nvml("nvmlDeviceGetUtilizationRates", handle), "gpu", None),
        temperature_celsius=coalesce(
            _nvml("nvmlDeviceGetTemperatureV", handle, sensor), _nvml("nvmlDeviceGetTemperature", handle, sensor)
        ),
        power_watts=scaled(_nvml("nvmlDeviceGetPowerUsage", handle), 1000),
        power_limit_watts=scaled(_nvml("nvmlDeviceGetEnforcedPowerLimit", handle), 1000),
        pci_address=as_pci_address(getattr(_nvml("nvmlDeviceGetPciInfo", handle), "busId", None)),
    )
    mode = _nvml("nvmlDeviceGetMigMode", handle)
    if not mode or mode[0] != pynvml.NVML_DEVICE_MIG_ENABLE:
        return _with_nvml_memory(gpu, handle)
    slots = range(_nvml("nvmlDeviceGetMaxMigDeviceCount", handle) or 0)
    handles = (_nvml("nvmlDeviceGetMigDeviceHandleByIndex", handle, slot) for slot in slots)
    instances = tuple(_with_nvml_memory(gpu, instance) for instance in handles if instance is not None)
    return replace(_with_nvml_memory(gpu, handle), mig_instances=instances, shared_memory=False)


def _with_nvml_memory(device: Device, handle: object) -> Device:
    """Add the fields that both a GPU and a MIG instance have: name, UUID, memory and processes."""
    # Only the second version keeps the driver's reserve out of what is used.
    memory, shared = _nvml("nvmlDeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2), False
    try:
        memory = memory or pynvml.nvmlDeviceGetMemoryInfo(handle)
    except pynvml.NVMLError as error:
        if error.value in (pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_RESET_REQUIRED):
            raise
        shared = error.value == pynvml.NVML_ERROR_NOT_SUPPORTED
    return replace(
        device,
        name=_nvml("nvmlDeviceGetName", handle),
        uuid=_nvml("nvmlDeviceGetUUID", handle),
        memory_bytes=memory and memory.total,
        used_bytes=memory and memory.used,
        free_bytes=memory and memory.free,
        shared_memory=shared,
        holders=_nvml_processes(handle),
    )


def _nvml_processes(handle: object) -> tuple[GpuProcess, ...]:
    holders = {
        process.pid: GpuProcess(pid=process.pid, memory_bytes=process.usedGpuMemory, graphics=kind == "Graphics")
        for kind in ("Compute", "MPSCompute", "Graphics")
        for process in _nvml(f"nvmlDeviceGet{kind}RunningProcesses", handle) or ()
    }
    return tuple(holder if is_unrelated_pid(pid) else identify_process(holder) for pid, holder in holders.items())


def _read_jetson() -> Machine | None:
    """Read the GPU of a Jetson board, which uses the host's memory. The older boards have no NVML."""
    chip = re.search(r"nvidia,(tegra\d+)", read_kernel_file(_DEVICE_TREE / "compatible"))
    if not chip or chip[1] not in _CAPABILITIES:
        return None
    name = read_kernel_file(_DEVICE_TREE / "model") or None
    gpu = Device(backend="cuda", index=0, name=name, shared_memory=True, compute_capability=_CAPABILITIES[chip[1]])
    return Machine(devices=(gpu,))


def parse_tegrastats(output: str) -> Machine | None:
    """Parse the last line of a Jetson's tegrastats."""
    lines = list(re.finditer(r"\bRAM (\d+)/(\d+)MB.*", output))
    if not lines:
        return None
    used, total = (int(count) * MIB for count in lines[-1].groups())
    load = re.search(r"GR3D(?:_FREQ)? (\d+)%", lines[-1][0])
    temperature = re.search(r"\bgpu@(\d+(?:\.\d+)?)C", lines[-1][0], re.IGNORECASE)
    gpu = Device(
        backend="cuda",
        index=0,
        name="NVIDIA Jetson",
        memory_bytes=total,
        used_bytes=used,
        shared_memory=True,
        load_percent=float(load[1]) if load else None,
        temperature_celsius=float(temperature[1]) if temperature else None,
    )
    return Machine(host=Host(system="Linux", memory_bytes=total, free_bytes=total - used), devices=(gpu,))
