"""Chooses the keys that are `auto`, from the held-out losses of two short pilot runs.

A pilot is one ensemble, with a group of members for each candidate λ. Adam's update does not depend
on the scale of a gradient, so dividing a member's loss gradient by c multiplies its λ by c.
It multiplies a nonzero μ too, which the comparison ignores.

The length, the weight decay and the dropout follow one number, the *capacity*. Each unit triples
the length and weakens the other two. The pilots train at 0 and 1, and the decrease of the loss
between them extrapolates the final value.
"""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from dsn_cli.config import Config
from dsn_cli.data.splits import Dataset
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.training.folds import MemberFolds, assign_row_folds
from dsn_cli.training.loop import Trainer
from dsn_cli.training.setup import create_network

LAMBDA, EPOCHS = "reg.lambda", "train.epochs"
DECAY, DROPOUT = "train.weight_decay", "model.dropout"
# For each pilot, its capacity and the factors on the best λ so far.
_PILOTS = ((0, (1 / 6, 1, 6)), (1, (1 / 3, 1, 3)))
# A Wasserstein critic can be nearly linear, which needs a far higher λ.
_CRITIC_PILOTS = ((0, (1, 12, 150)), _PILOTS[1])
_MIN_CAPACITY, _DEFAULT_CAPACITY, _MAX_CAPACITY = 0.25, 0.75, 1.7
_LAMBDA_PILOT = ((_DEFAULT_CAPACITY, (1 / 16, 1 / 4, 1, 4)),)  # if the length is set
# The relative decrease of the loss between the pilots that adds 1 to the default capacity.
_GAIN_PER_CAPACITY = 0.14
_MAX_STEP_COUNT = 16_000
_MIN_PILOT_ROWS, _MIN_PILOT_WIDTH = 40, 40
# A candidate gets a member for each fold until this many rows are held out.
_HELD_OUT_ROWS, _MAX_GROUP_SIZE = 2500, 4
_FOLD_ROWS, _MAX_FOLD_COUNT = 1250, 8
_MAX_SCORED_ROWS, _MAX_EVALUATIONS = 2**14, 16


class Trial(NamedTuple):
    """The values of the tuned keys for one candidate of a pilot, and its loss."""

    values: dict[str, float]
    loss: float  # on held-out rows; infinite if the training diverged


def resolve_auto_keys(
    config: Config, dataset: Dataset, capacity: float = _DEFAULT_CAPACITY, lam: float | None = None
) -> Config:
    """Return `config` with each `auto` replaced by its value for `capacity` and the row count.

    `lam` replaces `reg.lambda=auto`; by default it is inversely proportional to the row count.
    """
    if not (keys := config.list_auto_keys()):
        return config
    row_count, values = len(dataset.splits["train"]), config.as_flat_dict()

    def choose_value(key: str, value: float) -> float:
        if key in keys:
            values[key] = value
        return values.get(key, value)

    batch_size = choose_value("train.batch_size", _choose_batch_size(row_count))
    base_steps = 390 if config.model.is_additive else 130  # it has no layers that amplify a step
    step_count = min(base_steps * max(row_count / 600, 0.5) ** 0.45 * 3**capacity, _MAX_STEP_COUNT)
    epochs = choose_value(EPOCHS, math.ceil(step_count / math.ceil(row_count / batch_size)))
    choose_value("train.log_every", math.ceil(epochs / _MAX_EVALUATIONS))
    if config.model.is_additive:  # it has no hidden layer, and only its intercept would decay
        decay, dropout = 0.0, 0.0
    elif dataset.interface.classes:  # labels are noisier than most numeric targets
        decay, dropout = 0.8 / 1.8**capacity, 0.36 - 0.07 * capacity
    else:
        decay, dropout = 0.7 / 2.3**capacity, 0.1 - 0.05 * capacity
    choose_value(DECAY, _round_value(decay))
    choose_value(DROPOUT, round(dropout, 2))
    choose_value(LAMBDA, _round_value(lam or 0.5 / row_count))
    return config.replace_values({key: values[key] for key in keys})


def _choose_batch_size(row_count: int) -> int:
    return min(max(row_count // 8, 16), 2 ** round(math.log2(max(1.6 * row_count**0.5, 128))), 1024)


def _round_value(value: float) -> float:
    return float(f"{value:.2g}")


class Pilot:
    """Runs the pilots for the `auto` keys of `config`, on the training and validation rows.

    Attributes:
        best_config: `config` without `auto`: the initial values, and after `run` the chosen ones.
    """

    def __init__(self, config: Config, dataset: Dataset) -> None:
        self._config, self._dataset, self._keys = config, dataset, config.list_auto_keys()
        self.best_config = resolve_auto_keys(config, dataset)
        # Other networks are trained as they are, which leaves one candidate.
        self._is_batched = (
            config.model.is_fully_connected
            and config.activation.name != "groupsort"
            and dataset.parent is None
        )
        self._tunes_lambda = (
            LAMBDA in self._keys and self._is_batched and config.train.optimizer != "sgd"
        )
        self._tunes_capacity = EPOCHS in self._keys

    def run(self, device: torch.device) -> Iterator[Trial | None]:
        """Train the pilots. Yield None after each step, and each `Trial` once it is scored."""
        has_choice = self._tunes_lambda or self._tunes_capacity
        if not has_choice or len(self._dataset.splits["train"]) < _MIN_PILOT_ROWS:
            return
        lam, losses = self.best_config.reg.lam, []
        keys = [key for key in (LAMBDA, EPOCHS, DECAY, DROPOUT) if key in self._keys]
        pilots = _CRITIC_PILOTS if self._dataset.interface.task == "wasserstein" else _PILOTS
        for capacity, factors in pilots if self._tunes_capacity else _LAMBDA_PILOT:
            config = resolve_auto_keys(self._config, self._dataset, capacity, lam)
            lambdas = [_round_value(lam * factor) for factor in factors]
            lambdas = lambdas if self._tunes_lambda else [config.reg.lam]
            trainer = self._build_trainer(config, lambdas, device)
            if trainer.folds is None and "val" not in trainer.splits:
                return
            for _ in trainer.run(logs_epochs=False):
                yield None
            if not (scores := self._score_candidates(trainer, len(lambdas))):
                return
            scores = [math.inf if math.isnan(score) else score for score in scores]
            values = trainer.config.as_flat_dict()
            for candidate, score in zip(lambdas, scores, strict=True):
                yield Trial({key: (values | {LAMBDA: candidate})[key] for key in keys}, score)
            loss, lam = min(zip(scores, lambdas, strict=True))
            losses.append(loss)
        capacity = _extrapolate_capacity(losses)
        self.best_config = resolve_auto_keys(self._config, self._dataset, capacity, lam)

    def _build_trainer(self, config: Config, lambdas: list[float], device: torch.device) -> Trainer:
        """Return a pilot's trainer. Knot moves barely change its loss, so it has none."""
        changes: dict[str, Any] = {"knots.rounds": 0, "train.finish": 0}
        if not self._tunes_capacity:
            max_config = self._config.replace_values({EPOCHS: "auto"})
            max_epochs = resolve_auto_keys(max_config, self._dataset, 1).train.epochs
            changes[EPOCHS] = min(config.train.epochs, max_epochs)
        folds = self._create_folds(config, lambdas) if self._is_batched else None
        if folds is not None:
            changes["model.members"] = folds.member_count
            changes["model.hidden"] = list(
                map(_narrow_layer, config.as_flat_dict()["model.hidden"])
            )
        config = config.replace_values(changes)
        return Trainer(config, create_network(config, self._dataset), self._dataset, device, folds)

    def _create_folds(self, config: Config, lambdas: list[float]) -> MemberFolds:
        """Return a group of members for each λ. All groups leave out the same folds."""
        row_count = len(self._dataset.splits["train"])
        fold_count = min(max(row_count // _FOLD_ROWS, _MAX_GROUP_SIZE), _MAX_FOLD_COUNT)
        group_size = math.ceil(_HELD_OUT_ROWS * fold_count / row_count)
        group_size = min(max(group_size, 2 // len(lambdas)), _MAX_GROUP_SIZE)
        row_folds = assign_row_folds(config, self._dataset, fold_count)
        scales = None
        if len(lambdas) > 1:
            scales = (config.reg.lam / torch.tensor(lambdas)).repeat_interleave(group_size)
        return MemberFolds(row_folds, torch.arange(group_size).repeat(len(lambdas)), scales)

    def _score_candidates(self, trainer: Trainer, candidate_count: int) -> list[float]:
        """Return each group's loss, calibrated as the final model will be; [] without rows."""
        task, val_split, losses = trainer.task, trainer.splits.get("val"), []
        if trainer.folds is None:
            assert val_split is not None
            return [task.compute_metrics("val", val_split, trainer.loss, False)["loss/val"]]
        for members in torch.arange(trainer.folds.member_count).chunk(candidate_count):
            samples = trainer.predict_out_of_fold(_MAX_SCORED_ROWS, members)
            # A model that predicts later rows is chosen on later rows.
            if val_split is not None and (samples is None or self._dataset.raw.times is not None):
                split = val_split[:_MAX_SCORED_ROWS]
                outputs = trainer.compute_member_outputs(split.inputs)[:, members].mean(1)
                samples = HeldOut.from_split(split, outputs)
            if samples is None:
                return []
            if self._config.model.member_count > 1:
                scale = task.fit_output_scale(samples, trainer.loss)
                samples = replace(samples, outputs=scale * samples.outputs)
            losses.append(task.score_outputs("val", samples, trainer.loss, False)["loss/val"])
        return losses


def _narrow_layer(width: int) -> int:
    """Return a pilot's width. Narrower members rank the candidates alike, in much less time."""
    return min(width, max(width // 2, _MIN_PILOT_WIDTH))


def _extrapolate_capacity(losses: list[float]) -> float:
    """Return the final capacity from the best loss of each pilot."""
    if len(losses) < 2 or not all(map(math.isfinite, losses)):
        return _DEFAULT_CAPACITY
    gain = (losses[0] - losses[1]) / (abs(losses[0]) or 1)
    return min(max(_DEFAULT_CAPACITY + gain / _GAIN_PER_CAPACITY, _MIN_CAPACITY), _MAX_CAPACITY)
