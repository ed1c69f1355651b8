"""What a block-scaled tensor says about itself, with no original to hold it against."""

from dataclasses import dataclass, field

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.numbers import in_blocks, values_of
from conformance.checkpoints._findings import (
    Advance,
    Finding,
    Tally,
    bad_tensor_scale,
    counted,
    malformed,
    share_of_bytes,
)
from conformance.checkpoints._tensor import Tensor, stored_factors

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_FAULTS = {
    "nan-scale": ("block", "with a NaN scale"),
    "negative-scale": ("block", "with a negative scale"),
    "non-finite-element": ("element", "with a code for NaN or Inf"),
    "overflow": ("element", "whose value, with its scale, is beyond float32"),
}


@dataclass
class Audit:
    """`scale_bytes` spans the scales that are not NaN, of blocks that are not all zero."""

    name: str
    format: str
    container: str
    shape: tuple[int, ...]
    elements: int = 0
    zeros: int = 0
    saturated: int = 0
    nan_scales: int = 0
    scale_bytes: tuple[int, int] | None = None
    findings: list[Finding] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def audit(tensor: Tensor, advance: Advance) -> Audit:
    kind = mxref.get_format(tensor.format or "")
    result = Audit(tensor.name, kind.name, tensor.container, tensor.shape)
    if tensor.problem:
        result.findings.append(malformed(tensor))
        advance(tensor.nbytes)
        return result
    tallies = {cause: Tally() for cause in _FAULTS}
    bad_factor = None
    for row, column, piece in tensor.pieces():
        assert isinstance(piece, mxref.MXArray)
        unusable = bad_tensor_scale(stored_factors(piece))
        bad_factor = bad_factor or unusable
        for cause, marked in _count(piece, kind, result, check_overflow=not unusable).items():
            tallies[cause].add(marked, row, column, kind.block_size if _FAULTS[cause][0] == "block" else 1)
        advance(share_of_bytes(tensor, piece.codes.size))
    result.nan_scales = tallies["nan-scale"].count
    result.findings += [bad_factor] if bad_factor else []
    for cause, (noun, what) in _FAULTS.items():
        if (tally := tallies[cause]).count:
            result.findings.append(Finding(cause, f"{counted(tally.count, noun)} {what}", tally.index(tensor.shape)))
    if result.elements and result.zeros == result.elements:
        result.notes.append("every element is zero")
    if 2 * result.saturated > result.elements:
        result.notes.append("most elements are saturated: the scales may be too small")
    return result


def _count(piece: mxref.MXArray, kind: mxref.Format, result: Audit, check_overflow: bool) -> dict[str, Array]:
    """Add a piece to the statistics, and mark what is wrong in it."""
    element, scales, marks = kind.element, piece.scales, {}
    if element.is_integer:
        magnitudes = np.minimum(np.abs(piece.codes.view(np.int8)).view(np.uint8), np.uint8(element.max_code))
    else:
        magnitudes = piece.codes & np.uint8((1 << element.bits - 1) - 1)
    live = _any_in_block(magnitudes, kind.block_size)
    result.elements += magnitudes.size
    result.zeros += magnitudes.size - int(np.count_nonzero(magnitudes))
    result.saturated += int(np.count_nonzero(magnitudes == element.max_code))
    if element.nan_code is not None:
        marks["non-finite-element"] = magnitudes > element.max_code

    if scales.max() > kind.scale.max_code:
        values = values_of(kind.scale)[scales]
        marks["nan-scale"], marks["negative-scale"] = np.isnan(values), values < 0
        live &= scales <= kind.scale.max_code
        if "non-finite-element" in marks:
            marks["non-finite-element"] &= ~marks["nan-scale"].repeat(kind.block_size, axis=1)[:, : piece.shape[1]]
    if (used := scales if live.all() else scales[live]).size:
        low, high = result.scale_bytes or (255, 0)
        result.scale_bytes = min(low, int(used.min())), max(high, int(used.max()))
        largest = kind.max * values_of(kind.scale)[used.max()]
        largest *= 1 if piece.tensor_scale is None else float(np.max(piece.tensor_scale))
        if check_overflow and largest > _FLOAT32_MAX / 2:
            marks["overflow"] = np.isinf(mxref.dequantize(piece)) & (magnitudes <= element.max_code)
    return marks


def _any_in_block(magnitudes: Array, size: int) -> Array:
    """Eight bytes at a time: NumPy is slow to reduce short rows."""
    words = np.ascontiguousarray(in_blocks(magnitudes, size)).view(np.uint64)
    merged = words[..., 0].copy()
    for position in range(1, size // 8):
        merged |= words[..., position]
    return np.asarray(merged != 0)
