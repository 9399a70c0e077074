"""Selects a device in torch, limits its memory, and frees it."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from trimtab.hardware.contention import SpinLimiter
from trimtab.hardware.library_defaults import torch_settings
from trimtab.hardware.machine import Device
from trimtab.hardware.process import torch_index


def has_float64(device: torch.device) -> bool:
    """Whether a device supports float64. Apple's GPUs and Intel's Arc A series do not."""
    return torch.xpu.get_device_properties(device).has_fp64 if device.type == "xpu" else device.type != "mps"


def dtype_name(dtype: torch.dtype) -> str:
    """Return the dtype as `tuning.dtype` spells it."""
    return str(dtype).removeprefix("torch.")


@contextmanager
def use_device(device: Device | None, cap: int | None) -> Iterator[str]:
    """Make a GPU the current device, with at most `cap` bytes, and yield torch's name for it. None means the CPU.

    `torch_settings` also apply until the block ends.
    """
    with torch_settings(), _current_gpu(device, cap) if device else _cpu() as name:
        yield name


@contextmanager
def _cpu() -> Iterator[str]:
    with SpinLimiter():
        yield "cpu"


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
    """Free a model that has been dropped. Its modules refer to each other, so that takes a garbage collection."""
    gc.collect()
    release_cached_memory(device)
