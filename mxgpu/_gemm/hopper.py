"""Launches the Hopper GEMM, after bringing each operand into a form that it reads."""

import functools
import math
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mxgpu._arguments import ROW_FP8
from mxgpu._cast_launches import dequantize_into
from mxgpu._gemm import memory
from mxgpu._gemm.config import (
    HOPPER_WEIGHTS,
    GemmConfig,
    chunk_length,
    is_deep,
    pieces,
    programs_per_processor,
    slice_length,
    slices_per_program,
    stage_bytes,
    warpgroup_columns,
    weight_format,
)
from mxgpu._gemm.hopper_decode import decoder
from mxgpu._gemm.hopper_kernel import hopper_gemm_kernel
from mxgpu._gemm.hopper_sums import FLAG_WORDS
from mxgpu._gemm.hopper_table import steps_worth_sharing
from mxgpu._gemm.operands import Operand
from mxgpu._gemm.problem import most_tiles
from mxgpu._launch import Target, ceil_div, launch, scratch
from mxgpu._layouts import FOLDED, PREPARED

# The most that a dense product converts of either operand at a time.
PANEL_BYTES = 256 << 20
_NEVER = 2**31 - 1


class _Shape(NamedTuple):
    block_m: gl.constexpr
    block_n: gl.constexpr
    block_k: gl.constexpr
    chunk: gl.constexpr
    columns: gl.constexpr
    warpgroups: gl.constexpr
    band: gl.constexpr
    stages: gl.constexpr
    deep: gl.constexpr
    slot_bytes: gl.constexpr
    decoder: gl.constexpr
    folded: gl.constexpr
    registers: gl.constexpr
    out_align: gl.constexpr
    by_row: gl.constexpr


@functools.cache
def _shape(config: GemmConfig, out_align: int, by_row: bool) -> _Shape:
    weights = HOPPER_WEIGHTS[config.kernel]
    # The narrower the weights, the more columns a round of tiles should span for each row.
    band = (2048 if weights == "bf16" else 4096) // config.block_n
    tile = config.block_m, config.block_n, config.block_k, chunk_length(config)
    division = warpgroup_columns(config), config.warps // 4, band
    ring = config.stages, is_deep(config), stage_bytes(config), None if weights == "bf16" else decoder(weights)
    registers = 104 if programs_per_processor(config) == 2 else 232 if config.warps == 8 else 112
    return _Shape(*map(gl.constexpr, (*tile, *division, *ring, weights == FOLDED, registers, out_align, by_row)))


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


def _described(matrix: torch.Tensor, shape: list[int], strides: list[int], tile: list[int]) -> TensorDescriptor:
    """The tensor core reads swizzled tiles. The words that are decoded first stay as they are."""
    bits = 8 * matrix.element_size()
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0 if bits == 32 else 128, element_bitwidth=bits, rank=len(tile))
    return TensorDescriptor(matrix, shape, strides, tile, layout)


def _activations(a: torch.Tensor, config: GemmConfig) -> list[TensorDescriptor | None]:
    """A descriptor for each piece. Where K is whole chunks, an axis for them lets one copy fetch a whole step."""
    (m, k), chunk = a.shape, chunk_length(config)
    a = a.view(torch.float8_e4m3fn) if a.dtype == torch.uint8 else a
    if k % chunk:
        shape, strides, chunks = [m, k], [a.stride(0), 1], []
    else:
        shape, strides, chunks = [k // chunk, m, chunk], [chunk, a.stride(0), 1], [config.block_k // chunk]
    return [*(_described(a, shape, strides, [*chunks, rows, chunk]) for rows in pieces(config)), None, None][:3]


def _weights(b: Operand, config: GemmConfig) -> tuple[TensorDescriptor, TensorDescriptor | None, int, int]:
    """Descriptors of the data and the scales, a stack being one tall matrix, and the rows that a group has in each."""
    groups, columns = b.shape[0] if len(b.shape) == 3 else 1, warpgroup_columns(config)
    if b.scales is None:
        rows, width = b.data.shape[-2:]
        return _described(b.data, [groups * rows, width], [b.data.stride(-2), 1], [columns, 64]), None, rows, 0
    format = weight_format(config)
    data, scales = memory.for_tma(b.data).view(torch.int32), memory.for_tma(b.scales).view(torch.int32)
    (rows, words), (scale_rows, scale_words) = data.shape[-2:], scales.shape[-2:]
    data_tile = [columns // 4, config.block_k * format.element.bits // 8]
    # Two blocks of 128 columns take 16 words in each of four rows, the first 8 of them for the first 64 columns.
    scales_tile = [4, config.block_k // format.block_size // 2, columns // 8]
    return (
        _described(data, [groups * rows, words], [data.stride(-2), 1], data_tile),
        _described(scales, [groups * scale_rows, scale_words // 16, 16], [scales.stride(-2), 16, 1], scales_tile),
        rows,
        scale_rows,
    )


def _launch(
    out: torch.Tensor, a: Operand, b: Operand, offsets: torch.Tensor | None, bias: torch.Tensor | None,
    config: GemmConfig, target: Target,
) -> None:  # fmt: skip
    (m, n), groups = out.shape, 1 if offsets is None else b.shape[0]
    steps, splits = slice_length(config, a.shape[1]) // config.block_k, config.split // slices_per_program(config)
    tiles = most_tiles(config, m, n, groups)
    units, room = tiles * splits, target.processors * programs_per_processor(config)
    helpers, last_steps = 0, steps
    if splits == 1:
        programs, least_gain = min(units, room), math.ceil(room * steps_worth_sharing(config, steps, target.processors))
    elif config.tails > 1:
        helpers, last_steps = ceil_div(tiles, config.tails), max(ceil_div(a.shape[1], config.block_k) - steps, 1)
        programs, least_gain = helpers + tiles, _NEVER
    else:
        # Slices in several rounds would wait for later programs. So they are all shared, or get a program each.
        programs, least_gain = room if room < units < 2 * room and tiles > 2 else units, 1
    idle = programs * steps if offsets is not None else -units % programs * steps
    shares = units > programs and idle >= least_gain
    places = tiles * (splits - 1) + (programs if shares else 0)
    words = places * config.warps // 4 * (FLAG_WORDS.value + warpgroup_columns(config) * config.block_m)
    aligned = memory.aligned_strides(out, column_major=False)
    launch(
        hopper_gemm_kernel,
        (programs,),
        *(out, *(aligned or memory.strides_of(out))[1:], scratch(out, words, torch.float32)),
        *(*_activations(a.data, config), *_weights(b, config), *memory.outer_scales(a, b), bias),
        *(offsets, groups, m, n, tiles, steps, splits, least_gain if shares else _NEVER, helpers, last_steps),
        SHAPE=_shape(
            config, 16 // out.element_size() if aligned else 1, a.outer_scale is not None and a.outer_scale.ndim > 0
        ),
        num_warps=4,
        launch_pdl=True,
        maxnreg=80 if programs_per_processor(config) == 2 else None,
        **memory.rounding_apart(bias),
    )
