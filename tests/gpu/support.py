"""Device selection, skip markers and a ResNet training step for the tests of the GPU path."""

import os
from types import SimpleNamespace

import pytest
import torch
from torch import nn

from dsn_cli.networks.models import build_body
from dsn_cli.networks.network import Interface

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"

needs_gpu = pytest.mark.skipif(
    IS_INTERPRETED or not torch.cuda.is_available(), reason="needs a GPU"
)
needs_gpu_or_interpreter = pytest.mark.skipif(
    not (IS_INTERPRETED or torch.cuda.is_available()), reason="needs a GPU or TRITON_INTERPRET=1"
)


def create_resnet_training(device, dtype=torch.float32, **optimizer_options):
    """Return a small ResNet, its optimizer, and a function that trains one step on one batch."""
    from dsn_cli import SplineOptimizer

    torch.manual_seed(0)
    # Namespaces replace the config classes, because pydantic may not be installed.
    model_config = SimpleNamespace(name="resnet", channels=(8, 16), depth=8, hidden=())
    activation_config = SimpleNamespace(name="spline", max_knots=8, init="relu")
    body = build_body(model_config, activation_config, Interface((3, 8, 8), 10)).to(device)
    images, labels = torch.rand(16, 3, 8, 8).to(device), torch.randint(10, (16,)).to(device)
    optimizer = SplineOptimizer(body, lam=1e-4, mu=1e-5, **optimizer_options)

    def train_step():
        optimizer.zero_grad()
        if dtype == torch.float32:
            logits = body(images)
        else:
            with torch.autocast(device, dtype):
                logits = body(images)
        loss = nn.functional.cross_entropy(logits.float(), labels)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return body, optimizer, train_step
