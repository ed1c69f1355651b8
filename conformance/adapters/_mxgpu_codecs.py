"""Casts built from mxgpu's public plain-layout device functions, which is how the suite and `compile` reach them."""

from typing import Any

import torch
import triton
import triton.language as tl

from mxgpu import codecs
from mxgpu._launch import ceil_div, launch, target_of
from mxref.formats import get_format


@triton.jit
def _load(array: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """This program's rows of a contiguous (count, WIDTH) array. Read flat, so that short rows are no limit."""
    index = tl.program_id(0).to(tl.int64) * (ROWS * WIDTH) + tl.arange(0, ROWS * WIDTH)
    return tl.reshape(tl.load(array + index, index < tl.cast(count, tl.int64) * WIDTH), (ROWS, WIDTH))


@triton.jit
def _store(array: tl.tensor, count: tl.tensor, rows: tl.tensor) -> None:
    size: tl.constexpr = rows.shape[0] * rows.shape[1]
    index = tl.program_id(0).to(tl.int64) * size + tl.arange(0, size)
    tl.store(array + index, tl.reshape(rows, (size,)), index < tl.cast(count, tl.int64) * rows.shape[1])


@triton.jit
def codecs_encode_kernel(
    x: tl.tensor, codes: tl.tensor, count: tl.tensor, ELEMENT: tl.constexpr, STEP: tl.constexpr
) -> None:
    _store(codes, count, codecs.encode(_load(x, count, STEP, 1), ELEMENT))


@triton.jit
def codecs_decode_kernel(
    codes: tl.tensor, out: tl.tensor, count: tl.tensor, ELEMENT: tl.constexpr, STEP: tl.constexpr
) -> None:
    _store(out, count, codecs.narrow(codecs.decode(_load(codes, count, STEP, 1), ELEMENT), out.dtype.element_ty))


@triton.jit
def codecs_quantize_kernel(
    x: tl.tensor, data: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, blocks: tl.tensor,
    FORMAT: tl.constexpr, SIZE: tl.constexpr, BYTES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    multiplier = 1.0 if tensor_scale is None else tl.load(tensor_scale)
    codes, scale = codecs.quantize(_load(x, blocks, STEP // SIZE, SIZE), FORMAT, "floor", multiplier)
    _store(data, blocks, codecs.pack(codes) if BYTES < SIZE else codes)
    _store(scales, blocks, scale[:, None])


@triton.jit
def codecs_dequantize_kernel(
    out: tl.tensor, data: tl.tensor, scales: tl.tensor, tensor_scale: tl.tensor, blocks: tl.tensor,
    FORMAT: tl.constexpr, SIZE: tl.constexpr, BYTES: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    codes, scale = _load(data, blocks, STEP // SIZE, BYTES), _load(scales, blocks, STEP // SIZE, 1)
    if BYTES < SIZE:
        codes = codecs.unpack(codes)
    multiplier = None if tensor_scale is None else tl.load(tensor_scale)
    _store(out, blocks, codecs.dequantize(codes, scale, FORMAT, out.dtype.element_ty, multiplier))


def _launch(kernel: Any, elements: int, *args: Any) -> None:
    # The interpreter pays for each program, and little for its size.
    step = min(triton.next_power_of_2(max(elements, 32)), 1 << 17) if target_of(args[0]).interpreted else 4096
    launch(kernel, (ceil_div(elements, step),), *args, STEP=step, num_warps=2)


def encode(x: torch.Tensor, *, element: str) -> torch.Tensor:
    codes = x.new_empty(x.shape, dtype=torch.uint8)
    _launch(codecs_encode_kernel, x.numel(), x, codes, x.numel(), element)
    return codes


def decode(codes: torch.Tensor, dtype: torch.dtype, *, element: str) -> torch.Tensor:
    out = codes.new_empty(codes.shape, dtype=dtype)
    _launch(codecs_decode_kernel, out.numel(), codes, out, out.numel(), element)
    return out


def _block(format: str) -> tuple[int, int]:
    """The elements and the bytes of one block."""
    description = get_format(format)
    return description.block_size, description.block_size // (8 // description.element.bits)


def _on_device(tensor_scale: float | torch.Tensor | None, like: torch.Tensor) -> torch.Tensor | None:
    return None if tensor_scale is None else torch.as_tensor(tensor_scale, dtype=torch.float32, device=like.device)


def quantize(
    x: torch.Tensor, tensor_scale: float | torch.Tensor | None = None, *, format: str
) -> tuple[torch.Tensor, torch.Tensor]:
    size, width = _block(format)
    scales = x.new_empty((x.shape[0], x.shape[1] // size), dtype=torch.uint8)
    data = scales.new_empty((x.shape[0], scales.shape[1] * width))
    operands = x, data, scales, _on_device(tensor_scale, x), scales.numel()
    _launch(codecs_quantize_kernel, x.numel(), *operands, format, size, width)
    return data, scales


def dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    tensor_scale: float | torch.Tensor | None = None,
    *,
    format: str,
) -> torch.Tensor:
    size, width = _block(format)
    out = data.new_empty((data.shape[0], scales.shape[1] * size), dtype=dtype)
    operands = out, data, scales, _on_device(tensor_scale, data), scales.numel()
    _launch(codecs_dequantize_kernel, out.numel(), *operands, format, size, width)
    return out
