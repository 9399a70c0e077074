"""The one training loop."""

from trimtab.core.protocols import Algorithm, BatchSource, Placement
from trimtab.training.state import Run


def train_loop(run: Run, source: BatchSource, algorithm: Algorithm, placement: Placement) -> None:
    for step in run.remaining_steps():
        batch = source.next_batch(step)
        report = algorithm.update(batch, placement.learners)
        run.record(step, batch, report)
        run.save_if_due()
        run.evaluate_if_due()
