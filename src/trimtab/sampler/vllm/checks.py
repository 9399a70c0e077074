"""What vLLM cannot sample for, refused before any weight is loaded."""

import sys
from collections.abc import Iterator, Mapping
from importlib.metadata import PackageNotFoundError, version
from typing import Any

from trimtab.core.errors import InputError
from trimtab.recipe.schema import TuningConfig

RELEASE = "0.35"
"""Its calls for weights and logits change between releases. The extra `vllm` pins the same one."""
RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes that an adapter's slot can have."""

_INSTEAD = "set sampling.engine to builtin"
NO_IMAGES = f"sampling.engine: vllm is given token ids only, and this run has images. To train on them, {_INSTEAD}."


def check_installed() -> None:
    """Without importing it."""
    if sys.platform != "linux":
        raise InputError(f"sampling.engine: vllm runs only on Linux. Here, {_INSTEAD}.")
    command = f"pip install 'vllm=={RELEASE}.*' (the extra vllm, which also sets torch's version)"
    try:
        found = version("vllm")
    except PackageNotFoundError:
        raise InputError(f"sampling.engine: vllm needs vllm. Install it: {command}") from None
    if not found.startswith(f"{RELEASE}."):
        raise InputError(f"sampling.engine: vllm needs vllm {RELEASE}, and {found} is installed. Run: {command}")


def check_build(device_kind: str) -> None:
    """A build of vLLM runs on one kind of device, whatever else the machine has."""
    if (found := version("vllm")).endswith("+cpu") != (device_kind == "cpu"):
        built, used = ("GPUs", "the CPU") if device_kind == "cpu" else ("CPUs", "a GPU")
        raise InputError(
            f"sampling.engine: vllm {found} is built for {built}, and this run is on {used}. "
            f"Change resources.device, or {_INSTEAD}."
        )


def check_tuning(tuning: TuningConfig, adapter_config: Mapping[str, Any] | None, backend: str) -> None:
    """`tuning` is settled. `adapter_config` is that of the adapter which the run starts from."""
    if problems := list(_problems(tuning, adapter_config or {}, backend)):
        raise InputError("\n".join(f"{problem}, or {_INSTEAD}." for problem in problems))


def largest_rank(rank: int, pattern: Mapping[str, int] | None) -> int:
    return max([rank, *(pattern or {}).values()])


def _problems(tuning: TuningConfig, adapter: Mapping[str, Any], backend: str) -> Iterator[str]:
    if backend not in ("cuda", "cpu"):
        yield f"sampling.engine: trimtab runs vLLM on NVIDIA GPUs and CPUs, not on {backend}. Choose such a device"
    if tuning.method == "full":
        return
    if tuning.method == "qlora":
        yield "tuning.method: vLLM would not sample from the 4-bit base that qlora trains on. Use lora"
    if tuning.dtype == "float32" and backend == "cuda":
        yield "tuning.dtype: vLLM's kernels for adapters need 16 bits. Use bfloat16 or float16"
    if tuning.train_modules or adapter.get("modules_to_save"):
        yield "tuning.train_modules: vLLM takes no whole modules with an adapter. Set tuning.method to full"
    if adapter.get("use_dora") or adapter.get("bias", "none") != "none":
        yield "model: vLLM takes no adapter with DoRA or trained biases. Set tuning.method to full"
    if largest_rank(tuning.rank or 1, adapter.get("rank_pattern")) > RANKS[-1]:
        yield f"tuning.rank: vLLM takes adapters up to rank {RANKS[-1]}. Lower it"
    targets = tuning.targets or adapter.get("target_modules") or ()
    for target in [targets] if isinstance(targets, str) else targets:
        if target.endswith(("lm_head", "embed_tokens")):
            yield f"tuning.targets: vLLM would sample without the adapter on {target}. Leave it out"


def images_error() -> InputError:
    return InputError(NO_IMAGES)
