"""Rows and columns quantized in one pass, as training needs: an operation with two block-scaled outputs.

mxcheck run examples/rows_and_columns.py
"""

import torch
import triton
import triton.language as tl

import conformance
from mxgpu import codecs

# The side of a program's tile. Triton's interpreter is quickest with few, large programs.
TILE = 64 if torch.cuda.is_available() else 256


@conformance.operation(
    inputs={"x": "float[rows, k]"},
    outputs={"by_rows": "mxfp8[rows, k]", "by_columns": "mxfp8[k, rows]"},
)
def both_ways(x):
    return x, x.T


@triton.jit
def _store(tile, data, scales, down, across, height, width, TILE: tl.constexpr):
    """Quantizes a tile along its rows, into its place in a matrix of that height and width."""
    row = down.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None]
    column, block = across * TILE + tl.arange(0, TILE), across * (TILE // 32) + tl.arange(0, TILE // 32)
    codes, bytes_ = codecs.quantize(tile.reshape(TILE * TILE // 32, 32), "mxfp8_e4m3")
    tl.store(data + row * width + column, codes.reshape(TILE, TILE), (row < height) & (column < width))
    is_inside = (row < height) & (block < width // 32)
    tl.store(scales + row * (width // 32) + block, bytes_.reshape(TILE, TILE // 32), is_inside)


@triton.jit
def _both_ways(x, by_rows, row_scales, by_columns, column_scales, rows, k, TILE: tl.constexpr):
    down, across = tl.program_id(0), tl.program_id(1)
    row, column = down.to(tl.int64) * TILE + tl.arange(0, TILE)[:, None], across * TILE + tl.arange(0, TILE)
    tile = tl.load(x + row * k + column, (row < rows) & (column < k), 0.0)
    _store(tile, by_rows, row_scales, down, across, rows, k, TILE)
    _store(tl.trans(tile), by_columns, column_scales, across, down, k, rows, TILE)


@conformance.subject(both_ways, dtypes="bfloat16")
def quantize_both_ways(x):
    rows, k = x.shape
    shapes = (rows, k), (rows, k // 32), (k, rows), (k, rows // 32)
    outputs = [torch.empty(shape, dtype=torch.uint8, device=x.device) for shape in shapes]
    _both_ways[triton.cdiv(rows, TILE), triton.cdiv(k, TILE)](x.contiguous(), *outputs, rows, k, TILE)
    return tuple(outputs)
