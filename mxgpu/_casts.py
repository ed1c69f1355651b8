"""`quantize` and `dequantize`: check the arguments, make the results and launch the kernels."""

import math

import torch

from mxgpu._arguments import (
    FLOATS,
    ROW_FP8,
    as_axis,
    as_format,
    as_plain,
    as_scale_layout,
    as_tensor_scale,
    check_dtype,
    check_tensor,
)
from mxgpu._cast_kernels import dequantize_kernel, finite_amax_kernel, quantize_kernel, tensor_scale_kernel
from mxgpu._describe import carry_of
from mxgpu._launch import ceil_div, launch, operation, target_of
from mxgpu._replay import replayed
from mxgpu._row_casts import dequantize_rows, quantize_rows
from mxgpu._swizzle_plan import placement_of
from mxgpu._tensor import MXTensor, plain_shapes
from mxgpu._tiling import addressing, as_lines, choose_tile, grid_of
from mxref.formats import get_format
from mxref.layouts import get_layout, swizzled_shape


def quantize(
    x: torch.Tensor,
    format: str,
    axis: int = -1,
    scale_rule: str | float = "floor",
    *,
    tensor_scale: float | torch.Tensor | None = None,
    scale_layout: str | None = None,
) -> MXTensor:
    """Quantize float32, bfloat16 or float16 in blocks along `axis`, with the bits of `mxref.quantize`.

    nvfp4 takes its `tensor_scale` from the data unless one is given, which saves a pass.
    With `scale_layout` the scales are written swizzled, padding included, in the same pass.
    """
    check_tensor("x", x)
    check_dtype("x", x.dtype, FLOATS)
    description = as_format(format)
    axis = as_axis(axis, x.shape, "x")
    carry = 0 if scale_rule == "floor" else carry_of.fn(format, scale_rule)
    scale_layout = as_scale_layout(scale_layout, description)
    multiplier = as_tensor_scale(tensor_scale, description, x.shape, axis, x.device)
    x = as_plain(x)
    if carry and description.scale.has_zero:
        name = description.name
        raise ValueError(f"scale_rule: expected 'floor', as {name} scales are not powers of two; got {scale_rule!r}")
    if description.has_tensor_scale and multiplier is None:
        multiplier = x.new_zeros((), dtype=torch.float32)
        _find_tensor_scale(x, multiplier)

    data_shape, scales_shape = plain_shapes(description, x.shape, axis)
    data = x.new_empty(data_shape, dtype=torch.uint8)
    if description.name == ROW_FP8:
        scales = x.new_empty(scales_shape, dtype=torch.float32)
        quantize_rows(x, data, scales, axis)
        return MXTensor._unchecked(data, scales, ROW_FP8, axis, x.shape, None, None)
    transposed = False
    if scale_layout is not None:
        scales_shape = swizzled_shape(scale_layout, scales_shape, axis=axis)
        transposed = axis < x.ndim - 1 and not get_layout(scale_layout).flat
    if transposed:
        scales_shape = (*scales_shape[:-2], scales_shape[-1], scales_shape[-2])
    scales = x.new_empty(scales_shape, dtype=torch.uint8)
    _quantize(x, data, scales, multiplier, description.name, axis, carry, scale_layout)
    scales = scales.mT if transposed else scales
    return MXTensor._unchecked(data, scales, description.name, axis, x.shape, multiplier, scale_layout)


def dequantize(mx: MXTensor, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The exact products of elements and scales, rounded once to float32, bfloat16 or float16."""
    if not isinstance(mx, MXTensor):
        raise TypeError(f"mx: expected an MXTensor; got {type(mx).__name__}")
    check_dtype("dtype", dtype, FLOATS)
    mx = mx.to_layout()
    values = mx.data.new_empty(mx.shape, dtype=dtype)
    if mx.format == ROW_FP8:
        dequantize_rows(values, mx.data, mx.scales, mx.axis)
    else:
        dequantize_into(values, mx.data, mx.scales, mx.tensor_scale, mx.format, mx.axis)
    return values


def _per_batch(tensor_scale: torch.Tensor | None) -> bool:
    return tensor_scale is not None and tensor_scale.ndim > 0


def _tensor_scales(tensor_scale: torch.Tensor | None) -> tuple[torch.Tensor | None, int | None]:
    """The pointer, and its step from batch to batch."""
    return (None, None) if tensor_scale is None else (tensor_scale.contiguous(), int(_per_batch(tensor_scale)))


@operation("tensor_scale")
@replayed
def _find_tensor_scale(x: torch.Tensor, tensor_scale: torch.Tensor) -> None:
    """`tensor_scale` comes in as zero."""
    amax = tensor_scale.view(torch.int32)
    target = target_of(x)
    if x.numel():
        size = get_format("nvfp4").block_size
        (values,) = as_lines([x], x.ndim - 1, size, keep_batches=False)
        batches, lines, length = values.shape
        tile = choose_tile(values, size, target, quantizing=True)
        grid, *tiles = grid_of(tile, batches, lines, ceil_div(length, size))
        strides, align = addressing(values)
        arguments = (values, *strides, amax, lines, length, *tiles)
        launch(finite_amax_kernel, grid, *arguments, SIZE=size, VALUES_ALIGN=align, **tile.constants)
    launch(tensor_scale_kernel, (1,), amax, num_warps=1)


@operation("data", "scales")
@replayed
def _quantize(
    x: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    format: str,
    axis: int,
    carry: int,
    scale_layout: str | None,
) -> None:
    target = target_of(x)
    if x.numel() == 0:
        return
    size = get_format(format).block_size
    if scale_layout is None:
        values, data, scales = as_lines([x, data, scales], axis, size, _per_batch(tensor_scale))
        scales_strides, scales_align = addressing(scales)
        covered, placement = scales.shape[1:], None
    else:
        values, data = as_lines([x, data], axis, size, keep_batches=True)
        layout = get_layout(scale_layout)
        plain = (values.shape[1], ceil_div(values.shape[2], size))
        covered = torch.Size(ceil_div(n, multiple) * multiple for n, multiple in zip(plain, layout.tile, strict=True))
        scales_strides, scales_align, placement = (math.prod(covered), covered[0], covered[1]), 1, placement_of(layout)
    batches, lines, length = values.shape
    tile = choose_tile(values, size, target, quantizing=True, covered=covered)
    grid, *tiles = grid_of(tile, batches, *covered)
    (values_strides, values_align), (data_strides, data_align) = addressing(values), addressing(data)
    launch(
        quantize_kernel,
        grid,
        *(values, *values_strides, data, *data_strides, scales, *scales_strides, *_tensor_scales(tensor_scale)),
        *(lines, length, *tiles, carry),
        FORMAT=format,
        NATIVE=target.sm >= 90,
        VALUES_ALIGN=values_align,
        DATA_ALIGN=data_align,
        SCALES_ALIGN=scales_align if tile.across else 1,
        PLACEMENT=placement,
        **tile.constants,
    )


@operation("values")
@replayed
def dequantize_into(
    values: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    format: str,
    axis: int,
) -> None:
    target = target_of(values)
    if values.numel() == 0:
        return
    size = get_format(format).block_size
    values, data, scales = as_lines([values, data, scales], axis, size, _per_batch(tensor_scale))
    batches, lines, length = values.shape
    tile = choose_tile(values, size, target, quantizing=False)
    grid, *tiles = grid_of(tile, batches, lines, scales.shape[2])
    (values_strides, values_align), (data_strides, data_align) = addressing(values), addressing(data)
    scales_strides, scales_align = addressing(scales)
    launch(
        dequantize_kernel,
        grid,
        *(values, *values_strides, data, *data_strides, scales, *scales_strides, *_tensor_scales(tensor_scale)),
        *(lines, length, *tiles),
        FORMAT=format,
        NATIVE=target.sm >= 90,
        VALUES_ALIGN=values_align,
        DATA_ALIGN=data_align,
        SCALES_ALIGN=scales_align if tile.across else 1,
        **tile.constants,
    )
