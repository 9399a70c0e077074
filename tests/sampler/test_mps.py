"""What MPS demands of sampling, checked on a CPU that is said to have no float64."""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.model_support import generate, make_policy, make_sampler
from trimtab.core.records import GenerationRequest, SamplingParams
from trimtab.hardware.devices import has_float64
from trimtab.sampler import sampling
from trimtab.sampler.model_runner import ModelRunner
from trimtab.sampler.sampling import sample_tokens, uniforms_for

MPS = torch.device("mps")


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators, self.dtypes, self.shapes = set(), set(), set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, result)) if isinstance(leaf, torch.Tensor)]
        self.operators.add(operator.overloadpacket.__name__)
        self.dtypes |= {tensor.dtype for tensor in tensors}
        self.shapes.add((operator, *(tensor.shape for tensor in tensors)))
        return result


@pytest.mark.parametrize(
    "settings", [{}, {"temperature": 0.0}, {"top_k": 2}, {"top_p": 0.9}, {"top_p": 1e-12}, {"min_p": 0.01}]
)
def test_fixed_point_draws_the_tokens_of_float64_in_any_batch(settings):
    generator, sampling_params = torch.Generator().manual_seed(0), SamplingParams(1, **settings)
    logits = torch.randn(64, 5000, generator=generator) * torch.linspace(0.1, 8, 64)[:, None]
    uniforms = torch.rand(64, dtype=torch.float64, generator=generator)
    fractions = uniforms_for(MPS, uniforms)
    with Calls() as calls:
        found = sample_tokens(logits, fractions, sampling_params)
    assert torch.float64 not in calls.dtypes
    assert torch.equal(found.double(), sample_tokens(logits, uniforms, sampling_params))
    assert torch.equal(found[5:8, 0], sample_tokens(logits[5:8], fractions[5:8], sampling_params)[:, 0])


def test_the_extreme_draws_in_fixed_point_never_pick_a_token_that_is_ruled_out():
    logits = torch.tensor([[-torch.inf, 1.0, 2.0, -torch.inf]] * 2)
    fractions = uniforms_for(MPS, torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64))
    assert sample_tokens(logits, fractions, SamplingParams(1))[:, 0].tolist() == [1, 2]


def test_decoding_has_few_shapes_no_float64_and_no_scan_of_the_cache(tiny, monkeypatch):
    monkeypatch.setenv("TRIMTAB_NO_COMPILE", "1")
    policy, calls, counts, forward = make_policy(tiny()), Calls(), [], ModelRunner._run_decode
    asked = [GenerationRequest(np.arange(3, 12), SamplingParams(12), (0, member)) for member in range(5)]
    ends = range(200, 230)
    expected = generate(make_sampler(policy, end_ids=ends, copy=False), asked)

    def watched(*arguments):
        with calls:
            drawn = forward(*arguments)
        counts.append(len(calls.shapes))
        return drawn

    monkeypatch.setattr(ModelRunner, "_run_decode", watched)
    monkeypatch.setattr(sampling, "has_float64", lambda _: has_float64(MPS))
    found = generate(make_sampler(policy, end_ids=ends, graphs=True, copy=False), asked)
    assert [each.ids.tolist() for each in found] == [each.ids.tolist() for each in expected]
    assert len({len(each.ids) for each in found}) > 1 and len(set(counts)) == 1
    assert torch.float64 not in calls.dtypes and not calls.operators & {"index_copy_", "index_copy"}
