"""Tool schemas and tool calls, from the forms that datasets use to the one that chat templates take."""

import json
from collections.abc import Mapping
from typing import Any

from trimtab.data.errors import RowError

_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")


def read_tools(value: Any, column: str) -> list[dict[str, Any]] | None:
    """Return each schema as `{"type": "function", "function": {...}}`, or None if the cell lists no tool."""
    try:
        return [_tool(_decode(schema)) for schema in _as_list(_decode(value))] or None
    except (ValueError, RecursionError):
        raise RowError(
            f'the tools in the column "{column}" are not a list of JSON schemas with names. '
            f"Write one, or set data.ignore: [{column}]."
        ) from None


def read_calls(value: Any, number: int) -> list[dict[str, Any]]:
    """Return the calls of message `number` in OpenAI's present form, with the arguments as an object."""
    try:
        return [_call(_decode(call)) for call in _as_list(_decode(value))]
    except (ValueError, RecursionError):
        raise RowError(
            f"a tool call in message {number} cannot be read. "
            'Write tool_calls as a list of {"function": {"name": ..., "arguments": {...}}}, in valid JSON.'
        ) from None


def _tool(schema: Any) -> dict[str, Any]:
    function = _function(schema)
    if function is schema:  # OpenAI's older `functions`, ShareGPT and Anthropic have no wrapper.
        renamed = {"input_schema": "parameters"}
        function = {renamed.get(key, key): item for key, item in function.items() if key != "type"}
        schema = {}
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": _decode(function["parameters"]) or {}}
    return {**schema, "function": function} if "type" in schema else {"type": "function", "function": function}


def _call(call: Any) -> dict[str, Any]:
    function = _function(call)
    arguments = next((_decode(function[key]) for key in _ARGUMENT_KEYS if function.get(key) is not None), None)
    if arguments is None and function.keys() - {"name", "id", "type", "index", *_ARGUMENT_KEYS}:
        raise ValueError("the arguments are under an unknown key")
    if not isinstance(arguments, Mapping | None):
        raise ValueError("the arguments are not an object")
    plain = {"type": "function", "function": {"name": function["name"], "arguments": dict(arguments or {})}}
    return {"id": call["id"]} | plain if call.get("id") else plain


def _function(wrapped: Any) -> Mapping[str, Any]:
    function = (_decode(wrapped.get("function")) or wrapped) if isinstance(wrapped, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise ValueError("it has no name")
    return function


def _decode(value: Any) -> Any:
    """Parse JSON text, as many times as it was encoded."""
    while isinstance(value, str):
        value = json.loads(value) if value.strip() else None
    return value


def _as_list(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return list(value)
    return [] if value is None else [value]
