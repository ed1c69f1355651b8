"""The Hopper GEMM, in Gluon: one warp feeds a ring of shared memory by TMA, and warpgroups multiply from it.

It computes the transposed product, so that prepared weights can reach the tensor core through registers and a few
activation rows need no padding to 64. The warpgroups either own `rows` weight rows each and share the activations, or,
when `deep`, own one slice of K each and add their sums in order at the end. A tensor's sizes are powers of two, so a
`block_m` such as 160 is two pieces, `upper` and `lower`, which meet the same decoded weights.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from mxgpu._gemm import config
from mxgpu._gemm.hopper_decode import CHUNK, decode_chunk
from mxgpu._gemm.shared import apply_tensor_scales, group_bounds, place_tile

TRANSPOSE_BYTES = gl.constexpr(config.TRANSPOSE_BYTES)
# Triton 3.9 has only the newer name, and 3.6 only the older.
_start_copy = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _fill(descriptors: gl.tuple, ring: gl.tuple, slot: gl.tensor, at: gl.tuple, SHAPE: gl.constexpr) -> None:
    """Start the copies for one slot of the ring."""
    a, a_lower, b, scales = descriptors
    a_ring, b_ring, scales_ring, full, _, _, lower_ring = ring
    row, column, k, slice_length, b_first, scales_first = at
    chunks: gl.constexpr = SHAPE.block_k // CHUNK
    arrived = full.index(slot)
    mbarrier.expect(arrived, SHAPE.slot_bytes)
    for owner in gl.static_range(SHAPE.warpgroups):
        n = column if SHAPE.deep else column + owner * SHAPE.rows
        first = k + owner * slice_length if SHAPE.deep else k
        place = slot * SHAPE.warpgroups + owner
        if SHAPE.prepared:
            _start_copy(b, [b_first + n // 4, first // 2], arrived, b_ring.index(place))
            corner = [scales_first + n // 128 * 4, first // 4]
            _start_copy(scales, corner, arrived, scales_ring.index(place))
        else:
            _start_copy(b, [b_first + n, first], arrived, b_ring.index(place))
        if SHAPE.deep or owner == 0:
            for chunk in gl.static_range(chunks):
                piece = a_ring.index((place if SHAPE.deep else slot) * chunks + chunk)
                _start_copy(a, [row, first + chunk * CHUNK], arrived, piece)
                if SHAPE.lower:
                    piece = lower_ring.index(slot * chunks + chunk)
                    _start_copy(a_lower, [row + SHAPE.upper, first + chunk * CHUNK], arrived, piece)


@gluon.jit
def _advance(slot: gl.tensor, phase: gl.tensor, STAGES: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    wraps = slot == STAGES - 1
    return gl.where(wraps, 0, slot + 1), phase ^ wraps.to(gl.int32)


@gluon.jit
def _produce(
    descriptors: gl.tuple, ring: gl.tuple, problem: gl.tuple, per_group: gl.tuple, SHAPE: gl.constexpr
) -> None:
    offsets, groups, M, N, steps, splits = problem
    slot, phase, tile = 0, 1, gl.program_id(0)
    for group in range(groups):
        start, end = group_bounds(offsets, group, M)
        tiles = gl.cdiv(end - start, SHAPE.block_m) * gl.cdiv(N, SHAPE.block_n) * splits
        while tile < tiles:
            row, column, split = place_tile(tile, end - start, N, SHAPE.block_m, SHAPE.block_n)
            for step in range(steps):
                mbarrier.wait(ring[4].index(slot), phase)
                k = (split * steps + step) * SHAPE.block_k
                at = (start + row, column, k, steps * SHAPE.block_k, group * per_group[0], group * per_group[1])
                _fill(descriptors, ring, slot, at, SHAPE)
                slot, phase = _advance(slot, phase, SHAPE.stages)
            tile += gl.num_programs(0)
        tile -= tiles


@gluon.jit
def _multiply_prepared(
    ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor, column: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tuple]:
    """One tile's upper and lower sums. Each chunk is decoded while the one before it is multiplied.

    Every step ends by waiting for the tensor core: ptxas serializes all wgmma if one that reads registers is still in
    flight when the loop turns. The other warpgroups fill the gap.
    """
    a_ring, b_ring, scales_ring, full, empty, _, lower_ring = ring
    slot, phase = cursor
    chunks: gl.constexpr = SHAPE.block_k // CHUNK
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.upper, 16])
    lower_rows: gl.constexpr = SHAPE.lower if SHAPE.lower else 8  # unused where there is no lower piece
    lower_mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, lower_rows, 16])
    upper = gl.full([SHAPE.rows, SHAPE.upper], 0, gl.float32, mma)
    lower = gl.full([SHAPE.rows, lower_rows], 0, gl.float32, lower_mma)
    for _ in range(steps):
        mbarrier.wait(full.index(slot), phase)
        place = slot * SHAPE.warpgroups + OWNER
        sums, lower_sums = hopper.warpgroup_mma_init(upper), hopper.warpgroup_mma_init(lower)
        for chunk in gl.static_range(chunks):
            data = b_ring.index(place).slice(chunk * 32, 32, dim=1)
            scales = scales_ring.index(place).slice(chunk * 16, 16, dim=1)
            weights = decode_chunk(data, scales, column % 128 != 0, SHAPE.rows, mma)
            activations = a_ring.index((place if SHAPE.deep else slot) * chunks + chunk)
            sums = hopper.warpgroup_mma(weights, activations.permute((1, 0)), sums, is_async=True)
            if SHAPE.lower:
                weights = gl.convert_layout(weights, gl.DotOperandLayout(0, lower_mma, 2), assert_trivial=True)
                activations = lower_ring.index(slot * chunks + chunk)
                lower_sums = hopper.warpgroup_mma(weights, activations.permute((1, 0)), lower_sums, is_async=True)
        if SHAPE.lower:
            upper, lower = hopper.warpgroup_mma_wait(0, deps=[sums, lower_sums])
        else:
            upper = hopper.warpgroup_mma_wait(0, deps=[sums])
        mbarrier.arrive(empty.index(slot))
        slot, phase = _advance(slot, phase, SHAPE.stages)
    return upper, lower, (slot, phase)


@gluon.jit
def _multiply_bf16(
    ring: gl.tuple, cursor: gl.tuple, steps: gl.tensor, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> tuple[gl.tensor, gl.tuple]:
    """One tile's sums. One step stays in flight, so a slot is handed back a step late."""
    a_ring, b_ring, _, full, empty, _, _ = ring
    slot, phase = cursor
    mma: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SHAPE.block_m, 16])
    sums = hopper.warpgroup_mma_init(gl.full([SHAPE.rows, SHAPE.block_m], 0, gl.float32, mma))
    for step in range(steps):
        mbarrier.wait(full.index(slot), phase)
        place = slot * SHAPE.warpgroups + OWNER
        activations = a_ring.index(place if SHAPE.deep else slot)
        sums = hopper.warpgroup_mma(b_ring.index(place), activations.permute((1, 0)), sums, is_async=True)
        sums = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, deps=[sums]))
        mbarrier.arrive(empty.index((slot + SHAPE.stages - 1) % SHAPE.stages), pred=step > 0)
        slot, phase = _advance(slot, phase, SHAPE.stages)
    total = hopper.warpgroup_mma_wait(0, deps=[sums])
    mbarrier.arrive(empty.index((slot + SHAPE.stages - 1) % SHAPE.stages))
    return total, (slot, phase)


@gluon.jit
def _store(values: gl.tensor, result: gl.tuple, corner: gl.tuple, limits: gl.tuple, ALIGN: gl.constexpr) -> None:
    """Transposes through shared memory, in pieces small enough to leave the ring its room."""
    out, out_split, out_row, out_column, _, _, _ = result
    split, row, column = corner
    width: gl.constexpr = values.shape[0]
    height: gl.constexpr = values.shape[1]
    vector: gl.constexpr = 128 // values.dtype.primitive_bitwidth
    if width * height * 16 // vector > TRANSPOSE_BYTES:
        upper, lower = gl.split(values.reshape(width, 2, height // 2).permute(0, 2, 1))
        _store(upper, result, corner, limits, ALIGN)
        _store(lower, result, (split, row + height // 2, column), limits, ALIGN)
    else:
        layout: gl.constexpr = gl.BlockedLayout([vector, 1], [width // vector, 32 * vector // width], [1, 4], [0, 1])
        n = column + gl.arange(0, width, gl.SliceLayout(1, layout))
        m = row + gl.arange(0, height, gl.SliceLayout(0, layout))
        rows = split.to(gl.int64) * (out_split // ALIGN * ALIGN) + m.to(gl.int64) * (out_row // ALIGN * ALIGN)
        columns = n if out_column is None else n.to(gl.int64) * out_column
        inside = (m < limits[0])[None, :] & (n < limits[1] // ALIGN * ALIGN)[:, None]
        gl.store(out + rows[None, :] + columns[:, None], gl.convert_layout(values, layout), inside)


@gluon.jit
def _finish(
    sums: gl.tensor, result: gl.tuple, group: gl.tensor, corner: gl.tuple, limits: gl.tuple, ALIGN: gl.constexpr
) -> None:
    out, _, _, _, a_scale, b_scale, b_scale_group = result
    values = apply_tensor_scales(sums, a_scale, b_scale, group * b_scale_group).to(out.dtype.element_ty)
    _store(values, result, corner, limits, ALIGN)


@gluon.jit
def _consume(
    ring: gl.tuple, partials: gl.tensor, problem: gl.tuple, result: gl.tuple, OWNER: gl.constexpr, SHAPE: gl.constexpr
) -> None:
    offsets, groups, M, N, steps, splits = problem
    slot, phase, tile = 0, 0, gl.program_id(0)
    for group in range(groups):
        start, end = group_bounds(offsets, group, M)
        tiles = gl.cdiv(end - start, SHAPE.block_m) * gl.cdiv(N, SHAPE.block_n) * splits
        while tile < tiles:
            row, column, split = place_tile(tile, end - start, N, SHAPE.block_m, SHAPE.block_n)
            if not SHAPE.deep:
                column += OWNER * SHAPE.rows
            if SHAPE.prepared:
                sums, lower, cursor = _multiply_prepared(ring, (slot, phase), steps, column, OWNER, SHAPE)
            else:
                sums, cursor = _multiply_bf16(ring, (slot, phase), steps, OWNER, SHAPE)
            slot, phase = cursor
            # A deep program takes one tile, so its partial sums are written once.
            if SHAPE.deep and OWNER > 0:
                partials.index(OWNER - 1).store(sums)
                mbarrier.arrive(ring[5])
            else:
                if SHAPE.deep:
                    mbarrier.wait(ring[5], 0)
                    for other in gl.static_range(SHAPE.warpgroups - 1):
                        sums += partials.index(other).load(sums.type.layout)
                _finish(sums, result, group, (split, start + row, column), (end, N), SHAPE.out_align)
                if SHAPE.lower:
                    _finish(lower, result, group, (split, start + row + SHAPE.upper, column), (end, N), SHAPE.out_align)
            tile += gl.num_programs(0)
        tile -= tiles


@gluon.jit
def _barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def _buffers(descriptor: gl.tensor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    shape: gl.constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [COUNT, shape[0], shape[1]], descriptor.layout)


_SIZES = ["out_split", "out_row", "out_column", "b_scale_group", "groups", "M", "N", "steps", "splits"]


@gluon.jit(do_not_specialize=[*_SIZES, "b_group", "scales_group", "offsets", "a_scale", "b_scale"])
def hopper_gemm_kernel(
    out: gl.tensor, out_split: gl.tensor, out_row: gl.tensor, out_column: gl.tensor,
    a: gl.tensor, a_lower: gl.tensor, b: gl.tensor, scales: gl.tensor, b_group: gl.tensor, scales_group: gl.tensor,
    a_scale: gl.tensor, b_scale: gl.tensor, b_scale_group: gl.tensor,
    offsets: gl.tensor, groups: gl.tensor, M: gl.tensor, N: gl.tensor, steps: gl.tensor, splits: gl.tensor,
    SHAPE: gl.constexpr,
) -> None:  # fmt: skip
    """`a` to `scales` are descriptors, whose rows `b_group` and `scales_group` apart start each group."""
    places: gl.constexpr = SHAPE.stages * SHAPE.warpgroups
    a_ring = _buffers(a, (places if SHAPE.deep else SHAPE.stages) * SHAPE.block_k // CHUNK)
    lower_ring = _buffers(a_lower, SHAPE.stages * SHAPE.block_k // CHUNK) if SHAPE.lower else a_ring
    b_ring = _buffers(b, places)
    scales_ring = _buffers(scales, places) if SHAPE.prepared else b_ring
    partials = b_ring
    if SHAPE.deep:
        layout: gl.constexpr = gl.SwizzledSharedLayout(2, 1, SHAPE.block_m // 2, [1, 0])
        partials = gl.allocate_shared_memory(gl.float32, [SHAPE.warpgroups - 1, SHAPE.rows, SHAPE.block_m], layout)
    full, empty = _barriers(SHAPE.stages, 1), _barriers(SHAPE.stages, SHAPE.warpgroups)
    summed = _barriers(1, SHAPE.warpgroups - 1).index(0)
    hopper.fence_async_shared()
    if SHAPE.early:
        # Lets the kernel that adds the slices start up now. It waits for this one's end before it reads.
        gl.inline_asm_elementwise("griddepcontrol.launch_dependents; // $0", "=r", [], gl.int32, False, 1)

    ring = (a_ring, b_ring, scales_ring, full, empty, summed, lower_ring)
    problem = (offsets, groups, M, N, steps, splits)
    result = (out, out_split, out_row, out_column, a_scale, b_scale, b_scale_group)
    registers: gl.constexpr = SHAPE.registers
    if SHAPE.warpgroups == 2:
        gl.warp_specialize(
            [
                (_consume, (ring, partials, problem, result, 0, SHAPE)),
                (_consume, (ring, partials, problem, result, 1, SHAPE)),
                (_produce, ((a, a_lower, b, scales), ring, problem, (b_group, scales_group), SHAPE)),
            ],
            [4, 1],
            [registers, 40 if registers > 104 else 32],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (ring, partials, problem, result, 0, SHAPE)),
                (_consume, (ring, partials, problem, result, 1, SHAPE)),
                (_consume, (ring, partials, problem, result, 2, SHAPE)),
                (_consume, (ring, partials, problem, result, 3, SHAPE)),
                (_produce, ((a, a_lower, b, scales), ring, problem, (b_group, scales_group), SHAPE)),
            ],
            [4, 4, 4, 1],
            [registers, registers, registers, 40],
        )
