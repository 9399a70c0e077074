"""Reads a run folder while the run may still be writing to it."""
