"""Plainer versions of a small case. Each step lowers something that cannot fall for ever."""

from collections.abc import Iterator

import numpy as np

from conformance._core.case import Array, Case, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import cast, finite_amax, rounded

_FEW_VALUES = 4
_SMALL_CASE = 1 << 14


def plainer_cases(case: Case, kind: Kind) -> Iterator[Case]:
    name = "x" if "x" in case.arrays else "codes"
    matrix = case.arrays[name]
    if matrix.size > _SMALL_CASE:
        return
    if float(case.arrays.get("tensor_scale", 1)) != 1:
        yield case.with_arrays(tensor_scale=np.array(1, np.float32))
    if "scales" in case.arrays:
        yield from (case.with_arrays(scales=scales) for scales in _unit_scales(case.arrays["scales"], kind))
    if "zero_points" in case.arrays and case.arrays["zero_points"].any():
        yield case.with_arrays(zero_points=np.zeros_like(case.arrays["zero_points"]))
    used = np.argwhere(bits_of(matrix) != 0)
    with np.errstate(all="ignore"):
        versions = list(_plainer_floats(matrix, used, kind) if name == "x" else ())
    versions += _without_one(matrix, used)
    if "scales" in case.arrays and not len(used):
        # An element of 1 shows what the scale was read as.
        versions.append(_with(matrix, np.zeros(2, int), np.argmax(kind.table == 1)))
    if len(matrix) == 1 and matrix.shape[1] <= kind.width:
        versions.append(matrix[:, np.argsort(bits_of(matrix)[0] == 0, kind="stable")])
    for version in versions:
        if version.tobytes() != matrix.tobytes():
            yield case.with_arrays(**{name: np.ascontiguousarray(version)})


def _unit_scales(scales: Array, kind: Kind) -> Iterator[Array]:
    one = kind.power_scales(0).view(kind.scale_dtype)
    others = np.argwhere(bits_of(scales) != kind.unit_scale)
    if len(others):
        yield np.full_like(scales, one)
    for at in others if 1 < len(others) <= 8 else ():
        yield _with(scales, at, one)


def _without_one(matrix: Array, used: Array) -> list[Array]:
    return [_with(matrix, at, 0) for at in used] if 1 < len(used) <= 2 * _FEW_VALUES else []


def _plainer_floats(x: Array, used: Array, kind: Kind) -> Iterator[Array]:
    wide = x.astype(np.float64)
    amax = finite_amax(wide)
    if kind.scaled and not kind.has_tensor_scale and amax:
        shifted = np.ldexp(wide, kind.emax + 1 - np.frexp(amax)[1])
        if np.array_equal(cast(shifted, x.dtype).astype(np.float64), shifted, equal_nan=True):
            yield np.where(np.isnan(wide), x, cast(shifted, x.dtype))
    for at in used if len(used) <= _FEW_VALUES else ():
        value = wide[tuple(at)]
        if value < 0:
            yield _with(x, at, -value)
        # Toward zero, so that a value keeps its binade and loses set bits.
        for bits in (0, 1, 2, 3, 4, 7) if np.isfinite(value) else ():
            yield _with(x, at, float(rounded(np.array(value), bits, to_integer=np.trunc)))


def _with(array: Array, at: Array, value: object) -> Array:
    changed = array.copy()
    changed[tuple(at)] = value
    return changed
