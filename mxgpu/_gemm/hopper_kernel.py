"""The Hopper GEMM, in Gluon: one warp feeds a ring of shared memory by TMA, and the others multiply from it.

It computes the transposed product, so that prepared weights can reach the tensor core through registers and a few
activation rows need no padding to 64. The warpgroups either divide the weights' rows and share the activations, or,
in a deep program, own one slice of K each and add their sums in order at the end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from mxgpu._gemm import config, hopper_ring
from mxgpu._gemm.hopper_result import finish, prefetch_scales
from mxgpu._gemm.hopper_schedule import FINISH, PARK, controls, produce, read_job
from mxgpu._gemm.hopper_sums import add_parts, add_slices, leave, places, take

_LINE, _LINE_LAYOUT = gl.constexpr(config.LINE), gl.constexpr(hopper_ring.LINE_LAYOUT)


@gluon.constexpr_function
def _floats(count: int) -> tuple[gl.dtype, ...]:
    return (gl.float32,) * count


@gluon.jit
def _shares(SHAPE: gl.constexpr) -> gl.tuple:
    """For each thread: its part of a stage, and how many bytes into that part's weights and scales it reads."""
    thread = places(SHAPE) // 4
    bands: gl.constexpr = SHAPE.warps // SHAPE.parts
    part, band, lane = thread // 32 // bands, thread // 32 % bands, thread % 32
    if SHAPE.pairs == 0:
        return part, band // 4 * 64 * _LINE, lane
    else:
        # A band's data is four rows, each for eight lanes.
        data = (4 * band + lane // 8) * SHAPE.data_lines * _LINE + lane % 8 * 16
        # Bands that are four apart share a row of scales, and four lanes share a word.
        row = band // 8 * 4 + band % 4
        return part, data, row * SHAPE.pairs * SHAPE.pair_bytes + band // 4 % 2 * 32 + lane // 4 * 4


@gluon.jit
def _end_job(sums: gl.tuple, job: gl.tuple, outlets: gl.tuple, SHAPE: gl.constexpr) -> None:
    _, row, rows_end, column, group, _, fate, place = job
    result, N, workspace, splits = outlets
    if fate != FINISH:
        leave(sums, workspace, place, SHAPE)
    else:
        if splits > 1:
            sums = add_slices(sums, workspace, place, splits - 1, SHAPE)
        limits = (gl.minimum(rows_end, row + SHAPE.block_m), N)
        finish(sums, result, group, (row, column // 64 * 64), limits, SHAPE)  # shows the column's alignment


@gluon.jit
def _consume(ring: gl.shared_memory_descriptor, outlets: gl.tuple, SHAPE: gl.constexpr, LOOP: gl.constexpr) -> None:
    result, N, workspace, _ = outlets
    slot, phase, shares = 0, 0, _shares(SHAPE)
    job = read_job(ring, slot, phase, SHAPE)
    while job[0] > 0:
        steps, _row, _rows_end, column, group, source, fate, place = job
        prefetch_scales(result, group, column, N, SHAPE)
        sums = take(workspace, source, SHAPE)
        operands = sums + (slot, phase, steps) + shares  # noqa: RUF005
        sums = gl.inline_asm_elementwise(LOOP[0], LOOP[1], operands, _floats(len(sums)), is_pure=False, pack=4)
        slot, phase = (slot + steps) % SHAPE.stages, phase ^ (slot + steps) // SHAPE.stages % 2
        if SHAPE.parts == 1:
            _end_job(sums, job, outlets, SHAPE)
        elif fate == PARK:
            leave(sums, workspace, place, SHAPE)
        else:
            _end_job(add_parts(sums, SHAPE), job, outlets, SHAPE)
        job = read_job(ring, slot, phase, SHAPE)


_SIZES = ["out_row", "out_column", "b_scale_group", "groups", "M", "N", "most_tiles", "steps", "splits", "least_gain"]
_SIZES += ["helpers", "last_steps", "processors", "unpaired", "b_group", "scales_group"]


@gluon.jit(do_not_specialize=[*_SIZES, "offsets", "a_scale", "b_scale", "bias"])
def hopper_gemm_kernel(
    out: gl.tensor, out_row: gl.tensor, out_column: gl.tensor, workspace: gl.tensor,
    a: gl.tensor, b: gl.tensor, scales: gl.tensor, b_group: gl.tensor, scales_group: gl.tensor,
    a_scale: gl.tensor, b_scale: gl.tensor, b_scale_group: gl.tensor, bias: gl.tensor,
    offsets: gl.tensor, groups: gl.tensor, M: gl.tensor, N: gl.tensor,
    most_tiles: gl.tensor, steps: gl.tensor, splits: gl.tensor, least_gain: gl.tensor,
    helpers: gl.tensor, last_steps: gl.tensor, processors: gl.tensor, unpaired: gl.tensor,
    SHAPE: gl.constexpr, LOOP: gl.constexpr,
) -> None:  # fmt: skip
    """`a` to `scales` are descriptors, whose rows `b_group` and `scales_group` apart start each group.

    A tile is summed by `splits` programs, `steps` each. The last round is shared if `least_gain` steps would be idle.
    If there are `helpers`, those first programs take all of the last slices, which have `last_steps`.
    Up to `unpaired` units are shared among as many programs as there are `processors`.
    `LOOP` is from `hopper_loop`. It is kept out of `SHAPE`, which Triton spells out in every function's name.
    """
    ring = gl.allocate_shared_memory(gl.uint8, [SHAPE.end, 1, 1, _LINE], _LINE_LAYOUT)
    for slot in gl.static_range(SHAPE.stages):
        full, empty, _ = controls(ring, slot, SHAPE)
        mbarrier.init(full, count=1)
        mbarrier.init(empty, count=SHAPE.warps)
    hopper.fence_async_shared()
    # All of the above may overlap the kernel before this one.
    gl.inline_asm_elementwise("griddepcontrol.wait; // $0", "=r,~{memory}", [], gl.int32, False, 1)

    division = (most_tiles, steps, splits, least_gain, helpers, last_steps, processors, unpaired)
    problem = ((offsets, groups, M), N, (b_group, scales_group), division)
    outlets = ((out, out_row, out_column, a_scale, b_scale, b_scale_group, bias), N, workspace, splits)
    gl.warp_specialize(
        [(_consume, (ring, outlets, SHAPE, LOOP)), (produce, ((a, b, scales), ring, problem, SHAPE))],
        [1],
        [SHAPE.producer_registers],
    )
