"""For a model that cannot be traced: a formula that errs on the large side."""

from dataclasses import dataclass, replace

from trimtab.planner import questions as q
from trimtab.sampler.extent import padded_rows

_WIDTHS_A_LAYER = 64
"""Numbers that a layer keeps for a token, in widths of the model. Llama keeps about 25."""


@dataclass(frozen=True)
class Formula:
    subject: q.Subject
    counted: q.Facts

    def facts(self) -> q.Facts:
        return self.counted

    def learning(self, question: q.Learning) -> q.Learned:
        facts, item = self.counted, 4 if self.subject.tuning.dtype == "float32" else 2
        if self.subject.role == "teacher":
            facts = replace(facts, trainable=0)
        state = {"optimizer": facts.trainable * (8 if item == 4 else 12)}
        state["weights"] = facts.trainable * item * self.subject.duties.keep_reference
        kept = {kind: 0 if kind in question.offload else size for kind, size in state.items()}
        resting = {"weights": facts.weight_bytes + kept["weights"], "optimizer": kept["optimizer"]}
        update = resting | {
            "gradients": 4 * facts.trainable,
            "activations": 6 * facts.largest_bytes * bool(question.offload),
        }
        widths = (
            facts.layers + 2 * _WIDTHS_A_LAYER
            if question.checkpointing or not question.backward
            else facts.layers * _WIDTHS_A_LAYER
        )
        activations = question.micro_batch.attended * (widths * facts.width * item + 16 * facts.vocabulary)
        learn = update | {"activations": activations + 2 * min(facts.largest_bytes, 4 * facts.trainable)}
        return q.Learned(resting, learn, update, sum(state.values()) - sum(kept.values()))

    def sampling(self, question: q.Sampling) -> q.Usage:
        facts, longest = self.counted, question.prompt + question.new
        rows = padded_rows(longest, question.most_rows, question.most_tokens)
        rows = min(rows, question.groups * question.group_size)
        activations = 4 * (question.prompt * _WIDTHS_A_LAYER * facts.width + 16 * facts.vocabulary)
        return {"cache": 2 * rows * longest * facts.cache_bytes, "activations": rows * activations}
