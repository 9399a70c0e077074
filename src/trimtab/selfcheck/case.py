"""Describes what the self-check checks, and which accelerated paths apply to it. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

from trimtab.cpu_kernels.build import library_path
from trimtab.hardware.machine import Device, Host
from trimtab.models.cache_layout import read_cache_layout
from trimtab.models.expert_settings import is_mixture
from trimtab.models.families import Capabilities


@dataclass(frozen=True, kw_only=True)
class ModelUsage:
    """How a run uses a model. Together with the config and the device, this decides which code runs."""

    dtype: str
    method: str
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
    usage: ModelUsage
    capabilities: Capabilities
    """The capabilities of the real model that it represents."""

    @property
    def has_experts(self) -> bool:
        return is_mixture(self.config.to_dict())

    @property
    def has_recurrence(self) -> bool:
        return self.capabilities.custom_attention and bool(read_cache_layout(self.config.get_text_config()).states)


def why_unused(path: str, case: Case, device: Device | None, host: Host) -> str | None:
    """Return a clause that says why a run would not use a path, or None if it would. No `device` means the CPU."""
    usage, is_float32 = case.usage, case.usage.dtype == "float32"
    unsupported = "the model's family has no fast path"
    attention = {unsupported: case.capabilities.custom_attention}
    sampler = {unsupported: case.capabilities.kv_cache, "the run does not use the built-in sampler": usage.samples}
    on_cpu = {"it is for CPUs": device is None, "it needs AVX2 or 64-bit Arm": host.has_wide_vectors}
    has_library = device or library_path()
    compiled = on_cpu | {"it needs gcc on Linux or clang on a Mac, and TRIMTAB_NO_COMPILE unset": has_library}
    in_float32 = {"it needs float32": is_float32}
    layers = {unsupported: case.capabilities.compiled_layers}
    on_cuda = {"it needs an NVIDIA or AMD GPU": device and device.torch_type == "cuda"}
    conditions: dict[str, dict[str, Any]] = {
        "fused_lora": {"the run has no adapter": usage.method != "full"},
        "routed_experts": {"the model has no routed experts": case.has_experts},
        "chunked_lm_head": {},
        "tree_attention": attention,
        "flash_attention": attention
        | {"it needs an NVIDIA GPU, Ampere or later": device and device.has_flash_attention}
        | {"it needs 16 bits": not is_float32},
        "cpu_kernels": attention | compiled | {"it needs float32 or bfloat16": usage.dtype != "float16"},
        "fused_layers": layers | compiled | in_float32,
        "sampling_copy": sampler | (on_cpu if host.has_avx2 else compiled) | in_float32,
        "fused_decode_layer": sampler | compiled | in_float32,
        "joined_projections": layers
        | {"it needs LoRA on unquantized weights": usage.method == "lora"}
        | {"it needs a GPU or 16 bits": device or not is_float32},
        "fused_4bit_matmul": sampler | on_cuda | {"it needs QLoRA": usage.method == "qlora"},
        "triton_lm_head": on_cuda,
        "triton_norms": layers | on_cuda,
        "triton_rope": layers | on_cuda,
        "triton_activations": on_cuda | {unsupported: case.capabilities.compiled_layers or case.has_experts},
        "triton_decoding": sampler | on_cuda,
        "triton_experts": sampler | on_cuda | {"the model has no routed experts": case.has_experts},
        "triton_recurrence": sampler | on_cuda | {"the model has no recurrent layers": case.has_recurrence},
        "triton_sampling": sampler | on_cuda,
        "graphed_decoding": sampler
        | {"it needs an NVIDIA, AMD or Apple GPU": device and device.backend != "xpu"}
        | {"a mixture needs the experts' sampling kernel": case.capabilities.cuda_graphs},
    }
    return next((reason for reason, holds in conditions[path].items() if not holds), None)
