"""The result of `trimtab.train`. It has a module of its own so that importing it does not import torch."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Result:
    """The outcome of a run that has finished, or has reached `run.max_hours`."""

    dir: Path
    """The run folder."""
    model_dir: Path
    """The trained model or adapter with its tokenizer, which transformers or peft can load."""
    steps: int
    eval_before: float | None
    """The held-out score before training: the mean reward, the loss or `eval.metric`. None if nothing was held out."""
    eval_after: float | None
    warnings: tuple[str, ...]
