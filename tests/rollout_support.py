"""Collecting a step's rollouts without a model."""

from contextlib import nullcontext
from types import SimpleNamespace

from trimtab.training.loop import collect_rollouts


def next_batch(batches, step, sample, score):
    """`sample` and `score` stand in for the methods of a `RolloutRunner`."""
    placement = SimpleNamespace(sampling=nullcontext, sync_weights=lambda: None)
    rollouts = SimpleNamespace(
        early_calls=lambda *_, **__: nullcontext(SimpleNamespace(add=None)),
        sample=lambda *arguments, stream, on_end: sample(*arguments, stream=stream),
        score=lambda groups, calls: score(groups),
    )
    return collect_rollouts(step, batches, rollouts, placement)
