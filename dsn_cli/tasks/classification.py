"""Single-label classification."""

import math
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cross_entropy, pad

from dsn_cli.config import Config
from dsn_cli.data.messages import format_count
from dsn_cli.data.splits import Dataset, Split
from dsn_cli.errors import DsnError
from dsn_cli.networks.network import Scaling
from dsn_cli.optim.knots.probe import LossFunction
from dsn_cli.tasks.calibration import calibrate_logits, fit_inverse_temperature, fit_logit_scales
from dsn_cli.tasks.certificate import Certificate, CertifyOptions, certify_classifier
from dsn_cli.tasks.held_out import HeldOut
from dsn_cli.tasks.prediction_columns import build_probability_columns
from dsn_cli.tasks.row_task import ScalingContext
from dsn_cli.tasks.scores import ACCURACY, AUC, BALANCED_ACCURACY, CERTIFIED, Score
from dsn_cli.tasks.supervised import SupervisedTask
from dsn_cli.tasks.weighting import compute_mean, create_mean_loss

# |Δ(f_i − f_j)| ≤ √2·‖Δf‖₂, and ≤ ‖Δf‖₁.
_PAIR_GAINS = {"l2": math.sqrt(2), "l1": 1.0}


class Classification(SupervisedTask):
    """Predicts one class per sample from the network's logits."""

    output_description = "logits"
    has_discrete_outputs = True

    @classmethod
    def fit_output_scaling(cls, context: ScalingContext) -> Scaling:
        """With `lipschitz.units=scaled`, move the constant into the scaling of the logits."""
        lipschitz = context.config.lipschitz
        if lipschitz.max is None or lipschitz.units != "scaled":
            return Scaling()
        return Scaling(scale=[lipschitz.max * context.input_scaling.scale.min().item()])

    @property
    def classes(self) -> list[str]:
        """The class names, in the order of the logits."""
        return self.interface.classes or []

    def create_loss(self, config: Config, train: Split) -> LossFunction:
        """Return the cross-entropy, with a margin on the label's logit under `lipschitz.max`."""
        if config.train.class_weights is None and self.constraint is None:
            if train.weights is None:
                return cross_entropy
            return create_mean_loss(partial(cross_entropy, reduction="none"), train)
        class_weights = self._compute_class_weights(config, train)
        logit_margin, temperature, saturation = 0.0, 1.0, 0.0
        if self.constraint is not None:
            # The margin and the temperature are distances between scaled inputs.
            gain, lipschitz = self.constraint.gain, config.lipschitz
            logit_margin = lipschitz.margin * gain * _PAIR_GAINS[lipschitz.norm]
            temperature, saturation = lipschitz.temperature * gain, lipschitz.saturation

        def compute_row_loss(logits: Tensor, labels: Tensor) -> Tensor:
            margins = torch.zeros_like(logits).scatter_(1, labels[:, None], logit_margin)
            losses = cross_entropy((logits - margins) / temperature, labels, reduction="none")
            if saturation:
                losses = -torch.expm1(-saturation * losses) / saturation
            return losses if class_weights is None else losses * class_weights.to(logits)[labels]

        return create_mean_loss(compute_row_loss, train)

    def _compute_class_weights(self, config: Config, train: Split) -> Tensor | None:
        """Return class weights with a mean of 1 over `train`, so that λ keeps its scale."""
        if (requested := config.train.class_weights) is None:
            return None
        sample_weights = None if train.weights is None else train.weights.cpu().double()
        counts = train.targets.cpu().bincount(sample_weights, len(self.classes)).double()
        if requested != "balanced" and len(requested) != len(counts):
            raise DsnError(
                f"train.class_weights has {len(requested)} weights for {len(counts)} classes. "
                f"Give one per class, in the order {', '.join(self.classes[:20])}."
            )
        inverse_counts = 1 / counts.where(counts > 0, 1)
        weights = inverse_counts if requested == "balanced" else counts.new_tensor(requested)
        return weights * counts.sum() / (weights @ counts)

    def compute_scores(
        self, outputs: Tensor, targets: Tensor, weights: Tensor | None
    ) -> dict[Score, Any]:
        scores = {ACCURACY: compute_mean((outputs.argmax(1) == targets).double(), weights)}
        if (constraint := self.constraint) is not None:
            logits, labels = self.decode_outputs(outputs), targets[:, None]
            margins = logits.gather(1, labels)[:, 0] - logits.scatter(1, labels, -math.inf).amax(1)
            required_margin = constraint.radius * constraint.constant * _PAIR_GAINS[constraint.norm]
            scores[CERTIFIED] = compute_mean((margins > required_margin).double(), weights)
        return scores

    def fit_output_scale(self, out_of_fold: HeldOut, loss: LossFunction) -> float:
        """Return the inverse temperature; 1 under `lipschitz.max`, where `finalize` calibrates."""
        if self.constraint is not None:
            return 1.0
        return fit_inverse_temperature(out_of_fold.outputs, out_of_fold.get_loss_targets(), loss)

    def finalize(self, train: Split, held_out: HeldOut | None) -> dict[str, float]:
        """Under `lipschitz.max`, calibrate the probabilities, which the margin loss distorts."""
        metrics = super().finalize(train, held_out)
        if self.constraint is None:
            return metrics
        samples = held_out or self.predict_held_out(train)
        assert samples is not None
        logits = self.decode_outputs(samples.outputs)
        if logits.isfinite().all():
            scales = fit_logit_scales(logits, samples.targets, samples.weights)
            self.interface = self.network.interface = replace(self.interface, logit_scales=scales)
        return metrics | {"lipschitz/radius": self.constraint.radius}

    def certify(self, dataset: Dataset, options: CertifyOptions) -> Certificate:
        return certify_classifier(self.network, dataset, options)

    @classmethod
    def describe_bounds(cls, metrics: dict[str, float], norm: str) -> dict[str, str]:
        lines = super().describe_bounds(metrics, norm)
        if "lipschitz/radius" in metrics:
            lines["certified"] = f"at the radius {metrics['lipschitz/radius']:g} (lipschitz.radius)"
        return lines

    def _calibrate_logits(self, logits: Tensor) -> Tensor:
        return calibrate_logits(logits, self.interface.logit_scales)

    def compute_final_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None
    ) -> dict[Score, Any]:
        """Return balanced accuracy and one-vs-rest AUC, as means over the classes in `targets`."""
        from sklearn.metrics import recall_score, roc_auc_score

        if len(labels := np.unique(targets)) < 2:
            return {}
        logits = self._calibrate_logits(self.decode_outputs(torch.from_numpy(outputs)))
        if len(self.classes) == 2:
            auc = roc_auc_score(targets, logits[:, 1] - logits[:, 0], sample_weight=weights)
        else:  # logarithms preserve the order of probabilities that round to 0
            log_probabilities = logits.log_softmax(1)[:, labels]
            auc = roc_auc_score(
                targets[:, None] == labels, log_probabilities, sample_weight=weights
            )
        recall = recall_score(
            targets, outputs.argmax(1), labels=labels, average="macro", sample_weight=weights
        )
        return {BALANCED_ACCURACY: recall, AUC: auc}

    def compute_predictions(self, inputs: Tensor) -> Tensor:
        logits = self.decode_outputs(self.compute_outputs(inputs))
        return self._calibrate_logits(logits).softmax(1)

    def compute_explained_values(self, outputs: Tensor) -> Tensor:
        """Return each class's log-odds log(p/(1 − p)); of two classes, only the second's."""
        logits = self._calibrate_logits(self.decode_outputs(outputs))
        if len(self.classes) == 2:
            return logits.diff()
        padded = pad(logits, (1, 1), value=-math.inf)
        preceding, following = padded.logcumsumexp(1), padded.flip(1).logcumsumexp(1).flip(1)
        return logits - preceding[:, :-2].logaddexp(following[:, 2:])

    def select_explained_values(self, outputs: NDArray) -> NDArray:
        """Select the predicted class, or the only value that two classes have."""
        if len(self.classes) == 2:
            return np.zeros((len(outputs), 1), int)
        return outputs.argmax(1, keepdims=True)

    def get_prediction_labels(self) -> dict[int, str]:
        labels = [(code, f"probability of {name}") for code, name in enumerate(self.classes)]
        return dict(labels[1:] if len(labels) == 2 else labels)

    def compute_plot_values(self, outputs: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        return outputs.argmax(1), targets

    def build_prediction_columns(self, outputs: NDArray) -> dict[str, Any]:
        from dsn_cli.data.tables.output import create_text_column

        columns = build_probability_columns(outputs, self.classes, self.interface.logit_scales)
        return {"prediction": create_text_column(self.classes, outputs.argmax(1)), **columns}

    def describe_scores(
        self, outputs: NDArray, targets: NDArray, weights: NDArray | None, rows_description: str
    ) -> list[str]:
        accuracy = np.average(outputs.argmax(1) == targets, weights=weights)
        lines = [f"accuracy {accuracy:.2%} on {rows_description}"]
        if unknown_count := int((targets < 0).sum()):
            lines.append(
                "Counted as errors, because their class is not in the training data: "
                f"{format_count(unknown_count, 'row')}."
            )
        return lines
