"""The table of model families says what their entries do."""

import re
from pathlib import Path

from trimtab.models.families import FAMILIES

PAGE = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")


def test_the_table_lists_every_family_with_its_capabilities():
    documented = {}
    for line in PAGE.splitlines():
        if line.startswith("| ") and not line.startswith("| Family"):
            _, model_types, fast_path, images, parallel, _ = (cell.strip() for cell in line.split("|")[1:-1])
            for model_type in re.findall(r"`(\w+)`", model_types):
                documented[model_type] = (fast_path == "Yes", images == "Yes", parallel == "Yes")
    assert documented == {
        model_type: (
            family.capabilities.prefix_tree and family.capabilities.kv_cache,
            family.images is not None,
            family.capabilities.sequence_parallel and family.capabilities.tensor_parallel,
        )
        for model_type, family in FAMILIES.items()
    }
