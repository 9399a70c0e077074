"""Tokens: the built-in sampler, with a fast engine and a plain one."""
