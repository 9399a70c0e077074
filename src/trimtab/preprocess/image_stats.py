"""How many pictures rows hold, and how costly, for the planner."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from trimtab.data.images import Size, upright_size

if TYPE_CHECKING:
    from trimtab.tokenization.chat_tokenizer import ChatTokenizer


class PictureTally:
    def __init__(self, codec: "ChatTokenizer") -> None:
        self._codec = codec
        self._rows = self._total = self._most_tokens = 0
        self.most = 0
        """In one row."""
        self.costliest: Size | None = None

    @property
    def typical(self) -> float:
        return self._total / max(1, self._rows)

    def add_row(self, pictures: Sequence[bytes]) -> None:
        self._rows, self._total = self._rows + 1, self._total + len(pictures)
        self.most = max(self.most, len(pictures))
        for size in map(upright_size, pictures):
            if (tokens := self._codec.seeing().count(size)) > self._most_tokens:
                self._most_tokens, self.costliest = tokens, size
