"""The seams. The loop knows its parts only through these."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from trimtab.core.records import (
    Batch,
    Completion,
    Floats,
    GenerationRequest,
    Message,
    Prompt,
    Reply,
    Row,
    Sample,
    StepReport,
    TokenValues,
    UpdateResult,
)

if TYPE_CHECKING:
    from torch import Tensor


PendingWrite = Callable[[], None]
"""Waits until files that are being written elsewhere are on the disk. Any thread may call it."""


class Resumable(Protocol):
    """Keeps its state in its own files inside a checkpoint's folder."""

    def save(self, folder: Path) -> PendingWrite | None:
        """The state may change as soon as this returns, whether or not the files are written."""

    def load(self, folder: Path) -> None: ...


@dataclass(frozen=True, kw_only=True)
class LossInputs(TokenValues["Tensor"]):
    """The token values of a micro-batch's samples, end to end, with what the learner adds."""

    sequence_ids: Tensor
    """The index of each token's sample within the micro-batch."""
    entropy: Tensor | None = None
    """With its gradient. It is set if `LearnerConfig.entropy` is."""


class Loss(Protocol):
    def __call__(self, outputs: Tensor, inputs: LossInputs) -> tuple[Tensor, dict[str, Tensor]]:
        """One micro-batch's share of the update's loss, and statistics for each token.

        All tensors are [tokens] and hold only tokens under the loss mask. `outputs` are log-probabilities, or a
        critic's values. The shares are summed, so the loss divides by the whole update's size itself.
        """


class Learner(Resumable, Protocol):
    @property
    def updates(self) -> int:
        """How many optimizer updates have begun since this learner was made."""

    def score(self, samples: Sequence[Sample], *, reference: bool = False) -> list[Floats]:
        """Log-probabilities or values, 0 outside the loss mask, under the current or the starting weights."""

    def step(self, samples: Sequence[Sample], loss: Loss) -> UpdateResult:
        """One optimizer update on one mini-batch."""

    def set_weights(self, weights: Mapping[str, Callable[[], Tensor]]) -> None:
        """Set all that training changes. Raises ValueError with the name of one that is missing or of another shape."""

    def export(self, folder: Path) -> None:
        """Write the model as transformers or peft loads it."""

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


class Teacher(Protocol):
    def score(self, samples: Sequence[Sample], *, temperature: float | None = None) -> list[Floats]:
        """The log-probabilities of the learned tokens, by default at training's temperature."""


@dataclass(frozen=True)
class Learners:
    policy: Learner
    critic: Learner | None = None
    teacher: Teacher | None = None

    @property
    def trained(self) -> list[Learner]:
        return [self.policy, self.critic] if self.critic else [self.policy]


class Sampler(Protocol):
    async def generate(self, request: GenerationRequest) -> Completion: ...

    def end_episode(self, episode: tuple[int, ...]) -> None:
        """The episode is over, so its cache is of no more use."""

    def load_weights(self, weights: Mapping[str, Tensor]) -> None: ...

    def sleep(self) -> None: ...

    def wake(self) -> None: ...


class Placement(Protocol):
    """Where the learners and samplers run, and how they share devices: in this process, or on Ray workers."""

    @property
    def learners(self) -> Learners: ...

    def sampling(self) -> AbstractContextManager[Sampler]:
        """Wake the samplers until the block ends. Learners on the same devices sleep meanwhile."""

    def sync_weights(self) -> None:
        """Give the samplers the policy's current weights. Call it first in each `sampling` block."""

    def overlapping(self) -> AbstractContextManager[bool]:
        """Yield whether the learners can update during `sampling`, because the samplers have devices of their own.

        If so, the samplers get the current weights now and keep them: `sync_weights` does nothing in the block.
        """

    def close(self) -> None: ...


class Algorithm(Resumable, Protocol):
    def update(self, batch: Batch, learners: Learners) -> StepReport: ...


class Env(Protocol):
    """One episode: each gets an instance of its own. It speaks messages, and never sees a token."""

    tools: Sequence[Any] = ()
    """What the model may call, read after `reset`: typed functions or methods, or JSON schemas that `step` answers."""

    async def reset(self, row: Row) -> Prompt:
        """The first prompt, as text or messages."""

    async def step(self, message: Message) -> Reply:
        """Answer a message of the model's that no function or server has answered."""
        return Reply(done=True)

    async def close(self) -> None:
        """Called last, however the episode ended."""
        return
