"""Parsers for the formats in which models write tool calls. To add one, give it an entry in `TOOL_PARSERS`."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_MAX_DEPTH = 32

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""


class MalformedCallError(Exception):
    """The model began a tool call that cannot be parsed. The message is sent to the model."""


@dataclass(frozen=True)
class ToolParser:
    """One format of tool calls. `opening` matches the start of a call, and `example` is shown to the model."""

    opening: re.Pattern[str]
    read: Callable[[str, int, Schemas], tuple[Sequence[Call], int]]
    """Given the text and the position after an opening, it returns the calls there and the position after them."""
    example: str

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """Return the text around the calls, and the calls."""
        around = []
        calls: list[Call] = []
        position = 0
        while match := self.opening.search(text, position):
            around.append(text[position : match.start()].strip())
            new_calls, position = self.read(text, match.end(), schemas)
            calls += new_calls
        return "\n".join(filter(None, [*around, text[position:].strip()])), calls


def _read_json(text: str, position: int) -> tuple[Any, int]:
    """Parse a JSON value that can be written out again. Return it, and the position after any white space."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, _skip_space(text, position))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedCallError("it is not valid JSON") from None
    if _is_deeper(value, _MAX_DEPTH):
        raise MalformedCallError("it is nested too deeply")
    return value, _skip_space(text, end)


def _skip_space(text: str, position: int) -> int:
    return len(text) - len(text[position:].lstrip())


def _is_deeper(value: Any, max_depth: int) -> bool:
    """Whether a JSON value has items more than `max_depth` levels down."""
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return any(max_depth == 0 or _is_deeper(item, max_depth - 1) for item in items)


def _to_call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise MalformedCallError("it names no tool")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # As OpenAI's API has them.
        arguments, _ = _read_json(arguments, 0)
    if not isinstance(arguments, dict):
        raise MalformedCallError("its arguments are not an object")
    return value["name"], arguments


def _skip_closing_tag(text: str, position: int) -> int:
    """Return the position after `</tool_call>`. A turn that ends after a complete call needs no closing tag."""
    if position < len(text) and not text.startswith("</tool_call>", position):
        raise MalformedCallError("</tool_call> does not follow it")
    return min(len(text), position + len("</tool_call>"))


def _read_hermes(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    value, end = _read_json(text, position)
    return [_to_call(value)], _skip_closing_tag(text, end)


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def _read_xml(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read Qwen3-Coder's format. Values are unquoted, so only the schema tells the string "7" from the number."""
    match = _FUNCTION.match(text, position)
    if not match or _PARAMETER.sub("", match[2]).strip():
        raise MalformedCallError("its tags are not complete")
    properties = schemas.get(match[1], {}).get("properties", {})
    arguments = {}
    for name, raw in _PARAMETER.findall(match[2]):
        arguments[name] = raw
        if not _accepts_string(properties.get(name)):
            try:
                value, end = _read_json(raw, 0)
                arguments[name] = value if end == len(raw) else raw
            except MalformedCallError:
                arguments[name] = _PYTHON_LITERALS.get(raw, raw)
    return [(match[1], arguments)], _skip_closing_tag(text, match.end())


def _accepts_string(schema: Any) -> bool:
    choices = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    return any(isinstance(choice, dict) and "string" in (choice.get("type") or "") for choice in choices)


def _read_llama(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    value, end = _read_json(text, position)
    if end < len(text):
        raise MalformedCallError("a turn is one call and nothing else")
    return [_to_call(value)], end


_NAME_AND_ARGUMENTS = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")


def _read_mistral(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read Mistral's format, which is a JSON list up to tokenizer version 7, and `name[ARGS]{...}` since."""
    named = _NAME_AND_ARGUMENTS.match(text, position)
    value, end = _read_json(text, named.end() if named else position)
    if named:
        return [_to_call({"name": named[1], "arguments": value})], end
    return [_to_call(item) for item in (value if isinstance(value, list) and value else [value])], end


_TAG = re.compile("<tool_call>")
_XML_EXAMPLE = "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
# A Llama's answer may be JSON too, so only an object with a call's keys counts as a call.
_LLAMA_OPENING = re.compile(
    r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"(?:.*"(?:parameters|arguments)"|[^}]*\Z)))', re.DOTALL
)

HERMES = ToolParser(_TAG, _read_hermes, '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>')
TOOL_PARSERS = (
    HERMES,
    ToolParser(_TAG, _read_xml, _XML_EXAMPLE),
    ToolParser(re.compile(r"\[TOOL_CALLS\]"), _read_mistral, "a tool's name, and its arguments as a JSON object"),
    ToolParser(_LLAMA_OPENING, _read_llama, '{"name": NAME, "parameters": {...}}'),
)
