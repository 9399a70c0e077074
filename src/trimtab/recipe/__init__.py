"""The recipe: what to learn. `schema.py` has every key."""
