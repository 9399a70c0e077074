"""Held-out scores: measuring them, their confidence intervals, and comparing two of them."""
