"""How a model is told of tools, and how it calls them. The chat template is asked, never the model's name."""

from __future__ import annotations

import json
import logging
import re
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any

from trimtab.core.records import Message
from trimtab.data.errors import RowError
from trimtab.tokenization.tool_parsers import HERMES, TOOL_PARSERS, MalformedCallError, ToolParser

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer

log = logging.getLogger(__name__)

_NAME, _KEY, _DESCRIPTION, _RESULT = "probe_name", "probe_key", "probe_description", "probe_result"
_PARAMETERS = {"type": "object", "properties": {_KEY: {"type": "string", "description": "A key."}}, "required": [_KEY]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": _DESCRIPTION, "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "Hello"}
_HOW_TO_CALL = f"To call one, write:\n{HERMES.example}"


class ToolFormat:
    def __init__(self, tokenizer: ChatTokenizer) -> None:
        self._tokenizer = tokenizer
        self._cannot_read = False
        self._has_told = False

    def prepared(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        """Messages and tools as the chat template must be given them."""
        if not tools and not any(m["role"] == "tool" or m.get("tool_calls") for m in messages):
            return messages, tools
        if self._template_takes_tools and not self._cannot_read:
            return messages, tools
        if not self._has_told:
            self._has_told = True
            cause = "writes calls in a form that trimtab cannot read" if self._cannot_read else "ignores tools"
            log.info(
                "The chat template %s, so tools are described in the system prompt, and called in <tool_call> tags.",
                cause,
            )
        return _described(_as_text(messages), tools, self._template_takes_system), None

    @cached_property
    def dialect(self) -> ToolParser:
        """The one that reads a call as the template writes it. Ask before rendering a prompt to sample from."""
        if self._template_takes_tools:
            written = self._written_call()
            for dialect in TOOL_PARSERS:
                with suppress(MalformedCallError):
                    if dialect.parse(written, {_NAME: _PARAMETERS})[1] == [(_NAME, {_KEY: "7"})]:
                        return dialect
            self._cannot_read = True
        return HERMES

    @cached_property
    def answer_lead(self) -> str:
        """The space that the template puts before an answer, and that the model therefore writes itself."""
        try:
            prompt = self._tokenizer.render([_QUESTION], add_generation_prompt=True)
            whole = self._tokenizer.render(
                [_QUESTION, {"role": "assistant", "content": _RESULT}], add_generation_prompt=False
            )
        except RowError:
            return ""
        lead = whole.removeprefix(prompt).partition(_RESULT)[0]
        return lead if lead.isspace() else ""

    def opening(self, tools: list[Any]) -> str:
        """What forces a call. It runs up to the model's first choice: the tool, or with only one, its arguments."""
        name = tools[0]["function"]["name"]
        before, _, after = self._call_as_written.partition(_NAME)
        if len(tools) > 1 or not re.fullmatch(r"[\w.-]+", name):
            return before
        return before + name + re.sub(r'\s*(\{"|<parameter=)\Z', "", after.partition(_KEY)[0])

    def parse(self, text: str, tools: list[Any], calls_so_far: int) -> tuple[Message | None, str | None]:
        """The message, if the text holds calls; and what to tell the model, if they are malformed."""
        reasoning, mark, rest = text.rpartition("</think>")
        if not mark and text.lstrip().startswith("<think>"):
            return None, None  # A call that is only thought of is not made.
        schemas = {tool["function"]["name"]: tool["function"].get("parameters", {}) for tool in tools}
        try:
            content, calls = self.dialect.parse(rest, schemas)
        except MalformedCallError as error:
            return None, f"Error: the tool call cannot be read, because {error}. Write:\n{self.dialect.example}"
        if not calls:
            return None, None
        content = f"{reasoning}{mark}\n\n{content}" if mark else content
        made = [_tool_call(calls_so_far + number, *call) for number, call in enumerate(calls)]
        return {"role": "assistant", "content": content, "tool_calls": made}, None

    @cached_property
    def _call_as_written(self) -> str:
        assert self.dialect  # It settles whether the template's own form is used.
        return self._written_call()

    def _written_call(self) -> str:
        """What the model would write to make the probe's call, without the token that ends its turn."""
        tokenizer = self._tokenizer
        prompt = tokenizer.render([_QUESTION], add_generation_prompt=True, tools=_TOOLS)
        whole = tokenizer.render(probe_exchange()[:2], add_generation_prompt=False, tools=_TOOLS)
        if whole.startswith(prompt):
            text = whole[len(prompt) :]
        else:  # The template asks in one way and records in another: it opens a reasoning block, for one.
            asked = tokenizer.render(
                [_QUESTION, {"role": "assistant", "content": _RESULT}], add_generation_prompt=False, tools=_TOOLS
            )
            closing = "\n</think>\n\n" * prompt.rstrip().endswith("<think>")
            text = closing + whole[asked.find(_RESULT) :].lstrip()
        ends = [tokenizer.decode([token]) for token in tokenizer.end_ids]
        return text[: min((text.index(end) for end in ends if end and end in text), default=len(text))]

    @cached_property
    def _template_takes_tools(self) -> bool:
        try:
            text = self._tokenizer.render_as_given(probe_exchange(), add_generation_prompt=True, tools=_TOOLS)
            listing = self._tokenizer.render_as_given([_QUESTION], add_generation_prompt=True, tools=_TOOLS)
        except RowError:
            return False
        return _DESCRIPTION in listing and _RESULT in text and text.count(_KEY) > listing.count(_KEY)

    @cached_property
    def _template_takes_system(self) -> bool:
        try:
            return _RESULT in self._tokenizer.render_as_given(
                [{"role": "system", "content": _RESULT}, _QUESTION], add_generation_prompt=True
            )
        except RowError:
            return False


def _tool_call(number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
    """Mistral's templates insist on ids of nine letters and digits."""
    return {"id": f"call{number:05}", "type": "function", "function": {"name": name, "arguments": arguments}}


def probe_exchange() -> list[Message]:
    """A question, a call and its result, with which to find out how a template writes them."""
    call = _tool_call(0, _NAME, {_KEY: "7"})
    result = {"role": "tool", "name": _NAME, "tool_call_id": call["id"], "content": _RESULT}
    return [_QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}, result]


def _as_text(messages: list[Message]) -> list[Message]:
    """Calls become part of the assistant's text, and results part of the user's, so that the two alternate."""
    plain: list[Message] = []
    after_result = False
    for message in messages:
        role, content = message["role"], message.get("content") or ""
        if role == "tool":
            role, content = "user", _joined("<tool_response>\n", content, "\n</tool_response>")
        for call in message.get("tool_calls", ()):
            content = _joined(content, "\n" * bool(content), f"<tool_call>\n{_json(call['function'])}\n</tool_call>")
        if role == "user" and after_result:
            content = _joined(plain.pop()["content"], "\n", content)
        after_result = message["role"] == "tool" or (after_result and role == "user")
        reasoning = {key: value for key, value in message.items() if key == "reasoning_content"}
        plain.append({"role": role, "content": content} | reasoning)
    return plain


def _described(messages: list[Message], tools: list[Any] | None, takes_system: bool) -> list[Message]:
    if not tools:
        return messages
    listing = "\n".join(_json(tool.get("function", tool) if isinstance(tool, dict) else tool) for tool in tools)
    system: Any = f"You have these tools:\n{listing}\n{_HOW_TO_CALL}"
    if messages[0]["role"] == "system":
        system, messages = _joined(messages[0]["content"], "\n\n", system), messages[1:]
    if takes_system or not messages:
        return [{"role": "system", "content": system}, *messages]
    return [messages[0] | {"content": _joined(system, "\n\n", messages[0]["content"])}, *messages[1:]]


def _joined(*contents: Any) -> Any:
    """Each is text, or a list of parts."""
    if all(isinstance(content, str) for content in contents):
        return "".join(contents)
    parts: list[Any] = []
    for content in filter(None, contents):
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if part["type"] == "text" and parts and parts[-1]["type"] == "text":
                part = {"type": "text", "text": parts.pop()["text"] + part["text"]}
            parts.append(part)
    return parts


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)
