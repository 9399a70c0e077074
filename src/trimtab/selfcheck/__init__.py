"""The self-check: before a run loads its weights, each accelerated path is compared with stock transformers.

`case.py` says what is checked and `small_model.py` builds the model for it. `comparison.py` compares one set of
paths with the stock forward and backward, `timing.py` compares the GPU kernels' speed, `trials.py` finds the
paths at fault, and `verdicts.py` caches the result.
"""
