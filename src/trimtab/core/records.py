"""What passes between the stages of a step: Task → Completion → Episode → Sample → Batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, TypeVar

import numpy as np
from numpy.typing import NDArray

Row = Mapping[str, Any]
Message = dict[str, Any]
Prompt = str | list[Message]
Ids = NDArray[np.int64]
Floats = NDArray[np.float32]
Metrics = dict[str, Any]
FinishReason = Literal["stop", "length"]

NO_LIMIT = 2**62
"""Stands for a limit on tokens that is not set, as for a model without a context length."""

ENV_REWARD = "env"
"""The name of what an environment gave, among an episode's rewards."""


@dataclass(frozen=True)
class Task:
    id: str
    prompt: Prompt
    """If it ends with an assistant's message, the model continues that message."""
    row: Row
    """The columns as the file has them."""
    roles: Row
    """The same values under the names of their roles, such as `prompt` and `answer`."""
    tools: list[Any] | None = None
    """The schemas of the tools that the row shows to the model."""
    template_args: Row = field(default_factory=dict)
    """The row's own variables for the chat template."""


@dataclass(frozen=True, eq=False)
class Image:
    """A picture within a sequence, ready for the vision tower."""

    digest: str
    """The same for the same `inputs`."""
    places: Ids
    """The positions of the tokens whose embeddings the tower supplies, rising."""
    inputs: Mapping[str, NDArray[Any]]
    """What the model's image processor makes of this picture alone, such as `pixel_values` and `image_grid_thw`."""

    def shifted(self, by: int) -> "Image":
        return replace(self, places=self.places + by)


@dataclass(frozen=True)
class ModelInput:
    ids: Ids
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class SamplingParams:
    """How tokens are drawn. A temperature of 0 takes the likeliest."""

    max_new_tokens: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Ids
    sampling_params: SamplingParams
    rng_key: tuple[int, ...]
    """With a token's position, all that its random draw depends on."""
    images: tuple[Image, ...] = ()
    episode: tuple[int, ...] | None = None
    """Set where another turn may follow. The sampler then keeps the sequence's cache while it has room, and the
    episode's next request computes only what is new. A request's result never depends on it."""
    episode_tokens: int = 0
    """The length that the episode's sequence may reach."""


@dataclass(frozen=True)
class Completion:
    ids: Ids
    logprobs: Floats
    """After temperature, before top-p, top-k and min-p."""
    entropies: Floats
    finish_reason: FinishReason


@dataclass(frozen=True)
class Reply:
    """An environment's answer to the model's message, or a tool's to a call."""

    content: Any = ""
    """Text or images. An `Env` may also give chat messages."""
    reward: float | None = None
    """For this turn. An episode's rewards are added up."""
    done: bool = False
    """Whether the episode is over."""


@dataclass(frozen=True)
class Turn:
    message: int
    """Its place among the episode's messages."""
    tokens: int
    """How many the model chose."""
    reward: float | None = None


@dataclass(frozen=True)
class Episode:
    task: Task
    messages: list[Message]
    text: str
    """What the model wrote last."""
    prompt_ids: Ids
    completion: Completion
    """Over several turns, all that the model chose, end to end."""
    reward: float | None = None
    """The weighted sum, or None if nothing scored the episode."""
    rewards: Mapping[str, Any] = field(default_factory=dict)
    """Each reward's own score under `NAME`, and what else it returned under `NAME/KEY`."""
    error: str | None = None
    """Why the environment could not finish the episode.

    If the episode keeps its `sequences`, the model may be the cause, and every reward counts at its worst. Without
    them it is unscored.
    """
    images: tuple[Image, ...] = ()
    sequences: "tuple[Sample, ...] | None" = None
    """In an environment: one, or more where the chat template rewrote a turn. See also `error`."""
    turns: tuple[Turn, ...] = ()
    """In an environment."""
    tool_errors: int = 0
    out_of_turns: bool = False
    failed_rewards: tuple[str, ...] = ()
    """The rewards that failed on this episode, and count at their worst."""
    is_all_reasoning: bool = False
    """Whether the prompt opened a block of reasoning that the completion never closed."""

    @property
    def finish_reason(self) -> str:
        return "error" if self.error else "max_turns" if self.out_of_turns else self.completion.finish_reason

    @property
    def turn_tokens(self) -> list[int]:
        return [turn.tokens for turn in self.turns] or [len(self.completion.ids)]

    @property
    def tool_calls(self) -> list[Any]:
        """The model's own, without any in the prompt."""
        return [call for turn in self.turns for call in self.messages[turn.message].get("tool_calls", ())]


_Array = TypeVar("_Array")
TokenValueName = Literal[
    "rollout_logprobs",
    "old_logprobs",
    "reference_logprobs",
    "teacher_logprobs",
    "advantages",
    "loss_weights",
    "returns",
    "old_values",
]


@dataclass(frozen=True, kw_only=True)
class TokenValues(Generic[_Array]):
    """The per-token inputs of a loss. Each is None until the rollout or the algorithm sets it."""

    rollout_logprobs: _Array | None = None
    """From the sampler, as it drew the tokens."""
    old_logprobs: _Array | None = None
    """From the learner, before the step's first update."""
    reference_logprobs: _Array | None = None
    teacher_logprobs: _Array | None = None
    advantages: _Array | None = None
    loss_weights: _Array | None = None
    """Each token's share of the whole update's loss."""
    returns: _Array | None = None
    old_values: _Array | None = None
    """From the critic, before the step's first update."""

    def require(self, name: TokenValueName) -> _Array:
        """Return a field that must have been set by now."""
        value: _Array | None = getattr(self, name)
        assert value is not None, f"{name} has not been set."
        return value

    def present(self) -> dict[str, _Array]:
        """Return the fields that are set, by name."""
        return {name: value for name, value in vars(self).items() if value is not None}


@dataclass(frozen=True)
class Sample:
    """One sequence to learn from. Every array is as long as `ids`, and entry i describes the choice of token i."""

    ids: Ids
    loss_mask: NDArray[np.bool_]
    values: TokenValues[Floats] = field(default_factory=TokenValues)
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Group:
    """The episodes of one task, which are each other's baseline."""

    episodes: Sequence[Episode]
    samples: Sequence[Sample]
    """Each episode's in turn: its `sequences`, or else one."""


@dataclass(frozen=True)
class Batch:
    groups: Sequence[Group]
    metrics: Metrics


@dataclass(frozen=True)
class UpdateResult:
    """The outcome of one optimizer update."""

    loss: float
    grad_norm: float
    """Before clipping. If it is not finite, the weights were left alone."""
    lr: float
    statistics: Mapping[str, Floats]
    """What the loss reported for each token that it saw."""
    dtype: str = "float32"
    """What the forward and backward passes computed in."""


@dataclass(frozen=True)
class StepReport:
    """The outcome of learning from one batch."""

    metrics: Metrics
    advantages: Sequence[Sequence[float | None]] = ()
    """By group and member; None where the episode was left out."""


@dataclass(frozen=True)
class EvalResult:
    """A held-out mean with its 95% confidence interval."""

    mean: float | None
    interval: tuple[float, float] | None
    count: int
    metric: str = "reward"
    is_loss: bool = False
    """Whether lower is better."""
    values: Sequence[float | None] = ()
    """Of each row, None where it has none. Two scores are compared row by row."""
    weights: Sequence[float] = ()
    """Of each row, where rows do not count alike."""
    others: Mapping[str, "EvalResult"] = field(default_factory=dict)
    """What else the same evaluation measured."""
    record: Mapping[str, str] = field(default_factory=dict)
    """Digests of the rows, reward code, settings and model that produced it. Only equal records can be compared."""
    on_training_rows: bool = False
    unscored: int = 0
    """Completions that have no value because a service or an environment failed."""
    unscored_shares: Sequence[float] = ()
    """If any are unscored, the share of each row's value that they leave unknown."""
    extremes: Sequence[float] = ()
    """The lowest and the highest value of any completion."""
    units: Sequence[int] = ()
    """If some rows repeat an input, the first row with each row's input. In an interval, such rows are one unit."""


@dataclass(frozen=True, kw_only=True)
class LearnerConfig:
    """What the algorithm needs of a learner."""

    temperature: float = 1.0
    keep_reference: bool = False
    entropy: bool = False
    """Whether the loss gets each token's `entropy`, with its gradient."""
    pairs: bool = False
    """Whether samples come in twos that the loss must see together."""
    prefix: str = ""
    """Of its files in a checkpoint."""
