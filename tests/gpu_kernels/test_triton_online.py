"""The sampler of a server on the GPU's code path, with the Triton kernels in the interpreter."""

import numpy as np
import pytest
import torch

from benchmarks.stock_forward import stock_distributions
from tests.gpu_kernels.test_triton_models import launched as launched
from tests.model_support import make_policy, stock_twin
from tests.sampler.test_cuda_graphs import captured as captured
from tests.sampler.test_online import answer, online, request


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_graphs_follow_a_resized_cache_and_each_sequence_has_its_own_parameters(tiny, captured, launched, monkeypatch):
    monkeypatch.setattr("trimtab.sampler.online_engines._MIN_SLOT_TOKENS", 2)
    policy = make_policy(folder := tiny(num_hidden_layers=1))
    asked = [request(0, 3, 6, temperature=0.5), request(1, 8, 3, top_k=1), request(2, 2, 2, temperature=2, top_p=0.9)]
    answers = answer(online(policy, rows=2, graphs=True, prefill=16), asked)
    assert "sample" in launched and len(captured) <= 2
    for each, tokens in zip(asked, answers, strict=True):
        ids, params = [token.id for token in tokens], each.sampling_params
        with torch.no_grad():
            rows = stock_distributions(stock_twin(folder, policy), np.append(each.prompt, ids), params.temperature, ())
        rows = rows[len(each.prompt) - 1 :]
        np.testing.assert_allclose([token.logprob for token in tokens], rows[range(len(ids)), ids], atol=2e-4)
        assert params.top_k != 1 or ids == rows.argmax(-1).tolist()
