"""The size limits of the built-in models, and the sizes that a stored model records."""

import pytest
import torch
from torch import nn

from dsn_cli.config import Config
from dsn_cli.errors import DsnError
from dsn_cli.networks.models import build_body, cnn, mlp, resnet
from dsn_cli.networks.models.limits import check_size
from dsn_cli.networks.network import Interface, Scaling, wrap_body
from dsn_cli.networks.storage import load_network, save_network
from tests.support.runs import assert_same_run, resume_run, stop_after_steps

IMAGE_INTERFACE = Interface((3, 32, 32), 10)
DENOISER_SETTINGS = {"data": {"name": "photos"}, "model": {"name": "denoiser", "blocks": 64}}


@pytest.mark.parametrize(
    ("settings", "batch_size", "message"),
    [
        ({"model": {"hidden": [10**6, 10**6]}}, 1, "parameters.*Lower model.hidden"),
        ({"model": {"hidden": [1000] * 2000}}, 1, "parameters.*Lower model.hidden"),
        (
            {"model": {"hidden": [1, 10**6]}, "activation": {"max_knots": 1024}},
            1,
            "parameters.*activation.max_knots",
        ),
        ({"model": {"name": "cnn", "channels": [10**6] * 2}}, 1, "parameters.*model.channels"),
        ({"model": {"name": "resnet", "channels": [10**5] * 3}}, 1, "parameters.*model.channels"),
        ({"model": {"name": "cnn", "channels": [10**5]}}, 128, "activations.*model.channels"),
        ({"model": {"hidden": [10**5]}}, 10**6, "activations.*train.batch_size"),
        (DENOISER_SETTINGS, 10**4, "activations.*data.patch_size"),
    ],
)
def test_oversized_model_is_rejected_before_allocation(settings, batch_size, message):
    config = Config(**settings)
    with pytest.raises(DsnError, match=message):
        build_body(config.model, config.activation, IMAGE_INTERFACE, batch_size=batch_size)


@pytest.mark.parametrize(
    ("builder", "model"),
    [
        (mlp, {"name": "mlp", "hidden": [5, 7]}),
        (cnn, {"name": "cnn", "channels": [4, 6], "convs_per_stage": 2, "hidden": [5]}),
        (cnn, {"name": "cnn", "channels": [4, 6], "kernel_size": 4, "pool": "stride"}),
        (resnet, {"name": "resnet", "channels": [2, 3, 4], "depth": 14}),
    ],
)
def test_list_layers_matches_built_layers(builder, model):
    config, interface = Config(model=model), Interface((3, 17, 22), 10)
    body, measured_sizes = build_body(config.model, config.activation, interface), []

    def record_size(module, _, output):
        measured_sizes.append((module.weight[0].numel(), len(module.weight), output[0, 0].numel()))

    for name, module in body.named_modules():
        if isinstance(module, nn.Linear | nn.Conv2d) and "shortcut" not in name:
            module.register_forward_hook(record_size)
    body(torch.zeros(2, *interface.input_shape))
    assert [layer[:3] for layer in builder.list_layers(config.model, interface)] == measured_sizes


@pytest.mark.parametrize(
    ("builder", "model"),
    [
        (mlp, {"name": "mlp", "hidden": [8192] * 8}),
        (resnet, {"name": "resnet", "depth": 1202}),
        (resnet, {"name": "resnet", "depth": 32, "channels": [160, 320, 640]}),
    ],
)
def test_large_published_architectures_are_within_the_limits(builder, model):
    config = Config(model=model)
    layers = builder.list_layers(config.model, IMAGE_INTERFACE)
    assert check_size(layers, config.activation, batch_size=512) is None


@pytest.mark.parametrize("columns", [{"a": None, "b": ["x", "y"]}, {"b": ["x", "y", "z"]}])
def test_stored_model_is_independent_of_sizing_heuristic(columns, tmp_path, monkeypatch):
    config = Config(data={"name": "csv"}, model={"hidden": [4], "dropout": 0.1})
    interface = Interface((3,), 1, encoding={"columns": columns})
    body, inputs = build_body(config.model, config.activation, interface), torch.rand(50, 3)
    mlp.adapt_body(body, inputs)
    network = wrap_body(body, interface, Scaling(), Scaling()).eval()
    save_network(tmp_path / "model.pt", network, config.model, config.activation)
    monkeypatch.setattr(mlp, "choose_sizes", lambda *_: {"segments": 3, "copies": 2})
    assert torch.equal(load_network(tmp_path / "model.pt")(inputs), network(inputs))


def test_checkpoint_is_independent_of_sizing_heuristic(train_run, monkeypatch):
    overrides = ("data=iris", "model.input_splines=true", "model.hidden=[4]", "train.epochs=3")
    uninterrupted, interrupted = (
        train_run(*overrides),
        train_run(*overrides, should_stop=stop_after_steps(3)),
    )
    monkeypatch.setattr(mlp, "choose_sizes", lambda *_: {"segments": 3, "copies": 2})
    resume_run(interrupted)
    assert_same_run(interrupted, uninterrupted)


def test_job_enforces_batch_activation_limit(make_job):
    with pytest.raises(DsnError, match="A batch of 1,000 samples"):
        make_job("model=cnn", "model.channels=[200000]", "train.batch_size=1000")
