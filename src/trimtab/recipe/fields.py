"""The kinds of value that recipe keys take, and their shorthand forms."""

import os
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum, auto
from typing import Annotated, Any, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from trimtab.core.errors import did_you_mean
from trimtab.recipe.registry import REWARDS
from trimtab.recipe.scalars import infer_types, resolve_path, resolve_path_or_hub_id

IN_MEMORY = "<python"
"""Starts what a saved recipe says in place of rows or a function that were passed from Python."""

_SOURCE_KEYS = {"path", "subset", "split", "include", "flat", "limit", "encoding", "sheet", "quoted"}


class Mark(Enum):
    """What a key's value points to. It goes in the key's `Annotated` type, where `trust.py` finds it."""

    PATH = auto()
    """A file or a folder."""
    CODE = auto()
    """Python code to run, as `file.py:function`."""
    SERVER = auto()
    """A program to start, or an address to connect to."""


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, given: Any) -> Any:
        if isinstance(given, Mapping):
            return {key: value for key, value in given.items() if value is not None or key not in cls.model_fields}
        return given

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: Any, info: ValidationInfo) -> Any:
        kind = cls.model_fields[str(info.field_name)].annotation
        if isinstance(value, bool) and bool not in (kind, *get_args(kind)):
            raise ValueError(f"cannot be {str(value).lower()}")
        return value


def key(default: Any, description: str, **limits: Any) -> Any:
    return Field(default, description=description, **limits)


def _text(value: Any) -> str:
    text = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        raise ValueError("must be a name or a path")
    if text.startswith(IN_MEMORY):
        raise ValueError("was passed from Python and is not stored. Run the same Python code again, or name a file")
    return text


def _function(value: Any) -> Any:
    if callable(value):
        return value
    file, _, name = _text(value).rpartition(":")
    if not file.endswith(".py") or not name.isidentifier():
        raise ValueError(f"must be written as file.py:function, not {str(value)!r}")
    return f"{resolve_path(file, value)}:{name}"


def _reward(value: Any) -> Any:
    if isinstance(value, str) and value in REWARDS:
        return str(value)
    if isinstance(value, str) and value.isidentifier():
        raise ValueError(
            f"no built-in reward is named {value}. {did_you_mean(value, REWARDS)} Your own is written file.py:function"
        )
    return _function(value)


def _rows(value: Any) -> Any:
    return value if _are_rows(value) else resolve_path_or_hub_id(_text(value))


def _are_rows(value: Any) -> bool:
    """Whether this is data passed from Python, as opposed to a list of places to read data from."""
    if isinstance(value, str | bytes | Mapping) or not (hasattr(value, "__len__") and hasattr(value, "__getitem__")):
        return False
    if not isinstance(value, Sequence):
        return True
    return len(value) > 0 and isinstance(value[0], Mapping) and not _names_a_source(value[0])


def _names_a_source(entry: Mapping[str, Any]) -> bool:
    from_a_file = any(hasattr(key, "origin") for key in entry)
    return from_a_file or ("path" in entry and set(entry) <= _SOURCE_KEYS)


def _template(value: Any) -> str:
    text = _text(value)
    return str(text) if text == "none" or is_jinja(text) else resolve_path(text)


def is_jinja(template: str) -> bool:
    return "{{" in template or "{%" in template


def as_list(value: Any) -> Any:
    return list(value) if isinstance(value, list | tuple) else [value]


def as_sources(value: Any) -> Any:
    entries = [value] if _are_rows(value) else as_list(value)
    return [entry if isinstance(entry, Mapping | BaseModel) else {"path": entry} for entry in entries]


def as_rewards(value: Any) -> Any:
    return [entry if isinstance(entry, Mapping | BaseModel) else {"use": entry} for entry in as_list(value)]


Count = Annotated[int, Field(ge=1)]
Share = Annotated[float, Field(ge=0, lt=1)]
NonEmptyStr = Annotated[str, Field(min_length=1)]
StrList = Annotated[tuple[NonEmptyStr, ...], BeforeValidator(as_list)]
Arguments = Annotated[dict[str, Any], BeforeValidator(infer_types)]
Folder = Annotated[str, BeforeValidator(lambda value: resolve_path(_text(value))), Mark.PATH]
ModelName = Annotated[str, BeforeValidator(lambda value: resolve_path_or_hub_id(_text(value))), Mark.PATH]
Template = Annotated[str, BeforeValidator(_template), Mark.PATH]
RowsOrPath = Annotated[Any, BeforeValidator(_rows), Mark.PATH]
Function = Annotated[Any, BeforeValidator(_function), Mark.CODE]
RewardFunction = Annotated[Any, BeforeValidator(_reward), Mark.CODE]
Server = Annotated[str, Field(min_length=1), Mark.SERVER]


def replace_key(section: Any, dotted_key: str, value: Any) -> Any:
    """Return a copy of a recipe or a section in which a key such as `tuning.rank` is set. Nothing is validated."""
    name, _, rest = dotted_key.partition(".")
    return section.model_copy(update={name: replace_key(getattr(section, name), rest, value) if rest else value})


def section_of(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(section_of, get_args(annotation))), None)


def schema_keys(section: type[BaseModel], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Every dotted key of a schema, with its field."""
    for name, field in section.model_fields.items():
        yield prefix + name, field
        if inner := section_of(field.annotation):
            yield from schema_keys(inner, f"{prefix}{name}.")
