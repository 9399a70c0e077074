"""Sets up this process for its machine: the allocator, the thread count and torch's index of a GPU.

torch is imported only inside the functions that need it.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from trimtab.core.errors import DoesNotFitError
from trimtab.hardware.machine import Device, Host, Machine

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def set_allocator_options(machine: Machine) -> None:
    """Turn on expandable segments, so that changing shapes do not fragment memory. Call it before CUDA starts."""
    torch = sys.modules.get("torch")
    if any(name in os.environ for name in _ALLOCATOR_VARIABLES) or (torch and torch.cuda.is_initialized()):
        return
    # It needs the driver's virtual memory calls, which torch lacks on Windows and which fail on WSL and on Jetsons.
    supported = all(gpu.backend == "cuda" and not gpu.shared_memory for gpu in machine.devices)
    if machine.devices and supported and machine.host.system == "Linux":
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"


def allocator_options() -> str:
    """Return the options of torch's GPU allocator, such as "expandable_segments:True"."""
    return next((os.environ[name] for name in _ALLOCATOR_VARIABLES if name in os.environ), "")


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
    """Lower torch's thread count. It counts the machine's cores, but threads beyond a container's quota only wait."""
    import torch

    if (threads := threads_for_run(host)) and threads != torch.get_num_threads():
        torch.set_num_threads(threads)


def threads_for_run(host: Host) -> int | None:
    """Return how many threads torch computes with during a run in this process, without importing it.

    That is torch's own count, lowered to what the host allows unless a variable has chosen it.
    """
    chosen = _threads_in_environment()
    if torch := sys.modules.get("torch"):
        current: int = torch.get_num_threads()
        return current if chosen else min(current, host.threads or current)
    # MKL starts no more threads than there are cores.
    return min(chosen, host.physical_cores or chosen) if chosen else host.threads


def _threads_in_environment() -> int | None:
    """Read the thread count as torch does. MKL's variable wins, and OpenMP's may list a count per nesting level."""
    counts = (os.environ.get(name, "").partition(",")[0].strip() for name in ("MKL_NUM_THREADS", "OMP_NUM_THREADS"))
    return next((int(count) for count in counts if count.isdecimal() and int(count)), None)


def torch_index(device: Device) -> int:
    """Return the N of torch's cuda:N or xpu:N for a GPU, found by its UUID or PCI address. This starts CUDA."""
    if device.backend == "mps":
        return 0
    import torch

    module = torch.xpu if device.backend == "xpu" else torch.cuda
    gpus = [module.get_device_properties(index) for index in range(module.device_count())]
    uuid = _uuid_digits(device.uuid)
    matches = [index for index, gpu in enumerate(gpus) if uuid and uuid in _uuid_spellings(device, gpu)]
    # A MIG instance may go by its card's UUID, and HIP makes one up for a card without a serial number.
    uuid_may_differ = not uuid or str(device.uuid).startswith("MIG-") or not all(hasattr(gpu, "uuid") for gpu in gpus)
    if not matches and (uuid_may_differ or device.backend == "rocm"):
        addresses = [_pci_address(gpu) for gpu in gpus]
        if device.pci_address and all(addresses):
            wanted = device.pci_address.partition(".")[0]
            matches = [index for index, address in enumerate(addresses) if address == wanted]
        elif uuid_may_differ and device.position is not None and device.position < len(gpus):
            matches = [device.position]
    if not matches:
        problem = f"torch {torch.__version__} does not see GPU {device.index}."
        raise DoesNotFitError(problem, remedy="Run trimtab doctor.")
    return device.position if device.position is not None and device.position in matches else matches[0]


def _uuid_digits(uuid: object) -> str:
    return str(uuid or "").removeprefix("GPU-").removeprefix("MIG-").replace("-", "").lower()


def _uuid_spellings(device: Device, gpu: Any) -> set[str]:
    """Return the ways in which a vendor's tool may write torch's UUID.

    HIP's UUID is the text of the serial number, and xpu-smi prints Level Zero's UUID backwards.
    """
    digits = _uuid_digits(getattr(gpu, "uuid", None))
    with suppress(ValueError):
        if device.backend == "rocm":
            return {digits, bytes.fromhex(digits).decode("ascii")}
        if device.backend == "xpu":
            return {digits, bytes.fromhex(digits[:-2] + "00")[::-1].hex()}  # The last byte numbers a card's tiles.
    return {digits}


def _pci_address(gpu: Any) -> str | None:
    if not hasattr(gpu, "pci_bus_id"):
        return None
    return f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}"
