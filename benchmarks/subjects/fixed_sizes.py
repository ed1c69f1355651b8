"""Sound Triton kernels whose sizes are `constexpr`, so that each new shape is compiled. The release can load them."""

import torch
import triton
import triton.language as tl

import conformance


@triton.jit
def _quantize(x, data, scales, row_stride, column_stride, ROWS: tl.constexpr, K: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    inside = (block < ROWS * (K // 32))[:, None]
    row, column = block[:, None] // (K // 32), block[:, None] % (K // 32) * 32 + tl.arange(0, 32)[None, :]
    values = tl.load(x + row * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    bits = values.to(tl.int32, bitcast=True)
    exponent = tl.max(bits & 0x7FFFFFFF, 1, keep_dims=True) >> 23
    scale = tl.maximum(exponent - 2, 0)
    size = tl.abs(values) * ((254 - scale) << 23).to(tl.float32, bitcast=True)
    codes = (size > 0.25).to(tl.int32) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    codes = (codes + (size > 2.5) + (size >= 3.5) + (size > 5.0)) | (bits >> 28 & 8)
    low, high = tl.split(tl.reshape(tl.where(exponent == 255, 0, codes), (BLOCKS, 16, 2)))
    tl.store(data + block[:, None] * 16 + tl.arange(0, 16)[None, :], (low | high << 4).to(tl.uint8), inside)
    tl.store(scales + block[:, None], tl.where(exponent == 255, 255, scale).to(tl.uint8), inside)


@conformance.subject("quantize", "mxfp4")
def quantizer(x):
    rows, k = x.shape
    data, scales = (torch.empty(rows, k // width, dtype=torch.uint8, device=x.device) for width in (2, 32))
    _quantize[(triton.cdiv(scales.numel(), 64),)](x, data, scales, *x.stride(), rows, k, 64)
    return data, scales


@triton.jit
def _product(a, a_scales, b, b_scales, out, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, TILE: tl.constexpr):
    tile = tl.program_id(0).to(tl.int64)
    rows = (tile // tl.cdiv(N, TILE) * TILE + tl.arange(0, TILE))[:, None]
    columns = (tile % tl.cdiv(N, TILE) * TILE + tl.arange(0, TILE))[:, None]
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, K, TILE):
        pairs, blocks = start // 2 + tl.arange(0, TILE // 2)[None, :], start // 32 + tl.arange(0, TILE // 32)[None, :]
        left = tl.load(a + rows * (K // 2) + pairs, (rows < M) & (pairs < K // 2), 0)
        right = tl.load(b + columns * (K // 2) + pairs, (columns < N) & (pairs < K // 2), 0)
        left_scales = tl.load(a_scales + rows * (K // 32) + blocks, (rows < M) & (blocks < K // 32), 127)
        right_scales = tl.load(b_scales + columns * (K // 32) + blocks, (columns < N) & (blocks < K // 32), 127)
        total = tl.dot_scaled(left, left_scales, "e2m1", right.T, right_scales, "e2m1", total)
    tl.store(out + rows * N + columns.T, total, (rows < M) & (columns.T < N))


@conformance.subject("gemm", "mxfp4", "mxfp4", strided=False)
def gemm(a, a_scales, b, b_scales):
    m, n, k = len(a), len(b), 2 * a.shape[1]
    out = torch.empty(m, n, device=a.device)
    _product[(triton.cdiv(m, 64) * triton.cdiv(n, 64),)](a, a_scales, b, b_scales, out, m, n, k, 64)
    return out
