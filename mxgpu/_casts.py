"""`quantize` and `dequantize`: check the arguments and make the results."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch

from mxgpu._arguments import (
    FLOATS,
    as_axis,
    as_format,
    as_order,
    as_plain,
    as_scale_layout,
    as_tensor_scale,
    check_device,
    check_dtype,
    check_like,
    check_tensor,
    check_writable,
)
from mxgpu._cast_launches import dequantize_into, quantize_into
from mxgpu._describe import carry_of
from mxgpu._tensor import MXTensor, plain_shapes
from mxgpu._tiling import is_viewed_as_lines
from mxref.formats import Format
from mxref.layouts import get_layout, swizzled_shape

Factor: TypeAlias = float | torch.Tensor | None
Out: TypeAlias = MXTensor | tuple[torch.Tensor, torch.Tensor] | None


class Prologue(NamedTuple):
    """What a fused quantizer reads beside `x`."""

    up: torch.Tensor | None = None
    residual: torch.Tensor | None = None
    weight: torch.Tensor | None = None
    eps: float | None = None


_PLAIN = Prologue()


def quantize(
    x: torch.Tensor,
    format: str,
    axis: int = -1,
    scale_rule: str | float = "floor",
    *,
    tensor_scale: Factor = None,
    scale_layout: str | None = None,
    nvfp4_order: str = "modelopt",
    tensor_divisor: Factor = None,
    out: Out = None,
) -> MXTensor:
    """Quantize float32, bfloat16 or float16 in blocks along `axis`, with the bits of `mxref.quantize`.

    Args:
        tensor_scale, tensor_divisor: nvfp4 takes its tensor scale from the data, unless it or its inverse is given.
            That saves a pass.
        scale_layout: The scales are written swizzled, padding included, in the same pass.
        nvfp4_order: Whose float32 steps to follow, where scales are no powers of two.
        out: An `MXTensor`, or a pair of data and scales, to write to. They may have any strides.
    """
    check_tensor("x", x)
    check_dtype("x", x.dtype, FLOATS)
    return quantize_after(
        _PLAIN, x, format, axis, scale_rule, tensor_scale, scale_layout, nvfp4_order, tensor_divisor, out
    )


def quantize_after(
    prologue: Prologue, x: torch.Tensor, format: str, axis: int, scale_rule: str | float = "floor",
    tensor_scale: Factor = None, scale_layout: str | None = None, nvfp4_order: str = "modelopt",
    tensor_divisor: Factor = None, out: Out = None,
) -> MXTensor:  # fmt: skip
    description, order = as_format(format), as_order(nvfp4_order)
    format, shape = description.name, x.shape
    axis = as_axis(axis, shape, "x")
    carry = 0 if scale_rule == "floor" else carry_of.fn(format, scale_rule)
    if carry and description.scale.has_zero:
        raise ValueError(f"scale_rule: expected 'floor', as {format} scales are not powers of two; got {scale_rule!r}")
    scale_layout = as_scale_layout(scale_layout, description)
    given = _given_factor(x, description, axis, order, tensor_scale, tensor_divisor)
    found = x.new_empty((), dtype=torch.float32) if description.has_tensor_scale and given is None else None
    x = as_plain(x)
    goal = None if out is None else _as_out(out, x, format, axis, scale_layout)
    direct = goal if goal is not None and _is_written_directly(goal) else None
    data, scales = (direct.data, direct.scales) if direct else _empty(x, shape, description, axis, scale_layout)

    if 0 not in shape:
        quantize_into(x, *prologue, data, scales, given, found, format, axis, carry, order, scale_layout)
    else:
        # A row or a tensor without elements still has a scale.
        zero = quantize(x.new_zeros(1), format, nvfp4_order=order)
        scales.copy_(zero.scales[0])
        found = None if found is None else zero.tensor_scale

    factor = found if given is None else given
    divisor = factor if order == "compressed_tensors" else None
    multiplier = factor if divisor is None else _inverse(divisor)
    if goal is None:
        goal = MXTensor._unchecked(data, scales, format, axis, shape, multiplier, scale_layout)
    elif direct is None:
        goal.data.copy_(data)
        goal.scales.copy_(scales)
    goal.tensor_scale, goal.tensor_divisor = multiplier, divisor
    return goal


def _inverse(factor: torch.Tensor) -> torch.Tensor:
    """Through float64, because `torch.compile` divides float32 approximately."""
    return factor.double().reciprocal().float()


def _given_factor(
    x: torch.Tensor, format: Format, axis: int, order: str, tensor_scale: Factor, tensor_divisor: Factor
) -> torch.Tensor | None:
    """The divisor in the order of compressed-tensors, and the scale in the others."""
    if tensor_scale is None and tensor_divisor is None:
        return None
    scale = as_tensor_scale(tensor_scale, format, x.shape, axis, x.device)
    divisor = as_tensor_scale(tensor_divisor, format, x.shape, axis, x.device, "tensor_divisor")
    if scale is not None and divisor is not None:
        raise ValueError("tensor_divisor: expected either it or tensor_scale; got both")
    if order == "compressed_tensors":
        return divisor if scale is None else _inverse(scale).clamp(max=torch.finfo(torch.float32).max)
    return scale if divisor is None else _inverse(divisor)


def _empty(
    x: torch.Tensor, elements: Sequence[int], format: Format, axis: int, scale_layout: str | None
) -> tuple[torch.Tensor, torch.Tensor]:
    data_shape, shape = plain_shapes(format, elements, axis)
    # torch parses sizes a third faster one by one than as a tuple.
    data = x.new_empty(*data_shape, dtype=torch.uint8)
    if scale_layout is not None:
        shape = swizzled_shape(scale_layout, shape, axis=axis)
        if _is_transposed(scale_layout, axis, x.ndim):
            return data, x.new_empty((*shape[:-2], shape[-1], shape[-2]), dtype=torch.uint8).mT
    return data, data.new_empty(*shape) if format.scale.bits == 8 else data.new_empty(*shape, dtype=torch.float32)


def _is_transposed(scale_layout: str, axis: int, rank: int) -> bool:
    return axis < rank - 1 and not get_layout(scale_layout).flat


def _as_out(out: Out, x: torch.Tensor, format: str, axis: int, scale_layout: str | None) -> MXTensor:
    if isinstance(out, tuple | list) and len(out) == 2:
        try:
            out = MXTensor(*out, format, axis=axis, shape=x.shape, scale_layout=scale_layout)
        except (TypeError, ValueError) as error:
            raise type(error)(f"out: {error}") from None
    if not isinstance(out, MXTensor):
        raise TypeError(f"out: expected an MXTensor, or a pair of data and scales; got {type(out).__name__}")
    wanted = (format, tuple(x.shape), axis, None, scale_layout)
    if (out.format, out.shape, out.axis, out.data_layout, out.scale_layout) != wanted:
        layout = "the plain layout" if scale_layout is None else f"plain data and {scale_layout}"
        raise ValueError(f"out: expected {format} of shape {tuple(x.shape)} along axis {axis}, in {layout}; got {out}")
    check_device("out", out.data, "x", x.device)
    check_writable("out", out.data)
    check_writable("out", out.scales)
    return out


def _is_written_directly(out: MXTensor) -> bool:
    if out.scale_layout is None:
        return is_viewed_as_lines(out.data, out.axis) and is_viewed_as_lines(out.scales, out.axis)
    in_memory = out.scales.mT if _is_transposed(out.scale_layout, out.axis, len(out.shape)) else out.scales
    return is_viewed_as_lines(out.data, out.axis) and in_memory.is_contiguous()


def dequantize(mx: MXTensor, dtype: torch.dtype = torch.float32, *, out: torch.Tensor | None = None) -> torch.Tensor:
    """The exact products of elements and scales, rounded once to float32, bfloat16 or float16.

    `out` is where to write them. It may have any strides, and its dtype takes the place of float32.
    """
    if not isinstance(mx, MXTensor):
        raise TypeError(f"mx: expected an MXTensor; got {type(mx).__name__}")
    check_dtype("dtype", dtype, FLOATS)
    if out is None:
        out = mx.data.new_empty(mx.shape, dtype=dtype)
    else:
        check_like("out", out, mx.shape, FLOATS if dtype == torch.float32 else [dtype], "mx", mx.device)
        check_writable("out", out)
        if not is_viewed_as_lines(out, mx.axis):
            return out.copy_(dequantize(mx, out.dtype))
    mx = mx.to_layout()
    dequantize_into(out, mx.data, mx.scales, mx.tensor_scale, mx.format, mx.axis)
    return out
