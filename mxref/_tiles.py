"""Cuts arrays of any shape and strides into pieces that fit the cache, which also bounds the working memory."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from numpy.typing import DTypeLike

from mxref._arguments import Array

TILE_ELEMENTS = 1 << 17

Index = tuple[slice, ...]


def tiles(shape: Sequence[int], limit: int = TILE_ELEMENTS) -> Iterator[Index]:
    """Boxes of at most `limit` elements that cover `shape`, each one contiguous in row-major order."""
    if not shape:
        yield ()
    elif math.prod(shape):
        step = max(1, limit // math.prod(shape[1:]))
        for start in range(0, shape[0], step):
            for rest in tiles(shape[1:], limit):
                yield (slice(start, start + step), *rest)


def group_tiles(groups_shape: Sequence[int], axis: int, *group_sizes: int) -> Iterator[tuple[Index, ...]]:
    """The same tile in several arrays, each with its own number of items per group along `axis`."""
    for index in tiles(groups_shape, TILE_ELEMENTS // max(group_sizes)):
        groups = index[axis]
        yield tuple(
            (*index[:axis], slice(groups.start * size, groups.stop * size), *index[axis + 1 :]) for size in group_sizes
        )


def to_groups(tile: Array, axis: int, size: int) -> Array:
    """`tile` as (groups, size, everything after `axis`), a short last group padded with zeros."""
    if missing := -tile.shape[axis] % size:
        padding = np.zeros((*tile.shape[:axis], missing, *tile.shape[axis + 1 :]), tile.dtype)
        tile = np.concatenate((tile, padding), axis)
    return tile.reshape(-1, size, math.prod(tile.shape[axis + 1 :]))


def per_element(per_group: Array, size: int) -> Array:
    """One value per group, ready to combine with groups of `size`. NumPy broadcasts slowly along short rows."""
    return per_group.reshape(-1).repeat(size).reshape(-1, size, 1) if per_group.shape[2] == 1 else per_group


def store_groups(tile: Array, axis: int, groups: Array) -> None:
    """Undo `to_groups` into `tile`."""
    padded = groups.reshape(*tile.shape[:axis], -1, *tile.shape[axis + 1 :])
    tile[...] = padded[(*[slice(None)] * axis, slice(tile.shape[axis]))]


def map_elements(function: Callable[[Array], Array], array: Array, dtype: DTypeLike) -> Array:
    """Apply an elementwise `function` to flat pieces of `array`."""
    source = np.atleast_1d(array)
    result = np.empty(source.shape, dtype)
    for index in tiles(source.shape):
        result[index].reshape(-1)[:] = function(source[index].reshape(-1))
    return result.reshape(array.shape)
