"""How a recipe runs on a machine: the fastest knobs that fit, and their memory by phase."""
