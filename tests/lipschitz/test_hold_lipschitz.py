"""Tests Lipschitz constraints on convolutions and on user-defined modules."""

import copy
import math

import pytest
import torch
from torch import nn

from dsn_cli import Centring, Spline, SplineOptimizer, hold_lipschitz, lipschitz_bounds, load
from dsn_cli.errors import DsnError
from dsn_cli.networks.export.graphs import export_graph
from dsn_cli.splines.columns import ColumnSplines
from tests.support.jacobians import compute_jacobians, measure_max_slope


class BranchedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1), Centring(4), Spline(4))
        self.dilated_conv = nn.Conv2d(4, 4, 3, padding=2, dilation=2)
        self.strided_conv = nn.Conv2d(4, 6, 3, 2)
        self.activation, self.head = nn.PReLU(6), nn.Linear(10, 3)

    def forward(self, x):
        x = self.stem(3 * x)
        x = nn.functional.avg_pool2d(x + nn.functional.gelu(self.dilated_conv(x)), 2)
        branches = [self.activation(self.strided_conv(x)), nn.functional.max_pool2d(x, 3)]
        return self.head(torch.cat(branches, 1).flatten(1))


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize("uses_spline_optimizer", [True, False])
def test_custom_module_satisfies_constant_during_training(norm, uses_spline_optimizer):
    torch.manual_seed(0)
    model, x = BranchedModel(), torch.randn(32, 2, 6, 6)
    optimizer = (
        SplineOptimizer(model, 1e-4)
        if uses_spline_optimizer
        else torch.optim.AdamW(model.parameters())
    )
    optimizer.param_groups[0]["lr"] = 0.03
    constraint, losses = hold_lipschitz(model, optimizer, (2, 6, 6), 5.0, norm), []
    initial_weight = model.dilated_conv.weight.detach().clone()
    for step in range(30):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(model(x), 50 * x[:, 0, 2, :3]))
        losses[-1].backward()
        optimizer.step()
        if step % 10 == 0:
            assert (
                0
                < measure_max_slope(model, (2, 6, 6), norm)
                <= constraint.compute_proven_constant()
                <= 5
            )
    assert losses[-1] < losses[0] and not initial_weight.allclose(model.dilated_conv.weight)


@pytest.mark.parametrize(
    ("create_conv", "shape"),
    [
        (lambda: nn.Conv2d(2, 5, 3, padding=2), (2, 4, 5)),
        (lambda: nn.Conv2d(3, 3, (2, 4), padding=(1, 3)), (3, 4, 4)),
        (lambda: nn.Conv2d(1, 6, 4, 2, 2), (1, 6, 6)),
        (lambda: nn.Conv1d(2, 4, 5, padding=4), (2, 7)),
        (lambda: nn.Conv3d(1, 8, 2, 2), (1, 2, 4, 2)),
        (lambda: nn.Conv2d(6, 2, 3), (6, 5, 5)),
        (lambda: nn.Conv2d(2, 3, 3, 2), (2, 5, 5)),
    ],
)
def test_constrained_convolution_singular_values_equal_constant(create_conv, shape):
    torch.manual_seed(0)
    conv = create_conv().double()
    hold_lipschitz(conv, torch.optim.SGD(conv.parameters()), shape, 2.0)
    singular_values = torch.linalg.svdvals(compute_jacobians(conv, torch.zeros(1, *shape).double()))
    torch.testing.assert_close(
        singular_values, torch.full_like(singular_values, 2.0), atol=1e-4, rtol=0
    )


def run_training_steps(model, optimizer, shape, step_count=3):
    for _ in range(step_count):
        model.zero_grad()
        (model(torch.randn(8, *shape)) - 1).square().mean().backward()
        optimizer.step()


def create_tied_model(first_layer, second_layer):
    second_layer.weight = first_layer.weight
    return nn.Sequential(first_layer, nn.Tanh(), second_layer)


def create_aliased_model():
    first, second = nn.Linear(4, 3), nn.Linear(3, 4)
    second.weight = nn.Parameter(first.weight.T)
    return nn.Sequential(first, second)


def create_small_cnn():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv1d(2, 2, 3), Spline(2, init="abs"), nn.Flatten(), nn.Linear(4, 4))


@pytest.mark.parametrize("norm", ["l2", "l1"])
@pytest.mark.parametrize(
    "create_layer",
    [lambda: nn.Linear(4, 4), lambda: nn.Conv1d(2, 2, 1), lambda: nn.Conv1d(2, 2, 3, padding=1)],
)
def test_tied_weights_match_reused_layer(create_layer, norm):
    torch.manual_seed(0)
    first, second = create_layer(), create_layer()
    second.bias, reused_layer = first.bias, copy.deepcopy(first)
    for model in (
        create_tied_model(first, second),
        nn.Sequential(reused_layer, nn.Tanh(), reused_layer),
    ):
        optimizer = SplineOptimizer(model, 0, lr=0.05)
        constraint = hold_lipschitz(model, optimizer, (2, 4), 4.0, norm)
        initial_weight = model[2].weight.detach().clone()
        torch.manual_seed(1)
        run_training_steps(model, optimizer, (2, 4))
        assert not model[2].weight.allclose(initial_weight)
        assert measure_max_slope(model, (2, 4), norm) <= constraint.compute_proven_constant() <= 4
    assert torch.equal(first.weight, second.weight)
    torch.testing.assert_close(first.weight, reused_layer.weight)


def test_disjoint_views_of_one_storage_are_accepted():
    model = create_small_cnn()
    vector = nn.utils.parameters_to_vector(model.parameters())
    nn.utils.vector_to_parameters(vector, model.parameters())
    assert (
        hold_lipschitz(model, torch.optim.SGD(model.parameters()), (2, 4)).compute_proven_constant()
        <= 1
    )


@pytest.mark.parametrize("index", [0, 3])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_frozen_and_omitted_layers_do_not_change_in_a_step(index, is_frozen):
    model = create_small_cnn()
    model[index].requires_grad_(not is_frozen)
    optimized_module = model if is_frozen else model[3 - index]
    optimizer = torch.optim.AdamW(optimized_module.parameters(), lr=0.05, weight_decay=0.5)
    constraint = hold_lipschitz(model, optimizer, (2, 4), 5.0)
    initial_weights = {i: model[i].weight.detach().clone() for i in (0, 3)}
    run_training_steps(model, optimizer, (2, 4))
    assert torch.equal(model[index].weight, initial_weights[index])
    assert not model[3 - index].weight.allclose(initial_weights[3 - index])
    assert measure_max_slope(model, (2, 4)) <= constraint.compute_proven_constant() <= 5


def test_second_optimizer_trains_the_factors_of_its_convolution():
    model = create_small_cnn()
    optimizers = [torch.optim.SGD(module.parameters(), lr=0.5) for module in (model[1:], model[0])]
    constraint = hold_lipschitz(model, optimizers[0], (2, 4), 5.0)
    constraint.register_hooks(optimizers[1])
    initial_weight = model[0].weight.detach().clone()
    for optimizer in optimizers:
        run_training_steps(model, optimizer, (2, 4))
    assert (
        not model[0].weight.allclose(initial_weight) and constraint.compute_proven_constant() <= 5
    )


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_second_call_replaces_the_constant_for_all_optimizers(norm):
    model = create_small_cnn()
    first_optimizer = SplineOptimizer(model, 1e-3, lr=0.05)
    first_constraint = hold_lipschitz(model, first_optimizer, (2, 4), 8.0, norm)
    initial_weights = [4**-0.5 * model[i].weight.detach() for i in (0, 3)]
    hold_lipschitz(model, first_optimizer, (2, 4), 2.0, norm)
    torch.testing.assert_close([model[i].weight for i in (0, 3)], initial_weights)
    second_optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    second_constraint = hold_lipschitz(model, second_optimizer, (2, 4), 0.5, norm)
    for optimizer in (first_optimizer, second_optimizer):
        run_training_steps(model, optimizer, (2, 4))
        assert (
            0.1
            < measure_max_slope(model, (2, 4), norm)
            <= second_constraint.compute_proven_constant()
            <= 0.5
        )
    assert first_constraint.settle() == second_constraint.compute_proven_constant()


def test_copy_of_a_constrained_model_can_be_constrained_independently():
    model = create_small_cnn()
    constraint = hold_lipschitz(model, torch.optim.SGD(model.parameters()), (2, 4), 5.0)
    clone, bound = copy.deepcopy(model), constraint.compute_proven_constant()
    optimizer = torch.optim.SGD(clone.parameters(), lr=0.5)
    with pytest.raises(DsnError, match="factorized"):
        hold_lipschitz(clone, optimizer, (2, 4), 1.0, "l1")
    with pytest.raises(DsnError, match="shares layers"):
        hold_lipschitz(model[3], torch.optim.SGD(model[3].parameters()), (4,))
    clone_constraint = hold_lipschitz(clone, optimizer, (2, 4), 1.0)
    run_training_steps(clone, optimizer, (2, 4))
    assert (
        clone_constraint.compute_proven_constant() <= 1
        and constraint.compute_proven_constant() == bound
    )


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_input_splines_keep_the_constant_under_a_torch_optimizer(norm):
    torch.manual_seed(0)
    splines = ColumnSplines([True, True], 4, 3)
    splines.parts[0].places[:] = torch.linspace(-3, 3, 5)
    model = nn.Sequential(splines, nn.Linear(6, 2))
    optimizer = torch.optim.Adam(model.parameters(), lr=5)
    constraint = hold_lipschitz(model, optimizer, (2,), 1.0, norm)
    run_training_steps(model, optimizer, (2,))
    assert 0 < measure_max_slope(model, (2,), norm) <= constraint.compute_proven_constant() <= 1


@pytest.mark.parametrize("norm", ["l2", "l1"])
def test_centring_with_a_loaded_running_variance_keeps_the_constant(norm):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 4), Centring(4), nn.Linear(4, 4))
    model[1].running_var.fill_(9)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.05)
    constraint = hold_lipschitz(model, optimizer, (4,), 1.0, norm)
    run_training_steps(model, optimizer, (4,))
    assert 0.3 < measure_max_slope(model, (4,), norm) <= constraint.settle() <= 1


class ConditionalScale(nn.Sequential):
    """Multiplies its output by 4 if `condition(x)` is true."""

    def __init__(self, condition):
        super().__init__(nn.Linear(4, 4))
        self.condition = condition

    def forward(self, x):
        return (4.0 if self.condition(x) else 1.0) * self[0](x)


@pytest.mark.parametrize(
    "condition",
    [lambda x: isinstance(x, torch.Tensor), torch.is_tensor, lambda x: torch.is_grad_enabled()],
)
def test_trace_mismatch_raises_before_modifying_model(condition):
    model = ConditionalScale(condition)
    initial_state = copy.deepcopy(model.state_dict())
    with pytest.raises(DsnError, match="trace"):
        hold_lipschitz(model, torch.optim.SGD(model.parameters()), (4,))
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


class BiasScaledLinear(nn.Linear):
    def forward(self, x):
        return super().forward(x) * self.bias


class SkipConnection(nn.Sequential):
    def forward(self, x):
        return x + super().forward(x)


@pytest.mark.parametrize(
    ("create_model", "message"),
    [
        (lambda: nn.Sequential(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2)), r"BatchNorm1d \(1\)"),
        (lambda: nn.Conv1d(2, 2, 3, groups=2), "groups=1"),
        (lambda: nn.ConvTranspose1d(2, 2, 3), "ConvTranspose1d"),
        (lambda: nn.Conv1d(2, 2, 3, padding=1, padding_mode="reflect"), "zeros"),
        (lambda: nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4)), "LayerNorm"),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Linear(4, 4)), "computed"),
        (lambda: BiasScaledLinear(4, 4), "BiasScaledLinear"),
        (lambda: SkipConnection(nn.Linear(4, 4)), "skip every.*average the branches"),
        (lambda: create_tied_model(nn.Conv1d(2, 2, 2), nn.Conv1d(2, 2, 2, 2)), "another stride"),
        (create_aliased_model, r"1\.weight: it shares memory with 0\.weight"),
    ],
)
def test_unsupported_layer_raises_before_modifying_model(create_model, message):
    initial_state = copy.deepcopy((model := create_model()).state_dict())
    with pytest.raises(DsnError, match=message):
        hold_lipschitz(model, torch.optim.SGD(model.parameters()), (2, 4))
    torch.testing.assert_close(model.state_dict(), initial_state, rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [
        "lipschitz.norm=l2 model.pool=avg",
        "lipschitz.norm=l1 model.pool=max",
        "lipschitz.norm=l2 model.pool=stride model.kernel_size=4 activation=groupsort",
    ],
)
def test_cnn_satisfies_constant_in_data_units(train_run, settings):
    overrides = ["model=cnn", "model.channels=[4,8]", "model.hidden=[16]", "train.epochs=4"]
    run = train_run(*overrides, "lipschitz.max=0.7", "train.lr=0.02", *settings.split())
    network = load(run.path)
    metrics = run.read_summary()["metrics"]
    norm = run.read_config().lipschitz.norm
    assert 0 < measure_max_slope(network, (1, 8, 8), norm) <= metrics["lipschitz/guaranteed"] <= 0.7
    assert min(lipschitz_bounds(network, (1, 8, 8), norm, quick=True).values()) <= 0.7
    assert metrics["accuracy/test"] > (0.8 if norm == "l2" else 0.2)


@pytest.mark.slow
def test_constrained_cnn_stores_unfactorized_kernels_and_fine_tunes(train_run):
    overrides = ["lipschitz.max=1", "knots.rounds=0", "train.epochs=1"]
    parent_run = train_run("model=cnn", "model.channels=[4,6]", *overrides)
    fine_tuned_run = train_run(*overrides, f"train.start_from={parent_run.path}", "train.lr=1e-9")
    parent, fine_tuned = load(parent_run.path), load(fine_tuned_run.path)
    assert type(parent.body[0]) is nn.Conv2d and export_graph(parent, "pt2", None).error < 1e-5
    torch.testing.assert_close(*(dict(n.named_parameters()) for n in (fine_tuned, parent)))


def test_certified_accuracy_and_saturated_loss_match_reference(train_run):
    from dsn_cli.runs.stored_data import load_run_dataset

    settings = ["lipschitz.max=2", "lipschitz.radius=4", "lipschitz.saturation=0.3"]
    run = train_run(*settings, "model.hidden=[16]", "train.epochs=3", "train.lr=0.03")
    test_split, metrics = load_run_dataset(run).splits["test"], run.read_summary()["metrics"]
    logits = load(run.path)(16 * test_split.inputs).detach()
    top_logits, is_correct = logits.topk(2).values, logits.argmax(1) == test_split.targets
    expected_accuracy = (
        (is_correct & (top_logits[:, 0] - top_logits[:, 1] > 2 * 4 * math.sqrt(2))).double().mean()
    )
    assert 0.1 < metrics["certified_accuracy/test"] == pytest.approx(expected_accuracy.item())
    one_hot_targets = nn.functional.one_hot(test_split.targets)
    target_probability = (
        ((logits / 32 - 0.2 * math.sqrt(2) * one_hot_targets) / 0.15).softmax(1) * one_hot_targets
    ).sum(1)
    assert metrics["loss/test"] == pytest.approx(
        ((1 - target_probability**0.3) / 0.3).mean().item(), rel=1e-4
    )
