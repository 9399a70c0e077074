"""The weight sync from the learner to vLLM, through files: an adapter as a peft folder, or a whole model in buckets.

`add` takes the learner's weights in any number of calls, and `finish` makes vLLM use them.
"""

import shutil
from collections.abc import Iterable, Mapping
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trimtab.core.errors import InputError
from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import open_tensors
from trimtab.sampler.vllm.checks import LORA_RANKS, largest_lora_rank
from trimtab.sampler.vllm.client import VllmClient

BUCKET_BYTES = 512 << 20


class AdapterSync:
    """Sends a LoRA adapter, which vLLM keeps apart from the base. Merging it in 16 bits would round most of it away."""

    sleep_level = 1
    """vLLM moves the base weights to host memory while it sleeps, since they never change."""

    def __init__(self, skeleton: Any) -> None:
        self._config = skeleton.peft_config["default"]
        if self._config.target_parameters:  # `check_tuning` cannot see this in every config.json.
            problem = "trimtab does not send vLLM an adapter on routed experts."
            raise InputError(
                problem, key="tuning.expert_rank", remedy="Set it to 0, or set sampling.engine to builtin."
            )
        self._expected = _trainable_names(skeleton)
        self._tensors: dict[str, Tensor] = {}
        rank = largest_lora_rank(self._config.r, self._config.rank_pattern)
        max_lora_rank = min(allowed for allowed in LORA_RANKS if allowed >= rank)
        self.engine_args: dict[str, Any] = {"enable_lora": True, "max_lora_rank": max_lora_rank}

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
    """Sends all the weights. Each bucket is a file that every rank of vLLM maps, to read only its own slices."""

    sleep_level = 2
    """vLLM drops the weights while it sleeps, since they would be out of date when it wakes."""

    def __init__(self, skeleton: Any, files: ModelFiles) -> None:
        self._skeleton = skeleton
        self._stored = open_tensors(files.weight_files())
        self._expected = _trainable_names(skeleton)
        self.engine_args: dict[str, Any] = {}
        self._last_parent = ""
        self.reset()

    def add(self, weights: Mapping[str, Tensor], client: VllmClient) -> None:
        if not self._received:
            client.call("begin_weights")
        for name, tensor in weights.items():
            # Sibling layers stay in one bucket, since a checkpoint may store them as one tensor.
            parent = name.rsplit(".", 2)[0]
            if self._bucket_bytes >= BUCKET_BYTES and parent != self._last_parent:
                _send_bucket(self._take_bucket(), client)
            self._last_parent = parent
            self._bucket[name] = _copy_to_cpu(tensor)
            self._bucket_bytes += tensor.nbytes
            self._received.add(name)

    def finish(self, client: VllmClient) -> None:
        _check_complete(self._expected, self._received)
        _send_bucket(self._take_bucket() | self._buffers(), client)
        client.call("end_weights")
        self.reset()

    def reset(self) -> None:
        self._received: set[str] = set()
        self._bucket: dict[str, Tensor] = {}
        self._bucket_bytes = 0

    def _take_bucket(self) -> dict[str, Tensor]:
        """Return the bucket in a checkpoint's format, which is what vLLM loads. That splits fused experts, for one."""
        bucket = self._bucket
        self._bucket, self._bucket_bytes = {}, 0
        return revert_weight_conversion(self._skeleton, bucket)

    def _buffers(self) -> dict[str, Tensor]:
        """Read the stored buffers. vLLM holds some as parameters, such as a router's bias, and drops those in sleep."""
        keys = revert_weight_conversion(self._skeleton, dict(self._skeleton.named_buffers()))
        return {key: self._stored[key]() for key in keys if key in self._stored}


def _send_bucket(tensors: Mapping[str, Tensor], client: VllmClient) -> None:
    path = client.folder / "bucket.safetensors"
    save_file({key: _with_own_storage(tensor) for key, tensor in tensors.items()}, path)
    client.call("load_bucket", str(path))
    path.unlink()


def _trainable_names(skeleton: Any) -> set[str]:
    return {name for name, parameter in skeleton.named_parameters() if parameter.requires_grad}


def _copy_to_cpu(tensor: Tensor) -> Tensor:
    """Always copy, since the caller may reuse its buffer, and the learner changes its weights in place."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def _with_own_storage(tensor: Tensor) -> Tensor:
    """Clone a view, since safetensors refuses tensors that share a storage."""
    return (tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()).contiguous()


def _check_complete(expected: set[str], received: Iterable[str]) -> None:
    if missing := expected.difference(received):
        raise RuntimeError(f"The sampler was not given {len(missing)} of its weights, such as {min(missing)}.")
