"""The Hopper GEMM, in Gluon: one warp feeds a ring of shared memory by TMA, and warpgroups multiply from it.

It computes the transposed product, so that prepared weights can reach the tensor core through registers and a few
activation rows need no padding to 64. The warpgroups either own `columns` weight rows each and share the activations,
or, when `deep`, own one slice of K each and add their sums in order at the end. A tensor's sizes are powers of two, so
a `block_m` such as 160 is several pieces, which meet the same decoded weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxgpu._gemm.hopper_decode import decode_chunk
from mxgpu._gemm.hopper_schedule import FINISH, JOB_WORDS, PARK, advance, produce, read_job
from mxgpu._gemm.hopper_sums import add, add_slices, finish, leave, prefetch_scales, take


@gluon.jit
def _zeros(a_ring: gl.shared_memory_descriptor, SHAPE: gl.constexpr) -> gl.tensor:
    rows: gl.constexpr = a_ring.shape[-2]
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, rows, SHAPE.chunk // 4])
    return gl.full([SHAPE.columns, rows], 0, gl.float32, layout)


@gluon.jit
def _start_product(
    weights: gl.tensor, a_ring: gl.shared_memory_descriptor, place: gl.tensor, sums: gl.tensor,
    CHUNK: gl.constexpr, SHAPE: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    chunks: gl.constexpr = SHAPE.block_k // SHAPE.chunk
    rows: gl.constexpr = a_ring.shape[-2]
    if len(a_ring.shape) == 4:
        activations = a_ring.index(place).reshape([chunks * rows, SHAPE.chunk]).slice(CHUNK * rows, rows)
    else:
        activations = a_ring.index(place * chunks + CHUNK)
    if SHAPE.decoder is not None:
        operand: gl.constexpr = gl.DotOperandLayout(0, sums.type.tensor_type.layout, SHAPE.chunk // 32)
        weights = gl.convert_layout(weights, operand, assert_trivial=True)
    return hopper.warpgroup_mma(weights, activations.permute((1, 0)), sums, is_async=True)


@gluon.jit
def _start_products(
    weights: gl.tensor, a_rings: gl.tuple, place: gl.tensor, sums: gl.tuple, CHUNK: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """One chunk of the weights, in registers or in shared memory, by each piece of the activations."""
    started: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        started += (_start_product(weights, a_rings[piece], place, sums[piece], CHUNK, SHAPE),)
    return started


@gluon.jit
def _wait(sums: gl.tuple, IN_FLIGHT: gl.constexpr) -> gl.tuple:
    done = hopper.warpgroup_mma_wait(IN_FLIGHT, deps=sums)
    return (done,) if len(sums) == 1 else done


@gluon.jit
def _multiply_prepared(
    sums: gl.tuple, ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """Each chunk is decoded while the one before it is multiplied.

    Every step ends by waiting for the tensor core: ptxas serializes all wgmma if one that reads registers is still in
    flight when the loop turns. The other warpgroups fill the gap.
    """
    a_rings, b_ring, scales_ring, full, empty, _ = ring
    slot, phase = cursor
    for _step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        place = slot * SHAPE.warpgroups + OWNER
        running = [hopper.warpgroup_mma_init(piece) for piece in sums]
        for chunk in gl.static_range(SHAPE.block_k // SHAPE.chunk):
            weights = decode_chunk(b_ring.index(place), scales_ring.index(place), chunk, SHAPE)
            running = _start_products(weights, a_rings, place if SHAPE.deep else slot, running, chunk, SHAPE)
        sums = _wait(running, 0)
        mbarrier.arrive(empty.index(slot))
        slot, phase = advance(slot, phase, SHAPE.stages)
    return sums, (slot, phase)


@gluon.jit
def _multiply_bf16(
    sums: gl.tuple, ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tuple:
    """One step stays in flight, so a slot is handed back a step late."""
    a_rings, b_ring, _, full, empty, _ = ring
    slot, phase = cursor
    running = [hopper.warpgroup_mma_init(piece) for piece in sums]
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        place = slot * SHAPE.warpgroups + OWNER
        running = _start_products(b_ring.index(place), a_rings, place if SHAPE.deep else slot, running, 0, SHAPE)
        running = [hopper.warpgroup_mma_init(piece) for piece in _wait(running, len(sums))]
        mbarrier.arrive(empty.index((slot + SHAPE.stages - 1) % SHAPE.stages), pred=step > 0)
        slot, phase = advance(slot, phase, SHAPE.stages)
    sums = _wait(running, 0)
    mbarrier.arrive(empty.index((slot + SHAPE.stages - 1) % SHAPE.stages))
    return sums, (slot, phase)


@gluon.jit
def _meet(sums: gl.tuple, meeting: gl.tuple, phase: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr) -> gl.tuple:
    """The first warpgroup of a deep program adds the others' sums to its own."""
    buffers, filled, emptied = meeting
    if OWNER > 0:
        mbarrier.wait(emptied, phase ^ 1)
        for piece in gl.static_range(len(sums)):
            buffers[piece].index(OWNER - 1).store(sums[piece])
        mbarrier.arrive(filled)
    else:
        mbarrier.wait(filled, phase)
        for other in gl.static_range(SHAPE.warpgroups - 1):
            terms: gl.tuple = ()
            for piece in gl.static_range(len(sums)):
                terms += (buffers[piece].index(other).load(sums[piece].type.layout),)
            sums = add(sums, terms)
        mbarrier.arrive(emptied)
    return sums


@gluon.jit
def _consume(ring: gl.tuple, meeting: gl.tuple, outlets: gl.tuple, OWNER: gl.constexpr, SHAPE: gl.constexpr) -> None:
    result, N, workspace, splits = outlets
    full, jobs = ring[3], ring[5]
    leads: gl.constexpr = OWNER == 0 or not SHAPE.deep
    slot, phase, meeting_phase = 0, 0, 0
    mbarrier.wait(full.index(slot), phase)
    job = read_job(jobs.index(slot))
    while job[0] > 0:
        steps, row, rows_end, column, group, source, fate, place = job
        column = column // 64 * 64 + (0 if SHAPE.deep else OWNER * SHAPE.columns)  # shows its alignment
        prefetch_scales(result, group, column, N, SHAPE)
        sums = [_zeros(a_ring, SHAPE) for a_ring in ring[0]]
        if source >= 0:
            sums = take(sums, workspace, source, OWNER, SHAPE)
        if SHAPE.decoder is None:
            sums, cursor = _multiply_bf16(sums, ring, (slot, phase), steps, OWNER, SHAPE)
        else:
            sums, cursor = _multiply_prepared(sums, ring, (slot, phase), steps, OWNER, SHAPE)
        slot, phase = cursor
        if SHAPE.deep and fate != PARK:
            sums = _meet(sums, meeting, meeting_phase, OWNER, SHAPE)
            meeting_phase ^= 1
        if fate != FINISH if leads else fate == PARK:
            leave(sums, workspace, place, OWNER, SHAPE)
        elif leads:
            if splits > 1:
                sums = add_slices(sums, workspace, place, splits - 1, OWNER, SHAPE)
            finish(sums, result, group, (row, column), (rows_end, N), SHAPE)
        mbarrier.wait(full.index(slot), phase)
        job = read_job(jobs.index(slot))


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT] + descriptor.block_type.shape, descriptor.layout)  # noqa: RUF005


@gluon.jit
def _meeting_buffers(a_ring: gl.shared_memory_descriptor, SHAPE: gl.constexpr) -> gl.shared_memory_descriptor:
    rows: gl.constexpr = a_ring.shape[-2]
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, max(32 // rows, 1), min(rows // 8, 4), [1, 0])
    return gl.allocate_shared_memory(gl.float32, [SHAPE.warpgroups - 1, SHAPE.columns, rows], layout)


_SIZES = ["out_row", "out_column", "b_scale_group", "groups", "M", "N", "most_tiles", "steps", "splits", "least_gain"]
_SIZES += ["helpers", "last_steps", "b_group", "scales_group"]


@gluon.jit(do_not_specialize=[*_SIZES, "offsets", "a_scale", "b_scale", "bias"])
def hopper_gemm_kernel(
    out: gl.tensor, out_row: gl.tensor, out_column: gl.tensor, workspace: gl.tensor,
    a: gl.tensor, a_second: gl.tensor, a_third: gl.tensor,
    b: gl.tensor, scales: gl.tensor, b_group: gl.tensor, scales_group: gl.tensor,
    a_scale: gl.tensor, b_scale: gl.tensor, b_scale_group: gl.tensor, bias: gl.tensor,
    offsets: gl.tensor, groups: gl.tensor, M: gl.tensor, N: gl.tensor,
    most_tiles: gl.tensor, steps: gl.tensor, splits: gl.tensor, least_gain: gl.tensor,
    helpers: gl.tensor, last_steps: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """`a` to `scales` are descriptors, whose rows `b_group` and `scales_group` apart start each group.

    A tile is summed by `splits` programs, `steps` each. The last round is shared if `least_gain` steps would be idle.
    If there are `helpers`, those first programs take all of the last slices, which have `last_steps`.
    """
    pieces = (a,) if a_second is None else (a, a_second) if a_third is None else (a, a_second, a_third)
    places: gl.constexpr = SHAPE.stages * SHAPE.warpgroups
    copies: gl.constexpr = 1 if len(a.block_type.shape) == 3 else SHAPE.block_k // SHAPE.chunk
    a_rings = [_buffers(piece, (places if SHAPE.deep else SHAPE.stages) * copies) for piece in pieces]
    b_ring = _buffers(b, places)
    scales_ring = b_ring if scales is None else _buffers(scales, places)
    jobs = gl.allocate_shared_memory(gl.int32, [SHAPE.stages, JOB_WORDS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    ring = (a_rings, b_ring, scales_ring, _barriers(SHAPE.stages, 1), _barriers(SHAPE.stages, SHAPE.warpgroups), jobs)
    meeting: gl.tuple = ()
    if SHAPE.deep:
        buffers = [_meeting_buffers(a_ring, SHAPE) for a_ring in a_rings]
        meeting = (buffers, _barriers(1, SHAPE.warpgroups - 1).index(0), _barriers(1, 1).index(0))
    hopper.fence_async_shared()
    # All of the above may overlap the kernel before this one.
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)

    problem = (
        (offsets, groups, M),
        N,
        (b_group, scales_group),
        (most_tiles, steps, splits, least_gain, helpers, last_steps),
    )
    outlets = ((out, out_row, out_column, a_scale, b_scale, b_scale_group, bias), N, workspace, splits)
    registers: gl.constexpr = SHAPE.registers
    if SHAPE.warpgroups == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, meeting, outlets, 0, SHAPE)),
                (_consume, (ring, meeting, outlets, 1, SHAPE)),
                (produce, ((pieces, b, scales), ring, problem, SHAPE)),
            ],
            [4, 1],
            [registers, 40 if registers > 112 else 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, meeting, outlets, 0, SHAPE)),
                (_consume, (ring, meeting, outlets, 1, SHAPE)),
                (_consume, (ring, meeting, outlets, 2, SHAPE)),
                (_consume, (ring, meeting, outlets, 3, SHAPE)),
                (produce, ((pieces, b, scales), ring, problem, SHAPE)),
            ],
            [4, 4, 4, 1],
            [registers, registers, registers, 32],
        )
