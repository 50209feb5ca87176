"""The schema's defaults, in Python and on the command line."""

import subprocess
import sys

import pytest
import yaml

from dsn_cli.cli.main import main
from dsn_cli.config import KEYS, Config, TrainConfig, format_unknown_key_message, get_fields
from dsn_cli.config.data import DataConfig, ReadOptions
from dsn_cli.config.models import MODELS, CnnConfig
from dsn_cli.config.sources import SOURCES
from dsn_cli.sweeps.plan import make_plan

TABLE_RECIPE = {
    "model.hidden": [64, 64], "model.input_splines": True, "model.dropout": "auto",
    "activation.init": "relu", "reg.lambda": "auto", "train.epochs": "auto", "train.lr": 0.015,
    "train.limit_targets": False, "data.group": "auto", "data.header": None,
}  # fmt: skip


def compose_config(*overrides):
    return make_plan(list(overrides), False).jobs[0].config


@pytest.mark.parametrize(
    ("overrides", "settings", "expected"),
    [
        ([], {}, {"data.name": "digits", "train.lr": 5e-3, "lipschitz.units": "scaled"}),
        (["data=csv"], {"data": {"name": "csv"}}, TABLE_RECIPE),
        (
            ["data=csv", "train.epochs=3"],
            {"data": DataConfig(name="csv"), "train": TrainConfig(epochs=3)},
            TABLE_RECIPE | {"train.epochs": 3},
        ),
        (
            ["data=npz", "activation=relu"],
            {"data": {"name": "npz"}, "activation": {"name": "relu"}},
            {"model.input_splines": False, "model.hidden": [64, 64], "data.target": ["y"]},
        ),
        (
            ["data=csv", "train.finish=5"],
            {"data": {"name": "csv"}, "train": {"finish": 5}},
            {"model.input_splines": False, "train.weight_decay": 0},
        ),
        (
            ["data=mnist", "recipe=table"],
            {"data": {"name": "mnist"}, "recipe": "table"},
            {"train.epochs": 10, "train.lr": 3e-3, "reg.lambda": "auto"},
        ),
        (
            ["model=cnn", "lipschitz.max=1"],
            {"model": CnnConfig(), "lipschitz": {"max": 1}},
            {"model.batch_norm": "centre", "activation.init": "relu"},
        ),
        (["data=wave"], {"data": {"name": "wave"}}, {"data.points": 400, "data.noise": 0.2}),
    ],
)
def test_python_and_command_line_defaults_match(overrides, settings, expected):
    assert (config := Config(**settings)) == compose_config(*overrides)
    assert config.as_flat_dict().items() >= expected.items()


def test_read_options_use_current_defaults():
    options = ReadOptions(name="csv")
    assert (options.rules, options.header, options.group) == (3, None, "auto")


def test_configs_share_no_mutable_default():
    Config(data={"name": "csv"}).model.hidden.append(1)
    assert Config(data={"name": "csv"}).model.hidden == [64, 64]


@pytest.mark.slow
def test_config_and_help_do_not_import_hydra():
    code = """
import contextlib, sys
from dsn_cli.cli.main import main
from dsn_cli.config import Config
Config(data={"name": "csv"})
with contextlib.suppress(SystemExit):
    main(["train", "data=csv", "--help"])
print({"hydra", "omegaconf"} & set(sys.modules))"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True).endswith("set()\n")


def test_defaults_are_recomputed_for_each_sweep_job():
    overrides = ["data=csv", "recipe=auto,plain,auto", "reg.mu=${train.lr}"]
    assert [job.config.reg.mu for job in make_plan(overrides, True).jobs] == [0.015, 5e-3, 0.015]


def test_key_that_selects_defaults_can_interpolate_default():
    config = compose_config("data=csv", "train.finish=${knots.rounds}")
    assert (config.train.finish, config.model.input_splines) == (16, False)


def test_tracking_experiment_defaults_to_environment_variable(monkeypatch):
    monkeypatch.setenv("MLFLOW_EXPERIMENT_NAME", "paper")
    assert compose_config().tracking.experiment == Config().tracking.experiment == "paper"


def test_cfg_job_output_is_valid_experiment_file(tmp_path, capsys):
    assert main(["train", "data=csv", "activation=leaky_relu", "--cfg", "job"]) == 0
    (path := tmp_path / "copy.yaml").write_text(text := capsys.readouterr().out)
    assert "rules" not in yaml.safe_load(text)["data"]
    assert compose_config(f"experiment={path}") == compose_config(
        "data=csv", "activation=leaky_relu"
    )


def test_every_key_has_description_and_applies_to_at_least_one_choice():
    fields = (get_fields(data, model, "leaky_relu") for data in SOURCES for model in MODELS)
    described_keys = {key for group in fields for key, field in group.items() if field.description}
    assert described_keys | {"model.name"} == set(KEYS)


@pytest.mark.parametrize(
    ("arguments", "expected_texts", "unexpected_texts"),
    [
        (["--help"], ["train.lr=0.005", "model.hidden=[128]"], ["data.path=null", "data.rules"]),
        (["data=csv", "--help"], ["data.path=null", "data.target=[]", "train.lr=0.015"], ["fill_"]),
        (["-h", "model=cnn"], ["model.pool=max", "activation.init=relu"], ["model.dropout"]),
    ],
)
def test_help_lists_keys_of_selected_choices(arguments, expected_texts, unexpected_texts, capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["train", *arguments])
    output = capsys.readouterr().out
    assert [text for text in expected_texts + unexpected_texts if text in output] == expected_texts


@pytest.mark.parametrize(
    ("key", "suggestion"),
    [
        ("train.epoch", "train.epochs"),
        ("trian.lr", "train.lr"),
        ("model.max_knots", "activation.max_knots"),
        ("reg.lam", "reg.lambda"),
        ("model.monotone", None),
        ("tracking.uri", None),
        ("data.rules", None),
        ("train.fill_batches", None),
    ],
)
def test_only_similar_key_is_suggested(key, suggestion):
    hint = f"Did you mean {suggestion}? " if suggestion else ""
    assert format_unknown_key_message(key).startswith(f"Unknown key {key}. {hint}`dsn")
