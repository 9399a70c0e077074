"""The recipe's `export` section."""

from trimtab.recipe import fields as f


class Export(f.Section):
    """Training never reads it."""
