"""The stored model of a regression's residuals, from which prediction intervals are computed."""

from dataclasses import dataclass

import torch
from torch import Tensor

_BLOCK_VALUES = 2**20


def compute_ramps(features: Tensor, indices: Tensor, breakpoints: Tensor) -> Tensor:
    """Return (rows, ramps) basis functions that rise linearly from 0 to 1, and are otherwise flat.

    Args:
        features: (rows, features).
        indices: (ramps,) the feature of each ramp.
        breakpoints: (2, ramps) the feature values at which each ramp starts and ends.
    """
    start, end = breakpoints
    return features.index_select(1, indices).sub_(start).div_(end - start).clamp_(0, 1)


@dataclass(frozen=True)
class ResidualModel:
    """The scale σ of each target's residual, and the distribution of the score |residual|/σ.

    log σ is a sum of linear splines of the features, which are the predictions in the targets'
    units followed by a table's scaled inputs. All tensors are on the CPU; the floats are float64.

    Attributes:
        indices, breakpoints: the basis of the splines, as for `compute_ramps`.
        coefficients: (1 + ramps, targets), the intercept of log σ and each ramp's coefficient.
        scores: (targets, quantiles) conformal quantiles of the score, in ascending order.
        levels: (targets, quantiles) the coverage of each quantile, in (0, 1).
    """

    indices: Tensor
    breakpoints: Tensor
    coefficients: Tensor
    scores: Tensor
    levels: Tensor

    @property
    def max_level(self) -> float:
        """The highest coverage that the held-out rows support for every target."""
        return self.levels[:, -1].min().item()

    def compute_scales(self, features: Tensor) -> Tensor:
        """Return σ (rows, targets) for `features` (rows, features)."""
        intercept, slopes = self.coefficients[0], self.coefficients[1:]
        log_scales = [
            intercept + compute_ramps(block, self.indices, self.breakpoints) @ slopes
            for block in features.split(_BLOCK_VALUES // len(self.coefficients))
        ]
        return torch.cat(log_scales).exp()

    def compute_half_widths(self, features: Tensor, level: float) -> Tensor:
        """Return the intervals' half-widths (rows, targets), for a `level` up to `max_level`."""
        ranks = (self.levels < level).sum(1, keepdim=True)
        return self.compute_scales(features) * self.scores.gather(1, ranks).T
