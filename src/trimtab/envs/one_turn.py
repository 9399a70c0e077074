"""The environment of a plain prompt."""

from trimtab.core.records import Message, Prompt, Reply, Row


class OneTurn:
    """Asks once and ends. The recipe's rewards judge the answer."""

    async def reset(self, row: Row) -> Prompt:
        return row["prompt"]

    async def step(self, message: Message) -> Reply:
        return Reply(done=True)

    async def close(self) -> None:
        """It holds nothing."""
