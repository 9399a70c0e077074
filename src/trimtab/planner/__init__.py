"""How a recipe runs on this machine."""
