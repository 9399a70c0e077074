"""What came of a tool call, in one shape. Worker processes import this, so it imports little."""

import io
import json
import pickle
import sys
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import asdict, dataclass, is_dataclass, replace
from typing import Any

from trimtab.recipe.user_code import load_function, user_traceback

MAX_RESULT_BYTES = 2**20
CUT_MARK = "\n[The rest of this result was cut: the limit is 1 MiB.]"

Content = str | list[dict[str, Any]]
"""Text, or text and image parts."""


class EpisodeError(Exception):
    """The environment broke. If the model has acted in it, the episode counts as the worst of its step."""


class ServerUnavailableError(EpisodeError):
    """A server cannot be reached, or is unavailable. The model is not the cause, so the episode is left unscored."""


@dataclass(frozen=True)
class ToolResult:
    content: Content
    failed: bool = False
    reward: float | None = None
    done: bool = False
    report: str | None = None
    """For the user, where the fault may well be the tool's."""
    lost_reward: bool = False
    """Whether a tool that gives rewards failed, and so may have left out a penalty."""

    def of_tool(self, *, gives_rewards: bool) -> "ToolResult":
        """This outcome of a call that reached its function."""
        return replace(self, lost_reward=True) if self.failed and gives_rewards else self


@dataclass(frozen=True)
class EnvTool:
    name: str
    description: str
    parameters: Mapping[str, Any]
    call: Callable[[dict[str, Any]], Awaitable[ToolResult]] | None = None
    """None for a bare schema of the user's `Env`, whose `step` gets the call."""

    @property
    def schema(self) -> dict[str, Any]:
        """As chat templates take it. Titles only repeat the names, at a cost in tokens."""
        parameters = {"type": "object", "properties": {}} | _untitled(self.parameters)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


def failure(message: str, report: str | None = None) -> ToolResult:
    return ToolResult(bounded(f"Error: {message}"), failed=True, report=report)


def outcome_of(result: Any) -> ToolResult:
    """Of what a function returned."""
    # Whoever made a Reply has imported its module, which would otherwise cost each worker NumPy.
    if (records := sys.modules.get("trimtab.core.records")) and isinstance(result, records.Reply):
        return ToolResult(content_of(result.content), reward=as_reward(result.reward), done=bool(result.done))
    return ToolResult(content_of(result))


def content_of(value: Any) -> Content:
    items = list(value) if isinstance(value, list | tuple) else [value]
    if not any(map(_is_image, items)):
        return bounded(_text(value))
    return bounded([_image_part(item) if _is_image(item) else {"type": "text", "text": _text(item)} for item in items])


def bounded(content: Content) -> Content:
    """With its text cut at the limit, and no half characters, which no tokenizer takes."""
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content
    kept, room = [], MAX_RESULT_BYTES
    for part in parts:
        if part["type"] != "text":
            kept.append(part)
        elif room >= 0:
            data = part["text"][: room + 1].encode(errors="replace")
            kept.append({"type": "text", "text": data[:room].decode(errors="ignore") + CUT_MARK * (len(data) > room)})
            room -= len(data)
    return kept if any(part["type"] != "text" for part in kept) else "\n".join(part["text"] for part in kept)


def as_reward(value: Any) -> float | None:
    """NaN and infinity stay as they are, and count as a failure of the reward. Raises TypeError."""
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


def _text(value: Any) -> str:
    if isinstance(value, Mapping) and value.keys() == {"type", "text"} and value["type"] == "text":
        return str(value["text"])
    if value is None or isinstance(value, str):
        return value or ""
    plain = _plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, default=_plain)


def _plain(value: Any) -> Any:
    if isinstance(value, dict | list | tuple | int | float):
        return value
    if is_dataclass(value) and not isinstance(value, type):
        return asdict(value)
    for method in ("model_dump", "tolist"):
        if hasattr(value, method):
            return getattr(value, method)()
    return str(value)


def _untitled(schema: Any) -> Any:
    if isinstance(schema, Mapping):
        is_label = isinstance(schema.get("title"), str) and bool(
            {"type", "anyOf", "$ref"} & schema.keys() or len(schema) == 1
        )
        return {
            key: item if key in ("default", "const", "enum", "examples") and "type" in schema else _untitled(item)
            for key, item in schema.items()
            if not (key == "title" and is_label)
        }
    return [_untitled(item) for item in schema] if isinstance(schema, list) else schema


@dataclass(frozen=True)
class FunctionCall:
    name: str
    arguments: dict[str, Any]

    def failed(self, error: str) -> ToolResult:
        return failure(f"{self.name} crashed.", error)

    async def run(self, function: Callable[..., Any]) -> ToolResult:
        try:
            return outcome_of(await function(**self.arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)

    def run_plain(self, functions: Mapping[str, Callable[..., Any]]) -> ToolResult:
        try:
            return outcome_of(functions[self.name](**self.arguments))
        except (Exception, SystemExit) as error:
            return _raised(error)


class Toolbox(dict[str, Callable[..., Any]]):
    """The plain functions, on their way to a worker process. Each is `file.py:function`, or pickled."""

    def __init__(self, sources: Mapping[str, str | bytes]) -> None:
        super().__init__()
        self._sources = sources

    def warm_up(self) -> None:
        for name, source in self._sources.items():
            self[name] = load_function(source, "env.tools") if isinstance(source, str) else pickle.loads(source)


def _raised(error: BaseException) -> ToolResult:
    return failure(f"{type(error).__name__}: {error}", user_traceback(error))
