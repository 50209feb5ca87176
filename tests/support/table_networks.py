"""Untrained networks for a table with every kind of column."""

import numpy as np
import torch

from dsn_cli.data.tables.times import compute_date_part
from dsn_cli.networks.models.mlp import adapt_body
from dsn_cli.networks.network import Interface, Network, Scaling
from dsn_cli.networks.table_schema import Column, TableSchema
from dsn_cli.splines.columns import Segments
from dsn_cli.splines.module import Spline
from tests.support.networks import make_body_builder

SCHEMA = TableSchema(
    [
        Column("age"),
        Column("income", unit="$", has_indicator=True),
        Column("day", "date", date_parts=["weekday"]),
        Column("owner", "category", categories=["no", "yes"]),
        Column("city", "category", categories=[f"city{index}" for index in range(10)]),
    ]
)
INPUT_NAMES = SCHEMA.get_input_names()


def sample_raw_rows(row_count=120, seed=0):
    """Return encoded float64 rows. An empty income has the input's offset."""
    generator = np.random.default_rng(seed)
    is_empty = np.arange(row_count) % 5 == 0
    days = generator.integers(19_000, 20_000, row_count).astype(float)
    columns = [
        generator.integers(20, 30, row_count),
        np.where(is_empty, 3000, generator.lognormal(8, 0.5, row_count)),
        is_empty,
        days,
        compute_date_part(days, "weekday"),
        np.eye(2)[generator.integers(2, size=row_count)],
        np.eye(10)[np.arange(row_count) % 10],
    ]
    return torch.from_numpy(np.column_stack(columns))


def create_table_network(outputs=1, body_options=(), **interface_options):
    """Return a float64 network with random splines, and its scaled float32 training rows."""
    torch.manual_seed(0)
    names = [f"y{index}" for index in range(outputs)]
    is_classifier = interface_options.get("task") == "classification"
    interface = Interface(
        (len(INPUT_NAMES),),
        outputs,
        features=INPUT_NAMES,
        encoding=SCHEMA.to_dict(),
        **{"classes" if is_classifier else "targets": names},
        **interface_options,
    )
    input_scaling = Scaling(
        [25, 3000, 0.2, 19_500, 3, 0.5, 0.5, *[0.1] * 10], [3, 1500, 1, 300, 2, *[1] * 12]
    )
    rows = input_scaling.normalize(sample_raw_rows()).float()
    options = {"hidden": (6, 5), "input_splines": True, "max_knots": 3} | dict(body_options)
    body = make_body_builder(**options)(interface)
    adapt_body(body, rows)
    for module in body.modules():
        if isinstance(module, Segments):
            module.slopes.data *= 1 + torch.randn_like(module.slopes)
        elif isinstance(module, Spline):
            module.table.data += 0.2 * torch.randn_like(module.table)
    output_scaling = Scaling() if is_classifier else Scaling([1.0] * outputs, [2.5] * outputs)
    return Network(body, interface, input_scaling, output_scaling).double().eval(), rows
