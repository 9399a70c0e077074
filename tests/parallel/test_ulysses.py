"""Sequence parallelism's forward pass, on two threads that play the ranks."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import torch

from tests.model_support import generate, group_samples, make_policy, make_sampler
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.parallel.mesh import RankGroup
from trimtab.parallel.sharded_model import parallelize


def test_each_rank_scores_as_one_process_and_can_sample_alone(tiny):
    barrier, sent, exchanges = threading.Barrier(2, timeout=60), {}, []

    class ThreadGroup(RankGroup):
        def all_to_all(self, tensor):
            sent[self.rank] = tensor
            barrier.wait()
            received = torch.stack([sent[rank][self.rank] for rank in range(2)])
            exchanges.append(self.rank)
            barrier.wait()
            return received

    def split_policy(rank):
        group, alone = ThreadGroup(2, rank), RankGroup()
        groups = {"world": group, "replicas": group, "sequence": group, "model_parallel": group}
        mesh = SimpleNamespace(sharding=False, tensor=alone, expert=alone, alone=alone, **groups)
        return parallelize(make_policy(tiny()), mesh).policy

    whole, ranks, samples = make_policy(tiny()), [split_policy(0), split_policy(1)], group_samples()
    with ThreadPoolExecutor(2) as threads:
        for logprobs in threads.map(lambda policy: policy(samples, 0.8), ranks):
            torch.testing.assert_close(logprobs, whole(samples, 0.8), atol=2e-5, rtol=0)
    # Two per layer, one for the hidden states and one for the log-probabilities.
    assert exchanges.count(0) == 2 * whole.model.config.num_hidden_layers + 2

    requests = [GenerationRequest(np.arange(3, 12), SamplingParams(6), (0,))]
    (actual,), (expected,) = (generate(make_sampler(policy), requests) for policy in (ranks[0], whole))
    np.testing.assert_array_equal(actual.logprobs, expected.logprobs)
