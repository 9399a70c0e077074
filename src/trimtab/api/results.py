"""What the commands give back."""

from dataclasses import dataclass
from pathlib import Path

from trimtab.core.records import Batch


@dataclass(frozen=True, kw_only=True)
class Result:
    """A finished run."""

    dir: Path
    model_dir: Path
    """The trained model or adapter with its tokenizer, as transformers or peft loads it."""
    steps: int
    eval_before: float | None
    """Mean held-out reward; None if nothing was held out."""
    eval_after: float | None
    warnings: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Findings:
    """A dry run."""

    rendered_row: str
    prompt_lengths: list[int]
    batch: Batch
    concerns: list[str]
    groups_with_signal: int
