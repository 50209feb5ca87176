"""Tests of a complete training step on a GPU."""

import io
import sys

import pytest
import torch

from .support import create_resnet_training, needs_gpu, needs_gpu_or_interpreter


@needs_gpu_or_interpreter
def test_non_cpu_step_does_not_import_numba(monkeypatch):
    for module in ("numba", "dsn_cli.kernels.cpu", "dsn_cli.kernels.update"):
        monkeypatch.setitem(sys.modules, module, None)
    _, optimizer, train_step = create_resnet_training("meta")
    train_step()
    assert optimizer.steps == 1


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("method", ["adam", "sgd"])
def test_resnet_steps_reduce_loss_without_synchronizing(method, dtype):
    _, _, train_step = create_resnet_training("cuda", dtype, method=method)
    initial_loss = train_step()  # verifies the kernels, which synchronizes
    torch.cuda.set_sync_debug_mode("error")
    try:
        losses = [train_step() for _ in range(20)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert losses[-1] < initial_loss


@needs_gpu
@pytest.mark.parametrize(("source", "target"), [("cuda", "cpu"), ("cpu", "cuda")])
def test_checkpoint_resumes_on_different_device(source, target):
    pytest.importorskip("numba", reason="the CPU kernel needs Numba")
    body, optimizer, train_step = create_resnet_training(source, method="sgd")
    train_step()
    buffer = io.BytesIO()
    torch.save([body.state_dict(), optimizer.state_dict()], buffer)
    buffer.seek(0)
    *restored_objects, restored_train_step = create_resnet_training(target, method="sgd")
    for restored, state in zip(
        restored_objects, torch.load(buffer, map_location="cpu"), strict=True
    ):
        restored.load_state_dict(state)
    for _ in range(3):  # convolutions on a GPU may round to TF32
        assert restored_train_step().item() == pytest.approx(train_step().item(), rel=2e-3)
