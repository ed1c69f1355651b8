"""Packing narrow codes into bytes, least significant bits first."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mxref._arguments import Array, Codes, as_axis, as_codes
from mxref._tiles import group_tiles, store_groups, to_groups
from mxref.formats import Element, get_element


def pack(codes: ArrayLike, element: str | Element, *, axis: int = -1) -> Codes:
    """Two 4-bit codes to a byte, or four 6-bit codes to three bytes. Spare bits of the last byte are zero."""
    kind = get_element(element)
    array = as_codes(codes, kind)
    axis = as_axis(axis, array, "codes")
    return _regroup(array, axis, kind.bits, 8, _packed_length(array.shape[axis], kind))


def unpack(data: ArrayLike, element: str | Element, *, axis: int = -1, length: int | None = None) -> Codes:
    """One code per byte again. `length` is their number along `axis`; by default, as many as the bytes hold."""
    kind = get_element(element)
    # Bytes of an 8-bit element are its codes, so they may come in its own dtype.
    array = as_codes(data, kind if kind.bits == 8 else None, "data")
    axis = as_axis(axis, array, "data")
    size = array.shape[axis]
    if length is None:
        length = size * 8 // kind.bits
    elif not isinstance(length, int | np.integer) or length < 0 or _packed_length(length, kind) != size:
        raise ValueError(f"length: expected a number of {kind.name} codes that packs into {size} bytes; got {length!r}")
    return _regroup(array, axis, 8, kind.bits, length)


def _packed_length(length: int, element: Element) -> int:
    return -(-length * element.bits // 8)


def _regroup(source: Codes, axis: int, bits: int, new_bits: int, length: int) -> Codes:
    """Read fields of `bits` along `axis` as a stream of bits, and cut it into `length` fields of `new_bits`."""
    word = math.lcm(bits, new_bits)
    word_type = np.min_scalar_type((1 << word) - 1)
    count, new_count = word // bits, word // new_bits
    before, after = source.shape[:axis], source.shape[axis + 1 :]
    result = np.empty((*before, length, *after), np.uint8)
    for old, new in group_tiles((*before, -(-length // new_count), *after), axis, count, new_count):
        if (new_bits, after) == (4, ()):
            store_groups(result[new], axis, _nibbles(source[old]))
            continue
        fields: Array = to_groups(source[old], axis, count).astype(word_type, copy=False)
        words = fields[:, 0].copy()
        for position in range(1, count):
            words |= fields[:, position] << (position * bits)
        pieces = [(words >> (position * new_bits)) & ((1 << new_bits) - 1) for position in range(new_count)]
        store_groups(result[new], axis, np.stack(pieces, axis=1))
    return result


def _nibbles(data: Codes) -> Codes:
    """Each byte's low and high half as two bytes, with none of the strided copies that are slow in NumPy."""
    pairs = data.astype("<u2", order="C")
    pairs |= pairs << 4
    pairs &= 0x0F0F
    return pairs.view(np.uint8)
