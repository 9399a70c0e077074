"""Edits a recipe as a form and as YAML text."""
