"""The reference handles tensors that kernels cannot read, and does not mask kernel errors."""

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.autograd import forward_ad

from dsn_cli import Spline, penalty
from dsn_cli.kernels import cpu, update


@pytest.mark.parametrize(
    ("module", "kernel_name"), [(cpu, "forward"), (cpu, "backward"), (update, "add_penalty")]
)
def test_kernel_error_propagates(monkeypatch, module, kernel_name):
    def raise_out_of_memory(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(module, kernel_name, raise_out_of_memory)
    model = nn.Sequential(nn.Linear(2, 3), Spline(3))
    with pytest.raises(torch.OutOfMemoryError):
        (model(torch.ones(4, 2)).sum() + penalty(model, 0.1)).backward()


def test_batched_gradients_are_supported():
    x = torch.tensor([[-1.0, 2.0]])
    jacobian = torch.autograd.functional.jacobian(Spline(2), x, vectorize=True)
    assert jacobian.view(2, 2).tolist() == [[0, 0], [0, 1]]
    y = Spline(2)(x.requires_grad_())
    rows = torch.vmap(lambda grad_output: torch.autograd.grad(y, x, grad_output)[0])(
        torch.eye(2)[:, None]
    )
    assert rows.view(2, 2).tolist() == [[0, 0], [0, 1]]


def test_lazy_zero_gradient_is_supported():
    x = torch.ones(1, 2, requires_grad=True)
    Spline(2)(x).sgn().sum().backward()
    assert not x.grad.any()


def test_fake_tensors_are_supported():
    with FakeTensorMode():
        spline = Spline(3)
        spline(torch.empty(4, 3)).sum().backward()
    assert spline.table.grad.shape == spline.table.shape


class PenaltyModule(nn.Module):
    """Exposes the penalty as a forward pass, for `torch.func.functional_call`."""

    def __init__(self):
        super().__init__()
        self.model = nn.Sequential(nn.Linear(2, 3), Spline(3))

    def forward(self):
        return penalty(self.model, 0.1, 0.1)


def test_penalty_under_transforms_matches_autograd():
    module = PenaltyModule()
    module().backward()
    name, weight = next(module.named_parameters())

    def compute_penalty(value):
        return torch.func.functional_call(module, {name: value}, ())

    torch.testing.assert_close(torch.func.grad(compute_penalty)(weight.detach()), weight.grad)
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(weight.detach(), torch.ones_like(weight))
        tangent = forward_ad.unpack_dual(compute_penalty(dual)).tangent
    torch.testing.assert_close(tangent, weight.grad.sum())
