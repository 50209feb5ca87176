"""Tests of a table's proven slopes and directions against dense sweeps of the network itself."""

import math
from dataclasses import replace

import pytest
import torch
from torch import nn

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.constraints.monotone import MonotoneConstraint, compute_sign_patterns
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.lipschitz.slopes.ranges import read_input_segments
from dsn_cli.reporting.slope_report import print_directions, print_slopes
from dsn_cli.splines.module import Spline
from dsn_cli.tasks.calibration import calibrate_logits
from dsn_cli.tasks.certificate import remove_link
from dsn_cli.tasks.slope_certificate import certify_columns
from tests.support.table_networks import INPUT_NAMES, create_table_network, sample_raw_rows

DIRECTIONS = {
    "age": "increasing",
    "income": "decreasing",
    "day": "increasing",
    "owner": "decreasing",
}
CLASSES = {"task": "classification"}
ADDITIVE = {"hidden": (), "activation": "relu"}


def certify(network, rows):
    graph = build_graph(remove_link(network), network.interface.input_shape)
    return certify_columns(network, graph, rows, quick=True)


@torch.no_grad()
def compute_reported_outputs(network, x):
    """Return the targets, their logarithms or the log-odds, from the network's own outputs."""
    interface, y = network.interface, network(x)
    if interface.task != "classification":
        return y.log() if interface.link == "log" else y
    probabilities = calibrate_logits(y, interface.logit_scales).softmax(1)
    others = probabilities @ (1 - torch.eye(interface.outputs).double())
    return (probabilities / others).log()[:, int(interface.outputs == 2) :]


def sweep_secant_slopes(network, name):
    """Return secant slopes (secants, outputs) of one input, to 100 times beyond the data."""
    scaling, index = network.input_scaling, INPUT_NAMES.index(name)
    values = torch.cat([torch.linspace(-4, 6, 400), torch.tensor([-300, -20, 20, 300])]).unique()
    x = sample_raw_rows(12, seed=1)
    x[6:, [0, 1, 3]] += 8 * scaling.scale[[0, 1, 3]] * torch.randn(6, 3)
    x = x[:, None].repeat(1, len(values), 1)
    x[..., index] = values * scaling.scale[index].view(1) + scaling.offset[index]
    y = compute_reported_outputs(network, x.flatten(0, 1)).unflatten(0, x.shape[:2])
    return (y.diff(dim=1) / x[..., index, None].diff(dim=1)).flatten(0, 1)


def assert_ranges_contain_sweeps(network, content):
    for name in ("age", "income", "day", "day (weekday)"):
        records = [record for record in content["slopes"] if record["column"] == name]
        # Many classes share one record.
        sweeps = sweep_secant_slopes(network, name).T.reshape(len(records), -1)
        for record, slopes in zip(records, sweeps, strict=True):
            (low, high), (attained_low, attained_high) = record["proven"], record["found"]
            tolerance = 1e-9 * (high - low) + 1e-12
            assert low - tolerance <= slopes.min() and slopes.max() <= high + tolerance
            assert low <= attained_low <= attained_high <= high
            if network.interface.outputs <= 3:
                assert attained_high - attained_low >= 0.5 * (slopes.max() - slopes.min()) - 1e-12


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"body_options": {"members": 3}, "outputs": 2},
        {"body_options": {"activation": "relu", "input_splines": False, "members": 2}},
        {"body_options": {"activation": "groupsort", "hidden": (6, 4)}, "link": "log"},
        {"body_options": {"members": 2}, "outputs": 2, "logit_scales": [0.5, 3.0], **CLASSES},
        {"outputs": 3, "logit_scales": [0.5, 3.0, 1.0], **CLASSES},
        {"outputs": 3, **CLASSES},
        {"outputs": 13, "logit_scales": [0.5] * 12 + [3.0], **CLASSES},
    ],
    ids=str,
)
def test_proven_ranges_contain_dense_sweeps(options):
    network, rows = create_table_network(**options)
    content = certify(network, rows)
    assert content["monotone"] == content["unproven"] == {}
    assert_ranges_contain_sweeps(network, content)


def test_ranges_cover_skip_connections_and_pooling():
    class Body(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden, self.output = nn.Linear(17, 17), nn.Linear(8, 1)

        def forward(self, x):
            x = x - self.hidden(x).tanh()
            return self.output(nn.functional.max_pool1d(x.unsqueeze(1), 2).flatten(1))

    network, rows = create_table_network()
    network.body = Body().double()
    assert_ranges_contain_sweeps(network, certify(network, rows))


@pytest.mark.parametrize("options", [{}, {"outputs": 2, **CLASSES}], ids=str)
def test_ranges_of_additive_ensemble_are_exact(options):
    network, rows = create_table_network(body_options=ADDITIVE | {"members": 2}, **options)
    records = certify(network, rows)["slopes"]
    for record in records:
        assert record["proven"] == pytest.approx(record["found"], rel=1e-10)
    slopes = sweep_secant_slopes(network, "age")
    assert records[0]["proven"] == pytest.approx(
        [slopes.min().item(), slopes.max().item()], rel=1e-8
    )


def create_monotone_network(**options):
    network, rows = create_table_network(monotone=DIRECTIONS, **options)
    network.body.float()
    for parameter, signs in compute_sign_patterns(network).items():
        parameter.data = torch.where(signs.isnan(), parameter.data, parameter.data.abs() * signs)
    MonotoneConstraint(network)
    return network.double(), rows


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"body_options": {"members": 3}, "outputs": 2, "logit_scales": [0.5, 3.0], **CLASSES},
        {"body_options": {"activation": "relu", "input_splines": False}, "outputs": 2},
    ],
    ids=str,
)
def test_constrained_directions_are_proven_and_hold_in_sweeps(options):
    network, rows = create_monotone_network(**options)
    content = certify(network, rows)
    assert (content["monotone"], content["unproven"]) == (DIRECTIONS, {})
    for name, sign in (("age", 1), ("income", -1), ("day", 1)):
        slopes = sign * sweep_secant_slopes(network, name)
        assert slopes.min() > -1e-12 and slopes.max() > 1e-7


def reverse_age_segment(network):
    network.body[0].parts[0].slopes.data[0, 4] = -0.5


def add_weekday_effect(network):
    network.body[0].parts[0].slopes.data[3, :6] = 5.0
    network.body[1].weight.data.add_(0.1 * (network.body[0].get_input_indices().chunk(2)[0] == 4))


def reverse_owner_effect(network):
    network.body[0].parts[1].slopes.data[2] = 50.0


@pytest.mark.parametrize(
    ("alter_network", "name", "changed_inputs"),
    [
        (reverse_age_segment, "age", {"age"}),
        (add_weekday_effect, "day", {"day", "day (weekday)"}),
        (reverse_owner_effect, "owner", {"owner=no", "owner=yes"}),
    ],
)
def test_altered_input_spline_gives_counterexample(alter_network, name, changed_inputs, capsys):
    network, rows = create_monotone_network(body_options={"members": 2})
    alter_network(network)
    content = certify(network, rows)
    assert set(content["monotone"]) == set(DIRECTIONS) - {name}
    example = content["unproven"][name]["counterexample"]
    x = torch.tensor(example["inputs"], dtype=torch.float64)
    y = compute_reported_outputs(network, x)[:, 0]
    assert {INPUT_NAMES[index] for index in (x[0] != x[1]).nonzero()} == changed_inputs
    assert example["values"][0] < example["values"][1]
    assert y[0] > y[1] if DIRECTIONS[name] == "increasing" else y[0] < y[1]
    assert example["outputs"] == pytest.approx(y.tolist())
    print_directions(content, network.interface)
    output = capsys.readouterr().out
    assert f"NOT PROVEN: the prediction is declared {DIRECTIONS[name]} in {name!r}" in output
    assert f"Counterexample: when {name!r} goes from" in output


def test_slope_limits_of_altered_activation_are_not_trusted():
    network, rows = create_monotone_network()
    network.body[-1].table.data *= -1
    assert network.body[-1].slopes == (0, math.inf)
    content = certify(network, rows)
    assert content["monotone"] == {}
    assert all(failure["counterexample"] for failure in content["unproven"].values())


@pytest.mark.parametrize(("slope", "is_proven"), [(1e-30, True), (-1e-30, False)])
def test_sign_of_tiny_input_slope_decides_proof(slope, is_proven, capsys):
    network, rows = create_monotone_network()
    slopes = network.body[0].parts[0].slopes.data
    slopes[0, :5] = slopes.new_tensor([0.3, 1e-12, 0.7, slope, 0.0])[:, None]
    content = certify(network, rows)
    assert ("age" in content["monotone"]) == is_proven
    print_directions(content, network.interface)
    assert ("No counterexample was found" in capsys.readouterr().out) != is_proven


@pytest.mark.parametrize(
    ("amplitudes", "is_proven"),
    # In float64, the first running sum ends at −1e-20 instead of 0, and the second at 0.
    [([1e-20, -1.0, -1e-20], True), ([-1e-20, -1.0, 0.0], False), ([0.0] * 3, True)],
)
def test_activation_slopes_are_summed_exactly(amplitudes, is_proven):
    network, rows = create_monotone_network()
    network.body[-1] = Spline.from_coefficients([0.0], [1.0], [amplitudes], [[0.0, 1, 2]]).double()
    assert (certify(network, rows)["monotone"] == DIRECTIONS) == is_proven


def test_opposite_declaration_and_stale_rule_are_detected():
    network, rows = create_monotone_network()
    network.interface = replace(network.interface, monotone={"age": "decreasing"})
    assert list(certify(network, rows)["unproven"]) == ["age"]
    graph = build_graph(network, network.interface.input_shape)
    network.body[0].parts[0].slopes.data[0, 0] += 1
    with pytest.raises(DsnError, match="splines of input 0 disagree"):
        read_input_segments(graph)


def test_report_rounds_outward_and_explains_units(capsys):
    interface = create_table_network(outputs=2, monotone={"day": "increasing"}, **CLASSES)[
        0
    ].interface
    record = {"output": "the log-odds of 'y1'", "proven": [-0.12341, 412.01], "found": [0, 300]}
    print_slopes(
        [record | {"column": "age", "per": None}, record | {"column": "day", "per": "day"}],
        interface,
    )
    output = capsys.readouterr().out
    assert "'day' by 1 day changes the log-odds of 'y1' by between -0.1235 and 412.1." in output
    assert all(text in output for text in ("0 to 300", "odds by exp(s)", "weekday", "empty cell"))
