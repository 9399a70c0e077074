"""How a model is told of tools, and how it calls them."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from trimtab.core.records import Message

if TYPE_CHECKING:
    from trimtab.models.codec import Codec


class ToolFormat:
    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def prepared(self, messages: list[Message], tools: list[Any] | None) -> tuple[list[Message], list[Any] | None]:
        """Messages and tools as the chat template must be given them."""
        return messages, tools
