"""A dequantize built from mxgpu's Hopper device functions, which is how the suite and `compile` reach them."""

import torch
import triton
import triton.language as tl

import mxref
from mxgpu import hopper
from mxgpu._launch import launch, target_of

_BLOCK_K = 64


@triton.jit
def _load_block(
    array: tl.tensor, height: tl.constexpr, width: tl.constexpr, pitch: tl.tensor, AXIS: tl.constexpr
) -> tl.tensor:
    row = tl.program_id(0).to(tl.int64) * height + tl.arange(0, height)
    column = tl.program_id(1) * width + tl.arange(0, width)
    if AXIS == 0:
        return tl.load(array + row[None, :] * pitch + column[:, None])
    else:
        return tl.load(array + row[:, None] * pitch + column[None, :])


@triton.jit
def hopper_dequantize_kernel(
    data: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    k: tl.tensor,
    MMA: tl.constexpr,
    WARPS: tl.constexpr,
    AXIS: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    rows: tl.constexpr = 32 * WARPS
    data_block = _load_block(data, rows // 4, 2 * BLOCK_K, 2 * k, AXIS)
    values = hopper.dequantize(data_block, _load_block(scales, WARPS, BLOCK_K, k, AXIS), MMA, WARPS, AXIS)
    row = tl.program_id(0).to(tl.int64) * rows + tl.arange(0, rows)
    column = tl.program_id(1) * BLOCK_K + tl.arange(0, BLOCK_K)
    tl.store(out + row[:, None] * k + column[None, :], tl.trans(values) if AXIS == 0 else values)


def swizzled_on_host(data: torch.Tensor, layout: str, pad_to: tuple[int, int] = (1, 1)) -> torch.Tensor:
    """By the reference, so that a finding can come only from the kernel that reads the result."""
    return torch.from_numpy(mxref.swizzle(data.cpu().numpy(), layout, pad_to=pad_to)).to(data.device)


def read_swizzled(
    data: torch.Tensor, scales: torch.Tensor, mma: int, warps: int, axis: int, block_k: int = _BLOCK_K
) -> torch.Tensor:
    """The operands hold whole blocks. With axis 0 the device functions see them transposed."""
    out = data.new_empty((4 * data.shape[0], data.shape[1] // 2), dtype=torch.bfloat16)
    grid = (out.shape[0] // (32 * warps), out.shape[1] // block_k)
    launch(hopper_dequantize_kernel, grid, data, scales, out, out.shape[1], mma, warps, axis, block_k, num_warps=warps)
    return out


def hopper_dequantize(
    data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype, *, mma: int, warps: int, axis: int
) -> torch.Tensor:
    """Swizzle a plain mxfp4 matrix, then read it with the device functions."""
    rows, k = data.shape[0], 2 * data.shape[1]
    # The interpreter pays for each program, and little for its size.
    block_k = min(triton.next_power_of_2(max(k, _BLOCK_K)), 2048) if target_of(data).interpreted else _BLOCK_K
    data = swizzled_on_host(data, f"hopper_value_mma{mma}", (32 * warps, block_k // 2))
    scales = swizzled_on_host(scales, f"hopper_scale_w{warps}", (1, block_k // 32))
    return read_swizzled(data, scales, mma, warps, axis, block_k)[:rows, :k]
