"""The forms that a parsed row can take: a `Task` for RL, a document, or one or two conversations."""

from dataclasses import dataclass, field
from typing import Any

from trimtab.core.records import Message, Row, Task
from trimtab.data.messages import as_messages


@dataclass(frozen=True)
class Document:
    """A row of plain text, all of which is in the loss."""

    id: str
    text: str


@dataclass(slots=True)
class Conversation:
    """A list of messages, with everything else that the chat template needs to render them."""

    messages: list[Message]
    answer_turns: tuple[int, ...] = ()
    """The indexes of the messages that the model is trained to write."""
    is_text_only: bool = False
    """Whether the row gave only a prompt and an answer, both as text, so that it works without a chat template too."""
    tools: list[Any] | None = None
    template_args: Row = field(default_factory=dict)
    assistant_prefix: tuple[int, int] | None = None
    """The index of an assistant message whose first words belong to the prompt, and their length in characters."""
    is_raw: bool = False
    """Whether the prompt and the answer are two halves of one text, to which no chat template is applied."""
    text_prompt: str | None = field(default=None, compare=False)
    """The prompt, if the row gave it as text. Only such a prompt can already be in the model's chat format."""


@dataclass(slots=True)
class ChatRow:
    """A row with one conversation for SFT, or with a chosen and a rejected one for DPO."""

    id: str
    conversations: tuple[Conversation, ...]


ParsedRow = Task | Document | ChatRow


def conversations_of(row: ParsedRow) -> tuple[Conversation, ...]:
    """Return a row's conversations. A task's prompt counts as one, and a document has none."""
    if isinstance(row, ChatRow):
        return row.conversations
    if isinstance(row, Document) or not row.prompt:
        return ()
    original_prompt = row.prompt if isinstance(row.prompt, str) else row.roles.get("prompt")
    conversation = Conversation(
        as_messages(row.prompt, "user"),
        is_text_only=isinstance(row.prompt, str),
        tools=row.tools,
        template_args=row.template_args,
        text_prompt=original_prompt if isinstance(original_prompt, str) else None,
    )
    return (conversation,)
