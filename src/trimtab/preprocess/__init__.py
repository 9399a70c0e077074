"""Turns the user's rows into the datasets that a run trains and evaluates on.

`scan.py` checks every row without a tokenizer. `length_limits.py` drops or splits the rows that are too long, with the
tokens from `row_tokens.py`. `dataset.py` divides what is left into training and held-out rows.
"""
