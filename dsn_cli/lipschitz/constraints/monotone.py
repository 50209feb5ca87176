"""Keeps an MLP monotone in the columns of `Interface.monotone`. `docs/monotone.md` has the proof.

Each neuron has an *orientation* s = ±1, and s times its output never decreases when a monotone
column moves in its direction. That holds if every activation is non-decreasing and each weight w_ij
has the sign s_i·s_j. Hidden neurons alternate in orientation, so that even a convex activation ρ
gives both the convex terms ρ(u) and the concave terms −ρ(−u).
"""

import math

import torch
from torch import Tensor, nn

from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.graph.trace import Linear
from dsn_cli.lipschitz.constraints.projection import ConstrainedParameter, Constraint
from dsn_cli.lipschitz.constraints.signs import FREE, create_sign_set
from dsn_cli.networks.network import DIRECTION_SIGNS, Interface, Network
from dsn_cli.splines.columns import ColumnSplines, Segments
from dsn_cli.splines.module import Spline

_MAX_INITIALIZATION_ROWS = 512


class MonotoneConstraint(Constraint):
    """Restricts the signs of the weights and slopes of `network`, now and after each step.

    It can share an optimizer with a `NetworkConstraint`, whose feasible sets have the same signs.
    """

    def __init__(self, network: Network) -> None:
        super().__init__(
            ConstrainedParameter(parameter, 1.0, create_sign_set(signs))
            for parameter, signs in compute_sign_patterns(network).items()
        )
        for parameter, _, feasible_set in self.parameters:
            parameter.data.copy_(feasible_set.project(parameter.data))
        for spline in network.body.children():
            if isinstance(spline, Spline):
                spline.slopes = 0.0, spline.slopes[1] if spline.slopes else math.inf
                spline.clip_slopes()
                self.slope_modules.append(spline)


def compute_sign_patterns(network: Network) -> dict[Tensor, Tensor]:
    """Return the sign pattern of each weight matrix, input spline and PReLU of `network`."""
    interface, modules = network.interface, list(network.body.children())
    patterns: dict[Tensor, Tensor] = {
        module.weight: torch.ones(1) for module in modules if isinstance(module, nn.PReLU)
    }
    input_signs = _compute_input_signs(interface)
    *hidden_layers, output_layer = (module for module in modules if isinstance(module, Linear))
    members = len(output_layer.weight) // interface.outputs
    if isinstance(input_splines := modules[0], ColumnSplines):
        for part in input_splines.get_parts():
            patterns[part.slopes] = input_signs[part.columns.cpu(), None, None]
        # The slopes hold the direction, so the splines of a monotone input have the orientation 1.
        input_signs = input_signs[input_splines.get_input_indices().cpu().chunk(members)[0]].abs()
    for layer in hidden_layers:
        orientations = 1.0 - 2 * (torch.arange(len(layer.weight) // members) % 2)
        patterns[layer.weight] = torch.outer(orientations.repeat(members), input_signs)
        input_signs = orientations
    orientations = torch.tensor([-1.0, 1.0]) if interface.classes else torch.ones(interface.outputs)
    patterns[output_layer.weight] = torch.outer(orientations.repeat(members), input_signs)
    return {parameter: signs.to(parameter) for parameter, signs in patterns.items()}


def _compute_input_signs(interface: Interface) -> Tensor:
    """Return the sign pattern, (inputs,), of the monotone output's partial derivatives."""
    signs = torch.full(interface.input_shape, FREE)
    for column in interface.get_columns():
        if direction := (interface.monotone or {}).get(column.name):
            value_signs = [-1, 1] if column.categories else [1]  # a boolean is (false, true)
            column_signs = torch.tensor(value_signs + [0] * len(column.date_parts))
            signs[column.inputs][: len(column_signs)] = DIRECTION_SIGNS[direction] * column_signs
    return signs


@torch.no_grad()
def initialize_monotone_network(network: Network, inputs: Tensor) -> None:
    """Make a new `network` monotone, and keep the initial distribution of its pre-activations.

    Terms of one sign do not cancel, so clamped weights alone would shift and amplify each layer.

    Args:
        network: a randomly initialized network on the CPU, with `interface.monotone` set.
        inputs: its scaled training inputs in random order, (rows, inputs).
    """
    body = network.body
    with evaluation_mode(body):
        x, moments = inputs[:_MAX_INITIALIZATION_ROWS], {}
        for module in body.children():
            x = module(x)
            moments[module] = _compute_moments(x)
        patterns = compute_sign_patterns(network)
        for part in (module for module in body.modules() if isinstance(module, Segments)):
            part.slopes.mul_(patterns[part.slopes].nan_to_num(1))  # they start mostly positive
        MonotoneConstraint(network)
        x = inputs[:_MAX_INITIALIZATION_ROWS]
        for module in body.children():
            if isinstance(module, Linear) and module.weight.requires_grad:
                centers, spread = moments[module]
                if (current_spread := _compute_moments(module(x))[1]) > 0:
                    module.weight.mul_(spread / current_spread)
                module.get_parameter("bias").add_(centers - _compute_moments(module(x))[0])
            x = module(x)


def _compute_moments(values: Tensor) -> tuple[Tensor, Tensor]:
    """Return each column's median, and the mean absolute deviation of all values from these."""
    centers = values.median(0).values
    return centers, (values - centers).abs().mean()
