"""Small Triton kernels that are sound unless told which mistake to make. They run compiled and interpreted."""

import torch
import triton
import triton.language as tl


@triton.jit
def _e2m1(code):
    size = code & 7
    value = tl.where(size < 2, size * 0x3F000000, (size + 252) << 22)
    return (value | (code & 8) << 28).to(tl.float32, bitcast=True)


@triton.jit
def _e8m0(byte):
    bits = tl.where(byte == 0, 0x00400000, tl.where(byte == 255, 0x7FC00000, byte << 23))
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def _quantize(x, data, scales, count, per_row, row_stride, stride, MISTAKE: tl.constexpr, BLOCKS: tl.constexpr):
    block = tl.program_id(0) * BLOCKS + tl.arange(0, BLOCKS)
    row = block // per_row
    if MISTAKE != "int32 offsets":
        row = row.to(tl.int64)
    column = (block % per_row * 32).to(tl.int64)[:, None] + tl.arange(0, 32)[None, :]
    live = block < count
    values = tl.load(x + (row * row_stride)[:, None] + column * stride, live[:, None], 0.0)
    bits = values.to(tl.int32, bitcast=True)
    if MISTAKE == "float max":
        largest = tl.max(tl.where(values == values, tl.abs(values), 0.0), 1).to(tl.int32, bitcast=True)
    else:
        largest = tl.max(bits & 0x7FFFFFFF, 1)
    byte = tl.where(largest >= 0x7F800000, 255, tl.maximum((largest >> 23) - 2, 0))
    size = tl.abs(values) * _e8m0(254 - tl.minimum(byte, 254))[:, None]
    code = (size >= 0.75).to(tl.int32) + (size >= 1.75).to(tl.int32) + (size >= 3.5).to(tl.int32)
    if MISTAKE == "ties":
        code += (size >= 0.25).to(tl.int32) + (size >= 1.25).to(tl.int32)
        code += (size >= 2.5).to(tl.int32) + (size >= 5).to(tl.int32)
    else:
        code += (size > 0.25).to(tl.int32) + (size > 1.25).to(tl.int32)
        code += (size > 2.5).to(tl.int32) + (size > 5).to(tl.int32)
    low, high = tl.split(tl.reshape(code | (bits >> 28 & 8), (BLOCKS, 16, 2)))
    tl.store(data + block[:, None] * 16 + tl.arange(0, 16)[None, :], (low | high << 4).to(tl.uint8), live[:, None])
    tl.store(scales + block, byte.to(tl.uint8), live)


def _tile(count, most):
    """The interpreter pays for every lane, and a GPU for every register."""
    return min(max(triton.next_power_of_2(count), 16), most) if triton.knobs.runtime.interpret else 32


def quantize(x, mistake=""):
    """float32 to mxfp4."""
    rows, k = x.shape
    data, scales = (torch.empty(rows, k // n, dtype=torch.uint8, device=x.device) for n in (2, 32))
    if count := scales.numel():
        tile = _tile(count, 4096)
        _quantize[(triton.cdiv(count, tile),)](x, data, scales, count, k // 32, *x.stride(), mistake, tile)
    return data, scales


@triton.jit
def _dequantize(data, scales, out, count, MISTAKE: tl.constexpr, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    live = index < count
    code = tl.load(data + index // 2, live, 0).to(tl.int32) >> (index % 2 * 4)
    byte = tl.load(scales + index // 32, live, 0).to(tl.int32)
    scale = _e8m0(byte)
    if MISTAKE == "shifted scale":
        scale = tl.where(byte == 255, scale, (byte << 23).to(tl.float32, bitcast=True))
    if MISTAKE == "inclusive bound":
        live = index <= count
    tl.store(out + index, _e2m1(code & 15) * scale, live)


def dequantize(data, scales, mistake=""):
    """mxfp4 to float32."""
    out = torch.empty(data.shape[0], data.shape[1] * 2, device=data.device)
    if count := out.numel():
        size = _tile(count, 65536)
        _dequantize[(triton.cdiv(count, size),)](data.contiguous(), scales.contiguous(), out, count, mistake, size)
    return out


@triton.jit
def _swizzle(data, out, rows, columns, width, total, MISTAKE: tl.constexpr, SIZE: tl.constexpr):
    index = tl.program_id(0) * SIZE + tl.arange(0, SIZE)
    r, c = index // width, index % width
    inside = (r < rows) & (c < columns)
    offset = r // 128 * 128 * width + c // 4 * 512 + r % 32 * 16 + r // 32 % 4 * 4 + c % 4
    live = index < total
    if MISTAKE == "one mask":
        live = inside
    tl.store(out + offset, tl.load(data + r * columns + c, inside, 0), live)


def swizzle(data, mistake=""):
    """To the Blackwell scale layout."""
    rows, columns = data.shape
    width = columns + -columns % 4
    out = torch.empty((rows + -rows % 128) * width, dtype=torch.uint8, device=data.device)
    if total := out.numel():
        size = _tile(total, 65536)
        _swizzle[(triton.cdiv(total, size),)](data.contiguous(), out, rows, columns, width, total, mistake, size)
    return out


@triton.jit
def _gemm(a, b, scales, out, m, n, k, MISTAKE: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr):
    row = tl.program_id(0) * M + tl.arange(0, M)[:, None]
    column = tl.program_id(1) * N + tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    start = 0
    while start < k:
        along = start + tl.arange(0, K)
        left = tl.load(a + row * k + along[None, :], (row < m) & (along[None, :] < k), 0.0)
        down = along[:, None]
        live = (column < n) & (down < k)
        code = tl.load(b + column * (k // 2) + down // 2, live, 0).to(tl.int32) >> (down % 2 * 4)
        if MISTAKE == "unmasked scales":
            live = (column < n) & (down < tl.cdiv(k, 128) * 128)
        byte = tl.load(scales + column * (k // 32) + down // 32, live, 0).to(tl.int32)
        total += tl.dot(left, _e2m1(code & 15) * _e8m0(byte), input_precision="ieee")
        start += K
    tl.store(out + row * n + column, total, (row < m) & (column < n))


def gemm(a, b, scales, mistake=""):
    """bf16 times mxfp4, to float32."""
    (m, k), n = a.shape, len(b)
    out = torch.empty(m, n, device=a.device)
    if out.numel():
        tiles = _tile(m, 256), _tile(n, 256), max(_tile(k, 2048), 128)
        grid = triton.cdiv(m, tiles[0]), triton.cdiv(n, tiles[1])
        _gemm[grid](a.float().contiguous(), b.contiguous(), scales.contiguous(), out, m, n, k, mistake, *tiles)
    return out
