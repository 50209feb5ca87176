"""Norm-preserving layers for networks with a Lipschitz constraint."""

import torch
from torch import Tensor, nn


class Absolute(nn.Module):
    """The activation |x|."""

    def forward(self, x: Tensor) -> Tensor:
        return x.abs()


class GroupSort(nn.Module):
    """Sorts each pair of channels (i, i + C//2) in descending order.

    If the channel count C is odd, the last channel is unchanged.
    """

    def forward(self, x: Tensor) -> Tensor:
        half = x.shape[1] // 2
        first, second, unpaired = x.split([half, half, x.shape[1] % 2], 1)
        gap = (second - first).relu()
        return torch.cat([first + gap, second - gap, unpaired], 1)


class Centring(nn.BatchNorm1d):
    """Batch normalization without scaling: x − mean + bias for each channel.

    `running_var` is unused. It remains in `state_dict`, so a loaded state can set it to any value.
    """

    def __init__(self, num_features: int) -> None:
        super().__init__(num_features)
        self.eps = 0.0
        self.register_parameter("weight", None)

    def forward(self, x: Tensor) -> Tensor:
        assert self.running_mean is not None and self.momentum is not None
        mean = x.mean([0, *range(2, x.dim())]) if self.training else self.running_mean
        if self.training:
            self.running_mean.lerp_(mean.detach().to(self.running_mean), self.momentum)
        return x + (self.bias - mean).view(-1, *[1] * (x.dim() - 2))
