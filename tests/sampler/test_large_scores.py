import numpy as np
import pytest
import torch

from tests.model_support import generate, make_policy, make_sampler
from trimtab.core.records import GenerationRequest, Sample, SamplingParams


@pytest.mark.parametrize(("dtype", "bias"), [("bfloat16", 40), ("float16", 500)])
@torch.no_grad()
def test_decoding_agrees_with_learning_where_attention_scores_are_large(tiny, dtype, bias):
    """As in Qwen2.5, whose queries and keys have large biases in the channels that rotate slowest."""
    policy = make_policy(tiny("qwen2"), method="full", dtype=dtype)
    for layer in policy.model.model.layers:
        for projection in (layer.self_attn.q_proj, layer.self_attn.k_proj):
            projection.weight[3::4], projection.bias[3::4] = 0, bias
    policy.model.model.rotary_emb.inv_freq[-1] = 0
    prompt = np.arange(30, 50)
    (drawn,) = generate(make_sampler(policy, end_ids=()), [GenerationRequest(prompt, SamplingParams(20), (0,))])
    learned = policy([Sample(np.concatenate([prompt, drawn.ids]), np.arange(40) >= 20)], 1.0)
    np.testing.assert_allclose(drawn.logprobs, learned, atol=0.1)
