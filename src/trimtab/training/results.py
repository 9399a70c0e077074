"""What the commands give back."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from trimtab.core.records import Episode


@dataclass(frozen=True, kw_only=True)
class Result:
    """A run that has finished, or has used up `run.max_hours`."""

    dir: Path
    model_dir: Path
    """The trained model or adapter with its tokenizer, as transformers or peft loads it."""
    steps: int
    eval_before: float | None
    """The held-out mean reward, loss or `eval.metric`; None if nothing was held out."""
    eval_after: float | None
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A dry run."""

    row: Mapping[str, Sequence[tuple[str, bool]]]
    """The sequences of one row by name, each in stretches of text that are learned or not."""
    lengths: Mapping[str, Sequence[int]]
    """In tokens, by what was measured."""
    remark: str
    """On the lengths."""
    groups: Sequence[Sequence[tuple[Episode, float | None]]] = ()
    """Sampled episodes with their measures, the best first."""
    measure: str = "rewards"
    promise: str | None
    """What there is to learn from, if anything."""
    concerns: Sequence[str] = ()
