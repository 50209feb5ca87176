"""Properties of the GPU training step that can be tested without a GPU."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

from dsn_cli.optim import gradients, update
from dsn_cli.training import setup


class CallRecorder(TorchDispatchMode):
    """Records each ATen call with its tensor shapes and scalar arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if not function.is_view and function.namespace == "aten":
            shapes = tree_map(
                lambda argument: argument.shape if torch.is_tensor(argument) else argument,
                (args, kwargs),
            )
            self.calls.append(f"{function} {shapes}".partition("<torch._C.Generator")[0])
        return function(*args, **kwargs or {})


@pytest.mark.slow
def test_steps_repeat_same_calls_and_penalty_call_count_is_independent_of_depth(
    make_job, monkeypatch
):
    for module in (gradients, update):
        monkeypatch.setattr(module, "is_fusable", lambda tensor: False)
    penalty_call_counts = []
    for depth in (14, 32):
        overrides = [f"model.depth={depth}", "data.crop=1", "train.weight_decay=0.1", "reg.mu=1e-6"]
        trainer = make_job("model=resnet", "train.batch_size=9", *overrides).trainer
        step_calls, batches = [], trainer.sample_batches(0)
        for rows in (*batches[:2], batches[-1]):
            with CallRecorder() as recorder:
                trainer.train_step(rows)
            step_calls.append(recorder.calls)
        assert step_calls[1] == step_calls[2]
        assert set(torch.cat(batches).tolist()) == set(range(len(trainer.splits["train"])))
        with CallRecorder() as recorder:
            trainer.optimizer.penalty.add_gradients()
        penalty_call_counts.append(len(recorder.calls))
    assert penalty_call_counts[0] == penalty_call_counts[1] > 0


@pytest.mark.parametrize(
    ("settings", "expected"),
    [("experiment=s_shape", "cpu"), ("model=mlp", "cpu"), ("model=resnet", "cuda")],
)
def test_auto_device_selects_gpu_only_for_large_steps(make_job, monkeypatch, settings, expected):
    job = make_job(settings)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    device = setup.choose_device("auto", lambda: setup.should_use_gpu(job.config, job.network))
    assert device.type == expected
    if expected == "cpu":
        assert "too small to gain from a GPU" in make_job(settings, "device=auto").notes[-1]
