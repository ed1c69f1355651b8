"""Follows items through a swizzle, by sending their own numbers through it."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from conformance._core.case import Array
from conformance._stages.layout import Rearrange

# Calls the subject on other items of the same shape.
Swizzle = Callable[[Array], Array | None]


def second_opinion(shape: tuple[int, ...], ones: int = 0xFF) -> Array:
    """Items that are not zero. Wide ones are ordinary numbers in every float of their size."""
    shift = ones.bit_length() - 8
    low, high = (0x3C << shift, 0x44 << shift) if shift > 0 else (1, ones + 1)
    return np.random.default_rng(2688).integers(low, high, shape, np.min_scalar_type(ones))


def index_planes(shape: tuple[int, ...], bits: int = 8) -> list[Array]:
    """Each position's number, counted from 1, so many bits at a time."""
    numbers = np.arange(1, math.prod(shape) + 1).reshape(shape)
    return [
        (numbers >> shift & (1 << bits) - 1).astype(np.uint8) for shift in range(0, numbers.size.bit_length(), bits)
    ]


def offsets_of(stage: Rearrange, items: Array) -> Array:
    """Where each plain item goes, before any bits move."""
    layout, shape = replace(stage.layout, word_bits=None, padding=0, addend=0, stored_as=None), items.shape
    sources = _traced(stage, items, lambda plane: stage.arranged(plane, layout))
    assert sources is not None
    offsets = np.zeros(math.prod(shape), np.int64)
    offsets[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
    return offsets.reshape(shape)


def sources_of(stage: Rearrange, items: Array, swizzle: Swizzle) -> Array:
    def placed(plane: Array) -> Array | None:
        result = swizzle(plane)
        return None if result is None else with_word_bits(stage, result, undo=True) + -stage.layout.addend % 16 & ones

    ones = stage.all_ones(items)
    sources, blank = _traced(stage, items, placed), placed(np.zeros_like(items))
    return np.zeros(0, np.int64) if sources is None or blank is None else np.where(blank == 0, sources, -1)


def _traced(stage: Rearrange, items: Array, move: Swizzle) -> Array | None:
    """For each item of the result, the flat index of its source, or -1."""
    total: Array | int = 0
    bits = stage.layout.item_bits or 8
    for place, plane in enumerate(index_planes(items.shape, bits)):
        if (moved := move(plane.astype(items.dtype))) is None:
            return None
        total = total + (moved.astype(np.int64) << bits * place)
    return np.asarray(total - 1)


def with_word_bits(stage: Rearrange, flat: Array, undo: bool) -> Array:
    if stage.layout.word_bits is None:
        return flat
    bits = np.unpackbits(flat[:, None], axis=1, count=stage.layout.item_bits, bitorder="little")
    order = np.array(stage.layout.word_bits)
    moved = bits.reshape(-1, 32)[:, order if undo else np.argsort(order)]
    return np.packbits(moved.reshape(bits.shape), axis=1, bitorder="little").ravel()
