"""Moves items into and out of a layout, by reordering the axes that its digits describe."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike, NDArray

from mxref._arguments import BFLOAT16, Array, as_array, as_codes
from mxref._packing import pack, unpack
from mxref.formats import ELEMENTS
from mxref.layouts import Digit, Layout, _Geometry, _geometry, get_layout

_Bytes = NDArray[np.uint8]
_NIBBLE = ELEMENTS["uint4"]


def swizzle(
    data: ArrayLike,
    layout: str | Layout,
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    offsets: ArrayLike | None = None,
) -> Array:
    """Rearrange plain bytes, or float scales, into `layout`, padded to whole tiles. Leading axes are batches.

    Blocks run along `axis`, one of the last two. `pad_to` pads both to a multiple of it as well as to whole tiles.
    `offsets`, from 0 to the number of rows, cuts the rows into groups that each start on a new tile.
    """
    layout = get_layout(layout)
    plain = _as_items(data, layout)
    geometry, places = _plan(layout, plain.shape, axis, pad_to, offsets)
    padded = np.full((*geometry.batch, geometry.padded_rows, geometry.padded_columns), layout.padding, plain.dtype)
    padded[..., places, : geometry.columns] = plain.mT if geometry.transposed else plain
    if layout.item_bits == 4:
        nibbles = unpack(padded, _NIBBLE) if layout.splits_bytes else as_codes(padded, _NIBBLE, "data")
        padded = (nibbles + layout.addend % 16) & 15
    if layout.stored_as:
        padded = np.array(layout.stored_as, np.uint8)[padded]
    sizes, order = _digit_axes(geometry)
    moved = padded.reshape(sizes).transpose(order).ravel()
    if layout.item_bits == 4:
        moved = pack(moved, _NIBBLE)
    if layout.word_bits:
        moved = _move_bits(moved, range(32), layout.word_bits)
    moved = moved.reshape(geometry.stored_shape)
    return np.ascontiguousarray(moved.mT) if geometry.transposes_back else moved


def unswizzle(
    data: ArrayLike,
    layout: str | Layout,
    shape: Sequence[int],
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    offsets: ArrayLike | None = None,
) -> Array:
    """Undo `swizzle`. `shape` is the plain shape; the keywords are those it was swizzled with."""
    layout = get_layout(layout)
    swizzled = _as_items(data, layout)
    geometry, places = _plan(layout, shape, axis, pad_to, offsets)
    geometry.check_swizzled(swizzled.shape)
    swizzled = swizzled.reshape(geometry.shape)
    moved = (swizzled.mT if geometry.transposes_back else swizzled).flatten()
    if layout.word_bits:
        moved = _move_bits(moved, layout.word_bits, range(32))
    if layout.item_bits == 4:
        moved = (unpack(moved, _NIBBLE) + -layout.addend % 16) & 15
    if layout.stored_as:
        moved = np.equal.outer(np.arange(256), layout.stored_as).argmax(axis=1).astype(np.uint8)[moved]
    sizes, order = _digit_axes(geometry)
    padded = moved.reshape([sizes[i] for i in order]).transpose(np.argsort(order))
    if layout.splits_bytes:
        padded = pack(padded.ravel(), _NIBBLE)
    padded = padded.reshape(*geometry.batch, geometry.padded_rows, geometry.padded_columns)
    plain = padded[..., places, : geometry.columns]
    return np.ascontiguousarray(plain.mT if geometry.transposed else plain)


def padding_mask(
    layout: str | Layout,
    shape: Sequence[int],
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    offsets: ArrayLike | None = None,
) -> NDArray[np.bool_]:
    """True for each swizzled byte or scale that holds no bit of a plain array of this shape."""
    layout = replace(get_layout(layout), padding=0, addend=0, stored_as=None)
    _plan(layout, shape, axis, pad_to, offsets)
    ones = np.full(shape, 0x0F if layout.item_bits == 4 and not layout.splits_bytes else 0xFF, np.uint8)
    return np.logical_not(swizzle(ones, layout, axis=axis, pad_to=pad_to, offsets=offsets))


def _as_items(data: ArrayLike, layout: Layout) -> Array:
    array = as_array(data, "data", as_bytes=True)
    if layout.item_bits is None and array.dtype in (np.float32, BFLOAT16, np.float16):
        return array
    if array.dtype.itemsize != 1 or array.dtype == np.bool_:
        floats = "" if layout.item_bits else "float32, bfloat16, float16, "
        raise TypeError(f"data: {layout.name} takes {floats}uint8 or another one-byte dtype, got {array.dtype}")
    return array.view(np.uint8)


def _plan(
    layout: str | Layout, shape: Sequence[int], axis: int, pad_to: int | Sequence[int], offsets: ArrayLike | None
) -> tuple[_Geometry, slice | NDArray[np.int64]]:
    """The sizes, and which padded row each plain row becomes."""
    if offsets is None:
        geometry = _geometry(layout, shape, axis, pad_to, None)
        return geometry, _interleaved(geometry.rows) if geometry.layout.gated else slice(geometry.rows)
    bounds = as_array(offsets, "offsets")
    if bounds.ndim != 1 or bounds.dtype.kind not in "iu":
        raise ValueError(f"offsets: expected one axis of integers, got {bounds.dtype} of shape {bounds.shape}")
    geometry = _geometry(layout, shape, axis, pad_to, len(bounds) - 1)
    bounds = bounds.astype(np.int64)
    counts = np.diff(bounds)
    if bounds[0] != 0 or bounds[-1] != geometry.rows or (counts < 0).any():
        raise ValueError(f"offsets: must run from 0 to the number of rows, {geometry.rows}, without falling")
    padding = -counts % geometry.group_multiple
    rows = np.arange(geometry.rows)
    if geometry.layout.gated:
        rows = np.concatenate([start + _interleaved(count) for start, count in zip(bounds, counts, strict=False)])
    return geometry, rows + np.repeat(np.cumsum(padding) - padding, counts)


def _interleaved(rows: int) -> NDArray[np.int64]:
    """The first half goes to the even rows. Of an odd number, it has one more."""
    return np.concatenate([np.arange(0, rows, 2), np.arange(1, rows, 2)])


def _digit_axes(geometry: _Geometry) -> tuple[list[int], list[int]]:
    """A shape that gives each digit of the padded array an axis, and the order of those axes in the result."""
    layout = geometry.layout
    height, width = layout.tile
    major = Digit("r", height, geometry.padded_rows // height)
    minor = Digit("c", width * (2 if layout.splits_bytes else 1), geometry.padded_columns // width)
    if layout.by_columns:
        major, minor = minor, major
    result = [major, *layout.row_digits, minor, *layout.column_digits]
    plain = sorted(range(len(result)), key=lambda i: (result[i].axis == "c", -result[i].step))
    sizes = [math.prod(geometry.batch), *(result[i].size for i in plain)]
    return sizes, [0, *(1 + plain.index(i) for i in range(len(result)))]


def _move_bits(data: _Bytes, sources: Sequence[int], destinations: Sequence[int]) -> _Bytes:
    tables = np.zeros((4, 256), "<u4")
    for source, destination in zip(sources, destinations, strict=True):
        tables[source // 8] |= (np.arange(256, dtype=np.uint32) >> source % 8 & 1) << destination
    words = np.zeros(data.size // 4, "<u4")
    for byte, table in enumerate(tables):
        words |= table[data[byte::4]]
    return words.view(np.uint8)
