"""Scales and codes of a formula's input that quantizing ordinary values never gives."""

import numpy as np

from conformance._core.tensor import Tensor
from conformance._stages.matmul.scales import is_wide, with_zero_points

# A product of two such values, or the square of one, stays far inside float32's range.
_FAR = 44
# From the largest e4m3 scale, or an ordinary float16 one, down through the subnormals.
_NARROW_SPAN = 18


def with_far_scales(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    """Each row of scales times a power of two of its own."""
    kind = tensor.kind
    least, most = (-_FAR, _FAR) if is_wide(kind) else (-_NARROW_SPAN, 0)
    exponents = rng.integers(least, most + 1, (*tensor.scales.shape[:-1], 1))
    return tensor.with_scales(kind.scale_codes(np.ldexp(kind.scale_values(tensor.scales), exponents)))


def with_least_scales(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    """For e8m0, whose byte 0 is no zero."""
    return tensor.with_scales(rng.integers(0, 2, tensor.scales.shape))


def with_any_codes(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    """For integers. A symmetric quantizer leaves out the lowest, and a zero point seldom lies at an end."""
    codes = rng.integers(0, len(tensor.kind.table), tensor.codes.shape, np.uint8)
    return with_zero_points(tensor.with_codes(codes), rng)


def with_nans(tensor: Tensor, rng: np.random.Generator) -> Tensor:
    """In one element or one scale of a few rows."""
    kind, codes = tensor.kind, tensor.codes.reshape(-1, tensor.k).copy()
    if kind.element.nan_code is not None:
        rows = np.arange(0, len(codes), 8)
        codes[rows, rng.integers(0, tensor.k, len(rows))] = kind.element.nan_code
    tensor = tensor.with_codes(codes.reshape(tensor.codes.shape))
    if not kind.scaled:
        return tensor
    scales = tensor.scales.reshape(-1, tensor.scales.shape[-1]).copy()
    rows = np.arange(1, len(scales), 8)
    scales[rows, rng.integers(0, scales.shape[1], len(rows))] = kind.nan_scale
    return tensor.with_scales(scales.reshape(tensor.scales.shape))
