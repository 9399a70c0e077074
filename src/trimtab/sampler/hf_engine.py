"""The slow path, for any model: transformers' `generate` runs the model, and `sample_tokens` picks the tokens."""

from collections import deque
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from trimtab.core.patching import replaced_attribute
from trimtab.core.records import GenerationRequest, ModelInput
from trimtab.core.settings import SamplerSettings
from trimtab.hardware.devices import dtype_name
from trimtab.hardware.library_defaults import GENERATE_OPTIONS, pin_experts_kernel
from trimtab.models.policy import Policy
from trimtab.models.vision_encoder import stock_inputs
from trimtab.sampler.cache_shape import max_padded_batch_size
from trimtab.sampler.sampling import sample_mixed
from trimtab.sampler.sequence import SequenceState


class HFEngine:
    """An engine that generates one padded batch to its end per step, in a KV cache that transformers allocates."""

    is_running = False

    def __init__(self, policy: Policy, settings: SamplerSettings) -> None:
        self._model, self._settings = policy.model, settings
        pin_experts_kernel(self._model)

    def refresh(self) -> None:
        """Do nothing, since the engine runs the policy's own weights."""

    def release(self) -> None:
        """Do nothing, since the engine holds nothing between batches."""

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """Do nothing, since each turn computes its whole history."""

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        batch = self._take_batch(waiting)
        self._generate(batch, batch[0].request.sampling_params.max_new_tokens)
        return batch

    @torch.no_grad()
    def _generate(self, batch: list[SequenceState], max_steps: int, pause: Callable[[], bool] = lambda: False) -> None:
        """Add up to `max_steps` tokens to each sequence. `pause` is called after each step, and can end the batch."""
        params = [sequence.request.sampling_params for sequence in batch]

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            uniforms = torch.tensor([sequence.uniform for sequence in batch], dtype=torch.float64)
            for sequence, sampled in zip(batch, sample_mixed(logits.float(), uniforms, params).tolist(), strict=True):
                if not sequence.finish_reason:
                    sequence.append_token(*sampled, dtype=dtype_name(self._model.dtype))
            tokens = torch.tensor([[sequence.last_token] for sequence in batch], device=logits.device)
            return torch.full_like(logits, -torch.inf).scatter_(-1, tokens, 0.0)

        def is_finished(ids: Tensor, *_: object, **__: object) -> Tensor:
            is_paused = pause()
            return torch.tensor([is_paused or bool(sequence.finish_reason) for sequence in batch], device=ids.device)

        with (
            # The model's own settings, such as a repetition penalty, would fill in whatever is not passed.
            replaced_attribute(self._model, "generation_config", GenerationConfig()),
            self._inputs(batch) as inputs,
        ):
            self._model.generate(
                **inputs,
                max_new_tokens=max_steps,
                use_cache=True,
                logits_processor=LogitsProcessorList([force_sampled_tokens]),
                stopping_criteria=StoppingCriteriaList([is_finished]),
                **GENERATE_OPTIONS,
            )

    def _take_batch(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        max_len = max(len(s.request.prompt) + s.request.sampling_params.max_new_tokens for s in waiting)
        batch_size = max_padded_batch_size(max_len, self._settings.parallel_episodes, self._settings.cache_tokens)
        batch = [waiting.popleft()]
        while waiting and len(batch) < batch_size and _can_share_batch(batch[0].request, waiting[0].request):
            batch.append(waiting.popleft())
        return batch

    def _inputs(self, batch: Sequence[SequenceState]) -> AbstractContextManager[dict[str, Tensor]]:
        """Pad the prompts on the left. A prompt with images is alone in its batch."""
        if images := batch[0].request.images:
            return stock_inputs(self._model, ModelInput(batch[0].prompt, images))
        prompts = [sequence.prompt for sequence in batch]
        width = max(map(len, prompts))
        ids = np.stack([np.pad(prompt, (width - len(prompt), 0), mode="edge") for prompt in prompts])
        mask = np.stack([np.arange(width) >= width - len(prompt) for prompt in prompts])
        arrays = {"input_ids": ids, "attention_mask": mask.astype(np.int64)}
        return nullcontext({name: torch.from_numpy(array).to(self._model.device) for name, array in arrays.items()})


def _can_share_batch(first: GenerationRequest, other: GenerationRequest) -> bool:
    # The stock model would encode the images of a whole batch at once, in memory that no plan counts.
    return first.sampling_params == other.sampling_params and not (first.images or other.images)
