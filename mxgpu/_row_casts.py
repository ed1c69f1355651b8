"""The casts of `e4m3:row:float32`, whose one scale a line is known only once the whole line has been read."""

import torch
import triton
import triton.language as tl

from mxgpu import _native, codecs
from mxgpu._launch import launch, operation, target_of
from mxgpu._replay import replayed
from mxgpu._tiling import UNSPECIALIZED, addressing, as_lines, locate

_PER_WARP = 1024


@triton.jit
def _place(scales: tl.tensor, lines: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, line and scale."""
    batch, line = (tl.program_id(0) // lines).to(tl.int64), (tl.program_id(0) % lines).to(tl.int64)
    return batch, line + tl.arange(0, 1), scales + tl.program_id(0)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def quantize_rows_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, lines: tl.tensor, length: tl.tensor,
    BLOCK: tl.constexpr, NATIVE: tl.constexpr, VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """The second pass finds the line in the cache."""
    if NATIVE:
        # Lets a GEMM that follows start up now. It waits for this kernel's end before it reads.
        tl.extra.cuda.gdc_launch_dependents()
    batch, line, scale_at = _place(scales, lines)
    source, goal = (values_batch, values_line, values_step), (data_batch, data_line, data_step)
    amax, first = tl.cast(0, tl.int32), tl.cast(0, tl.int64)
    while first < length:
        index = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        x = tl.load(*locate(values, source, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
        amax = tl.maximum(amax, tl.max(codecs._magnitude_bits(x)))
        first += BLOCK
    finite = amax < codecs._INF
    scale = tl.where(amax == 0, 1.0, tl.div_rn(amax.to(tl.float32, bitcast=True), 448.0))
    tl.store(scale_at, tl.where(finite, scale.to(tl.int32, bitcast=True), codecs._NAN).to(tl.float32, bitcast=True))
    # A scale that underflowed leaves zeros with their signs.
    divisor = _native.for_dividing(scale) if NATIVE else tl.where(scale == 0, float("inf"), scale)
    first = tl.cast(0, tl.int64)
    while first < length:
        index = tl.multiple_of(first, BLOCK // 2) + tl.arange(0, BLOCK // 2)
        x = tl.load(*locate(values, source, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
        if NATIVE:
            codes = _native.encode_fp8(tl.where(finite, _native.divide(x.to(tl.float32), divisor), 0.0), "e4m3")
        else:
            codes = codecs._encode_number(tl.where(finite, tl.div_rn(codecs.widen(x), divisor), 0.0), "e4m3")
        where, inside = locate(data, goal, batch, line, index, lines, length, DATA_ALIGN)
        tl.store(where, codes, inside)
        first += BLOCK // 2


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dequantize_rows_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, lines: tl.tensor, length: tl.tensor,
    BLOCK: tl.constexpr, NATIVE: tl.constexpr, VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    batch, line, scale_at = _place(scales, lines)
    goal, source = (values_batch, values_line, values_step), (data_batch, data_line, data_step)
    dtype: tl.constexpr = values.dtype.element_ty
    scale, first = tl.load(scale_at), tl.cast(0, tl.int64)
    while first < length:
        index = tl.multiple_of(first, BLOCK) + tl.arange(0, BLOCK)
        codes = tl.load(*locate(data, source, batch, line, index, lines, length, DATA_ALIGN))
        exact = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32) if NATIVE else codecs.decode(codes, "e4m3")
        if NATIVE and dtype != tl.float32:
            x = _native.product_to_odd(exact, scale).to(dtype)
        else:
            x = codecs._scaled_once(exact, scale, dtype)
        where, inside = locate(values, goal, batch, line, index, lines, length, VALUES_ALIGN)
        tl.store(where, x, inside)
        first += BLOCK


def _launch(kernel: object, values: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, axis: int) -> None:
    """Contiguous scales are in the order of the lines."""
    target = target_of(values)
    values, data = as_lines([values, data], axis, 1, keep_batches=True)
    batches, lines, length = values.shape
    block = min(max(triton.next_power_of_2(length), 2 * _PER_WARP), 16 * _PER_WARP)
    (values_strides, values_align), (data_strides, data_align) = addressing(values), addressing(data)
    launch(
        kernel,
        (batches * lines,),
        *(values, *values_strides, data, *data_strides, scales.contiguous(), lines, length),
        BLOCK=block,
        NATIVE=target.sm >= 90,
        VALUES_ALIGN=values_align if values_strides[2] is None else 1,
        DATA_ALIGN=data_align if data_strides[2] is None else 1,
        num_warps=block // _PER_WARP // (1 if target.sm else 2),
    )


@operation("data", "scales")
@replayed
def quantize_rows(x: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, axis: int) -> None:
    if x.numel():
        _launch(quantize_rows_kernel, x, data, scales, axis)
    else:
        scales.fill_(1)


@operation("values")
@replayed
def dequantize_rows(values: torch.Tensor, data: torch.Tensor, scales: torch.Tensor, axis: int) -> None:
    if values.numel():
        _launch(dequantize_rows_kernel, values, data, scales, axis)
