"""Device functions that every GEMM kernel uses, and the kernel that finishes a split sum."""

import triton
import triton.language as tl

from mxgpu import codecs


@triton.jit
def group_bounds(offsets: tl.tensor, group: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """A group's first row and its end, kept inside the matrix whatever the offsets hold."""
    if offsets is None:
        return rows * 0, rows
    else:
        start = tl.minimum(tl.maximum(tl.load(offsets + group), 0), rows)
        end = tl.minimum(tl.maximum(tl.load(offsets + group + 1), start), rows)
        return start.to(tl.int32), end.to(tl.int32)


@triton.jit
def place_tile(
    tile: tl.tensor, M: tl.tensor, N: tl.tensor, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr, BAND: tl.constexpr = 8
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile's first row and column, and its slice of K. Tiles go down bands of columns, to share operands in L2."""
    down, across = (M + BLOCK_M - 1) // BLOCK_M, (N + BLOCK_N - 1) // BLOCK_N
    split, index = tile // (down * across), tile % (down * across)
    first = index // (down * BAND) * BAND
    width = tl.minimum(across - first, BAND)
    inside = index - first * down
    return inside // width * BLOCK_M, (first + inside % width) * BLOCK_N, split


@triton.jit
def apply_outer_scales(
    sums: tl.tensor, a_scale: tl.tensor, a_rows: tl.tensor, b_scale: tl.tensor, b_index: tl.tensor
) -> tl.tensor:
    """In the order of `mxref`'s models. `a_rows` is None unless a has a scale for each row."""
    if a_rows is not None and a_scale is not None:
        sums = apply_outer_scales(sums * tl.load(a_scale + a_rows), None, None, b_scale, b_index)
    elif a_scale is not None and b_scale is not None:
        sums *= tl.load(a_scale) * tl.load(b_scale + b_index)
    elif a_scale is not None:
        sums *= tl.load(a_scale)
    elif b_scale is not None:
        sums *= tl.load(b_scale + b_index)
    return sums


@triton.jit
def add_bias(sums: tl.tensor, bias: tl.tensor, group: tl.tensor, columns: tl.tensor, N: tl.tensor) -> tl.tensor:
    """`bias` is None, or contiguous with N entries a group. Launch with `memory.rounding_apart`."""
    if bias is not None:
        sums += tl.load(bias + group.to(tl.int64) * N + columns, columns < N)
    return sums


@triton.jit(do_not_specialize=["out_row", "out_column", "a_scale", "b_scale", "bias", "M", "N"])
def add_slices_kernel(
    out: tl.tensor, out_row: tl.tensor, out_column: tl.tensor, slices: tl.tensor,
    a_scale: tl.tensor, b_scale: tl.tensor, bias: tl.tensor, M: tl.tensor, N: tl.tensor,
    SPLIT: tl.constexpr, BLOCK: tl.constexpr, ALIGN: tl.constexpr, EARLY: tl.constexpr, BY_ROW: tl.constexpr,
) -> None:  # fmt: skip
    """Add contiguous (SPLIT, M, N) float32 sums from first to last. An EARLY launch overlaps the kernel before it."""
    N = N // ALIGN * ALIGN
    row = (tl.program_id(0) // tl.cdiv(N, BLOCK)).to(tl.int64)
    column = tl.program_id(0) % tl.cdiv(N, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    if EARLY:
        tl.extra.cuda.gdc_wait()
    sums = tl.load(slices + row * N + column, column < N)
    for split in tl.static_range(1, SPLIT):
        sums += tl.load(slices + (row + split * M) * N + column, column < N)
    sums = apply_outer_scales(sums, a_scale, row if BY_ROW else None, b_scale, 0)
    sums = add_bias(sums, bias, row * 0, column, N)
    along = column if out_column is None else column.to(tl.int64) * out_column
    tl.store(out + row * (out_row // ALIGN * ALIGN) + along, codecs.narrow(sums, out.dtype.element_ty), column < N)
