"""Full-batch refinement (`train.finish`): L-BFGS on eq. 17, alternating with knot moves."""

import copy
from collections.abc import Iterator

import numpy as np
import torch
from numpy.typing import NDArray
from threadpoolctl import threadpool_limits
from torch import nn

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.errors import DsnError
from dsn_cli.kernels.memory import get_flat_view
from dsn_cli.kernels.table import split_table
from dsn_cli.optim.gradients import PenaltyGradients
from dsn_cli.optim.knots.lasso import fit_spline
from dsn_cli.optim.knots.moves import KnotMover
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.splines.module import Spline
from dsn_cli.training.backprop import choose_backprop

# For each round of L-BFGS, whether the knot moves before it may insert knots.
_INSERTION_BY_ROUND = (True, True, True, True, False, False)
MAX_ROWS = 200_000


def check_refinement_support(config: Config, dataset: Dataset) -> None:
    """Raise `DsnError` if `train.finish` is set for a model other than an MLP, or too many rows."""
    row_count = len(dataset.splits["train"])
    if config.train.finish and (row_count > MAX_ROWS or not config.model.is_fully_connected):
        raise DsnError(
            f"train.finish={config.train.finish} requires model=mlp and at most {MAX_ROWS:,} "
            "training rows. Set train.finish=0."
        )


def refine_network(
    body: nn.Module, split: Split, loss: LossFunction, config: Config
) -> Iterator[None]:
    """Refine a float64 copy of `body` on all of `split`, and yield after each round.

    `body` receives the result only when the generator is exhausted.
    """
    double_body = copy.deepcopy(body).cpu().double().eval()
    inputs, targets = split.inputs.cpu().double(), split.get_loss_targets().cpu()
    targets = targets.double() if targets.is_floating_point() else targets
    modules = list(double_body.children())
    has_splines = isinstance(modules[-1], Spline)
    is_least_squares = targets.dim() == 2 and split.weights is None and config.train.loss == "auto"
    is_convex = has_splines and len(modules) == 3 and inputs[0].numel() == 1 and is_least_squares
    if is_convex:
        _solve_single_layer(double_body, inputs, targets, config.reg.lam)
    for seed, insert in enumerate((False,) if is_convex else _INSERTION_BY_ROUND):
        if has_splines and config.knots.rounds:
            mover = KnotMover(double_body, None, config.reg.lam, config.knots.tolerance)
            mover.step(inputs, targets, loss, population=len(inputs), insert=insert, seed=seed)
        _run_lbfgs(double_body, Split(inputs, targets), loss, config)
        yield
    body.load_state_dict(double_body.state_dict())


@torch.no_grad()
def _solve_single_layer(
    body: nn.Module, inputs: torch.Tensor, targets: torch.Tensor, lam: float
) -> None:
    """Solve a single layer with one input exactly: with w = 1, each neuron's problem is a lasso."""
    _, linear, spline = body.children()
    assert isinstance(linear, nn.Linear) and isinstance(spline, Spline)
    linear.weight.fill_(1)
    linear.bias.zero_()
    spline.table.zero_()
    s, max_knots = inputs.flatten().numpy(), spline.max_knots
    for neuron, y in enumerate(targets.T.contiguous().numpy()):
        # The loss is a mean over the targets too.
        b1, b2, a, tau = fit_spline(s, y, lam * spline.num_features, max_knots)
        rows = split_table(spline.table.detach().numpy())
        rows.b1[neuron], rows.b2[neuron] = b1, b2
        rows.a[: len(a), neuron], rows.tau[: len(a), neuron] = a, tau
        spline.live[neuron] = len(a)


def _run_lbfgs(body: nn.Module, split: Split, loss: LossFunction, config: Config) -> None:
    """Run one round of L-BFGS-B, and keep its result only if it lowers the objective.

    Bounds make each amplitude keep its sign or stop at exactly zero, so λ·m·|α| is smooth.
    """
    from scipy.optimize import Bounds, minimize

    reg, parameters = config.reg, list(body.parameters())
    penalty = PenaltyGradients(body, reg.lam, reg.mu, reg.weight_norm)
    backprop = choose_backprop(body, config.model, loss, len(split))
    arrays = [get_flat_view(p) for p in parameters]
    split_indices = np.cumsum([len(array) for array in arrays])[:-1]
    thresholds = [get_flat_view(penalty.thresholds.get(p, torch.zeros_like(p))) for p in parameters]

    def set_parameters(values: NDArray) -> None:
        for array, chunk in zip(arrays, np.split(values, split_indices), strict=True):
            array[:] = chunk

    def compute_smooth_gradient() -> tuple[float, NDArray]:
        objective = float(backprop(split.inputs, split.targets)) + float(penalty.add_gradients())
        return objective, np.concatenate([get_flat_view(p.grad) for p in parameters])  # type: ignore[arg-type]

    initial_values = np.concatenate(arrays)
    initial_objective, gradient = compute_smooth_gradient()
    is_penalized = np.concatenate(thresholds) > 0
    signs = np.sign(np.where(initial_values == 0, -gradient, initial_values)) * is_penalized

    def evaluate_objective(values: NDArray) -> tuple[float, NDArray]:
        set_parameters(values)
        objective, gradient = compute_smooth_gradient()
        return objective, gradient + signs * np.concatenate(thresholds)

    bounds = Bounds(np.where(signs > 0, 0, -np.inf), np.where(signs < 0, 0, np.inf))
    max_iterations = max(config.train.finish // len(_INSERTION_BY_ROUND), 1)
    options = {
        "maxiter": max_iterations,
        "maxfun": 2 * max_iterations,
        "maxcor": 30,
        "ftol": 0,
        "gtol": 1e-10,
    }
    with threadpool_limits(1, "blas"):  # busy-waiting BLAS threads would compete with torch's
        result = minimize(
            evaluate_objective,
            initial_values,
            jac=True,
            method="L-BFGS-B",
            bounds=bounds,
            options=options,
        )
    set_parameters(
        result.x if evaluate_objective(result.x)[0] < initial_objective else initial_values
    )
