"""Compares the Triton kernels with float64 autograd, on a GPU or in Triton's interpreter."""

import pytest
import torch

from dsn_cli import Spline
from dsn_cli.errors import DsnError
from dsn_cli.kernels import op, reference

from .support import DEVICE, IS_INTERPRETED, needs_gpu, needs_gpu_or_interpreter

pytestmark = needs_gpu_or_interpreter
triton = pytest.importorskip("triton")
gpu = pytest.importorskip("dsn_cli.kernels.gpu")

LAYOUTS = {
    "channels_first": lambda x: x,
    "channels_last": lambda x: x.movedim(1, -1).contiguous().movedim(-1, 1),
    "strided": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "channels_last_strided": lambda x: LAYOUTS["channels_last"](torch.cat([x, x], 1))[
        :, : x.shape[1]
    ],
    "transposed": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "unaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
    "expanded": lambda x: x[:1].expand(x.shape),
}


@pytest.fixture(autouse=True)
def _select_triton_backend(monkeypatch):
    if IS_INTERPRETED:
        monkeypatch.setattr(op, "get_backend", lambda _: gpu)
        monkeypatch.setattr(op, "load_feature_major_kernels", lambda: gpu)


@pytest.fixture
def empty_kernel_caches():
    """Clear the caches of launch plans and verified kernels before and after the test."""

    def clear_caches():
        gpu._create_verified_plan.cache_clear()
        gpu._verify_kernels.cache_clear()

    clear_caches()
    yield
    clear_caches()


def create_random_case(shape, dtype=torch.float32, slot_count=3, device=DEVICE):
    """Return an input, an output gradient, a table and live counts that vary by channel."""
    torch.manual_seed(1)
    x, grad = torch.randn(2, *shape, device=device).to(dtype)
    live = (slot_count - torch.arange(shape[1], device=device) * 2) % (slot_count + 1)
    return (
        x.clone(),
        grad.clone(),
        torch.randn(2 + 2 * slot_count, shape[1], device=device),
        live.int(),
    )


def compute_output_and_gradients(function, x, grad, table, live):
    """Return the output of `function` and the gradients of `x` and `table`."""
    x, table = x.detach().requires_grad_(), table.detach().requires_grad_()
    y = function(x, table, live)
    return y.detach(), *torch.autograd.grad(y, (x, table), grad)


def assert_matches_reference(x, grad, table, live):
    """Allow each result one rounding error in its dtype, plus float32 accumulation error."""
    results = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    expected = compute_output_and_gradients(
        reference.forward, x.double(), grad.double(), table.double(), live
    )
    assert [result.dtype for result in results] == [x.dtype, x.dtype, table.dtype]
    for result, expected_value in zip(results, expected, strict=True):
        atol = 1e-5 * expected_value.abs().max().item()
        rtol = torch.finfo(result.dtype).eps
        torch.testing.assert_close(result.double(), expected_value, rtol=rtol, atol=atol)


def test_values_and_gradients_match_known_results():
    table = torch.tensor([[1.0], [2.0], [3.0], [-4.0], [1.0], [-1.0]], device=DEVICE)
    x = torch.tensor([[-2.0], [1.0], [2.0]], device=DEVICE)  # x = 1 is at a knot
    live = torch.tensor([2], dtype=torch.int32, device=DEVICE)
    results = compute_output_and_gradients(op.apply_spline, x, torch.ones_like(x), table, live)
    y, slopes, grad_table = (result.flatten().tolist() for result in results)
    assert (y, slopes, grad_table) == ([-3, -5, -4], [2, -2, 1], [3, 1, 1, 5, -3, 8])


@pytest.mark.parametrize(
    "shape",
    [(1, 1), (5000, 3), (300, 16), (70, 130), (2, 3, 1, 1), (3, 2, 7, 7), (700, 2, 2, 3),
     (5, 2, 64, 36), (2, 2, 2, 3, 4)],
)  # fmt: skip
def test_kernels_match_reference_for_each_shape(shape):
    assert_matches_reference(*create_random_case(shape))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(9, 3), (3, 2, 8), (3, 2, 4, 5)])
def test_kernels_accept_any_input_and_gradient_strides(shape, layout):
    x, grad, table, live = create_random_case(shape)
    assert_matches_reference(LAYOUTS[layout](x), grad, table, live)
    assert_matches_reference(x, LAYOUTS[layout](grad), table.T.contiguous().T, live)


def test_channels_last_layout_is_preserved():
    x, grad, table, live = create_random_case((3, 2, 4, 5))
    x = LAYOUTS["channels_last"](x)
    y, grad_x, _ = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    assert y.stride() == grad_x.stride() == x.stride()


@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_accumulates_in_float32(dtype, layout):
    x, grad, table, live = create_random_case((20, 2, 16, 16), dtype)
    assert_matches_reference(LAYOUTS[layout](x), grad, table, live)


def test_float64_passes_gradcheck():
    x, _, table, live = create_random_case((4, 3, 2), torch.float64)
    inputs = (x.requires_grad_(), table.double().requires_grad_(), live)
    assert torch.autograd.gradcheck(op.apply_spline, inputs)


@pytest.mark.parametrize("shape", [(300, 12), (5, 3, 8)])
@pytest.mark.parametrize("slot_count", [1, 8, 9, 19])
def test_kernels_match_reference_for_each_slot_count(shape, slot_count):
    assert_matches_reference(*create_random_case(shape, slot_count=slot_count))


@pytest.mark.parametrize("shape", [(9, 3), (5, 3, 8)])
@pytest.mark.parametrize("live_counts", [[0, 0, 0], [0, 2, 9]])
def test_unused_slots_have_no_effect_and_zero_gradient(shape, live_counts):
    x, grad, table, live = create_random_case(shape, slot_count=19)
    live = live.new_tensor(live_counts)
    assert_matches_reference(x, grad, table, live)
    before = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    unused_mask = ~reference.compute_live_mask(table, live).repeat(2, 1)
    table[2:][unused_mask] = torch.nan
    after = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    assert all(map(torch.equal, before, after, strict=True))
    assert not after[2][2:][unused_mask].any()


@pytest.mark.parametrize("shape", [(9, 3), (5, 3, 8)])
def test_nan_propagates_only_within_its_channel(shape):
    x, grad, table, live = create_random_case(shape)
    x[2, 1], table[1] = torch.nan, 0
    y, _, grad_table = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    assert torch.equal(y.isnan(), x.isnan())
    assert grad_table.isnan().any(0).tolist() == [False, True, False]


@pytest.mark.parametrize("shape", [(300, 16), (5, 2, 64, 36)])
def test_int64_offsets_match_reference(shape, monkeypatch, empty_kernel_caches):
    monkeypatch.setattr(gpu, "_INT32_SIZE_LIMIT", 0)
    assert_matches_reference(*create_random_case(shape))


@pytest.mark.parametrize("shape", [(2**26 + 5, 64), (2**20 + 1, 4, 1024), (2**30 + 1, 1, 8)])
def test_last_offset_is_correct_beyond_uint32_range(shape):
    from .probe import store_last_offset

    plan = gpu._create_verified_plan(
        torch.Size(shape), True, 3, torch.float32, torch.device(DEVICE)
    )
    result = torch.zeros((), dtype=torch.int64, device=DEVICE)
    store_last_offset[(1,)](
        result, plan.tile_count - 1, plan.row_count, plan.plane_rows, plan.tiling
    )
    assert result.item() == torch.Size(shape).numel() - 1


@pytest.mark.parametrize(
    ("launcher_name", "corrupt_result", "message"),
    [
        ("_launch_forward", lambda y: y * 1.001, "incorrect values"),
        ("_launch_forward", lambda y: y * torch.nan, "incorrect values"),
        (
            "_launch_backward",
            lambda grads: (grads[0].flip(0), grads[1]),
            "incorrect input gradients",
        ),
        (
            "_launch_backward",
            lambda grads: (grads[0], grads[1] * 1.001),
            "incorrect coefficient gradients",
        ),
        ("_launch_forward", lambda y: 1 / 0, "Triton cannot run"),
    ],
)
def test_faulty_kernel_raises_on_every_call(
    launcher_name, corrupt_result, message, monkeypatch, empty_kernel_caches
):
    original_launcher = getattr(gpu, launcher_name)
    monkeypatch.setattr(
        gpu, launcher_name, lambda *arguments: corrupt_result(original_launcher(*arguments))
    )
    x, _, table, live = create_random_case((9, 3))
    for _ in range(2):
        with pytest.raises(DsnError, match=f"(?s){message}.*DSN_TRITON=0"):
            op.apply_spline(x, table, live)


def test_verification_runs_once_and_preserves_rng_state(empty_kernel_caches):
    x, _, table, live = create_random_case((9, 3))
    state = torch.get_rng_state()
    for batch in (x, x[:5]):
        op.apply_spline(batch, table, live)
    assert gpu._verify_kernels.cache_info().misses == 1
    assert torch.equal(torch.get_rng_state(), state)


@needs_gpu
def test_cuda_backend_is_triton():
    assert op.get_backend(torch.device("cuda", 0)) is gpu


@needs_gpu
@pytest.mark.parametrize("layout", ["channels_first", "channels_last"])
def test_large_input_is_correct_and_deterministic(layout):
    x, grad, table, live = create_random_case((64, 64, 32, 32), slot_count=8)
    x = LAYOUTS[layout](x)
    assert_matches_reference(x, grad, table, live)
    first, second = (
        compute_output_and_gradients(op.apply_spline, x, grad, table, live) for _ in range(2)
    )
    assert all(map(torch.equal, first, second, strict=True))


@needs_gpu
@pytest.mark.parametrize("shape", [(2**22 + 7, 64), (2, 70_000, 4)])
def test_program_count_can_exceed_second_grid_axis_limit(shape):
    x, _, table, live = create_random_case((2, *shape[1:]))
    y = op.apply_spline(x[:1].expand(shape), table, live)
    torch.testing.assert_close(y[-1:], reference.forward(x[:1], table, live))


@needs_gpu
@pytest.mark.parametrize("shape", [(2**25 + 1, 64), (2**19 + 1, 4, 1024)])
def test_input_size_can_exceed_int32_range(shape):
    torch.cuda.empty_cache()
    if torch.cuda.mem_get_info()[0] < 17 * 2**30:
        pytest.skip("needs 17 GiB of free GPU memory")
    tail, tail_grad, table, live = create_random_case((2, *shape[1:]), torch.float16)
    x, grad = tail.new_zeros(shape), tail.new_zeros(shape)
    x[-2:], grad[-2:] = tail, tail_grad
    y, grad_x, grad_table = compute_output_and_gradients(op.apply_spline, x, grad, table, live)
    expected = compute_output_and_gradients(op.apply_spline, tail, tail_grad, table, live)
    torch.testing.assert_close((y[-2:], grad_x[-2:], grad_table), expected, rtol=1e-3, atol=1e-3)


@needs_gpu
def test_kernels_run_on_non_current_device():
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    assert_matches_reference(*create_random_case((5, 3, 8), device="cuda:1"))
    assert torch.cuda.current_device() == 0


@needs_gpu
def test_device_mismatch_raises():
    with pytest.raises(RuntimeError, match="same device"):
        Spline(3)(torch.zeros(2, 3, device="cuda"))
