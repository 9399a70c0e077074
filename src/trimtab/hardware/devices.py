"""torch's side of a device."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from trimtab.hardware.library_defaults import torch_settings
from trimtab.hardware.machine import Device
from trimtab.hardware.process import torch_index


def best_device() -> str:
    """For work that needs no plan."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def has_float64(device: torch.device) -> bool:
    """Apple's GPUs have none, nor have Intel's Arc A series."""
    return torch.xpu.get_device_properties(device).has_fp64 if device.type == "xpu" else device.type != "mps"


def dtype_name(dtype: torch.dtype) -> str:
    """Return the dtype as `tuning.dtype` spells it."""
    return str(dtype).removeprefix("torch.")


@contextmanager
def use_device(device: Device | None, cap: int | None) -> Iterator[str]:
    """Yield torch's name for the device.

    Until the block ends it is the current device, torch may take `cap` bytes of it, and `torch_settings` are in force.
    """
    with torch_settings(), _current_gpu(device, cap) if device else nullcontext("cpu") as name:
        yield name


@contextmanager
def _current_gpu(device: Device, cap: int | None) -> Iterator[str]:
    kind, index = device.torch_type, torch_index(device)
    module = torch.get_device_module(kind)
    with torch.accelerator.device_index(None if kind == "mps" else index):
        before = 1.0 if kind == "mps" or not cap else module.get_per_process_memory_fraction()
        if cap:
            total = torch.mps.recommended_max_memory() if kind == "mps" else module.get_device_properties().total_memory
            module.set_per_process_memory_fraction(min(before, cap / total))
        try:
            yield kind if kind == "mps" else f"{kind}:{index}"
        finally:
            if cap:
                module.set_per_process_memory_fraction(before)


def release_cached_memory(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(device).empty_cache()


def release_all_memory(device: str) -> None:
    """After a model has been dropped. Its modules refer to each other, so only a collection frees them."""
    gc.collect()
    release_cached_memory(device)
