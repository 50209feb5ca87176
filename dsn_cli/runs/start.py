"""Prepares a new run's config: allows its custom code and applies `train.start_from`."""

from collections.abc import Collection

from dsn_cli import trust
from dsn_cli.config import Config, validate_config
from dsn_cli.errors import DsnError
from dsn_cli.runs.directory import RunDirectory

_INHERITED_SECTIONS = ("model", "activation")


def prepare_run_config(config: Config, overridden_keys: Collection[str]) -> Config:
    """Return the config of a new run, with `model` and `activation` from `train.start_from`.

    A custom model in `config` is added to the allowlist, since the user requested it.

    Args:
        overridden_keys: the keys that were set on the command line.

    Raises:
        DsnError: if the parent run has no model, or an override conflicts with an inherited value.
    """
    if config.model.is_user_code:
        trust.allow_call(config.as_dict()["model"])
    if config.train.start_from is None:
        return config
    parent_run = RunDirectory.open(config.train.start_from)
    parent_run.get_model_path()  # raises unless the run is finished
    parent_values = parent_run.read_config().as_dict()
    run_config = validate_config(
        config.as_dict() | {section: parent_values[section] for section in _INHERITED_SECTIONS}
    )
    run_config = run_config.replace_values({"train.start_from": str(parent_run.path.absolute())})
    # A guarantee that an experiment file requests must not be dropped either.
    monotone_keys = [f"model.{k}" for k, v in config.model.get_monotone_columns().items() if v]
    keys = [f"{key}.name" if key in _INHERITED_SECTIONS else key for key in overridden_keys]
    for key in keys + monotone_keys:
        if not key.startswith(_INHERITED_SECTIONS):
            continue
        inherited_value = run_config.as_flat_dict().get(key)
        if inherited_value != config.as_flat_dict().get(key):
            raise DsnError(
                f"train.start_from keeps that run's network, with {key}={inherited_value}. "
                "Remove the override."
            )
    return run_config
