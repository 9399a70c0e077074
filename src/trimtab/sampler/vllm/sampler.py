"""vLLM as the sampler. It runs in a process of its own, and only token ids, numbers and weights cross over."""

from collections.abc import Mapping, Sequence
from contextlib import aclosing
from typing import Any

import numpy as np
from torch import Tensor

from trimtab.core.errors import TrimtabError
from trimtab.core.records import Completion, GenerationRequest
from trimtab.core.settings import SamplerSettings
from trimtab.models.files import ModelFiles
from trimtab.models.loading import tuned_skeleton
from trimtab.models.spec import ModelSpec, kv_cache_dims
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler.sequence import SequenceState, StopCriteria
from trimtab.sampler.vllm.checks import images_error
from trimtab.sampler.vllm.client import VllmClient
from trimtab.sampler.vllm.weight_sync import AdapterSync, FullSync

_SPARE_TOKENS = 512
"""vLLM keeps one block of its cache empty, and rounds a sequence up to whole blocks."""


class VllmSampler:
    def __init__(
        self,
        files: ModelFiles,
        spec: ModelSpec,
        tuning: TuningConfig,
        endings: StopCriteria,
        settings: SamplerSettings,
        *,
        longest: int,
        devices: Sequence[str] = (),
    ) -> None:
        """One engine over all `devices`, which are entries of CUDA_VISIBLE_DEVICES. It starts asleep."""
        files.fetch_weights()
        skeleton, spread = tuned_skeleton(files, spec, tuning), len(devices) or 1
        self._endings = endings
        self._dtype = tuning.dtype
        self._sync = FullSync(skeleton, files.root) if tuning.method == "full" else AdapterSync(skeleton)
        cache_tokens = max(settings.cache_tokens or settings.parallel_episodes * longest, longest) + _SPARE_TOKENS
        options = self._sync.options | {
            "model": str(files.root.folder),
            "trust_remote_code": spec.trust_remote_code,
            "dtype": tuning.dtype,
            "tensor_parallel_size": spread,
            "max_model_len": longest,
            "max_num_seqs": settings.parallel_episodes,
            "max_num_batched_tokens": max(settings.micro_batch_tokens, settings.parallel_episodes),
            "kv_cache_memory_bytes": cache_tokens * _token_bytes(spec, tuning.dtype, spread),
        }
        self._engine = VllmClient(options, devices)
        self._asleep, self._ready = False, False
        self.sleep()

    async def generate(self, request: GenerationRequest) -> Completion:
        """Each entropy is the token's surprise, whose mean over draws from the whole distribution is the entropy."""
        if request.images:
            raise images_error()
        if not self._ready:
            self._sync.finish(self._engine)
            self._engine.call("wake", "kv_cache")
            self._ready = True
        # Stop strings are found here, by the built-in sampler's rule, so vLLM needs no tokenizer.
        generation = SequenceState(request, self._endings)
        async with aclosing(self._engine.stream(request.prompt.tolist(), self._settings(request))) as drawn:
            async for token, logprob in drawn:
                generation.append_token(token, logprob, -logprob, dtype=self._dtype)
                if generation.finish_reason:
                    return generation.completion()
        raise TrimtabError(f"vLLM gave up a completion after {len(generation.ids)} tokens.")

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """vLLM finds shared prefixes by their tokens, and drops the least recently used."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None:
        """All of them, or the next part in the learner's order. The first request ends the update."""
        assert not self._asleep, "Wake the sampler first."
        self._ready = False
        self._sync.add(weights, self._engine)

    def sleep(self) -> None:
        self._ready = False
        if not self._asleep and self._engine.is_alive:
            self._engine.call("sleep", self._sync.sleep_level)
        self._sync.reset()
        self._asleep = True

    def wake(self) -> None:
        """The cache wakes at the first request, which leaves its room to the weights on their way in."""
        self._engine.call("wake", "weights")
        self._asleep = False

    def close(self) -> None:
        self._engine.close()

    def _settings(self, request: GenerationRequest) -> dict[str, Any]:
        sampling_params = request.sampling_params
        noise = np.random.SeedSequence(request.rng_key[0], spawn_key=request.rng_key[1:])
        return {
            "max_tokens": sampling_params.max_new_tokens,
            # `Tempering` divides the logits, so vLLM's own temperature only says whether to draw at all.
            "temperature": float(sampling_params.temperature > 0),
            "extra_args": {"temperature": sampling_params.temperature or 1.0},
            "top_p": sampling_params.top_p,
            "top_k": sampling_params.top_k,
            "min_p": sampling_params.min_p,
            "seed": int(noise.generate_state(1, np.uint64)[0]) >> 1,
            "stop_token_ids": sorted(self._endings.end_ids),
        }


def _token_bytes(spec: ModelSpec, dtype: str, spread: int) -> int:
    """Of one device's cache. Where devices outnumber the key heads, each keeps a copy of one."""
    layers, key_heads, head_size = kv_cache_dims(spec.text_config)
    return layers * 2 * max(1, key_heads // spread) * head_size * (4 if dtype == "float32" else 2)
