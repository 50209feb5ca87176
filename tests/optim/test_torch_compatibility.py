"""Compatibility of `SplineOptimizer`, `penalty` and `KnotMover` with common torch usage."""

import copy
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn.functional import mse_loss
from torch.nn.utils import parametrizations, prune
from torch.optim import lr_scheduler

from dsn_cli import KnotMover, Spline, SplineOptimizer, paper_form, penalty
from dsn_cli.errors import DsnError
from dsn_cli.optim import gradients, update

X = torch.randn(40, 4, generator=torch.Generator().manual_seed(0))
Y = X[:, :2].sin()
assert_close = torch.testing.assert_close


@pytest.fixture(params=["fused", "unfused"])
def update_path(request, monkeypatch):
    """Run the test with the Numba kernels, and again with torch operations only."""
    for module in (gradients, update) if request.param == "unfused" else ():
        monkeypatch.setattr(module, "is_fusable", lambda _: False)


def build_model(*hidden_modules):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 6), *hidden_modules, Spline(6, 3), nn.Linear(6, 2))


def train_model(model, optimizer, step_count=5, after_step=lambda: None):
    for _ in range(step_count):
        optimizer.zero_grad()
        mse_loss(model(X.to(next(model.parameters()).dtype)).float(), Y).backward()
        optimizer.step()
        after_step()
    return model.state_dict()


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    return subprocess.check_output(command, env=os.environ | environment, text=True).strip()


@pytest.mark.parametrize(
    "create_scheduler",
    [
        lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 9),
        lambda optimizer: lr_scheduler.OneCycleLR(optimizer, [0.05, 0.01], total_steps=9),
    ],
)
def test_groups_schedulers_and_weight_decay_match_adamw_without_spline_decay(
    create_scheduler, update_path
):
    model, reference = build_model(), build_model()
    groups = [{"params": model[:2].parameters()}, {"params": model[2].parameters(), "lr": 0.03}]
    optimizer = SplineOptimizer(model, 0, lr=0.01, params=groups, weight_decay=0.5)
    groups = [
        {"params": reference[0].parameters()},
        {"params": reference[2].parameters(), "lr": 0.03},
    ]
    adamw = torch.optim.AdamW(groups, 0.01, weight_decay=0.5)
    spline_adam = torch.optim.Adam(reference[1].parameters())
    scheduler, reference_scheduler = create_scheduler(optimizer), create_scheduler(adamw)
    for _ in range(8):
        spline_adam.param_groups[0] |= {k: adamw.param_groups[0][k] for k in ("lr", "betas")}
        spline_adam.zero_grad()
        train_model(reference, adamw, 1, lambda: (spline_adam.step(), reference_scheduler.step()))
        train_model(model, optimizer, 1, scheduler.step)
    assert_close(model.state_dict(), reference.state_dict())
    optimizer.lr = 0.5
    assert [group["lr"] for group in optimizer.param_groups] == [optimizer.lr] * 2 == [0.5] * 2


def test_unfrozen_layer_matches_adam(update_path):
    def run_training(create_optimizer):
        model = build_model()
        model[0].requires_grad_(False)
        train_model(model, optimizer := create_optimizer(model))
        return train_model(model.requires_grad_(), optimizer)

    expected = run_training(lambda model: torch.optim.Adam(model.parameters(), 0.01))
    assert_close(run_training(lambda model: SplineOptimizer(model, 0, lr=0.01)), expected)


def test_grad_scaler_and_clipping_affect_only_loss_gradient():
    scaled, reference, scaler = build_model(), build_model(), torch.amp.GradScaler("cpu")
    scaled_optimizer, reference_optimizer = (
        SplineOptimizer(model, 0.1, 0.1, method="sgd") for model in (scaled, reference)
    )
    for overflow in (1, torch.inf, 1):
        scaled_optimizer.zero_grad()
        scaler.scale(mse_loss(scaled(X), Y) * overflow).backward()
        scaler.unscale_(scaled_optimizer)
        nn.utils.clip_grad_norm_(scaled.parameters(), 0.1)
        scaler.step(scaled_optimizer)
        scaler.update()

    def closure():
        reference_optimizer.zero_grad()
        (loss := mse_loss(reference(X), Y)).backward()
        nn.utils.clip_grad_norm_(reference.parameters(), 0.1)
        return loss

    assert reference_optimizer.step(closure) > reference_optimizer.step(closure)
    assert_close(scaled.state_dict(), reference.state_dict())


@pytest.mark.parametrize("copy_method", ["state_dict", "state_dict of 0.1", "deepcopy", "pickle"])
def test_optimizer_copy_continues_identically_and_independently(copy_method):
    model = build_model()
    model[0].bias.requires_grad_(False)
    train_model(model, optimizer := SplineOptimizer(model, 0.01, lr=0.02))
    if copy_method in ("deepcopy", "pickle"):
        pair = (model, optimizer)
        model_copy, optimizer_copy = (
            copy.deepcopy(pair) if copy_method == "deepcopy" else pickle.loads(pickle.dumps(pair))
        )
    else:
        optimizer_copy, saved_state = (
            SplineOptimizer(model_copy := copy.deepcopy(model), 0.01),
            optimizer.state_dict(),
        )
        if copy_method == "state_dict of 0.1":
            names, optimizer_copy.lr = ("exp_avg", "exp_avg_sq"), 0.02
            saved_state = {
                "steps": 5,
                "state": [{n: s[n] for n in names} for s in saved_state["state"].values()],
            }
        optimizer_copy.load_state_dict(saved_state)
    assert_close(
        train_model(model, optimizer), train_model(model_copy, optimizer_copy), rtol=0, atol=0
    )
    assert optimizer_copy.steps == 10


@pytest.mark.parametrize("change", ["data", "dtype"])
def test_optimizer_tracks_replaced_parameter_storage(change):
    def replace_storage():
        for p in model.parameters():
            p.data = p.data.clone() if change == "data" else p.data.double()

    model, reference = build_model(), build_model()
    expected = train_model(reference, SplineOptimizer(reference, 0.01, 0.01, lr=0.02))
    actual = train_model(
        model, SplineOptimizer(model, 0.01, 0.01, lr=0.02), after_step=replace_storage
    )
    assert_close(actual, expected, check_dtype=False, atol=1e-5, rtol=1e-5)


def test_lambda_can_be_raised_from_zero():
    model, reference = build_model(), build_model()
    optimizer = SplineOptimizer(model, 0)
    optimizer.penalty.lam = 1
    assert_close(
        train_model(model, optimizer), train_model(reference, SplineOptimizer(reference, 1))
    )


def test_forget_knots_zeroes_momentum_and_copies_second_moment_of_slope():
    train_model(model := build_model(), optimizer := SplineOptimizer(model, 0.01))
    second_moments = optimizer.state[model[1].table]["exp_avg_sq"]
    expected = second_moments[[0, 1, 1, 1, 1, 1, 1, 1]]
    optimizer.forget_knots()
    assert torch.equal(second_moments, expected)
    assert not any(state["exp_avg"].any() for state in optimizer.state.values())


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize(
    "convert_gradient",
    [
        lambda grad: grad.transpose(0, -1).contiguous().transpose(0, -1),
        lambda grad: torch.stack([grad, grad], -1)[..., 0],
        lambda grad: grad.clone().requires_grad_(),
        torch.Tensor.contiguous,
    ],
)
def test_step_is_independent_of_gradient_layout(convert_gradient, layout, update_path):
    def run_steps(convert_gradient):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 2), Spline(4)).to(memory_format=layout)
        optimizer = SplineOptimizer(model, 0.1, 0.1, lr=0.1, method="sgd")
        model(torch.randn(5, 3, 4, 4)).square().mean().backward()
        for p in model.parameters():
            p.grad = convert_gradient(p.grad)
        optimizer.step()
        return model.state_dict()

    assert_close(run_steps(convert_gradient), run_steps(lambda grad: grad))


@pytest.mark.parametrize("case", ["sparse", "complex"])
def test_sparse_gradients_and_complex_parameters_match_adam(case, update_path):
    def run_steps(create_optimizer, sparse):
        torch.manual_seed(0)
        model = nn.Embedding(5, 3, sparse=sparse, dtype=torch.cfloat if case == "complex" else None)
        optimizer = create_optimizer(model)
        for _ in range(2):
            optimizer.zero_grad()
            rows = model.weight if case == "complex" else model(torch.tensor([1, 3, 1]))
            rows.abs().square().sum().backward()
            optimizer.step()
        return model.weight

    expected = run_steps(lambda model: torch.optim.Adam(model.parameters(), 0.1), False)
    assert_close(run_steps(lambda m: SplineOptimizer(m, 0, lr=0.1), case == "sparse"), expected)


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize(
    "apply_wrapper",
    [
        nn.utils.spectral_norm,
        nn.utils.weight_norm,
        parametrizations.spectral_norm,
        parametrizations.weight_norm,
        lambda linear: prune.l1_unstructured(linear, "weight", 0.5),
        lambda linear: prune.l1_unstructured(linear, "bias", 0.5),
    ],
)
def test_penalty_uses_effective_weights_of_reparametrized_layers(apply_wrapper):
    model = build_model(Spline(6, 3), nn.Linear(6, 6), Spline(6, 3), nn.Linear(6, 6))
    apply_wrapper(model[2]), apply_wrapper(model[4])
    mover = KnotMover(model, optimizer := SplineOptimizer(model, 0.01, 0.01, lr=0.02), 0.01)
    train_model(model, optimizer, after_step=lambda: mover.step(X, Y, mse_loss))
    train_model(model, optimizer, 1)
    initial_state = copy.deepcopy(model.state_dict())
    value, paper_layers = penalty(model, 1, 1), paper_form(model)
    assert_close(model.state_dict(), initial_state, rtol=0, atol=0)
    model.eval()(X)
    reference = build_model(model[1], nn.Linear(6, 6), model[3], nn.Linear(6, 6))
    reference[0], reference[5], reference[6] = model[0], model[5], model[6]
    for n in (2, 4):
        reference[n].load_state_dict({"weight": model[n].weight, "bias": model[n].bias})
    assert_close(value, penalty(reference, 1, 1))
    assert_close(paper_layers[1].weights, paper_form(reference)[1].weights)
    assert all(grad.isfinite().all() for grad in torch.autograd.grad(value, model[2].parameters()))


class IrregularModel(nn.Module):
    """Has shared, functional, frozen, unused and unsupported modules, and optional control flow."""

    def __init__(self, has_branch):
        super().__init__()
        self.has_branch, self.input_layer, self.output_layer = (
            has_branch,
            nn.Linear(4, 6),
            nn.Linear(6, 2),
        )
        self.shared, self.frozen = Spline(6, dim=-1), Spline(6).requires_grad_(False)
        self.unused = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), Spline(3))
        self.recurrent, self.dropout = nn.GRU(6, 6, batch_first=True), nn.Dropout(0.1)
        self.norm = nn.BatchNorm1d(6, track_running_stats=False)

    def forward(self, x):
        x = self.shared(self.input_layer(-x if self.has_branch and x.sum() > 1e9 else x))
        tokens = self.shared(self.recurrent(torch.stack([x, x.relu()], 1))[0])
        return self.output_layer(self.frozen(self.norm(self.dropout(x + tokens.mean(1)))))


@pytest.mark.parametrize("has_branch", [False, True])
def test_irregular_model_trains_and_parameters_without_gradient_are_unchanged(has_branch):
    torch.manual_seed(0)
    model = IrregularModel(has_branch)
    initial_state = copy.deepcopy(model.state_dict())
    mover = KnotMover(model, optimizer := SplineOptimizer(model, 1e-3, 1e-3, lr=0.02), 1e-3)
    train_model(model, optimizer, 40)
    mover.step(X, Y, mse_loss, population=len(X))
    assert mse_loss(model(X), Y) < 0.3 * Y.var() and model.shared.live.sum() < 48
    unchanged_keys = {
        name for name, tensor in model.state_dict().items() if tensor.equal(initial_state[name])
    }
    assert unchanged_keys == {
        name for name in initial_state if name.startswith(("frozen", "unused"))
    }
    for batch_size in (None, 16):
        certificates = zip(
            mover.layers, mover.largest_pulls(X, Y, mse_loss, batch_size), strict=True
        )
        assert [
            layer.activation for layer, certificate in certificates if not certificate.any()
        ] == [model.unused[2]]


def test_module_without_neurons_has_no_penalty_or_knot_moves():
    model = nn.LayerNorm(4)
    mover = KnotMover(model, SplineOptimizer(model, 0.1), 0.1)
    mover.step(X, X, mse_loss)
    assert penalty(model, 1, 1) == 0 and mover.largest_pulls(X, X, mse_loss) == []


@pytest.mark.slow
def test_compiled_training_and_knot_moves_match_eager():
    def run_training(apply_wrapper):
        model = apply_wrapper(inner_model := build_model())
        mover = KnotMover(model, optimizer := SplineOptimizer(model, 0.01, lr=0.02), 0.01)
        optimizer.step = apply_wrapper(optimizer.step)
        train_model(model, optimizer, 2, lambda: mover.step(X, Y, mse_loss))
        return inner_model.state_dict()

    assert_close(
        run_training(lambda f: torch.compile(f, backend="aot_eager")), run_training(lambda f: f)
    )


@pytest.mark.parametrize(
    "options", [{"lam": -1}, {"lr": -1}, {"weight_decay": torch.nan}, {"betas": (1, 0.9)}]
)
def test_invalid_arguments_raise(options):
    with pytest.raises(DsnError, match=next(iter(options))):
        SplineOptimizer(build_model(), **{"lam": 0} | options)
    with pytest.raises(DsnError, match="params="):
        SplineOptimizer(build_model().parameters(), 0)


@pytest.mark.slow
def test_threads_share_numba_workqueue_and_dynamo_is_not_imported():
    code = """if True:
        import sys, torch
        from concurrent.futures import ThreadPoolExecutor
        from dsn_cli import Spline, SplineOptimizer
        torch.set_num_threads(2)
        spline, x = Spline(64), torch.randn(2048, 64)
        with ThreadPoolExecutor(2) as pool:
            print(all(pool.map(lambda _: spline(x).equal(x.relu()), range(40))))
        optimizer = SplineOptimizer(spline, 0)
        optimizer.zero_grad()
        optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
        print("torch._dynamo" in sys.modules)
    """
    output = run_python(code, NUMBA_THREADING_LAYER="workqueue", NUMBA_NUM_THREADS="2")
    assert output.split() == ["True", "False"]


def test_kernels_compile_without_writable_cache(monkeypatch):
    from numba.core import caching

    from dsn_cli.kernels.jit import jit

    def raise_permission_error(*_, **__):
        raise PermissionError

    monkeypatch.setattr(caching.tempfile, "TemporaryFile", raise_permission_error)
    kernel = jit()(lambda x: x + 1)
    assert kernel(1) == 2 and kernel.stats.cache_path is None


@pytest.mark.slow
def test_documented_ddp_example_keeps_replicas_equal(tmp_path):
    page = (Path(__file__).parents[2] / "docs/library.md").read_text("utf-8")
    (example,) = (code for code in re.findall(r"(?s)```python\n(.*?)```", page) if "gloo" in code)
    checks = """
inner = model.module  # repeat with the wrapped module instead of the wrapper
optimizer = SplineOptimizer(inner, lam=1e-2, lr=1e-2)
for moves_knots in (True, False):
    nn.functional.mse_loss(model(x), y).backward()
    optimizer.step()
    if moves_knots:
        KnotMover(inner, optimizer, lam=1e-2).step(x, y, nn.functional.mse_loss)
local_model = nn.Sequential(nn.Linear(2, 1), Spline(1))  # must not wait for other processes
if distributed.get_rank() == 1:
    KnotMover(local_model, None, lam=1e-2).step(x, y, nn.functional.mse_loss)
unwrapped = nn.Sequential(nn.Linear(2, 1), nn.BatchNorm1d(1), Spline(1))
unwrapped(x)  # different statistics in each process, until an explicit group broadcasts them
SplineOptimizer(unwrapped, lam=1e-2).step()
torch.save(unwrapped[1].running_mean, f"independent{distributed.get_rank()}.pt")
SplineOptimizer(unwrapped, lam=1e-2, process_group=distributed.group.WORLD).step()
inner.explicit_group_norm = unwrapped[1]
state = {"model": inner.state_dict(), "moments": optimizer.state_dict()["state"]}
torch.save((x, state), f"{distributed.get_rank()}.pt")
"""
    last_line = "distributed.destroy_process_group()"
    (tmp_path / "train.py").write_text(example.replace(last_line, checks + last_line), "utf-8")
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    subprocess.run([*command, "train.py"], cwd=tmp_path, env=os.environ | loopback, check=True)
    (rank0_inputs, rank0_state), (rank1_inputs, rank1_state) = (
        torch.load(tmp_path / f"{rank}.pt") for rank in range(2)
    )
    assert not rank0_inputs.equal(rank1_inputs) and rank0_state["model"]["2.live"].sum() < 64
    assert_close(rank0_state, rank1_state, rtol=0, atol=0)
    assert not torch.equal(*(torch.load(tmp_path / f"independent{rank}.pt") for rank in range(2)))
