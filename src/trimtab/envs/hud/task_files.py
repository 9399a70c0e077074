"""Reads the tasks of hud 0.4, where each row names its own MCP servers, setup calls and evaluation calls."""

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
from trimtab.envs.tools import MissingGradeError, to_reward

_REWARD_KEYS = ("reward", "grade", "score")
_CALL_REMEDY = 'Write {"name": ..., "arguments": {...}}, or a list of those.'
_AGENT_CONFIG_TYPES = {
    "system_prompt": str,
    "allowed_tools": list,
    "disallowed_tools": list,
    "response_tool_name": str,
    "append_setup_output": bool,
    "initial_screenshot": bool,
}

HudCall = tuple[str, dict[str, Any]]
"""The name of a tool, and its arguments."""


@dataclass(frozen=True)
class HudTask:
    """The hud settings of one row, including its `agent_config`."""

    servers: Sequence[McpServer] = ()
    setup: Sequence[HudCall] = ()
    evaluate: Sequence[HudCall] = ()
    agent_tools: Sequence[str] = ()
    system_prompt: str | None = None
    allowed_tools: Sequence[str] | None = None
    """Glob patterns, like `disallowed_tools`. None allows every tool."""
    disallowed_tools: Sequence[str] = ()
    response_tool_name: str | None = None
    append_setup_output: bool = True
    initial_screenshot: bool = True

    def allows(self, name: str) -> bool:
        """Whether the model may call this tool. Those that set up and evaluate the task are always hidden."""
        if any(name == hidden for hidden, _ in (*self.setup, *self.evaluate)):
            return False
        if self.agent_tools and name not in self.agent_tools:
            return False
        is_allowed = self.allowed_tools is None or any(fnmatchcase(name, glob) for glob in self.allowed_tools)
        return is_allowed and not any(fnmatchcase(name, glob) for glob in self.disallowed_tools)


def read_hud_task(row: Row, folders: Sequence[Path] = ()) -> HudTask:
    """Return the row's hud task, which is empty without `mcp_config`. `folders` hold the data. Raises RowError."""
    if (config := json_cell(row, "mcp_config")) is None:
        return HudTask()
    config = config.get("mcpServers", config) if isinstance(config, Mapping) else config
    # A columnar file gives each row the servers of all rows, with null for those that it lacks.
    named = _without_nulls(config) if isinstance(config, Mapping) else None
    if not named:
        remedy = 'Write {"NAME": {"command": ..., "args": [...]}}, or give a url.'
        raise RowError("mcp_config names no server.", remedy=remedy)
    servers = [_read_server(name, entry, folders) for name, entry in named.items()]
    if len(servers) > 1:  # As in hud, each tool's name then starts with its server's.
        servers = [replace(server, prefix=f"{name}_") for name, server in zip(named, servers, strict=True)]
    allowed = json_cell(row, "agent_tools") or []
    system = _cell(row, "system_prompt")
    if not isinstance(allowed, list | tuple) or not all(isinstance(name, str) for name in allowed):
        raise RowError("agent_tools is not a list of names.", remedy="Write it as one, or leave it out.")
    if not isinstance(system, str | None):
        raise RowError("system_prompt is not text.", remedy="Write it as text, or leave it out.")
    agent = _read_agent_config(row)
    system = "\n\n".join(filter(None, [system, agent.pop("system_prompt", None)])) or None
    setup, evaluate = _read_calls(row, "setup_tool"), _read_calls(row, "evaluate_tool")
    return HudTask(servers, setup, evaluate, agent_tools=allowed, system_prompt=system, **agent)


def parse_reward(results: Sequence[Any]) -> float | None:
    """Return the first reward in the evaluation's results, whether structured or in JSON text."""
    for result in results:
        candidates = [result.structured_content]
        for block in result.content:
            with suppress(ValueError, RecursionError):
                candidates.append(json.loads(getattr(block, "text", "")))
        for candidate in (item for item in candidates if isinstance(item, Mapping)):
            for key in _REWARD_KEYS:
                if key in candidate:
                    return to_reward(candidate[key])
            if isinstance(candidate.get("subscores"), Mapping) and isinstance(candidate.get("weights"), Mapping):
                return _weighted_sum(candidate["subscores"], candidate["weights"])
    raise MissingGradeError(f"The task's evaluate_tool returned no {' or '.join(_REWARD_KEYS)}. Make it return one.")


def _weighted_sum(subscores: Mapping[str, Any], weights: Mapping[str, Any]) -> float:
    """As in hud, a subscore with no weight does not count, and the weights are not normalized."""
    try:
        return sum((float(score) * float(weights[name]) for name, score in subscores.items() if name in weights), 0.0)
    except ValueError as error:
        raise TypeError(f"subscores and weights must be numbers ({error})") from None


def _read_agent_config(row: Row) -> dict[str, Any]:
    entry = json_cell(row, "agent_config") or {}
    if not isinstance(entry, Mapping):
        raise RowError("agent_config is not an object.", remedy='Write one, such as {"allowed_tools": ["search"]}.')
    config = _without_nulls(entry)
    for name, value in config.items():
        if (expected := _AGENT_CONFIG_TYPES.get(name)) is None:
            raise RowError(f"agent_config has the unknown key {name}.", remedy=did_you_mean(name, _AGENT_CONFIG_TYPES))
        if not isinstance(value, expected) or (isinstance(value, list) and not all(isinstance(v, str) for v in value)):
            wanted = {str: "text", list: "a list of names", bool: "true or false"}[expected]
            raise RowError(f"agent_config.{name} must be {wanted}.")
    return config


def _cell(row: Row, name: str) -> Any:
    value = row.get(name)
    return None if isinstance(value, str) and not value.strip() else value


def json_cell(row: Row, name: str) -> Any:
    """Return a cell's value, which a CSV file or a Hub dataset holds as JSON text."""
    try:
        return json.loads(value) if isinstance(value := _cell(row, name), str) else value
    except (ValueError, RecursionError) as error:
        raise RowError(f"{name} is text, and not valid JSON ({error}).", remedy="Correct it.") from None


def _without_nulls(mapping: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in mapping.items() if value is not None}


def _read_server(name: str, entry: Any, folders: Sequence[Path]) -> McpServer:
    where = f"mcp_config.{name}"
    entry = _without_nulls(entry) if isinstance(entry, Mapping) else {}
    if ("command" in entry) == ("url" in entry):
        raise RowError(f"{where} needs a command or a url.", remedy="Give one of them.")
    if "sse" in (entry.get("transport"), entry.get("type")):
        raise RowError(f"{where} asks for the retired SSE transport.", remedy="Serve it over streamable HTTP.")
    for key, expected in {"command": str, "url": str, "cwd": str, "args": list, "env": dict, "headers": dict}.items():
        if not isinstance(entry.get(key, expected()), expected):
            problem = f"{where} has {key} as a {type(entry[key]).__name__}."
            raise RowError(problem, remedy=f"Write it as a {expected.__name__}.")
    env, headers = ({k: str(v) for k, v in _without_nulls(entry.get(key, {})).items()} for key in ("env", "headers"))
    if "url" in entry:
        return McpServer(url=entry["url"], headers=headers)
    command, args = entry["command"], tuple(map(str, entry.get("args", ())))
    cwd = entry.get("cwd") or _working_folder([command, *args], folders)
    return McpServer(command=command, args=args, env=env, cwd=cwd)


def _working_folder(words: Sequence[str], folders: Sequence[Path]) -> str | None:
    """Return the data folder if the command names a file that exists only there. Otherwise, as in hud, None."""
    absent = [word for word in words if not os.path.exists(word)]  # noqa: PTH110 (Path.exists raises on a long name)
    return next((str(f) for f in folders if any(os.path.isfile(f / word) for word in absent)), None)  # noqa: PTH113


def _read_calls(row: Row, name: str) -> list[HudCall]:
    entry = json_cell(row, name) or []
    calls = []
    for call in entry if isinstance(entry, list | tuple) else [entry]:
        if not isinstance(call, Mapping) or not isinstance(call.get("name"), str):
            raise RowError(f"{name} names no tool.", remedy=_CALL_REMEDY)
        if not isinstance(arguments := json_cell(call, "arguments") or {}, Mapping):
            raise RowError(f"the arguments in {name} are not an object.", remedy=_CALL_REMEDY)
        calls.append((call["name"], dict(arguments)))
    return calls
