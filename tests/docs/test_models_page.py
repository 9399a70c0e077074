"""The table of model families says what their entries do."""

from scripts.models_table import PAGE, page_with_table
from trimtab.models.families import FAMILIES


def test_the_table_is_the_one_that_the_entries_give():
    page = PAGE.read_text(encoding="utf-8")
    assert page == page_with_table(), "Run scripts/models_table.py."
    assert all(family.title and f"`{model_type}`" in page for model_type, family in FAMILIES.items())
