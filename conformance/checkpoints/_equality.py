"""Whether two tensors that are both quantized, or both not, hold the same thing."""

import math
from dataclasses import dataclass, field

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.text import number_text
from conformance.checkpoints._findings import Advance, Finding, Tally, counted, share_of_bytes
from conformance.checkpoints._tensor import FLOAT_DTYPES, stored_factors
from conformance.checkpoints._views import Error, Pair, Piece, values

# A / 2688 takes one float32 rounding, and (1 / A)·2688 two.
_RECIPROCAL_ERROR = (1 + 2.0**-24) ** 3 - 1

# From the closest to the loosest.
_IDENTICAL = "identical"
_RECIPROCAL = "identical, but for the rounding of a tensor scale that is stored inverted"
_SAME_VALUES = "same values, other bits"
_ROUNDED = "rounded to the narrower type"
_LIKENESSES = (_IDENTICAL, _RECIPROCAL, _SAME_VALUES, _ROUNDED)


@dataclass
class Likeness:
    text: str = _IDENTICAL
    error: Error = field(default_factory=Error)
    findings: list[Finding] = field(default_factory=list)


@np.errstate(all="ignore")
def likeness(pair: Pair, advance: Advance) -> Likeness:
    result, differing, example, cause = Likeness(), Tally(), "", ("", "")
    for row, column, first, second in pair.pieces():
        advance(share_of_bytes(pair.second.tensor, math.prod(second.shape)))
        expected, actual = values(first), values(second)
        result.error.add(expected, actual)
        if not (found := _same_bits(first, second)):
            found, differs = _SAME_VALUES, _differ(expected, actual)
            if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
                if first.dtype == second.dtype:
                    # float64 holds neither every int64 nor a complex number.
                    differs = _differ(first, second)
                elif differs.any() and pair.second.tensor.dtype in FLOAT_DTYPES:
                    found, differs = _ROUNDED, _differ(values(mxref.round_to(expected, second.dtype)), actual)
            elif isinstance(first, mxref.MXArray) and isinstance(second, mxref.MXArray):
                if _same_factors(first, second) == _RECIPROCAL:
                    bare = (values(mxref.MXArray(mx.codes, mx.scales, mx.format)) for mx in (first, second))
                    differs = _differ(*bare)
            if differing.add(differs, row, column):
                at = np.unravel_index(differs.argmax(), differs.shape)
                example, cause = f"{number_text(expected[at])} against {number_text(actual[at])}", _cause(first, second)
        result.text = max(result.text, found, key=_LIKENESSES.index)
    if differing.first:
        summary = (
            f"{differing.count:,} of {counted(math.prod(pair.second.shape), 'value')} differ, the first being {example}"
        )
        result.findings.append(Finding(cause[0], f"{cause[1]} {summary}", pair.second.index(*differing.first)))
    return result


def _differ(first: Array, second: Array) -> Array:
    return np.asarray((first != second) & ((first == first) | (second == second)))


def _same_bits(first: Piece, second: Piece) -> str | None:
    if isinstance(first, np.ndarray) and isinstance(second, np.ndarray):
        return _IDENTICAL if first.dtype == second.dtype and np.array_equal(bits_of(first), bits_of(second)) else None
    if not (isinstance(first, mxref.MXArray) and isinstance(second, mxref.MXArray) and first.format == second.format):
        return None
    if not (_same_scales(first, second) and np.array_equal(first.codes, second.codes)):
        return None
    return _same_factors(first, second)


def _same_scales(first: mxref.MXArray, second: mxref.MXArray) -> bool:
    same_zero_points = first.zero_points is None or np.array_equal(first.zero_points, np.asarray(second.zero_points))
    return same_zero_points and np.array_equal(bits_of(first.scales), bits_of(second.scales))


def _same_factors(first: mxref.MXArray, second: mxref.MXArray) -> str | None:
    if (first.tensor_divisor is None) == (second.tensor_divisor is None):
        return _IDENTICAL if np.array_equal(stored_factors(first), stored_factors(second), equal_nan=True) else None
    distance = np.abs(stored_factors(first).astype(np.float64) * stored_factors(second) - 1).max()
    return _IDENTICAL if distance == 0 else _RECIPROCAL if distance <= _RECIPROCAL_ERROR else None


def _cause(first: Piece, second: Piece) -> tuple[str, str]:
    if not (isinstance(first, mxref.MXArray) and isinstance(second, mxref.MXArray)):
        return "changed", "It is not quantized, yet it has changed."
    if first.format != second.format:
        return "format-differs", f"One is {first.format} and the other {second.format}."
    if not _same_scales(first, second):
        return "scales-differ", "The block scales or zero points are not the same."
    if np.array_equal(first.codes, second.codes):
        if np.array_equal(stored_factors(first), stored_factors(second)):
            return (
                "tensor-scale-inverted",
                "Both store the same tensor scale, but one multiplies by it and one divides.",
            )
        return "tensor-scale-differs", "Only the tensor scales are not the same."
    if first.shape[1] % 32 == 0 and first.description.element.bits == 4:
        for one, other in ((first.codes, second.codes), (second.codes, first.codes)):
            if np.array_equal(one.reshape(-1, 2)[:, ::-1], other.reshape(-1, 2)):
                return "nibbles-swapped", "The two elements of each byte are exchanged."
            if np.array_equal(one.reshape(-1, 2, 16).mT, other.reshape(-1, 16, 2)):
                return "lanes-permuted", "The bytes were copied as they are, but GGUF pairs elements j and j + 16."
    return "elements-differ", "The scales are the same, but the elements are not."
