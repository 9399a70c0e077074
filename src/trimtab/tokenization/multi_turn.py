"""An episode's tokens, turn after turn.

The model sees what the chat template gives. Where that text begins with an earlier turn as it was sampled, those
very ids are kept, and only the rest is encoded. Where the template has rewritten a turn, a new sequence starts.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from trimtab.core.records import Completion, Ids, Message, ModelInput, Prompt, Sample, TokenValues
from trimtab.data.errors import RowError
from trimtab.data.messages import images_in, text_of
from trimtab.tokenization.chat_tokenizer import ChatTokenizer

_LEAD_TOKENS = 8


@dataclass(frozen=True)
class _TurnEnd:
    """A place in the present sequence."""

    characters: int
    tokens: int
    image_count: int


class MultiTurnBuffer:
    def __init__(self, tokenizer: ChatTokenizer, prompt: Prompt, tools: list[Any], *, forces_calls: bool) -> None:
        if tools and not tokenizer.has_template:
            raise RowError("tools need a chat template, and none is in use. Set chat.template.")
        if tools:
            assert tokenizer.tool_format.dialect  # It settles how tools are shown.
        self._tokenizer, self._prompt, self._tools = tokenizer, prompt, tools
        self._opening = tokenizer.tool_format.opening(tools) if forces_calls else ""
        self._forced = tokenizer.decode(tokenizer.tokenize(self._opening).tolist()) if forces_calls else ""
        self.messages = tokenizer.messages(prompt)
        self.sequences: list[Sample] = []
        self.last_text = ""
        """Of the model's latest turn, calls included."""
        self._text, self._asked_text = "", ""
        self._ends: list[_TurnEnd] = []
        self._calls = 0

    def next_prompt(self) -> ModelInput:
        """The tokens after which the model writes its next turn. Those that force a call are among them."""
        tokenizer = self._tokenizer
        if not tokenizer.has_template:
            return self._raw()
        text = self._asked_text = tokenizer.render_prompt(self.messages, self._tools or None) + self._opening
        image_files = images_in(self.messages)
        while self._ends and not text.startswith(self._text[: self._ends[-1].characters]):
            self._ends.pop()
        if not self._ends:
            return tokenizer.tokens(text, image_files)
        end, latest = self._ends[-1], self.sequences[-1]
        kept = latest.ids[: end.tokens]
        # Text after a special token may be encoded otherwise than at the start of a text.
        anchor = tokenizer.decode([int(kept[-1])]) if kept[-1] in tokenizer.end_ids else ""
        anchored = int(bool(anchor) and tokenizer.tokenize(anchor).tolist() == [kept[-1]])
        rest = tokenizer.tokens(anchor * anchored + text[end.characters :], image_files[end.image_count :])
        images = [image for image in latest.images if image.places[0] < len(kept)]
        images += [image.shifted(len(kept) - anchored) for image in rest.images]
        return ModelInput(np.concatenate([kept, rest.ids[anchored:]]), tuple(images))

    def add_completion(
        self, asked: ModelInput, completion: Completion, stop: tuple[str, ...]
    ) -> tuple[Message, str | None]:
        """Record a turn. Gives its message, and what to tell the model if it holds a malformed call."""
        self._learn(asked, completion)
        tokenizer, ids, has_ended = self._tokenizer, completion.ids, completion.ids[-1] in self._tokenizer.end_ids
        self._text = self._asked_text + self._decoded_after(asked.ids, ids)
        self._ends.append(_TurnEnd(len(self._text), len(asked.ids) + len(ids), len(images_in(self.messages))))
        message, problem = None, None
        if self._tools:
            written = self._forced + self._decoded_after(asked.ids, ids[: len(ids) - has_ended])
            message, problem = tokenizer.tool_format.parse(written, self._tools, self._calls)
        self.last_text = self._forced + tokenizer.completion_text(ids, stop)
        lead = tokenizer.tool_format.answer_lead if tokenizer.has_template else ""
        message = message or {"role": "assistant", "content": self.last_text.removeprefix(lead)}
        if (
            tokenizer.has_template
            and self.messages[-1]["role"] == "assistant"
            and "tool_calls" not in self.messages[-1]
        ):
            opening = self.messages.pop()  # The model has continued it.
            rest = message["content"] if "tool_calls" in message else self.last_text
            message = opening | message | {"content": text_of(opening["content"]) + rest}
        self._calls += len(message.get("tool_calls", ()))
        self.messages.append(message)
        return message, problem

    def _learn(self, asked: ModelInput, completion: Completion) -> None:
        ids = np.concatenate([asked.ids, completion.ids])
        mask, sampled = np.arange(len(ids)) >= len(asked.ids), np.pad(completion.logprobs, (len(asked.ids), 0))
        if self.sequences and np.array_equal(self.sequences[-1].ids, asked.ids[: len(self.sequences[-1].ids)]):
            earlier = self.sequences.pop()
            mask[: len(earlier.ids)] = earlier.loss_mask
            sampled[: len(earlier.ids)] = earlier.values.require("rollout_logprobs")
        self.sequences.append(Sample(ids, mask, TokenValues(rollout_logprobs=sampled), asked.images))

    def _decoded_after(self, before: Ids, ids: Ids) -> str:
        """Alone, a text would lose its first space in some tokenizers."""
        lead = before[-_LEAD_TOKENS:].tolist()
        return self._tokenizer.decode(lead + ids.tolist())[len(self._tokenizer.decode(lead)) :]

    def _raw(self) -> ModelInput:
        """Without a template, each reply's text follows the model's."""
        if not self.sequences:
            return self._tokenizer.encode_with_images(self._prompt)
        last = max(number for number, message in enumerate(self.messages) if message["role"] == "assistant")
        replies = [message["content"] for message in self.messages[last + 1 :]]
        if not all(isinstance(reply, str) for reply in replies):
            raise RowError("an image in a reply needs a chat template, and none is in use. Set chat.template.")
        added = np.array(self._tokenizer.continuation("".join(replies)), dtype=np.int64)
        return ModelInput(np.concatenate([self.sequences[-1].ids, added]), self.sequences[-1].images)
