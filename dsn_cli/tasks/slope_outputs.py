"""The outputs whose slopes a table's certificate gives: targets, their logarithms, or log-odds."""

import torch
from torch import Tensor

from dsn_cli.lipschitz.slopes.arithmetic import Interval, multiply_intervals, round_outward
from dsn_cli.networks.network import Interface
from dsn_cli.tasks.calibration import calibrate_logits

_MAX_LISTED_CLASSES = 12  # more classes share one range


class LinearOutputs:
    """The network's outputs themselves, before a log link.

    Attributes:
        names: a name for each of the Q outputs.
        objectives: (R, network outputs), the linear combinations that `combine_ranges` needs.
    """

    def __init__(self, interface: Interface) -> None:
        self.names = interface.targets or [f"output {i + 1}" for i in range(interface.outputs)]
        if interface.task == "wasserstein":
            self.names = ["the critic"]
        if interface.link == "log":
            self.names = [f"the logarithm of {name}" for name in self.names]
        self.objectives = torch.eye(interface.outputs, dtype=torch.float64)

    def select_values(self, outputs: Tensor, indices: Tensor) -> Tensor:
        """Return each row's output at its entry of `indices`, from the network's `outputs`."""
        return outputs.gather(1, indices[:, None])[:, 0]

    def combine_ranges(self, slopes: Interval) -> Interval:
        """Return the slope ranges (Q,) of the outputs, from those (R,) of the objectives."""
        return slopes


def _compute_log_odds(outputs: Tensor, scales: list[float] | None, codes: Tensor) -> Tensor:
    """Return the calibrated log-odds (rows,) of the class `codes` (rows,) against all others."""
    logits, codes = calibrate_logits(outputs, scales), codes[:, None]
    return logits.gather(1, codes)[:, 0] - logits.scatter(1, codes, -torch.inf).logsumexp(1)


class LogOdds(LinearOutputs):
    """log(p/(1 − p)) for the predicted probability p of each class; of the second, if two."""

    def __init__(self, interface: Interface) -> None:
        classes, self._scales = interface.classes or [], interface.logit_scales
        self._class_count, self._first_class = len(classes), int(len(classes) == 2)
        self.names = [f"the log-odds of {name!r}" for name in classes[self._first_class :]]
        logits = torch.eye(len(classes), dtype=torch.float64)
        self.objectives = (logits[:, None] - logits).flatten(0, 1)

    def select_values(self, outputs: Tensor, indices: Tensor) -> Tensor:
        return _compute_log_odds(outputs, self._scales, indices + self._first_class)

    def combine_ranges(self, slopes: Interval) -> Interval:
        """A class's slope is a convex combination of those of its logit minus each other logit."""
        pairs = slopes.transform(lambda values: values.view(self._class_count, -1))
        ranges = Interval(-self._bound_slopes(pairs.negate()), self._bound_slopes(pairs))
        return ranges.transform(lambda values: values[self._first_class :])

    def _bound_slopes(self, pairs: Interval) -> Tensor:
        """Return each class's upper bound, from the slopes of z_c − z_j at index (c, j)."""
        if self._scales is None:
            return pairs.high.clone().fill_diagonal_(-torch.inf).amax(1)
        # Where z_m is the largest logit, the calibrated logits of c and j differ by
        # s_c·(z_c − z_m) + s_j·(z_m − z_j). Take the maximum over m and over j ≠ c.
        scales = round_outward(pairs.high.new_tensor(self._scales))
        first_terms = multiply_intervals(pairs, scales.transform(lambda x: x[:, None])).high
        largest, indices = multiply_intervals(pairs, scales).high.topk(2)
        is_excluded = indices[:, 0] == torch.arange(self._class_count)[:, None]
        second_terms = torch.where(is_excluded, largest[:, 1], largest[:, 0])
        return round_outward(first_terms + second_terms).high.amax(1)


class SharedLogOdds(LinearOutputs):
    """One range for the log-odds of all classes. The search follows the predicted class."""

    def __init__(self, interface: Interface) -> None:
        super().__init__(interface)
        self.names, self._scales = ["the log-odds of any class"], interface.logit_scales

    def select_values(self, outputs: Tensor, indices: Tensor) -> Tensor:
        return _compute_log_odds(outputs, self._scales, outputs.argmax(1))

    def combine_ranges(self, slopes: Interval) -> Interval:
        """Bound every difference of two logits. Two calibrated logits differ by two such terms."""
        gain = 1 if self._scales is None else 2 * max(map(abs, self._scales))
        bound = gain * (slopes.high.amax(0, keepdim=True) - slopes.low.amin())
        return round_outward(-bound, bound)


def create_slope_outputs(interface: Interface) -> LinearOutputs:
    """Return the log-odds for a classifier, and otherwise the network's linear outputs."""
    if interface.task != "classification":
        return LinearOutputs(interface)
    return (LogOdds if interface.outputs <= _MAX_LISTED_CLASSES else SharedLogOdds)(interface)
