"""The learner's weights on their way into vLLM: an adapter as peft's folder, or a whole model in buckets."""

import shutil
from collections.abc import Iterable, Mapping
from typing import Any

from safetensors.torch import save_file
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from trimtab.models.files import ModelFiles
from trimtab.models.safetensors_io import open_tensors
from trimtab.sampler.vllm.checks import RANKS, largest_rank
from trimtab.sampler.vllm.client import VllmClient

BUCKET_BYTES = 512 << 20


class AdapterSync:
    """vLLM keeps the adapter apart from the base. Merged in 16 bits, most of it would be rounded away."""

    sleep_level = 1
    """The base never changes, so it waits in host memory."""

    def __init__(self, skeleton: Any) -> None:
        self._config = config = skeleton.peft_config["default"]
        self._names = _trained(skeleton)
        self._tensors: dict[str, Tensor] = {}
        rank = largest_rank(config.r, config.rank_pattern)
        self.options: dict[str, Any] = {"enable_lora": True, "max_lora_rank": min(r for r in RANKS if r >= rank)}

    def add(self, weights: Mapping[str, Tensor], engine: VllmClient) -> None:
        self._tensors |= {name: _copy(tensor) for name, tensor in weights.items()}

    def finish(self, engine: VllmClient) -> None:
        _assert_complete(self._names, self._tensors)
        folder = engine.folder / "adapter"
        shutil.rmtree(folder, ignore_errors=True)
        self._config.save_pretrained(folder)
        tensors = {name.replace(".default.", "."): tensor for name, tensor in self._tensors.items()}
        save_file(tensors, folder / "adapter_model.safetensors")
        engine.call("load_adapter", str(folder))
        self.reset()

    def reset(self) -> None:
        self._tensors = {}


class FullSync:
    """Each bucket is a file that every rank of the engine maps, so that it reads only its own slices."""

    sleep_level = 2
    """The weights are dropped: they would be out of date on waking."""
    _family: str

    def __init__(self, skeleton: Any, files: ModelFiles) -> None:
        self._skeleton, self._stored = skeleton, open_tensors(files.weight_files())
        self._names = _trained(skeleton)
        self.options: dict[str, Any] = {}
        self.reset()

    def add(self, weights: Mapping[str, Tensor], engine: VllmClient) -> None:
        if not self._seen:
            engine.call("begin_weights")
        for name, tensor in weights.items():
            # Siblings stay together, since a checkpoint may store them as one tensor.
            family = name.rsplit(".", 2)[0]
            if self._bytes >= BUCKET_BYTES and family != self._family:
                self._send(self._taken(), engine)
            self._bucket[name], self._family = _copy(tensor), family
            self._bytes += tensor.nbytes
            self._seen.add(name)

    def finish(self, engine: VllmClient) -> None:
        _assert_complete(self._names, self._seen)
        self._send(self._taken() | self._buffers(), engine)
        engine.call("end_weights")
        self.reset()

    def reset(self) -> None:
        self._seen: set[str] = set()
        self._bucket: dict[str, Tensor] = {}
        self._bytes, self._family = 0, ""

    def _taken(self) -> dict[str, Tensor]:
        """The bucket as a checkpoint would hold it, which is what vLLM loads. Experts, for one, are split again."""
        bucket, self._bucket, self._bytes = self._bucket, {}, 0
        return revert_weight_conversion(self._skeleton, bucket)

    def _buffers(self) -> dict[str, Tensor]:
        """Training leaves them alone, but vLLM holds some as parameters, such as a router's bias, and drops those."""
        keys = revert_weight_conversion(self._skeleton, dict(self._skeleton.named_buffers()))
        return {key: self._stored[key]() for key in keys if key in self._stored}

    def _send(self, tensors: dict[str, Tensor], engine: VllmClient) -> None:
        path = engine.folder / "bucket.safetensors"
        save_file({key: _alone(tensor) for key, tensor in tensors.items()}, path)
        engine.call("load_bucket", str(path))
        path.unlink()


def _trained(skeleton: Any) -> set[str]:
    return {name for name, parameter in skeleton.named_parameters() if parameter.requires_grad}


def _copy(tensor: Tensor) -> Tensor:
    """The caller may reuse its buffer, and the learner changes its weights in place."""
    return tensor.detach().to("cpu", copy=True).contiguous()


def _alone(tensor: Tensor) -> Tensor:
    """safetensors refuses views of one storage."""
    return (tensor if tensor.nbytes == tensor.untyped_storage().nbytes() else tensor.clone()).contiguous()


def _assert_complete(wanted: set[str], given: Iterable[str]) -> None:
    missing = wanted.difference(given)
    assert not missing, f"The sampler was not given {len(missing)} of its weights, such as {min(missing)}."
