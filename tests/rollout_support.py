"""Collecting a step's rollouts without a model."""

from contextlib import nullcontext
from types import SimpleNamespace

from trimtab.training.loop import collect_rollouts


def next_batch(batches, step, sample, score):
    """`sample` and `score` stand in for the methods of a `RolloutRunner`."""
    placement = SimpleNamespace(sampling=nullcontext, sync_weights=lambda: None)
    return collect_rollouts(step, batches, SimpleNamespace(sample=sample, score=score), placement)
