"""The recipe's `resources` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, field_validator

from trimtab.core.errors import did_you_mean
from trimtab.recipe import fields as f
from trimtab.recipe.fields import key
from trimtab.recipe.scalars import infer_types
from trimtab.recipe.validation_errors import invalid

_OFFLOADABLE = ("activations", "optimizer", "weights")
_SIZE = re.compile(r"(\d{1,18}(?:\.\d*)?|\.\d+) *(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def _parse_size(value: Any) -> int:
    if not (match := _SIZE.fullmatch(str(value).strip())):
        raise invalid(f"must be a size such as 4GiB or 1900MiB, not {str(value)!r}.")
    number, prefix, is_binary = match.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    size = int(float(number) * (1024 if is_binary else 1000) ** power)
    if size < 10**6:
        raise invalid(f"is only {size:,} bytes.", "Give it a unit, as in 8GiB.")
    return size


def _parse_sharding(value: Any) -> Any:
    return {"fsdp": True, "fsdp2": True, "full": True, "none": False}.get(str(value).lower(), value)


class ResourcesConfig(f.Section):
    """The `resources` section, which affects only speed and memory. None means that the planner chooses."""

    device: Literal["cpu", "cuda", "mps", "xpu"] | None = key(
        None, "The type of device. The default is a GPU if torch can use one, or else the CPU. AMD GPUs are `cuda` too."
    )
    devices: Annotated[tuple[int, ...], BeforeValidator(f.as_list)] | None = key(
        None, "The GPUs that the run may use, numbered as in `trimtab doctor`. It prefers those with most free memory."
    )
    memory_limit: Annotated[int, BeforeValidator(_parse_size)] | None = key(
        None,
        "The memory to plan for on each device, such as `4GiB`. The default is the free memory. On a CPU, it covers "
        "the resident memory of all the run's processes.",
    )
    micro_batch_tokens: f.Count | None = key(
        None, "The maximum number of tokens in one forward and backward pass. A longer sequence gets a pass to itself."
    )
    checkpointing: bool | None = key(None, "Use activation checkpointing, which saves memory and costs time.")
    offload: bool | tuple[str, ...] | None = key(
        None,
        "What to offload from the device: any of `activations`, `optimizer` and idle `weights`, or `true` for all and "
        "`false` for none. They go to host memory, or to disk if the device shares host memory.",
    )
    parallel_episodes: f.Count | None = key(
        None, "The sampler's batch size: how many completions it generates at once."
    )
    cache_tokens: f.Count | None = key(None, "The size of the KV cache, in tokens. A longer sequence is sampled alone.")
    sampling_copy: bool | None = key(
        None, "Sample from a second copy of the weights, packed for speed. It needs float32 and a CPU."
    )
    fast_path: bool | None = key(
        None,
        "`false` runs transformers' own attention, layers, LM head and `generate`, which is slower. Otherwise a run "
        "uses each accelerated path that its model supports and that passes the [self-check](self-check.md).",
    )
    workers: f.Count | None = key(
        None, "The number of learner processes (ranks), each with its own device. Several run on [Ray](cluster.md)."
    )
    sharding: Annotated[bool | None, BeforeValidator(_parse_sharding)] = key(
        None, "Shard the weights, gradients and optimizer state over the workers, with FSDP2."
    )
    sequence_parallel: f.Count | None = key(
        None, "The Ulysses sequence-parallel size: how many workers split the tokens of each micro-batch."
    )
    tensor_parallel: f.Count | None = key(
        None, "The tensor-parallel size: how many workers split each layer's weights."
    )
    expert_parallel: f.Count | None = key(
        None, "The expert-parallel size: how many workers divide the routed experts of a mixture among them."
    )
    sampler_devices: int | None = key(
        None,
        "The number of devices that only sample. With 0, each worker alternates between sampling and learning.",
        ge=0,
    )
    sampler_parallel: f.Count | None = key(None, "The tensor-parallel size of each vLLM engine.")
    ray_address: f.Server | None = key(None, "The Ray cluster to join: `auto`, or its head node as `HOST:PORT`.")
    collective_backend: Literal["nccl", "xccl", "gloo"] | None = key(
        None, "The `torch.distributed` backend for GPU tensors. The default is the GPU vendor's library."
    )
    collective_timeout_minutes: float | None = key(
        None, "How long a worker waits for the others before the run restarts. The default is 10.", gt=0
    )
    node_wait_minutes: float | None = key(
        None,
        "How long to [wait for a cluster's devices](cluster.md#waiting-for-nodes), at the start and after a node is "
        "lost. The default is `collective_timeout_minutes`.",
        ge=0,
    )

    @field_validator("offload", mode="plain")
    @classmethod
    def _parse_offload(cls, value: Any) -> Any:
        if isinstance(value := infer_types(value), bool):
            return value
        names = [name.strip() for item in f.as_list(value) for name in str(item).split(",")]
        for name in names:
            if name not in (*_OFFLOADABLE, "none"):
                raise invalid(f"cannot be {name}.", did_you_mean(name, (*_OFFLOADABLE, "true", "false")))
        return tuple(part for part in _OFFLOADABLE if part in names) or False

    def offloaded_parts(self) -> tuple[str, ...] | None:
        """Return the parts that `offload` names, or None if the planner chooses."""
        if isinstance(self.offload, bool):
            return _OFFLOADABLE if self.offload else ()
        return self.offload
