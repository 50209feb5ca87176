"""Tests the upper bounds against closed-form values, autograd's Jacobians and a convex solver."""

import copy
import itertools
import math

import numpy as np
import pytest
import torch
from scipy.optimize import linprog
from torch import nn

from dsn_cli import Spline, lipschitz_bounds, paper_form
from dsn_cli.graph.layers import find_layers
from dsn_cli.lipschitz.bounds import analysis as analysis_module
from dsn_cli.lipschitz.bounds import lipsdp
from dsn_cli.lipschitz.bounds.analysis import Analysis
from dsn_cli.lipschitz.bounds.logged import GraphBoundLogger
from dsn_cli.lipschitz.bounds.product import compute_layer_product
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.models.resnet import Residual
from dsn_cli.networks.network import Interface, Network, Scaling
from dsn_cli.splines.columns import ColumnSplines
from tests.support.networks import make_body_builder

NORM_ORDERS = {"l1": 1, "l2": 2, "linf": math.inf}
TOLERANCE = 1e-10


def create_linear(weight, bias=None):
    weight = torch.as_tensor(weight, dtype=torch.float64)
    layer = nn.Linear(weight.shape[1], len(weight), bias=bias is not None).double()
    layer.weight.data = weight
    if bias is not None:
        layer.bias.data = torch.as_tensor(bias, dtype=torch.float64)
    return layer


def create_random_spline(width, knots=3):
    """Return a spline with large, negative and coincident knots, and some neurons without knots."""
    a, tau = torch.randn(2, width, knots, dtype=torch.float64)
    a *= 10 ** torch.randint(-1, 2, a.shape).double()
    a[torch.rand(width) < 0.15] = 0
    has_coincident_knots = torch.rand(width) < 0.4
    tau[has_coincident_knots, 0] = tau[has_coincident_knots, -1]
    return Spline.from_coefficients(*torch.randn(2, width, dtype=torch.float64), a, tau)


def create_random_mlp(sizes, knots=3):
    """Return an MLP with random splines, in which some weight rows are zero."""
    modules = []
    for input_size, output_size in itertools.pairwise(sizes):
        weight = torch.randn(output_size, input_size)
        weight[1:][torch.rand(output_size - 1) < 0.2] = 0
        modules += [
            create_linear(weight, torch.randn(output_size)),
            create_random_spline(output_size, knots),
        ]
    return nn.Sequential(*modules)


def randomize_model(model):
    """Convert `model` to float64, and randomize its splines, slopes and batch statistics."""
    for module in model.double().modules():
        if isinstance(module, Spline):
            module.table.data = create_random_spline(
                module.num_features, module.max_knots
            ).table.data
        elif isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d):
            module.running_var.uniform_(0.01, 2)
            for tensor in (module.running_mean, module.weight, module.bias):
                tensor.data.normal_()
        elif isinstance(module, nn.PReLU):
            module.weight.data.normal_(0, 2)
    return model.eval()


def compute_jacobians(model, points):
    """Return autograd's Jacobians of `model`, of shape (points, outputs, inputs)."""
    points = points.clone().requires_grad_()
    outputs = model(points + 0).flatten(1).sum(0)
    rows = [torch.autograd.grad(y, points, retain_graph=True)[0].flatten(1) for y in outputs]
    return torch.stack(rows, 1)


def compute_max_norm(matrices, norm):
    return torch.linalg.matrix_norm(matrices, NORM_ORDERS[norm]).max().item()


def sample_points(shape, count=300):
    """Return `count` Gaussian points with scales from 0.1 to 100."""
    scales = 10 ** torch.linspace(-1, 2, count, dtype=torch.float64)
    return torch.randn(count, *shape, dtype=torch.float64) * scales.reshape(-1, *[1] * len(shape))


def compute_quick_bounds(body, inputs):
    """Return the (lower, upper) bounds that a run would log."""
    metrics = GraphBoundLogger(body, inputs.shape[1:]).compute_final_metrics(inputs)
    return metrics["lipschitz/lower"], metrics["lipschitz/upper"]


def assert_sound(model, shape, count=300):
    """Assert that no bound is below a slope of `model`, and that each witness attains its slope."""
    points = sample_points(shape, count)
    graph, sampled_jacobians = build_graph(model, shape), compute_jacobians(model, points)
    expected = model(points.clone()).flatten(1)
    torch.testing.assert_close(graph.forward(points.flatten(1)), expected)
    for norm in NORM_ORDERS:
        witness = Analysis(graph, norm, quick=True).find_lower_bound(points)
        witness_jacobian = compute_jacobians(model, witness.point.reshape(1, *shape))[0]
        attained_slope = (witness_jacobian @ witness.direction).norm(NORM_ORDERS[norm]).item()
        assert attained_slope >= witness.slope * (1 - TOLERANCE)
        assert witness.direction.norm(NORM_ORDERS[norm]) <= 1 + TOLERANCE
        slope = max(compute_max_norm(sampled_jacobians, norm), attained_slope)
        for method, bound in lipschitz_bounds(model, shape, norm).items():
            assert slope * (1 - TOLERANCE) <= bound < math.inf, (norm, method)


def test_theorem1_matches_closed_form():
    # σ = ReLU(2s + 1) has BV² norm 2 + 1 + 2, and σ = ReLU(3s) has 3 + 0 + 3; then σ = 4s − 1.
    model = nn.Sequential(
        create_linear([[2, -1], [1, 3]], [1, 0]), nn.ReLU(), create_linear([[4, 1]], [-1])
    )
    assert GraphBoundLogger(model, (2,)).compute_epoch_metrics()[
        "lipschitz/theorem1"
    ] == pytest.approx(11 * 5)
    assert lipschitz_bounds(model, (2,))["theorem1"] == pytest.approx(11 * 5)
    assert lipschitz_bounds(model, (2,), "linf")["theorem1"] == pytest.approx(11 * 5 * 2)


def test_each_bound_matches_closed_form():
    model = nn.Sequential(
        create_linear([[1, 2], [1, -1]]), nn.ReLU(), create_linear([[1, -1], [3, 1]])
    )
    bounds = lipschitz_bounds(model, (2,))
    expected = {"layer_product": 3 * 4, "path": 10, "interval": 9, "exact": 8}
    assert {method: bounds[method] for method in expected} == pytest.approx(expected)


@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_bounds_include_fan_out_kernel_size_and_batch_norm(norm):
    fan_out = {"l1": 10, "l2": math.sqrt(10), "linf": 1}[norm]
    bounds = lipschitz_bounds(create_linear(torch.ones(10, 1)), (1,), norm)
    assert min(bounds.values()) == pytest.approx(fan_out)
    conv = nn.Conv2d(1, 1, 5, padding=2, bias=False)
    nn.init.ones_(conv.weight)
    assert lipschitz_bounds(conv, (1, 12, 12), norm)["layer_product"] == pytest.approx(25)
    batch_norm = nn.BatchNorm1d(3, eps=0.0025)
    batch_norm.running_var.fill_(0.0075)
    assert min(lipschitz_bounds(batch_norm, (3,), norm).values()) == pytest.approx(10)


@pytest.mark.parametrize("function", [torch.abs, abs, lambda x: x.abs(), lambda x: x.abs_()])
def test_absolute_value_function_has_both_slopes(function):
    class AbsoluteDifference(nn.Sequential):
        def forward(self, x):
            return self[1](function(self[0](x))) + x

    # |2x| − |x| + x has the slopes 0 and 2, and −|2x| + |x| + x has 2 and 0.
    for sign in (1, -1):
        model = AbsoluteDifference(create_linear([[2], [1]]), create_linear([[sign, -sign]]))
        bounds = lipschitz_bounds(model, (1,))
        assert min(bounds.values()) == bounds["exact"] == pytest.approx(2)
        assert bounds["layer_product"] == pytest.approx(4)


def test_layer_name_lists_each_module_once():
    graph = build_graph(nn.Sequential(ColumnSplines([True], 2, 2)), (1,))
    assert [name for name, _ in compute_layer_product(graph, "l1").factors] == ["ColumnSplines (0)"]


def test_coincident_knots_add_no_slope():
    spline = Spline.from_coefficients([0.0], [-0.5], [[100.0, -100.0]], [[1.0, 1.0]])
    assert lipschitz_bounds(spline, (1,))["layer_product"] == pytest.approx(0.5)
    narrow_spline = Spline.from_coefficients([0.0], [0.0], [[100.0, -100.0]], [[1.0, 1.000001]])
    assert min(lipschitz_bounds(narrow_spline, (1,)).values()) == pytest.approx(100)


@pytest.mark.parametrize("seed", range(12))
def test_bounds_are_sound_on_random_networks(seed):
    torch.manual_seed(seed)
    sizes = torch.randint(1, 6, (2 + seed % 3,)).tolist()
    assert_sound(create_random_mlp(sizes), (sizes[0],))


def compute_constant_by_enumeration(model, input_size, norm):
    """Enumerate all combinations of neuron segments; a linear program tests their feasibility."""
    regions = [(np.eye(input_size, input_size + 1), np.empty((0, input_size + 1)))]
    for layer, spline in zip(model[::2], model[1::2], strict=True):
        weight, bias = layer.weight.detach().numpy(), layer.bias.detach().numpy()
        constant_term = np.eye(input_size + 1)[-1]
        regions = [
            (weight @ maps + np.outer(bias, constant_term), inequalities)
            for maps, inequalities in regions
        ]
        coefficients = (tensor.detach().numpy() for tensor in spline.coefficients())
        for neuron, (b1, b2, a, tau) in enumerate(zip(*coefficients, strict=True)):
            split_regions = []
            edges = itertools.pairwise([-1e9, *np.unique(tau), 1e9])
            for (low, high), (maps, inequalities) in itertools.product(edges, regions):
                z, is_active = maps[neuron], tau <= low
                rows = np.vstack([inequalities, low * constant_term - z, z - high * constant_term])
                if linprog(
                    0 * z[:-1], rows[:, :-1], -rows[:, -1] - 1e-6, bounds=(None, None)
                ).success:
                    maps = maps.copy()
                    maps[neuron] = (b2 + a[is_active].sum()) * z + (
                        b1 - a[is_active] @ tau[is_active]
                    ) * constant_term
                    split_regions.append((maps, rows))
            regions = split_regions
    return compute_max_norm(torch.tensor(np.array([maps[:, :-1] for maps, _ in regions])), norm)


@pytest.mark.parametrize(("input_size", "norm"), list(itertools.product([1, 2, 3], NORM_ORDERS)))
def test_bounds_bracket_enumerated_constant(input_size, norm):
    torch.manual_seed(input_size + 10 * len(norm) + (norm == "l2"))
    model = create_random_mlp([input_size, 3, 2], knots=2)
    constant = compute_constant_by_enumeration(model, input_size, norm)
    analysis = Analysis(build_graph(model, (input_size,)), norm)
    assert min(analysis.compute_bounds().values()) >= constant * (1 - TOLERANCE)
    lower = analysis.find_lower_bound(sample_points((input_size,))).slope
    assert 0.9 * constant <= lower <= constant * (1 + TOLERANCE)
    if input_size <= 2:
        assert (lower, analysis.compute_bounds()["exact"]) == pytest.approx(
            (constant, constant), rel=1e-9
        )


def test_exact_constant_handles_cancellation_and_distant_pieces():
    absolute_value = nn.Sequential(
        create_linear([[3, 1], [-3, -1]], [1, -1]), nn.ReLU(), create_linear([[1, 1]])
    )
    assert lipschitz_bounds(absolute_value, (2,))["exact"] == pytest.approx(3)
    distant_knot = Spline.from_coefficients([0.0], [1.0], [[6.0]], [[1e12]])
    assert compute_quick_bounds(distant_knot, torch.zeros(4, 1)) == pytest.approx((7, 7))


@pytest.mark.filterwarnings("ignore:Solution may be inaccurate")
@pytest.mark.parametrize("seed", range(3))
def test_lipsdp_matches_convex_solver(seed):
    torch.manual_seed(seed)
    model = create_random_mlp([4, 5, 4, 3])[:-1]
    weights = [layer.weight.detach().numpy() for layer in model[::2]]
    # The standard LipSDP formulation, in the inputs and the outputs h of each hidden layer.
    selectors = np.split(np.eye(13), [4, 9])
    cvxpy = pytest.importorskip("cvxpy")
    rho = cvxpy.Variable()
    matrix = (weights[2] @ selectors[2]).T @ (weights[2] @ selectors[2]) - rho * selectors[
        0
    ].T @ selectors[0]
    for k, spline in enumerate(model[1::2]):
        _, b2, a, tau = spline.coefficients()
        positions = torch.cat([tau - 1e-9, tau + 1e-9], 1)
        slopes = (
            b2[:, None] + (a[:, None] * (positions[..., None] > tau[:, None])).sum(2)
        ).detach()
        z, h = weights[k] @ selectors[k], selectors[k + 1]
        lower_gap = h - slopes.amin(1, True).numpy() * z
        upper_gap = slopes.amax(1, True).numpy() * z - h
        product = lower_gap.T @ cvxpy.diag(cvxpy.Variable(len(h), nonneg=True)) @ upper_gap
        matrix = matrix + product + product.T
    cvxpy.Problem(cvxpy.Minimize(rho), [matrix << 0]).solve(solver="CLARABEL")
    bound = lipschitz_bounds(model, (4,), "l2")["lipsdp"]
    assert bound == pytest.approx(math.sqrt(rho.value), rel=3e-3)


def test_lipsdp_rejects_infeasible_solver_output(monkeypatch):
    torch.manual_seed(0)
    model = create_random_mlp([4, 6, 5, 2])
    baseline, propose = lipschitz_bounds(model, (4,), "l2")["lipsdp"], lipsdp.propose_multipliers

    def compute_bound_with_scaled_rho(rho_scale):
        def propose_scaled_rho(*problem):
            return [torch.cat([rho_scale * point[:1], point[1:]]) for point in propose(*problem)]

        monkeypatch.setattr(lipsdp, "propose_multipliers", propose_scaled_rho)
        return lipschitz_bounds(model, (4,), "l2").get("lipsdp")

    assert compute_bound_with_scaled_rho(1e-6) is None
    assert all(
        (compute_bound_with_scaled_rho(rho_scale) or baseline) >= baseline * 0.998
        for rho_scale in (0.5, 0.9, 0.99)
    )


class Subsample(nn.Module):
    def forward(self, x):
        return x[:, :, ::2, ::2]


LAYER_FACTORIES = {
    "slices": Subsample,
    "conv": lambda: nn.Conv2d(2, 3, 3, padding=1),
    "strided": lambda: nn.Conv2d(2, 2, (3, 2), stride=(2, 3), padding=(2, 1)),
    "dilated groups": lambda: nn.Conv2d(2, 4, 2, stride=2, dilation=3, groups=2, padding=1),
    "same": lambda: nn.Conv2d(2, 1, 3, padding="same", dilation=2),
    "projection": lambda: nn.Conv2d(2, 3, 1, stride=2),
    "conv1d": lambda: nn.Sequential(nn.Flatten(2), nn.Conv1d(2, 2, 4, stride=3, padding=5)),
    "conv3d": lambda: nn.Sequential(nn.Unflatten(1, (1, 2)), nn.Conv3d(1, 2, 2, (1, 2, 1))),
    "batch norm": lambda: nn.BatchNorm2d(2),
    "linear on rows": lambda: nn.Linear(6, 2),
    "max": lambda: nn.MaxPool2d(2),
    "overlapping max": lambda: nn.MaxPool2d(3, 1, 1),
    "ceil mode max": lambda: nn.MaxPool2d((3, 2), 2, (1, 0), (1, 2), ceil_mode=True),
    "average": lambda: nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
    "sum": lambda: nn.AvgPool2d(2, 1, divisor_override=1),
    "adaptive": lambda: nn.AdaptiveAvgPool2d((7, 4)),
    "prelu": lambda: nn.PReLU(2),
    "leaky": lambda: nn.LeakyReLU(-3.0),
    "skip": lambda: Residual(nn.Sequential(nn.Conv2d(2, 2, 3, padding=1), nn.ReLU()), nn.Dropout()),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYER_FACTORIES)
def test_each_rule_is_sound_alone_and_between_splines(name, monkeypatch):
    monkeypatch.setattr(analysis_module, "BUDGET", 1e9)
    torch.manual_seed(0)
    layer, shape = randomize_model(LAYER_FACTORIES[name]()), (2, 5, 6)
    assert_sound(layer, shape, 30)
    output = layer(torch.zeros(1, *shape).double())
    head = (
        create_random_spline(output.shape[1]),
        nn.Flatten(),
        create_linear(torch.randn(2, output.numel())),
    )
    assert_sound(nn.Sequential(create_random_spline(2), layer, *head), shape, 30)


@pytest.mark.parametrize(("stride", "padding"), [(1, 1), (2, 1), (3, 0)])
def test_convolution_norms_are_nearly_exact(stride, padding):
    torch.manual_seed(0)
    conv = nn.Conv2d(2, 3, 3, stride, padding).double()
    matrix = compute_jacobians(conv, torch.zeros(1, 2, 12, 12).double())
    for norm, tolerance in {"l1": TOLERANCE, "linf": TOLERANCE, "l2": 0.05}.items():
        bound = lipschitz_bounds(conv, (2, 12, 12), norm, quick=True)["layer_product"]
        assert 1 <= bound / compute_max_norm(matrix, norm) <= 1 + tolerance


ARCHITECTURES = {
    "mlp": make_body_builder(hidden=(5, 4), max_knots=2),
    "single layer": make_body_builder(activation="relu"),
    "cnn": make_body_builder("cnn", (4,), (2, 3), batch_norm=True, max_knots=2),
    "prelu cnn": make_body_builder(
        "cnn", (), (2,), convs_per_stage=2, pool="avg", activation="prelu"
    ),
    "resnet": make_body_builder("resnet", (), (2, 3), depth=8, max_knots=2),
    "relu resnet": make_body_builder("resnet", (), (2, 2), depth=14, activation="relu"),
}


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_bounds_are_sound_on_built_in_architectures(name, monkeypatch):
    monkeypatch.setattr(analysis_module, "BUDGET", 1e9)
    torch.manual_seed(1)
    shape = (1, 4, 5)
    body = randomize_model(ARCHITECTURES[name](Interface(shape, 3)))
    assert_sound(body, shape, 50)
    # Reference: each layer reads the previous layer, and a second source reads the one before that.
    bounds = [1.0]
    for layer, paper_layer in zip(find_layers(body), paper_form(body), strict=True):
        kernel_sizes = [math.prod(getattr(s.linear, "kernel_size", ())) for s in layer.sources]
        bounds.append(
            paper_layer.bv2().sum().item() * np.dot(kernel_sizes, bounds[::-1][: len(kernel_sizes)])
        )
    assert GraphBoundLogger(body, shape).compute_epoch_metrics()[
        "lipschitz/theorem1"
    ] == pytest.approx(bounds[-1])


@pytest.mark.parametrize("input_size", [2, 3])
def test_network_bounds_use_raw_units(input_size):
    torch.manual_seed(0)
    body = create_random_mlp([input_size, 4, 2])
    input_scale = torch.tensor([1e-3, 50.0, 2.0])[:input_size].double()
    output_scale = torch.tensor([7.0, 0.25])
    scalings = Scaling([1e6] * input_size, input_scale), Scaling([5.0, -5.0], output_scale)
    network = Network(body, Interface((input_size,), 2), *scalings)
    reference = nn.Sequential(
        create_linear((1 / input_scale).diag()), body, create_linear(output_scale.diag())
    )
    for norm in NORM_ORDERS:
        bounds = lipschitz_bounds(network, (input_size,), norm)
        slope = compute_max_norm(
            compute_jacobians(network, 1e6 + input_scale * sample_points((input_size,))), norm
        )
        assert min(bounds.values()) >= slope * (1 - TOLERANCE)
        assert min(bounds.values()) <= 1.01 * min(
            lipschitz_bounds(reference, (input_size,), norm).values()
        )
        data = 1e6 + input_scale * torch.randn(50, input_size)
        assert (
            Analysis(build_graph(network, (input_size,)), norm).find_lower_bound(data).slope
            >= 0.9 * slope
        )


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORM_ORDERS)
def test_deep_chain_neither_overflows_nor_underflows(norm):
    def analyze_chain(*diagonals):
        layers = [(create_linear(torch.tensor(d).double().diag()), nn.ReLU()) for d in diagonals]
        return Analysis(build_graph(nn.Sequential(*itertools.chain(*layers)), (2,)), norm)

    amplifying, attenuating = [[1e10, 1e10]] * 45, [[1e-10, 1e-10]] * 45
    for analysis in (
        analyze_chain(*amplifying, *attenuating),
        analyze_chain(*attenuating, *amplifying),
    ):
        assert min(analysis.compute_bounds().values()) == pytest.approx(1, rel=1e-5)
    assert (
        Analysis(analyze_chain(*amplifying).graph, norm, True)
        .find_lower_bound(torch.ones(3, 2))
        .slope
        < math.inf
    )
    assert analyze_chain(*amplifying).log_bounds["path"] == pytest.approx(450)
    assert set(analyze_chain(*amplifying).compute_bounds().values()) == {math.inf}
    assert min(analyze_chain(*attenuating).compute_bounds().values()) > 0
    assert min(analyze_chain(*amplifying, [0, 0], *amplifying).compute_bounds().values()) == 0
    assert min(analyze_chain([0, 1], *[[1e10, 1]] * 45).compute_bounds().values()) >= 1


def test_quick_bounds_preserve_model_and_rng_state():
    torch.manual_seed(0)
    body = ARCHITECTURES["cnn"](Interface((1, 4, 4), 3))
    body[1].eval()
    inputs, state = torch.rand(9, 1, 4, 4), copy.deepcopy(body.state_dict())
    modes, rng_state = [m.training for m in body.modules()], torch.get_rng_state()
    with torch.no_grad():
        lower, upper = compute_quick_bounds(body, inputs)
    slope = compute_max_norm(compute_jacobians(copy.deepcopy(body).eval(), inputs), "l1")
    assert 0.9 * slope <= lower and slope <= upper
    assert compute_quick_bounds(body, inputs) == (lower, upper)
    assert modes == [m.training for m in body.modules()]
    assert rng_state.equal(torch.get_rng_state())
    torch.testing.assert_close(body.state_dict(), state, rtol=0, atol=0)
    assert all(parameter.grad is None for parameter in body.parameters())


def test_knot_at_data_point_gives_no_spurious_slope():
    # x − ReLU(x) + ReLU(−x) is identically 0, but autograd's slope at x = 0 is 1.
    spline = Spline.from_coefficients([0.0] * 3, [1.0, 0, 0], [[0.0], [1], [1]], [[0.0]] * 3)
    first = create_linear([[1, 0, 0], [1, 0, 0], [-1, 0, 0]])
    model = nn.Sequential(first, spline, create_linear([[1, -1, 1]]))
    assert compute_quick_bounds(model, torch.zeros(5, 3))[0] == 0


def test_lower_bound_above_upper_bound_raises(monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(analysis_module.interval, "compute_path_log10", lambda graph, norm: -9.0)
    with pytest.raises(RuntimeError, match="above the path bound"):
        compute_quick_bounds(create_random_mlp([3, 4, 2]), torch.randn(8, 3))


class CustomModule(nn.Module):
    """A user-defined module with functional calls, size queries, constants and `+=`."""

    def __init__(self):
        super().__init__()
        self.conv, self.spline, self.out = nn.Conv2d(2, 2, 3, padding=1), Spline(2), nn.Linear(8, 2)
        self.register_buffer("mean", torch.tensor([[[0.5]], [[0.2]]]))

    def forward(self, x):
        x = (x - self.mean) / 0.25
        y = self.spline(self.conv(x))
        y += 2 * x
        y = nn.functional.relu(y, inplace=True)
        z = nn.functional.max_pool2d(y - x, 2)
        z = nn.functional.dropout(z.view(z.size(0), -1), 0.5, self.training)
        return 1 - self.out(z) + torch.flatten(y, 2).mean(-1).reshape(x.shape[0], 2)


def test_bounds_are_sound_on_custom_module():
    torch.manual_seed(0)
    model = randomize_model(CustomModule())
    assert_sound(model, (2, 4, 4))
    expected = lipschitz_bounds(model, (2, 4, 4))
    assert lipschitz_bounds(model.train(), (2, 4, 4)) == expected


def test_theorem1_is_sound_on_parallel_branches_and_shared_layers():
    torch.manual_seed(0)
    shared, small = create_linear(5 * torch.randn(3, 3)), create_linear(1e-3 * torch.randn(3, 3))
    assert_sound(Residual(nn.Sequential(small, nn.ReLU()), nn.Sequential(shared, nn.ReLU())), (3,))
    assert_sound(nn.Sequential(shared, nn.ReLU(), shared, shared), (3,))
    assert_sound(nn.Identity(), (3,))


def test_bound_uses_parametrized_weight():
    layer = nn.utils.parametrizations.orthogonal(nn.Linear(4, 4))
    assert lipschitz_bounds(layer, (4,), "l2")["layer_product"] == pytest.approx(1, rel=1e-5)
