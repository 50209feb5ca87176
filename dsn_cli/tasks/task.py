"""The base class of all tasks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import ROUND_CEILING, ROUND_FLOOR
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from dsn_cli.config import Config
from dsn_cli.config.data import DataConfig, ReadOptions
from dsn_cli.data.augment import augment_images
from dsn_cli.data.raw import RawData
from dsn_cli.data.sources.registry import load_source_data
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.formatting import NORM_SYMBOLS, format_bound
from dsn_cli.graph.modes import evaluation_mode
from dsn_cli.lipschitz.bounds.logged import BoundLogger, GraphBoundLogger
from dsn_cli.lipschitz.constraints.units import NetworkConstraint
from dsn_cli.networks.network import Interface, Network
from dsn_cli.optim.knots.probe import LossFunction, count_activations_per_sample
from dsn_cli.splines.members import get_member_average
from dsn_cli.tasks.certificate import Certificate, CertifyOptions, certify_network
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.scores import Score

_MAX_BLOCK_ACTIVATIONS = 2**22


@dataclass(frozen=True)
class PredictionRequest:
    """The arguments of `dsn predict`."""

    source: Path
    destination: Path | None  # None for stdout
    read_options: ReadOptions
    run_data_paths: list[Path]  # the run's data files, which no output may replace
    force: bool = False  # whether existing files in an output directory may be replaced
    sigma: float | None = None  # the noise level of a denoiser's inputs
    copied_columns: Sequence[str] = ()  # the input columns of `--keep`
    clean: Path | None = None  # the clean image or directory that a denoiser is scored against
    interval: float | None = None  # the coverage level of a regression's prediction intervals
    explain: bool = False  # whether to add each column's contribution


class Task(ABC):
    """Defines the splits, scaling, loss, metrics, bounds, plots and predictions of `network`.

    Training uses the body's scaled inputs and outputs; prediction uses the network's raw ones.

    Attributes:
        output_description: the name of the network's outputs in messages, such as "logits".
        plot_module: the module that defines `create_figures`. It is given by name because
            matplotlib is slow to import.
        prediction_suffix: the suffix of the prediction file, or None if the output is a directory.
        prediction_options: the task-specific flags of `dsn predict` that apply.
        default_norm: the default of `dsn certify --norm`.
        limits_gain: whether the targets fix the outputs' scale, so that the layers' fixed gain
            must be capped under a large `lipschitz.max`.
    """

    output_description: str
    plot_module: str
    prediction_suffix: str | None
    prediction_options: tuple[str, ...]
    default_norm = "l1"
    limits_gain = False

    def __init__(self, network: Network, constraint: NetworkConstraint | None) -> None:
        self.network, self.interface, self.constraint = network, network.interface, constraint

    @classmethod
    def load_raw_data(cls, config: Config, parent_interface: Interface | None) -> RawData:
        """Load the data when `data.task` names this task."""
        return load_source_data(config, parent_interface)

    @classmethod
    @abstractmethod
    def prepare_dataset(cls, raw: RawData, config: Config, parent: Network | None) -> Dataset:
        """Split and scale `raw`. `parent` is the network to fine-tune, and is not modified."""

    def build_batch(
        self, split: Split, rows: Tensor, data: DataConfig, seed: Sequence[int]
    ) -> Split:
        """Return the batch for an optimizer step or a round of knot moves.

        Args:
            split: the split to sample from.
            rows: (batch,) row indices into `split`.
            data: selects the augmentation.
            seed: determines all randomness in the batch.
        """
        inputs, targets = split.inputs.index_select(0, rows), split.targets.index_select(0, rows)
        if data.crop or data.flip:
            self._generator.manual_seed(int(np.random.default_rng(seed).integers(2**31)))
            inputs = augment_images(inputs, data.crop, data.flip, self._generator)
        weights = None if split.weights is None else split.weights.index_select(0, rows)
        return Split(inputs, targets, weights=weights)

    @cached_property
    def _generator(self) -> torch.Generator:
        return torch.Generator(next(self.network.body.parameters()).device)

    @cached_property
    def activations_per_sample(self) -> int:
        """The number of activation values that the body computes for one sample."""
        sample = next(self.network.body.parameters()).new_zeros(1, *self.interface.input_shape)
        return count_activations_per_sample(self.network.body, sample)

    def get_evaluation_samples(self, split: Split, row_count: int | None = None) -> Split:
        """Return the first `row_count` samples (None: all), which are the same in every epoch."""
        return split[:row_count]

    @torch.no_grad()
    def compute_outputs(self, inputs: Tensor, layers: nn.Module | None = None) -> Tensor:
        """Return the outputs of the body, or of its first `layers`, as CPU float64.

        `inputs` are scaled, and the body is in evaluation mode.
        """
        with evaluation_mode(body := self.network.body):
            module = body if layers is None else layers
            block_outputs = [module(block) for block in inputs.split(self.compute_block_size())]
        return torch.cat(block_outputs).cpu().double()

    def compute_block_size(self) -> int:
        """Return the number of samples per forward pass for which activations fit in the cache."""
        body = self.network.body
        max_size = 128 if any(p.dim() > 2 for p in body.parameters()) else 2048
        if get_member_average(body):
            max_size = 1024  # its input splines store no value for each segment
        return min(max_size, max(_MAX_BLOCK_ACTIVATIONS // self.activations_per_sample, 1))

    def compute_metrics(
        self, split_name: str, split: Split, loss: LossFunction, include_final_scores: bool
    ) -> dict[str, float]:
        """Return the loss and the scores of `split` by metric name.

        Args:
            split_name: "train", "val" or "test"; the suffix of each metric name.
            split: the samples to evaluate.
            loss: the result of `create_loss`.
            include_final_scores: whether to add the slower `compute_final_scores`.
        """
        samples = HeldOut.from_split(split, self.compute_outputs(split.inputs))
        return self.score_outputs(split_name, samples, loss, include_final_scores)

    def score_outputs(
        self, split_name: str, samples: HeldOut, loss: LossFunction, include_final_scores: bool
    ) -> dict[str, float]:
        """Return the metrics of `compute_metrics` for outputs that are already computed."""
        outputs, targets = samples.outputs, samples.targets
        targets = targets.double() if targets.is_floating_point() else targets
        weights = None if samples.weights is None else samples.weights.double()
        scores = self.compute_scores(outputs, targets, weights)
        if include_final_scores and outputs.isfinite().all():
            sample_weights = None if weights is None else weights.numpy()
            scores |= self.compute_final_scores(outputs.numpy(), targets.numpy(), sample_weights)
        score_metrics = {score.get_key(split_name): float(value) for score, value in scores.items()}
        loss_value = loss(outputs, samples.get_loss_targets()).item()
        return {f"loss/{split_name}": loss_value, **score_metrics}

    @abstractmethod
    def create_loss(self, config: Config, train: Split) -> LossFunction:
        """Return the data term of eq. 17: a batch mean, from outputs and `get_loss_targets()`."""

    @abstractmethod
    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[Score, Any]:
        """Return the scores that are logged in every epoch, from the body's `outputs`."""

    def compute_final_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None
    ) -> dict[Score, Any]:
        """Return the additional scores for the held-out splits after the last epoch."""
        return {}

    def fit_output_scale(self, out_of_fold: HeldOut, loss: LossFunction) -> float:
        """Return the factor that calibrates an ensemble's mean output."""
        return 1.0

    def predict_held_out(self, split: Split | None) -> HeldOut | None:
        """Return the record of `split` for `finalize`; None without a split or a use for it."""
        return None

    def finalize(self, train: Split, held_out: HeldOut | None) -> dict[str, float]:
        """Post-process the trained network before its final scores; return additional metrics.

        Args:
            train: the training split.
            held_out: the out-of-fold or validation predictions, or None if there are none.
        """
        if self.constraint is None:
            return {}
        return {"lipschitz/guaranteed": self.constraint.settle()}

    def create_bound_logger(self) -> BoundLogger:
        """Return the logger of the Lipschitz metrics during training."""
        return GraphBoundLogger(self.network.body, self.interface.input_shape)

    def certify(self, dataset: Dataset, options: CertifyOptions) -> Certificate:
        """Compute the network's Lipschitz bounds, in the units of the data."""
        return certify_network(self.network, dataset, options)[0]

    @abstractmethod
    def write_predictions(self, request: PredictionRequest) -> list[str]:
        """Apply the network to the user's files; return messages for the user."""

    def describe_signature(self) -> tuple[str, str]:
        """Return the shape of an exported network's inputs, and a description of its outputs."""
        sample_shape = ", ".join(map(str, self.interface.input_shape))
        outputs = f"{self.output_description} (batch, {self.interface.outputs})"
        return f"(batch, {sample_shape})", outputs

    @classmethod
    def describe_bounds(cls, metrics: dict[str, float], norm: str) -> dict[str, str]:
        """Return {label: text} for a finished run's bounds. `norm` is `lipschitz.norm`."""
        if "lipschitz/guaranteed" in metrics:
            constant = format_bound(metrics["lipschitz/guaranteed"], ROUND_CEILING)
            return {"guaranteed": f"at most {constant} ({NORM_SYMBOLS[norm]}, the data's units)"}
        return describe_bound_interval(metrics, "ℓ1, scaled units")

    @classmethod
    def describe_result(cls, metrics: dict[str, float], split: str) -> str | None:
        """Return a closing paragraph for a finished run, whose last scored split is `split`."""
        return None


def describe_bound_interval(metrics: dict[str, float], units: str) -> dict[str, str]:
    """Return {label: text} for the logged lower and upper bound, or {} if there are none."""
    if "lipschitz/upper" not in metrics:
        return {}
    lower = format_bound(metrics["lipschitz/lower"], ROUND_FLOOR)
    upper = format_bound(metrics["lipschitz/upper"], ROUND_CEILING)
    return {"Lipschitz": f"between {lower} and {upper} ({units})"}
