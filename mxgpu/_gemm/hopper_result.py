"""From a Hopper program's finished sums to the result: the outer scales, the bias, and the transposing store."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxgpu._gemm import config
from mxgpu._gemm.hopper_sums import stacked
from mxgpu._gemm.shared import add_bias, apply_outer_scales

_TRANSPOSE_BYTES = gl.constexpr(config.TRANSPOSE_BYTES)


@gluon.jit
def prefetch_scales(result: gl.tuple, group: gl.tensor, column: gl.tensor, N: gl.tensor, SHAPE: gl.constexpr) -> None:
    """So that `finish` does not wait for memory."""
    _, _, _, _, b_scale, b_scale_group, _ = result
    if b_scale is not None:
        where = b_scale + group * b_scale_group
        if SHAPE.folded:
            layout: gl.constexpr = gl.BlockedLayout([1], [32], [SHAPE.warps], [0])
            where += gl.minimum(column + gl.arange(0, SHAPE.block_n, layout), N - 1)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [where], gl.int32, False, 1)


@gluon.jit
def _matrix(sums: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    """These strips as (columns, rows). No value moves."""
    bands: gl.constexpr = SHAPE.warps // SHAPE.parts
    # Axes: warpgroup of a deep program, band, column, pair of rows, 8 columns, row, strip.
    digits = stacked(sums, FIRST, COUNT).reshape(SHAPE.parts, bands, 8, 4, 2, 2, COUNT)
    return digits.permute(1, 4, 2, 6, 0, 3, 5).reshape(16 * bands, 8 * SHAPE.parts * COUNT)


@gluon.jit
def _scaled(
    sums: gl.tensor, result: gl.tuple, group: gl.tensor, corner: gl.tuple, limits: gl.tuple, SHAPE: gl.constexpr
) -> gl.tensor:
    _, _, _, a_scale, b_scale, b_scale_group, bias = result
    m = gl.minimum(corner[0] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout)), limits[0] - 1)
    n = corner[1] + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))
    if SHAPE.folded:
        # A folded row's scale is part of its weights, so it comes first.
        row_scales = gl.load(b_scale + group * b_scale_group + gl.minimum(n, limits[1] - 1))
        sums = sums * row_scales[:, None] * gl.load(a_scale + m)[None, :]
    else:
        sums = apply_outer_scales(sums, a_scale, m[None, :] if SHAPE.by_row else None, b_scale, group * b_scale_group)
    return add_bias(sums, bias, group, n[:, None], limits[1])


@gluon.jit
def _store(values: gl.tensor, result: gl.tuple, corner: gl.tuple, limits: gl.tuple, SHAPE: gl.constexpr) -> None:
    """Transposes through shared memory."""
    out, out_row, out_column, _, _, _, _ = result
    vector: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    across: gl.constexpr = min(values.shape[0] // vector, 32)
    layout: gl.constexpr = gl.BlockedLayout([vector, 1], [across, 32 // across], [1, SHAPE.warps], [0, 1])
    m = corner[0] + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))
    n = corner[1] + gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))
    rows = m.to(gl.int64) * (out_row // SHAPE.out_align * SHAPE.out_align)
    columns = n if out_column is None else n.to(gl.int64) * out_column
    inside = (m < limits[0])[None, :] & (n < limits[1] // SHAPE.out_align * SHAPE.out_align)[:, None]
    gl.store(out + rows[None, :] + columns[:, None], gl.convert_layout(values, layout), inside)


@gluon.constexpr_function
def _runs(strips: int, longest: int) -> tuple[tuple[int, int], ...]:
    """The first and the count of each run. Counts are powers of two."""
    runs, first = [], 0
    while first < strips:
        runs.append((first, min(longest, 1 << (strips - first).bit_length() - 1)))
        first += runs[-1][1]
    return tuple(runs)


@gluon.jit
def finish(
    sums: gl.tuple, result: gl.tuple, group: gl.tensor, corner: gl.tuple, limits: gl.tuple, SHAPE: gl.constexpr
) -> None:
    """In runs of strips that are short enough to leave the ring its room."""
    dtype: gl.constexpr = result[0].dtype.element_ty
    strips: gl.constexpr = len(sums) // SHAPE.halves
    runs: gl.constexpr = _runs(strips, _TRANSPOSE_BYTES // (64 * dtype.primitive_bitwidth))
    for half in gl.static_range(SHAPE.halves):
        for run in gl.static_range(len(runs)):
            at = (corner[0] + 8 * SHAPE.parts * runs[run][0], corner[1] + half * SHAPE.block_n // 2)
            values = _matrix(sums, half * strips + runs[run][0], runs[run][1], SHAPE)
            _store(_scaled(values, result, group, at, limits, SHAPE).to(dtype), result, at, limits, SHAPE)
