"""The conversations of the Chat page. They are the studio's, so a page can close while the models answer."""

import asyncio
from dataclasses import dataclass, field
from typing import NamedTuple

from trimtab.core.errors import InputError, TrimtabError
from trimtab.core.records import Message
from trimtab.studio.worker import TaskWorker


class ChatModel(NamedTuple):
    """The model that answers beside its base model."""

    folder: str
    step: int
    overrides: tuple[str, ...]


@dataclass(eq=False)
class Exchange:
    """One message, and the two answers so far. The base model's comes first."""

    message: str
    image_names: list[str]
    answers: list[str] = field(default_factory=lambda: ["", ""])
    remarks: list[list[str]] = field(default_factory=lambda: [[], []])
    is_pending: bool = True
    was_stopped: bool = False
    error: str | None = None


@dataclass
class ChatThread:
    """The exchanges with one step of a run, and what has been typed or attached for the next."""

    exchanges: list[Exchange] = field(default_factory=list)
    histories: list[list[Message]] = field(default_factory=lambda: [[], []])
    warnings: list[str] = field(default_factory=list)
    settings: str = ""
    typed: str = ""
    images: list[tuple[str, bytes]] = field(default_factory=list)

    @property
    def is_pending(self) -> bool:
        return bool(self.exchanges) and self.exchanges[-1].is_pending


class Chats:
    """All conversations. One process answers them, and holds only the model that was asked last."""

    def __init__(self) -> None:
        self.last_steps: dict[str, int] = {}
        """For each run, the step that was chosen last."""
        self._conversations: dict[tuple[str, int], ChatThread] = {}
        self._worker = TaskWorker()
        self._loaded: ChatModel | None = None
        self._answering: asyncio.Task[None] | None = None

    def conversation(self, run: str, step: int) -> ChatThread:
        self.last_steps[run] = step
        return self._conversations.setdefault((run, step), ChatThread())

    def send(self, conversation: ChatThread, model: ChatModel, message: str) -> None:
        """Start answering, with the images that are attached."""
        if self._answering and not self._answering.done():
            raise InputError("Another conversation is being answered.", remedy="Send this when that has finished.")
        if model != self._loaded:
            self._worker.kill()
            self._loaded = model
        images, conversation.images = conversation.images, []
        exchange = Exchange(message, [name for name, _ in images])
        conversation.exchanges.append(exchange)

        def finish(task: asyncio.Task[None]) -> None:
            exchange.is_pending, exchange.was_stopped = False, task.cancelled()

        self._answering = asyncio.create_task(self._answer(conversation, model, exchange, images))
        self._answering.add_done_callback(finish)

    def stop(self, conversation: ChatThread) -> None:
        if self._answering and conversation.is_pending:
            self._answering.cancel()

    def clear(self, conversation: ChatThread) -> None:
        self.stop(conversation)
        conversation.exchanges, conversation.histories = [], [[], []]

    async def _answer(
        self, conversation: ChatThread, model: ChatModel, exchange: Exchange, images: list[tuple[str, bytes]]
    ) -> None:
        def add_chunk(update: tuple[int, str]) -> None:
            side, chunk = update
            exchange.answers[side] += chunk

        arguments = tuple(model), exchange.message, [content for _, content in images], conversation.histories
        try:
            results, conversation.warnings = await self._worker.call(
                "trimtab.studio.model_tasks:answer_chat", *arguments, on_update=add_chunk
            )
        except TrimtabError as error:
            exchange.error = str(error)
        else:
            conversation.histories = [history for history, _ in results]
            exchange.remarks = [remarks for _, remarks in results]
