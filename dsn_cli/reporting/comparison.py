"""Combines several runs and sweeps into one comparison, over the keys in which they differ."""

from dataclasses import replace
from typing import Any

from dsn_cli.reporting.sweep_table import DATA_KEYS, REPETITION_KEYS, RunResult, read_run
from dsn_cli.runs.directory import RunDirectory
from dsn_cli.runs.sweep_directory import SweepDirectory

# These keys do not affect the trained model.
_IGNORED_PREFIXES = (
    "tracking.",
    "search.",
    "threads",
    "device",
    "data.root",
    "train.checkpoint",
    "train.log",
)


def read_compared_runs(directories: list[RunDirectory | SweepDirectory]) -> list[RunResult]:
    """Read the distinct runs in `directories`, with the config values that distinguish them."""
    jobs = (
        job
        for directory in directories
        for job in (directory.list_jobs() if isinstance(directory, SweepDirectory) else [directory])
    )
    runs = list({job.path.resolve(): job for job in jobs}.values())
    flat_configs = list(map(_read_requested_values, runs))
    overridden_keys = (
        override.partition("=")[0].lstrip("+")
        for run in runs
        for override in run.read_record()["overrides"]
    )
    # An overridden key is shown if it varies; any other key only if it distinguishes more runs.
    candidate_keys = dict.fromkeys(
        f"{key}.name" if key in ("data", "model", "activation") else key for key in overridden_keys
    )
    keys = [
        key
        for key in candidate_keys
        if _count_distinct(flat_configs, [key]) > 1 and key not in REPETITION_KEYS
    ]
    for key in dict.fromkeys(key for flat_config in flat_configs for key in flat_config):
        if key in REPETITION_KEYS:
            continue
        if _count_distinct(flat_configs, [*keys, key]) > _count_distinct(flat_configs, keys):
            keys.append(key)
    keys += [key for key in REPETITION_KEYS if _count_distinct(flat_configs, [key]) > 1]
    return [
        replace(
            read_run(run, str(run.path), {}),
            values={
                key.removesuffix(".name"): flat_config[key] for key in keys if key in flat_config
            },
            data={key: flat_config.get(key) for key in DATA_KEYS},
        )
        for run, flat_config in zip(runs, flat_configs, strict=True)
    ]


def _read_requested_values(run: RunDirectory) -> dict[str, Any]:
    """Return the flat config with tuned values reset to `auto`, so that such runs are grouped."""
    record = run.read_record()
    overrides = dict(override.partition("=")[::2] for override in record["overrides"])
    values = {"experiment": overrides.get("experiment")} | run.read_config().as_flat_dict()
    values |= dict.fromkeys(record.get("chosen", ()), "auto")
    return {key: value for key, value in values.items() if not key.startswith(_IGNORED_PREFIXES)}


def _count_distinct(flat_configs: list[dict[str, Any]], keys: list[str]) -> int:
    """Return the number of distinct combinations of the values of `keys`."""
    return len({repr([flat_config.get(key) for key in keys]) for flat_config in flat_configs})
