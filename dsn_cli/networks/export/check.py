"""The comparison with the trained network that every export must pass before it is written."""

from collections.abc import Callable

import torch
from torch import Tensor

from dsn_cli.errors import DsnError
from dsn_cli.networks.export.module import takes_any_channel_count
from dsn_cli.networks.network import Network

TOLERANCE = 1e-4
_BATCH_SIZES = (1, 2, 61)
_IMAGE_SIZES = ((1, 1, 1), (2, 3, 50), (3, 47, 21))
Runner = Callable[[Tensor], Tensor]


@torch.no_grad()
def check_export(network: Network, run_export: Runner, dtype: torch.dtype) -> float:
    """Compare an export with `network` on seeded inputs at the scale of the training data.

    Args:
        network: the trained network.
        run_export: evaluates the export on a batch of raw inputs.
        dtype: the type of the export's inputs and outputs.

    Returns:
        max |difference| / max(1, max |output|), in scaled units.

    Raises:
        DsnError: if that error exceeds `TOLERANCE`.
    """
    generator, shape = torch.Generator().manual_seed(0), network.interface.input_shape
    sample_inputs = torch.randn if len(shape) == 1 else torch.rand
    shapes = [(batch_size, *shape) for batch_size in _BATCH_SIZES]
    if network.interface.takes_any_size:
        shapes = [(batch_size, shape[0], *size) for batch_size, *size in _IMAGE_SIZES]
    if takes_any_channel_count(network.interface):
        shapes.append((2, 3, 5, 4))
    batches = [
        network.input_scaling.denormalize(sample_inputs(s, generator=generator)).to(dtype)
        for s in shapes
    ]
    expected, actual = (
        _compute_scaled_outputs(network, forward, batches) for forward in (network, run_export)
    )
    scaling = network.output_scaling
    rounding_error = torch.finfo(dtype).eps * scaling.offset.abs() / scaling.scale
    excess = ((actual - expected).abs() - rounding_error).clamp(min=0)
    error = (excess.max() / expected.abs().max().clamp(min=1)).item()
    if not error <= TOLERANCE:
        raise DsnError(
            f"The export differs from the trained network by {error:.1e}, over the limit of "
            f"{TOLERANCE:.0e}, so it was not written. Try another --format or --dtype."
        )
    return error


def _compute_scaled_outputs(network: Network, forward: Runner, batches: list[Tensor]) -> Tensor:
    """Return the outputs of `forward` as (rows, outputs), before the link and output scaling."""
    outputs = torch.cat([forward(x).reshape(-1, network.interface.outputs) for x in batches])
    if network.interface.link == "log":
        limits = torch.finfo(outputs.dtype)
        outputs = outputs.clamp(limits.tiny, limits.max).log()
    return network.output_scaling.normalize(outputs)
