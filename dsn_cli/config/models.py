"""Each model's settings, capabilities and requirements. `networks/models/NAME.py` builds it."""

from typing import Annotated, Any, ClassVar, Literal, Self, get_args

from pydantic import ConfigDict, Field, model_validator

from dsn_cli.config.data import DataConfig
from dsn_cli.config.lipschitz import LipschitzConfig
from dsn_cli.config.section import (
    Auto,
    Count,
    Fraction,
    Names,
    Section,
    declare_internal_key,
    declare_key,
)
from dsn_cli.config.training import TrainConfig

MAX_LAYERS, MAX_MEMBERS = 2000, 64
Widths = Annotated[list[Count], Field(max_length=MAX_LAYERS)]

ACTIVATIONS = {
    "spline": "a learned spline on every neuron, those of the output layer included",
    "relu": "baseline: ReLU, with a linear output layer",
    "leaky_relu": "baseline: leaky ReLU, with a linear output layer",
    "prelu": "baseline: a learned negative slope for each neuron",
    "abs": "baseline under a Lipschitz constant: |x|, with a linear output layer",
    "groupsort": "baseline under a Lipschitz constant: sorts pairs of neurons",
}


class ActivationConfig(Section):
    """The activation function, and the size and initialization of splines."""

    name: Literal["spline", "relu", "leaky_relu", "prelu", "abs", "groupsort"] = declare_key(
        "spline", "the activation function"
    )
    max_knots: int = declare_key(8, "maximum number of knots in each spline", ge=1, le=1024)
    init: Literal["relu", "leaky_relu", "abs", "identity"] = declare_key(
        "abs", "initial hidden splines: relu, leaky_relu, abs or identity", table="relu"
    )
    negative_slope: float = declare_key(0.01, "slope of leaky_relu below 0")


class BaseModelConfig(Section):
    """Base class of the `model` section. Other modules branch on its capabilities, not its name.

    Attributes:
        description: The model's text in `dsn train --help`.
        is_fully_connected: Whether `recipe=auto` can select the table recipe.
        keeps_shape: Whether a sample keeps its shape, such as (channels, length), unflattened.
        is_denoiser: Whether the model is trained on `data=photos`.
        is_user_code: Whether building the model runs the user's code, which requires trust.
        prefers_channels_last: Whether training should use the channels-last memory format.
        recomputes_splines: Whether the backward pass recomputes spline outputs to save memory.
    """

    description: ClassVar[str]
    is_fully_connected: ClassVar[bool] = False
    keeps_shape: ClassVar[bool] = True
    is_denoiser: ClassVar[bool] = False
    is_user_code: ClassVar[bool] = False
    prefers_channels_last: ClassVar[bool] = False
    recomputes_splines: ClassVar[bool] = False

    @property
    def has_input_splines(self) -> bool:
        """Whether the model applies splines to the input columns."""
        return False

    @property
    def is_additive(self) -> bool:
        """Whether each output is a bias plus one input spline for each column."""
        return False

    @property
    def member_count(self) -> int:
        """The number of networks in the model's ensemble; 1 is a single network."""
        return 1

    @classmethod
    def get_default_overrides(cls, activation_name: str) -> dict[str, Any]:
        """Return the defaults that this model changes, by flat key."""
        return {}

    @classmethod
    def adapt_to_constraint(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Return the section's unvalidated `values` as they apply under `lipschitz.max`."""
        return values

    def get_monotone_columns(self) -> dict[str, list[str]]:
        """Return the names of the monotone columns, by "increasing" and "decreasing"."""
        return {}

    def check_data(self, data: DataConfig) -> None:
        """Raise a ValueError unless the model can learn from this source."""
        if self.is_denoiser != data.is_for_denoising:
            raise ValueError(
                "model=denoiser and data=photos require each other. Use experiment=denoiser"
            )

    def check_training(
        self, activation: ActivationConfig, lipschitz: LipschitzConfig, train: TrainConfig
    ) -> None:
        """Raise a ValueError unless the model can be trained with these settings."""
        if train.finish and (self.has_input_splines or train.weight_decay):
            raise ValueError("train.finish requires model.input_splines=false train.weight_decay=0")
        if self.member_count > 1 and (train.finish or activation.name == "groupsort"):
            setting = "train.finish" if train.finish else "activation=groupsort"
            raise ValueError(f"{setting} requires model.members=1, got {self.member_count}")
        if lipschitz.max is not None and train.finish:
            raise ValueError(f"lipschitz.max requires train.finish=0, got {train.finish}")
        if lipschitz.max is not None and abs(activation.negative_slope) > 1:
            raise ValueError(
                "lipschitz.max requires an activation.negative_slope from -1 to 1, "
                f"got {activation.negative_slope}"
            )


class BuiltInModelConfig(BaseModelConfig):
    """Base class of the built-in models."""

    @model_validator(mode="before")
    @classmethod
    def _drop_inapplicable_keys(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Drop the keys of other models, so that a preset can run with a different model."""
        ignored_keys = {"convs_per_stage", "kernel_size", "batch_norm", "pool", "depth"}
        ignored_keys -= cls.model_fields.keys()
        return {key: value for key, value in values.items() if key not in ignored_keys}


class MlpConfig(BuiltInModelConfig):
    """A multilayer perceptron, optionally with input splines."""

    description = "fully connected"
    is_fully_connected, keeps_shape = True, False

    name: Literal["mlp"] = "mlp"
    hidden: Widths = declare_key(
        [128],
        "widths of the hidden layers; [] is a single layer, or for a table an additive model",
        table=[64, 64],
    )
    increasing: Names = declare_key(
        [], "columns in which the prediction, or the second class's probability, never decreases"
    )
    decreasing: Names = declare_key([], "columns in which it never increases")
    input_splines: bool = declare_key(False, "splines on each of a table's columns", table=True)
    dropout: Fraction | Auto = declare_key(
        0.0, "dropout rate after each hidden layer", table="auto"
    )
    members: int = declare_key(
        1, "networks in the ensemble, whose outputs are averaged", table=8, ge=1, le=MAX_MEMBERS
    )
    # Whether `hidden=[]` sums the input splines, instead of feeding them to a trained layer.
    sums_columns: bool = declare_internal_key(False)

    @property
    def has_input_splines(self) -> bool:
        return self.input_splines

    @property
    def is_additive(self) -> bool:
        return self.sums_columns and self.input_splines and not self.hidden

    @property
    def member_count(self) -> int:
        return self.members

    @classmethod
    def get_default_overrides(cls, activation_name: str) -> dict[str, Any]:
        """Disable the input splines for a baseline activation, so that it has no splines."""
        return {} if activation_name == "spline" else {"model.input_splines": False}

    def get_monotone_columns(self) -> dict[str, list[str]]:
        return {"increasing": self.increasing, "decreasing": self.decreasing}

    def check_training(
        self, activation: ActivationConfig, lipschitz: LipschitzConfig, train: TrainConfig
    ) -> None:
        super().check_training(activation, lipschitz, train)
        if not (self.increasing or self.decreasing):
            return
        key = "model.increasing" if self.increasing else "model.decreasing"
        if train.finish:
            raise ValueError(f"{key} requires train.finish=0, got {train.finish}")
        if activation.name in ("abs", "groupsort"):
            raise ValueError(
                f"{key} requires activation=spline, relu, leaky_relu or prelu, "
                f"got {activation.name}"
            )
        if activation.negative_slope < 0:
            raise ValueError(
                f"{key} requires an activation.negative_slope of at least 0, "
                f"got {activation.negative_slope}"
            )


class ConvolutionalConfig(BuiltInModelConfig):
    """Base class of the convolutional models."""

    prefers_channels_last = True

    name: str
    hidden: Widths = declare_key([], "widths of the fully connected layers after the convolutions")

    @classmethod
    def get_default_overrides(cls, activation_name: str) -> dict[str, Any]:
        return {"activation.init": "relu"}


class CnnConfig(ConvolutionalConfig):
    """A convolutional network whose stages each halve the resolution."""

    description = "stages of convolutions, each of which halves the height and the width"

    name: Literal["cnn"] = "cnn"
    channels: Widths = declare_key([16, 32], "channels of each stage")
    convs_per_stage: Count = declare_key(1, "convolutions in a stage")
    kernel_size: int = declare_key(3, "side of the kernels", ge=1, le=15)
    batch_norm: bool | Literal["centre"] = declare_key(
        True, "normalize after each convolution; centre only subtracts the mean"
    )
    pool: Literal["max", "avg", "stride"] = declare_key(
        "max", "max or avg over 2 × 2, or stride for a last convolution of stride 2"
    )

    @model_validator(mode="after")
    def _check_layer_count(self) -> Self:
        layer_count = len(self.channels) * self.convs_per_stage + len(self.hidden)
        if layer_count > MAX_LAYERS:
            raise ValueError(
                f"{layer_count:,} layers exceed the limit of {MAX_LAYERS:,}. "
                "Lower model.convs_per_stage, or shorten model.channels"
            )
        return self

    @classmethod
    def adapt_to_constraint(cls, values: dict[str, Any]) -> dict[str, Any]:
        """Replace batch normalization with centering, which has a Lipschitz constant of 1."""
        if values["batch_norm"] in (True, "true"):
            return values | {"batch_norm": "centre"}
        return values


class ResnetConfig(ConvolutionalConfig):
    """A residual network with three stages and `depth` layers."""

    description = "He et al.'s residual network for CIFAR"
    recomputes_splines = True

    name: Literal["resnet"] = "resnet"
    channels: Widths = declare_key([16, 32, 64], "channels of the three stages")
    depth: int = declare_key(20, "6n + 2 layers, such as 20 or 32", gt=0, le=MAX_LAYERS)

    @model_validator(mode="after")
    def _check_architecture(self) -> Self:
        if self.depth < 8 or self.depth % 6 != 2:
            raise ValueError(f"model.depth must be 6n + 2, such as 20 or 32, got {self.depth}")
        if len(self.channels) != 3:
            raise ValueError(
                "model.channels must list three stages, such as [16,32,64], "
                f"got {len(self.channels)}"
            )
        return self

    def check_training(
        self, activation: ActivationConfig, lipschitz: LipschitzConfig, train: TrainConfig
    ) -> None:
        if lipschitz.max is not None:
            raise ValueError("lipschitz.max requires model=mlp, cnn or custom")
        super().check_training(activation, lipschitz, train)


class DenoiserConfig(BuiltInModelConfig):
    """A nonexpansive denoiser: a sequence of shrinkage blocks."""

    description = "shrinkage blocks with a Lipschitz constant of 1; requires data=photos"
    is_denoiser = True

    name: Literal["denoiser"] = "denoiser"
    blocks: int = declare_key(8, "number of blocks", ge=1, le=64)
    filters: int = declare_key(
        32, "filters in a block, a multiple of 8; four share a spline", ge=8, le=512, multiple_of=8
    )
    filter_size: int = declare_key(11, "side of the filters in pixels, an odd number", ge=3, le=31)
    averaged: Annotated[float, Field(gt=0, lt=1)] | None = declare_key(
        None, "θ below 1, such as 0.9, gives (1 − θ)·x + θ·N(x), for forward-backward"
    )

    def check_training(
        self, activation: ActivationConfig, lipschitz: LipschitzConfig, train: TrainConfig
    ) -> None:
        if lipschitz.max is not None:
            raise ValueError("a denoiser's Lipschitz constant is always 1. Remove lipschitz.max")
        if train.loss != "auto":
            raise ValueError(f"a denoiser has a fixed loss. Remove train.loss={train.loss}")
        if abs(activation.negative_slope) > 1:
            raise ValueError(
                "model=denoiser requires an activation.negative_slope from -1 to 1, "
                f"got {activation.negative_slope}"
            )
        super().check_training(activation, lipschitz, train)


class CustomModelConfig(BaseModelConfig):
    """A network built by the user's function `_target_`, which receives all extra keys."""

    model_config = ConfigDict(extra="allow")
    description = "a custom network; +model.width=8 passes width=8 to your function"
    is_user_code = True

    name: Literal["custom"] = "custom"
    target: str = declare_key(
        None,
        "such as mine.build: build(input_shape, outputs) returns an nn.Module",
        alias="_target_",
    )

    @model_validator(mode="before")
    @classmethod
    def _check_function_name(cls, values: dict[str, Any]) -> dict[str, Any]:
        components = str(values.get("_target_")).split(".")
        if len(components) < 2 or not all(component.isidentifier() for component in components):
            raise ValueError("set model._target_=mine.build for the function build in mine.py")
        return values

    def check_training(
        self, activation: ActivationConfig, lipschitz: LipschitzConfig, train: TrainConfig
    ) -> None:
        if activation.name != "spline":
            raise ValueError(
                f"model=custom creates its own activations. Remove activation={activation.name}"
            )
        super().check_training(activation, lipschitz, train)


_AnyModelConfig = MlpConfig | CnnConfig | ResnetConfig | DenoiserConfig | CustomModelConfig
ModelConfig = Annotated[_AnyModelConfig, Field(discriminator="name")]
MODELS: dict[str, type[BaseModelConfig]] = {
    model.model_fields["name"].default: model for model in get_args(_AnyModelConfig)
}
