"""Lower bounds on a module's Lipschitz constant from autograd's full Jacobians."""

import copy

import torch


def compute_jacobians(model, inputs):
    """Return the Jacobian at each sample, with shape (batch, outputs, inputs)."""
    jacobians = torch.autograd.functional.jacobian(lambda x: model(x).flatten(1).sum(0), inputs)
    return jacobians.flatten(2).transpose(0, 1)


def measure_max_slope(model, input_shape, norm="l2"):
    """Return the largest float64 Jacobian norm at 20 random inputs."""
    generator = torch.Generator().manual_seed(1)
    inputs = torch.randn(20, *input_shape, generator=generator).double()
    jacobians = compute_jacobians(copy.deepcopy(model).double().eval(), inputs)
    return torch.linalg.matrix_norm(jacobians, int(norm[1])).max()
