"""Inputs for tiles, rows and whole tensors. A few runs of each block decide its scale, and smaller values fill it."""

import math
from collections.abc import Iterator

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import in_rows, quietly
from conformance._stages.cast.sizes import Sizes
from conformance._stages.cast.trial import over_blocks

# For one sweep, in elements and in cases. Beyond these, a sample of its blocks is used.
_MOST_ELEMENTS, _MOST_CASES = 1 << 20, 64
_EMPTY = -1
# So far below a block's extremes that even a power-of-two scale shows if they are overlooked.
_FILLING = 0.45
# How far a block without an end is taken to reach: past 1024 elements, a common limit of one pass.
_WHOLE_ROWS, _WHOLE_LENGTH = 9, 1056


def around_one_run(kind: Kind, runs: Array, order: Array, k: int) -> Array:
    """A matrix in which each block keeps one of the runs in `order`, often at an edge."""
    rng, grid = np.random.default_rng(order.ravel()[:8]), kind.per_block(order).shape

    def places(axis: int, extent: int) -> Array:
        starts = np.expand_dims(np.arange(grid[axis]) * min(extent, order.shape[axis]), 1 - axis)
        lengths = np.minimum(extent, order.shape[axis] - starts)
        return np.asarray(starts + np.clip(rng.uniform(-0.3, 1.3, grid) * lengths, 0, lengths - 1).astype(int))

    kept = places(0, kind.block_shape[0]), places(1, kind.block_shape[1] // kind.width)
    slots = np.full(order.shape, _EMPTY)
    slots[kept] = order[kept]
    if k % kind.width:
        # A run that is cut short keeps its largest values.
        slots[:, -1] += np.where(slots[:, -1] == _EMPTY, 0, len(runs))
        by_size = np.argsort(bits_of(np.abs(runs)), axis=-1)[:, ::-1]
        runs = np.concatenate([runs, np.take_along_axis(runs, by_size, -1)])
    return _filled(kind, runs, slots, k, rng)


def holding(kind: Kind, sizes: Sizes, runs: Array) -> Iterator[Array]:
    """Matrices that hold these runs, each in a block that has its own extremes and so its scale."""
    rng, groups = np.random.default_rng(0), _alike(kind, runs)
    runs = runs[:, : kind.width]
    if kind.block_shape == (mxref.WHOLE, mxref.WHOLE):
        rows, k = sizes.fit(min(-(-max(map(len, groups)) * kind.width // 256), 16), 256)
    else:
        rows, k = sizes.of_blocks(kind.block_shape, min(len(groups), 1024))
    shape = rows, kind.blocks(k)
    count = math.prod(grid := kind.per_block(np.empty(shape)).shape)
    block_of = kind.per_run(np.arange(count).reshape(grid), *shape).ravel()
    capacities = np.bincount(block_of)
    capacity, starts = int(capacities.min()), np.cumsum(capacities) - capacities
    pieces = [group[at : at + capacity] for group in groups for at in range(0, len(group), capacity)]
    room = count * min(max(_MOST_ELEMENTS // (rows * k), 1), _MOST_CASES)
    if len(pieces) > room:
        pieces = [pieces[at] for at in np.sort(rng.choice(len(pieces), room, replace=False))]
    for first in range(0, len(pieces), count):
        shuffled = np.argsort(block_of + rng.random(block_of.shape))
        slots = np.full(block_of.shape, _EMPTY)
        for block, start in enumerate(starts):
            piece = pieces[(first + block) % len(pieces)]
            slots[shuffled[start : start + len(piece)]] = piece
        yield _filled(kind, runs, slots.reshape(shape), k, rng)


def with_every_peak(kind: Kind, sizes: Sizes, rng: np.random.Generator) -> Iterator[Array]:
    """Blocks of different sizes up to 1, with the largest magnitude in each place in turn.

    In a large block it visits each row and each column.
    """
    height, length = kind.block_shape
    is_one_block = height == mxref.WHOLE
    height = min(height, sizes.rows.fit(_WHOLE_ROWS if is_one_block else min(height, 512)))
    length = min(length, sizes.k.fit(min(length, _WHOLE_LENGTH)))
    if height * length <= _WHOLE_LENGTH:
        peaks = np.array(np.divmod(np.arange(height * length), length))
    else:
        turns = np.linspace(0, 1, _MOST_CASES // 2 if is_one_block else max(height, length))
        peaks = np.rint([turns * (height - 1), (1 - turns) * (length - 1)]).astype(int)
        peaks = np.concatenate([peaks, [[0, height - 1], [0, length - 1]]], axis=1)
    rows, k = sizes.fit(
        height if is_one_block else height * min(peaks.shape[1], max(_MOST_ELEMENTS // (height * length), 1)), length
    )
    count = max(rows // height, 1)
    for first in range(0, min(peaks.shape[1], count * _MOST_CASES), count):
        row, column = peaks.take(first + np.arange(count), axis=1, mode="wrap")
        x = rng.uniform(-_FILLING, _FILLING, (rows, k)).astype(np.float32)
        x[np.arange(count) * height + row, column] = rng.choice([-1, 1], count)
        yield x * np.exp2(-4 * rng.random(count + 1, np.float32))[np.arange(rows) // height, None]


@quietly
def _alike(kind: Kind, runs: Array) -> list[Array]:
    """The numbers of the runs, in groups that have the same scale. A NaN or an Inf stays alone."""
    x = runs.astype(np.float64)
    keys = [x.max(-1, initial=0), x.min(-1, initial=0)] if kind.has_zero_point else [np.abs(x).max(-1)]
    alone = np.where(np.isfinite(x).all(-1), -1, np.arange(len(x)))
    _, firsts, group_of = np.unique(np.nan_to_num([*keys, alone]), axis=1, return_index=True, return_inverse=True)
    order = np.argsort(firsts[group_of.ravel()], kind="stable")
    return np.split(order, np.flatnonzero(np.diff(group_of.ravel()[order])) + 1)


@quietly
def _filled(kind: Kind, runs: Array, slots: Array, k: int, rng: np.random.Generator) -> Array:
    is_empty, wide = (slots == _EMPTY)[..., None], np.nan_to_num(runs.astype(np.float32), posinf=0, neginf=0)
    above, below = (
        _FILLING * over_blocks(kind, np.where(is_empty, 0, side.max(-1, keepdims=True, initial=0)[slots]))
        for side in (wide, -wide)
    )
    noise = rng.random((*slots.shape, kind.width), np.float32)
    x = (noise * (above + below) - below).astype(runs.dtype)
    x[slots != _EMPTY] = runs[slots[slots != _EMPTY]]
    return in_rows(x, k)
