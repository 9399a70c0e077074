"""Whether a machine can train, and what mends it if not."""
