"""Numba intrinsics for a tile: a few rows of 16 floats that stay in vector registers.

LLVM's loop vectorizer cannot keep a block of inputs in registers across a loop over knots, so the
vectors are explicit. LLVM lowers them to the processor's instruction set. Sums have a fixed order,
and NaN follows IEEE semantics.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils, config
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 16
# Without AVX-512 a vector takes two of only 16 registers, and four rows would spill.
_CPU_FEATURES = config.CPU_FEATURES or binding.get_host_cpu_features().flatten()  # type: ignore[attr-defined]
TILE_ROWS = 2 if "+avx2" in _CPU_FEATURES and "+avx512f" not in _CPU_FEATURES else 4

# Callers omit an intrinsic's first argument, which Numba's type annotations do not express.
intrinsic: Any = extending.intrinsic

_INT64 = ir.IntType(64)
_INT32 = ir.IntType(32)


class Tile(types.Type):
    """The Numba type of `TILE_ROWS` vectors of `LANES` floats."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(name=f"Tile({dtype})")


@register_model(Tile)
class _TileModel(models.PrimitiveModel):
    def __init__(self, manager: Any, tile: Tile) -> None:
        vector = ir.VectorType(manager.lookup(tile.dtype).get_value_type(), LANES)
        super().__init__(manager, tile, ir.ArrayType(vector, TILE_ROWS))


def _unpack_rows(builder: Any, tile: Any) -> list[Any]:
    return cgutils.unpack_tuple(builder, tile, TILE_ROWS)


def _define_operator(operation: Callable[..., Any], instruction: str) -> None:
    @type_callable(operation)
    def infer_result_type(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Tile) and left == right else None

    @lower_builtin(operation, Tile, Tile)
    def generate_code(_: Any, builder: Any, __: Any, tiles: Any) -> Any:
        pairs = zip(*(_unpack_rows(builder, tile) for tile in tiles), strict=True)
        emit_instruction = getattr(builder, instruction)
        return cgutils.pack_array(
            builder, [emit_instruction(*pair, flags=["contract"]) for pair in pairs]
        )


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")


@intrinsic
def select_positive(_: Any, condition: Any, value: Any) -> Any:
    """Return a tile with `value` where `condition` > 0, and 0 elsewhere."""

    def generate_code(_: Any, builder: Any, __: Any, tiles: Any) -> Any:
        zero = ir.Constant(tiles[0].type.element, None)
        pairs = zip(*(_unpack_rows(builder, tile) for tile in tiles), strict=True)
        selected_rows = [
            builder.select(builder.fcmp_ordered(">", t, zero), v, zero) for t, v in pairs
        ]
        return cgutils.pack_array(builder, selected_rows)

    return value(condition, value), generate_code


@intrinsic
def cast_address(_: Any, address: Any, scalar: Any) -> Any:
    """Return the integer `address` as a pointer to values of the type of `scalar`."""
    pointer_type = types.CPointer(scalar)

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(pointer_type))

    return pointer_type(address, scalar), generate_code


def _get_vector_pointer(
    context: Any, builder: Any, array_type: Any, array: Any, offset: Any
) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), LANES)
    return builder.bitcast(builder.gep(data, [offset]), vector_type.as_pointer())


@intrinsic
def load_broadcast(_: Any, array: Any, offset: Any) -> Any:
    """Return a tile in which every row is the `LANES` values of `array` at `offset`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = builder.load(_get_vector_pointer(context, builder, array, *args), align=4)
        return cgutils.pack_array(builder, [vector] * TILE_ROWS)

    return Tile(array.dtype)(array, types.int64), generate_code


@intrinsic
def accumulate_tile(_: Any, array: Any, offset: Any, tile: Any) -> Any:
    """Add the sum of the rows of `tile` to the `LANES` values of `array` at `offset`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        pointer = _get_vector_pointer(context, builder, array, args[0], args[1])
        total, *remaining_rows = _unpack_rows(builder, args[2])
        for row in [*remaining_rows, builder.load(pointer, align=4)]:
            total = builder.fadd(total, row, flags=["contract"])
        builder.store(total, pointer, align=4)

    return types.void(array, types.int64, tile), generate_code


def _visit_rows(
    context: Any, builder: Any, array_type: Any, array: Any, window: Any
) -> Iterator[tuple[int, Any, Any]]:
    """Yield (row, pointer, mask) with `builder` positioned in the branch that accesses the row.

    `window` is (start, stride, width, end): row r is the `width` values from start + r·stride,
    truncated at `end`. The mask is None for a full row, and empty rows are skipped.
    """
    start, stride, width, end = cgutils.unpack_tuple(builder, window, 4)
    offsets = [builder.add(start, builder.mul(stride, _INT64(row))) for row in range(TILE_ROWS)]
    pointers = [
        _get_vector_pointer(context, builder, array_type, array, offset) for offset in offsets
    ]
    is_full_tile = builder.and_(
        builder.icmp_signed(">=", width, _INT64(LANES)),
        builder.icmp_signed("<=", builder.add(offsets[-1], _INT64(LANES)), end),
    )
    with builder.if_else(is_full_tile, likely=True) as (full_tile, partial_tile):
        with full_tile:
            yield from ((row, pointer, None) for row, pointer in enumerate(pointers))
        with partial_tile:
            for row, (offset, pointer) in enumerate(zip(offsets, pointers, strict=True)):
                remaining_count = builder.sub(end, offset)
                lane_count = builder.select(
                    builder.icmp_signed("<", remaining_count, width), remaining_count, width
                )
                # Masked access is slow without AVX-512, so only partial rows use it.
                is_full_row = builder.icmp_signed(">=", lane_count, _INT64(LANES))
                with builder.if_else(is_full_row) as (full_row, partial_row):
                    with full_row:
                        yield row, pointer, None
                    with (
                        partial_row,
                        builder.if_then(builder.icmp_signed(">", lane_count, _INT64(0))),
                    ):
                        yield row, pointer, _build_prefix_mask(builder, lane_count)


def _build_prefix_mask(builder: Any, lane_count: Any) -> Any:
    vector_type = ir.VectorType(_INT32, LANES)
    zeros = ir.Constant(vector_type, None)
    scalar_vector = builder.insert_element(zeros, builder.trunc(lane_count, _INT32), _INT32(0))
    broadcast_count = builder.shuffle_vector(scalar_vector, zeros, zeros)
    return builder.icmp_signed("<", ir.Constant(vector_type, list(range(LANES))), broadcast_count)


def _call_masked_intrinsic(
    builder: Any, name: str, bit_width: int, result_type: Any, args: list[Any]
) -> Any:
    function_type = ir.FunctionType(result_type, [arg.type for arg in args])
    full_name = f"llvm.masked.{name}.v{LANES}f{bit_width}.p0"
    function = cgutils.get_or_insert_function(builder.module, function_type, full_name)
    return builder.call(function, args)


@intrinsic
def load_tile(_: Any, array: Any, window: Any) -> Any:
    """Return the tile of `array` that `window` selects, zero-padded; see `_visit_rows`."""

    def generate_code(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        vector_type = context.get_value_type(signature.return_type).element
        rows = [
            cgutils.alloca_once_value(builder, ir.Constant(vector_type, None))
            for _ in range(TILE_ROWS)
        ]
        for row, pointer, mask in _visit_rows(context, builder, array, *args):
            if mask is None:
                value = builder.load(pointer, align=4)
            else:
                operands = [pointer, _INT32(4), mask, ir.Constant(vector_type, None)]
                value = _call_masked_intrinsic(
                    builder, "load", array.dtype.bitwidth, vector_type, operands
                )
            builder.store(value, rows[row])
        return cgutils.pack_array(builder, [builder.load(row) for row in rows])

    return Tile(array.dtype)(array, types.UniTuple(types.int64, 4)), generate_code


@intrinsic
def store_tile(_: Any, array: Any, window: Any, tile: Any) -> Any:
    """Write the lanes of `tile` that `window` selects to `array`; see `_visit_rows`."""

    def generate_code(context: Any, builder: Any, _: Any, args: Any) -> None:
        rows = _unpack_rows(builder, args[2])
        for row, pointer, mask in _visit_rows(context, builder, array, args[0], args[1]):
            if mask is None:
                builder.store(rows[row], pointer, align=4)
            else:
                operands = [rows[row], pointer, _INT32(4), mask]
                _call_masked_intrinsic(
                    builder, "store", array.dtype.bitwidth, ir.VoidType(), operands
                )

    return types.void(array, types.UniTuple(types.int64, 4), tile), generate_code
