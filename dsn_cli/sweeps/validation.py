"""Gives the jobs of a sweep a common validation split where their defaults are not comparable.

By default, an ensemble has no validation split, and reports its members' out-of-fold scores. Those
are of other rows than a single network's scores, and do not show the gain from more members.
"""

from collections.abc import Sequence

from dsn_cli.config import Config
from dsn_cli.config.data import DataConfig
from dsn_cli.reporting.sweep_table import DATA_KEYS

FRACTION_KEY = "data.val_fraction"


def choose_validation_fractions(configs: Sequence[Config]) -> list[float]:
    """Return the `data.val_fraction` for each of `configs`, none of which sets it explicitly.

    The jobs on one data set get the same value. It is positive if their defaults or their numbers
    of members differ, and otherwise it is their default.
    """
    dataset_ids = [
        repr([values.get(key) for key in DATA_KEYS if key != FRACTION_KEY])
        for values in map(Config.as_flat_dict, configs)
    ]
    groups: dict[str, list[Config]] = {}
    for dataset_id, config in zip(dataset_ids, configs, strict=True):
        groups.setdefault(dataset_id, []).append(config)
    fractions = {dataset_id: _choose_fraction(group) for dataset_id, group in groups.items()}
    return [fractions[dataset_id] for dataset_id in dataset_ids]


def _choose_fraction(configs: list[Config]) -> float:
    fraction = max(config.data.val_fraction for config in configs)
    if not fraction and len({config.model.member_count for config in configs}) > 1:
        return DataConfig.model_fields["val_fraction"].default
    return fraction
