"""A worker's memory under FSDP2, from the trace of one that is not sharded.

FSDP2 frees a weight by emptying its storage, which a trace does not see. So its buffers are counted here.
"""

from collections import Counter
from dataclasses import replace

from trimtab.core.settings import ParallelDims
from trimtab.planner.trace import queries as q


def sharded(
    whole: q.Learned, question: q.Learning, facts: q.ModelStats, layout: ParallelDims, *, away: bool
) -> q.Learned:
    """`whole` was traced with the gradients in place. With `away`, the shards wait in the host's memory.

    Each layer is a unit, and so is all that is outside the layers, which stays gathered throughout a pass.
    """
    unsharded = replace(layout, sharding=False)

    def share(outer: int, total: int) -> float:
        return layout.per_rank(outer, total) / unsharded.per_rank(outer, total) if total else 0.0

    trained = share(facts.outer_trainable, facts.trainable)
    shares = {"weights": share(facts.outer_bytes, facts.weight_bytes), "gradients": trained, "optimizer": trained}

    def pieces(usage: q.Usage) -> Counter[str]:
        return Counter({kind: round(usage.get(kind, 0) * part) for kind, part in shares.items()})

    def held(usage: q.Usage) -> Counter[str]:
        return Counter() if away else pieces(usage)

    outer, layer = facts.outer_bytes, facts.layer_bytes // layout.tensor_parallel
    # A unit's gradient is whole until it is reduced, through a buffer in float32.
    a_weight = (facts.item + 4) * question.backward
    early = held(whole.learn if question.several else whole.learn | {"gradients": 0})
    moments = (
        # A unit arrives in a buffer and is copied out of it, while the next one arrives.
        early + Counter(weights=2 * outer + 2 * layer),
        early
        + Counter(
            weights=outer + 3 * layer,
            gradients=a_weight * facts.layer_trainable // layout.tensor_parallel,
            activations=whole.learn.get("activations", 0),
        ),
        held(whole.learn) + Counter(weights=outer, gradients=a_weight * facts.outer_trainable),
    )
    update = held(whole.optimizer)
    update["activations"] = 0 if away else round(whole.optimizer.get("activations", 0) * trained)
    state = round(whole.offloaded_state * trained) + pieces(whole.optimizer).total() * away
    offloaded = whole.offloaded_bytes - whole.offloaded_state + state
    fullest = max(moments, key=lambda moment: moment.total())
    return q.Learned(dict(held(whole.resting)), dict(fullest), dict(update), offloaded, state)
