"""The recipe, which describes a training job. Start at `schema.py`, which defines the keys."""
