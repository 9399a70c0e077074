import pytest
import torch
import transformers

from trimtab.core.records import SamplingParams
from trimtab.sampler.sampling import sample_tokens

LOGITS = torch.randn(1, 30, generator=torch.Generator().manual_seed(0)) * 2
GRID = (torch.arange(20000, dtype=torch.float64) + 0.5) / 20000


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"top_k": 5},
        {"top_k": 99},
        {"top_p": 0.7},
        {"top_p": 1e-6},
        {"min_p": 0.2},
        {"top_k": 8, "top_p": 0.8, "min_p": 0.05},
    ],
)
def test_tokens_follow_the_distribution_that_transformers_would_sample(settings):
    scores = LOGITS / 1.3
    warpers = {"top_k": "TopKLogitsWarper", "top_p": "TopPLogitsWarper", "min_p": "MinPLogitsWarper"}
    for name, value in settings.items():
        scores = getattr(transformers, warpers[name])(value)(None, scores)
    drawn = sample_tokens(LOGITS.expand(len(GRID), -1), GRID, SamplingParams(1, 1.3, **settings))[:, 0].long()
    torch.testing.assert_close(drawn.bincount(minlength=30) / len(GRID), scores.softmax(-1)[0], atol=1e-4, rtol=0)


def test_the_extreme_draws_never_pick_a_token_that_is_ruled_out():
    logits = torch.tensor([[-torch.inf, 1.0, 2.0, -torch.inf]] * 2)
    drawn = sample_tokens(logits, torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64), SamplingParams(1))
    assert drawn[:, 0].tolist() == [1, 2]
    assert drawn.isfinite().all()


def test_temperature_zero_takes_the_likeliest():
    assert set(sample_tokens(LOGITS.expand(50, -1), GRID[::400], SamplingParams(1, 0.0))[:, 0].tolist()) == {
        LOGITS.argmax().item()
    }


def test_top_p_gives_the_same_bits_when_numpy_sorts():
    generator, params = torch.Generator().manual_seed(0), SamplingParams(1, 0.7, top_p=0.9)
    logits = (3 * torch.randn(64, 5000, generator=generator)).round(decimals=1)  # Many are tied.
    uniforms = torch.rand(64, dtype=torch.float64, generator=generator)
    assert torch.equal(sample_tokens(logits, uniforms, params, compiled=True), sample_tokens(logits, uniforms, params))
