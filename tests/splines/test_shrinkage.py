"""Compares the `Shrinkage` block with dense matrices and checks its Jacobian norm."""

import numpy as np
import pytest
import torch
from torch import nn

from dsn_cli import KnotMover, Shrinkage, SplineOptimizer, paper_form
from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.bounds.denoiser import (
    bound_denoiser_constant,
    bound_filter_norm,
    search_max_slope,
)
from dsn_cli.splines.shrinkage import block as block_module
from dsn_cli.splines.shrinkage.block import Denoiser
from dsn_cli.splines.shrinkage.filters import expand_symmetric_copies

IMAGE_SIZES = [(1, 1), (1, 2), (1, 9), (2, 2), (3, 1), (3, 4), (5, 7), (12, 11)]


def create_perturbed_block(channels=1, size=5, seed=0, **options):
    """Return a float64 block with heavy-tailed noise added to every parameter."""
    torch.manual_seed(seed)
    block = Shrinkage(channels, 16, size, noise=0.3, **options).double()
    with torch.no_grad():
        for parameter in block.parameters():
            parameter.add_(torch.randn_like(parameter) ** 3)
    if "activation" not in options:
        block.activation.clip_slopes()
    return block


def build_dense_operator(block, height, width):
    """Return W·gain as (filters, pixels, input values), using `np.pad` and `conv2d`."""
    shape, padding = (block.channels, height, width), block.size // 2
    basis_images = np.eye(np.prod(shape)).reshape(-1, *shape)
    padded = np.pad(
        basis_images, [(0, 0), (0, 0), (padding, padding), (padding, padding)], "symmetric"
    )
    filters = expand_symmetric_copies(block.bank.weight).detach()
    return nn.functional.conv2d(torch.from_numpy(padded), filters).flatten(2).permute(1, 2, 0)


def compute_jacobian(module, x):
    return torch.autograd.functional.jacobian(module, x, vectorize=True).reshape(x.numel(), -1)


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("size", IMAGE_SIZES)
def test_block_matches_formula_and_is_nonexpansive(channels, size):
    block = create_perturbed_block(channels, seed=sum(size))
    x, operator = 0.3 * torch.randn(1, channels, *size).double(), build_dense_operator(block, *size)
    u = (operator @ x.flatten()).view(4, block.neurons, -1)
    operator = operator.flatten(0, 1)
    expected = x.flatten() - operator.T @ (u - block.activation(u)).flatten() / block.bank.gain**2
    assert torch.allclose(block(x).flatten(), expected, atol=1e-12)
    assert torch.linalg.matrix_norm(operator / block.bank.gain, 2) <= bound_filter_norm(block) <= 1
    jacobian_matrix = compute_jacobian(block, x)
    assert torch.allclose(jacobian_matrix, jacobian_matrix.T, atol=1e-12)
    assert torch.linalg.matrix_norm(jacobian_matrix, 2) <= 1 + 1e-9


@pytest.mark.parametrize("size", [3, 7, 15])
@pytest.mark.parametrize("channels", [1, 2])
def test_filter_norm_bound_is_valid_and_tight_between_samples(size, channels):
    for seed in range(3):
        block = create_perturbed_block(channels, size, seed).float()
        filters = expand_symmetric_copies(block.bank.weight).detach().double() / block.bank.gain
        responses = np.fft.rfft2(filters.numpy(), (201, 201)).transpose(2, 3, 0, 1)
        sampled_norm = np.linalg.norm(responses, 2, axis=(2, 3)).max()
        assert 0.95 < sampled_norm <= bound_filter_norm(block) <= 1


def test_averaged_denoiser_is_firmly_nonexpansive():
    denoiser = Denoiser([create_perturbed_block(seed=seed) for seed in range(3)], averaged=0.5)
    x = 0.3 * torch.randn(1, 1, 5, 6).double()
    assert (
        torch.linalg.matrix_norm(2 * compute_jacobian(denoiser, x) - torch.eye(30), 2) <= 1 + 1e-9
    )
    assert bound_denoiser_constant(denoiser) == 1
    assert search_max_slope(denoiser, x, 5)[0] == pytest.approx(1, abs=1e-6)


@pytest.mark.parametrize("slope", [-3.0, 2.0])
def test_bound_accounts_for_slopes_outside_limits(slope):
    denoiser = Denoiser([create_perturbed_block(activation=nn.LeakyReLU(slope))])
    denoiser.blocks[0].bank.bias.data.fill_(-100)
    x = torch.zeros(1, 1, 12, 12).double()
    exact_norm = torch.linalg.matrix_norm(compute_jacobian(denoiser, x), 2)
    assert (
        1.3
        < search_max_slope(denoiser, x, 30)[0]
        <= exact_norm + 1e-6
        <= bound_denoiser_constant(denoiser)
    )


def test_nan_weights_give_infinite_bound():
    block = create_perturbed_block()
    block.bank.coefficients.data[0, 0, 0, 0] = torch.nan
    assert bound_denoiser_constant(Denoiser([block])) == float("inf")


def test_banded_evaluation_matches_full_image(monkeypatch):
    block, x = create_perturbed_block(3), torch.randn(2, 3, 47, 6).double()
    monkeypatch.setattr(block_module, "_BAND_VALUES", 1)
    unbanded_output = block(x)
    with torch.no_grad():
        assert torch.allclose(block(x), unbanded_output, atol=1e-12)


def test_training_reduces_loss_and_preserves_lipschitz_constant():
    torch.manual_seed(0)
    model = Denoiser([Shrinkage(filters=16, size=5, noise=0.05) for _ in range(2)])
    optimizer = SplineOptimizer(model, lam=1e-9, mu=1e-9, lr=0.03)
    clean = nn.functional.interpolate(torch.rand(8, 1, 2, 2), 12)
    noisy, loss_function = clean + 0.1 * torch.randn_like(clean), nn.functional.mse_loss
    initial_loss = loss_function(model(noisy), clean).item()
    for _ in range(40):
        optimizer.zero_grad()
        loss_function(model(noisy), clean).backward()
        optimizer.step()
    KnotMover(model, optimizer, lam=1e-9).step(noisy, clean, loss_function)
    assert loss_function(model(noisy), clean) < 0.8 * initial_loss
    assert bound_denoiser_constant(model) == 1
    paper_layers, taps = paper_form(model), model.blocks[1].bank.weight.flatten(1).double()
    assert len(paper_layers) == 2
    assert torch.allclose(paper_layers[1].weights, taps / taps.abs().amax(1, keepdim=True))


@pytest.mark.parametrize("options", [{"filters": 12}, {"size": 4}, {"size": 33}, {"noise": 0}])
def test_invalid_arguments_raise(options):
    with pytest.raises(DsnError):
        Shrinkage(**options)


@pytest.mark.parametrize("shape", [(4, 4), (1, 3, 4, 4), (1, 1, 0, 4)])
def test_invalid_input_shapes_raise(shape):
    with pytest.raises(DsnError, match="batch, 1, height, width"):
        Shrinkage()(torch.zeros(shape))
