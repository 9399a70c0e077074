"""Shows tools to a model, and parses its tool calls, in the format of its chat template.

If the template ignores tools, or writes calls in a format that no parser reads, trimtab falls back on the Hermes
format: it describes the tools in the system prompt, and writes calls and results as text.
"""

import json
import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from trimtab.core.records import Message
from trimtab.data.messages import content_parts
from trimtab.tokenization.chat_template import ANSWER_TEXT, PROBE_ANSWER, PROBE_QUESTION, ChatTemplate, Tools
from trimtab.tokenization.reasoning import THINK_CLOSE, THINK_OPEN
from trimtab.tokenization.tool_parsers import HERMES, TOOL_PARSERS, MalformedCallError, ToolParser

log = logging.getLogger(__name__)


def _tool_call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    # Mistral's templates insist on ids of nine letters and digits.
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


_NAME, _KEY, _DESCRIPTION, _RESULT = "probe_name", "probe_key", "probe_description", "probe_result"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_CALL = _tool_call(0, _NAME, {_KEY: "7"})
PROBE_TOOL_USE: list[Message] = [
    PROBE_QUESTION,
    {"role": "assistant", "content": "", "tool_calls": [_CALL]},
    {"role": "tool", "name": _NAME, "tool_call_id": _CALL["id"], "content": _RESULT},
]


class ToolFormat:
    """The format of tools and calls under one chat template. `end_texts` returns the tokens that end a turn."""

    def __init__(self, template: ChatTemplate, end_texts: Callable[[], Sequence[str]]) -> None:
        self._template = template
        self._end_texts = end_texts
        self._parser: ToolParser | None = None
        self._is_unparsable = False
        self._has_logged_fallback = False

    def select_parser(self) -> ToolParser:
        """Return the parser for the template's calls. If it has none, render all tools in the fallback from now on.

        Call this before rendering a prompt to sample from. SFT parses no calls, so it keeps the template's format.
        """
        if self._parser is None:
            own_parser = self._find_parser() if self._template_takes_tools else None
            self._is_unparsable = self._template_takes_tools and own_parser is None
            self._parser = own_parser or HERMES
        return self._parser

    def for_template(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Return the messages and the tools as the chat template must be given them."""
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if not uses_tools or (self._template_takes_tools and not self._is_unparsable):
            return messages, tools
        if not self._has_logged_fallback:
            self._has_logged_fallback = True
            log.info(
                "The chat template %s, so tools are described in the system prompt, and called in <tool_call> tags.",
                "writes calls in a form that trimtab cannot read" if self._is_unparsable else "ignores tools",
            )
        messages = _calls_as_text(messages)
        return _describe_tools(messages, tools, self._template_takes_system) if tools else messages, None

    def forced_call_prefix(self, tools: list[Any]) -> str:
        """Return the text that forces a call. It ends at the model's first choice: the tool, or else its arguments."""
        name = tools[0]["function"]["name"]
        before_name, _, after_name = self._example_call.partition(_NAME)
        if len(tools) > 1 or not re.fullmatch(r"[\w.-]+", name):
            return before_name
        return before_name + name + re.sub(r'\s*(\{"|<parameter=)\Z', "", after_name.partition(_KEY)[0])

    def parse(self, text: str, tools: list[Any], calls_so_far: int) -> tuple[Message | None, str | None]:
        """Return the assistant's message if the text has tool calls, and an error for the model if one is malformed."""
        reasoning, closing_tag, answer = text.rpartition(THINK_CLOSE)
        if not closing_tag and text.lstrip().startswith(THINK_OPEN):
            return None, None  # A call inside the reasoning is not made.
        parser = self.select_parser()
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        try:
            content, calls = parser.parse(answer, schemas)
        except MalformedCallError as error:
            return None, f"Error: the tool call cannot be read, because {error}. Write:\n{parser.example}"
        if not calls:
            return None, None
        if closing_tag:
            content = f"{reasoning}{closing_tag}\n\n{content}"
        tool_calls = [_tool_call(number, *call) for number, call in enumerate(calls, start=calls_so_far)]
        return {"role": "assistant", "content": content, "tool_calls": tool_calls}, None

    def _find_parser(self) -> ToolParser | None:
        text = self._render_probe_call()
        for parser in TOOL_PARSERS:
            with suppress(MalformedCallError):
                if parser.parse(text, {_NAME: _PARAMETERS})[1] == [(_NAME, {_KEY: "7"})]:
                    return parser
        return None

    @cached_property
    def _example_call(self) -> str:
        self.select_parser()  # It decides whether the template's own format is used.
        return self._render_probe_call()

    def _render_probe_call(self) -> str:
        """Return what the model would write to make the probe's call, without the token that ends its turn."""
        prompt = self._render([PROBE_QUESTION], add_generation_prompt=True)
        with_call = self._render(PROBE_TOOL_USE[:2], add_generation_prompt=False)
        if with_call.startswith(prompt):
            text = with_call[len(prompt) :]
        else:  # The generation prompt differs from the start of a finished turn. It may open a reasoning block.
            with_answer = self._render([PROBE_QUESTION, PROBE_ANSWER], add_generation_prompt=False)
            text = with_call[with_answer.find(ANSWER_TEXT) :].lstrip()
            if prompt.rstrip().endswith(THINK_OPEN):
                text = f"\n{THINK_CLOSE}\n\n{text}"
        return text[: min((text.index(end) for end in self._end_texts() if end in text), default=len(text))]

    def _render(self, messages: list[Message], *, add_generation_prompt: bool) -> str:
        return self._template.render(*self.for_template(messages, _TOOLS), add_generation_prompt=add_generation_prompt)

    @cached_property
    def _template_takes_tools(self) -> bool:
        with_call = self._template.probe(PROBE_TOOL_USE, _TOOLS, add_generation_prompt=True)
        prompt = self._template.probe([PROBE_QUESTION], _TOOLS, add_generation_prompt=True)
        return _DESCRIPTION in prompt and _RESULT in with_call and with_call.count(_KEY) > prompt.count(_KEY)

    @cached_property
    def _template_takes_system(self) -> bool:
        messages = [{"role": "system", "content": _RESULT}, PROBE_QUESTION]
        return _RESULT in self._template.probe(messages, add_generation_prompt=True)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Write calls into the assistant's text and results into the user's, so that the two roles alternate."""
    converted: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            role, content = "user", _concatenate("<tool_response>\n", content, "\n</tool_response>")
        for call in message.get("tool_calls", ()):
            separator = "\n" if content else ""
            content = _concatenate(content, separator, f"<tool_call>\n{_to_json(call['function'])}\n</tool_call>")
        if role == "user" and follows_result:
            content = _concatenate(converted.pop()["content"], "\n", content)
        follows_result = message["role"] == "tool" or (follows_result and role == "user")
        reasoning = {key: value for key, value in message.items() if key == "reasoning_content"}
        converted.append({"role": role, "content": content} | reasoning)
    return converted


def _describe_tools(messages: list[Message], tools: list[Any], takes_system: bool) -> list[Message]:
    """Describe the tools in the system prompt, or in the first message if the template takes no system prompt."""
    listing = "\n".join(_to_json(tool.get("function", tool) if isinstance(tool, dict) else tool) for tool in tools)
    system: Any = f"You have these tools:\n{listing}\nTo call one, write:\n{HERMES.example}"
    if messages[0]["role"] == "system":
        system = _concatenate(messages[0]["content"], "\n\n", system)
        messages = messages[1:]
    if takes_system or not messages:
        return [{"role": "system", "content": system}, *messages]
    return [messages[0] | {"content": _concatenate(system, "\n\n", messages[0]["content"])}, *messages[1:]]


def _concatenate(*contents: Any) -> Any:
    """Join message contents, each of which is a string or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    parts: list[Any] = []
    for content in contents:
        for part in content_parts(content):
            if part["type"] == "text" and parts and parts[-1]["type"] == "text":
                part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
            parts.append(part)
    return parts


def _to_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
