"""How a recipe runs on a machine: the fastest settings that fit, and their memory by phase."""
