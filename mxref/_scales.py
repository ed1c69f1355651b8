"""Choosing a block's power-of-two scale."""

import numpy as np

from mxref._arguments import Array, Codes
from mxref.formats import Format

# Rounds as any smaller non-zero magnitude does, and no scale makes it underflow.
TINY = 2.0**-500


def block_amax(blocks: Array) -> Array:
    """The largest magnitude along axis 1. It is taken on the bits, where NaN ranks above Inf and every number."""
    integer = np.dtype(f"i{blocks.itemsize}")
    magnitudes = blocks.view(integer) & np.iinfo(integer).max
    count, size, inner = blocks.shape
    if inner == 1:
        largest = np.maximum.reduceat(magnitudes.reshape(-1), np.arange(0, count * size, size))
    else:
        largest = magnitudes.max(axis=1)
    return np.asarray(largest).reshape(count, 1, inner).view(blocks.dtype)


def power_of_two_scales(amax: Array, format: Format, threshold: float) -> Codes:
    half_significand, next_exponent = np.frexp(np.maximum(amax.astype(np.float64), TINY))
    exponent = next_exponent - 1 - format.emax + (half_significand >= threshold / 2)
    scales: Codes = np.clip(exponent + format.scale.bias, 0, format.scale.max_code).astype(np.uint8)
    scales[~np.isfinite(amax)] = format.scale.max_code + 1
    return scales
