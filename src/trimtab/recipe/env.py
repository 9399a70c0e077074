"""The recipe's `env` section."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, model_validator

from trimtab.recipe import fields as f
from trimtab.recipe.fields import key
from trimtab.recipe.scalars import resolve_path

DEFAULT_TOKENS_AFTER_PROMPT = 4096
"""What an episode may add to the longest prompt, by default. Memory grows with it, and a context can be vast."""

URL_STARTS = ("http://", "https://")
_KINDS = {"use": (), "command": ("args", "env", "cwd"), "url": ("headers",)}


class ToolConfig(f.Section):
    use: f.Function = key(None, "A typed function, as `file.py:function`. In Python, also any callable.")
    command: f.Server | None = key(
        None, "The program of an MCP server that speaks over stdio. It runs without a shell."
    )
    args: Annotated[tuple[str, ...], BeforeValidator(f.as_list)] = key((), "The program's arguments.")
    env: dict[str, str] = key({}, "Environment variables for the program, such as `{TOKEN: '${TOKEN}'}`.")
    cwd: f.Folder | None = key(None, "Where the program starts. By default the recipe's folder.")
    url: f.Server | None = key(None, "An MCP server that speaks streamable HTTP.")
    headers: dict[str, str] = key({}, "HTTP headers for it, such as `{Authorization: 'Bearer ${TOKEN}'}`.")

    @model_validator(mode="before")
    @classmethod
    def _starts_where_it_was_written(cls, given: Any) -> Any:
        if isinstance(given, Mapping) and given.get("command") and not given.get("cwd"):
            return {**given, "cwd": resolve_path(".", given["command"])}
        return given

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError("a tool has one of use (a function), command and url (an MCP server)")
        for kind, names in _KINDS.items():
            if kind not in kinds and (unused := [name for name in names if getattr(self, name)]):
                raise ValueError(f"{unused[0]} goes with {kind}, not with {kinds[0]}. Remove it")
        if self.url and not self.url.startswith((*URL_STARTS, "${")):
            raise ValueError("url must start with http:// or https://")
        return self


def _as_tools(value: Any) -> Any:
    def spelt_out(entry: Any) -> Any:
        if isinstance(entry, Mapping | BaseModel):
            return entry
        return {"url" if isinstance(entry, str) and entry.startswith(URL_STARTS) else "use": entry}

    return [spelt_out(entry) for entry in f.as_list(value)]


class EnvConfig(f.Section):
    use: f.Function = key(None, "Your own `Env`, as `file.py:Class`. In Python, also the class itself.")
    args: f.Arguments = key({}, "Keyword arguments for that class.")
    tools: Annotated[tuple[ToolConfig, ...], BeforeValidator(_as_tools)] = key(
        (), "What the model may call: a list of `file.py:function`, URLs, or mappings with these keys."
    )
    max_turns: f.Count = key(20, "Most turns of the model in an episode.")
    max_tokens: f.Count | None = key(
        None,
        "Most tokens of an episode, prompt and tool output included. "
        f"By default {DEFAULT_TOKENS_AFTER_PROMPT} more than the longest prompt. The model's context is always a limit.",
    )
    timeout_seconds: float = key(
        60.0, "Time limit of one tool call, one call of an `Env`, or a server's start.", gt=0, le=1e6
    )
    tool_choice: Literal["auto", "required"] = key("auto", "`required` starts each turn with a call.")

    @model_validator(mode="after")
    def _args_need_a_class(self) -> Self:
        if self.args and self.use is None:
            raise ValueError("args are for the class in env.use, and there is none. Name it, or remove them")
        return self
