"""An ensemble's passes without autograd, against autograd."""

import copy

import pytest
import torch
from torch.testing import assert_close

from dsn_cli import SplineOptimizer
from dsn_cli.config.models import MlpConfig
from dsn_cli.kernels import jit
from dsn_cli.splines.members import MemberDropout
from dsn_cli.training.backprop import choose_backprop
from dsn_cli.training.member_backprop import list_spline_layers
from tests.support.ensembles import build_ensemble, sample_inputs


def compute_loss(outputs, targets):
    return (outputs - targets).square().mean()


@pytest.mark.parametrize("input_splines", [True, False])
def test_gradients_match_autograd_across_batch_sizes_and_knot_changes(input_splines):
    body = build_ensemble(input_splines=input_splines)[:-1]
    body.insert(3, MemberDropout(0.3, members=3))
    assert len(list_spline_layers(body)) == 3
    backpropagate = choose_backprop(body, MlpConfig(), compute_loss, 37)
    grads = [parameter.grad for parameter in body.parameters()]  # autograd would replace them
    for seed, row_count in enumerate([37, 36, 37, 1]):
        x = sample_inputs(row_count, seed)
        body[2].live.random_(4)
        body.train(seed != 2)
        reference = copy.deepcopy(body)
        torch.manual_seed(seed)
        expected_loss = compute_loss(reference(x.clone().requires_grad_()), x[:, :1])
        expected_grads = torch.autograd.grad(expected_loss, list(reference.parameters()))
        torch.manual_seed(seed)
        assert_close(backpropagate(x, x[:, :1].clone()), expected_loss)
        assert_close(grads, list(expected_grads))
        assert torch.equal(x, sample_inputs(row_count, seed))


def test_other_bodies_are_not_supported():
    frozen = build_ensemble()[:-1]
    frozen[1].bias.requires_grad_(False)
    bodies = frozen, build_ensemble(), build_ensemble(activation="relu")[:-1]
    assert not any(map(list_spline_layers, bodies))
    for body in (*bodies, build_ensemble(1)):
        choose_backprop(body, MlpConfig(), compute_loss, 37)
        assert all(parameter.grad is None for parameter in body.parameters())  # no buffers


@pytest.mark.slow
def test_parallel_kernels_take_the_same_steps(monkeypatch):
    monkeypatch.setattr(jit, "_MIN_VALUES_PER_THREAD", 1)
    x, states, previous_thread_count = sample_inputs().float(), [], torch.get_num_threads()
    try:
        for thread_count in (1, 2):
            torch.set_num_threads(thread_count)
            body = build_ensemble()[:-1].float()
            backpropagate = choose_backprop(body, MlpConfig(), compute_loss, len(x))
            optimizer = SplineOptimizer(body, 1e-3, lr=0.01)
            for _ in range(3):
                backpropagate(x, x[:, :1])
                optimizer.step()
            states.append(body.state_dict())
    finally:
        torch.set_num_threads(previous_thread_count)
    assert_close(*states)
