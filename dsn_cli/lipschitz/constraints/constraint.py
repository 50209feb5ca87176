"""Training under a guaranteed Lipschitz constant. `docs/guaranteed.md` has the proof."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from dsn_cli.errors import DsnError
from dsn_cli.graph.trace import Linear
from dsn_cli.kernels.table import split_table
from dsn_cli.lipschitz.bounds.product import compute_member_product_log10
from dsn_cli.lipschitz.constraints.gains import compute_shared_gain
from dsn_cli.lipschitz.constraints.layers import (
    DenseLayer,
    SlopeLimited,
    count_weight_blocks,
    find_linear_layers,
)
from dsn_cli.lipschitz.constraints.projection import ConstrainedParameter, Constraint, FeasibleSet
from dsn_cli.lipschitz.constraints.weights import (
    UNIT_MATRICES,
    create_block_set,
    create_kernel_set,
    create_orthonormal_set,
)
from dsn_cli.lipschitz.norms import NORM_ORDERS, from_log10
from dsn_cli.lipschitz.rules.build import build_graph
from dsn_cli.networks.orthogonal import Phases, factorize_kernel, get_kernel_factors, get_weight_id
from dsn_cli.splines.module import Spline


class _PReLUSlopes(NamedTuple):
    """Adapts `nn.PReLU` to the `SlopeClipping` protocol, with the limits [−1, 1]."""

    prelu: nn.PReLU

    def clip_slopes(self) -> None:
        """Clamp the negative-side slopes to [−1, 1], in place."""
        self.prelu.weight.clamp_(-1, 1)


class LipschitzConstraint(Constraint):
    """Keeps the Lipschitz constant of `model`, for inputs of `input_shape`, at most `constant`.

    Each weight is its gain times a matrix or kernel Q of norm 1, and each activation's slope lies
    in [−1, 1]. Call `configure` and `project` before training.
    """

    def __init__(self, model: nn.Module, input_shape: Sequence[int]) -> None:
        super().__init__()
        self.model, self.input_shape = model, input_shape
        # The factors that have replaced each convolution weight.
        self._replacements: dict[Tensor, list[Tensor]] = {}

    def configure(
        self,
        constant: float,
        norm: str,
        gains: Mapping[Any, float | Tensor],
        feasible_sets: Mapping[Any, FeasibleSet] | None = None,
    ) -> None:
        """Set each layer's constraint, limit the slopes and factorize the convolutions in ℓ2.

        Args:
            constant: the bound that `gains` imply, which `settle` verifies.
            norm: "l2" or "l1".
            gains: for each linear layer, a scalar or a tensor that broadcasts to its weight. Layers
                with tied weights need equal gains. `SlopeLimited` modules default to a gain of 1.
            feasible_sets: for dense layers, sets for Q to use instead of `UNIT_MATRICES[norm]`,
                which in an ensemble applies to each member's matrix.
        """
        self.constant, self.norm = constant, norm
        tied_layers: dict[int, list[Any]] = {}
        for layer in self.model.modules():
            if isinstance(layer, Linear):
                tied_layers.setdefault(get_weight_id(layer), []).append(layer)
        self._layer_parameters: dict[nn.Module, list[ConstrainedParameter]] = {}
        self.parameters, block_counts = [], count_weight_blocks(self.model)
        for layer, gain in gains.items():
            if isinstance(layer, Linear) and layer not in self._layer_parameters:
                layers = tied_layers[get_weight_id(layer)]
                unit_set = create_block_set(UNIT_MATRICES[norm], block_counts.get(layer, 1))
                feasible_set = (feasible_sets or {}).get(layer, unit_set)
                parameters = self._constrain_weight(layer, layers, gain, feasible_set)
                self._layer_parameters |= dict.fromkeys(layers, parameters)
                self.parameters += parameters
        slope_modules = [m for m in self.model.modules() if isinstance(m, SlopeLimited)]
        for module in slope_modules:
            module.limit_gain(gains.get(module, 1.0), NORM_ORDERS[norm])
        self._prelus = [_PReLUSlopes(m) for m in self.model.modules() if isinstance(m, nn.PReLU)]
        self.slope_modules = [*slope_modules, *self._prelus]

    def _constrain_weight(
        self, layer: Any, tied_layers: list[Any], gain: Any, feasible_set: FeasibleSet
    ) -> list[ConstrainedParameter]:
        """Return the parameters that determine the weight of `layer` and its `tied_layers`."""
        if isinstance(layer, DenseLayer):
            return [ConstrainedParameter(layer.weight, gain, feasible_set)]
        weight, phases = layer.weight, Phases(layer)
        if self.norm == "l1" or max(phases.taps) == 1:
            return [ConstrainedParameter(weight, gain, create_kernel_set(feasible_set, phases))]
        factors = factorize_kernel(layer, tied_layers, gain)
        if isinstance(weight, nn.Parameter):
            self._replacements[weight] = factors
        feasible_set = create_orthonormal_set(shift_count=len(factors) - 1)
        return [ConstrainedParameter(factor, 1.0, feasible_set) for factor in factors]

    def register_hooks(self, optimizer: Optimizer) -> None:
        """Replace factorized weights in `optimizer` by their factors, and register the hooks."""
        for group in optimizer.param_groups:
            for index, weight in reversed(list(enumerate(group["params"]))):
                if factors := self._replacements.get(weight):
                    optimizer.state.pop(weight, None)
                    group["params"][index : index + 1] = factors
                    if names := group.get("param_names"):
                        names[index : index + 1] = [
                            f"{names[index]}.{factor_index}" for factor_index in range(len(factors))
                        ]
        super().register_hooks(optimizer)

    @torch.no_grad()
    def project(self, is_trained: bool = True) -> None:
        """Move the weights to the nearest feasible ones, computed in float64.

        Args:
            is_trained: if true, a weight is read as gain·Q, and if the projection rescales a
                layer's outputs, the later biases and knots are rescaled too. If false, a weight
                is read as Q.
        """
        scale, projected_ids = 1.0, set()
        for module in self.model.modules():
            for weight, gain, feasible_set in self._layer_parameters.get(module, ()):
                if id(weight) in projected_ids:
                    continue
                projected_ids.add(id(weight))
                old_weight, gain = weight.cpu().double(), torch.as_tensor(gain).cpu().double()
                new_weight = (
                    feasible_set.project(old_weight / scale / (gain if is_trained else 1)) * gain
                )
                if is_trained and not get_kernel_factors(module) and old_weight.any():
                    scale *= float((new_weight * old_weight).sum() / old_weight.square().sum())
                weight.copy_(new_weight)
            if module in self._layer_parameters and isinstance(module.bias, Tensor):
                module.bias.mul_(scale)
            elif isinstance(module, Spline):
                split_table(module.table).b1.mul_(scale)
                split_table(module.table).tau.mul_(scale)
        for prelu in self._prelus:
            prelu.clip_slopes()

    def settle(self) -> float:
        """Return the proven constant, after a float64 projection if it exceeds `constant`.

        TF32 matrix products make that necessary: their error exceeds the rounding margin.

        Raises:
            DsnError: if the proven constant still exceeds `constant`.
        """
        if not (proven_constant := self.compute_proven_constant()) <= self.constant:
            self.project()
            proven_constant = self.compute_proven_constant()
        if not proven_constant <= self.constant:
            raise DsnError(
                f"The proven constant, {proven_constant:.8g}, is above {self.constant:g}. Lower "
                "the learning rate or, before the first step, use fewer channels or smaller images."
            )
        return proven_constant

    def compute_proven_constant(self) -> float:
        """Return the product of the stored layers' norms in float64, independently of the gains."""
        graph = build_graph(self._get_verifiable_model(), self.input_shape)
        return from_log10(compute_member_product_log10(graph, self.norm))

    def _get_verifiable_model(self) -> nn.Module:
        """Return `model`, or a copy of it whose forward pass can run."""
        return self.model


# The constraints that `hold_lipschitz` created, by the id of each linear layer that they cover.
_constraints = WeakValueDictionary[int, LipschitzConstraint]()


def hold_lipschitz(
    model: nn.Module,
    optimizer: Optimizer,
    input_shape: Sequence[int],
    constant: float = 1.0,
    norm: str = "l2",
) -> LipschitzConstraint:
    """Make ‖model(x) − model(y)‖ ≤ constant·‖x − y‖ hold, now and after each step of `optimizer`.

    The model is changed in place, including its frozen weights. An unsupported layer raises
    `DsnError` before any change. A second call on the same model replaces the constant, for the
    earlier optimizers too.

    Args:
        model: a module of Linear and Conv layers, activations, pooling, sums and concatenations.
        optimizer: a `SplineOptimizer` or any torch optimizer. Pass each further optimizer of the
            model to `register_hooks` of the result.
        input_shape: the shape of one sample, without the batch dimension.
        constant: the Lipschitz constant.
        norm: "l2" or "l1".

    Example:
        >>> constraint = hold_lipschitz(model, optimizer, (1, 28, 28))
        >>> ...  # train as usual
        >>> constraint.settle()  # the constant, proven in float64
    """
    if not isinstance(optimizer, Optimizer):
        raise DsnError(f"optimizer must be a torch optimizer, got {type(optimizer).__name__}.")
    if norm not in UNIT_MATRICES:
        raise DsnError(f"norm must be 'l2' or 'l1', got {norm!r}.")
    if not 0 < constant < math.inf:
        raise DsnError(f"constant must be positive and finite, got {constant}.")
    graph = build_graph(model, input_shape)
    layers = find_linear_layers(model, graph, norm)
    gains = dict.fromkeys(layers, compute_shared_gain(graph, constant, norm))
    existing_constraints = list(filter(None, (_constraints.get(id(layer)) for layer in layers)))
    if any(previous_constraint.model is not model for previous_constraint in existing_constraints):
        raise DsnError(
            "model shares layers with another module that hold_lipschitz constrains. "
            "Call hold_lipschitz on one of them only, or on a copy.deepcopy of model."
        )
    constraint = (
        existing_constraints[0] if existing_constraints else LipschitzConstraint(model, input_shape)
    )
    constraint.input_shape = input_shape
    constraint.configure(constant, norm, gains)
    _constraints.update({id(layer): constraint for layer in layers})
    constraint.project(is_trained=False)
    for constrained_optimizer in {*constraint.optimizers, optimizer}:
        constraint.register_hooks(constrained_optimizer)
    constraint.settle()
    return constraint
