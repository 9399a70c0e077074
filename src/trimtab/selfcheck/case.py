"""What the self-check is asked about, and which accelerated paths apply to it. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

from trimtab.cpu_kernels.build import library_path
from trimtab.hardware.machine import Device, Host
from trimtab.models.families import Capabilities


@dataclass(frozen=True, kw_only=True)
class Usage:
    """How a run uses a model: all that decides, beside the config and the device, which code runs."""

    dtype: str
    method: str
    """lora, qlora or full."""
    rank: int | None = None
    trains_base: bool = False
    """Whether any of the model's own weights is trained."""
    samples: bool = False
    """Whether the built-in sampler runs it."""
    images: bool = False


@dataclass(frozen=True)
class Case:
    """A small model, and the way in which it is run."""

    config: Any
    usage: Usage
    capabilities: Capabilities
    """Those of the model that it stands for."""


def why_unused(path: str, case: Case, device: Device | None, host: Host) -> str | None:
    """Why a run would not use this path, as a clause. None if it would. A `device` of None is the CPU."""
    usage, is_float32 = case.usage, case.usage.dtype == "float32"
    unsupported = "the model's family has no fast path"
    attention = {unsupported: case.capabilities.custom_attention}
    sampler = {unsupported: case.capabilities.kv_cache, "the run does not use the built-in sampler": usage.samples}
    on_x86 = {
        "it is for CPUs": device is None,
        "it needs float32": is_float32,
        "it needs an x86 CPU with AVX2": host.has_avx2,
    }
    compiled = on_x86 | {"it needs Linux and gcc, and TRIMTAB_NO_COMPILE unset": device or library_path()}
    conditions: dict[str, dict[str, Any]] = {
        "fused_lora": {"the run has no adapter": usage.method != "full"},
        "chunked_lm_head": {},
        "tree_attention": attention,
        "flash_attention": attention
        | {"it needs an NVIDIA GPU, Ampere or later": device and device.has_flash_attention}
        | {"it needs 16 bits": not is_float32},
        "cpu_kernels": attention | compiled,
        "fused_layers": {unsupported: case.capabilities.compiled_layers} | compiled,
        "sampling_copy": sampler | on_x86,
        "fused_decode_layer": sampler | compiled,
        "graphed_decoding": sampler | {"it needs an NVIDIA, AMD or Apple GPU": device and device.backend != "xpu"},
    }
    return next((reason for reason, holds in conditions[path].items() if not holds), None)
