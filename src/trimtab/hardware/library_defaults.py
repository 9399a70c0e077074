"""Overrides the defaults of torch and transformers that differ from one kind of device to another.

docs/hardware.md lists these, and the ones that are left alone. The options for loading a model are in `models`.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import backends

GENERATE_OPTIONS = {"disable_compile": True}
"""On a GPU, `generate` compiles a model whose cache allows it. That needs a C compiler, and repeats per new shape."""
_ONEDNN_CACHED_SHAPES = "64"
"""A layer's forward and backward passes have about 40 shapes of matmul."""


def pin_experts_kernel(model: Any) -> None:
    """Make a mixture of experts use `grouped_mm`, which is what the planner traces.

    On a GPU, transformers' `auto` may decode with `batched_mm`, which copies an expert's weights for each token.
    """
    if getattr(model.config.get_text_config(), "_experts_implementation", None) == "auto":
        model.set_experts_implementation("grouped_mm")


@contextmanager
def torch_settings() -> Iterator[None]:
    """Set torch's process-wide switches for a run. At the end, restore them and the number of threads.

    They apply to every thread, including autograd's, in which checkpointed layers are recomputed.
    """
    settings = _settings()
    threads, before = torch.get_num_threads(), [setting.read() for setting in settings]
    try:
        for setting in settings:
            setting.write(setting.wanted)
        yield
    finally:
        for setting, value in zip(settings, before, strict=True):
            setting.write(value)
        if torch.get_num_threads() != threads:
            torch.set_num_threads(threads)


@dataclass(frozen=True)
class _Setting:
    read: Callable[[], Any]
    write: Callable[[Any], None]
    wanted: Any


def _settings() -> list[_Setting]:
    cuda = backends.cuda
    cudnn: Any = backends.cudnn
    mkldnn: Any = backends.mkldnn
    get_matmul_precision = _older_api(torch.get_float32_matmul_precision, "highest")
    float32_operators = (cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv)
    return [
        # cuDNN builds an execution plan for each new sequence length, and from sm90 on SDPA prefers it.
        _Setting(cuda.cudnn_sdp_enabled, cuda.enable_cudnn_sdp, False),
        _attribute(cudnn, "benchmark", False),
        # float32 means float32, where torch would use TF32 or bfloat16. It has an older and a newer API for this, and
        # raises if the two disagree. The older one also writes the newer one, so it comes first.
        _Setting(get_matmul_precision, torch.set_float32_matmul_precision, "highest"),
        _Setting(_older_api(lambda: cudnn.allow_tf32, True), partial(setattr, cudnn, "allow_tf32"), False),
        *(_attribute(operator, "fp32_precision", "ieee") for operator in float32_operators),
        # Products of 16-bit numbers accumulate in float32. Partial sums in 16 bits can overflow, and depend on the
        # shape, which would widen the gap between the sampler's log-probabilities and the learner's.
        _reduced_precision_reduction("allow_fp16_reduced_precision_reduction"),
        _reduced_precision_reduction("allow_bf16_reduced_precision_reduction"),
        _attribute(cuda.matmul, "allow_fp16_accumulation", False),
        _Setting(cuda.fp16_bf16_reduction_math_sdp_allowed, cuda.allow_fp16_bf16_reduction_math_sdp, False),
        # On a CPU, oneDNN generates code for each shape of a 16-bit matmul, which takes most of a MiB. It and torch
        # each keep 1,024 of those, and lengths keep changing. Both read their variable at their first use.
        _variable_unless_set("ONEDNN_PRIMITIVE_CACHE_CAPACITY", _ONEDNN_CACHED_SHAPES),
        _variable_unless_set("LRU_CACHE_CAPACITY", _ONEDNN_CACHED_SHAPES),
    ]


def _variable_unless_set(name: str, wanted: str) -> _Setting:
    def write(value: str | None) -> None:
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value

    return _Setting(partial(os.environ.get, name), write, os.environ.get(name, wanted))


def _attribute(owner: Any, name: str, wanted: Any) -> _Setting:
    return _Setting(partial(getattr, owner, name), partial(setattr, owner, name), wanted)


def _reduced_precision_reduction(name: str) -> _Setting:
    """torch takes this setting as a pair, whose second half allows split-K."""
    matmul, read = backends.cuda.matmul, attrgetter(name, f"{name}_split_k")
    return _Setting(partial(read, matmul), partial(setattr, matmul, name), wanted=(False, True))


def _older_api(read: Callable[[], Any], default: Any) -> Callable[[], Any]:
    """Wrap a getter that raises once the newer API has been used. The older setting is then still at its default."""

    def read_or_default() -> Any:
        with suppress(RuntimeError):
            return read()
        return default

    return read_or_default
