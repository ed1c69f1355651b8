"""The container for a block-scaled array."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from mxref._arguments import Array, Codes, as_axis, as_codes, as_floats
from mxref._scales import as_stored_scales
from mxref.formats import Format, get_format

TensorScale = np.float32 | Array


@dataclass(frozen=True, init=False, eq=False, repr=False)
class MXArray:
    """Element codes, one per byte, and a scale for each block along `axis`. The arrays are not copied.

    `description` is the `Format`, and `format` its name. One-byte scales are uint8, and others have their own dtype.
    `zero_points` are codes of the element, in the shape of `scales`.

    A float32 `tensor_scale` (1 if not given) is one number, or one for each index of the leading axes. Where a file
    stores the inverse, pass `tensor_divisor`: dequantizing then divides by it, and `tensor_scale` holds its rounded
    reciprocal.
    """

    codes: Codes
    scales: Array
    format: str
    axis: int
    tensor_scale: TensorScale | None
    tensor_divisor: TensorScale | None
    zero_points: Codes | None
    description: Format = field(init=False)

    def __init__(
        self,
        codes: ArrayLike,
        scales: ArrayLike,
        format: str | Format,
        *,
        axis: int = -1,
        tensor_scale: ArrayLike | None = None,
        tensor_divisor: ArrayLike | None = None,
        zero_points: ArrayLike | None = None,
    ) -> None:
        kind = get_format(format)
        codes = as_codes(codes, kind.element)
        axis = as_axis(axis, codes, "codes")
        multiplier, divisor = as_tensor_factors(tensor_scale, tensor_divisor, kind, codes.shape, axis)
        if kind.has_tensor_scale and multiplier is None:
            multiplier = np.float32(1)
        vars(self).update(
            codes=codes,
            scales=as_scales(scales, kind, codes.shape, axis),
            format=kind.name,
            axis=axis,
            tensor_scale=multiplier,
            tensor_divisor=divisor,
            zero_points=as_zero_points(zero_points, kind, codes.shape, axis),
            description=kind,
        )

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    def __repr__(self) -> str:
        extra = "" if self.tensor_scale is None else f", tensor_scale={self.tensor_scale!s}"
        return f"MXArray({self.format}, shape={self.shape}, axis={self.axis}{extra})"


def as_scales(scales: ArrayLike, format: Format, shape: tuple[int, ...], axis: int) -> Array:
    return _one_per_block(as_stored_scales(scales, format.scale), "scales", format, shape, axis)


def as_zero_points(zero_points: ArrayLike | None, format: Format, shape: tuple[int, ...], axis: int) -> Codes | None:
    if zero_points is None:
        if format.has_zero_point:
            raise ValueError(f"zero_points: {format.name} needs one beside each scale")
        return None
    if not format.has_zero_point:
        raise ValueError(f"zero_points: {format.name} has none")
    return _one_per_block(as_codes(zero_points, format.element, "zero_points"), "zero_points", format, shape, axis)


def _one_per_block(array: Array, argument: str, format: Format, shape: tuple[int, ...], axis: int) -> Array:
    expected = format.scales_shape(shape, axis)
    if array.shape != expected:
        raise ValueError(
            f"{argument}: expected shape {expected}, one for each block of {format.name} along axis {axis} "
            f"of {shape}; got {array.shape}"
        )
    return array


def as_tensor_factors(
    tensor_scale: ArrayLike | None, tensor_divisor: ArrayLike | None, format: Format, shape: tuple[int, ...], axis: int
) -> tuple[TensorScale | None, TensorScale | None]:
    """The float32 multiplier, and the divisor if that is what was given."""
    argument, given = ("tensor_scale", tensor_scale) if tensor_divisor is None else ("tensor_divisor", tensor_divisor)
    if given is None:
        return None, None
    if not format.has_tensor_scale:
        raise ValueError(f"{argument}: {format.name} has none; only nvfp4 and other formats with tensor_scale take one")
    if tensor_scale is not None and tensor_divisor is not None:
        raise ValueError("tensor_divisor: expected either it or tensor_scale; got both")
    leading = shape[:axis] if format.block_rows == 1 else shape[:-2]
    with np.errstate(all="ignore"):
        array = as_floats(given, argument).astype(np.float32)
        if array.size != 1 and array.shape != leading[: array.ndim]:
            raise ValueError(
                f"{argument}: expected one number, or one per index of the leading axes {leading}; got {array.shape}"
            )
        per_index = array.ndim > 0 and array.shape == leading[: array.ndim] and (array.size != 1 or len(leading) > 1)
        factor: TensorScale = array if per_index else np.float32(array.item())
        return (factor, None) if tensor_divisor is None else (np.float32(1) / factor, factor)


def per_block(factor: TensorScale, scales_shape: tuple[int, ...]) -> Array:
    """A view that repeats a tensor scale for every block."""
    return np.broadcast_to(np.reshape(factor, factor.shape + (1,) * (len(scales_shape) - factor.ndim)), scales_shape)
