import pytest
import torch

from trimtab.algorithms import kl


@pytest.mark.parametrize("estimator", ["k1", "k2", "k3", "abs"])
def test_every_estimator_in_the_loss_pulls_the_policy_to_its_reference(estimator):
    reference = torch.tensor([0.0, 1.0, -1.0, 0.5]).log_softmax(0)
    logits = torch.tensor([2.0, -1.0, 0.0, 0.5], requires_grad=True)
    logprobs = logits.log_softmax(0)
    terms = kl.loss_term(logprobs, reference, estimator)
    assert torch.allclose(terms, kl.estimate(logprobs, reference, estimator))
    (expected_gradient,) = torch.autograd.grad((logprobs.exp().detach() * terms).sum(), logits, retain_graph=True)
    (true_gradient,) = torch.autograd.grad((logprobs.exp() * (logprobs - reference)).sum(), logits)
    assert expected_gradient @ true_gradient > 0.1 * true_gradient @ true_gradient
    if estimator in ("k1", "k2"):
        assert torch.allclose(expected_gradient, true_gradient, atol=1e-6)
