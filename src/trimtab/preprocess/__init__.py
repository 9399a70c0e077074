"""Turns checked rows into the training and held-out sets, within the limits on tokens."""
