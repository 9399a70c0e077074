"""One request on its way to a completion."""

import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from trimtab.core.errors import TrimtabError, not_finite_advice
from trimtab.core.records import Completion, FinishReason, GenerationRequest
from trimtab.models.packing import with_image_hashes


@dataclass(frozen=True)
class StopCriteria:
    end_ids: Collection[int]
    decode: Callable[[Sequence[int]], str]
    """For finding stop strings. What it gives is never encoded again."""


class SequenceState:
    def __init__(self, request: GenerationRequest, endings: StopCriteria) -> None:
        self.request, self._endings = request, endings
        self.keys = with_image_hashes(request.prompt, request.images)
        self.prefix_key = self.keys[:-1].tobytes()
        self.ids: list[int] = []
        self.finish_reason: FinishReason | None = None
        self._logprobs: list[float] = []
        self._entropies: list[float] = []
        self._noise = np.random.default_rng(np.random.SeedSequence(request.rng_key[0], spawn_key=request.rng_key[1:]))
        self.uniform = self._noise.random()
        """Decides the next token."""

    @property
    def last_token(self) -> int:
        return self.ids[-1] if self.ids else int(self.request.prompt[-1])

    def append_token(self, token: float, logprob: float, entropy: float, *, dtype: str) -> None:
        """Take one row of `draw`. `dtype` is what the model computes in."""
        if math.isnan(logprob):
            raise TrimtabError(
                f"The model's output is not a number, so nothing can be sampled. {not_finite_advice(dtype)}"
            )
        self.ids.append(int(token))
        self._logprobs.append(logprob)
        self._entropies.append(entropy)
        self.uniform = self._noise.random()
        if self.ids[-1] in self._endings.end_ids or self._has_stop_string():
            self.finish_reason = "stop"
        elif len(self.ids) == self.request.sampling_params.max_new_tokens:
            self.finish_reason = "length"

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        logprobs, entropies = (np.array(values, dtype=np.float32) for values in (self._logprobs, self._entropies))
        return Completion(np.array(self.ids, dtype=np.int64), logprobs, entropies, self.finish_reason)

    def _has_stop_string(self) -> bool:
        if not (stop := self.request.sampling_params.stop):
            return False
        # A token is a byte at least. One more guards the first, whose leading space a decoder may strip.
        tail = self._endings.decode(self.ids[-max(len(string.encode()) for string in stop) - 1 :])
        return any(string in tail for string in stop)


class Engine(Protocol):
    def refresh(self) -> None:
        """Take up the policy's present weights."""

    def step(self, waiting: deque[SequenceState]) -> list[SequenceState]:
        """Admit what fits, make some progress, and give what has finished."""

    @property
    def is_running(self) -> bool:
        """Whether any generation has begun and not finished."""

    def end_episode(self, episode: tuple[int, ...]) -> None: ...

    def release(self) -> None:
        """Forget all work in progress, and free the memory."""
