"""hud's task files: each row brings its own MCP servers, set-up and reward."""

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from trimtab.core.errors import did_you_mean
from trimtab.core.records import Row
from trimtab.data.errors import RowError
from trimtab.envs.mcp_server import McpServer
from trimtab.envs.tools import as_reward

_REWARD_KEYS = ("reward", "grade", "score")
_A_CALL = 'Write {"name": ..., "arguments": {...}}, or a list of those.'
_AGENT_CONFIG = {
    "system_prompt": str,
    "allowed_tools": list,
    "disallowed_tools": list,
    "response_tool_name": str,
    "append_setup_output": bool,
    "initial_screenshot": bool,
}

Call = tuple[str, dict[str, Any]]


@dataclass(frozen=True)
class HudTask:
    servers: Sequence[McpServer] = ()
    setup: Sequence[Call] = ()
    evaluate: Sequence[Call] = ()
    agent_tools: Sequence[str] = ()
    system_prompt: str | None = None
    allowed_tools: Sequence[str] | None = None
    """Globs, as are `disallowed_tools`. None allows every tool."""
    disallowed_tools: Sequence[str] = ()
    response_tool_name: str | None = None
    append_setup_output: bool = True
    initial_screenshot: bool = True

    def offers(self, name: str) -> bool:
        """Whether the model may call this tool. Those that set up and evaluate the task are always hidden."""
        if any(name == hidden for hidden, _ in (*self.setup, *self.evaluate)):
            return False
        if self.agent_tools and name not in self.agent_tools:
            return False
        is_allowed = self.allowed_tools is None or any(fnmatchcase(name, glob) for glob in self.allowed_tools)
        return is_allowed and not any(fnmatchcase(name, glob) for glob in self.disallowed_tools)


def read_task(row: Row, folders: Sequence[Path] = ()) -> HudTask:
    """`folders` hold the task files. A row that is no hud task gives an empty one. Raises RowError."""
    if (config := _object(row, "mcp_config")) is None:
        return HudTask()
    config = config.get("mcpServers", config) if isinstance(config, Mapping) else config
    # A columnar file gives each row the servers of all rows, with null for those that it lacks.
    named = _without_nulls(config) if isinstance(config, Mapping) else None
    if not named:
        raise RowError('mcp_config names no server. Write {"NAME": {"command": ..., "args": [...]}}, or give a url.')
    # As in hud, a tool's name starts with its server's if there are several.
    servers = [replace(_server(n, each, folders), prefix=f"{n}_" * (len(named) > 1)) for n, each in named.items()]
    allowed, system = _object(row, "agent_tools") or [], _cell(row, "system_prompt")
    if not isinstance(allowed, list | tuple) or not all(isinstance(name, str) for name in allowed):
        raise RowError("agent_tools is not a list of names. Write it as one, or leave it out.")
    if not isinstance(system, str | None):
        raise RowError("system_prompt is not text. Write it as text, or leave it out.")
    agent = _agent_config(row)
    system = "\n\n".join(filter(None, [system, agent.pop("system_prompt", None)])) or None
    return HudTask(servers, _calls(row, "setup_tool"), _calls(row, "evaluate_tool"), allowed, system, **agent)


def reward_in(results: Sequence[Any]) -> float | None:
    """From the first of the evaluation's results that has one, structured or as JSON text. With none it is 0."""
    for result in results:
        candidates = [result.structured_content]
        for block in result.content:
            with suppress(ValueError, RecursionError):
                candidates.append(json.loads(getattr(block, "text", "")))
        for found in (candidate for candidate in candidates if isinstance(candidate, Mapping)):
            for key in _REWARD_KEYS:
                if key in found:
                    return as_reward(found[key])
            if isinstance(found.get("subscores"), Mapping) and isinstance(found.get("weights"), Mapping):
                return _weighted_sum(found["subscores"], found["weights"])
    return 0.0


def _weighted_sum(subscores: Mapping[str, Any], weights: Mapping[str, Any]) -> float | None:
    """As in hud, a subscore with no weight does not count, and the weights are not normalized."""
    try:
        return as_reward(
            sum(float(score) * float(weights[name]) for name, score in subscores.items() if name in weights)
        )
    except ValueError as error:
        raise TypeError(f"subscores and weights must be numbers ({error})") from None


def _agent_config(row: Row) -> dict[str, Any]:
    given = _object(row, "agent_config") or {}
    if not isinstance(given, Mapping):
        raise RowError('agent_config is not an object. Write one, such as {"allowed_tools": ["search"]}.')
    config = _without_nulls(given)
    for name, value in config.items():
        if (kind := _AGENT_CONFIG.get(name)) is None:
            raise RowError(f"agent_config has the unknown key {name}. {did_you_mean(name, _AGENT_CONFIG)}")
        if not isinstance(value, kind) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
            wanted = {str: "text", list: "a list of names", bool: "true or false"}[kind]
            raise RowError(f"agent_config.{name} must be {wanted}.")
    return config


def _cell(row: Row, name: str) -> Any:
    value = row.get(name)
    return None if isinstance(value, str) and not value.strip() else value


def _object(row: Row, name: str) -> Any:
    try:
        return json.loads(value) if isinstance(value := _cell(row, name), str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"{name} is text, and not valid JSON ({error}). Correct it.") from None


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _server(name: str, given: Any, folders: Sequence[Path]) -> McpServer:
    def problem(text: str) -> RowError:
        return RowError(f"mcp_config.{name} {text}")

    given = _without_nulls(given) if isinstance(given, Mapping) else {}
    if ("command" in given) == ("url" in given):
        raise problem("needs a command or a url. Give one of them.")
    if "sse" in (given.get("transport"), given.get("type")):
        raise problem("asks for the SSE transport, which MCP has retired. Serve it over streamable HTTP.")
    for key, kind in {"command": str, "url": str, "cwd": str, "args": list, "env": dict, "headers": dict}.items():
        if not isinstance(given.get(key, kind()), kind):
            raise problem(f"has {key} as a {type(given[key]).__name__}. Write it as a {kind.__name__}.")
    env, headers = ({k: str(v) for k, v in _without_nulls(given.get(key, {})).items()} for key in ("env", "headers"))
    if "url" in given:
        return McpServer(url=given["url"], headers=headers)
    command, args = given["command"], tuple(map(str, given.get("args", ())))
    return McpServer(command=command, args=args, env=env, cwd=given.get("cwd") or _home([command, *args], folders))


def _home(words: Sequence[str], folders: Sequence[Path]) -> str | None:
    """hud starts a server in the shell's folder. So do we, unless it names a file that is only beside the tasks."""
    absent = [word for word in words if not os.path.exists(word)]  # noqa: PTH110 (Path.exists raises on a long name)
    return next((str(f) for f in folders if any(os.path.isfile(f / word) for word in absent)), None)  # noqa: PTH113


def _calls(row: Row, name: str) -> list[Call]:
    given, calls = _object(row, name) or [], []
    for call in given if isinstance(given, list | tuple) else [given]:
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise RowError(f"{name} names no tool. {_A_CALL}")
        if not isinstance(arguments := _object(call, "arguments") or {}, Mapping):
            raise RowError(f"the arguments in {name} are not an object. {_A_CALL}")
        calls.append((call["name"], dict(arguments)))
    return calls
