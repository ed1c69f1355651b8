"""Launches the Hopper GEMM, after bringing each operand into a form that it reads."""

import functools
import math
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl

from mxgpu._arguments import ROW_FP8
from mxgpu._cast_launches import dequantize_into
from mxgpu._gemm import memory
from mxgpu._gemm.config import (
    HOPPER_WEIGHTS,
    LINE,
    GemmConfig,
    chunk_length,
    halves,
    programs_per_processor,
    slice_length,
    slices_per_program,
    stage_bytes,
)
from mxgpu._gemm.hopper_kernel import hopper_gemm_kernel
from mxgpu._gemm.hopper_loop import loop_of
from mxgpu._gemm.hopper_ring import describe_activations, describe_weights, ring_of
from mxgpu._gemm.hopper_sums import FLAG_WORDS
from mxgpu._gemm.hopper_time import most_units_unpaired, room_for, steps_worth_sharing
from mxgpu._gemm.operands import Operand
from mxgpu._gemm.problem import most_tiles
from mxgpu._launch import Target, ceil_div, launch, scratch
from mxgpu._layouts import FOLDED, PREPARED

# The most that a dense product converts of either operand at a time.
PANEL_BYTES = 256 << 20
_NEVER = 2**31 - 1


class _Shape(NamedTuple):
    """The kernel's constants: the tile's, the ring's, in which places and sizes count lines, and the call's."""

    block_m: gl.constexpr
    block_n: gl.constexpr
    warps: gl.constexpr
    halves: gl.constexpr
    strips: gl.constexpr
    band: gl.constexpr
    folded: gl.constexpr
    producer_registers: gl.constexpr

    stages: gl.constexpr
    parts: gl.constexpr
    chunks: gl.constexpr
    slot_bytes: gl.constexpr
    data_lines: gl.constexpr
    pairs: gl.constexpr
    pair_bytes: gl.constexpr
    b_start: gl.constexpr
    b_size: gl.constexpr
    scales_start: gl.constexpr
    scales_size: gl.constexpr
    controls: gl.constexpr
    end: gl.constexpr

    whole_chunks: gl.constexpr
    out_align: gl.constexpr
    by_row: gl.constexpr


@functools.cache
def _shape(config: GemmConfig, whole_chunks: bool, out_align: int, by_row: bool) -> _Shape:
    weights, ring = HOPPER_WEIGHTS[config.kernel], ring_of(config)
    # The narrower the weights, the more columns a round of tiles should span for each row.
    band = (2048 if weights == "bf16" else 4096) // config.block_n
    registers = 40 if config.warps == 8 and programs_per_processor(config) == 1 else 32
    values = (
        *(config.block_m, config.block_n, config.warps, halves(config), _strips(config), band),
        *(weights == FOLDED, registers),
        *(ring.stages, ring.parts, ring.chunks, stage_bytes(config), ring.data_lines, ring.pairs, ring.pair_bytes),
        *(size // LINE for size in (*ring.weights, *ring.scales, ring.controls, ring.end)),
        *(whole_chunks, out_align, by_row),
    )
    return _Shape(*map(gl.constexpr, values))


def _strips(config: GemmConfig) -> int:
    return halves(config) * config.block_m // 8


def _is_ready(operand: Operand, kind: str) -> bool:
    return operand.is_prepared if kind in PREPARED else operand.kind == kind and memory.suits_tma(operand.data)


def _staged(operand: Operand, kind: str) -> Operand:
    if kind in PREPARED:
        return operand.in_layouts(*PREPARED[kind])
    if operand.kind == kind:
        return operand._replace(data=memory.for_tma(operand.data))
    operand = operand.in_layouts()
    values = memory.empty_for_tma(operand.data, tuple(operand.shape), torch.bfloat16)
    if operand.scales is None:
        values.copy_(operand.data.view(torch.float8_e4m3fn))
    else:
        dequantize_into(values, operand.data, operand.scales, None, operand.kind, values.ndim - 1)
    return Operand(values, None, operand.outer_scale, kind, operand.shape)


def _panel_rows(operand: Operand, kind: str) -> int:
    return operand.shape[0] if _is_ready(operand, kind) else max(PANEL_BYTES // (512 * operand.shape[1]), 1) * 256


def run(
    out: torch.Tensor, a: Operand, b: Operand, offsets: torch.Tensor | None, bias: torch.Tensor | None,
    config: GemmConfig, target: Target,
) -> None:  # fmt: skip
    kind = HOPPER_WEIGHTS[config.kernel]
    a_kind = ROW_FP8 if kind == FOLDED else "bf16"
    if offsets is not None or (_is_ready(a, a_kind) and _is_ready(b, kind)):
        _launch(out, _staged(a, a_kind), _staged(b, kind), offsets, bias, config, target)
        return
    height, width = _panel_rows(a, a_kind), _panel_rows(b, kind)
    a, b = a.in_layouts(), b if _is_ready(b, kind) else b.in_layouts()
    for column in range(0, out.shape[1], width):
        weights = _staged(b.rows(column, width), kind)
        biases = None if bias is None else bias[column : column + width]
        for row in range(0, out.shape[0], height):
            panel = out[row : row + height, column : column + width]
            _launch(panel, _staged(a.rows(row, height), a_kind), weights, None, biases, config, target)
        del weights


class _Division(NamedTuple):
    """The kernel's arguments that say which program sums what."""

    most_tiles: int
    steps: int
    splits: int
    least_gain: int
    helpers: int
    last_steps: int
    processors: int
    unpaired: int


def _divide(config: GemmConfig, tiles: int, k: int, groups: int | None, processors: int) -> tuple[int, int, _Division]:
    """How many programs to launch, how many places they need for sums, and how they divide the work."""
    steps, splits = slice_length(config, k) // config.block_k, config.split // slices_per_program(config)
    units, room = tiles * splits, room_for(config, processors, groups or 1)
    helpers, last_steps = 0, steps
    if splits == 1:
        programs, least_gain = min(units, room), math.ceil(room * steps_worth_sharing(config, steps))
    elif config.tails > 1:
        helpers, last_steps = ceil_div(tiles, config.tails), max(ceil_div(k, config.block_k) - steps, 1)
        programs, least_gain = helpers + tiles, _NEVER
    else:
        # Slices in several rounds would wait for later programs. So they are all shared, or get a program each.
        programs, least_gain = room if room < units < 2 * room and tiles > 2 else units, 1
    unpaired = most_units_unpaired(config, steps, processors) if tiles > 2 and programs <= room else 0
    # Groups may have any number of units up to the most.
    idle = programs * steps if groups else -units % programs * steps
    if units > programs and idle >= least_gain:
        parking = programs
    else:
        may_be_unpaired = processors < (min(units, unpaired) if groups else units) <= unpaired
        parking, least_gain = processors if may_be_unpaired else 0, _NEVER
    division = _Division(tiles, steps, splits, least_gain, helpers, last_steps, processors, unpaired)
    return programs, tiles * (splits - 1) + parking, division


def _launch(
    out: torch.Tensor, a: Operand, b: Operand, offsets: torch.Tensor | None, bias: torch.Tensor | None,
    config: GemmConfig, target: Target,
) -> None:  # fmt: skip
    (m, n), groups = out.shape, None if offsets is None else b.shape[0]
    tiles = most_tiles(config, m, n, groups or 1)
    programs, places, division = _divide(config, tiles, a.shape[1], groups, target.processors)
    words = places * config.warps * (FLAG_WORDS.value + 128 * _strips(config))
    aligned = memory.aligned_strides(out, column_major=False)
    whole_chunks, by_row = a.shape[1] % chunk_length(config) == 0, a.outer_scale is not None and a.outer_scale.ndim > 0
    launch(
        hopper_gemm_kernel,
        (programs,),
        *(out, *(aligned or memory.strides_of(out))[1:], scratch(out, words, torch.float32)),
        describe_activations(a.data, config, whole_chunks),
        *(*describe_weights(b, config), *memory.outer_scales(a, b), bias),
        *(offsets, groups or 1, m, n, *division),
        SHAPE=_shape(config, whole_chunks, 16 // out.element_size() if aligned else 1, by_row),
        LOOP=tuple(map(gl.constexpr, loop_of(config))),
        num_warps=config.warps,
        launch_pdl=True,
        maxnreg=80 if programs_per_processor(config) == 2 else None,
        **memory.rounding_apart(bias),
    )
