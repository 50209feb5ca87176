"""Tests of `Spline` and the library functions in user-written torch code."""

import copy
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad

from dsn_cli import Spline, lipschitz_bounds, paper_form, penalty, to_splines
from dsn_cli.errors import DsnError
from dsn_cli.kernels import reference


@pytest.fixture
def model():
    torch.manual_seed(0)
    spline = Spline.from_coefficients(*torch.randn(2, 5), *torch.randn(2, 5, 3))
    return nn.Sequential(nn.Linear(4, 5), spline, nn.Linear(5, 2))


@pytest.fixture
def x():
    return torch.randn(7, 4, generator=torch.Generator().manual_seed(1))


def evaluate_formula(model, x):
    """Return the output of `model` with its spline evaluated directly from eq. 18."""
    b1, b2, a, tau = model[1].coefficients()
    u = model[0](x)
    return model[2](b1 + b2 * u + (a * torch.relu(u[..., None] - tau)).sum(-1))


@pytest.mark.slow
def test_documented_example_fits_with_few_knots():
    markdown = (Path(__file__).parents[2] / "docs/library.md").read_text("utf-8")
    exec(re.search(r"```python\n(.*?)```", markdown, re.DOTALL)[1], namespace := {})
    assert (
        nn.functional.mse_loss(namespace["model"](namespace["x"]), namespace["y"])
        < 0.02 * namespace["y"].var()
    )
    assert 0 < paper_form(namespace["model"])[0].knots().float().mean() < 4


def test_state_dict_deepcopy_and_pickle_preserve_outputs(model, x):
    model[1].live[0] = 1
    reloaded = nn.Sequential(nn.Linear(4, 5), Spline(5, 3), nn.Linear(5, 2))
    reloaded.load_state_dict(model.state_dict())
    for model_copy in (reloaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(model_copy(x), model(x))


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16, torch.float16])
def test_output_and_gradient_follow_module_dtype(model, x, dtype):
    expected = model(x)
    y = model.to(dtype)(x.to(dtype))
    y.sum().backward()
    assert y.dtype == model[1].table.grad.dtype == dtype
    torch.testing.assert_close(y.float(), expected, atol=0.05, rtol=0.05)


def test_autocast_keeps_table_gradient_in_float32(model, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = model(x)
    y.sum().backward()
    assert model[1].table.grad.dtype == torch.float32
    torch.testing.assert_close(y.float(), model(x), atol=0.05, rtol=0.05)


@pytest.mark.parametrize("dim", [1, -1])
@pytest.mark.slow
def test_compile_uses_fused_kernels_without_graph_breaks(model, x, dim, monkeypatch):
    model[1].dim = dim
    expected = torch.autograd.grad(evaluate_formula(model, x).sum(), list(model.parameters()))
    monkeypatch.setattr(reference, "unpack_table", None)
    y = torch.compile(model, backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(torch.autograd.grad(y.sum(), list(model.parameters())), expected)


def test_eager_mode_does_not_use_reference(model, x, monkeypatch):
    expected = torch.autograd.grad(evaluate_formula(model, x).sum(), model[1].table)
    monkeypatch.setattr(reference, "unpack_table", None)
    torch.testing.assert_close(torch.autograd.grad(model(x).sum(), model[1].table), expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 3, 1, 2), (3, 2, 1, 0)])
def test_custom_op_passes_opcheck(model, order):
    x = torch.randn(5, 5, 5, 5).permute(order).requires_grad_()
    results = torch.library.opcheck(torch.ops.dsn.spline, (x, model[1].table, model[1].live))
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_func_transform_compiles(model, x):
    compute_input_gradients = torch.func.vmap(torch.func.grad(lambda row: model(row[None]).sum()))
    compiled = torch.compile(compute_input_gradients, backend="aot_eager", fullgraph=True)
    expected = torch.func.grad(lambda x: evaluate_formula(model, x).sum())(x)
    torch.testing.assert_close(compiled(x), expected)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.slow
def test_exported_graph_has_no_custom_ops(model, x, strict):
    program = torch.export.export(model, (x,), strict=strict)
    assert not any("dsn" in str(node.target) for node in program.graph.nodes)
    torch.testing.assert_close(program.module()(x), evaluate_formula(model, x))


def test_forward_mode_derivatives_match_formula(model, x):
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, torch.ones_like(x))
        tangents = [
            forward_ad.unpack_dual(y).tangent for y in (model(dual), evaluate_formula(model, dual))
        ]
    torch.testing.assert_close(*tangents)


@pytest.mark.parametrize("jacobian", [torch.func.jacrev, torch.func.jacfwd])
def test_func_jacobians_match_formula(model, x, jacobian):
    actual = torch.func.vmap(jacobian(lambda row: model(row[None])[0]))(x)
    torch.testing.assert_close(
        actual, torch.func.vmap(jacobian(lambda row: evaluate_formula(model, row)))(x)
    )


def test_second_derivatives_match_formula(model, x):
    def compute_penalty_gradients(function):
        (input_gradient,) = torch.autograd.grad(function(x).square().sum(), x, create_graph=True)
        return torch.autograd.grad(input_gradient.square().sum(), list(model.parameters()))

    x.requires_grad_()
    torch.testing.assert_close(
        compute_penalty_gradients(model),
        compute_penalty_gradients(lambda x: evaluate_formula(model, x)),
    )


def test_output_supports_in_place_operations():
    x = torch.randn(2, 3, 4, 4).to(memory_format=torch.channels_last).requires_grad_()
    Spline(3)(x).mul_(2).sum().backward()
    assert torch.equal(x.grad, 2.0 * (x > 0))


def test_to_splines_preserves_outputs():
    from torchvision.models import resnet18

    class MixedActivationModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.resnet, self.linear, self.prelu = (
                resnet18(num_classes=6),
                nn.Linear(6, 4),
                nn.PReLU(),
            )

        def forward(self, x):
            x = nn.functional.leaky_relu(self.resnet(x), 0.2)
            return self.prelu(self.linear(x)).neg().relu()

    original, images = MixedActivationModel().eval(), torch.randn(2, 3, 32, 32)
    converted = to_splines(original, images[:1])
    assert sum(isinstance(module, Spline) for module in converted.modules()) == 20
    assert not any(isinstance(module, Spline) for module in original.modules())
    assert not converted.training
    torch.testing.assert_close(converted(images), original(images))
    assert penalty(converted, 1e-3).isfinite()


def test_penalty_finds_splines_in_untraceable_module(model):
    class BranchingModel(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = model

        def forward(self, x):
            return self.inner(x) if x.sum() > 0 else x

    assert penalty(BranchingModel(), 1) == penalty(model, 1)


def test_shape_error_reports_expected_and_actual_shapes():
    with pytest.raises(DsnError, match=r"\(batch, 3, …\).*\(2, 4\)"):
        Spline(3)(torch.zeros(2, 4))


@pytest.mark.slow
def test_library_imports_neither_hydra_nor_mlflow():
    code = "import sys; from dsn_cli import *; print({'hydra', 'mlflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


class TokenModel(nn.Module):
    """Sequence length equals feature count, so a spline on the wrong axis raises no error."""

    def __init__(self):
        super().__init__()
        self.linear, self.conv, self.dropout = nn.Linear(4, 4), nn.Conv1d(4, 4, 1), nn.Dropout()

    def forward(self, x):
        x = self.dropout(x + self.linear(x)).relu()
        x = self.conv(x.transpose(1, 2)).relu()
        return self.conv(x).permute(0, 2, 1).relu()


def test_to_splines_infers_feature_dimension():
    model, x = TokenModel().eval(), torch.randn(3, 4, 4)
    converted = to_splines(model, x)
    assert [m.dim for m in converted.modules() if isinstance(m, Spline)] == [-1, 1, -1]
    assert torch.allclose(converted(x), model(x), atol=1e-6)
    with pytest.raises(DsnError, match="which axis"):
        to_splines(nn.Sequential(nn.ReLU()), x)


def test_to_splines_reports_unsupported_activations():
    x = torch.randn(3, 4)
    with pytest.raises(DsnError, match="no spline equals GELU"):
        to_splines(nn.Sequential(nn.Linear(4, 4), nn.GELU()), x)
    with pytest.warns(UserWarning, match="GELU"):
        to_splines(nn.Sequential(nn.Linear(4, 4), nn.GELU(), nn.ReLU()), x)


@pytest.mark.parametrize(
    "apply_spectral_norm", [nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm]
)
def test_lipschitz_bounds_preserves_spectral_norm_state(apply_spectral_norm):
    model = nn.Sequential(apply_spectral_norm(nn.Linear(30, 30)), Spline(30)).train()
    initial_state = {name: value.clone() for name, value in model.state_dict().items()}
    lipschitz_bounds(model, (30,), quick=True)
    assert model.training
    assert all(value.equal(initial_state[name]) for name, value in model.state_dict().items())


def test_fused_penalty_matches_autograd_after_model_changes():
    torch.manual_seed(0)
    spline = Spline.from_coefficients(*torch.randn(2, 4), *torch.randn(2, 4, 3))
    model = nn.Sequential(nn.Linear(3, 4), spline, nn.Linear(4, 2, bias=False))
    for modify_model in (model.float, model.double, lambda: model.append(Spline(2).double())):
        modify_model()
        autograd_penalty = penalty(model, torch.tensor(0.25), 0.125)
        results = [
            (value, torch.autograd.grad(2 * value, list(model.parameters())))
            for value in (penalty(model, 0.25, 0.125), autograd_penalty)
        ]
        torch.testing.assert_close(*results)
