"""What a CUDA graph demands of a decoding step, checked on a CPU by recording the step and replaying it."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves

from benchmarks.random_models import FAST, VISION, save_tiny
from tests.model_support import assert_stock_agrees, generate, make_policy, make_sampler, prompt_with_images, stock_twin
from tests.sampler.test_turns import ENDS, play, play_all, text
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.sampler.cuda_graphs import CudaGraphRunner
from trimtab.sampler.sequence import SequenceState

WAITING = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
aten = torch.ops.aten


class Recording(TorchDispatchMode):
    """Like a graph, it keeps the operations and their tensors, and never runs the Python around them again."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        with self:
            if (result := operation.decompose(*arguments, **options)) is not NotImplemented:
                return result
        assert not WAITING & set(operation.tags), f"{operation} may make the host wait for the device."
        assert operation is not aten.lift_fresh.default or not arguments[0].ndim, "A tensor is made on the host."
        result = operation(*arguments, **options)
        if not operation.is_view:
            self.calls.append((operation, arguments, options, result))
        return result

    @staticmethod
    def launch(kernel):
        """Run a Triton kernel, which is one operation of any recording."""
        recording = _get_current_dispatch_mode()
        with _disable_current_modes():
            kernel()
        if isinstance(recording, Recording):
            recording.calls.append((lambda: kernel() or (), (), {}, ()))

    def replay(self):
        for operation, arguments, options, result in self.calls:
            for kept, new in zip(tree_leaves(result), tree_leaves(operation(*arguments, **options)), strict=True):
                kept.copy_(new)


@pytest.fixture
def captured(monkeypatch):
    monkeypatch.setenv("TRIMTAB_NO_COMPILE", "1")  # A GPU runs none of the C kernels, which no recording sees.
    recordings = []

    def capture(self, step):
        step()
        with Recording() as recording, monkeypatch.context() as patch:
            for reader in ("tolist", "numpy", "cpu"):
                patch.setattr(torch.Tensor, reader, None)
            output = step()
        recordings.append(recording)
        return lambda: recording.replay() or output

    monkeypatch.setattr(CudaGraphRunner, "_capture", capture)
    monkeypatch.setattr("trimtab.sampler.cuda_graphs._MIN_BATCH_SIZE", 2)
    return recordings


def graphed(policy, **plan):
    return make_sampler(policy, graphs=True, copy=False, **plan)


def requests(first, **sampling_params):
    return [
        GenerationRequest(first.ids, SamplingParams(4, **sampling_params), (0, 0, member), first.images)
        for member in range(2)
    ]


@pytest.mark.parametrize("family", FAST)
def test_every_family_without_experts_can_be_captured(tiny, captured, family):
    policy = make_policy(tiny(family))
    if policy.routing:  # A mixture needs a Triton kernel, so `tests/gpu_kernels` captures it.
        assert any(weight.ndim == 3 for name, weight in policy.named_parameters() if "experts" in name)
        return
    first = prompt_with_images(family, 0) if family in VISION else text(0, 9)
    asked = requests(first, temperature=0.8, top_k=50, top_p=0.9, min_p=0.01)
    completions = generate(graphed(policy, end_ids=range(260, 320)), asked)
    assert len(captured) < max(len(completion.ids) for completion in completions)
    assert_stock_agrees(stock_twin(tiny(family), policy), asked, completions)


def test_rotary_tables_that_depend_on_length_can_be_captured(tmp_path, captured):
    folder = save_tiny(tmp_path, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4})
    policy, asked = make_policy(folder), requests(text(0, 9))
    assert_stock_agrees(stock_twin(folder, policy), asked, generate(graphed(policy), asked))
    assert captured


@pytest.mark.parametrize("family", ["qwen2", "qwen3_5_text"])
def test_graphs_follow_a_cache_that_grows(tiny, captured, family):
    policy = make_policy(tiny(family))
    sampler = graphed(policy, end_ids=ENDS)
    played = play_all(*(play(sampler, n, text(0, 8), [text(n, 15)] * 2, pause=20 * n) for n in range(3)))
    assert_stock_agrees(stock_twin(tiny(family), policy), *played)
    assert len(captured) > 1


def test_graphs_follow_weights_that_have_moved_and_another_temperature(tiny, captured):
    policy = make_policy(tiny())
    sampler, asked = graphed(policy), requests(text(0, 9)) + requests(text(1, 5), temperature=0.5)
    before = generate(sampler, asked)
    for weight in policy.trainable().values():
        weight.data = weight.data * 3
    sampler.load_weights(policy.trainable())
    after = generate(sampler, asked)
    assert_stock_agrees(stock_twin(tiny(), policy), asked, after)
    assert not np.array_equal(before[0].logprobs, after[0].logprobs)


@pytest.mark.parametrize("family", ["qwen2", "lfm2"])
def test_launching_a_step_ahead_changes_no_completion(tiny, captured, monkeypatch, family):
    """Sequences end at random, at a stop string and at their limits, while others wait for a slot."""
    policy, in_flight = make_policy(tiny(family)), []
    asked = [
        GenerationRequest(text(n // 3, 4 + n // 3).ids, SamplingParams(2 + 3 * (n % 5), stop=("77",)), (0, n))
        for n in range(11)
    ]
    plan = {"rows": 5, "end_ids": range(30)}
    expected = generate(make_sampler(policy, copy=False, **plan), asked)
    append = SequenceState.append_token

    def watch(sequence, *sampled, **options):
        in_flight.append(sequence.num_in_flight)
        append(sequence, *sampled, **options)

    monkeypatch.setattr(SequenceState, "append_token", watch)
    for actual, eager in zip(generate(graphed(policy, **plan), asked), expected, strict=True):
        assert (actual.ids.tolist(), actual.finish_reason) == (eager.ids.tolist(), eager.finish_reason)
        np.testing.assert_allclose(actual.logprobs, eager.logprobs, atol=1e-4)
    assert {completion.finish_reason for completion in expected} == {"stop", "length"}
    assert in_flight.count(2) > in_flight.count(1)
