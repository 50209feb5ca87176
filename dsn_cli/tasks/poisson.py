"""Regression of counts and other non-negative targets, with a log link.

The network predicts μ = exp(body + offset). Each target's offset starts as the logarithm of its
training mean. The splits hold the targets unscaled.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.data.raw import RawData
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Interface, Network, Scaling
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.tasks.certificate import Certificate, CertifyOptions, certify_network
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.regression import Regression
from dsn_cli.tasks.row_task import ScalingContext
from dsn_cli.tasks.scores import POISSON_DEVIANCE, RMSE, Score
from dsn_cli.tasks.task import describe_bound_interval
from dsn_cli.tasks.weighting import compute_mean, create_mean_loss

_BOUNDED_OUTPUT = "logarithm of the prediction"


def compute_deviance(log_means: Tensor, targets: Tensor) -> Tensor:
    """Return 2·(y·log(y/μ) − y + μ) elementwise, for μ = exp(`log_means`) and y = `targets`."""
    return 2 * (torch.xlogy(targets, targets) - targets * (log_means + 1) + log_means.exp())


class Poisson(Regression):
    """Predicts a positive mean for each target, and is trained on the Poisson deviance."""

    min_target = 0.0

    @classmethod
    def prepare_dataset(cls, raw: RawData, config: Config, parent: Network | None) -> Dataset:
        if raw.task != "regression":
            raise DsnError(
                f"train.loss=poisson is for regression, but the task is {raw.task}. Remove it."
            )
        if config.lipschitz.max is not None:
            raise DsnError(
                "With train.loss=poisson the prediction is an exponential, whose slope "
                "lipschitz.max cannot limit. Remove one of them."
            )
        if config.train.limit_targets:
            raise DsnError("train.limit_targets would bias train.loss=poisson. Remove one of them.")
        if (is_negative := (raw.targets < 0).any(1)).any():
            row = is_negative.argmax()
            raise DsnError(
                "train.loss=poisson requires non-negative targets, but row "
                f"{raw.get_sample_ids()[row]} has {raw.targets[row].min():g} "
                f"({format_count(int(is_negative.sum()), 'row')} in total). "
                "Correct them, or remove train.loss."
            )
        return super().prepare_dataset(raw, config, parent)

    @classmethod
    def build_interface(cls, raw: RawData) -> Interface:
        return replace(raw.create_interface(), link="log")

    @classmethod
    def fit_output_scaling(cls, context: ScalingContext) -> Scaling:
        targets, parent = context.raw.targets[context.training_rows], context.parent
        means = np.average(targets, axis=0, weights=context.training_weights)
        if not means.all():
            raise DsnError(
                "train.loss=poisson requires a positive target, but all training targets are 0. "
                "Check data.target."
            )
        return parent.output_scaling if parent else Scaling(np.log(means), np.ones_like(means))

    @classmethod
    def encode_targets(cls, targets: NDArray, rows: NDArray, output_scaling: Scaling) -> Tensor:
        return torch.from_numpy(targets[rows]).float()

    def decode_targets(self, targets: Tensor) -> Tensor:
        return targets.double()

    def _create_regression_loss(self, config: Config, train: Split) -> LossFunction:
        """Return the deviance divided by the training mean, so that λ is unit-independent."""
        means = torch.stack([compute_mean(column, train.weights) for column in train.targets.T])
        scaling, log_means = self.network.output_scaling, means.log()

        def compute_row_loss(outputs: Tensor, targets: Tensor) -> Tensor:
            shift = scaling.offset.to(outputs) - log_means.to(outputs)
            return compute_deviance(outputs + shift, targets / means.to(targets)).mean(1)

        return create_mean_loss(compute_row_loss, train)

    def finalize(self, train: Split, held_out: HeldOut | None) -> dict[str, float]:
        """Solve for the offsets, so that the mean training prediction equals the mean target."""
        weights = torch.ones(len(train)) if train.weights is None else train.weights.cpu()
        totals = weights.double() @ train.targets.cpu().double()
        outputs = self.compute_outputs(train.inputs)
        log_totals = (outputs + weights.double().log()[:, None]).logsumexp(0)
        self.network.output_scaling.offset.copy_(totals.log() - log_totals)
        return super().finalize(train, held_out)

    def decode_outputs(self, outputs: Tensor) -> Tensor:
        return super().decode_outputs(outputs).exp()

    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[Score, Any]:
        log_means = self.network.output_scaling.denormalize(outputs)
        return {
            POISSON_DEVIANCE: compute_mean(compute_deviance(log_means, targets), weights),
            RMSE: compute_mean((log_means.exp() - targets).square(), weights).sqrt(),
        }

    def compute_final_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None
    ) -> dict[Score, Any]:
        predictions = self.decode_outputs(torch.from_numpy(outputs)).numpy()
        is_finite = np.isfinite(predictions).all()
        return super().compute_final_scores(predictions, targets, weights) if is_finite else {}

    def compute_plot_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return self.decode_outputs(outputs)[:, 0], targets[:, 0]

    def describe_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None, rows_description: str
    ) -> list[str]:
        lines = super().describe_scores(outputs, targets, weights, rows_description)
        if (targets < 0).any():
            return [*lines, "No Poisson deviance: a target is negative."]
        log_means = np.log(outputs.clip(min=np.finfo(float).tiny))
        deviances = compute_deviance(torch.from_numpy(log_means), torch.from_numpy(targets)).numpy()
        deviance = np.average(deviances.mean(1), weights=weights)
        return [f"{POISSON_DEVIANCE.label} {deviance:.6g} on {rows_description}", *lines]

    def certify(self, dataset: Dataset, options: CertifyOptions) -> Certificate:
        """Compute the Lipschitz bounds of log μ."""
        content = certify_network(self.network, dataset, options)[0].content
        remark = (
            f"These bounds are for the {_BOUNDED_OUTPUT}: an input change of ε multiplies the "
            "prediction by at most exp(bound·ε)."
        )
        return Certificate(content | {"output": _BOUNDED_OUTPUT}, remark=remark)

    @classmethod
    def describe_bounds(cls, metrics: dict[str, float], norm: str) -> dict[str, str]:
        return describe_bound_interval(metrics, f"ℓ1, scaled inputs, {_BOUNDED_OUTPUT}")
