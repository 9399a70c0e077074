"""How much is asked of the sampler at once."""

EPISODES_AT_A_TIME = 512
"""In an evaluation."""
