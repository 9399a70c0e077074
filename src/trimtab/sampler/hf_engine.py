"""Sampling for any model: transformers' own `generate` runs the model, and our draw picks the tokens."""

from collections import deque
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trimtab.core.records import GenerationRequest, ModelInput
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.devices import dtype_name
from trimtab.hardware.library_defaults import GENERATE_OPTIONS, pin_experts_kernel
from trimtab.models.policy import Policy
from trimtab.models.vision_encoder import stock_inputs
from trimtab.sampler.cache_shape import max_padded_batch_size
from trimtab.sampler.sampling import sample_tokens
from trimtab.sampler.sequence import SequenceState


class HFEngine:
    is_running = False

    def __init__(self, policy: Policy, settings: SamplerSettings) -> None:
        self._model, self._settings = policy.model, settings
        pin_experts_kernel(self._model)

    def refresh(self) -> None:
        """It runs the policy's own weights."""

    def release(self) -> None:
        """It holds nothing between batches."""

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """Each turn computes its whole history."""

    @torch.no_grad()
    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        longest = max(len(g.request.prompt) + g.request.sampling_params.max_new_tokens for g in waiting)
        rows = max_padded_batch_size(longest, self._settings.parallel_episodes, self._settings.cache_tokens)
        batch = [waiting.popleft()]
        sampling_params = batch[0].request.sampling_params
        while waiting and len(batch) < rows and _can_share_batch(batch[0].request, waiting[0].request):
            batch.append(waiting.popleft())

        def choose(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = torch.tensor([generation.uniform for generation in batch], dtype=torch.float64)
            for generation, outcome in zip(
                batch, sample_tokens(logits.float(), uniforms, sampling_params).tolist(), strict=True
            ):
                if not generation.finish_reason:
                    generation.append_token(*outcome, dtype=dtype_name(self._model.dtype))
            tokens = torch.tensor([[generation.last_token] for generation in batch], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, 0.0)

        def finished(ids: Tensor, *_: object, **__: object) -> Tensor:
            return torch.tensor([generation.finish_reason is not None for generation in batch], device=ids.device)

        # The model's own settings, such as a repetition penalty, would fill in whatever is not passed.
        own_settings, self._model.generation_config = self._model.generation_config, GenerationConfig()
        try:
            with self._inputs([generation.request for generation in batch]) as inputs:
                self._model.generate(
                    **inputs,
                    max_new_tokens=sampling_params.max_new_tokens,
                    use_cache=True,
                    logits_processor=LogitsProcessorList([choose]),
                    stopping_criteria=StoppingCriteriaList([finished]),
                    **GENERATE_OPTIONS,
                )
        finally:
            self._model.generation_config = own_settings
        return batch

    def _inputs(self, requests: Sequence[GenerationRequest]) -> AbstractContextManager[dict[str, Tensor]]:
        """The prompts, padded on the left. A prompt with images is alone in its batch."""
        if images := requests[0].images:
            return stock_inputs(self._model, ModelInput(requests[0].prompt, images))
        prompts = [request.prompt for request in requests]
        width = max(map(len, prompts))
        ids = np.stack([np.pad(prompt, (width - len(prompt), 0), mode="edge") for prompt in prompts])
        mask = np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts])
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        return nullcontext({name: torch.from_numpy(array).to(self._model.device) for name, array in arrays.items()})


def _can_share_batch(first: GenerationRequest, other: GenerationRequest) -> bool:
    """The stock model would encode the images of every row at once, in memory that no plan counts."""
    return first.sampling_params == other.sampling_params and not (first.images or other.images)
