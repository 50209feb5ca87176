"""The certificate of a denoiser: its ℓ2 Lipschitz constant at every image size."""

import math

from torch import Tensor

from dsn_cli.errors import DsnError
from dsn_cli.lipschitz.bounds import denoiser
from dsn_cli.networks.network import Scaling
from dsn_cli.splines.shrinkage.block import Denoiser
from dsn_cli.tasks.certificate import FORMAT, Certificate, CertifyOptions


def certify_denoiser(
    body: Denoiser, input_scaling: Scaling, patches: Tensor, options: CertifyOptions
) -> Certificate:
    """Return the proven upper bound of `body` and the largest slope found by search.

    Args:
        body: the denoiser, in units of the noise level.
        input_scaling: converts the witness to the data's units.
        patches: (count, channels, height, width) scaled starting points of the search.
        options: `norm` must be "l2"; `quick` shortens the search.
    """
    if options.norm != "l2":
        raise DsnError("A denoiser's constant is proven in ℓ2 only. Use --norm l2.")
    upper = denoiser.bound_denoiser_constant(body)
    lower, point, direction = denoiser.search_max_slope(body, patches, 3 if options.quick else 20)
    layers = [
        {
            "name": f"block {number}",
            "factor": denoiser.bound_block_constant(block),
            "filter_norm": denoiser.bound_filter_norm(block),
            "slopes": denoiser.compute_activation_slope_range(block),
        }
        for number, block in enumerate(body, 1)
    ]
    theta = body.averaged if upper <= 1 else None
    content = {
        "format": FORMAT,
        "norm": options.norm,
        "upper": upper,
        "lower": lower,
        "bounds": {"shrinkage": upper},
        "bounds_log10": {"shrinkage": math.log10(upper)},
        "averaged": theta,
        "layers": layers,
        "witness": {
            "input": input_scaling.denormalize(point).tolist(),
            "direction": direction.tolist(),
        },
    }
    averaged_remark = f", and it is {theta:g}-averaged" if theta else ""
    return Certificate(content, remark=f"This holds at every image size{averaged_remark}.")
