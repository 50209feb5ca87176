"""The layers of an ensemble whose members are computed together, as one network.

An activation has shape (batch, members·width), and the features of each member are adjacent. Its
memory is feature-major, with the strides (1, batch); see `kernels.feature_major`.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx, nn


class MemberLinear(nn.Module):
    """A linear layer for each member: together, one layer with a block-diagonal matrix.

    Args:
        linears: each member's initial layer. All have a bias and the same shape.

    Attributes:
        weight: (members·outputs, inputs), the stacked blocks, as in a grouped convolution.
        bias: (members·outputs,).
        in_features, out_features: the totals over all members.
    """

    def __init__(self, linears: Sequence[nn.Linear]) -> None:
        super().__init__()
        self.members = len(linears)
        self.weight = nn.Parameter(torch.cat([linear.weight.detach() for linear in linears]))
        self.bias = nn.Parameter(torch.cat([linear.bias.detach() for linear in linears]))
        self.in_features, self.out_features = self.members * self.weight.shape[1], len(self.weight)

    def forward(self, x: Tensor) -> Tensor:
        return apply_member_linear(x, self.weight, self.bias, self.members)

    def extra_repr(self) -> str:
        return f"{self.in_features}, {self.out_features}, members={self.members}"


def apply_member_linear(x: Tensor, weight: Tensor, bias: Tensor | None, members: int) -> Tensor:
    """Return the output of a `MemberLinear` with these parameters, as (batch, members·outputs)."""
    blocks, inputs = weight.unflatten(0, (members, -1)), x.T.unflatten(0, (members, -1))
    if bias is None:
        return torch.bmm(blocks, inputs).flatten(0, 1).T
    return torch.baddbmm(bias.view(members, -1, 1), blocks, inputs).flatten(0, 1).T


class MemberDropout(nn.Dropout):
    """Dropout with one mask for all members, whose neurons are unrelated to each other."""

    def __init__(self, p: float, members: int) -> None:
        super().__init__(p)
        self.members = members

    def forward(self, input: Tensor) -> Tensor:
        if not self.training or isinstance(input, fx.Proxy):
            return super().forward(input)
        x = input.T.unflatten(0, (self.members, -1))
        return (x * self.sample_mask(x[0])).flatten(0, 1).T

    def sample_mask(self, template: Tensor) -> Tensor:
        """Return the factors for one member's activations, which are like `template`."""
        # torch's CPU generator is slow, so each 64-bit number serves four values.
        size = template.numel()
        bits = template.new_empty(size // 4 + 1, dtype=torch.int64).random_(-(2**63), None)
        drop_count = min(round(self.p * 2**16), 2**16 - 1)
        is_retained = bits.view(torch.int16)[:size].view(template.shape) >= drop_count - 2**15
        return is_retained.to(template.dtype).mul_(2**16 / (2**16 - drop_count))


class MemberAverage(nn.Module):
    """Maps (batch, members·outputs) to (batch, outputs): the members' mean, times `scale`.

    It is neither trained nor penalized.

    Attributes:
        scale: (outputs,), positive factors, such as a classifier's inverse temperature.
    """

    scale: Tensor

    def __init__(self, members: int, outputs: int) -> None:
        super().__init__()
        self.members = members
        self.register_buffer("scale", torch.ones(outputs))

    def forward(self, x: Tensor) -> Tensor:
        return x.unflatten(1, (self.members, -1)).mean(1) * self.scale

    def compute_matrix(self) -> Tensor:
        """Return the equivalent matrix, (outputs, members·outputs), in float64 on the CPU."""
        return (self.scale.cpu().double() / self.members).diag().repeat(1, self.members)

    def extra_repr(self) -> str:
        return f"members={self.members}, outputs={len(self.scale)}"


def get_member_average(body: nn.Module) -> MemberAverage | None:
    """Return the last layer of `body` if it is an ensemble, and None otherwise."""
    last_module = [None, *body.children()][-1]
    return last_module if isinstance(last_module, MemberAverage) else None


def split_ensemble(body: nn.Module) -> tuple[nn.Module, MemberAverage | None]:
    """Return the layers that compute all members' outputs, and the average; or `body` and None."""
    if isinstance(body, nn.Sequential) and (average := get_member_average(body)):
        return body[:-1], average
    return body, None
