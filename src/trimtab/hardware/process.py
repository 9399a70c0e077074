"""Fitting this process to its machine. torch is imported only where it is needed."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trimtab.core.errors import DoesNotFitError
from trimtab.hardware.machine import Device, Host, Machine

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def set_allocator_options(machine: Machine) -> None:
    """Lets CUDA's segments grow, so that changing shapes do not fragment memory. Call it before importing torch."""
    torch = sys.modules.get("torch")
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES) or (torch and torch.cuda.is_initialized()):
        return
    # It needs the driver's virtual memory calls, which torch lacks on Windows and which fail on WSL and on Jetsons.
    supported = all(gpu.backend == "cuda" and not gpu.shared_memory for gpu in machine.devices)
    if machine.devices and supported and machine.host.system == "Linux":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


@contextmanager
def restore_allocator_options() -> Iterator[None]:
    """Undo `set_allocator_options` at the end, so that the caller's later child processes do not inherit it."""
    was_set = "PYTORCH_CUDA_ALLOC_CONF" in os.environ
    try:
        yield
    finally:
        if not was_set:
            os.environ.pop("PYTORCH_CUDA_ALLOC_CONF", None)


def limit_threads(host: Host) -> None:
    """torch counts the machine's cores, and threads beyond a container's quota only wait for each other."""
    import torch

    if (threads := threads_for_run(host)) and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def threads_for_run(host: Host) -> int | None:
    """Return how many threads torch computes with during a run in this process, without importing it.

    That is torch's own count, lowered to what the host allows unless a variable has chosen it.
    """
    chosen = _threads_in_environment()
    if torch := sys.modules.get("torch"):
        present: int = torch.get_num_threads()
        return present if chosen else min(present, host.threads or present)
    # MKL starts no more threads than there are cores.
    return min(chosen, host.physical_cores or chosen) if chosen else host.threads


def _threads_in_environment() -> int | None:
    """As in torch, MKL's variable wins. OpenMP's may list a count for each level of nesting."""
    counts = (os.environ.get(name, "").partition(",")[0].strip() for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"))
    return next((int(count) for count in counts if count.isdecimal() and int(count)), None)


def torch_index(device: Device) -> int:
    """The N of torch's cuda:N or xpu:N. It starts CUDA. Raises DoesNotFitError if torch does not see the device."""
    if device.backend == "mps":
        return 0
    import torch

    module = torch.xpu if device.backend == "xpu" else torch.cuda
    seen = [module.get_device_properties(index) for index in range(module.device_count())]
    uuid = _digits(device.uuid)
    matches = [index for index, facts in enumerate(seen) if uuid and uuid in _spellings(device, facts)]
    # A MIG instance may go by its card's UUID, and HIP makes one up for a card without a serial number.
    doubtful = not uuid or str(device.uuid).startswith("MIG-") or not all(hasattr(facts, "uuid") for facts in seen)
    if not matches and (doubtful or device.backend == "rocm"):
        addresses = [_pci_address(facts) for facts in seen]
        if device.pci_address and all(addresses):
            matches = [index for index, found in enumerate(addresses) if found == device.pci_address.partition(".")[0]]
        elif doubtful and device.position is not None and device.position < len(seen):
            matches = [device.position]
    if not matches:
        raise DoesNotFitError(f"torch {torch.__version__} does not see GPU {device.index}. Run trimtab doctor.")
    return device.position if device.position is not None and device.position in matches else matches[0]


def _digits(uuid: object) -> str:
    return str(uuid or "").removeprefix("GPU-").removeprefix("MIG-").replace("-", "").lower()


def _spellings(device: Device, facts: Any) -> set[str]:
    """HIP's UUID is the text of the card's serial number, and xpu-smi prints Level Zero's backwards."""
    digits = _digits(getattr(facts, "uuid", None))
    with suppress(ValueError):
        if device.backend == "rocm":
            return {digits, bytes.fromhex(digits).decode("ascii")}
        if device.backend == "xpu":
            return {digits, bytes.fromhex(digits[:-2] + "00")[::-1].hex()}  # The last byte numbers a card's tiles.
    return {digits}


def _pci_address(facts: Any) -> str | None:
    if not hasattr(facts, "pci_bus_id"):
        return None
    return f"{facts.pci_domain_id:04x}:{facts.pci_bus_id:02x}:{facts.pci_device_id:02x}"
