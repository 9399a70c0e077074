import pytest
import torch

from tests.algorithms.reference import LIMIT, assert_policy_updates, make_batch, records_of
from tests.model_support import make_learner, make_policy, recorded, stock_twin
from trimtab.algorithms.distillation import Distillation
from trimtab.core.protocols import Learners
from trimtab.core.records import LearnerConfig
from trimtab.core.settings import LearnerSettings
from trimtab.learner.scoring import LocalTeacher
from trimtab.recipe.algorithm import AlgorithmConfig


@pytest.mark.parametrize(("family", "budget", "offload"), [("qwen2", 1, ()), ("cohere", 4096, ("weights",))])
def test_a_token_is_pushed_by_how_much_likelier_the_teacher_finds_it(tiny, family, budget, offload):
    policy, other = make_policy(tiny()), make_policy(tiny(family), method="full")
    stock = stock_twin(tiny(), policy)
    records = records_of(
        make_batch(stock, [[0.0] * 4] * 3, temperature=0.7, noise=0), stock, stock_twin(tiny(family), other), 0.7
    )
    for record in records:
        record["advantage"] = record["reference"] - record["old"]
    learner = make_learner(policy, budget, config=LearnerConfig(temperature=0.7), max_grad_norm=0)
    teacher = LocalTeacher(other, LearnerSettings(micro_batch_tokens=budget, offload=offload), temperature=0.7)
    updates, unscored = recorded(learner), make_batch(stock, [[None] * 4] * 3, temperature=0.7, noise=0)
    algorithm = Distillation(AlgorithmConfig(name="distill", teacher="some/teacher"), LIMIT)
    metrics = algorithm.update(unscored, Learners(learner, teacher=teacher)).metrics
    assert_policy_updates(updates, metrics, stock, records, 0.7)
    assert metrics["teacher_kl"] == pytest.approx(-torch.cat([r["advantage"] for r in records]).mean().item(), abs=1e-4)
    assert all(weight.numel() == 0 for weight in other.parameters()) == bool(offload)
