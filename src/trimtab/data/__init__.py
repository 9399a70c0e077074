"""Rows from files, the hub or Python: checked once, indexed, and read again when they are needed."""
