"""What a block-scaled tensor says about itself, with no original to hold it against."""

from dataclasses import dataclass, field, replace
from typing import TypeVar

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.numbers import in_blocks
from conformance.checkpoints._findings import (
    Advance,
    Finding,
    Tally,
    bad_tensor_scale,
    counted,
    malformed,
    share_of_bytes,
)
from conformance.checkpoints._scaled import Crosswise, Inline, Scaled, block_width, exchanged, lengthwise, per_element
from conformance.checkpoints._tensor import Tensor, stored_factors

_N = TypeVar("_N", int, float)
_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FAULTS = {
    "nan-scale": ("block", "with a NaN scale"),
    "infinite-scale": ("block", "with an infinite scale"),
    "zero-scale": ("element", "other than zero under a scale of zero"),
    "negative-scale": ("block", "with a negative scale"),
    "non-finite-element": ("element", "with a code for NaN or Inf"),
    "overflow": ("element", "whose value, with its scale, is beyond float32"),
}


@dataclass
class Audit:
    """`scales` spans the sound scales of blocks that are not all zero. So does `scale_bytes`, if they take one byte."""

    name: str
    format: str
    container: str
    shape: tuple[int, ...]
    elements: int = 0
    zeros: int = 0
    saturated: int = 0
    nan_scales: int = 0
    scale_bytes: tuple[int, int] | None = None
    scales: tuple[float, float] | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    convention: str | None = None
    alternatives: tuple[str, ...] = ()


def audit(tensor: Tensor, advance: Advance) -> Audit:
    result = Audit(tensor.name, tensor.format or "", tensor.container, tensor.shape)
    result.convention, result.alternatives = tensor.convention, tensor.alternatives
    if tensor.problem:
        result.findings.append(malformed(tensor))
        advance(tensor.nbytes)
        return result
    scaled = replace(tensor, keeps_nan=True) if isinstance(tensor, Inline) else lengthwise(tensor)
    assert isinstance(scaled, Scaled)
    tallies = {cause: Tally() for cause in _FAULTS}
    bad_factor = None
    for row, column, piece in scaled.pieces():
        assert isinstance(piece, mxref.MXArray)
        unusable = bad_tensor_scale(stored_factors(piece))
        bad_factor = bad_factor or unusable
        for cause, marked in _count(piece, result, check_overflow=not unusable).items():
            if _FAULTS[cause][0] == "block":
                tallies[cause].add(marked & scaled.corners(row, column, piece), row, column, block_width(piece))
            else:
                tallies[cause].add(marked, row, column)
        advance(share_of_bytes(tensor, piece.codes.size))
    result.nan_scales = tallies["nan-scale"].count
    result.findings += [bad_factor] if bad_factor else []
    for cause, (noun, what) in _FAULTS.items():
        if (tally := tallies[cause]).count:
            first = tally.index(scaled.shape) or ()
            first = exchanged(first) if isinstance(tensor, Crosswise) else first
            result.findings.append(Finding(cause, f"{counted(tally.count, noun)} {what}", first))
    if result.elements and result.zeros == result.elements:
        result.notes.append("every element is zero")
    if 2 * result.saturated > result.elements:
        result.notes.append("most elements are saturated: the scales may be too small")
    return result


@np.errstate(all="ignore")
def _count(piece: mxref.MXArray, result: Audit, check_overflow: bool) -> dict[str, Array]:
    """Add a piece to the statistics, and mark what is wrong in it."""
    kind, width = piece.description, block_width(piece)
    element, scales = kind.element, mxref.decode_scales(piece.scales, kind)
    magnitudes, saturated = _magnitudes(piece)
    live = _any_in_block(magnitudes, width)
    result.elements += magnitudes.size
    result.zeros += magnitudes.size - int(np.count_nonzero(magnitudes))
    result.saturated += int(np.count_nonzero(saturated))
    marks = {}
    if element.nan_code is not None:
        marks["non-finite-element"] = magnitudes > element.max_code
    if not (usable := np.isfinite(scales) & (scales > 0)).all():
        marks["nan-scale"], marks["infinite-scale"] = np.isnan(scales), np.isinf(scales)
        # Integer quantizers may give the sign to the scale, to have the lowest integer on the larger side.
        if not element.is_integer:
            marks["negative-scale"] = scales < 0
        if kind.scale.bits > 8 and not element.is_integer:
            marks["zero-scale"] = (magnitudes > 0) & per_element(scales == 0, piece)
        live &= usable | (scales == 0) | (np.isfinite(scales) & element.is_integer)
        if "non-finite-element" in marks:
            marks["non-finite-element"] &= ~per_element(marks["nan-scale"], piece)
    places = slice(None) if live.all() else live
    if (used := scales[places]).size:
        result.scales = _widened(result.scales, float(used.min()), float(used.max()))
        if kind.scale.bits == 8:
            stored = piece.scales[places] & (0x7F if kind.scale.signed else 0xFF)
            result.scale_bytes = _widened(result.scale_bytes, int(stored.min()), int(stored.max()))
        largest = kind.max * float(np.abs(used).max())
        largest *= 1 if piece.tensor_scale is None else float(np.max(piece.tensor_scale))
        if check_overflow and largest > _FLOAT32_MAX / 4:
            is_number = (magnitudes <= element.max_code) & per_element(np.isfinite(scales), piece)
            marks["overflow"] = np.isinf(mxref.dequantize(piece)) & is_number
    return marks


def _magnitudes(piece: mxref.MXArray) -> tuple[Array, Array]:
    """Bytes that are 0 for the value zero and above `max_code` for NaN and Inf; and which elements are saturated."""
    element, codes = piece.description.element, piece.codes
    if piece.zero_points is not None:
        lowest = element.max_code + 1 if element.signed else 0
        differs = codes != per_element(piece.zero_points, piece)
        return differs.view(np.uint8), differs & ((codes == element.max_code) | (codes == lowest))
    if element.is_integer:
        negated = -codes & np.uint8((1 << element.bits) - 1)
        magnitudes = np.minimum(np.minimum(codes, negated), np.uint8(element.max_code))
    else:
        magnitudes = codes & np.uint8((1 << element.bits - 1) - 1)
        if element.nonfinite == "fnuz":
            magnitudes[codes == element.nan_code] = element.max_code + 1
    return magnitudes, magnitudes == element.max_code


def _widened(span: tuple[_N, _N] | None, low: _N, high: _N) -> tuple[_N, _N]:
    return (min(span[0], low), max(span[1], high)) if span else (low, high)


def _any_in_block(magnitudes: Array, size: int) -> Array:
    """Eight bytes at a time: NumPy is slow to reduce short rows."""
    if size % 8 or size > 64:
        return np.asarray(in_blocks(magnitudes, size).any(axis=-1))
    words = np.ascontiguousarray(in_blocks(magnitudes, size)).view(np.uint64)
    merged = words[..., 0].copy()
    for position in range(1, size // 8):
        merged |= words[..., position]
    return np.asarray(merged != 0)
