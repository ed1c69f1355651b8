"""Operands and comparisons that the GEMM tests share."""

from fractions import Fraction

import ml_dtypes
import numpy as np
import torch

import mxref

BF16, E4M3, E5M2 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2


def random_mx(rng, format, shape, scales=(120, 135), tensor_scale=None):
    """Any finite codes under scale bytes from the given range."""
    format = mxref.get_format(format)
    codes = rng.integers(0, 1 << format.element.bits, shape, dtype=np.uint8)
    codes[~np.isfinite(mxref.decode(codes, format.element.name))] = 0
    low, high = (1, 127) if format.has_tensor_scale else scales
    bytes_ = rng.integers(low, high, (*shape[:-1], -(-shape[-1] // format.block_size)), dtype=np.uint8)
    return mxref.MXArray(codes, bytes_, format.name, tensor_scale=tensor_scale)


def spread(rng, shape, dtype, low, high):
    """Values whose exponents are uniform from low to high, a tenth of them zero."""
    x = rng.uniform(1, 1.7, shape) * rng.choice([-1, 1], shape) * 2.0 ** rng.integers(low, high + 1, shape)
    return np.where(rng.random(shape) < 0.1, 0, x).astype(dtype)


def to_torch(x):
    return torch.from_numpy(x.astype(np.float32)).to(getattr(torch, x.dtype.name))


def fraction_product(a, b):
    values = (mxref.dequantize(x, np.float64) if isinstance(x, mxref.MXArray) else x for x in (a, b))
    left, right = (np.vectorize(Fraction, otypes=[object])(x.astype(np.float64)) for x in values)
    return left @ right.T


def round_fraction(x, dtype):
    info = ml_dtypes.finfo(dtype)
    exponent = abs(x.numerator).bit_length() - x.denominator.bit_length()
    exponent -= abs(x) < Fraction(2) ** exponent
    ulp = Fraction(2) ** (max(exponent, info.minexp) - info.nmant)
    rounded = round(x / ulp) * ulp
    return float(rounded) if abs(rounded) <= float(info.max) else np.inf * (1 if x > 0 else -1)


def assert_same(actual, expected):
    """Equal values, with NaN equal to NaN."""
    np.testing.assert_array_equal(np.asarray(actual).astype(np.float64), np.asarray(expected).astype(np.float64))
