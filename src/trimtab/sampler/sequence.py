"""The state of one generation request: its tokens so far, its random numbers, and when it stops."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from trimtab.core.errors import TrimtabError, not_finite_advice
from trimtab.core.records import Completion, ExpertChoices, FinishReason, GenerationRequest, Ids, SampledToken
from trimtab.models.packing import with_image_hashes


@dataclass(frozen=True)
class StopCriteria:
    """What a sampler needs from the tokenizer to tell that a completion has ended."""

    end_ids: Collection[int]
    decode: Callable[[Sequence[int]], str]
    """It is used only to find stop strings. Its text is never tokenized again."""


class SequenceState:
    """A request with the tokens that have been sampled for it."""

    def __init__(self, request: GenerationRequest, stop_criteria: StopCriteria) -> None:
        self.request, self._stop_criteria = request, stop_criteria
        self._set_prompt(request.prompt)
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._logprobs: list[float] = []
        self._entropies: list[float] = []
        self.experts: list[ExpertChoices] = []
        """For each sampled token, [layers, top_k]. It stays empty unless the learner will replay the routing."""
        self.seed = np.random.SeedSequence(request.rng_key[0], spawn_key=request.rng_key[1:])
        self._rng = np.random.default_rng(self.seed)
        self._uniforms: list[float] = []
        self.num_in_flight = 0
        """The tokens that the device has been asked to sample, and that have not been read back."""

    def _set_prompt(self, prompt: Ids) -> None:
        self.prompt = prompt
        """The request's prompt, and after a preemption also the tokens that had been sampled by then."""
        self.hashed_prompt = with_image_hashes(prompt, self.request.images)
        self.num_prefill_tokens = len(prompt) - 1
        """The prompt's last token is not prefilled. It is the input of the first decode step."""
        self.prefix_key = self.hashed_prompt[:-1].tobytes()

    def preempt(self) -> None:
        """Prepare to go on without the KV cache. The next prefill recomputes the tokens that have been sampled."""
        self._set_prompt(np.concatenate([self.request.prompt, np.array(self.ids, dtype=np.int64)]))
        self.num_in_flight = 0

    def abort(self) -> None:
        """End the sequence where it is. A token that is in flight will be dropped."""
        self.finish_reason, self.num_in_flight = "stop", 0

    @property
    def num_launched(self) -> int:
        return len(self.ids) + self.num_in_flight

    @property
    def tokens_left(self) -> int:
        """The most tokens that may still be launched."""
        return self.request.sampling_params.max_new_tokens - self.num_launched

    @property
    def uniform(self) -> float:
        """The random number that decides the token after those that have been launched."""
        while len(self._uniforms) <= self.num_launched:
            self._uniforms += self._rng.random(64).tolist()
        return self._uniforms[self.num_launched]

    @property
    def last_token(self) -> int:
        return self.ids[-1] if self.ids else int(self.request.prompt[-1])

    def append_token(self, token: float, logprob: float, entropy: float, *, dtype: str) -> None:
        """Add one result of `sample_tokens`. `dtype` is what the model computes in, for the advice in an error."""
        if math.isnan(logprob):
            problem = "The model's output is not a number, so nothing can be sampled."
            raise TrimtabError(problem, remedy=not_finite_advice(dtype))
        self.ids.append(int(token))
        self._logprobs.append(logprob)
        self._entropies.append(entropy)
        if self.ids[-1] in self._stop_criteria.end_ids or self._has_stop_string():
            self.finish_reason = "stop"
        elif len(self.ids) == self.request.sampling_params.max_new_tokens:
            self.finish_reason = "length"
        self.num_in_flight = 0 if self.finish_reason else max(0, self.num_in_flight - 1)

    def tokens_from(self, start: int) -> list[SampledToken]:
        last = len(self.ids) - 1
        return [
            SampledToken(self.ids[index], self._logprobs[index], self.finish_reason if index == last else None)
            for index in range(start, len(self.ids))
        ]

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        logprobs, entropies = (np.array(values, dtype=np.float32) for values in (self._logprobs, self._entropies))
        experts = np.stack(self.experts) if self.experts else None
        return Completion(np.array(self.ids, dtype=np.int64), logprobs, entropies, self.finish_reason, experts)

    def _has_stop_string(self) -> bool:
        if not (stop := self.request.sampling_params.stop):
            return False
        # Each token is at least one byte. One more token goes in front, since decoding may strip a leading space.
        tail = self._stop_criteria.decode(self.ids[-max(len(string.encode()) for string in stop) - 1 :])
        return any(string in tail for string in stop)
