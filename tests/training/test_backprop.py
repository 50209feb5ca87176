"""The fused and the buffered forward and backward passes of MLPs against autograd."""

import pytest
import torch
from torch import nn

from dsn_cli.config.models import MlpConfig
from dsn_cli.networks.network import Interface
from dsn_cli.training.backprop import build_fused_backprop, choose_backprop
from tests.support.networks import make_body_builder, randomize_state


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.float64, 1e-11)])
@pytest.mark.parametrize("activation", ["spline", "relu", "leaky_relu"])
@pytest.mark.parametrize(("sample_count", "hidden"), [(1, (5, 19)), (77, (1, 3)), (130, ())])
@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, nn.functional.mse_loss])
def test_fused_loss_and_gradients_match_autograd(
    loss, sample_count, hidden, activation, dtype, tolerance
):
    torch.manual_seed(sample_count)
    build_body = make_body_builder(hidden=hidden, activation=activation, max_knots=3)
    body = randomize_state(build_body(Interface((1, 2, 3), 4))).to(dtype)
    x, y = (
        torch.randn(sample_count, 1, 2, 3, dtype=dtype),
        torch.randn(sample_count, 4, dtype=dtype),
    )
    y = y if loss is nn.functional.mse_loss else y.argmax(1)
    expected_loss = loss(body(x), y)
    expected_gradients = torch.autograd.grad(expected_loss, list(body.parameters()))

    backprop = build_fused_backprop(body, loss)
    backprop(-x, y)  # its gradients must not accumulate into the next call's
    assert backprop(x, y) == pytest.approx(expected_loss.item(), rel=tolerance)
    actual_gradients = tuple(parameter.grad for parameter in body.parameters())
    torch.testing.assert_close(actual_gradients, expected_gradients, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("hidden", [(), (40, 19), (700,)])
@pytest.mark.parametrize("loss", [nn.functional.cross_entropy, nn.functional.smooth_l1_loss])
def test_buffered_gradients_equal_those_of_autograd_for_each_batch_size(loss, hidden, dtype):
    torch.manual_seed(0)
    build_body = make_body_builder(hidden=hidden, max_knots=3)
    body = randomize_state(build_body(Interface((1, 2, 3), 4))).to(dtype)
    parameters = list(body.parameters())
    backprop = choose_backprop(body, MlpConfig(), loss, batch_size=2**20)  # too large to be fused
    gradients = tuple(parameter.grad for parameter in parameters)

    for batch_size in (33, 32, 33, 2, 32):
        x = torch.randn(batch_size, 1, 2, 3, dtype=dtype)
        y = torch.randn(batch_size, 4, dtype=dtype)
        y = y.argmax(1) if loss is nn.functional.cross_entropy else y
        expected_loss = loss(body(x), y)
        expected_gradients = torch.autograd.grad(expected_loss, parameters)
        assert backprop(x, y) == expected_loss
        torch.testing.assert_close(gradients, expected_gradients, rtol=0, atol=0)
        for parameter in parameters:  # the next pass must read the new values
            parameter.detach().normal_()
