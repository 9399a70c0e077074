"""Refuses the runs that vLLM cannot sample for, before any weight is loaded. It does not import vLLM."""

import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from typing import Any

from trimtab.core.errors import InputError
from trimtab.models.expert_settings import is_mixture
from trimtab.recipe.schema import TuningConfig

RELEASE = "0.35"
"""vLLM's calls for weights and logits change between releases. The extra `vllm` pins the same one."""
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM allows for `max_lora_rank`."""
TRANSFER_BUCKET_BYTES = 256 << 20
"""The most that one call of a weight sync carries, unless a single weight is larger."""

_NF4_BLOCK_SIZE = 64
_KEY = "sampling.engine"
_USE_BUILTIN = "set sampling.engine to builtin"


def check_installed(*, qlora: bool = False) -> None:
    if sys.platform != "linux":
        raise InputError("vllm runs only on Linux.", key=_KEY, remedy=f"Here, {_USE_BUILTIN}.")
    command = f"pip install 'vllm=={RELEASE}.*' (the extra vllm, which also sets torch's version)"
    try:
        installed = version("vllm")
    except PackageNotFoundError:
        raise InputError("this engine needs vllm.", key=_KEY, remedy=f"Install it: {command}") from None
    if not installed.startswith(f"{RELEASE}."):
        problem = f"this engine needs vllm {RELEASE}, and {installed} is installed."
        raise InputError(problem, key=_KEY, remedy=f"Run: {command}")
    if qlora and not find_spec("vllm_bnb_plugin"):
        problem = "vllm needs its bitsandbytes plugin for qlora."
        raise InputError(problem, key=_KEY, remedy="Install it: pip install 'trimtab[vllm]'")


def check_build(device_kind: str) -> None:
    """Check that vLLM is built for the run's kind of device. Each build runs on only one kind."""
    if (installed := version("vllm")).endswith("+cpu") != (device_kind == "cpu"):
        built_for, run_on = ("GPUs", "the CPU") if device_kind == "cpu" else ("CPUs", "a GPU")
        problem = f"vllm {installed} is built for {built_for}, and this run is on {run_on}."
        raise InputError(problem, key=_KEY, remedy=f"Change resources.device, or {_USE_BUILTIN}.")


def check_tuning(
    tuning: TuningConfig, model_config: Mapping[str, Any], adapter_config: Mapping[str, Any] | None, backend: str
) -> None:
    """Check the resolved `tuning` section, and the adapter that the run starts from. Every problem is reported."""
    errors = [
        InputError(problem, key=key, remedy=f"{remedy}, or {_USE_BUILTIN}.")
        for key, problem, remedy in _problems(tuning, model_config, adapter_config or {}, backend)
    ]
    if errors:
        raise errors[0] if len(errors) == 1 else InputError("\n".join(map(str, errors)))


def images_error() -> InputError:
    problem = "vllm is given token ids only, and this run has images."
    return InputError(problem, key=_KEY, remedy=f"To train on them, {_USE_BUILTIN}.")


def largest_lora_rank(rank: int, rank_pattern: Mapping[str, int] | None) -> int:
    return max([rank, *(rank_pattern or {}).values()])


def _problems(
    tuning: TuningConfig, model: Mapping[str, Any], adapter: Mapping[str, Any], backend: str
) -> Iterator[tuple[str, str, str]]:
    """Yield the key, the problem and the remedy of each."""
    if backend not in ("cuda", "cpu"):
        yield _KEY, f"trimtab runs vLLM on NVIDIA GPUs and CPUs, not on {backend}.", "Choose such a device"
    if tuning.method == "full":
        return
    if is_mixture(model) and tuning.method == "qlora":
        yield "tuning.method", "vLLM does not quantize a mixture's experts as qlora does.", "Use lora"
    elif is_mixture(model) and backend == "cpu":
        yield "tuning.method", "vLLM's CPU build cannot run a mixture of experts with an adapter.", "Use full"
    text = model.get("text_config") or model
    widths = [width for key in ("hidden_size", "intermediate_size") if isinstance(width := text.get(key), int)]
    if tuning.method == "qlora" and any(width % _NF4_BLOCK_SIZE for width in widths):
        yield "tuning.method", f"vLLM's 4-bit layers need widths that are multiples of {_NF4_BLOCK_SIZE}.", "Use lora"
    if tuning.dtype == "float32" and backend == "cuda":
        yield "tuning.dtype", "vLLM's kernels for adapters need 16 bits.", "Use bfloat16 or float16"
    elif tuning.dtype == "float32" and tuning.method == "qlora":
        yield "tuning.dtype", "vLLM's 4-bit layers need a dtype of 16 bits.", "Use bfloat16"
    if tuning.train_modules or adapter.get("modules_to_save"):
        yield "tuning.train_modules", "vLLM takes no whole modules with an adapter.", "Set tuning.method to full"
    if adapter.get("use_dora") or adapter.get("bias", "none") != "none":
        yield "model", "vLLM takes no adapter with DoRA or trained biases.", "Set tuning.method to full"
    if largest_lora_rank(tuning.rank or 1, adapter.get("rank_pattern")) > LORA_RANKS[-1]:
        yield "tuning.rank", f"vLLM takes adapters up to rank {LORA_RANKS[-1]}.", "Lower it"
    if (tuning.expert_rank or 0) > LORA_RANKS[-1]:
        yield "tuning.expert_rank", f"vLLM takes adapters up to rank {LORA_RANKS[-1]}.", "Lower it"
    targets = tuning.targets or adapter.get("target_modules") or ()
    for target in [targets] if isinstance(targets, str) else targets:
        if target.endswith(("lm_head", "embed_tokens")):
            yield "tuning.targets", f"vLLM would sample without the adapter on {target}.", "Leave it out"
