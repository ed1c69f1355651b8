"""Inputs and comparisons shared by the reference's tests."""

import ml_dtypes
import numpy as np

from tests.ref import oracle

DTYPES = {"float64": np.float64, "float32": np.float32, "bfloat16": ml_dtypes.bfloat16, "float16": np.float16}


def every_16_bit(dtype):
    return np.arange(1 << 16, dtype=np.uint16).view(DTYPES[dtype])


def cast(x, dtype):
    with np.errstate(all="ignore"):
        return np.asarray(x).astype(dtype)


def with_neighbours(points, dtype):
    """Each point between the two values of `dtype` next to it, in both signs."""
    centres = cast(points, dtype)
    with np.errstate(all="ignore"):
        spread = np.concatenate([np.nextafter(centres, dtype(0)), centres, np.nextafter(centres, dtype(np.inf))])
    return np.concatenate([spread, -spread])


def ties(element, dtype):
    """Every value and midpoint of `element`, zero and Inf, with their neighbours."""
    rungs, midpoints = oracle.ladder(element)
    return with_neighbours([0, *rungs, *midpoints, np.inf], dtype)


def assert_same_values(actual, expected):
    """Equal to the bit, the sign of zero included; any NaN equals any other."""
    actual, expected = cast(actual, np.float64), cast(expected, np.float64)
    np.testing.assert_array_equal(actual, expected, strict=True)
    np.testing.assert_array_equal(np.signbit(actual[actual == 0]), np.signbit(expected[expected == 0]))
