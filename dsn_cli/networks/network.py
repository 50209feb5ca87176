"""A network together with its data scaling, which maps raw inputs to raw outputs."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from dsn_cli.errors import DsnError
from dsn_cli.networks.residual_model import ResidualModel
from dsn_cli.networks.table_schema import Column, TableSchema

DIRECTION_SIGNS = {"increasing": 1, "decreasing": -1}  # by the values of `Interface.monotone`


@dataclass(frozen=True)
class Interface:
    """A description of a network's inputs and outputs, which is stored with the model."""

    input_shape: tuple[int, ...]  # (features,), or (channels, *spatial sizes)
    outputs: int  # the number of outputs
    classes: list[str] | None = None  # None for regression
    features: list[str] | None = None  # a name for each input of a table
    targets: list[str] | None = None  # a name for each regression target
    encoding: dict[str, Any] = field(default_factory=dict)  # how `data` encodes a file as inputs
    task: str = "regression"  # a name for `tasks.get_task_class`
    logit_scales: list[float] | None = None  # of each class; see `tasks.calibration`
    link: str = "identity"  # with "log", the network returns the exponential of its linear output
    input_ranges: dict[str, list[float]] | None = None  # [min, max] in training, by numeric column
    # "increasing" or "decreasing" by column name: for each target, or for logit 1 − logit 0.
    monotone: dict[str, str] | None = None

    def get_columns(self) -> list[Column]:
        """Return the records of a table's source columns, in the order of the inputs."""
        return TableSchema.from_dict(self.encoding, self.features).columns

    def get_numeric_mask(self) -> list[bool]:
        """Return whether each input of a table is numeric, and not a category or an indicator."""
        return [flag for column in self.get_columns() for flag in column.get_numeric_mask()]

    @property
    def takes_any_size(self) -> bool:
        """Whether the network maps images of any size to images with `outputs` channels."""
        return self.task == "denoising"


class Scaling(nn.Module):
    """An affine map with `offset` and `scale`, each of shape (features,) or (1,).

    Both are float64, because data can be far from 0 relative to its standard deviation.
    """

    offset: Tensor
    scale: Tensor

    def __init__(self, offset: Any = (0.0,), scale: Any = (1.0,)) -> None:
        super().__init__()
        self.register_buffer("offset", torch.as_tensor(offset, dtype=torch.float64).clone())
        self.register_buffer("scale", torch.as_tensor(scale, dtype=torch.float64).clone())

    def normalize(self, raw: Tensor) -> Tensor:
        """Return (raw − offset)/scale."""
        return (raw - self.offset) / self.scale

    def denormalize(self, scaled: Tensor) -> Tensor:
        """Return scaled·scale + offset."""
        return scaled * self.scale + self.offset


class Network(nn.Module):
    """A `body` between an input and an output scaling. Only `body` is trained and penalized.

    Attributes:
        background: (rows, inputs) scaled synthetic rows that explanations compare with, or None.
        residual_model: the calibration of a regression's prediction intervals, or None.
    """

    background: Tensor | None = None
    residual_model: ResidualModel | None = None

    def __init__(
        self,
        body: nn.Module,
        interface: Interface,
        input_scaling: Scaling,
        output_scaling: Scaling,
    ) -> None:
        super().__init__()
        self.input_scaling, self.body, self.output_scaling = input_scaling, body, output_scaling
        self.interface = interface

    def forward(self, x: Tensor) -> Tensor:
        """Return logits, or values in the targets' units, of shape (batch, outputs).

        Args:
            x: raw inputs (batch, *input_shape). Images may be flattened, and single-channel images
                may omit the channel axis.

        Raises:
            DsnError: if the shape of `x` does not match `interface.input_shape`.
        """
        shape = self.interface.input_shape
        if (
            x.dim() < 2
            or x.shape[1:].numel() != torch.Size(shape).numel()
            or (x.dim() == len(shape) + 1 > 2 and x.shape[1:] != shape and shape[0] > 1)
        ):
            raise DsnError(f"The network takes a batch of {shape}, got shape {tuple(x.shape)}.")
        body_dtype = next(self.body.parameters()).dtype
        scaled = self.input_scaling.normalize(x.reshape(-1, *shape)).to(body_dtype)
        y = self.output_scaling.denormalize(self.body(scaled))
        if self.interface.link == "log":
            y = y.exp()
        return y.to(x.dtype if x.is_floating_point() else body_dtype)


class ImageNetwork(Network):
    """A denoiser, whose scaling is its noise level. It has the Lipschitz constant of `body`."""

    def forward(
        self, x: Tensor, sigma: float | Tensor | None = None, *args: Any, **kwargs: Any
    ) -> Tensor:
        """Denoise images of shape (batch, channels, height, width).

        Args:
            x: the noisy images.
            sigma: the noise's standard deviation in the unit of `x`, one for all images or one
                for each. None is the training level, and 0 returns `x` unchanged.
            args, kwargs: ignored; deepinv passes options that only other denoisers use.
        """
        channels, body_dtype = self.interface.outputs, next(self.body.parameters()).dtype
        has_valid_channels = x.dim() == 4 and (channels == 1 or x.shape[1] in (1, channels))
        if not (has_valid_channels and x.is_floating_point() and x.numel()):
            raise DsnError(
                f"The denoiser takes floats of shape (batch, {channels}, height, width), "
                f"got {x.dtype} of shape {tuple(x.shape)}."
            )
        sigma = self.input_scaling.scale if sigma is None else sigma
        noise = self._handle_sigma(sigma, len(x), x.dim(), x.device, body_dtype)
        is_noise_free = noise.square() == 0  # also where x/sigma could overflow
        noise = noise.masked_fill(is_noise_free, 1)
        scaled = x.to(body_dtype) / noise
        if x.shape[1] < channels:  # embed grayscale as a color image of the same norm
            y = self.body(scaled.expand(-1, channels, -1, -1) / channels**0.5)
            y = y.sum(1, keepdim=True) / channels**0.5
        else:  # a grayscale denoiser processes each channel separately
            y = self.body(scaled.reshape(-1, channels, *x.shape[2:])).reshape(x.shape)
        return torch.where(is_noise_free, x, (y * noise).to(x.dtype)).contiguous()

    @staticmethod
    def _handle_sigma(
        sigma: Any, batch_size: int, ndim: int, device: torch.device, dtype: torch.dtype
    ) -> Tensor:
        """Return `sigma` with shape (1 or batch_size, 1, …). deepinv's wrappers call this name."""
        noise = torch.as_tensor(sigma, dtype=dtype, device=device)
        if noise.numel() not in (1, batch_size) or not (noise.isfinite() & (noise >= 0)).all():
            raise DsnError(
                f"sigma must be finite and non-negative, a scalar or one per image, got {sigma}."
            )
        return noise.reshape(-1, *[1] * (ndim - 1))


def wrap_body(body: nn.Module, interface: Interface, *scalings: Scaling) -> Network:
    """Return the network for `body`. `scalings` are the input and the output scaling."""
    return (ImageNetwork if interface.takes_any_size else Network)(body, interface, *scalings)
