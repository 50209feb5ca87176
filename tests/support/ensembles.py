"""Small ensembles, and their members as single networks."""

import torch
from torch import nn

from dsn_cli.config.models import ActivationConfig
from dsn_cli.networks.models.layers import create_dense_layers
from dsn_cli.splines.columns import ColumnSplines
from dsn_cli.splines.members import MemberAverage
from dsn_cli.splines.module import Spline

IS_NUMBER = [True, False, True, True, False]


def sample_inputs(row_count=32, seed=0):
    """Return float64 rows with the numeric and the one-hot columns of `IS_NUMBER`."""
    x = torch.randn(row_count, len(IS_NUMBER), generator=torch.Generator().manual_seed(seed))
    return torch.where(torch.tensor(IS_NUMBER), x, (x > 0).float()).double()


def build_ensemble(members=3, outputs=2, input_splines=True, activation="spline", hidden=(6, 5)):
    """Return a float64 body like that of `model=mlp`, with random splines."""
    torch.manual_seed(0)
    first = ColumnSplines(IS_NUMBER, 4, 2, members) if input_splines else nn.Flatten()
    input_count = first.num_features // members if input_splines else len(IS_NUMBER)
    _, *layers = create_dense_layers(
        ActivationConfig(name=activation, max_knots=3),
        [input_count, *hidden, outputs],
        members=members,
        shares_inputs=not input_splines,
    )
    body = nn.Sequential(first, *layers, *[MemberAverage(members, outputs)] * (members > 1))
    for part in first.get_parts() if input_splines else ():
        part.initialize_from_data(sample_inputs().float())
        part.slopes.data *= 1 + torch.randn_like(part.slopes)
    for spline in (module for module in body if isinstance(module, Spline)):
        spline.table.data += 0.2 * torch.randn_like(spline.table)
    return body.double()


def copy_members(ensemble, **options):
    """Return a single network for each member of `build_ensemble(**options)`."""
    members = ensemble[-1].members
    networks = [build_ensemble(1, **options) for _ in range(members)]
    for index, network in enumerate(networks):
        state = {
            key: value
            if key.endswith("places")
            else value.chunk(members, 0 if key.endswith(".weight") else -1)[index]
            for key, value in ensemble[:-1].state_dict().items()
        }
        network.load_state_dict(state)
    return networks
