"""Loads any model for generation alone, on the sampler that training uses."""
