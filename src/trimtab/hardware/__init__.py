"""The machine: which device to use, and how much memory there is."""
