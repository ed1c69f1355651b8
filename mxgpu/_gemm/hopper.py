"""Launches the Hopper GEMM, after bringing each operand into a form that it reads."""

import functools
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from mxgpu._casts import dequantize_into
from mxgpu._gemm import memory
from mxgpu._gemm.config import (
    GemmConfig,
    is_deep,
    pieces,
    programs_per_processor,
    slice_length,
    stage_bytes,
    warpgroup_columns,
)
from mxgpu._gemm.hopper_kernel import hopper_gemm_kernel
from mxgpu._gemm.operands import PREPARED, Operand
from mxgpu._launch import Target, ceil_div, launch

# The most that a dense product converts of either operand at a time.
PANEL_BYTES = 256 << 20
_BF16_TILE = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=2)
_WORD_TILE = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=2)


class _Shape(NamedTuple):
    block_m: gl.constexpr
    block_n: gl.constexpr
    block_k: gl.constexpr
    upper: gl.constexpr
    lower: gl.constexpr
    rows: gl.constexpr
    warpgroups: gl.constexpr
    stages: gl.constexpr
    deep: gl.constexpr
    prepared: gl.constexpr
    slot_bytes: gl.constexpr
    registers: gl.constexpr
    out_align: gl.constexpr
    early: gl.constexpr


@functools.cache
def _shape(config: GemmConfig, out_align: int, early: bool) -> _Shape:
    tile = config.block_m, config.block_n, config.block_k, *pieces(config), warpgroup_columns(config)
    ring = config.stages, is_deep(config), config.kernel == "hopper_mxfp4", stage_bytes(config)
    registers = 232 if config.warps * programs_per_processor(config) == 8 else 104
    return _Shape(*map(gl.constexpr, (*tile, config.warps // 4, *ring, registers, out_align, early)))


def _is_ready(operand: Operand, prepared: bool) -> bool:
    return operand.is_prepared if prepared else operand.kind == "bf16" and memory.suits_tma(operand.data)


def _staged(operand: Operand, prepared: bool) -> Operand:
    if prepared:
        return operand.in_layouts(*PREPARED)
    operand = operand.in_layouts()
    if operand.scales is None:
        return operand._replace(data=memory.for_tma(operand.data))
    values = memory.empty_for_tma(operand.data, tuple(operand.shape), torch.bfloat16)
    dequantize_into(values, operand.data, operand.scales, None, operand.kind, values.ndim - 1)
    return Operand(values, None, operand.tensor_scale, "bf16", operand.shape)


def _panel_rows(operand: Operand, prepared: bool) -> int:
    return operand.shape[0] if _is_ready(operand, prepared) else max(PANEL_BYTES // (512 * operand.shape[1]), 1) * 256


def run(
    out: torch.Tensor, a: Operand, b: Operand, offsets: torch.Tensor | None, config: GemmConfig, target: Target
) -> None:
    prepared = config.kernel == "hopper_mxfp4"
    if _is_ready(a, False) and _is_ready(b, prepared):
        _launch(out, a, b, offsets, config, target)
    elif offsets is not None:
        _launch(out, _staged(a, False), _staged(b, prepared), offsets, config, target)
    else:
        height, width = _panel_rows(a, False), _panel_rows(b, prepared)
        a, b = a.in_layouts(), b if _is_ready(b, prepared) else b.in_layouts()
        for column in range(0, out.shape[1], width):
            weights = _staged(b.rows(column, width), prepared)
            for row in range(0, out.shape[0], height):
                panel = out[row : row + height, column : column + width]
                _launch(panel, _staged(a.rows(row, height), False), weights, None, config, target)
            del weights


def _described(matrix: torch.Tensor, tile: list[int], layout: Any) -> tuple[TensorDescriptor, int]:
    """A descriptor of a matrix, or of a stack as one tall matrix, and the rows of each."""
    rows, columns = matrix.shape[-2:]
    height = rows * (len(matrix) if matrix.ndim == 3 else 1)
    return TensorDescriptor(matrix, [height, columns], [matrix.stride(-2), 1], tile, layout), rows


def _launch(
    out: torch.Tensor, a: Operand, b: Operand, offsets: torch.Tensor | None, config: GemmConfig, target: Target
) -> None:
    (m, n), k = out.shape, a.shape[1]
    columns, deep = warpgroup_columns(config), is_deep(config)
    activations = [_described(a.data, [rows, 64], _BF16_TILE)[0] if rows else None for rows in pieces(config)]
    if b.scales is None:
        (weights, weight_rows), scales, scale_rows = _described(b.data, [columns, 64], _BF16_TILE), None, 0
    else:
        data_words, scale_words = memory.for_tma(b.data).view(torch.int32), memory.for_tma(b.scales).view(torch.int32)
        weights, weight_rows = _described(data_words, [columns // 4, config.block_k // 2], _WORD_TILE)
        scales, scale_rows = _described(scale_words, [4, config.block_k // 4], _WORD_TILE)

    splits = 1 if deep else config.split
    result = out if splits == 1 else memory.empty_slices(out, splits)
    aligned = memory.aligned_strides(result, column_major=False)
    groups = 1 if offsets is None else b.shape[0]
    tiles = min(ceil_div(m, config.block_m) + groups - 1, m) * ceil_div(n, config.block_n) * splits
    launch(
        hopper_gemm_kernel,
        (tiles if deep else min(tiles, target.processors * programs_per_processor(config)),),
        *(result, *(aligned or memory.strides_of(result)), *activations, weights, scales, weight_rows, scale_rows),
        *(memory.tensor_scales(a, b) if splits == 1 else (None, None, 0)),
        *(offsets, groups, m, n, slice_length(config, k) // config.block_k, splits),
        SHAPE=_shape(config, 16 // result.element_size() if aligned else 1, splits > 1),
        num_warps=4,
        maxnreg=80 if programs_per_processor(config) == 2 else None,
    )
    if splits > 1:
        memory.add_slices(out, result, a, b, target)
