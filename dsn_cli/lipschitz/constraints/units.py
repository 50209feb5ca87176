"""Constrains a run's network in the data's units, from raw inputs to raw outputs."""

import copy
from typing import TYPE_CHECKING, Any

from torch import nn

from dsn_cli.lipschitz.constraints.constraint import LipschitzConstraint
from dsn_cli.lipschitz.constraints.gains import compute_shared_gain
from dsn_cli.lipschitz.constraints.layers import (
    DenseLayer,
    SlopeLimited,
    count_weight_blocks,
    find_linear_layers,
)
from dsn_cli.lipschitz.constraints.monotone import compute_sign_patterns
from dsn_cli.lipschitz.constraints.signs import create_signed_ball
from dsn_cli.lipschitz.constraints.weights import GAIN_FACTOR, create_block_set, create_norm_ball
from dsn_cli.lipschitz.norms import compute_operator_norms
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.network import Network
from dsn_cli.networks.orthogonal import get_weight_id

if TYPE_CHECKING:
    from dsn_cli.config.lipschitz import LipschitzConfig

_DEFAULT_RADIUS = 0.2  # in scaled units
# In scaled units. Layers that are forced to amplify by more cannot fit a regression's targets.
_MAX_FIXED_GAIN = 20.0


class NetworkConstraint(LipschitzConstraint):
    """A Lipschitz constraint whose gains compensate for the network's input and output scaling.

    With `units="scaled"`, a column in large units gets less gain than the constant would allow,
    so that it does not dominate the others.

    Args:
        network: the network to constrain, with its final scalings.
        settings: the constant, its norm and its units.
        is_chain: whether the body is a sequence of dense layers, which gets a gain per column.
        limits_gain: whether to cap the fixed gain; the last Q then provides the remaining factor.

    Attributes:
        gain: the Lipschitz constant of the body, in scaled units.
        radius: the radius for the certified accuracy, in the data's units.
    """

    def __init__(
        self, network: Network, settings: LipschitzConfig, is_chain: bool, limits_gain: bool
    ) -> None:
        assert settings.max is not None
        constant, norm = settings.max, settings.norm
        body, input_shape = network.body, network.interface.input_shape
        super().__init__(network, input_shape)
        graph = build_graph(body, input_shape)
        layers = find_linear_layers(body, graph, norm)
        first_layer, last_layer = layers[0], layers[-1]
        members = count_weight_blocks(body).get(last_layer, 1)

        input_scale, output_scale = network.input_scaling.scale, network.output_scaling.scale
        input_scale = input_scale if is_chain else input_scale.min()
        default_radius = float(f"{_DEFAULT_RADIUS * input_scale.min():.1g}")
        self.radius = default_radius if settings.radius is None else settings.radius
        if settings.units == "scaled":
            max_scale = _MAX_FIXED_GAIN * output_scale.max() / constant if limits_gain else 0
            input_scale = input_scale.clamp_max(input_scale.min().clamp_min(max_scale))
        rms_scale = input_scale.square().mean().sqrt().item()  # RMS scale, in the data's units
        self.gain = constant * rms_scale / output_scale.max().item()
        if is_chain and not last_layer.weight.requires_grad:  # an additive model's fixed sum
            weight = last_layer.weight.chunk(members)[0].to(output_scale) * output_scale[:, None]
            slope_limits = constant * input_scale / compute_operator_norms(weight, norm)
            self.configure(constant, norm, {next(body.children()): GAIN_FACTOR * slope_limits})
            return

        # A norm ball on a tied weight would apply the remaining gain more than once.
        weight_ids = [get_weight_id(s.module) for s in graph.steps if s.module in layers]
        can_relax_last_layer = (
            isinstance(last_layer, DenseLayer) and weight_ids.count(get_weight_id(last_layer)) == 1
        )
        fixed_gain = (
            min(self.gain, _MAX_FIXED_GAIN) if limits_gain and can_relax_last_layer else self.gain
        )
        gains: dict[Any, Any] = dict.fromkeys(layers, compute_shared_gain(graph, fixed_gain, norm))
        if is_chain:
            if isinstance(input_layer := next(body.children()), SlopeLimited):
                gains[input_layer] = GAIN_FACTOR * input_scale / rms_scale
            else:
                gains[first_layer] *= (input_scale / rms_scale).to(first_layer.weight)
            output_gains = (output_scale.max() / output_scale).to(last_layer.weight)
            if len(output_gains) > 1:
                output_gains = output_gains.repeat(members)
            gains[last_layer] = gains[last_layer] * output_gains[:, None]
        remaining_gain = self.gain / fixed_gain
        ball = create_block_set(create_norm_ball(norm, remaining_gain), members)
        feasible_sets = {last_layer: ball} if remaining_gain > 1 else {}
        if network.interface.monotone:  # the orthonormal sets would not preserve the signs
            patterns = compute_sign_patterns(network)
            for layer in layers:
                radius = remaining_gain if layer in feasible_sets else 1.0
                signs = patterns[layer.weight]
                feasible_sets[layer] = create_signed_ball(signs, norm, radius, members)
        self.configure(constant, norm, gains, feasible_sets)

    def _get_verifiable_model(self) -> nn.Module:
        """Return the network on the CPU, where its float64 scalings stay during GPU training."""
        is_on_cpu = next(self.model.parameters()).is_cpu
        return self.model if is_on_cpu else copy.deepcopy(self.model).cpu()
