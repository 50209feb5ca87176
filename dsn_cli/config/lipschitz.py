"""The `lipschitz` section, which configures a guaranteed Lipschitz constant."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from dsn_cli.config.section import Fraction, Section, declare_key


class LipschitzConfig(Section):
    """The Lipschitz constraint, and the margin loss of a constrained classifier."""

    max: PositiveFloat | None = declare_key(
        None, "guaranteed Lipschitz constant, in the data's units; null is unconstrained"
    )
    norm: Literal["l1", "l2"] = declare_key("l2", "norm of the constant: l2 or l1")
    units: Literal["raw", "scaled"] = declare_key(
        "scaled", "scaled limits the gain of columns in large units; raw does not"
    )
    margin: NonNegativeFloat = declare_key(0.2, "target radius of a classifier's margin loss")
    temperature: PositiveFloat = declare_key(0.15, "temperature of the margin loss")
    saturation: Fraction = declare_key(
        0.0, "above 0, the margin loss saturates on samples far from the margin"
    )
    radius: NonNegativeFloat | None = declare_key(
        None, "radius of the logged certified accuracy; null is 0.2 in scaled units"
    )
