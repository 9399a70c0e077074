"""Write docs/recipe.md from the schema. A test fails if the two differ."""

import json
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from trimtab.recipe.fields import schema_keys, section_of
from trimtab.recipe.schema import Recipe

PAGE = Path(__file__).resolve().parent.parent / "docs" / "recipe.md"
MARK = "<!-- Below this line, written by scripts/recipe_reference.py -->\n"


def reference() -> str:
    tables: dict[str, list[str]] = {"Top level": []}
    introductions = {}
    for key, field in schema_keys(Recipe):
        if key.startswith("data.eval."):
            continue  # The same keys as under data.train.
        top, _, name = key.partition(".")
        if not name and section_of(field.annotation):
            tables[f"`{key}`"], introductions[f"`{key}`"] = [], f"{field.description}\n\n"
            continue
        meaning = " ".join(filter(None, [field.description, _choices(field.annotation)]))
        tables[f"`{top}`" if name else "Top level"].append(f"| `{name or key}` | {_default(field)} | {meaning} |\n")
    return "".join(
        f"\n## {title}\n\n{introductions.get(title, '')}| Key | Default | Meaning |\n|---|---|---|\n{''.join(rows)}"
        for title, rows in tables.items()
    )


def _default(field: Any) -> str:
    if field.is_required():
        return "required"
    if field.default in (None, {}, ()) or section_of(field.annotation):
        return ""
    return f"`{field.default if isinstance(field.default, str) else json.dumps(field.default)}`"


def _choices(annotation: Any) -> str:
    for kind in (annotation, *get_args(annotation)):
        if get_origin(kind) is Literal and len(get_args(kind)) > 1:
            return f"One of {', '.join(f'`{choice}`' for choice in get_args(kind))}."
    return ""


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARK)[0] + MARK + reference(), encoding="utf-8")
