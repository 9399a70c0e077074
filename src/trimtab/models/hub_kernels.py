"""Keeps transformers and bitsandbytes from downloading kernels from the Hugging Face Hub and running them.

On a GPU, transformers by default replaces norms, activations and RoPE with such kernels. A model's config.json can
also name one for attention or for its experts, and some quantization formats and model classes fetch their own. That
fails without a network, runs code that the user did not ask for, and may pick a kernel that has no backward pass.
"""

import logging
import os
from collections.abc import Callable
from functools import cache, wraps
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from transformers.integrations import hub_kernels

_ENV_VAR = "USE_HUB_KERNELS"
_BUILT_IN_ATTENTION = ("eager", "sdpa")
_BUILT_IN_EXPERTS = ("eager", "batched_mm", "grouped_mm")
_FORMATS_THAT_NEED_HUB_KERNELS = ("fp8", "mxfp8", "mxfp4", "metal")


def block_hub_kernels() -> None:
    """Turn hub kernels off in this process, unless the user has set USE_HUB_KERNELS.

    The variable is transformers' own switch, and child processes such as vLLM's inherit it. It covers only some of
    the ways to a download, so the function that all the others call is made to obey it too. The block is permanent,
    because some kernels are first requested in the middle of a forward pass.
    """
    os.environ.setdefault(_ENV_VAR, "NO")
    _guard_downloads()


def without_hub_kernels(config: Any) -> Any:
    """Block hub kernels, and change a transformers config in place so that its model asks for none."""
    block_hub_kernels()
    # The empty key sets this config alone. A plain value would also overwrite its sub-configs.
    if config._attn_implementation not in _BUILT_IN_ATTENTION:
        config._attn_implementation = {"": None}
    if config._experts_implementation not in _BUILT_IN_EXPERTS:
        config._experts_implementation = {"": None}
    stored = getattr(config, "quantization_config", None)
    if isinstance(stored, dict) and stored.get("quant_method") in _FORMATS_THAT_NEED_HUB_KERNELS:
        stored["dequantize"] = True
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            without_hub_kernels(sub_config)
    return config


@cache
def _guard_downloads() -> None:
    """Guard `get_kernel` where bitsandbytes imports it from, and where transformers has already bound it."""
    # transformers advises installing GPU kernels even on a CPU, and for the self-check's reference model.
    hub_kernels.logger.addFilter(lambda record: "falling back to its reference PyTorch" not in record.getMessage())
    if find_spec("kernels"):
        kernels: Any = import_module("kernels")
        kernels.get_kernel = hub_kernels.get_kernel_hub = _guarded(kernels.get_kernel)


def _guarded(get_kernel: Callable[..., Any]) -> Any:
    @wraps(get_kernel)
    def get_kernel_if_allowed(repo_id: str, *arguments: Any, **options: Any) -> Any:
        if os.environ.get(_ENV_VAR, "NO").lower() not in ("1", "on", "true", "y", "yes"):
            raise ImportError(
                f"The kernel {repo_id} would be downloaded from the Hugging Face Hub and run. "
                f"If you trust it, set the environment variable {_ENV_VAR}=YES."
            )
        return get_kernel(repo_id, *arguments, **options)

    return get_kernel_if_allowed


def import_bitsandbytes() -> None:
    """Import bitsandbytes, if it is installed, without letting it download kernels.

    It asks for one when it is imported on a processor with bfloat16, and for another on first use on a recent Mac.
    It works without either, so its warning about the first is silenced.
    """
    block_hub_kernels()
    if find_spec("bitsandbytes"):
        logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)
        import_module("bitsandbytes")
