"""An ensemble's layers compute and train its members as independent networks."""

import pytest
import torch
from torch.testing import assert_close

from dsn_cli import SplineOptimizer, paper_form
from dsn_cli.splines.members import MemberDropout
from tests.support.ensembles import build_ensemble, copy_members, sample_inputs

VARIANTS = [{}, {"input_splines": False}, {"input_splines": False, "activation": "prelu"}]


@pytest.mark.parametrize("options", VARIANTS)
def test_output_is_the_scaled_mean_of_the_members(options):
    ensemble, x = build_ensemble(**options), sample_inputs()
    ensemble[-1].scale.copy_(torch.tensor([0.5, 3.0]))
    outputs = [network(x) for network in copy_members(ensemble, **options)]
    assert_close(ensemble[:-1](x), torch.cat(outputs, 1))
    assert_close(ensemble(x), torch.stack(outputs).mean(0) * torch.tensor([0.5, 3.0]))


@pytest.mark.parametrize("options", VARIANTS)
def test_training_on_the_summed_loss_equals_independent_trainings(options):
    ensemble, x = build_ensemble(**options), sample_inputs()
    networks, targets = copy_members(ensemble, **options), x[:, 2:4].sin()

    def train_network(network, member_count):
        optimizer = SplineOptimizer(network, 1e-2, 1e-3, 0.02, weight_decay=0.1)
        for _ in range(12):
            optimizer.zero_grad()
            (network(x) - targets.repeat(1, member_count)).square().mean(0).sum().backward()
            optimizer.step()

    train_network(ensemble[:-1], len(networks))
    for network, member in zip(networks, copy_members(ensemble, **options), strict=True):
        train_network(network, 1)
        assert_close(member.state_dict(), network.state_dict())


@pytest.mark.parametrize("options", VARIANTS)
def test_paper_form_has_the_same_outputs(options):
    ensemble, x = build_ensemble(**options), sample_inputs()
    ensemble[-1].scale.copy_(torch.tensor([0.5, 3.0]))
    z = x.T
    for layer in paper_form(ensemble):
        z = layer.evaluate_activation(layer.weights @ z)
    assert_close(z.T, ensemble(x))


def test_dropout_is_unbiased_shared_by_the_members_and_seeded():
    dropout, x = MemberDropout(0.15, members=3), torch.ones(1001, 3 * 99)
    masks = []
    for seed in (0, 0, 1):
        torch.manual_seed(seed)
        masks.append(dropout(x).unflatten(1, (3, 99)))
    assert torch.equal(masks[0], masks[1]) and not torch.equal(masks[0], masks[2])
    assert torch.equal(masks[0][:, 0], masks[0][:, 2])
    assert masks[0].unique().tolist() == pytest.approx([0, 1 / 0.85], rel=1e-4)
    assert masks[0].mean() == pytest.approx(1, abs=0.005)
    assert (masks[0].mean(0) - 1).abs().max() < 0.06
    assert torch.equal(dropout.eval()(x), x)
