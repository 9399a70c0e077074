"""Formulas in place of a trace: one for a model that cannot be traced, and one to tell which layouts are worth it."""

from dataclasses import dataclass

from trimtab.core.settings import ParallelDims
from trimtab.job.job import ModelRole
from trimtab.planner.trace import queries as q
from trimtab.sampler.cache_shape import max_padded_batch_size

_WIDTHS_A_LAYER = 64
"""Numbers that a layer keeps for a token, in widths of the model. Llama keeps about 25."""
_UNSPLIT_WIDTHS = 6


@dataclass(frozen=True)
class Formula:
    """It errs on the large side."""

    subject: ModelRole
    counted: q.ModelStats

    def stats(self) -> q.ModelStats:
        return self.counted

    def learning(self, question: q.Learning) -> q.Learned:
        facts, layout = self.counted, ParallelDims(tensor_parallel=question.tensor)
        trainable = layout.per_rank(facts.outer_trainable, facts.trainable) * (self.subject.role != "teacher")
        state = {"optimizer": trainable * self._state_bytes()}
        state["weights"] = trainable * facts.item * self.subject.learner_config.keep_reference
        kept = {kind: 0 if kind in question.offload else size for kind, size in state.items()}
        weights = layout.per_rank(facts.outer_bytes, facts.weight_bytes)
        resting = {"weights": weights + kept["weights"], "optimizer": kept["optimizer"]}
        update = resting | {"gradients": 4 * trainable, "activations": self._fetched(question)}
        learn = update | {"activations": self._activations(question, trainable)}
        offloaded = sum(state.values()) - sum(kept.values())
        return q.Learned(resting, learn, update, offloaded, offloaded)

    def sampling(self, question: q.Sampling) -> q.Usage:
        facts, longest = self.counted, question.prompt + question.new
        rows = max_padded_batch_size(longest, question.most_rows, question.most_tokens)
        rows = min(rows, question.groups * question.group_size)
        activations = 4 * (question.prompt * _WIDTHS_A_LAYER * facts.width + 16 * facts.vocabulary)
        return {"cache": 2 * rows * longest * facts.cache_bytes, "activations": rows * activations}

    def seeing(self, question: q.Seeing) -> q.Seen:
        """A token is at most 32 pixels square, and 16 of the tower's own."""
        facts = self.counted
        layer = 16 * question.tokens * _WIDTHS_A_LAYER * facts.width * facts.item // 4
        kept = layer * facts.layers * question.backward
        return q.Seen(layer + kept, kept, 12 * 64**2 * question.tokens, 4 * facts.item * facts.width * question.tokens)

    def _state_bytes(self) -> int:
        return 8 if self.counted.item == 4 else 12

    def _fetched(self, question: q.Learning) -> int:
        return 6 * self.counted.largest_bytes * bool(question.offload)

    def _activations(self, question: q.Learning, trainable: int) -> int:
        facts, keeps_all = self.counted, question.backward and not question.checkpointing
        widths = facts.layers * _WIDTHS_A_LAYER if keeps_all else facts.layers + 2 * _WIDTHS_A_LAYER
        a_token = widths * facts.width * facts.item + 16 * facts.vocabulary
        return question.micro_batch.attended * a_token + 2 * min(facts.largest_bytes, 4 * trainable)


class Sketch(Formula):
    """It errs on the small side, so that no layout which would fit is passed over."""

    def sampling(self, question: q.Sampling) -> q.Usage:
        logits = 8 * question.most_rows * self.counted.vocabulary
        return {"cache": (question.most_tokens or 0) * self.counted.cache_bytes, "activations": logits}

    def seeing(self, question: q.Seeing) -> q.Seen:
        return q.Seen(0, 0, 0, 0)

    def _state_bytes(self) -> int:
        return super()._state_bytes() - 6 * (self.subject.optimizer.name == "adamw_8bit")

    def _fetched(self, question: q.Learning) -> int:
        return 0

    def _activations(self, question: q.Learning, trainable: int) -> int:
        facts = self.counted
        layer = _UNSPLIT_WIDTHS * facts.width + facts.products // question.tensor
        kept = facts.width if question.checkpointing else layer
        kept *= facts.layers * (question.backward and "activations" not in question.offload)
        return question.micro_batch.packed * facts.item * ((kept + layer) // question.sequence + facts.width)
