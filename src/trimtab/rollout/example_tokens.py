"""From a row for SFT or DPO to the samples that are learned from."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from trimtab.core.records import Sample
from trimtab.data.lessons import Conversation, Document, Lesson
from trimtab.data.messages import pictures_in
from trimtab.data.table import RowError
from trimtab.models.plain_text import PlainText
from trimtab.models.transcripts import Transcripts, shared_length

if TYPE_CHECKING:
    from trimtab.models.codec import Codec


@dataclass(frozen=True)
class Encoded:
    samples: list[Sample]
    shared: int = 0
    """The tokens of a pair's prompt."""

    @property
    def size(self) -> tuple[int, int]:
        return self.shared, max(len(sample.ids) for sample in self.samples) - self.shared


class Encoder:
    def __init__(self, codec: "Codec", train_on: str | None) -> None:
        self._codec, self._train_on = codec, train_on
        self._transcripts = Transcripts(codec) if codec.has_template else None
        self.plain = PlainText(codec)

    def encode(self, lesson: Lesson) -> Encoded:
        if isinstance(lesson, Document):
            ids = self.plain.document(lesson.text)
            return Encoded([Sample(ids, np.arange(len(ids)) > 0)])
        sides = [self._conversation(side) for side in lesson.sides]
        return Encoded(sides[0]) if len(sides) == 1 else _pair(*sides)

    def with_images(self, samples: list[Sample], lesson: Lesson) -> list[Sample]:
        if isinstance(lesson, Document):
            return samples
        sides = lesson.sides if len(lesson.sides) > 1 else lesson.sides * len(samples)
        return [
            replace(sample, images=self._codec.images(sample.ids, pictures_in(side.messages)))
            for sample, side in zip(samples, sides, strict=True)
        ]

    def _conversation(self, side: Conversation) -> list[Sample]:
        if self._transcripts is not None:
            if self._train_on == "all":
                return [self._transcripts.everything(side.messages, side.tools)]
            turns = side.answers[-1:] if self._train_on == "last" else side.answers
            return self._transcripts.answers(side.messages, turns, side.tools)
        if pictures_in(side.messages):
            self._codec.seeing()
        if not side.was_text:
            raise RowError(
                "the row has messages, a system prompt, images or tools, but no chat template is in use. "
                "Set chat.template."
            )
        sample = self.plain.completed(*(message["content"] for message in side.messages))
        return [Sample(sample.ids, np.arange(len(sample.ids)) > 0) if self._train_on == "all" else sample]


def _pair(chosen: list[Sample], rejected: list[Sample]) -> Encoded:
    if len(chosen) > 1 or len(rejected) > 1:
        raise RowError(
            "an answer has several turns, and the chat template rewrites earlier ones, so it is not one sequence. "
            "End both answers after their first turn."
        )
    samples = [chosen[0], rejected[0]]
    starts = [int(sample.loss_mask.argmax()) for sample in samples]
    # An answer's first token may swallow the end of the prompt. Then both are scored from there, or they would be
    # probabilities of different things.
    shared = min(starts)
    if shared_length(samples[0].ids, samples[1].ids) < shared:
        raise RowError(
            "the chat template writes the prompt differently for the two answers. Set another chat.template."
        )
    for sample, start in zip(samples, starts, strict=True):
        sample.loss_mask[shared:start] = True
    return Encoded(samples, shared)
