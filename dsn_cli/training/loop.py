"""The training loop, as a generator of progress records."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.errors import DsnError
from dsn_cli.graph.layers import find_layers
from dsn_cli.lipschitz.bounds.logged import BoundLogger
from dsn_cli.lipschitz.constraints.monotone import MonotoneConstraint
from dsn_cli.lipschitz.constraints.units import NetworkConstraint
from dsn_cli.networks.network import Network
from dsn_cli.optim.knots.breakpoints import prune_breakpoints
from dsn_cli.optim.knots.moves import KnotMover
from dsn_cli.optim.optimizer import SplineOptimizer
from dsn_cli.splines.members import split_ensemble
from dsn_cli.splines.module import Spline
from dsn_cli.tasks import get_task_class
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.training.backprop import choose_backprop
from dsn_cli.training.folds import MemberFolds, create_member_folds
from dsn_cli.training.metrics import compute_structure_metrics
from dsn_cli.training.schedule import compute_lr_factor, compute_penalty_factor, schedule_knot_moves

# Before the last epoch, the training split is evaluated on this many of its rows.
TRAIN_EVALUATION_ROWS = 2048
# The limit on the out-of-fold rows that are scored and calibrated on after the last epoch.
_MAX_OUT_OF_FOLD_ROWS = 2**16
# The limits on the batch of a round of knot moves.
_MAX_MOVE_ROWS, _MAX_MOVE_ACTIVATIONS = 2048, 2**22
# A short memory of the squared gradients suits SOAP, whose basis keeps changing.
_BETAS = {"soap": (0.9, 0.95)}
# The identifiers of independent random streams. The data splits use the lower ones.
_ORDER_STREAM, _BATCH_STREAM, _MOVE_STREAM, _MOVE_BATCH_STREAM, _DROPOUT_STREAM = range(2, 7)


@dataclass(frozen=True)
class EpochRecord:
    """The metrics after an epoch, and each neuron's knot count as {"layer1/000": count}."""

    epoch: int
    metrics: dict[str, float]
    neuron_knots: dict[str, int]


class Trainer:
    """Trains `network.body` on eq. 17.

    All randomness is a function of the seed and the step, so the weights and the optimizer's state
    suffice for a resumed run to reproduce an uninterrupted one.

    Args:
        config: the settings, without `auto` values.
        network: the network to train in place. Its body is moved to `device`.
        dataset: the splits, which are copied to `device`.
        device: the training device.
        folds: replaces the folds that an ensemble's members leave out.

    Attributes:
        total_steps: the number of steps in all epochs.
        knot_mover: None if the network has no `Spline`.
        constraint: None unless `lipschitz.max` is set.
        folds: None for a single network.
    """

    def __init__(
        self,
        config: Config,
        network: Network,
        dataset: Dataset,
        device: torch.device,
        folds: MemberFolds | None = None,
    ) -> None:
        self.config, self.network, self.device = config, network, device
        self.body = network.body.to(device).train()
        if config.model.prefers_channels_last and len(network.interface.input_shape) == 3:
            self.body.to(memory_format=torch.channels_last)
        self.splits = {name: split.to(device) for name, split in dataset.splits.items()}
        self.layers = find_layers(self.body)
        reg, train_config, lipschitz = config.reg, config.train, config.lipschitz
        self.constraint = None
        self._trained_module, self._member_average = split_ensemble(self.body)
        task_class = get_task_class(network.interface.task, network.interface.link)
        if lipschitz.max is not None:
            if self._member_average is not None:  # a parent's temperature can exceed the constant
                self._member_average.scale.fill_(1)
            self.constraint = NetworkConstraint(
                network, lipschitz, config.model.is_fully_connected, task_class.limits_gain
            )
            self.constraint.project(is_trained=dataset.parent is not None)
            self.constraint.settle()  # raises now if the network is too large to verify
        self.task = task_class(network, self.constraint)
        self.loss = self.task.create_loss(config, self.splits["train"])
        self.folds = folds or create_member_folds(config, dataset)
        self._training_loss = self.loss
        if self.folds is not None:
            self._training_loss = self.folds.create_member_loss(self.loss, self.splits["train"])
        self.optimizer = SplineOptimizer(
            self.body,
            reg.lam,
            reg.mu,
            weight_decay=train_config.weight_decay,
            weight_norm=reg.weight_norm,
            method=train_config.optimizer,
            spline_lr_scale=train_config.spline_lr_scale,
            betas=_BETAS.get(train_config.optimizer, (0.9, 0.999)),
        )
        if self.constraint is not None:
            self.constraint.register_hooks(self.optimizer)
        if network.interface.monotone:
            MonotoneConstraint(network).register_hooks(self.optimizer)
        self.steps_per_epoch = math.ceil(len(self.splits["train"]) / train_config.batch_size)
        self.total_steps = train_config.epochs * self.steps_per_epoch
        self.knot_mover, self._move_schedule = None, {}
        if any(isinstance(layer.activation, Spline) for layer in self.layers):
            self.knot_mover = KnotMover(
                self._trained_module, self.optimizer, reg.lam, config.knots.tolerance
            )
            self._move_schedule = schedule_knot_moves(config.knots.rounds, self.total_steps)
        elif config.model.is_additive:  # one round, since a removed breakpoint cannot return
            self._move_schedule = schedule_knot_moves(min(config.knots.rounds, 1), self.total_steps)
        self._backprop = choose_backprop(
            self._trained_module, config.model, self._training_loss, train_config.batch_size
        )
        self._dropout_seed = int(self._create_rng(_DROPOUT_STREAM, 0).integers(2**62))
        # Seeding every device takes longer than a small network's step.
        is_cpu = device.type == "cpu"
        self._set_torch_seed = torch.default_generator.manual_seed if is_cpu else torch.manual_seed
        self._refined_step: int | None = None

    @cached_property
    def bound_logger(self) -> BoundLogger:
        """The logger of the Lipschitz metrics. It traces the network, which a pilot never needs."""
        return self.task.create_bound_logger()

    @property
    def step(self) -> int:
        """The number of completed steps."""
        return self.optimizer.steps

    @property
    def is_refined(self) -> bool:
        """Whether the refinement stage has been completed or skipped for the current weights."""
        return self._refined_step == self.step

    def mark_refined(self) -> None:
        """Record that the refinement stage is complete for the current step."""
        self._refined_step = self.step
        if self.config.train.finish:  # the refinement has invalidated the optimizer's moments
            self.optimizer.forget_knots()

    def run(self, logs_epochs: bool = True) -> Iterator[EpochRecord | None]:
        """Train to the last step, and yield after each step, when the state can be saved.

        The item is an `EpochRecord` if `logs_epochs` is true and the step ends a logged epoch, and
        None otherwise. The caller evaluates the last epoch, after any refinement.
        """
        train_config = self.config.train
        while self.step < self.total_steps:
            epoch, completed_batches = divmod(self.step, self.steps_per_epoch)
            for rows in self.sample_batches(epoch)[completed_batches:]:
                self.train_step(rows)
                ends_epoch = self.step % self.steps_per_epoch == 0
                should_log = (
                    logs_epochs and ends_epoch and (epoch + 1) % train_config.log_every == 0
                )
                yield self.evaluate_epoch() if should_log and self.step < self.total_steps else None

    def compute_row_limit(self, activation_count: int, min_row_count: int = 8) -> int:
        """Return the number of rows that produce `activation_count` activations.

        The result is at least `min_row_count` or `train.batch_size`, whichever is smaller.
        """
        return max(
            activation_count // self.task.activations_per_sample,
            min(min_row_count, self.config.train.batch_size),
        )

    def sample_batches(self, epoch: int) -> tuple[torch.Tensor, ...]:
        """Return the shuffled training row indices of each batch of `epoch`."""
        order = self._create_rng(_ORDER_STREAM, epoch).permutation(len(self.splits["train"]))
        # A short last batch would give a noisy step and break batch normalization.
        if self.config.train.fill_batches:
            order = np.concatenate([order, order[: -len(order) % self.steps_per_epoch]])
        return torch.from_numpy(order).to(self.device).tensor_split(self.steps_per_epoch)

    def train_step(self, rows: torch.Tensor) -> None:
        """Take one optimizer step on these training rows, then apply any scheduled knot moves."""
        config, optimizer, step = self.config, self.optimizer, self.step
        train_config, reg = config.train, config.reg
        batch = self.task.build_batch(
            self.splits["train"], rows, config.data, self._make_seed(_BATCH_STREAM, step)
        )
        self._set_torch_seed(self._dropout_seed + step)
        self._backprop(batch.inputs, self._get_loss_targets(batch, rows))
        optimizer.lr = train_config.lr * compute_lr_factor(
            train_config.schedule, train_config.warmup, step, self.total_steps
        )
        penalty_factor = compute_penalty_factor(step, self.total_steps)
        optimizer.penalty.lam = penalty_factor * reg.lam
        optimizer.penalty.mu = penalty_factor * reg.mu
        optimizer.step()
        if self.step in self._move_schedule:
            self._move_knots(insert=self._move_schedule[self.step])

    def _get_loss_targets(self, batch: Split, rows: torch.Tensor) -> torch.Tensor:
        return batch.get_loss_targets() if self.folds is None else rows

    def _move_knots(self, insert: bool) -> None:
        split, rng = self.splits["train"], self._create_rng(_MOVE_STREAM, self.step)
        row_count = min(
            len(split), _MAX_MOVE_ROWS, self.compute_row_limit(_MAX_MOVE_ACTIVATIONS, 32)
        )
        rows = torch.from_numpy(rng.choice(len(split), row_count, replace=False)).to(self.device)
        batch = self.task.build_batch(
            split, rows, self.config.data, self._make_seed(_MOVE_BATCH_STREAM, self.step)
        )
        targets, seed = self._get_loss_targets(batch, rows), int(rng.integers(2**31))
        if self.knot_mover is None:
            module, loss = self._trained_module, self._training_loss
            prune_breakpoints(module, self.optimizer, batch.inputs, targets, loss, len(split))
            return
        self.knot_mover.step(
            batch.inputs,
            targets,
            self._training_loss,
            population=len(split),
            insert=insert,
            seed=seed,
        )

    def predict_out_of_fold(
        self, max_row_count: int, members: torch.Tensor | None = None
    ) -> HeldOut | None:
        """Return the output of the member that left each row out; None without such rows.

        `members` restricts the result to the members with these indices.
        """
        if self.folds is None:
            return None
        rows, member_indices = self.folds.select_held_out(max_row_count, members)
        if not len(rows):
            return None
        samples = self.splits["train"][rows.to(self.device)]
        outputs = self.compute_member_outputs(samples.inputs)[
            torch.arange(len(rows)), member_indices
        ]
        return HeldOut.from_split(samples, outputs, member_indices)

    def compute_member_outputs(self, inputs: torch.Tensor) -> torch.Tensor:
        """Return (rows, members, outputs) in CPU float64, without the ensemble's output scale."""
        outputs = self.task.compute_outputs(inputs, self._trained_module)
        return outputs.unflatten(1, (self.config.model.member_count, -1))

    def _calibrate_members(self, is_final: bool) -> HeldOut | None:
        """Return the scaled out-of-fold outputs. With `is_final`, fit their scale first."""
        max_row_count = _MAX_OUT_OF_FOLD_ROWS if is_final else TRAIN_EVALUATION_ROWS
        if (out_of_fold := self.predict_out_of_fold(max_row_count)) is None:
            return None
        assert self._member_average is not None
        scale = self._member_average.scale
        if is_final:
            scale.fill_(self.task.fit_output_scale(out_of_fold, self.loss))
        return replace(out_of_fold, outputs=out_of_fold.outputs * scale.cpu())

    def evaluate_epoch(self, is_final: bool = False) -> EpochRecord:
        """Compute the metrics of the current weights.

        An ensemble without a validation split reports its out-of-fold scores as those of `val`.

        Args:
            is_final: whether to finalize the task, and to evaluate the entire training split and
                the test split.

        Raises:
            DsnError: if a parameter or a metric is not finite.
        """
        metrics: dict[str, float] = {}
        epoch, reg = self.step // self.steps_per_epoch, self.config.reg
        is_finite = all(p.isfinite().all() for p in self.body.parameters())
        needs_out_of_fold = is_finite and (is_final or "val" not in self.splits)
        out_of_fold = self._calibrate_members(is_final) if needs_out_of_fold else None
        if is_final and is_finite:
            held_out = self.task.predict_held_out(self.splits.get("val")) or out_of_fold
            metrics |= self.task.finalize(self.splits["train"], held_out)
        for name, split in self.splits.items():
            if is_final or name != "test":
                max_rows = TRAIN_EVALUATION_ROWS if name == "train" and not is_final else None
                samples = self.task.get_evaluation_samples(split, max_rows)
                include_final_scores = is_final and name != "train"
                metrics |= self.task.compute_metrics(name, samples, self.loss, include_final_scores)
        if out_of_fold is not None and "val" not in self.splits:
            metrics |= self.task.score_outputs("val", out_of_fold, self.loss, is_final)
        if not is_finite or not all(map(math.isfinite, metrics.values())):
            raise DsnError(f"The loss is not finite in epoch {epoch}. Lower train.lr.")
        structure_metrics, neuron_knots, bv2_norms = compute_structure_metrics(self.layers, reg)
        penalty = (
            reg.lam * structure_metrics["loss/bv2"] + reg.mu * structure_metrics["loss/weights"]
        )
        metrics["loss/objective"] = metrics["loss/train"] + penalty / self.config.model.member_count
        metrics |= structure_metrics | self.bound_logger.compute_epoch_metrics(bv2_norms)
        return EpochRecord(epoch, metrics, neuron_knots)

    def _make_seed(self, random_stream: int, step: int) -> list[int]:
        return [self.config.seed, random_stream, step]

    def _create_rng(self, random_stream: int, step: int) -> np.random.Generator:
        return np.random.default_rng(self._make_seed(random_stream, step))
