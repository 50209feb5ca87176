"""The settings of regularization, optimization, tracking and hyperparameter search."""

import os
from typing import Annotated, Literal

from pydantic import Field, NonNegativeFloat, PositiveFloat

from dsn_cli.config.section import (
    Auto,
    Count,
    Fraction,
    Index,
    Section,
    Text,
    declare_internal_key,
    declare_key,
)

MAX_ITERATIONS = 10**9


class RegConfig(Section):
    """The regularization terms of the objective (eq. 17)."""

    lam: NonNegativeFloat | Auto = declare_key(
        1e-4,
        "λ: weight of the BV² norms; higher gives fewer knots and a smaller bound",
        table="auto",
        alias="lambda",
    )
    mu: NonNegativeFloat = declare_key(
        0.0, "μ: weight of R(w); higher concentrates each neuron on fewer inputs"
    )
    weight_norm: Literal["l2", "l1"] = declare_key("l2", "R(w): l2 for ‖w‖₂², or l1 for ‖w‖₁")


class KnotsConfig(Section):
    """The schedule and tolerance of knot moves."""

    rounds: int = declare_key(
        16,
        "rounds of removing, merging and inserting knots; 0 disables them",
        table=4,
        ge=0,
        le=10**6,
    )
    tolerance: NonNegativeFloat = declare_key(
        0.003, "a knot is removed if that raises eq. 17 by at most this times λ"
    )


class TrainConfig(Section):
    """The optimizer, the learning rate schedule, the loss and checkpointing."""

    epochs: Annotated[int, Field(gt=0, le=MAX_ITERATIONS)] | Auto = declare_key(
        50, "passes over the training split", table="auto"
    )
    batch_size: Count | Auto = declare_key(64, "maximum number of rows in a step", table="auto")
    # Whether each epoch repeats a few rows, so that all batches have the same size.
    fill_batches: bool = declare_internal_key(True)
    lr: PositiveFloat = declare_key(5e-3, "peak learning rate", table=0.015)
    spline_lr_scale: NonNegativeFloat = declare_key(
        1.0, "learning rate of the splines, as a multiple of train.lr", table=0.6
    )
    optimizer: Literal["adam", "sgd", "soap"] = declare_key(
        "adam", "adam, sgd with momentum 0.9, or soap: Adam in rotated coordinates", table="soap"
    )
    schedule: Literal["cosine", "linear", "constant"] = declare_key(
        "cosine", "learning rate decay: cosine, linear or constant", table="linear"
    )
    warmup: Fraction = declare_key(
        0.02, "fraction of the steps over which the learning rate rises", table=0.05
    )
    weight_decay: NonNegativeFloat | Auto = declare_key(
        0.0, "as in AdamW; it does not apply to the splines", table="auto"
    )
    loss: Literal["auto", "poisson"] = declare_key(
        "auto", "auto, or poisson for counts and other non-negative targets"
    )
    limit_targets: bool = declare_key(False, "clip outlying target values in the training loss")
    class_weights: Literal["balanced"] | list[PositiveFloat] | None = declare_key(
        None, "balanced, or a weight for each class as [1,5]; null is uniform"
    )
    start_from: Text | None = declare_key(
        None, "run whose network and scaling this one starts from"
    )
    finish: int = declare_key(
        0,
        "full-batch L-BFGS iterations after the last epoch, for small problems",
        ge=0,
        le=MAX_ITERATIONS,
    )
    log_every: Count | Auto = declare_key(
        1, "epochs between evaluations; the last is always evaluated", table="auto"
    )
    checkpoint_seconds: NonNegativeFloat = declare_key(5.0, "seconds between checkpoints")


class TrackingConfig(Section):
    """What a run logs to MLflow and plots."""

    experiment: Annotated[Text, Field(min_length=1)] = Field(
        default_factory=lambda: os.environ.get("MLFLOW_EXPERIMENT_NAME", "dsn"),
        description="MLflow experiment; MLFLOW_EXPERIMENT_NAME sets the default",
    )
    max_neurons: Index = declare_key(512, "number of neurons that get a knot series in MLflow")
    plots: bool = declare_key(True, "save each run's plots")


class SearchConfig(Section):
    """The hyperparameter search. `trials=None` selects a grid sweep instead."""

    trials: Annotated[int, Field(ge=1, le=1000)] | None = declare_key(
        None, "search the swept values with this many trials, instead of a grid"
    )
    aims: Literal["score", "score_and_bound"] = declare_key(
        "score", "objectives: the validation score, or score_and_bound"
    )
