"""The sampler that passes its requests to vLLM."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing, suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from trimtab.core.errors import TrimtabError
from trimtab.core.records import Completion, GenerationRequest
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.machine import Device
from trimtab.hardware.process import torch_index
from trimtab.models.cache_layout import read_cache_layout
from trimtab.models.files import ModelFiles
from trimtab.models.loading import tuned_skeleton
from trimtab.models.spec import ModelSpec
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.sequence import SequenceState, StopCriteria
from trimtab.sampler.vllm.bucket_buffer import BucketBuffer
from trimtab.sampler.vllm.checks import images_error
from trimtab.sampler.vllm.client import VllmClient
from trimtab.sampler.vllm.weight_sync import AdapterSync, FullSync

_SPARE_CACHE_TOKENS = 512
"""vLLM keeps one block of its KV cache empty, and rounds each sequence up to whole blocks."""


class VllmSampler:
    """One vLLM engine, which starts asleep. It implements `core.protocols.Sampler`."""

    def __init__(
        self,
        files: ModelFiles,
        spec: ModelSpec,
        tuning: TuningConfig,
        stop_criteria: StopCriteria,
        settings: SamplerSettings,
        *,
        longest: int,
        devices: Sequence[Device | None] = (),
    ) -> None:
        """The engine is tensor parallel over `devices`, in which None stands for the CPU."""
        files.fetch_weights()
        self._stop_criteria, self._dtype = stop_criteria, tuning.dtype
        skeleton = tuned_skeleton(files, spec, tuning)
        gpus = [device for device in devices if device]
        self._sync: FullSync | AdapterSync
        if tuning.method == "full":
            buffer = BucketBuffer([torch.device("cuda", torch_index(gpu)) for gpu in gpus])
            self._sync = FullSync(skeleton, files.root, buffer)
        else:
            self._sync = AdapterSync(skeleton)
        tp_size = len(devices) or 1
        cache_tokens = max(settings.cache_tokens or settings.parallel_episodes * longest, longest) + _SPARE_CACHE_TOKENS
        engine_args = self._sync.engine_args | {
            "model": str(files.root.folder),
            "trust_remote_code": spec.trust_remote_code,
            "dtype": tuning.dtype,
            "tensor_parallel_size": tp_size,
            "max_model_len": longest,
            "max_num_seqs": settings.parallel_episodes,
            "max_num_batched_tokens": max(settings.micro_batch_tokens, settings.parallel_episodes),
            "kv_cache_memory_bytes": _cache_bytes(
                spec, tuning.dtype, tp_size, cache_tokens, settings.parallel_episodes
            ),
        }
        if tuning.method == "qlora":
            engine_args["quantization"] = "bitsandbytes"
        self._client = VllmClient(engine_args, [gpu.uuid or str(gpu.index) for gpu in gpus])
        self._is_asleep = self._is_synced = False
        self.sleep()

    async def generate(self, request: GenerationRequest) -> Completion:
        """Sample a completion. vLLM reports no entropy, so each token's is estimated as its −log p."""
        if request.images:
            raise images_error()
        if not self._is_synced:
            self._sync.finish(self._client)
            self._client.call("wake", "kv_cache")
            self._is_synced = True
        # Stop strings are found here, by the built-in sampler's rule, so vLLM needs no tokenizer.
        sequence = SequenceState(request, self._stop_criteria)
        async with aclosing(self._client.stream(request.prompt.tolist(), self._vllm_params(sequence))) as tokens:
            async for token, logprob in tokens:
                sequence.append_token(token, logprob, -logprob, dtype=self._dtype)
                if sequence.finish_reason:
                    return sequence.completion()
        raise TrimtabError(f"vLLM gave up a completion after {len(sequence.ids)} tokens.")

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """Do nothing, since vLLM's prefix cache evicts the least recently used blocks by itself."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """Receive a weight sync, whole or as the next bucket in the learner's order. The first request completes it."""
        assert not self._is_asleep, "Wake the sampler first."
        self._is_synced = False
        self._sync.add(weights, self._client)

    def sleep(self) -> None:
        self._is_synced = False
        if not self._is_asleep and self._client.is_alive:
            # A signal that stops the job may have ended vLLM first, and the learner must still save. `wake` would fail.
            with suppress(TrimtabError):
                self._client.call("sleep", self._sync.sleep_level)
        self._sync.reset()
        self._is_asleep = True

    def wake(self) -> None:
        """Wake only the weights. The KV cache wakes at the first request, to leave room for the weight sync."""
        self._client.call("wake", "weights")
        self._is_asleep = False

    def close(self) -> None:
        self._client.close()
        self._sync.reset()

    def _vllm_params(self, sequence: SequenceState) -> dict[str, Any]:
        params = sequence.request.sampling_params
        return {
            "max_tokens": params.max_new_tokens,
            # `TemperatureProcessor` divides the logits, so vLLM's own temperature only says whether to be greedy.
            "temperature": float(params.temperature > 0),
            "extra_args": {"temperature": params.temperature or 1.0},
            "top_p": params.top_p,
            "top_k": params.top_k,
            "min_p": params.min_p,
            "seed": int(sequence.seed.generate_state(1, np.uint64)[0]) >> 1,
            "stop_token_ids": sorted(self._stop_criteria.end_ids),
        }


def _cache_bytes(spec: ModelSpec, dtype: str, tp_size: int, tokens: int, sequences: int) -> int:
    """Return the size of the cache on each device. With fewer KV heads than devices, each head is replicated."""
    layout, itemsize = read_cache_layout(spec.text_config), 4 if dtype == "float32" else 2
    # In a hybrid model a block of keys and values is as large as a recurrent state, and may be nearly empty.
    states = 2 * sequences * layout.bytes_per_sequence(itemsize) // tp_size
    return states + tokens * layout.bytes_per_token(itemsize) // min(tp_size, layout.kv_heads)
