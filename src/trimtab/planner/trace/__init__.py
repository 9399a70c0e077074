"""Measures tensor memory by running the real learner and sampler on fake tensors."""
