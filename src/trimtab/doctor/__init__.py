"""Checks whether a machine can train, and says how to fix it if not."""
