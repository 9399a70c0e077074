"""The ways in which model families write tool calls, and how to read each."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

_DEEPEST = 32

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]
"""Each tool's parameters, by name."""


class MalformedCallError(Exception):
    """The model began a call, and what followed is none. The message is for the model."""


@dataclass(frozen=True)
class ToolParser:
    opening: re.Pattern[str]
    read: Callable[[str, int, Schemas], tuple[Sequence[Call], int]]
    """From the end of an opening: the calls there, and where they end."""
    example: str

    def parse(self, text: str, schemas: Schemas) -> tuple[str, list[Call]]:
        """The text around the calls, and the calls."""
        around, calls, at = [], list[Call](), 0
        while found := self.opening.search(text, at):
            around.append(text[at : found.start()].strip())
            more, at = self.read(text, found.end(), schemas)
            calls += more
        return "\n".join(filter(None, [*around, text[at:].strip()])), calls


def _json_at(text: str, at: int) -> tuple[Any, int]:
    """The value, which must be one that can be written out again, and the end of the space after it."""
    try:
        value, end = json.JSONDecoder().raw_decode(text, _after_space(text, at))
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedCallError("it is not valid JSON") from None
    if _depth(value) > _DEEPEST:
        raise MalformedCallError("it is nested too deeply")
    return value, _after_space(text, end)


def _after_space(text: str, at: int) -> int:
    return len(text) - len(text[at:].lstrip())


def _depth(value: Any) -> int:
    level, depth = [value], 0
    while level := [
        item
        for node in level
        if isinstance(node, dict | list)
        for item in (node.values() if isinstance(node, dict) else node)
    ]:
        depth += 1
    return depth


def _call(value: Any) -> Call:
    if not isinstance(value, dict) or not isinstance(value.get("name"), str):
        raise MalformedCallError("it names no tool")
    arguments = value.get("arguments", value.get("parameters", {}))
    if isinstance(arguments, str):  # As OpenAI's API has them.
        arguments, _ = _json_at(arguments, 0)
    if not isinstance(arguments, dict):
        raise MalformedCallError("its arguments are not an object")
    return value["name"], arguments


def _closed(text: str, at: int) -> int:
    """A turn that ends after a whole call needs no closing tag."""
    if at < len(text) and not text.startswith("</tool_call>", at):
        raise MalformedCallError("</tool_call> does not follow it")
    return min(len(text), at + len("</tool_call>"))


def _hermes(text: str, at: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    value, end = _json_at(text, at)
    return [_call(value)], _closed(text, end)


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_WORDS = {"True": True, "False": False, "None": None}


def _tagged(text: str, at: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Values are bare, so only the tool's schema tells the text 7 from the number."""
    found = _FUNCTION.match(text, at)
    if not found or _PARAMETER.sub("", found[2]).strip():
        raise MalformedCallError("its tags are not complete")
    properties, arguments = schemas.get(found[1], {}).get("properties", {}), {}
    for name, written in _PARAMETER.findall(found[2]):
        arguments[name] = written
        if not _takes_text(properties.get(name)):
            try:
                value, end = _json_at(written, 0)
                arguments[name] = value if end == len(written) else written
            except MalformedCallError:
                arguments[name] = _PYTHON_WORDS.get(written, written)
    return [(found[1], arguments)], _closed(text, found.end())


def _takes_text(schema: Any) -> bool:
    choices = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    return any(isinstance(choice, dict) and "string" in (choice.get("type") or "") for choice in choices)


def _llama(text: str, at: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    value, end = _json_at(text, at)
    if end < len(text):
        raise MalformedCallError("a turn is one call and nothing else")
    return [_call(value)], end


_NAME_AND_ARGUMENTS = re.compile(r"\s*([^\s\[\]]+)\s*(?:\[CALL_ID\]\w*)?\[ARGS\]")


def _mistral(text: str, at: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """A JSON list up to tokenizer version 7, and `name[ARGS]{...}` since."""
    named = _NAME_AND_ARGUMENTS.match(text, at)
    value, end = _json_at(text, named.end() if named else at)
    if named:
        return [_call({"name": named[1], "arguments": value})], end
    return [_call(item) for item in (value if isinstance(value, list) and value else [value])], end


_TAG, _CALLS = re.compile("<tool_call>"), re.compile(r"\[TOOL_CALLS\]")

HERMES = ToolParser(_TAG, _hermes, '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>')
TOOL_PARSERS = (
    HERMES,
    ToolParser(
        _TAG, _tagged, "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
    ),
    ToolParser(_CALLS, _mistral, "a tool's name, and its arguments as a JSON object"),
    # An answer may be JSON too, so only one with a call's keys counts as a call.
    ToolParser(
        re.compile(
            r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"(?:.*"(?:parameters|arguments)"|[^}]*\Z)))', re.DOTALL
        ),
        _llama,
        '{"name": NAME, "parameters": {...}}',
    ),
)
