"""Shows tools to a model, and parses its tool calls, in the format of its chat template.

Some templates do only part of that, and trimtab does the rest in the model's format: DeepSeek's leave out the tools,
and SmolLM3's and the first LFM2's leave out the calls. If the template ignores tools, or writes calls in a format that
no parser reads, trimtab falls back on the Hermes format: it describes the tools in the system prompt, and writes calls
and results as text.
"""

import logging
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from trimtab.core.reasoning_tags import THINK_CLOSE, THINK_OPEN
from trimtab.core.records import Message
from trimtab.core.text import find_partial
from trimtab.data.messages import content_parts
from trimtab.tokenization.chat_template import ANSWER_TEXT, PROBE_ANSWER, PROBE_QUESTION, ChatTemplate, Tools
from trimtab.tokenization.reasoning import ReasoningFormat
from trimtab.tokenization.tool_parsers import (
    HERMES,
    TOOL_PARSERS,
    VERSION_1_PARSERS,
    MalformedCallError,
    ToolParser,
    json_text,
)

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


@dataclass(frozen=True)
class _PartialSupport:
    """A template that is for a known format, and renders results. It renders either the tools or the calls."""

    parser: ToolParser
    renders_tools: bool
    takes_json_arguments: bool = False


class ToolFormat:
    """The format of tools and calls under one chat template. `end_texts` returns the tokens that end a turn."""

    def __init__(
        self,
        template: ChatTemplate,
        reasoning: ReasoningFormat,
        end_texts: Callable[[], Sequence[str]],
        format_version: int,
    ) -> None:
        self._template = template
        self._reasoning = reasoning
        self._end_texts = end_texts
        self._format_version = format_version
        self._parsers = TOOL_PARSERS if format_version > 1 else VERSION_1_PARSERS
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
            self._parser = own_parser or (self._partial.parser if self._partial else HERMES)
        return self._parser

    def end_of_call_token(self) -> str | None:
        """Return the token, if there is one, that ends only a turn with calls. A config may not list it as EOS."""
        source = self._template.source or ""
        parsers = (parser for parser in self._parsers if (parser.signature or "") in source)
        return next((parser.end_token for parser in parsers if parser.end_token and parser.end_token in source), None)

    def for_template(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        """Return the messages and the tools as the chat template must be given them."""
        uses_tools = tools or any(message["role"] == "tool" or message.get("tool_calls") for message in messages)
        if not uses_tools or (self._template_takes_tools and not self._is_unparsable):
            return messages, tools
        if partial := self._partial:
            if partial.renders_tools:
                return [_with_calls_in_content(message, partial.parser) for message in messages], tools
            if partial.takes_json_arguments:
                messages = list(map(_with_json_arguments, messages))
            return self._describe_tools(messages, tools, partial.parser), None
        if not self._has_logged_fallback:
            self._has_logged_fallback = True
            log.info(
                "The chat template %s, so tools are described in the system prompt, and called in <tool_call> tags.",
                "writes calls in a form that trimtab cannot read" if self._is_unparsable else "ignores tools",
            )
        return self._describe_tools(_calls_as_text(messages), tools, HERMES), None

    def forced_call_prefix(self, tools: list[Any]) -> str:
        """Return the text that forces a call. It ends at the model's first choice: the tool, or else its arguments."""
        name = tools[0]["function"]["name"]
        before_name, _, after_name = self._example_call.partition(_NAME)
        if len(tools) > 1 or not re.fullmatch(r"[\w.-]+", name):
            return before_name
        return before_name + name + re.sub(r'\s*(\{"|<parameter=|<arg_key>)\Z', "", after_name.partition(_KEY)[0])

    def is_call_token(self, token: str) -> bool:
        """Whether a special token is part of how calls are written, so that `parse` must see it."""
        return token in self._example_call or token in self.select_parser().example

    def call_start(self, text: str, *, is_whole: bool) -> int:
        """Return where a call begins in a part of an answer, or may turn out to begin. If none can, return its length.

        `is_whole` says that nothing but white space came before the text.
        """
        opening = self.select_parser().opening
        if opening.pattern.startswith(r"\A"):  # The call is the whole answer, and only its end tells it from JSON.
            return 0 if is_whole and text.lstrip().startswith(("{", "<|python_tag|>")) else len(text)
        return find_partial(text, [opening.pattern.replace("\\", "")])

    def parse(
        self, text: str, tools: list[Any], calls_so_far: int, *, starts_in_reasoning: bool
    ) -> tuple[Message | None, str | None]:
        """Return the assistant's message if the text has tool calls, and an error for the model if one is malformed.

        `text` is what `ReasoningFormat.readable` returns.
        """
        parser = self.select_parser()
        if not text.lstrip().startswith(self._reasoning.opening_tag):  # A model may close a block that it did not open.
            starts_in_reasoning |= THINK_CLOSE in parser.opening.split(text, maxsplit=1)[0]
        reasoning, answer = self._reasoning.split(text, is_opened=starts_in_reasoning)
        if answer is None:
            return None, None  # A call inside the reasoning is not made.
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        try:
            content, calls = parser.parse(answer, schemas)
        except MalformedCallError as error:
            return None, f"Error: the tool call cannot be read, because {error}. Write:\n{parser.example}"
        if not calls:
            return None, None
        content = reasoning + ("\n\n" if reasoning.endswith(THINK_CLOSE) else "") + content
        tool_calls = [_tool_call(number, *call) for number, call in enumerate(calls, start=calls_so_far)]
        return {"role": "assistant", "content": content, "tool_calls": tool_calls}, None

    def _find_parser(self) -> ToolParser | None:
        text = self._reasoning.readable(self._render_probe_call())
        for parser in self._parsers:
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
            if self._format_version == 1 and prompt.rstrip().endswith(THINK_OPEN):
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
    def _partial(self) -> _PartialSupport | None:
        """How the template renders tool use, if it leaves out either the tools or the calls of a known format."""
        if self._template_takes_tools:
            return None
        prompt = self._template.probe([PROBE_QUESTION], _TOOLS, add_generation_prompt=True)
        renders_tools = _DESCRIPTION in prompt
        for takes_json_arguments in (False, True):
            messages = list(map(_with_json_arguments, PROBE_TOOL_USE)) if takes_json_arguments else PROBE_TOOL_USE
            text = self._template.probe(messages, _TOOLS, add_generation_prompt=True)
            renders_calls = text.count(_KEY) > prompt.count(_KEY)
            if _RESULT not in text or renders_tools == renders_calls:
                continue
            for parser in self._parsers:
                if parser.signature and parser.signature in text and (renders_calls or parser.write):
                    return _PartialSupport(parser, renders_tools, takes_json_arguments)
        return None

    def _describe_tools(self, messages: list[Message], tools: Tools, parser: ToolParser) -> list[Message]:
        """Describe the tools in the system prompt, or in the first message if the template takes no system prompt."""
        if not tools:
            return messages
        listing = "\n".join(json_text(tool.get("function", tool) if isinstance(tool, dict) else tool) for tool in tools)
        system: Any = f"You have these tools:\n{listing}\nTo call one, write:\n{parser.example}"
        if messages[0]["role"] == "system":
            system = _concatenate(messages[0]["content"], "\n\n", system)
            messages = messages[1:]
        if self._template_takes_system or not messages:
            return [{"role": "system", "content": system}, *messages]
        return [messages[0] | {"content": _concatenate(system, "\n\n", messages[0]["content"])}, *messages[1:]]

    @cached_property
    def _template_takes_system(self) -> bool:
        messages = [{"role": "system", "content": _RESULT}, PROBE_QUESTION]
        return _RESULT in self._template.probe(messages, add_generation_prompt=True)


def _calls_as_text(messages: list[Message]) -> list[Message]:
    """Write calls into the assistant's text and results into the user's, so that the two roles alternate."""
    converted: list[Message] = []
    follows_result = False
    for message in messages:
        role, content = message["role"], _with_calls_in_content(message, HERMES).get("content") or ""
        if role == "tool":
            role, content = "user", _concatenate("<tool_response>\n", content, "\n</tool_response>")
        if role == "user" and follows_result:
            content = _concatenate(converted.pop()["content"], "\n", content)
        follows_result = message["role"] == "tool" or (follows_result and role == "user")
        reasoning = {key: value for key, value in message.items() if key == "reasoning_content"}
        converted.append({"role": role, "content": content} | reasoning)
    return converted


def _with_calls_in_content(message: Message, parser: ToolParser) -> Message:
    if not message.get("tool_calls"):
        return message
    assert parser.write
    content = message.get("content") or ""
    calls = parser.write([call["function"] for call in message["tool_calls"]])
    others = {key: value for key, value in message.items() if key != "tool_calls"}
    return others | {"content": _concatenate(content, "\n" if content else "", calls)}


def _with_json_arguments(message: Message) -> Message:
    if not message.get("tool_calls"):
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": json_text(call["function"]["arguments"])}}
        for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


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
