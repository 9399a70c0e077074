from collections import deque

import numpy as np

from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.sampler.scheduler import Scheduler
from trimtab.sampler.sequence import SequenceState, StopCriteria


def started_as_sequences_finish(prompts, batch_size):
    """Return how many sequences each call admits, when one finishes after each step."""
    requests = [GenerationRequest(np.array([prompt, 0]), SamplingParams(4), (0, n)) for n, prompt in enumerate(prompts)]
    waiting = deque(SequenceState(request, StopCriteria((), str)) for request in requests)
    scheduler, counts = Scheduler(waiting, batch_size), []
    while waiting:
        counts.append(len(scheduler.admit(waiting).slots))
        scheduler.running[0].finish_reason = "stop"
        scheduler.retire_finished()
    return counts


def test_new_prompts_wait_to_share_a_prefill_pass():
    assert started_as_sequences_finish(range(38), batch_size=32) == [32, 0, 0, 0, 4, 0, 2]


def test_a_prompt_that_is_cached_already_starts_at_once():
    assert started_as_sequences_finish([7] * 35, batch_size=32) == [32, 1, 1, 1]
