"""Rollouts: `runner.py` samples and scores episodes, and `batches.py` assembles them into training batches."""
