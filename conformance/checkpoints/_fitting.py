"""Reads the arrays of a tensor under one convention, or says why they do not fit it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

import mxref
from conformance.checkpoints._conventions import CONVENTIONS, FLOATS, Coding, Convention
from conformance.checkpoints._declarations import Declaration, torchao_name
from conformance.checkpoints._grids import BYTE, Grid
from conformance.checkpoints._safetensors import BITS
from conformance.checkpoints._scaled import Crosswise, Split, exchanged
from conformance.checkpoints._stored import Stored
from conformance.checkpoints._tensor import DTYPES, FLOAT_DTYPES, PIECE_ELEMENTS, Tensor, matrix_height, read_array

FACTOR_ENDINGS = ("_global_scale", "_scale_2", "_per_tensor_scale")
_SCALE_ENDINGS = ("_scale", ".scale", "scales", "_scale_inv")
_INDEX_DTYPES = ("I32", "I64")

Shape = tuple[int, ...]


class Parts(NamedTuple):
    """The arrays that are there under a convention's names."""

    convention: Convention
    stem: str
    data: Stored
    scales: Stored | None
    factor: Stored | None
    zero_points: Stored | None
    groups: Stored | None
    shape: Stored | None
    # Any convention's tensor scale is beside them.
    has_factor: bool

    @property
    def name(self) -> str:
        return (
            torchao_name(self.data.name)
            if "torchao" in self.convention.writers
            else self.stem + self.convention.names.plain
        )


@dataclass(frozen=True)
class Reading:
    tensor: Tensor
    convention: Convention
    arrays: tuple[Stored | None, ...]


def parts_of(data: Stored, arrays: Mapping[str, Stored]) -> Iterator[Parts]:
    """Under each convention that has elements of this name and type."""
    for convention in _conventions_of(data.dtype):
        names = convention.names
        if data.name.endswith(names.data) and not data.name.endswith(_SCALE_ENDINGS):
            stem = data.name.removesuffix(names.data)
            endings = (names.scales, names.factor, names.zero_points, names.groups, names.shape)
            scales, factor, zeros, groups, shape = [arrays.get(stem + ending) if ending else None for ending in endings]
            has_factor = bool(factor) or any(stem + ending in arrays for ending in FACTOR_ENDINGS)
            yield Parts(convention, stem, data, scales, factor, zeros, groups, shape, has_factor)


@cache
def _conventions_of(dtype: str) -> list[Convention]:
    return [one for one in CONVENTIONS if any(dtype in coding.elements for coding in one.codings)]


def readings(parts: Parts, declared: Declaration) -> Iterator[Reading]:
    """One for each of the convention's codings that has these types."""
    zeros, is_packed = parts.zero_points, parts.convention.zero_layout is not None
    # Zero points of another type are another scheme's.
    if zeros and parts.data.dtype in ("I8", "I32") and zeros.dtype != ("I32" if is_packed else "I8"):
        return
    for coding in parts.convention.codings:
        if parts.scales and parts.data.dtype in coding.elements and parts.scales.dtype in coding.scales:
            yield _reading(parts, parts.scales, coding, declared)


def _reading(parts: Parts, scales: Stored, coding: Coding, declared: Declaration) -> Reading:
    convention, data = parts.convention, parts.data
    element, scale = mxref.get_element(coding.elements[data.dtype]), coding.scales[scales.dtype]
    bits = 8 if convention.unpacked else element.bits
    zeros, groups = (parts.zero_points, parts.groups) if element.is_integer and scale != "e8m0" else (None, None)
    factor = parts.factor if scale == "e4m3" else None
    shape, row_bytes, problem = _element_shape(parts, bits)
    kinds = [_format(element.name, block, scale, zeros is not None) for block in _blocks(coding, scale, declared)]
    fitting = [kind for kind in kinds if _scales_fit(scales, kind, shape, convention)]
    # A group that is longer than the row goes by the row's name.
    kind = min(fitting, key=lambda kind: scale in FLOATS.values() and _is_overlong(kind, shape), default=None)
    if kind is None:
        kind = next((kind for kind in kinds if len(scales.shape) < 2 or kind.block_size != mxref.WHOLE), kinds[0])
        expected = list(_stored_shape(kind.scales_shape(shape or (0,)), convention.scale_layout, 1))
        shown = list(exchanged(shape) if convention.axis == -2 else shape)
        problem = (
            problem or f"the shape of {scales} does not fit {kind.name} elements of shape {shown}: expected {expected}"
        )
    problem = problem or next(_other_problems(parts, kind, shape, zeros, groups), None)
    if problem:
        return Reading(
            broken(parts, kind.name, shape, problem), convention, (data, scales, factor, zeros, groups, parts.shape)
        )

    blocks = kind.scales_shape(shape)
    per_block = matrix_height(blocks), blocks[-1]
    is_in_order = groups is None or np.array_equal(read_array(groups), np.arange(shape[-1]) // kind.block_size)
    common = parts.name, kind.name, data.dtype, convention.container, data.size + scales.size, None
    tensor: Tensor = Split(
        common[0], shape, *common[1:], kind, factor, convention.sense, convention,
        Grid(data, matrix_height(shape), row_bytes, BYTE, convention.data_layout),
        Grid(scales, *per_block, DTYPES[scales.dtype] if scales.dtype in FLOATS else BYTE, convention.scale_layout),
        Grid(zeros, *per_block, BYTE, convention.zero_layout) if zeros else None,
        None if is_in_order else groups,
        convention=convention.name, _trait=convention.trait,
    )  # fmt: skip
    if convention.axis == -2:
        assert isinstance(tensor, Split)
        tensor = Crosswise(common[0], exchanged(shape), *common[1:], tensor, convention=convention.name)
    return Reading(tensor, convention, (data, scales, factor, zeros, groups, parts.shape))


def _is_overlong(kind: mxref.Format, shape: Shape) -> bool:
    return kind.block_rows == 1 and shape[-1] < kind.block_size < mxref.WHOLE


def broken(parts: Parts, format: str, shape: Shape, problem: str) -> Tensor:
    data, convention = parts.data, parts.convention
    shape = exchanged(shape) if convention.axis == -2 else shape
    return Tensor(
        parts.name, shape, format, data.dtype, convention.container, data.size, problem, convention=convention.name
    )


@cache
def _format(element: str, block: str, scale: str, has_zero_point: bool) -> mxref.Format:
    if (element, block, scale) == ("int8", "1x32", "e8m0"):
        return mxref.get_format("mxint8")
    extra = ":tensor_scale" if scale == "e4m3" else ":zero_point" if has_zero_point else ""
    return mxref.get_format(f"{element}:{block}:{scale}{extra}")


def _blocks(coding: Coding, scale: str, declared: Declaration) -> list[str]:
    """The blocks to try. A config that names the lengths of its groups rules out others, but for a format's own."""
    own = coding.blocks[:1] if scale in ("e8m0", "e4m3") else ()
    if len(coding.blocks) == 1 and declared.writer != "torchao":
        return [*coding.blocks]
    usual = coding.blocks
    if any(block.startswith("1x") for block in declared.blocks):
        usual = tuple(block for block in usual if not block.startswith("1x"))
    # A row of scales is more likely that than one long group.
    whole = [block for block in usual[:2] if "x" not in block]
    named = [block for block in declared.blocks if block.startswith("1x") or scale != "e4m3"]
    return [*own, *whole, *named, *usual]


def _element_shape(parts: Parts, bits: int) -> tuple[Shape, int, str | None]:
    """The shape with the blocks along the last axis, the bytes of a plain row, and what does not fit."""
    data, layout, stored_bits = parts.data, parts.convention.data_layout, BITS[parts.data.dtype]
    axes = 2 if parts.convention.blocked else 1
    if len(data.shape) < (2 if layout else axes):
        return data.shape, 0, f"the shape of {data} does not fit: it has too few axes"
    leading, row_bits = data.shape[:-axes], math.prod(data.shape[-axes:]) * stored_bits
    if layout:
        (down, spare_rows), (across, spare) = divmod(leading[-1], layout.bands), divmod(row_bits, 8 * layout.run)
        if spare_rows or spare:
            return data.shape, 0, f"the shape of {data} does not fit: it must be whole tiles of {layout.name}"
        down, across = (across, down) if layout.by_columns else (down, across)
        leading, row_bits = (*leading[:-1], down * layout.tile[0]), 8 * across * layout.tile[1]
    shape, problem = (*leading, row_bits // bits), None
    if parts.convention.blocked and data.shape[-1] * stored_bits != 32 * bits:
        problem = f"the shape of {data} does not fit: its last axis must be one block of 32 elements"
    elif row_bits % 8 or row_bits % bits:
        problem = f"the shape of {data} does not fit: its rows must be whole bytes and whole elements"
    elif parts.shape and data.dtype == "I32":
        stated = stated_shape(parts.shape)
        if stated and stated[:-1] == leading and 0 <= row_bits - stated[-1] * bits < stored_bits:
            shape = stated
        else:
            problem = f"the shape of {data} does not fit {parts.shape.name}, which says {list(stated)}"
    return shape, row_bits // 8, problem


def stated_shape(array: Stored) -> Shape:
    is_shape = array.dtype in _INDEX_DTYPES and array.size <= 64
    return tuple(max(int(size), 0) for size in read_array(array)) if is_shape else ()


def _stored_shape(plain: Shape, layout: mxref.Layout | None, item_bytes: int) -> Shape:
    """The shape in which an array of one item for each block is stored, where `item_bytes` make one stored number."""
    if layout is None or len(plain) < 2:
        return plain
    if layout.flat:
        return (*plain[:-2], *(size + -size % tile for size, tile in zip(plain[-2:], layout.tile, strict=True)))
    *rest, width = mxref.swizzled_shape(layout, plain)
    return (*rest, width // item_bytes)


def _scales_fit(scales: Stored, kind: mxref.Format, shape: Shape, convention: Convention) -> bool:
    if not shape or (convention.scale_layout and len(shape) < 2):
        return False
    found, expected = scales.shape, _stored_shape(kind.scales_shape(shape), convention.scale_layout, 1)
    if convention.is_swizzled:
        # torchao folds the bytes in ways of its own.
        is_any_fold = len(found) == 1 or "torchao" in convention.writers
        return kind.scale.bits == 8 and (found == expected or (is_any_fold and scales.size == math.prod(expected)))
    if kind.block_rows == mxref.WHOLE and math.prod(found) == 1:
        return True
    # ModelOpt keeps the axes that it reduced over, and drops the one that its stacked experts' blocks run along.
    spellings = [expected, (*expected[:-1], 1, expected[-1])] if kind.block_rows > 1 else [expected]
    if convention.axis == -2 and expected[-2] == 1:
        spellings.append((*expected[:-2], expected[-1]))
    return _trimmed(found) in map(_trimmed, spellings)


def _trimmed(shape: Shape) -> Shape:
    return _trimmed(shape[:-1]) if shape[-1:] == (1,) else shape


def _other_problems(
    parts: Parts, kind: mxref.Format, shape: Shape, zeros: Stored | None, groups: Stored | None
) -> Iterator[str]:
    convention, names = parts.convention, parts.convention.names
    if kind.has_tensor_scale and parts.factor:
        yield from factor_problems(parts.factor, shape[:-1] if convention.axis == -2 else shape)
    elif kind.has_tensor_scale and "factor" in convention.needs:
        yield f"its tensor scale, {parts.stem}{names.factor}, is missing"
    elif parts.has_factor and kind.scale.name == "e8m0":
        yield f"the type of {parts.scales} does not fit the tensor scale beside it: expected F8_E4M3"
    blocks = kind.scales_shape(shape)
    if zeros:
        dtype = "I32" if convention.zero_layout else "I8"
        expected = _stored_shape(blocks, convention.zero_layout, BITS[dtype] // 8)
        is_shared = parts.scales is not None and math.prod(parts.scales.shape) == math.prod(zeros.shape) == 1
        is_vector = convention.zero_layout is not None and len(shape) < 2
        if is_vector or not (_trimmed(zeros.shape) == _trimmed(expected) or is_shared):
            yield f"the zero points {zeros} do not fit: expected {dtype} {list(expected)}"
    elif "zero_points" in convention.needs:
        yield f"its zero points, {parts.stem}{names.zero_points}, are missing"
    if groups:
        if groups.dtype not in _INDEX_DTYPES or groups.shape != shape[-1:] or shape[-1] > PIECE_ELEMENTS:
            yield f"{groups} does not fit: expected I32 [{shape[-1]}], of at most {PIECE_ELEMENTS:,} columns"
        elif kind.block_rows > 1 or not (((index := read_array(groups)) >= 0) & (index < blocks[-1])).all():
            yield f"{groups} does not fit: expected groups from 0 to {blocks[-1] - 1}, of one row each"


def factor_problems(factor: Stored, shape: Shape) -> Iterator[str]:
    if factor.dtype not in FLOAT_DTYPES:
        yield f"the type of {factor} does not fit: expected F32"
    if math.prod(factor.shape) not in (math.prod(shape[:axes]) for axes in range(len(shape))):
        yield f"the shape of {factor} does not fit: expected one number, or one for each index of {list(shape[:-1])}"
