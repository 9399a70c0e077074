"""The recipe's `data` section."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, TypeAdapter, field_validator

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key
from trimtab.recipe.scalars import interpret


class Source(f.Section):
    path: f.RowsOrPath = key(
        ..., "A file, a folder of files, or a hub dataset id. In Python, also a sequence of dicts."
    )
    subset: f.Word | None = key(None, "A hub dataset's configuration.")
    split: f.Word | None = key(None, "A hub dataset's split. By default `train`, and `test` under `data.eval`.")
    limit: f.Count | None = key(None, "Read only the first so many rows.")


Sources = Annotated[tuple[Source, ...], BeforeValidator(f.as_sources)]


class Data(f.Section):
    train: Sources = key(..., "Rows to learn from: a path, a mapping of the keys below, or a list of either.")
    eval: tuple[Source, ...] | float | None = key(
        None, "Held-out rows, written like `train`, or a share of it such as `0.05`. Without it there is no score."
    )
    columns: dict[str, f.Word] = key({}, "Role → column, such as `{prompt: Query, answer: Result}`.")
    map: f.Function = key(None, "`file.py:function` that takes a row and returns a row.")
    max_prompt_tokens: f.Count | None = key(None, "Longest prompt allowed. The model's context is always a limit.")
    overlong: Literal["drop", "error"] = key("drop", "What a longer prompt causes. Dropped rows are counted.")

    @field_validator("eval", mode="plain")
    @classmethod
    def _sources_or_share(cls, value: Any) -> Any:
        share = interpret(value) if isinstance(value, str) else value
        if isinstance(share, bool) or not isinstance(share, int | float):
            return TypeAdapter(Sources).validate_python(value)
        if not 0 < share < 1:
            raise ValueError(f"a held-out share lies between 0 and 1, such as 0.05, not {share}")
        return share

    @field_validator("train", "eval")
    @classmethod
    def _not_empty(cls, sources: Any) -> Any:
        if sources == ():
            raise ValueError("is empty. Name a file, or pass at least one row")
        return sources
