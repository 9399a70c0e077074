"""The recipe's `data` section."""

import re
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, TypeAdapter, field_validator, model_validator

from trimtab.core.errors import did_you_mean
from trimtab.recipe import fields as f
from trimtab.recipe.algorithm_specs import RowFormat
from trimtab.recipe.fields import key
from trimtab.recipe.scalars import resolve_path

DEFAULT_CHUNK_TOKENS = 1024
"""The default length of the pieces of a long text. Memory grows with it, and a model's context can be vast."""

HoldOut = Literal["by_input", "random", "last"]
"""A stored run names its rule, so a rule never changes. A new way to split gets a new name."""

CONTEXT_ROLES = ("system", "history", "prompt_suffix", "tools", "chat_template_kwargs", "image", "images")
"""The roles in `data.columns` that add to a prompt, under every algorithm."""
_ROLES = {
    RowFormat.EXAMPLES: (
        "prompt",
        "completion",
        "answer",
        "messages",
        "text",
        "reasoning",
        "label",
        "id",
        *CONTEXT_ROLES,
    ),
    RowFormat.PAIRS: ("prompt", "chosen", "rejected", "id", *CONTEXT_ROLES),
}


class SourceConfig(f.Section):
    path: f.RowsOrPath = key(
        ..., "A file, a folder of files, or a hub dataset id. In Python, also a sequence of dicts."
    )
    subset: f.NonEmptyStr | None = key(None, "A hub dataset's configuration.")
    split: f.NonEmptyStr | None = key(
        None, "The split of a hub dataset or a folder. By default `train`, and `test` under `data.eval`."
    )
    include: f.StrList = key((), "Globs that choose files in a folder, such as `['*.py', docs/]`.")
    flat: bool | None = key(
        None, "`true` reads a folder's plain data files as one, whatever splits they are named after."
    )
    limit: f.Count | None = key(None, "Read only the first so many rows.")
    encoding: f.NonEmptyStr | None = key(None, "That of text files which are not UTF-8 or UTF-16, such as `cp1252`.")
    sheet: f.NonEmptyStr | None = key(None, "The worksheet of an `.xlsx` file, if several could hold the rows.")
    quoted: bool | None = key(None, "`false` if quotes are ordinary characters in a CSV or TSV file.")

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except (LookupError, ValueError):
            raise ValueError(f"no text encoding is named {name}. Give one such as cp1252 or shift_jis") from None
        return name


Sources = Annotated[tuple[SourceConfig, ...], BeforeValidator(f.as_sources)]


class DataConfig(f.Section):
    train: Sources = key(..., "Rows to learn from: a path, a mapping of the keys below, or a list of either.")
    eval: tuple[SourceConfig, ...] | float | None = key(
        None, "Held-out rows, written like `train`, or a share of it such as `0.05`. Without it there is no score."
    )
    hold_out: HoldOut = key(
        "by_input",
        "Which rows a share in `eval` takes: random inputs with all their rows, random rows, or the last rows.",
    )
    columns: dict[str, f.NonEmptyStr] = key({}, "Role → column, such as `{prompt: Query, answer: Result}`.")
    ignore: f.StrList = key(
        (),
        "Columns and message keys to leave out on purpose; also `reasoning`, `system_messages`, `text_beside_calls`.",
    )
    map: f.Function = key(None, "`file.py:function` that takes a row and returns a row.")
    max_prompt_tokens: f.Count | None = key(
        None, "Longest prompt allowed; not for SFT. The model's context is always a limit."
    )
    max_tokens: int | None = key(
        None,
        f"Longest sequence in SFT and DPO. By default {DEFAULT_CHUNK_TOKENS} for text that is split, else the model's context.",
        ge=4,
    )
    overlong: Literal["drop", "split", "error"] | None = key(
        None, "What a longer row causes. By default plain text is split, and other rows are dropped and counted."
    )
    train_on: Literal["assistant", "last", "all"] | None = key(
        None, "What SFT learns of a conversation: the assistant's turns (the default), the last of them, or all of it."
    )
    reader_version: int = key(
        2,
        "How rows are read. A run of the first release stores 1, and so keeps the rows that it began with.",
        ge=1,
        le=2,
    )

    @property
    def splits_text(self) -> bool:
        return self.overlong in (None, "split")

    def unsupported_keys(self, row_format: RowFormat) -> list[str]:
        """A sentence for each key that is set, and which this kind of job cannot honour."""
        problems = []
        if row_format == RowFormat.PROMPTS and self.max_tokens is not None:
            problems.append(
                "data.max_tokens: only sft and dpo use it. Set data.max_prompt_tokens or sampling.max_new_tokens."
            )
        if row_format == RowFormat.EXAMPLES and self.max_prompt_tokens is not None:
            problems.append("data.max_prompt_tokens: sft limits the whole row. Set data.max_tokens.")
        if row_format != RowFormat.EXAMPLES and self.train_on is not None:
            problems.append("data.train_on: only sft uses it. Remove it.")
        if row_format != RowFormat.EXAMPLES and self.overlong == "split":
            problems.append("data.overlong: only sft can split a row. Use drop or error.")
        return problems + ([] if row_format == RowFormat.PROMPTS else self._unused_roles(row_format))

    def _unused_roles(self, row_format: RowFormat) -> list[str]:
        known = [role for role in self.columns if role in _ROLES[row_format]]
        problems = [
            f"data.columns.{role}: {row_format} has no such role. {did_you_mean(role, _ROLES[row_format])}"
            for role in self.columns
            if role not in known
        ]
        rivals = [{"completion", "answer"}, {"messages", "prompt"}, {"image", "images"}]
        rivals += [{"text", role} for role in known if role not in ("text", "image", "images", "id", "label")]
        return problems + [
            f"data.columns: {' and '.join(sorted(pair))} are two ways to read a row. Keep one."
            for pair in rivals
            if pair <= set(known)
        ]

    @model_validator(mode="after")
    def _hold_out_needs_a_share(self) -> Self:
        """A stored recipe spells out the default, and has to load with another `eval`."""
        if self.hold_out == "last" and not isinstance(self.eval, float):
            raise ValueError("hold_out has no use unless eval is a share, such as 0.05. Set one, or remove hold_out")
        return self

    @field_validator("eval", mode="plain")
    @classmethod
    def _sources_or_share(cls, value: Any) -> Any:
        share = _as_number(value) if isinstance(value, str) else value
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


def _as_number(text: str) -> Any:
    """A share may be in quotes, a percentage, or written with a decimal comma. Other text stays as it is."""
    found = re.fullmatch(r"\s*([-+]?[0-9]*[.,]?[0-9]+(?:[eE][-+]?[0-9]+)?)\s*(%?)\s*", text)
    if not found or (not found[2] and re.fullmatch(r"0[0-9]+", found[1])):
        return text
    number = float(found[1].replace(",", ".")) / (100 if found[2] else 1)
    is_folder_name = getattr(text, "quoted", True) and not 0 < number < 1 and Path(resolve_path(text)).exists()
    return text if is_folder_name else int(number) if number.is_integer() else number
