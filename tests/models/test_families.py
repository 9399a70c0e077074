"""The layers that are not ordinary attention: recurrent ones, latent attention, sinks and borrowed keys."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings

from tests.model_support import assert_stock_agrees, group_samples, make_policy, make_sampler, stock_twin
from tests.models.test_policy import assert_matches_stock, pair, trees
from tests.sampler.test_turns import ENDS, counting, play, play_all, text
from trimtab.core.errors import InputError
from trimtab.core.records import Sample
from trimtab.core.settings import ParallelDims
from trimtab.models import recurrent_layers
from trimtab.models.families import FAMILIES
from trimtab.models.files import locate_model
from trimtab.models.spec import read_model_spec
from trimtab.parallel.validate import check_parallel_dims
from trimtab.recipe.schema import TuningConfig
from trimtab.sampler import scheduler

RECURRENT = ["lfm2", "qwen3_5_text", "nemotron_h"]
"""One family for each kind of recurrent layer."""
UNUSUAL = [*RECURRENT, "gpt_oss", "gemma4_text", "deepseek_v3"]
TEXT_FAMILIES = [name for name, family in FAMILIES.items() if not family.images]


@pytest.mark.slow
@pytest.mark.parametrize("family", TEXT_FAMILIES)
@settings(max_examples=8)
@given(samples=trees())
def test_random_trees_give_the_stock_numbers(tiny, family, samples):
    assert_matches_stock(*pair(tiny(family)), samples)


@pytest.mark.parametrize("family", RECURRENT)
def test_a_state_passes_through_long_branches_and_forks_at_any_depth(tiny, family, monkeypatch):
    monkeypatch.setattr("trimtab.models.tree_recurrence._MAX_SEGMENT", 70)
    trunk = np.random.default_rng(0).integers(3, 260, 150)
    forks = [np.append(trunk[:depth], [260, *trunk[:length]]) for depth, length in ((0, 3), (1, 20), (70, 80), (71, 1))]
    samples = [Sample(ids, np.arange(len(ids)) > 0) for ids in (trunk, *forks)]
    assert_matches_stock(*pair(tiny(family)), samples)


def test_the_call_for_flash_linear_attention_gives_the_stock_numbers(tiny, monkeypatch):
    """Its kernel cannot run here, so the call goes to the function of transformers that has the same arguments."""
    asked = []
    monkeypatch.setattr("trimtab.models.scan_rules.uses_flash_linear_attention", lambda query: not asked.append(query))
    assert_matches_stock(*pair(tiny("qwen3_5_text")), group_samples())
    assert asked


@pytest.mark.parametrize("family", RECURRENT)
def test_the_stock_recurrence_would_cross_branches(tiny, family):
    """This shows that the tiny models are sensitive enough for the other tests to mean something."""
    policy = make_policy(tiny(family))
    right = policy(group_samples(), 1.0)
    policy.has_recurrence = False
    assert (policy(group_samples(), 1.0) - right).abs().max() > 0.05


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("family", UNUSUAL)
def test_episodes_that_park_rewind_and_move_give_the_stock_numbers(tiny, family, graphs, monkeypatch):
    monkeypatch.setattr(scheduler, "EVICT_AFTER_SECONDS", 60)
    policy, stock = pair(tiny(family))
    sampler = make_sampler(policy, end_ids=ENDS, budget=20, rows=4, graphs=graphs, copy=not graphs)
    episodes = [
        (8, [5, 0], 40, 0),
        (8, [1, 9], 0, 3),
        (1, [4], 90, 0),
        (20, [2], 0, 12),
        (1, [], 0, 0),
        (8, [3], 20, 1),
    ]
    played = play_all(
        *(
            play(sampler, n, text(0, first), [text([n, size], size) for size in replies], pause, rewrite)
            for n, (first, replies, pause, rewrite) in enumerate(episodes)
        )
    )
    assert_stock_agrees(stock, *played)


def test_a_hybrid_model_computes_each_token_of_an_episode_once(tiny, monkeypatch):
    monkeypatch.setattr(scheduler, "EVICT_AFTER_SECONDS", 60)
    policy = make_policy(tiny("qwen3_5_text"))
    seen, sampler = counting(policy), make_sampler(policy, end_ids=ENDS)
    _, completions = play_all(*(play(sampler, n, text(0, 31), [text(1, 4)] * 3, pause=30 * n) for n in range(3)))
    assert sum(seen) == 30 + 3 * 3 * 4 + sum(len(completion.ids) for completion in completions)


@pytest.mark.parametrize("tuning", [{"method": "full"}, {"train_modules": ["kv_b_proj"]}])
def test_latent_attention_decodes_with_any_kind_of_expansion_layer(tiny, tuning):
    policy = make_policy(tiny("deepseek_v3"), **tuning)
    played = play_all(play(make_sampler(policy), 0, text(0, 9), [text(1, 3)]))
    assert_stock_agrees(stock_twin(tiny("deepseek_v3"), policy), *played)


@pytest.mark.parametrize(
    ("family", "values_per_token"),
    [("deepseek_v3", 2 * (12 + 4)), ("gemma4_text", 2 * (2 * 8 + 16)), ("nemotron_h", 2 * 2 * 8), ("lfm2", 2 * 2 * 8)],
)
def test_the_kv_cache_holds_only_what_each_layer_needs(tiny, family, values_per_token):
    assert make_policy(tiny(family)).cache_layout.bytes_per_token(1) == values_per_token


@pytest.mark.parametrize(
    ("family", "key", "words"),
    [
        ("lfm2", "sequence_parallel", "recurrent layers.*resources.sharding"),
        ("qwen3_next", "tensor_parallel", "recurrent layers.*resources.sharding"),
        ("qwen3_moe", "tensor_parallel", "cannot split.*resources.sequence_parallel.*resources.expert_parallel"),
        ("gemma4", "tensor_parallel", "cannot split.*resources.sharding"),
    ],
)
def test_a_layout_that_a_family_cannot_run_is_refused_with_another(tiny, family, key, words):
    files = locate_model(str(tiny(family)), None)
    with pytest.raises(InputError, match=f"resources.{key}: .*{words}"):
        check_parallel_dims(ParallelDims(2, **{key: 2}), read_model_spec(files, False), TuningConfig(), files)


def test_unknown_recurrent_code_takes_the_slow_path(tiny, monkeypatch):
    monkeypatch.delattr("transformers.models.lfm2.modeling_lfm2.causal_conv1d_forward")
    spec = read_model_spec(locate_model(str(tiny("lfm2")), None), False)
    assert not spec.capabilities.prefix_tree
    assert "recurrent layers" in spec.unsupported


def test_other_users_of_a_redirected_module_get_the_stock_result(tiny):
    policy, stock = pair(tiny("qwen3_5_text"))
    modeling = recurrent_layers._modeling_module(policy.model)
    conv, inputs = torch.nn.Conv1d(2, 2, 3, groups=2), torch.randn(2, 2, 5)
    redirected = modeling.causal_conv1d_forward
    assert type(stock.get_base_model()) is type(policy.model)
    assert torch.equal(redirected(conv, inputs, None, 0), redirected.trimtab_wrapped(conv, inputs, None, 0))
