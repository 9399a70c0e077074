"""Detects a machine's GPUs and host, and sets up a process to run on them. Start with `detection.py`.

Only `devices.py`, `library_defaults.py` and `memory.py` import torch when they are imported.
"""
