"""The base class of the tasks that produce one output row for each sample."""

import sys
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.data.monotone_columns import describe_directions, resolve_directions
from dsn_cli.data.partition import partition_rows
from dsn_cli.data.raw import EMPTY_CODE, EncodedSamples, RawData
from dsn_cli.data.sources.images import get_white_level
from dsn_cli.data.sources.registry import get_data_seed
from dsn_cli.data.splits import (
    Dataset,
    Split,
    compute_fingerprint,
    fit_input_scaling,
    normalize_weights,
    scale_rows,
)
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface, Network, Scaling
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.task import PredictionRequest, Task


@dataclass(frozen=True)
class ScalingContext:
    """The data and settings from which a task fits its output scaling."""

    raw: RawData
    training_rows: NDArray  # indices into `raw`
    config: Config
    input_scaling: Scaling
    parent: Network | None  # the network of `train.start_from`

    @property
    def training_weights(self) -> NDArray | None:
        """The sample weights of the training rows, or None if the data have none."""
        return None if self.raw.weights is None else self.raw.weights[self.training_rows]


class RowTask(Task):
    """A task whose predictions are a table with one row for each sample."""

    plot_module = "dsn_cli.tasks.row_plots"
    prediction_suffix = ".csv"
    prediction_options: tuple[str, ...] = ("keep",)
    has_discrete_outputs = False  # whether plots show the outputs as classes

    @classmethod
    def prepare_dataset(cls, raw: RawData, config: Config, parent: Network | None) -> Dataset:
        interface, divisor = cls.build_interface(raw), raw.divisor
        if parent is not None:
            interface = _inherit_interface(parent.interface, interface, config)
        rows, notes = cls.partition_rows(raw, config)
        parent_interface = None if parent is None else parent.interface
        interface = replace(
            interface,
            input_ranges=_compute_input_ranges(raw, rows["train"], config, parent),
            monotone=resolve_directions(config.model, interface, parent_interface),
        )
        if raw.inputs.ndim != 4 and (config.data.crop or config.data.flip):
            raise DsnError("data.crop and data.flip require images as inputs. Remove them.")
        if parent is None:
            input_scaling = fit_input_scaling(raw, rows["train"], config.model.has_input_splines)
        else:
            input_scaling = parent.input_scaling
            if divisor != 1:
                divisor /= get_white_level(parent)
        context = ScalingContext(raw, rows["train"], config, input_scaling, parent)
        output_scaling = cls.fit_output_scaling(context)
        splits = {
            name: Split(
                scale_rows(raw.inputs, indices, input_scaling, divisor),
                cls.encode_targets(raw.targets, indices, output_scaling),
                weights=normalize_weights(raw.weights, indices),
            )
            for name, indices in rows.items()
        }
        notes = raw.notes + notes + cls.describe_targets(raw.targets[rows["train"]], config)
        notes += describe_directions(interface)
        if raw.task_description:
            notes.insert(0, f"Task: {raw.task_description}.")
        scalings = input_scaling, output_scaling
        return Dataset(
            splits, rows, interface, *scalings, compute_fingerprint(raw), notes, raw, parent
        )

    @classmethod
    def build_interface(cls, raw: RawData) -> Interface:
        """Return the interface of a new network for `raw`."""
        return raw.create_interface()

    @classmethod
    def partition_rows(cls, raw: RawData, config: Config) -> tuple[dict[str, NDArray], list[str]]:
        """Return the row indices of each non-empty split, and notes for the user."""
        return partition_rows(raw, config.data, get_data_seed(config))

    @classmethod
    @abstractmethod
    def fit_output_scaling(cls, context: ScalingContext) -> Scaling:
        """Return the map from the body's outputs to the network's outputs."""

    @classmethod
    def encode_targets(cls, targets: NDArray, rows: NDArray, output_scaling: Scaling) -> Tensor:
        """Return `targets[rows]` as the loss takes them; by default, as int64 labels."""
        return torch.from_numpy(targets[rows]).long()

    @classmethod
    def describe_targets(cls, training_targets: NDArray, config: Config) -> list[str]:
        """Return notes for the user on how the raw targets are treated."""
        return []

    def predict_held_out(self, split: Split | None) -> HeldOut | None:
        return (
            None if split is None else HeldOut.from_split(split, self.compute_outputs(split.inputs))
        )

    def write_predictions(self, request: PredictionRequest) -> list[str]:
        # Arrow is slow to import.
        from dsn_cli.data.sources.files import read_samples
        from dsn_cli.data.tables.output import create_text_column, save_columns, write_columns
        from dsn_cli.tasks.table_predictions import (
            describe_out_of_range_rows,
            prepend_copied_columns,
            read_copied_columns,
        )

        samples = read_samples(request.source, request.read_options, self.interface)
        columns, input_unit = {}, 1.0
        if samples.files is not None:
            columns["file"] = create_text_column(samples.files, np.arange(len(samples.files)))
            input_unit = get_white_level(self.network) / 255
        copied_columns = read_copied_columns(samples.table, request.copied_columns)
        outputs = self.predict_outputs(samples.inputs, input_unit)
        requested_columns, notes = self.build_requested_columns(request, samples.inputs, outputs)
        columns |= self.build_prediction_columns(outputs) | requested_columns
        columns = prepend_copied_columns(copied_columns, columns)
        messages = [*samples.notes, *notes]
        if samples.table is not None:
            messages += describe_out_of_range_rows(self.network, samples.inputs)
        messages += self._score_samples(outputs, samples, request.read_options.weight)
        if request.destination is None:
            write_columns(sys.stdout.buffer, columns)
            sys.stdout.buffer.flush()
            return messages
        save_columns(request.destination, columns)
        return [*messages, f"Wrote {len(outputs):,} predictions to {request.destination}"]

    def build_requested_columns(
        self, request: PredictionRequest, inputs: NDArray, outputs: NDArray
    ) -> tuple[dict[str, Any], list[str]]:
        """Return the columns that the options in `request` add, and notes for the user."""
        return {}, []

    def _score_samples(
        self, outputs: NDArray, samples: EncodedSamples, weight_name: str | None
    ) -> list[str]:
        """Return the scores of the rows with a target, weighted by the column `weight_name`."""
        from dsn_cli.data.tables.roles import read_weights

        if samples.targets is None or not (has_target := self.has_target(samples.targets)).any():
            return []
        rows_description = format_count(int(has_target.sum()), "row")
        if not has_target.all():
            rows_description += " with a target"
        weights = None
        if weight_name is not None and samples.table is not None:
            try:
                if samples.table.find_column(weight_name) is None:
                    rows_description += f", unweighted, as the file has no column {weight_name!r}"
                else:
                    weights = read_weights(samples.table, weight_name, has_target)
                    rows_description += f", weighted by {weight_name!r}"
            except DsnError as error:
                return [f"No score: {error}"]
        return self.describe_scores(
            outputs[has_target], samples.targets[has_target], weights, rows_description
        )

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        """Convert the body's outputs to the network's: logits, or values in the targets' units."""
        return self.network.output_scaling.denormalize(outputs)

    @torch.no_grad()
    def predict_outputs(self, inputs: NDArray, input_unit: float = 1.0) -> NDArray:
        """Return the network's outputs (rows, outputs) for the raw inputs `inputs * input_unit`.

        NaN marks an empty cell, and is replaced by its input's offset as in training.

        Raises:
            DsnError: if an output is not finite.
        """
        network, block_size = self.network, self.compute_block_size()
        outputs = np.empty((len(inputs), network.interface.outputs))
        for start in range(0, len(inputs), block_size):
            block = slice(start, start + block_size)
            x = torch.from_numpy(np.ascontiguousarray(inputs[block] * input_unit))
            x = torch.where(x.isnan(), network.input_scaling.offset, x)
            outputs[block] = network(x).numpy()
        if not (is_finite := np.isfinite(outputs).all(1)).all():
            raise DsnError(
                f"Row {is_finite.argmin() + 1} overflows the network: it is too far from the "
                "training data. Check its values."
            )
        return outputs

    @abstractmethod
    def compute_predictions(self, inputs: Tensor) -> Tensor:
        """Return probabilities, or values in the targets' units, for scaled `inputs`."""

    @abstractmethod
    def get_prediction_labels(self) -> dict[int, str]:
        """Return the label of each column of `compute_predictions` to plot, by its index."""

    @abstractmethod
    def compute_plot_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Reduce the body's `outputs` and the `targets` to one value a sample, for the fit plot."""

    @abstractmethod
    def build_prediction_columns(self, outputs: NDArray) -> dict[str, Any]:
        """Convert the network's raw `outputs` (rows, outputs) to CSV columns, by header."""

    def build_target_columns(self, targets: NDArray) -> dict[str, Any]:
        """Convert raw `targets` to CSV columns, by header. By default they are class indices."""
        from dsn_cli.data.tables.output import create_text_column

        return {"truth": create_text_column(self.interface.classes or [], targets)}

    def has_target(self, targets: NDArray) -> NDArray:
        """Return the mask (rows,) of the rows whose target is not empty."""
        return targets != EMPTY_CODE

    @abstractmethod
    def describe_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None, rows_description: str
    ) -> list[str]:
        """Return lines that report the scores on a user's file, computed like the run's metrics.

        Args:
            outputs: (rows, outputs) raw outputs of the network.
            targets: the raw targets of those rows.
            weights: (rows,) sample weights, or None.
            rows_description: names the scored rows in the text, such as "48 rows".
        """


def _compute_input_ranges(
    raw: RawData, training_rows: NDArray, config: Config, parent: Network | None
) -> dict[str, list[float]] | None:
    """Return [min, max] of each numeric column, over the rows that the network was fitted to."""
    inherited = None if parent is None else parent.interface.input_ranges
    if raw.inputs.ndim != 2 or (parent is not None and config.model.has_input_splines):
        return inherited  # fine-tuning does not extend the input splines
    is_training_row = np.zeros((len(raw.inputs), 1), bool)
    is_training_row[training_rows] = True
    inputs = np.asarray(raw.inputs, np.float64)
    lows = np.fmin.reduce(inputs, 0, initial=np.inf, where=is_training_row)
    highs = np.fmax.reduce(inputs, 0, initial=-np.inf, where=is_training_row)
    ranges = {}
    for column in raw.create_interface().get_columns():
        if column.kind == "category":
            continue
        low, high = (inherited or {}).get(column.name, (np.inf, -np.inf))
        low, high = min(low, lows[column.first_input]), max(high, highs[column.first_input])
        if low <= high:  # otherwise all of its training cells are empty
            ranges[column.name] = [float(low), float(high)]
    return ranges


def _inherit_interface(parent: Interface, required: Interface, config: Config) -> Interface:
    """Return the interface of a fine-tuned network, or raise if the data is incompatible."""
    if parent.link != required.link:
        loss = "poisson" if parent.link == "log" else "auto"
        raise DsnError(f"train.start_from requires that run's loss. Set train.loss={loss}.")
    inherited = replace(parent, logit_scales=None, input_ranges=None, monotone=None)
    if replace(inherited, encoding=required.encoding) != required:
        raise DsnError(
            "train.start_from requires that run's inputs and targets, but those of "
            f"data={config.data.name} differ. Set the data keys, or remove train.start_from."
        )
    return inherited
