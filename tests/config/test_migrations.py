"""Stored configs keep their behavior, independently of the current defaults."""

import pytest

from dsn_cli import config as schema
from dsn_cli.config import Config, migrations
from dsn_cli.config.migrations import restore_config
from dsn_cli.config.sources import SOURCES
from dsn_cli.errors import DsnError

CHOICES = [
    *((data, "denoiser" if data == "photos" else "mlp") for data in SOURCES),
    ("digits", "cnn"),
    ("digits", "resnet"),
]


def build_minimal_config(data, model):
    return {"data": {"name": data}, "model": {"name": model}, "activation": {"name": "leaky_relu"}}


def test_every_key_has_migration_value(monkeypatch):
    monkeypatch.setattr(
        migrations, "validate_config", lambda values: dict(schema.flatten_dict(values))
    )
    for data, model in CHOICES:
        restored_values = restore_config(build_minimal_config(data, model))
        assert restored_values.keys() == schema.get_fields(data, model, "leaky_relu").keys()


def test_current_config_round_trips():
    for data, model in CHOICES:
        config = Config(**build_minimal_config(data, model))
        assert restore_config(config.as_dict()) == config


def test_older_config_does_not_receive_current_defaults():
    config = restore_config(build_minimal_config("csv", "mlp"))
    expected = {
        "data.rules": 1, "data.header": True, "data.group": None, "train.fill_batches": False,
        "lipschitz.units": "raw", "model.input_splines": False, "train.weight_decay": 0,
    }  # fmt: skip
    assert config.as_flat_dict().items() >= expected.items()
    assert restore_config(config.as_dict()) == config
    assert config.replace_values({"seed": 1}).as_flat_dict() == config.as_flat_dict() | {"seed": 1}


@pytest.mark.parametrize(
    "stored",
    [None, "text", {}, {"data": 3}, build_minimal_config("csv", "mlp") | {"train": [1]}],
)
def test_corrupt_config_is_rejected(stored):
    with pytest.raises(DsnError):
        restore_config(stored)
