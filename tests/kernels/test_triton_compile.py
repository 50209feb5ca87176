"""Cross-compiles the Triton kernels for GPU targets and inspects their machine code."""

import re
import subprocess
from types import SimpleNamespace

import pytest
import torch

triton = pytest.importorskip("triton")
gpu = pytest.importorskip("dsn_cli.kernels.gpu")
GPUTarget = pytest.importorskip("triton.backends.compiler").GPUTarget
pytestmark = pytest.mark.skipif(triton.knobs.runtime.interpret, reason="TRITON_INTERPRET is set")

TARGETS = {
    "sm_75": GPUTarget("cuda", 75, 32),
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "sm_120": GPUTarget("cuda", 120, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
CHANNELS_FIRST, CHANNELS_LAST = torch.contiguous_format, torch.channels_last
IMAGE_SHAPE = (256, 64, 32, 32)


@pytest.fixture
def compile_kernels(monkeypatch):
    """A function that compiles both kernels for a target and returns their binaries and grids."""
    launch_records = []
    for kernel in (gpu.gpu_kernels.forward, gpu.gpu_kernels.backward):

        def compile_only(*arguments, grid, warmup, run=kernel.run, **options):
            binary = run(*arguments, grid=grid, warmup=True, **options)
            launch_records.append(SimpleNamespace(binary=binary, grid=grid))

        monkeypatch.setattr(kernel, "run", compile_only)
    monkeypatch.setattr(gpu, "_verify_kernels", lambda *_: None)

    def compile_for_target(target, shape, layout=CHANNELS_FIRST, dtype=torch.float32, slot_count=8):
        driver = SimpleNamespace(
            get_current_device=lambda: target,
            get_current_stream=lambda _: 0,
            get_current_target=lambda: TARGETS[target],
        )
        monkeypatch.setattr(triton.runtime.driver, "_active", driver)
        monkeypatch.setattr(torch.version, "hip", "7" if target.startswith("gfx") else None)
        x = torch.empty(shape, dtype=dtype, device="meta", memory_format=layout)
        table = torch.empty(2 + 2 * slot_count, shape[1], device="meta")
        live = torch.empty(shape[1], dtype=torch.int32, device="meta")
        gpu.forward(x, table, live)
        gpu.backward(x, x, table, live)
        return launch_records[-2:]

    return compile_for_target


def disassemble_kernel(binary, directory):
    """Return the opcodes of the entire kernel and those of its longest loop."""
    (path := directory / "kernel.cubin").write_bytes(binary.asm["cubin"])
    listing = subprocess.check_output(
        [triton.knobs.nvidia.cuobjdump.path, "-sass", path], text=True
    )
    lines = re.findall(r"/\*([0-9a-f]{4})\*/\s+(?:@\S+ )?([\w.]+)(.*);", listing)
    opcodes = [opcode for _, opcode, _ in lines]
    loops = [
        opcodes[int(operands.split("0x")[-1], 16) // 16 : index]  # 16 bytes per instruction
        for index, (_, opcode, operands) in enumerate(lines)
        if opcode.startswith("BRA")
    ]
    return opcodes, max(loops, key=len)


def count_opcodes(opcodes, *prefixes):
    return sum(opcode.startswith(prefixes) for opcode in opcodes)


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
@pytest.mark.parametrize(
    "layout", [CHANNELS_FIRST, CHANNELS_LAST], ids=["channels_first", "channels_last"]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.slow
def test_machine_code_uses_vector_stores_without_atomics_or_spills(
    compile_kernels, tmp_path, target, layout, dtype
):
    """The main loop must also have no communication between threads."""
    store_bits = 128 if layout == CHANNELS_FIRST else 16 * dtype.itemsize
    for launch in compile_kernels(target, IMAGE_SHAPE, layout, dtype):
        opcodes, loop_opcodes = disassemble_kernel(launch.binary, tmp_path)
        assert count_opcodes(loop_opcodes, "FFMA") >= 16
        assert count_opcodes(loop_opcodes, "SHFL", "BAR", "LDS", "STS") == 0
        assert count_opcodes(opcodes, "ATOM", "RED.", "REDG", "LDL", "STL") == 0
    store_opcodes = {opcode for opcode in loop_opcodes if opcode.startswith("STG")}
    assert store_opcodes == {"STG.E" if store_bits == 32 else f"STG.E.{store_bits}"}


@pytest.mark.parametrize(
    ("target", "shape", "options"),
    [
        ("sm_75", IMAGE_SHAPE, {"dtype": torch.float16}),
        ("sm_120", IMAGE_SHAPE, {"dtype": torch.float16, "layout": CHANNELS_LAST}),
        ("gfx942", IMAGE_SHAPE, {}),
        ("gfx942", IMAGE_SHAPE, {"dtype": torch.bfloat16, "layout": CHANNELS_LAST}),
        ("sm_80", (1, 1), {"slot_count": 1}),
        ("sm_80", (128, 259), {"slot_count": 49}),
        ("sm_90", (1, 3, 7, 7), {"slot_count": 3}),
        ("sm_90", (2, 70_000, 4), {"slot_count": 9}),
        ("sm_90", (2**18, *IMAGE_SHAPE[1:]), {}),
        ("sm_90", (2**33, 10), {}),
    ],
)
@pytest.mark.slow
def test_targets_and_extreme_shapes_compile_within_grid_limits(
    compile_kernels, target, shape, options
):
    for launch in compile_kernels(target, shape, **options):
        assert launch.binary.kernel.startswith(b"\x7fELF")
        (program_count,) = launch.grid
        assert 0 < program_count < 2**31


@pytest.mark.parametrize(
    ("first_shape", "second_shape"), [((1, 64), (999, 64)), (IMAGE_SHAPE, (1, 64, 2, 2))]
)
@pytest.mark.slow
def test_batch_or_image_size_change_reuses_compiled_kernel(
    compile_kernels, first_shape, second_shape
):
    for first_launch, second_launch in zip(
        compile_kernels("sm_90", first_shape), compile_kernels("sm_90", second_shape), strict=True
    ):
        assert first_launch.binary is second_launch.binary
