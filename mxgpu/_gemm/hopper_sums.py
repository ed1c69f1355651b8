"""Where a warpgroup's sums go: to another program through the workspace, or to the result.

Sums are a tuple of (columns, rows) pieces. In the workspace each warp's sums have a flag, which the writer raises and
the one reader lowers. A raised flag is four signalling NaNs, which no arithmetic gives, so the workspace needs no
clearing: calls share no state, and may run at once on any streams.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxgpu._gemm import config
from mxgpu._gemm.shared import add_bias, apply_outer_scales

FLAG_WORDS = gl.constexpr(32)  # float32 words before each warpgroup's sums
_TRANSPOSE_BYTES = gl.constexpr(config.TRANSPOSE_BYTES)
_RAISED = "0x7FA35C91FF96D2E7"  # each half of a flag
_RAISE = gl.constexpr(f"""{{
    .reg .pred mine; .reg .b64 half; .reg .b128 flag;
    setp.ne.u32 mine, $2, 0; mov.b64 half, {_RAISED}; mov.b128 flag, {{half, half}};
    bar.warp.sync -1;
    @mine st.release.gpu.global.b128 [$1], flag;
    mov.b32 $0, 0;
}}""")
_AWAIT = gl.constexpr(f"""{{
    .reg .pred mine, waits; .reg .b64 half, other; .reg .b128 flag;
    setp.ne.u32 mine, $2, 0; mov.b64 half, {_RAISED}; mov.b128 flag, {{half, half}};
    POLL:
    @mine ld.acquire.gpu.global.b128 flag, [$1];
    mov.b128 {{half, other}}, flag; setp.ne.u64 waits, half, {_RAISED}; setp.ne.or.u64 waits, other, half, waits;
    vote.sync.any.pred waits, waits, -1;
    @waits bra.uni POLL;
    mov.b64 half, 0; mov.b128 flag, {{half, half}};
    @mine st.relaxed.gpu.global.b128 [$1], flag;
    bar.warp.sync -1;
    mov.b32 $0, 0;
}}""")


@gluon.jit
def _area(workspace: gl.tensor, place: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr) -> gl.tensor:
    words: gl.constexpr = FLAG_WORDS + SHAPE.columns * SHAPE.block_m
    return workspace + (place.to(gl.int64) * SHAPE.warpgroups + OWNER) * words


@gluon.jit
def _on_flags(
    PROGRAM: gl.constexpr, workspace: gl.tensor, place: gl.tensor, count: gl.tensor,
    OWNER: gl.constexpr, SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """Each of a warp's first `count` lanes takes that warp's flag in one place."""
    thread = gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0]))
    flags = _area(workspace, place + thread % 32, OWNER, SHAPE) + thread // 32 * (FLAG_WORDS // 4)
    gl.inline_asm_elementwise(PROGRAM, "=r,l,r", [flags, (thread % 32 < count).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def _flat(piece: gl.tensor) -> gl.tensor:
    """In an order in which each thread has four adjacent sums, and a warp 512 adjacent bytes."""
    digits = piece.reshape(piece.shape[0] // 16, 2, 8, piece.shape[1] // 8, 4, 2)
    return digits.permute(3, 0, 2, 4, 1, 5).reshape(piece.numel)


@gluon.jit
def _unflat(flat: gl.tensor, like: gl.tensor) -> gl.tensor:
    digits = flat.reshape(like.shape[1] // 8, like.shape[0] // 16, 8, 4, 2, 2)
    piece = digits.permute(1, 4, 2, 0, 3, 5).reshape(like.shape[0], like.shape[1])
    return gl.convert_layout(piece, like.type.layout, assert_trivial=True)


@gluon.jit
def leave(sums: gl.tuple, workspace: gl.tensor, place: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr) -> None:
    start = _area(workspace, place, OWNER, SHAPE) + FLAG_WORDS
    for piece in gl.static_range(len(sums)):
        flat = _flat(sums[piece])
        gl.store(start + gl.arange(0, flat.numel, flat.type.layout), flat)
        start += flat.numel
    _on_flags(_RAISE, workspace, place, 1, OWNER, SHAPE)


@gluon.jit
def _fetch(like: gl.tuple, area: gl.tensor, wanted: gl.tensor) -> gl.tuple:
    start = area + FLAG_WORDS
    sums: gl.tuple = ()
    for piece in gl.static_range(len(like)):
        where = start + gl.arange(0, like[piece].numel, _flat(like[piece]).type.layout)
        sums += (_unflat(gl.load(where, wanted, 0.0, cache_modifier=".cg"), like[piece]),)
        start += like[piece].numel
    return sums


@gluon.jit
def take(like: gl.tuple, workspace: gl.tensor, place: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    _on_flags(_AWAIT, workspace, place, 1, OWNER, SHAPE)
    return _fetch(like, _area(workspace, place, OWNER, SHAPE), True)


@gluon.jit
def add(sums: gl.tuple, terms: gl.tuple) -> gl.tuple:
    totals: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        totals += (sums[piece] + terms[piece],)
    return totals


@gluon.jit
def add_slices(
    sums: gl.tuple, workspace: gl.tensor, place: gl.tensor, count: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Adds what is left in `count` places, in order. Small tiles fetch several before they wait for one."""
    _on_flags(_AWAIT, workspace, place, count, OWNER, SHAPE)
    at_once: gl.constexpr = min(max(6144 // (SHAPE.columns * SHAPE.block_m), 1), 4)
    for first in range(0, count, at_once):
        slices: gl.tuple = ()
        for index in gl.static_range(at_once):
            area = _area(workspace, place + first + index, OWNER, SHAPE)
            slices += (_fetch(sums, area, True if index == 0 else first + index < count),)
        for index in gl.static_range(at_once):
            sums = add(sums, slices[index])
    return sums


@gluon.jit
def _store(values: gl.tensor, result: gl.tuple, corner: gl.tuple, limits: gl.tuple, ALIGN: gl.constexpr) -> None:
    """Transposes through shared memory, in pieces small enough to leave the ring its room."""
    out, out_row, out_column, _, _, _, _ = result
    row, column = corner
    width: gl.constexpr = values.shape[0]
    height: gl.constexpr = values.shape[1]
    vector: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    if width * height * 16 // vector > _TRANSPOSE_BYTES:
        upper, lower = gl.split(values.reshape(width, 2, height // 2).permute(0, 2, 1))
        _store(upper, result, corner, limits, ALIGN)
        _store(lower, result, (row + height // 2, column), limits, ALIGN)
    else:
        layout: gl.constexpr = gl.BlockedLayout([vector, 1], [width // vector, 32 * vector // width], [1, 4], [0, 1])
        n = column + gl.arange(0, width, gl.SliceLayout(1, layout))
        m = row + gl.arange(0, height, gl.SliceLayout(0, layout))
        rows = m.to(gl.int64) * (out_row // ALIGN * ALIGN)
        columns = n if out_column is None else n.to(gl.int64) * out_column
        inside = (m < limits[0])[None, :] & (n < limits[1] // ALIGN * ALIGN)[:, None]
        gl.store(out + rows[None, :] + columns[:, None], gl.convert_layout(values, layout), inside)


@gluon.jit
def prefetch_scales(result: gl.tuple, group: gl.tensor, column: gl.tensor, N: gl.tensor, SHAPE: gl.constexpr) -> None:
    """So that `finish` does not wait for memory."""
    _, _, _, _, b_scale, b_scale_group, _ = result
    if b_scale is not None:
        where = b_scale + group * b_scale_group
        if SHAPE.folded:
            where += gl.minimum(column + gl.arange(0, SHAPE.columns, gl.BlockedLayout([1], [32], [4], [0])), N - 1)
        gl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [where], gl.int32, False, 1)


@gluon.jit
def _scaled(
    sums: gl.tensor, result: gl.tuple, group: gl.tensor, corner: gl.tuple, limits: gl.tuple, SHAPE: gl.constexpr
) -> gl.tensor:
    _, _, _, a_scale, b_scale, b_scale_group, _ = result
    m = gl.minimum(corner[0] + gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout)), limits[0] - 1)
    if SHAPE.folded:
        # A folded row's scale is part of its weights, so it comes first.
        n = gl.minimum(corner[1] + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout)), limits[1] - 1)
        return sums * gl.load(b_scale + group * b_scale_group + n)[:, None] * gl.load(a_scale + m)[None, :]
    else:
        return apply_outer_scales(sums, a_scale, m[None, :] if SHAPE.by_row else None, b_scale, group * b_scale_group)


@gluon.jit
def finish(
    sums: gl.tuple, result: gl.tuple, group: gl.tensor, corner: gl.tuple, limits: gl.tuple, SHAPE: gl.constexpr
) -> None:
    row, column = corner
    for piece in gl.static_range(len(sums)):
        values = _scaled(sums[piece], result, group, (row, column), limits, SHAPE)
        if result[6] is not None:
            n = column + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))
            values = add_bias(values, result[6], group, n[:, None], limits[1])
        _store(values.to(result[0].dtype.element_ty), result, (row, column), limits, SHAPE.out_align)
        row += values.shape[1]
