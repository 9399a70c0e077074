"""Parsers for the formats in which models write tool calls. To add one, give it an entry in `TOOL_PARSERS`.

transformers' `parse_response` is not used. It needs a response template that many tokenizers lack, it returns a call
that was cut off as if it were whole, and the published templates strip the white space around a string argument.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trimtab.core.reasoning_tags import HARMONY_CALL
from trimtab.tokenization.call_literals import LiteralReader

_MAX_DEPTH = 32

Call = tuple[str, dict[str, Any]]
Schemas = Mapping[str, Mapping[str, Any]]
"""The JSON schema of each tool's parameters, by the tool's name."""


class MalformedCallError(Exception):
    """The model began a tool call that cannot be parsed. The message is sent to the model."""


@dataclass(frozen=True)
class ToolParser:
    """One format of tool calls. `opening` matches the start of a call, and `example` is shown to the model.

    Unless `opening` is anchored at the start of the answer, it is a literal, since a stream looks for its beginnings.
    """

    opening: re.Pattern[str]
    read: Callable[[str, int, Schemas], tuple[Sequence[Call], int]]
    """Given the text and the position after an opening, it returns the calls there and the position after them."""
    example: str
    end_token: str | None = None
    """The token with which the model ends a turn that has calls, if it is not the one that ends an answer."""
    takes_text: bool = True
    """Whether templates of this format can render a turn's text before its calls."""
    signature: str | None = None
    """A text by which to recognize the format in a template, without parsing a call that it rendered."""
    write: Callable[[Sequence[Mapping[str, Any]]], str] | None = None
    """Given the name and the arguments of each call, it writes them, for a template that leaves out the calls."""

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
    except (ValueError, RecursionError):
        raise MalformedCallError("it is not valid JSON") from None
    _check_value(value)
    return value, _skip_space(text, end)


def _check_value(value: Any) -> None:
    try:
        json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError):
        raise MalformedCallError("it is not valid JSON") from None
    if _is_deeper(value, _MAX_DEPTH):
        raise MalformedCallError("it is nested too deeply")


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


def _skip_closing_tag(text: str, position: int, tag: str = "</tool_call>") -> int:
    """Return the position after the tag. A turn that ends after a complete call needs no closing tag."""
    if position < len(text) and not text.startswith(tag, position):
        raise MalformedCallError(f"{tag} does not follow it")
    return min(len(text), position + len(tag))


def _read_hermes(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    value, end = _read_json(text, position)
    return [_to_call(value)], _skip_closing_tag(text, end)


def _write_hermes(functions: Sequence[Mapping[str, Any]]) -> str:
    return "\n".join(f"<tool_call>\n{json_text(function)}\n</tool_call>" for function in functions)


def json_text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


_FUNCTION = re.compile(r"\s*<function=([^>\n]+)>(.*?)</function>\s*", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_PYTHON_LITERALS = {"True": True, "False": False, "None": None}


def _read_xml(text: str, position: int, schemas: Schemas, *, reads_null: bool = True) -> tuple[Sequence[Call], int]:
    """Read the format of Qwen3-Coder, Qwen3.5 and Nemotron 3."""
    match = _FUNCTION.match(text, position)
    if not match or _PARAMETER.sub("", match[2]).strip():
        raise MalformedCallError("its tags are not complete")
    arguments = _typed_arguments(_PARAMETER.findall(match[2]), schemas.get(match[1], {}), reads_null=reads_null)
    return [(match[1], arguments)], _skip_closing_tag(text, match.end())


_GLM_NAME = re.compile(r"\s*([^\s<>{}]+)\s*")
_GLM_ARGUMENT = re.compile(r"<arg_key>([^<]*)</arg_key>\s*<arg_value>(.*?)</arg_value>\s*", re.DOTALL)


def _read_glm(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read GLM's format. Only the closing tag shows that no argument was cut off, so it is required."""
    if not (name := _GLM_NAME.match(text, position)):
        raise MalformedCallError("it names no tool")
    pairs, position = [], name.end()
    while argument := _GLM_ARGUMENT.match(text, position):
        pairs.append((argument[1].strip(), argument[2]))
        position = argument.end()
    if not text.startswith("</tool_call>", position):
        raise MalformedCallError("its tags are not complete")
    arguments = _typed_arguments(pairs, schemas.get(name[1], {}), reads_null=True)
    return [(name[1], arguments)], _skip_closing_tag(text, position)


def _typed_arguments(
    pairs: Sequence[tuple[str, str]], schema: Mapping[str, Any], *, reads_null: bool
) -> dict[str, Any]:
    """Convert unquoted values. Only the schema tells the string "7" from the number."""
    arguments: dict[str, Any] = {}
    for name, raw in pairs:
        parameter = schema.get("properties", {}).get(name)
        arguments[name] = raw
        if reads_null and raw in ("null", "None") and _accepts(parameter, "null"):
            arguments[name] = None
        elif not _accepts(parameter, "string"):
            try:
                value, end = _read_json(raw, 0)
                arguments[name] = value if end == len(raw) else raw
            except MalformedCallError:
                arguments[name] = _PYTHON_LITERALS.get(raw, raw)
    return arguments


def _accepts(schema: Any, type_name: str) -> bool:
    choices = [schema, *schema.get("anyOf", [])] if isinstance(schema, dict) else []
    return any(isinstance(choice, dict) and type_name in (choice.get("type") or "") for choice in choices)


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


_HARMONY_RECIPIENT = re.compile(r"(?:functions\.)?([^\s<]+)<\|message\|>")


def _read_harmony(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read gpt-oss's format, after `from_harmony` has reduced the message's header to its recipient."""
    if not (recipient := _HARMONY_RECIPIENT.match(text, position)):
        raise MalformedCallError("its header is not complete")
    arguments, end = _read_json(text, recipient.end())
    if end < len(text):
        raise MalformedCallError("a turn ends after its one call")
    return [_to_call({"name": recipient[1], "arguments": arguments})], end


_GEMMA_NAME = re.compile(r"\s*call:([^\s{}<]+)\s*(?=\{)")


def _read_gemma(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read Gemma 4's format, in which keys are bare, and a special token encloses each string."""
    if not (name := _GEMMA_NAME.match(text, position)):
        raise MalformedCallError("it names no tool")
    reader = LiteralReader(text, name.end())
    try:
        arguments = reader.value()
    except (ValueError, RecursionError):
        raise MalformedCallError("its arguments are not well formed") from None
    _check_value(arguments)
    return [(name[1], arguments)], _skip_closing_tag(text, _skip_space(text, reader.position), "<tool_call|>")


def _read_python(text: str, position: int, schemas: Schemas, *, closing_tag: str) -> tuple[Sequence[Call], int]:
    """Read calls in Python's syntax: a list of them from LFM2, and one per line from Olmo 3."""
    reader = LiteralReader(text, position)
    try:
        calls = reader.items(reader.python_call, "]") if reader.skip("[") else [reader.python_call()]
        while (end := _skip_space(text, reader.position)) < len(text) and not text.startswith(closing_tag, end):
            calls.append(reader.python_call())
    except (ValueError, RecursionError):
        raise MalformedCallError("it is not a call with keyword arguments whose values are literals") from None
    if not calls:
        raise MalformedCallError("it names no tool")
    for _, arguments in calls:
        _check_value(arguments)
    return calls, _skip_closing_tag(text, end, closing_tag)


def _write_lfm(functions: Sequence[Mapping[str, Any]]) -> str:
    def call(function: Mapping[str, Any]) -> str:
        values = {
            k: repr(v) if v is None or isinstance(v, bool) else json_text(v) for k, v in function["arguments"].items()
        }
        return f"{function['name']}({', '.join(f'{key}={value}' for key, value in values.items())})"

    return f"<|tool_call_start|>[{', '.join(map(call, functions))}]<|tool_call_end|>"


_DEEPSEEK_BEGIN, _DEEPSEEK_END, _DEEPSEEK_SEPARATOR, _DEEPSEEK_BEGIN_ALL, _DEEPSEEK_END_ALL = (
    f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")
    for name in ("call begin", "call end", "sep", "calls begin", "calls end")
)
_DEEPSEEK_NAME = re.compile(
    rf"\s*{_DEEPSEEK_BEGIN}(?:function{_DEEPSEEK_SEPARATOR}([^\s<{{]+)\s*```(?:json)?|([^\s<]+){_DEEPSEEK_SEPARATOR})"
)


def _read_deepseek(text: str, position: int, schemas: Schemas) -> tuple[Sequence[Call], int]:
    """Read DeepSeek's format. The arguments are in a code block up to V3, and bare since V3.1."""
    calls = []
    while name := _DEEPSEEK_NAME.match(text, position):
        arguments, position = _read_json(text, name.end())
        calls.append(_to_call({"name": name[1] or name[2], "arguments": arguments}))
        if name[1]:
            position = _skip_space(text, _skip_closing_tag(text, position, "```"))
        position = _skip_closing_tag(text, position, _DEEPSEEK_END)
    if not calls:
        raise MalformedCallError("it names no tool")
    return calls, _skip_closing_tag(text, _skip_space(text, position), _DEEPSEEK_END_ALL)


def _deepseek_parser(example: str, signature: str) -> ToolParser:
    example = _DEEPSEEK_BEGIN_ALL + _DEEPSEEK_BEGIN + example + _DEEPSEEK_END + _DEEPSEEK_END_ALL
    return ToolParser(re.compile(_DEEPSEEK_BEGIN_ALL), _read_deepseek, example, signature=signature)


_TAG = re.compile("<tool_call>")
_XML_EXAMPLE = "<tool_call>\n<function=NAME>\n<parameter=KEY>\nVALUE\n</parameter>\n</function>\n</tool_call>"
# A Llama's answer may be JSON too, so only an object with a call's keys counts as a call.
_LLAMA_OPENING = re.compile(
    r'\A\s*(?:<\|python_tag\|>|(?=\{\s*"(?:name|type)"(?:.*"(?:parameters|arguments)"|[^}]*\Z)))', re.DOTALL
)

HERMES = ToolParser(
    _TAG,
    _read_hermes,
    '<tool_call>\n{"name": NAME, "arguments": {...}}\n</tool_call>',
    signature="<tool_call>",
    write=_write_hermes,
)
_MISTRAL = ToolParser(re.compile(r"\[TOOL_CALLS\]"), _read_mistral, "a tool's name, and its arguments as a JSON object")
_LLAMA = ToolParser(_LLAMA_OPENING, _read_llama, '{"name": NAME, "parameters": {...}}')
TOOL_PARSERS = (
    HERMES,
    ToolParser(_TAG, _read_xml, _XML_EXAMPLE),
    _MISTRAL,
    _LLAMA,
    ToolParser(_TAG, _read_glm, "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"),
    ToolParser(
        re.compile(re.escape(HARMONY_CALL)),
        _read_harmony,
        "a message to=functions.NAME in the commentary channel, with the arguments as a JSON object",
        end_token="<|call|>",
        takes_text=False,
    ),
    ToolParser(
        re.compile(r"<\|tool_call>"),
        _read_gemma,
        '<|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>,KEY:7}<tool_call|>',
        end_token="<|tool_response>",
        takes_text=False,
    ),
    ToolParser(
        re.compile(r"<\|tool_call_start\|>"),
        partial(_read_python, closing_tag="<|tool_call_end|>"),
        "<|tool_call_start|>[NAME(KEY=VALUE, ...)]<|tool_call_end|>",
        signature="List of tools: ",
        write=_write_lfm,
    ),
    ToolParser(
        re.compile("<function_calls>"),
        partial(_read_python, closing_tag="</function_calls>"),
        "<function_calls>NAME(KEY=VALUE, ...)</function_calls>",
        end_token="<|im_end|>",
        signature="<function_calls>",
    ),
    _deepseek_parser(f"function{_DEEPSEEK_SEPARATOR}NAME\n```json\n{{...}}\n```", f"```{_DEEPSEEK_END}"),
    _deepseek_parser(f"NAME{_DEEPSEEK_SEPARATOR}{{...}}", f"}}{_DEEPSEEK_END}"),
)
VERSION_1_PARSERS = (
    replace(HERMES, signature=None),
    ToolParser(_TAG, partial(_read_xml, reads_null=False), _XML_EXAMPLE),
    _MISTRAL,
    _LLAMA,
)
"""The parsers of version 1 of the chat formats, with which the first release's runs resume."""
