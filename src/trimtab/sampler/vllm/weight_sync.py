"""The weight sync to vLLM: a whole model through its weight transfer interface, or an adapter as a peft folder.

`add` takes the learner's weights in any number of calls, and `finish` makes vLLM use them.
"""

import shutil
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from peft.tuners.lora import LoraLayer, ParamWrapper
from safetensors.torch import save_file
from torch import Tensor
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion

from trimtab.core.errors import InputError
from trimtab.models.experts import find_experts
from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import open_tensors
from trimtab.sampler.vllm.bucket_buffer import BucketBuffer
from trimtab.sampler.vllm.checks import LORA_RANKS, TRANSFER_BUCKET_BYTES, largest_lora_rank
from trimtab.sampler.vllm.client import VllmClient


class AdapterSync:
    """Sends a LoRA adapter, which vLLM keeps apart from the base. Merging it in 16 bits would round most of it away.

    vLLM takes an adapter only from a folder. Its weight transfer interface is for the base model's weights.
    """

    sleep_level = 1
    """vLLM moves the base weights to host memory while it sleeps, since they never change."""

    def __init__(self, skeleton: Any) -> None:
        self._config = skeleton.peft_config["default"]
        self._expected = _trainable_names(skeleton)
        self._tensors: dict[str, Tensor] = {}
        rank = largest_lora_rank(self._config.r, self._config.rank_pattern)
        max_lora_rank = min(allowed for allowed in LORA_RANKS if allowed >= rank)
        self.engine_args: dict[str, Any] = {"enable_lora": True, "max_lora_rank": max_lora_rank}
        if find_experts(skeleton):
            self.engine_args |= _mixture_args(skeleton)

    def add(self, weights: Mapping[str, Tensor], client: VllmClient) -> None:
        self._tensors |= {name: _copy_to_cpu(tensor) for name, tensor in weights.items()}

    def finish(self, client: VllmClient) -> None:
        _check_complete(self._expected, self._tensors)
        folder = client.folder / "adapter"
        shutil.rmtree(folder, ignore_errors=True)
        self._config.save_pretrained(folder)
        tensors = {name.replace(".default.", "."): tensor for name, tensor in self._tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        client.call("load_adapter", str(folder))
        self.reset()

    def reset(self) -> None:
        self._tensors = {}


class FullSync:
    """Sends all the weights in buckets, from device to device, through a buffer that vLLM's ranks map."""

    sleep_level = 2
    """vLLM drops the weights while it sleeps, since they would be out of date when it wakes."""

    def __init__(self, skeleton: Any, files: ModelFiles, buffer: BucketBuffer) -> None:
        self._skeleton, self._buffer = skeleton, buffer
        self._stored = open_tensors(files.weight_files())
        self._stored_with = _stored_together(skeleton)
        self.engine_args: dict[str, Any] = {"weight_transfer_config": {"backend": buffer.backend}}
        self.reset()

    def add(self, weights: Mapping[str, Tensor], client: VllmClient) -> None:
        """Send the weights before returning, since the caller may reuse their memory."""
        if not self._received:
            client.call("start_weight_update")
        self._received.update(weights)
        bucket: dict[str, Tensor] = {}
        size = 0
        for name, tensor in weights.items():
            self._waiting[name] = tensor.detach()
            if not all(member in self._waiting for member in self._stored_with[name]):
                continue
            group = {member: self._waiting.pop(member) for member in self._stored_with[name]}
            group_size = sum(member.nbytes for member in group.values())
            if size + group_size > TRANSFER_BUCKET_BYTES:
                self._send(revert_weight_conversion(self._skeleton, bucket), client)
                bucket, size = {}, 0
            bucket |= group
            size += group_size
        # vLLM loads a checkpoint's format, which has a tensor for each expert, for one.
        self._send(revert_weight_conversion(self._skeleton, bucket), client)
        self._waiting |= {name: tensor.clone() for name, tensor in self._waiting.items() if name in weights}

    def finish(self, client: VllmClient) -> None:
        _check_complete(set(self._stored_with), self._received)
        self._send(self._buffers(), client)
        client.call("finish_weight_update")
        self.reset()

    def reset(self) -> None:
        self._received: set[str] = set()
        self._waiting: dict[str, Tensor] = {}
        self._buffer.release()

    def _send(self, tensors: Mapping[str, Tensor], client: VllmClient) -> None:
        if tensors:
            client.call("update_weights", self._buffer.pack(tensors))

    def _buffers(self) -> dict[str, Tensor]:
        """Read the stored buffers. vLLM holds some as parameters, such as a router's bias, and drops those in sleep."""
        keys = revert_weight_conversion(self._skeleton, dict(self._skeleton.named_buffers()))
        return {key: self._stored[key]() for key in keys if key in self._stored}


def _mixture_args(skeleton: Any) -> dict[str, Any]:
    """Return vLLM's options for an adapter on a mixture of experts."""
    layers = {name: layer for name, layer in skeleton.named_modules() if isinstance(layer, LoraLayer)}
    on_stacks = {name: layer for name, layer in layers.items() if isinstance(layer, ParamWrapper)}
    if not on_stacks:  # Otherwise vLLM would keep an adapter of zeros for every expert, and multiply by it.
        return {"lora_target_modules": sorted({name.rpartition(".")[2] for name in layers})}
    # peft nests one wrapper in another for the two stacks, and vLLM tells them apart by that alone.
    for name in on_stacks:
        outer = name.removesuffix(".base_layer")
        pair = [getattr(on_stacks.get(key), "parameter_name", None) for key in (f"{outer}.base_layer", outer)]
        if pair != ["gate_up_proj", "down_proj"]:
            problem = f"vLLM takes an adapter on routed experts only on both gate_up_proj and down_proj ({outer})."
            remedy = "Name both in tuning.targets, set tuning.expert_rank to 0, or set sampling.engine to builtin."
            raise InputError(problem, key="tuning.expert_rank", remedy=remedy)
    rank = max(layer.r["default"] for layer in on_stacks.values())
    return {"enable_mixed_moe_lora_format": True, "max_expert_lora_rank": rank}


def _stored_together(skeleton: Any) -> dict[str, list[str]]:
    """Return for each trainable weight those that must share its bucket, since a checkpoint may have them as one."""
    conversions = get_model_conversion_mapping(skeleton, add_legacy=False)
    joins_weights = any(len(conversion.target_patterns) > 1 for conversion in conversions)
    groups = defaultdict(list)
    for name in sorted(_trainable_names(skeleton)):
        parent = name.rsplit(".", 2)[0]
        is_in_layer = any(part.isdigit() for part in parent.split("."))
        groups[parent if joins_weights and is_in_layer else name].append(name)
    return {name: group for group in groups.values() for name in group}


def _trainable_names(skeleton: Any) -> set[str]:
    return {name for name, parameter in skeleton.named_parameters() if parameter.requires_grad}


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """Always copy, since the caller may reuse its buffer, and the learner changes its weights in place."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def _check_complete(expected: set[str], received: Iterable[str]) -> None:
    if missing := expected.difference(received):
        raise RuntimeError(f"The sampler was not given {len(missing)} of its weights, such as {min(missing)}.")
