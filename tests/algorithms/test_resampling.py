import numpy as np
import pytest

from tests.rollout_support import next_batch
from trimtab.core.records import Completion, Episode
from trimtab.data.splits import row_at
from trimtab.recipe.algorithm import AlgorithmConfig
from trimtab.rollout.batches import RolloutBatches

ORDER = [row_at(place, 20, 0) for place in range(20)]


def source_for(with_signal, metric="reward", rounds=3):
    """The rows that a run meets at the places `with_signal` get rewards that differ. `tie/value` never differs."""
    played, completion = [], Completion(np.array([5]), np.zeros(1), np.zeros(1), "stop")

    def sample(sampler, tasks, group_size, params, *, stream):
        played.extend((stream, slot, ORDER.index(task)) for slot, task in tasks.items())
        rewards = {place: (0.0, float(place in with_signal)) for place in map(ORDER.index, tasks.values())}
        return [
            [Episode(place, [], "", np.array([3]), completion, reward, {"tie/value": 1.0}) for reward in group]
            for place, group in rewards.items()
        ]

    settings = AlgorithmConfig(
        name="dapo", rows_per_step=2, group_size=2, resample={"metric": metric, "max_rounds": rounds}
    )
    batches = RolloutBatches(range(20), settings, None, None, 0)
    batches.next_batch = lambda step: next_batch(batches, step, sample, lambda groups, **_: (groups, 1))
    return batches, played


def places(batch):
    return [group.episodes[0].task for group in batch.groups]


@pytest.mark.parametrize(
    ("with_signal", "options", "kept", "rounds"),
    [
        ({0, 1}, {}, [0, 1], 1),
        ({1, 2, 3}, {}, [1, 2], 2),
        ({5}, {}, [5, 0], 3),
        ({5}, {"rounds": 1}, [0, 1], 1),
        ({0, 1}, {"metric": "tie/value"}, [0, 1], 3),
    ],
)
def test_groups_without_signal_give_way_to_new_rows(with_signal, options, kept, rounds, caplog):
    source, played = source_for(with_signal, **options)
    batch = source.next_batch(1)
    assert places(batch) == kept
    assert played == [(1, place, place) for place in range(2 * rounds)]
    assert batch.metrics["resample_rounds"] == batch.metrics["reward_errors"] == rounds
    assert batch.metrics["reward"] == pytest.approx(sum(place < 2 * rounds for place in with_signal) / (4 * rounds))
    assert not caplog.text


def test_a_checkpoint_knows_the_rows_that_resampling_used_though_a_later_step_had_begun(tmp_path):
    source, resumed = (source_for({1, 2, 5, 7})[0] for _ in range(2))
    source.next_batch(1)
    second = source.next_batch(2)
    source.save(tmp_path)
    resumed.load(tmp_path)
    assert places(resumed.next_batch(2)) == places(second) == [5, 7]


def test_a_metric_that_no_reward_gives_is_named_once(caplog):
    source, _ = source_for({0, 1}, metric="tie/valeu")
    for step in (1, 2):
        source.next_batch(step)
    assert caplog.text.count("has a number for tie/valeu") == 1
