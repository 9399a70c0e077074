"""Write the table of model families in docs/models.md from their entries."""

import re
from pathlib import Path

from trimtab.export.gguf.architectures import ARCHITECTURES
from trimtab.export.ollama import CONVERTED_AS_TEXT
from trimtab.models.families import FAMILIES, ModelFamily

PAGE = Path(__file__).resolve().parent.parent / "docs" / "models.md"
_HEADER = """\
| Family | `model_type` | Fast path | Images | Sequence parallelism | Tensor parallelism | GGUF and Ollama |
|---|---|:-:|:-:|:-:|:-:|---|
"""
_OTHERS = "| [Any other causal model](#other-models) | | No | No | No | No | Converter |\n"


def page_with_table() -> str:
    """Return the page with an up-to-date table. Model types with the same title and cells share a row."""
    rows: dict[tuple[str, ...], list[str]] = {}
    for model_type, family in sorted(FAMILIES.items(), key=lambda item: item[1].title.lower()):
        rows.setdefault((family.title, *_cells(model_type, family)), []).append(f"`{model_type}`")
    lines = (f"| {' | '.join([title, ', '.join(types), *cells])} |\n" for (title, *cells), types in rows.items())
    table = _HEADER + "".join(lines) + _OTHERS
    return re.sub(r"(?m)^\| Family \|.*\n(\|.*\n)+", lambda _: table, PAGE.read_text(encoding="utf-8"))


def _cells(model_type: str, family: ModelFamily) -> list[str]:
    can = family.capabilities
    flags = can.prefix_tree and can.kv_cache, family.images, can.sequence_parallel, can.tensor_parallel
    ollama = "No" if family.images else "Converter"
    if model_type in ARCHITECTURES or model_type in CONVERTED_AS_TEXT:
        ollama = "Yes" if model_type in ARCHITECTURES else "Converter, text only"
    return [*("Yes" if flag else "No" for flag in flags), ollama]


if __name__ == "__main__":
    PAGE.write_text(page_with_table(), encoding="utf-8")
