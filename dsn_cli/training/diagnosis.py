"""Data-dependent diagnostics of each trained neuron: its input distribution and its |η|."""

from contextlib import ExitStack

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.graph.layers import Layer
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.graph.paper_form import compute_paper_layer
from dsn_cli.optim.knots.probe import arrange_by_neuron
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.module import Spline
from dsn_cli.training.loop import Trainer

BIN_COUNT = 32
_QUANTILES = (0, 0.03, 0.97, 1)
_MAX_HISTOGRAM_ROWS, _MAX_HISTOGRAM_ACTIVATIONS = 2048, 2**21
# η is computed on 1/_ETA_DIVISOR of the activations of the entire training, within these limits.
_ETA_DIVISOR, _MIN_ETA_ACTIVATIONS, _MAX_ETA_ACTIVATIONS = 32, 2**25, 2**30
_MIN_ENSEMBLE_ETA_ACTIVATIONS = 2**22
_MAX_BATCH_ACTIVATIONS = 2**20


def diagnose_neurons(trainer: Trainer) -> tuple[dict[str, float], list[dict[str, NDArray]]]:
    """Compute the neurons' diagnostics on rows of the training split.

    Returns:
        The metrics, and a dict of arrays for each layer of C neurons: `range` (C, 2) and
        `histogram` (C, BIN_COUNT) of the inputs s = w·x, and the maximum |η| as `eta` (C,). Only
        `Spline` layers have `eta`, and only if λ > 0 and there is no Lipschitz constraint.
    """
    train_split = trainer.splits["train"]
    samples = trainer.task.get_evaluation_samples(
        train_split, min(_MAX_HISTOGRAM_ROWS, trainer.compute_row_limit(_MAX_HISTOGRAM_ACTIVATIONS))
    )
    neuron_inputs = _record_neuron_inputs(trainer.body, trainer.layers, samples.inputs)
    layer_arrays = [_compute_histogram(s) for s in neuron_inputs]
    metrics: dict[str, float] = {}
    # Under a constraint, |η| > 1 does not imply that a knot is missing.
    if trainer.knot_mover is not None and trainer.config.reg.lam > 0 and not trainer.constraint:
        samples = trainer.task.get_evaluation_samples(train_split, _choose_eta_row_count(trainer))
        batch_size = trainer.compute_row_limit(_MAX_BATCH_ACTIVATIONS)
        targets, loss = samples.get_loss_targets(), trainer.loss
        if trainer.folds is not None:  # each member's η is that of its own objective
            targets = torch.arange(len(samples), device=trainer.device)
            loss = trainer.folds.create_member_loss(loss, train_split)
        etas = trainer.knot_mover.largest_pulls(samples.inputs, targets, loss, batch_size)
        for layer, eta in zip(trainer.knot_mover.layers, etas, strict=True):
            layer_arrays[trainer.layers.index(layer)]["eta"] = eta
        metrics["certificate/eta_max"] = float(max(eta.max() for eta in etas))
        metrics["certificate/rows"] = len(samples)
    metrics["neurons/full"] = sum(
        int((compute_paper_layer(layer).knots() == layer.activation.max_knots).sum())
        for layer in trainer.layers
        if isinstance(layer.activation, Spline)
    )
    return metrics, layer_arrays


def _choose_eta_row_count(trainer: Trainer) -> int:
    row_count = len(trainer.splits["train"]) * trainer.config.train.epochs
    activation_count = row_count * trainer.task.activations_per_sample // _ETA_DIVISOR
    min_count = _MIN_ETA_ACTIVATIONS if trainer.folds is None else _MIN_ENSEMBLE_ETA_ACTIVATIONS
    return trainer.compute_row_limit(min(max(activation_count, min_count), _MAX_ETA_ACTIVATIONS))


@torch.no_grad()
def _record_neuron_inputs(body: nn.Module, layers: list[Layer], inputs: Tensor) -> list[NDArray]:
    """Return each layer's s = w·x as (C, values), or (C, 0) unless its hook runs exactly once."""
    with ExitStack() as hooks, evaluation_mode(body):
        recorded_calls = [_register_input_hook(layer, hooks) for layer in layers]
        body(inputs)
    neuron_inputs = []
    for calls, layer in zip(recorded_calls, layers, strict=True):
        paper_layer = compute_paper_layer(layer)
        u = calls[0].reshape(layer.width, -1) if len(calls) == 1 else np.empty((layer.width, 0))
        scale = np.where(paper_layer.scale > 0, paper_layer.scale, 1)
        neuron_inputs.append((u - paper_layer.shift.numpy()[:, None]) / scale[:, None])
    return neuron_inputs


def _register_input_hook(layer: Layer, hooks: ExitStack) -> list[NDArray]:
    """Return a list to which each call of `layer` appends v·x + β.

    A fixed activation may be shared or functional, so a single source is hooked instead.
    """
    calls: list[NDArray] = []
    source, *extra_sources = layer.sources
    axis = getattr(layer.activation, "dim", -1 if isinstance(source.linear, nn.Linear) else 1)

    def record_input(u: Tensor) -> None:
        calls.append(arrange_by_neuron(u.clone(), axis))  # later operations may modify `u` in place

    if isinstance(activation := layer.activation, ColumnSplines):
        hook = activation.register_forward_pre_hook(
            lambda _, x: record_input(x[0][:, activation.get_input_indices()])
        )
        hooks.enter_context(hook)
    elif layer.activation is not None and (extra_sources or isinstance(layer.activation, Spline)):
        hooks.enter_context(
            layer.activation.register_forward_pre_hook(lambda _, x: record_input(x[0]))
        )
    elif source_module := source.norm or source.linear:
        hooks.enter_context(source_module.register_forward_hook(lambda _, __, u: record_input(u)))
    return calls


def _compute_histogram(s: NDArray) -> dict[str, NDArray]:
    if not s.size:
        return {
            "range": np.tile([-1.0, 1.0], (len(s), 1)),
            "histogram": np.zeros((len(s), BIN_COUNT)),
        }
    # The range excludes outliers, which would put all other values in a single bin.
    subsample = s[:, :: s.shape[1] // 2048 + 1]
    minimum, low, high, maximum = np.quantile(subsample, _QUANTILES, 1)[..., None]
    margin = (high - low) / 4
    low, high = np.maximum(low - margin, minimum), np.minimum(high + margin, maximum)
    high = np.where(high > low, high, low + 1)
    bins = np.minimum(((s - low) / (high - low) * BIN_COUNT).astype(np.int64), BIN_COUNT - 1)
    flat_indices = (bins + BIN_COUNT * np.arange(len(s))[:, None])[(low <= s) & (s <= high)]
    counts = np.bincount(flat_indices, minlength=BIN_COUNT * len(s))
    return {"range": np.hstack([low, high]), "histogram": counts.reshape(-1, BIN_COUNT)}
