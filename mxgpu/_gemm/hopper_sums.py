"""A Hopper program's sums, and how they pass to another warpgroup, or through the workspace to another program.

Sums are a tuple of strips, as wgmma leaves them: in each, a thread has four of the sums of eight rows. In the workspace
each warp's sums have a flag, which the writer raises and the one reader lowers. A raised flag is four signalling NaNs,
which no arithmetic gives, so the workspace needs no clearing: calls share no state, and may run at once on any streams.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxgpu._gemm import config

_TRANSPOSE_BYTES = gl.constexpr(config.TRANSPOSE_BYTES)
FLAG_WORDS = gl.constexpr(8)  # float32 words for each warp, before a program's sums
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
def places(SHAPE: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 128 * SHAPE.warps, gl.BlockedLayout([4], [32], [SHAPE.warps], [0]))


@gluon.jit
def stacked(sums: gl.tuple, FIRST: gl.constexpr, COUNT: gl.constexpr, APART: gl.constexpr = 1) -> gl.tensor:
    """A power of two of strips along new last axes, with zeros for any that are missing. No value moves."""
    if COUNT > 1:
        return gl.join(stacked(sums, FIRST, COUNT // 2, 2 * APART), stacked(sums, FIRST + APART, COUNT // 2, 2 * APART))
    elif len(sums) > FIRST:
        return sums[FIRST]
    else:
        return gl.zeros_like(sums[0])


@gluon.jit
def _total(terms: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """Of (threads, values, parts), in order along the last axis. The terms meet through shared memory."""
    threads: gl.constexpr = terms.shape[0]
    values: gl.constexpr = terms.shape[1]
    if 4 * terms.numel > SHAPE.parts * _TRANSPOSE_BYTES:
        even, odd = gl.split(terms.reshape(threads, values // 2, 2, SHAPE.parts).permute(0, 1, 3, 2))
        return gl.join(_total(even, SHAPE), _total(odd, SHAPE)).reshape(threads, values)
    else:
        layout: gl.constexpr = gl.BlockedLayout([1, values, SHAPE.parts], [32, 1, 1], [SHAPE.warps, 1, 1], [1, 2, 0])
        terms = gl.convert_layout(terms, layout)
        if SHAPE.parts == 2:
            first, second = gl.split(terms)
            return first + second
        else:
            even, odd = gl.split(terms.reshape(threads, values, 2, 2))
            even, odd = gl.split(even), gl.split(odd)
            return even[0] + odd[0] + even[1] + odd[1]


@gluon.jit
def add_parts(sums: gl.tuple, SHAPE: gl.constexpr) -> gl.tuple:
    """Adds a deep program's warpgroups' sums. Of the totals they get a strip each in turn."""
    parts: gl.constexpr = SHAPE.parts
    totals: gl.tuple = ()
    for first in gl.static_range(0, len(sums), parts):
        terms = stacked(sums, first, parts).reshape(parts, 512, parts).permute(2, 1, 0).reshape(128 * parts, 4, parts)
        total = _total(terms, SHAPE).reshape(512 * parts)
        totals += (gl.convert_layout(total, sums[0].type.layout, assert_trivial=True),)
    return totals


@gluon.jit
def _area(workspace: gl.tensor, place: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    return workspace + place.to(gl.int64) * (SHAPE.warps * (FLAG_WORDS + 128 * SHAPE.strips))


@gluon.jit
def _first_strip(workspace: gl.tensor, place: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    return _area(workspace, place, SHAPE) + SHAPE.warps * FLAG_WORDS + places(SHAPE)


@gluon.jit
def _on_flags(
    PROGRAM: gl.constexpr, workspace: gl.tensor, place: gl.tensor, count: gl.tensor, SHAPE: gl.constexpr
) -> None:
    """Each of a warp's first `count` lanes takes that warp's flag in one place."""
    thread = gl.arange(0, 32 * SHAPE.warps, gl.BlockedLayout([1], [32], [SHAPE.warps], [0]))
    flags = _area(workspace, place + thread % 32, SHAPE) + thread // 32 * FLAG_WORDS
    gl.inline_asm_elementwise(PROGRAM, "=r,l,r", [flags, (thread % 32 < count).to(gl.int32)], gl.int32, False, 1)


@gluon.jit
def leave(sums: gl.tuple, workspace: gl.tensor, place: gl.tensor, SHAPE: gl.constexpr) -> None:
    start = _first_strip(workspace, place, SHAPE)
    for strip in gl.static_range(len(sums)):
        gl.store(start + strip * start.numel, sums[strip])
    _on_flags(_RAISE, workspace, place, 1, SHAPE)


@gluon.jit
def take(workspace: gl.tensor, place: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """The sums that are parked in that place, or zeros for place -1.

    The loads are masked, not skipped: given sums from two branches, ptxas makes every product wait for the last.
    """
    if place >= 0:
        _on_flags(_AWAIT, workspace, place, 1, SHAPE)
    start = _first_strip(workspace, place, SHAPE)
    sums: gl.tuple = ()
    for strip in gl.static_range(SHAPE.strips):
        sums += (gl.load(start + strip * start.numel, place >= 0, 0.0, cache_modifier=".cg"),)
    return sums


@gluon.jit
def add_slices(
    sums: gl.tuple, workspace: gl.tensor, place: gl.tensor, count: gl.tensor, SHAPE: gl.constexpr
) -> gl.tuple:
    """Adds what is left in `count` places, in order. Small tiles fetch several before they wait for one."""
    _on_flags(_AWAIT, workspace, place, count, SHAPE)
    at_once: gl.constexpr = min(max(12 // len(sums), 1), 4)
    for first in range(0, count, at_once):
        for index in gl.static_range(at_once):
            start = _first_strip(workspace, place + first + index, SHAPE)
            wanted = True if index == 0 else first + index < count
            totals: gl.tuple = ()
            for strip in gl.static_range(len(sums)):
                totals += (sums[strip] + gl.load(start + strip * start.numel, wanted, 0.0, cache_modifier=".cg"),)
            sums = totals
    return sums
