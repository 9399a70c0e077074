"""What the commands give back."""

from dataclasses import dataclass
from pathlib import Path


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
