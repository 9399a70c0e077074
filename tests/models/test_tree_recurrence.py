import pytest
import torch

from trimtab.models.tree_recurrence import convolve_by_taps


@pytest.mark.parametrize(("taps", "has_bias"), [(4, False), (3, True)])
def test_a_gpus_convolution_has_the_values_and_gradients_of_conv1d(taps, has_bias):
    torch.manual_seed(0)
    conv, inputs = torch.nn.Conv1d(6, 6, taps, groups=6, bias=has_bias), torch.randn(11, 6, requires_grad=True)
    results = []
    for outputs in (convolve_by_taps(inputs, conv), conv(inputs.T).T):
        results.append([outputs, *torch.autograd.grad(outputs.sin().sum(), [inputs, *conv.parameters()])])
    torch.testing.assert_close(*results)
