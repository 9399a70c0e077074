"""What a row is once it has been read: a task for RL, a document, or one or two conversations."""

from dataclasses import dataclass, field
from typing import Any

from trimtab.core.records import Message, Row, Task
from trimtab.data.messages import as_messages


@dataclass(frozen=True)
class Document:
    """A row of plain text, all of which is learned."""

    id: str
    text: str


@dataclass(slots=True)
class Conversation:
    """Messages with all that the chat template needs to render them."""

    messages: list[Message]
    answers: tuple[int, ...] = ()
    """The indexes of the messages that the model is to learn to write."""
    was_text: bool = False
    """The row gave nothing but a prompt and an answer as text, so it makes sense without a chat template too."""
    tools: list[Any] | None = None
    template_args: Row = field(default_factory=dict)
    opening: tuple[int, int] | None = None
    """The index of a message whose first words belong to the prompt, and their length in characters."""
    is_raw: bool = False
    """The prompt and the answer are two halves of one text, which no chat template is to wrap."""
    text_prompt: str | None = field(default=None, compare=False)
    """The prompt, if the row gave it as text. Only such a prompt can already be in the model's chat format."""


@dataclass(slots=True)
class ChatRow:
    """One conversation to imitate, or a chosen and a rejected one that begin alike."""

    id: str
    sides: tuple[Conversation, ...]


ParsedRow = Task | Document | ChatRow


def conversations_of(item: ParsedRow) -> tuple[Conversation, ...]:
    """Return a row's conversations. That of a task is its prompt; a document has none."""
    if isinstance(item, ChatRow):
        return item.sides
    if isinstance(item, Document) or not item.prompt:
        return ()
    own = item.prompt if isinstance(item.prompt, str) else item.roles.get("prompt")
    side = Conversation(
        as_messages(item.prompt, "user"),
        was_text=isinstance(item.prompt, str),
        tools=item.tools,
        template_args=item.template_args,
        text_prompt=own if isinstance(own, str) else None,
    )
    return (side,)
