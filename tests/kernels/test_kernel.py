"""Compares the fused CPU kernel with the reference, and the reference with autograd."""

import weakref

import pytest
import torch

from dsn_cli import Spline
from dsn_cli.kernels import cpu, op, reference

SHAPES = [
    (1, 1), (7, 1), (100, 2), (33, 3), (5, 16), (67, 17), (130, 259),
    (3, 5, 7), (2, 3, 7, 7), (9, 20, 8, 8), (2, 4, 1, 1), (2, 3, 2, 3, 5),
]  # fmt: skip
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda x: torch.stack([x, x], -1)[..., 0],
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
}


def create_random_case(shape, dtype=torch.float64, slot_count=5):
    """Return a random input, output gradient, table and live counts."""
    torch.manual_seed(0)
    table = torch.randn(2 + 2 * slot_count, shape[1], dtype=dtype)
    live = torch.randint(0, slot_count + 1, shape[1:2], dtype=torch.int32)
    return torch.randn(shape, dtype=dtype), torch.randn(shape, dtype=dtype), table, live


def assert_matches_autograd(kernel, x, grad, table, live, tolerance):
    exact_x, exact_table = (t.double().clone().requires_grad_() for t in (x, table))
    expected = reference.forward(exact_x, exact_table, live)
    expected.backward(grad.double())
    actual = (kernel.forward(x, table, live), *kernel.backward(grad, x, table, live))
    for actual_value, expected_value in zip(
        actual, (expected, exact_x.grad, exact_table.grad), strict=True
    ):
        assert actual_value.dtype == x.dtype
        atol = tolerance * (1 + expected_value.abs().max().item())
        torch.testing.assert_close(actual_value.double(), expected_value, rtol=0, atol=atol)


def test_values_match_known_results():
    spline = Spline.from_coefficients([1.0], [2.0], [[3.0, -4.0]], [[1.0, -1.0]])
    y = spline(torch.tensor([[-2.0], [0.0], [2.0]]))
    assert y.flatten().tolist() == [1 - 4, 1 - 4, 1 + 4 + 3 - 12]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-13)])
def test_fused_kernel_matches_reference(shape, layout, dtype, tolerance):
    x, grad, table, live = create_random_case(shape, dtype)
    assert_matches_autograd(cpu, LAYOUTS[layout](x), grad, table, live, tolerance)


@pytest.mark.parametrize("shape", SHAPES)
def test_reference_backward_matches_autograd(shape):
    assert_matches_autograd(reference, *create_random_case(shape), 1e-13)


@pytest.mark.parametrize("shape", [(1001, 70), (9, 7, 33, 33), (1, 1, 70_001)])
def test_parallel_kernel_is_correct_deterministic_and_preserves_thread_count(shape):
    x, grad, table, live = create_random_case(shape, torch.float32)
    original_thread_count = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert_matches_autograd(cpu, x, grad, table, live, 1e-5)
        first, second = (cpu.backward(grad, x, table, live)[1] for _ in range(2))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(original_thread_count)
    assert torch.equal(first, second)


def test_gradients_match_finite_differences():
    x, _, table, live = create_random_case((4, 3, 2))
    inputs = (x.requires_grad_(), table.requires_grad_(), live)
    assert torch.autograd.gradcheck(op.apply_spline, inputs, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(op.apply_spline, inputs)


def test_derivative_at_knot_matches_relu():
    x = torch.zeros(3, 2, requires_grad=True)
    Spline(2)(x).sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("shape", [(5, 3), (5, 3, 4)])
def test_nan_propagates_only_within_its_channel(shape):
    x, grad, table, live = create_random_case(shape, torch.float32)
    x[2, 1] = torch.nan
    assert torch.equal(cpu.forward(x, table, live).isnan(), x.isnan())
    assert cpu.backward(grad, x, table, live)[1].isnan().any(0).tolist() == [False, True, False]


def test_recomputation_frees_outputs_and_preserves_gradients():
    x, _, table, live = create_random_case((4, 3, 2))
    table.requires_grad_()
    with op.recompute_spline_outputs():
        y = op.apply_spline(x, table, live)
        loss, storage_ref = y.square().sum(), weakref.ref(y.untyped_storage())
    del y
    assert storage_ref() is None
    expected = torch.autograd.grad(op.apply_spline(x, table, live).square().sum(), table)
    assert torch.equal(torch.autograd.grad(loss, table)[0], expected[0])


def test_cpu_backend_is_fused_kernel():
    assert op.get_backend(torch.device("cpu")) is cpu


def test_empty_batch_returns_empty_output():
    assert Spline(3)(torch.zeros(0, 3)).shape == (0, 3)


@pytest.mark.parametrize(
    ("table", "live"),
    [
        (torch.zeros(4, 2), torch.ones(3, dtype=torch.int32)),
        (torch.zeros(4, 3), torch.ones(2, dtype=torch.int32)),
        (torch.zeros(4, 3, device="meta"), torch.ones(3, dtype=torch.int32)),
        (torch.zeros(4, 3), torch.ones(3, dtype=torch.int32, device="meta")),
    ],
)
def test_cpu_kernel_rejects_coefficients_of_another_width_or_device(table, live):
    with pytest.raises(ValueError, match="The input has 3 channels on the CPU"):
        cpu.forward(torch.zeros(5, 3), table, live)
