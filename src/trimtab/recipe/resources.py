"""The recipe's `resources` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from trimtab.core.errors import did_you_mean
from trimtab.recipe import fields as f
from trimtab.recipe.fields import key
from trimtab.recipe.scalars import infer_types

_PARTS = ("activations", "optimizer", "weights")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def _bytes(value: Any) -> int:
    if not (found := _SIZE.fullmatch(str(value).strip())):
        raise ValueError(f"must be a size such as 4GiB or 1900MiB, not {str(value)!r}")
    size = int(float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index((found[2] or " ").lower()))
    if size < 10**6:
        raise ValueError(f"is only {size:,} bytes. Give it a unit, as in 8GiB")
    return size


def _sharding(value: Any) -> Any:
    return {"fsdp": True, "fsdp2": True, "full": True, "none": False}.get(str(value).lower(), value)


class ResourcesConfig(f.Section):
    device: Literal["cpu", "cuda", "mps", "xpu"] | None = key(
        None, "By default a GPU if torch can use one, else the CPU. AMD's cards are `cuda` too."
    )
    devices: Annotated[tuple[int, ...], BeforeValidator(f.as_list)] | None = key(
        None, "The GPUs to choose from, by the numbers that `trimtab doctor` shows. A run takes the emptiest first."
    )
    memory_limit: Annotated[int, BeforeValidator(_bytes)] | None = key(
        None, "Such as `4GiB`. On a CPU, the resident memory of all the run's processes. By default what is free."
    )
    micro_batch_tokens: f.Count | None = key(None, "Most tokens in one forward pass. A longer sample goes alone.")
    checkpointing: bool | None = key(None, "Recompute activations in the backward pass: less memory, more time.")
    offload: bool | tuple[str, ...] | None = key(
        None,
        "Which of `activations`, `optimizer` and idle `weights` wait off the device: in the host's memory, or on "
        "disk where the device shares it. `true` is all, and `false` none.",
    )
    parallel_episodes: f.Count | None = key(None, "Most completions sampled at once.")
    cache_tokens: f.Count | None = key(None, "Most tokens in the sampler's cache. A longer sequence goes alone.")
    sampling_copy: bool | None = key(None, "Sample from a packed copy of the weights. Only in float32 on an x86 CPU.")
    fast_path: bool | None = key(
        None,
        "`false` runs transformers' own attention, layers, LM head and `generate`, which is slower. Otherwise a run "
        "uses each accelerated path that its model has and that passes the [self-check](self-check.md).",
    )
    workers: f.Count | None = key(
        None, "Learner processes, each with a device. More than one run on [Ray](cluster.md)."
    )
    sharding: Annotated[bool | None, BeforeValidator(_sharding)] = key(
        None, "Split weights, gradients and optimizer state over the workers, with FSDP2."
    )
    sequence_parallel: f.Count | None = key(None, "Workers that share one micro-batch's tokens, as in Ulysses.")
    tensor_parallel: f.Count | None = key(None, "Workers that share each layer's matrices.")
    sampler_devices: int | None = key(None, "Devices that only sample. With 0, the workers take turns at both.", ge=0)
    sampler_parallel: f.Count | None = key(None, "Devices that share the matrices of one vLLM engine.")
    ray_address: f.Server | None = key(None, "A Ray cluster to join: `auto`, or its head as `HOST:PORT`.")
    collective_backend: Literal["nccl", "xccl", "gloo"] | None = key(
        None, "What workers exchange GPU tensors with. By default the vendor's library."
    )
    collective_timeout_minutes: float | None = key(
        None, "How long a worker waits for the others before the run restarts. By default 10.", gt=0
    )

    @field_validator("offload", mode="plain")
    @classmethod
    def _parts(cls, value: Any) -> Any:
        if isinstance(value := infer_types(value), bool):
            return value
        names = [name.strip() for item in f.as_list(value) for name in str(item).split(",")]
        for name in set(names) - {*_PARTS, "none"}:
            raise ValueError(f"nothing to offload is named {name}. {did_you_mean(name, (*_PARTS, 'true', 'false'))}")
        return tuple(part for part in _PARTS if part in names) or False

    def offloaded_parts(self) -> tuple[str, ...] | None:
        """None if the planner chooses."""
        return (_PARTS if self.offload else ()) if isinstance(self.offload, bool) else self.offload
