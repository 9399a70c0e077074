"""Tools, their calls and their results. Worker processes import this module, so it must stay light."""

import io
import json
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass
from typing import Any

from trimtab.recipe.user_code import load_function, user_traceback

MAX_RESULT_BYTES = 2**20
TRUNCATION_MARK = "\n[The rest of this result was cut: the limit is 1 MiB.]"

ToolContent = str | list[dict[str, Any]]
"""Text, or a list of text and image parts."""


class EpisodeError(Exception):
    """The environment failed. If the model has acted in it, the episode gets the worst reward of its step."""


class MissingGradeError(Exception):
    """A hud task's grader has ended without a score. As in hud, the episode gets 0."""


class ServerUnavailableError(EpisodeError):
    """A server cannot be reached, or is unavailable. The model is not the cause, so the episode is left unscored."""


@dataclass(frozen=True)
class ToolResult:
    """The result of one tool call, whatever the kind of tool."""

    content: ToolContent
    failed: bool = False
    reward: float | None = None
    done: bool = False
    warning: str | None = None
    """A message for the user, if the tool itself may be at fault."""
    reward_failed: bool = False
    """Whether a tool that gives rewards failed, and so may have left out a penalty."""


@dataclass(frozen=True)
class EnvTool:
    """A tool that the model may call. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[ToolResult]] | None = None
    """None for a bare schema of the user's `Env`, whose `step` gets the call."""
    given_schema: dict[str, Any] | None = None
    """The schema that another trainer shows for this tool, which is then shown here too."""

    @property
    def schema(self) -> dict[str, Any]:
        """The tool in the form that chat templates take. Titles are dropped, because they only repeat the names."""
        if self.given_schema:
            return self.given_schema
        parameters = {"type": "object", "properties": {}} | _without_titles(self.parameters)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def tool_error(message: str, warning: str | None = None) -> ToolResult:
    return ToolResult(truncate_content(f"Error: {message}"), failed=True, warning=warning)


def to_tool_result(result: Any) -> ToolResult:
    """Convert the return value of a function tool."""
    # Importing Reply would load NumPy in every worker. A tool that returns one has already imported its module.
    if (records := sys.modules.get("trimtab.core.records")) and isinstance(result, records.Reply):
        return ToolResult(to_content(result.content), reward=to_reward(result.reward), done=bool(result.done))
    return ToolResult(to_content(result))


def to_content(value: Any) -> ToolContent:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(map(_is_image, items)):
        return truncate_content(_to_text(value))
    parts = [_image_part(item) if _is_image(item) else {"type": "text", "text": _to_text(item)} for item in items]
    return truncate_content(parts)


def truncate_content(content: ToolContent) -> ToolContent:
    """Cut the text at the limit on bytes. Partial characters are dropped, because no tokenizer accepts them."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    kept = []
    room = MAX_RESULT_BYTES
    for part in parts:
        if part["type"] != "text":
            kept.append(part)
        elif room >= 0:
            data = part["text"][: room + 1].encode(errors="replace")
            mark = TRUNCATION_MARK if len(data) > room else ""
            kept.append({"type": "text", "text": data[:room].decode(errors="ignore") + mark})
            room -= len(data)
    return kept if any(part["type"] != "text" for part in kept) else "\n".join(part["text"] for part in kept)


def to_reward(value: Any) -> float | None:
    """Return the value as a float, or raise TypeError. NaN and infinity are kept, and later count as failures."""
    if value is not None and (isinstance(value, str) or not hasattr(value, "__float__")):
        raise TypeError(f"a reward must be a number or None, not {value!r:.80}")
    return None if value is None else float(value)


def _is_image(value: Any) -> bool:
    is_part = isinstance(value, Mapping) and value.get("type") == "image" and "image" in value
    return is_part or isinstance(value, bytes) or hasattr(value, "getbands")


def _image_part(value: Any) -> dict[str, Any]:
    image = value["image"] if isinstance(value, Mapping) else value
    if hasattr(image, "getbands"):
        file = io.BytesIO()
        image.save(file, "PNG")
        image = file.getvalue()
    return {"type": "image", "image": image}


def _to_text(value: Any) -> str:
    if isinstance(value, Mapping) and value.keys() == {"type", "text"} and value["type"] == "text":
        return str(value["text"])
    if value is None or isinstance(value, str):
        return value or ""
    plain = _to_jsonable(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, default=_to_jsonable)


def _to_jsonable(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | int | float):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


def _without_titles(schema: Any) -> Any:
    if isinstance(schema, Mapping):
        is_schema = {"type", "anyOf", "$ref"} & schema.keys() or len(schema) == 1
        is_label = is_schema and isinstance(schema.get("title"), str)  # A property may be named "title" too.
        return {
            key: item if key in ("default", "const", "enum", "examples") and "type" in schema else _without_titles(item)
            for key, item in schema.items()
            if not (key == "title" and is_label)
        }
    return [_without_titles(item) for item in schema] if isinstance(schema, list) else schema


@dataclass(frozen=True)
class FunctionCall:
    """One call of a function tool, which can be made here or sent to a worker process."""

    name: str
    arguments: dict[str, Any]

    def failed(self, error: str) -> ToolResult:
        return tool_error(f"{self.name} crashed.", error)

    async def run_async(self, function: Callable[..., Any]) -> ToolResult:
        try:
            return to_tool_result(await function(**self.arguments))
        except (Exception, SystemExit) as error:
            return _from_exception(error)

    def run_sync(self, functions: Mapping[str, Callable[..., Any]]) -> ToolResult:
        try:
            return to_tool_result(functions[self.name](**self.arguments))
        except (Exception, SystemExit) as error:
            return _from_exception(error)


class WorkerToolbox(dict[str, Callable[..., Any]]):
    """The sync function tools by name, which a worker loads in `warm_up` from `file.py:function` or a pickle."""

    def __init__(self, sources: Mapping[str, str | bytes]) -> None:
        super().__init__()
        self._sources = sources

    def warm_up(self) -> None:
        for name, source in self._sources.items():
            self[name] = load_function(source, "env.tools") if isinstance(source, str) else pickle.loads(source)


def _from_exception(error: BaseException) -> ToolResult:
    return tool_error(f"{type(error).__name__}: {error}", user_traceback(error))
