"""Gradients: micro-batches, the optimizer, and the learner in this process."""
