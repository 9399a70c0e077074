"""Runs a job. `trainer.py` sets a run up, and `loop.py` is the training loop."""
