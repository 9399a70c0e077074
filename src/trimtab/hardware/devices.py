"""Choosing a device and a precision."""

import psutil
import torch

from trimtab.core.errors import InputError


def choose_device(wanted: str | None) -> str:
    present = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    usable = [name for name, found in present.items() if found]
    if wanted is not None and wanted not in usable:
        raise InputError(
            f"resources.device: torch {torch.__version__} finds no {wanted} device here. "
            f"Choose from: {', '.join(usable)}; or install a build of torch for that device."
        )
    return wanted or usable[0]


def choose_dtype(wanted: str, device: str) -> str:
    # Cards before Ampere (T4, V100) only emulate bfloat16.
    native = device == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if wanted == "bfloat16" and device == "cuda" and not native:
        raise InputError(f"tuning.dtype: the {device_name(device)} has no bfloat16. Use float32 or auto.")
    return wanted if wanted != "auto" else "bfloat16" if native else "float32"


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    return "Apple GPU" if device == "mps" else f"CPU, {torch.get_num_threads()} threads"


def total_memory(device: str) -> int:
    """The total rather than what is free, so that the same command makes the same choices every time."""
    if device == "cuda":
        return int(torch.cuda.get_device_properties().total_memory * torch.cuda.get_per_process_memory_fraction())
    return torch.mps.recommended_max_memory() if device == "mps" else psutil.virtual_memory().total


def release_cached_memory(device: str) -> None:
    if device != "cpu":
        torch.get_device_module(device).empty_cache()
