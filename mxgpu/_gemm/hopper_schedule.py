"""Which program sums what, and the warp that feeds it by TMA. `hopper_kernel` has the warps that multiply.

A unit is one tile over one slice of K. Units are dealt out in turn, but a last round that would leave programs idle is
shared out by steps, together with the round before it. A unit that is cut in two is begun by one program, first thing,
and ended by the next, last thing, from the running sums that the first one parked. So cutting changes no bit.
Where two programs fit a multiprocessor but the units would pair up on only a few, one for each shares them out.
Where second slices are short, the first programs are helpers that sum several of those each.

A program waits only for programs before it, which the GPU has started already.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mxgpu._gemm import config, hopper_ring
from mxgpu._gemm.shared import group_bounds, place_tile

# What becomes of a job's sums: they finish the tile, are left for the job that does, or are parked halfway.
FINISH, SLICE, PARK = gl.constexpr(0), gl.constexpr(1), gl.constexpr(2)
_JOB_WORDS = gl.constexpr(8)
_LINE, _TALLEST_BOX = gl.constexpr(config.LINE), gl.constexpr(hopper_ring.TALLEST_BOX)
_FULL, _EMPTY = gl.constexpr(hopper_ring.FULL // 8), gl.constexpr(hopper_ring.EMPTY // 8)
_JOB = gl.constexpr(hopper_ring.JOB // 32)
_GROUPS_AT_ONCE = gl.constexpr(128)
# Triton 3.9 has only the newer names, and 3.6 only the older.
_reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or gl.shared_memory_descriptor._reinterpret
_start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def controls(ring: gl.shared_memory_descriptor, slot: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """A slot's barriers, for when it is full and when it is empty, and the words of the job that starts there."""
    line = ring.index(SHAPE.controls + slot)
    barriers = _reinterpret(line, gl.int64, [_LINE // 8, 1], mbarrier.MBarrierLayout())
    words = _reinterpret(line, gl.int32, [_LINE // 4 // _JOB_WORDS, _JOB_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    return barriers.index(_FULL), barriers.index(_EMPTY), words.index(_JOB)


@gluon.jit
def _post_job(
    ring: gl.shared_memory_descriptor, slot: gl.tensor, phase: gl.tensor, job: gl.tuple, SHAPE: gl.constexpr
) -> None:
    _, empty, words = controls(ring, slot, SHAPE)
    index = gl.arange(0, _JOB_WORDS, gl.BlockedLayout([_JOB_WORDS], [32], [1], [0]))
    values = gl.zeros_like(index)
    for field in gl.static_range(len(job)):
        values = gl.where(index == field, job[field], values)
    mbarrier.wait(empty, phase)
    words.store(values)


@gluon.jit
def read_job(ring: gl.shared_memory_descriptor, slot: gl.tensor, phase: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """Steps, first row, end of the rows, column, group, where to resume from or -1, fate, and that fate's place."""
    full, _, words = controls(ring, slot, SHAPE)
    layout: gl.constexpr = gl.BlockedLayout([_JOB_WORDS], [32], [SHAPE.warps], [0])
    mbarrier.wait(full, phase)
    values = words.load(layout)
    job: gl.tuple = ()
    for field in gl.static_range(_JOB_WORDS):
        job += (gl.sum(gl.where(gl.arange(0, _JOB_WORDS, layout) == field, values, 0), 0),)
    return job


@gluon.jit
def _tiles_down(groups: gl.tuple, first: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """For each of the groups from `first` on."""
    offsets, count, M = groups
    group = first + gl.arange(0, _GROUPS_AT_ONCE, gl.BlockedLayout([_GROUPS_AT_ONCE // 32], [32], [1], [0]))
    start, end = group_bounds(offsets, gl.minimum(group, count - 1), M)
    return gl.where(group < count, gl.cdiv(end - start, SHAPE.block_m), 0)


@gluon.jit
def _add(one: gl.tensor, other: gl.tensor) -> gl.tensor:
    return one + other


@gluon.jit
def _find_group(groups: gl.tuple, down: gl.tensor, SHAPE: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The group that has the row of tiles with this index, and how many rows of tiles come before that group."""
    group, before, first = 0, 0, 0
    while group == first and first < groups[1]:
        tiles = _tiles_down(groups, first, SHAPE)
        passed = before + gl.associative_scan(tiles, 0, _add) <= down
        group += gl.sum(passed.to(gl.int32), 0)
        before += gl.sum(gl.where(passed, tiles, 0), 0)
        first += _GROUPS_AT_ONCE
    return group, before


@gluon.jit
def _locate(tile: gl.tensor, groups: gl.tuple, N: gl.tensor, SHAPE: gl.constexpr) -> gl.tuple:
    """A tile's first row, the end of its group's rows, its first column and its group."""
    group = 0
    if groups[0] is not None:
        across = gl.cdiv(N, SHAPE.block_n)
        group, before = _find_group(groups, tile // across, SHAPE)
        tile -= before * across
    start, end = group_bounds(groups[0], group, groups[2])
    row, column, _ = place_tile(tile, end - start, N, SHAPE.block_m, SHAPE.block_n, SHAPE.band)
    return start + row, end, column, group


@gluon.jit
def _fill(
    descriptors: gl.tuple, ring: gl.shared_memory_descriptor, slot: gl.tensor, phase: gl.tensor, at: gl.tuple,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """Start the copies for one slot of the ring. Positions along K count steps."""
    a, b, scales = descriptors
    row, column, first_step, slice_steps, b_first, scales_first = at
    full, empty, _ = controls(ring, slot, SHAPE)
    mbarrier.wait(empty, phase)
    mbarrier.expect(full, SHAPE.slot_bytes)
    for part in gl.static_range(SHAPE.parts):
        step, place = first_step + part * slice_steps, slot * SHAPE.parts + part
        line = SHAPE.b_start + place * SHAPE.b_size
        if scales is None:
            for n in gl.static_range(0, SHAPE.block_n, _TALLEST_BOX):
                _start_copy(b, [0, b_first + column + n, step * _LINE], full, ring.index(line + n))
        else:
            _start_copy(b, [b_first + column // 4, step * SHAPE.data_lines, 0], full, ring.index(line))
            corner = [scales_first + column // 128 * 4, step * SHAPE.pairs, column % 128 // 2]
            _start_copy(scales, corner, full, ring.index(SHAPE.scales_start + place * SHAPE.scales_size))
        line = place * SHAPE.chunks * SHAPE.block_m
        if SHAPE.whole_chunks:
            _start_copy(a, [step * SHAPE.chunks, row, 0], full, ring.index(line))
        else:
            for chunk in gl.static_range(SHAPE.chunks):
                corner = [0, row, (step * SHAPE.chunks + chunk) * _LINE]
                _start_copy(a, corner, full, ring.index(line + chunk * SHAPE.block_m))


@gluon.jit
def _share(
    units: gl.tensor, steps: gl.tensor, least_gain: gl.tensor, processors: gl.tensor, unpaired: gl.tensor
) -> gl.tuple:
    """How many units are dealt out whole, and this program's range of the steps of the others."""
    programs, program = gl.num_programs(0), gl.program_id(0)
    dealt, begin, end = units, 0, 0
    if units > processors and units <= unpaired:
        programs, least_gain = processors, 0
    if program >= programs:
        dealt = 0
    elif units > programs:
        left_over = units % programs
        if left_over > 0 and (programs - left_over) * steps >= least_gain:
            dealt = units - left_over - programs
            each, extra = steps + left_over * steps // programs, left_over * steps % programs
            begin = program * each + gl.minimum(program, extra)
            end = begin + each + (program < extra).to(gl.int32)
    return dealt, begin, end


@gluon.jit
def produce(descriptors: gl.tuple, ring: gl.shared_memory_descriptor, problem: gl.tuple, SHAPE: gl.constexpr) -> None:
    """Posts each job beside the slot of its first step, and last a job of no steps."""
    groups, N, per_group, division = problem
    most_tiles, steps, splits, least_gain, helpers, last_steps, processors, unpaired = division
    tiles = most_tiles
    if groups[0] is not None:
        down = 0
        for first_group in range(0, groups[1], _GROUPS_AT_ONCE):
            down += gl.sum(_tiles_down(groups, first_group, SHAPE), 0)
        # Offsets that fall could ask for more tiles than the workspace has room for.
        tiles = gl.minimum(down * gl.cdiv(N, SHAPE.block_n), most_tiles)
    dealt, begin, end = _share(tiles * splits, steps, least_gain, processors, unpaired)
    parking = most_tiles * (splits - 1) + gl.program_id(0)

    turn, stride = gl.program_id(0), gl.num_programs(0)
    if turn < helpers:
        stride, dealt = helpers, tiles
    elif helpers > 0:
        turn += tiles - helpers

    slot, phase = 0, 1
    while turn < dealt or begin < end:
        unit, first, last = turn, 0, steps
        if turn < dealt:
            turn += stride
        else:
            shared = (end - 1) // steps
            unit, first, last = dealt + shared, gl.maximum(begin - shared * steps, 0), end - shared * steps
            end = shared * steps
        # The first slice comes last, because it is the one to which the others are added.
        tile, split = unit % tiles, splits - 1 - unit // tiles
        row, rows_end, column, group = _locate(tile, groups, N, SHAPE)
        fate = gl.where(last < steps, PARK, gl.where(split > 0, SLICE, FINISH))
        place = gl.where(last < steps, parking, tile * (splits - 1) + gl.maximum(split - 1, 0))
        last = gl.where(split > 0, gl.minimum(last, last_steps), last)
        source = gl.where(first > 0, parking - 1, -1)
        _post_job(ring, slot, phase, (last - first, row, rows_end, column, group, source, fate, place), SHAPE)
        start = split * steps * SHAPE.parts
        for step in range(start + first, start + last):
            at = (row, column, step, steps, group * per_group[0], group * per_group[1])
            _fill(descriptors, ring, slot, phase, at, SHAPE)
            wraps = slot == SHAPE.stages - 1
            slot, phase = gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)
    _post_job(ring, slot, phase, (), SHAPE)
    mbarrier.arrive(controls(ring, slot, SHAPE)[0])
