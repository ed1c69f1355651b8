"""Bugs of plumbing, in writing codes and scales or in reading them: where they go, and their signs."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, Steps, across_blocks, bending, fitted
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import values_of
from conformance._core.parameter import Parameter
from conformance._core.text import first_few
from conformance._stages.cast.trial import CastSteps, Comparison, Trial

Move = Callable[[Array], Array]

_SAMPLED_BLOCKS = 512
# The wrong orders of the eight nibbles of a word.
WORD_ORDERS = {
    "in AWQ's order, 0, 2, 4, 6, 1, 3, 5, 7": (0, 2, 4, 6, 1, 3, 5, 7),
    "in the order 0, 4, 1, 5, 2, 6, 3, 7, which undoes AWQ's": (0, 4, 1, 5, 2, 6, 3, 7),
    "last first": (7, 6, 5, 4, 3, 2, 1, 0),
}


def permuted(array: Array, order: Sequence[int], axis: int) -> Array:
    """Each whole group of so many positions in this order."""
    size, index = len(order), np.arange(array.shape[axis])
    source = index // size * size + np.take(order, index % size)
    return array.take(np.where(index < len(index) // size * size, source, index), axis)


def _permuting(slug: str, summary: str, source: Callable[[int], Array]) -> Bug:
    """Lane i gets the value of lane `source(width)[i]`. Only one of the two steps exists in either direction."""

    def permute(values: Array, steps: Steps) -> Array:
        return values[..., source(values.shape[-1])]

    return bending(slug, summary, placed=permute, fetched=permute)


NIBBLES_SWAPPED = _permuting(
    "nibbles-swapped",
    "The two codes of each byte are swapped: the even index belongs in the low nibble.",
    lambda n: np.arange(n) ^ 1,
)


@cache
def fixed(parameter: Parameter, narrows: bool) -> tuple[Bug, ...]:
    """Those that move the codes, the scales or a sign."""
    kind = parameter.kind
    assert kind is not None
    bugs = [NIBBLES_SWAPPED] if kind.is_packed and kind.width % 2 == 0 else []
    step = "quotient" if narrows else "element"
    bugs.append(bending("sign-lost", "Negative values come out positive.", **{step: lambda x, _: np.abs(x)}))
    bugs.append(bending("sign-flipped", "Values come out with the opposite sign.", **{step: lambda x, _: -x}))
    if kind.scaled:
        bugs += [_halves(narrows)] if kind.width % 2 == 0 else []
        bugs += _word_orders(narrows) if kind.is_packed and kind.element.is_integer else []
        by_index, by_layout = _scale_moves(kind, narrows), _scale_layouts(kind, parameter.layouts[1], narrows)
        # On a shape that needs no padding the two can agree. What the subject declares is then the likelier story.
        moves = (*by_layout, *by_index) if parameter.layouts[1] else (*by_index, *by_layout)
        bugs += [across_blocks(bending(slug, summary, **_moving(move, narrows))) for slug, summary, move in moves]
        bugs += [] if narrows else map(across_blocks, _tile_rows(kind))
    return tuple(bugs)


def observed(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    """Those that zero or move whole parts of a cast's result."""
    yield from _of_result(trial.kind, trial.narrows)
    yield from _fitted_lanes(trial, comparison, trial.narrows)


@cache
def _of_result(kind: Kind, narrows: bool) -> tuple[Bug, ...]:
    return *_zeros(kind, narrows), *map(across_blocks, _block_moves(kind, narrows))


def _halves(narrows: bool) -> Bug:
    def zipped(n: int) -> Array:
        return np.arange(n).reshape(2, -1).T.ravel()

    summary = "Byte j holds elements j and j + half a block, as in GGUF, where it should hold 2j and 2j + 1."
    return _permuting("lanes-permuted", summary, zipped if narrows else lambda n: np.argsort(zipped(n)))


def _word_orders(narrows: bool) -> Iterator[Bug]:
    for words, order in WORD_ORDERS.items():
        for axis, slug, what in (
            (-1, "lanes-permuted", "Every 8 codes"),
            (0, "blocks-misplaced", "The codes of 8 rows"),
        ):
            move = partial(lambda codes, _, order, axis: permuted(codes, order, axis), order=order, axis=axis)
            bug = bending(slug, f"{what} are {'written' if narrows else 'taken'} {words}.", placed=move, fetched=move)
            yield across_blocks(bug) if axis == 0 else bug


def _tile_rows(kind: Kind) -> Iterator[Bug]:
    """A row of elements finds its row of scales by another height than the tile's."""

    def read(scales: Array, steps: Steps, height: int, mode: Any) -> Array:
        return scales[:: kind.block_shape[0]].take(np.arange(len(scales)) // height, axis=0, mode=mode)

    if 1 < (height := kind.block_shape[0]) < mxref.WHOLE:
        for other in dict.fromkeys((1, height // 2, 2 * height, kind.block_shape[1])):
            summary = f"Scales are indexed as if a tile were {other} high, not {height}."
            for mode in ("clip", "wrap") if other != height else ():
                yield bending("scales-misplaced", summary, scale_bytes=partial(read, height=other, mode=mode))


def _zeros(kind: Kind, narrows: bool) -> Iterator[Bug]:
    def zeros(values: Array, steps: CastSteps) -> Array:
        return np.zeros_like(values)

    yield bending("zeroed", "The values come out as zero.", **{"codes" if narrows else "result": zeros})
    if narrows and kind.format:
        yield bending("zeroed", "The elements and the scales come out as zero.", placed=zeros, stored=zeros)
        yield bending("zeroed", "The scale bytes come out as zero.", stored=zeros)


def _moving(move: Move, narrows: bool) -> dict[str, Callable[[Array, CastSteps], Array]]:
    def read(scales: Array, steps: CastSteps) -> Array:
        kind = steps.kind
        moved = move(np.ascontiguousarray(kind.per_block(scales[..., 0])))
        return kind.per_run(moved, *scales.shape[:2])[..., None]

    def write(scales: Array, steps: CastSteps) -> Array:
        # The scale of an empty or non-finite block is the subject's own choice, which has moved too.
        chosen = (~np.isfinite(steps["amax"]) | (steps["amax"] == 0)).astype(np.uint8)
        if not chosen.any():
            return read(scales, steps)
        # A layout moves bytes, so each place's number goes through it a byte at a time.
        places = np.arange(scales.size).reshape(scales.shape)
        planes = ((places >> shift).astype(np.uint8) for shift in (0, 8, 16))
        has_moved = np.any([read(plane, steps) != plane for plane in planes], axis=0)
        return np.where(read(chosen, steps) & has_moved, steps.trial.scales, read(scales, steps))

    return {"stored": write} if narrows else {"scale_bytes": read}


def _scale_moves(kind: Kind, narrows: bool) -> Iterator[tuple[str, str, Move]]:
    def move(source: Callable[..., Array], scales: Array) -> Array:
        h, w = scales.shape
        flat = np.broadcast_to(source(np.arange(h)[:, None], np.arange(w), h, w), scales.shape)
        return scales.ravel().take(flat, mode="wrap") if scales.size else scales

    # From row r and block b of h rows by w blocks, to the flat index of the scale that it gets.
    by_column = f"The scales are {'stored' if narrows else 'read'} column by column, not row by row."
    sources: list[tuple[str, Callable[..., Array]]] = [
        (by_column, lambda r, b, h, w: (r * w + b) % h * w + (r * w + b) // h),
        (by_column, lambda r, b, h, w: b * h + r),
    ]
    for by, words in ((-1, "previous"), (1, "next")):
        block, row = (f"A block gets the scale of the {words} {noun}." for noun in ("block", "row"))
        sources += [
            (block, lambda r, b, h, w, by=by: r * w + (b + by) % w),
            (block, lambda r, b, h, w, by=by: r * w + np.clip(b + by, 0, w - 1)),
            (block, lambda r, b, h, w, by=by: r * w + b + by),
            (row, lambda r, b, h, w, by=by: (r + by) * w + b),
            (row, lambda r, b, h, w, by=by: np.clip(r + by, 0, h - 1) * w + b),
        ]
    sources += [
        ("A block gets the scale of the first block of its row.", lambda r, b, h, w: r * w),
        ("A block gets the scale of the first row.", lambda r, b, h, w: b),
        ("Scales are indexed as if blocks were twice as long.", lambda r, b, h, w: r * w + b // 2),
        ("The scales of neighbouring blocks are swapped.", lambda r, b, h, w: r * w + np.minimum(b ^ 1, w - 1)),
        ("The last block reuses the scale before.", lambda r, b, h, w: r * w + np.minimum(b, max(w - 2, 0))),
    ]
    for n in (2, 4, 8):
        sources.append((f"Every {n} blocks share the first one's scale.", lambda r, b, h, w, n=n: r * w + b // n * n))
        sources.append((f"The scales repeat with a period of {n} blocks.", lambda r, b, h, w, n=n: r * w + b % n))
    for n in (16, 32, 64, 128):
        sources.append((f"The scales repeat with a period of {n} rows.", lambda r, b, h, w, n=n: r % n * w + b))
    if not kind.runs_are_blocks or kind.has_wide_scales:
        sources += [
            ("Every block gets the first scale.", lambda r, b, h, w: 0 * r),
            ("The last row reuses the scales before.", lambda r, b, h, w: np.minimum(r, max(h - 2, 0)) * w + b),
            ("A row of scales is taken to be one shorter than it is.", lambda r, b, h, w: r * max(w - 1, 1) + b),
            ("A row of scales is taken to be as long as a column.", lambda r, b, h, w: r * h + b),
        ]
    if kind.block_shape[1] == mxref.WHOLE:
        sources = [(summary, source) for summary, source in sources if "row" in summary and kind.block_shape[0] == 1]
    return (("scales-misplaced", summary, partial(move, source)) for summary, source in sources)


def _scale_layouts(kind: Kind, declared: mxref.Layout | None, narrows: bool) -> Iterator[tuple[str, str, Move]]:
    def words(layout: mxref.Layout | None) -> str:
        return f"in the {layout.name} layout" if layout else "as plain rows"

    usual = [layout for layout in mxref.LAYOUTS.values() if layout.holds == "scales" and not kind.has_wide_scales]
    if declared and declared.by_columns:
        # A kernel that forgets the padding of each column.
        usual.append(mxref.get_layout("column_major_scale"))
    for used in (None, *usual):
        summary = f"The scales are {'written' if narrows else 'read'} {words(used)}, and declared {words(declared)}."
        written, read = (used, declared) if narrows else (declared, used)
        for padded in (True, False) if used != declared else ():
            yield "scale-layout", summary, partial(_misread, written, read, padded)
            if declared is None:
                # The layout's formula applied in the wrong direction.
                yield "scale-layout", summary, partial(_misread, read, written, padded)


def _misread(written: mxref.Layout | None, read: mxref.Layout | None, padded: bool, scales: Array) -> Array:
    """Scales after they are written in one layout and read in another. Plain rows may be `padded` to its tiles."""
    if scales.itemsize > 1 and scales.dtype.kind == "u":
        return bits_of(_misread(written, read, padded, scales.view(f"f{scales.itemsize}")))
    (rows, columns), layout = scales.shape, written or read
    pitch = columns + -columns % layout.tile[1] if padded and layout else columns
    flat = (mxref.swizzle(scales, written) if written else np.pad(scales, ((0, 0), (0, pitch - columns)))).ravel()
    size = math.prod(mxref.swizzled_shape(read, scales.shape)) if read else rows * pitch
    flat = np.pad(flat[:size], (0, max(size - flat.size, 0)))
    return mxref.unswizzle(flat, read, scales.shape) if read else flat.reshape(rows, pitch)[:, :columns]


def _block_moves(kind: Kind, narrows: bool) -> Iterator[Bug]:
    """Whole groups of values come from elsewhere: with their scales, or the elements alone."""
    noun = "block" if kind.format else "group of 32"
    sources: list[tuple[str, int, Move]] = [
        (f"the previous {noun}", 1, lambda i: i - 1),
        (f"the next {noun}", 1, lambda i: i + 1),
        ("the previous row", 0, lambda i: (i - 1) % len(i)),
        ("the next row", 0, lambda i: (i + 1) % len(i)),
        ("the first row", 0, lambda i: 0 * i),
    ]
    sources += [
        (f"the row number modulo {n}", 0, partial(lambda i, n: i % n, n=n)) for n in (64, 128, 256, 1024, 65536)
    ]
    steps = {"input" if narrows else "result": "Values"}
    steps |= {"placed" if narrows else "fetched": "The elements, but not the scales,"} if kind.format else {}
    for words, axis, index in sources:
        for step, what in steps.items():
            bend = partial(lambda values, _, axis, index: _indexed(values, axis, index), axis=axis, index=index)
            yield bending("blocks-misplaced", f"{what} come from {words}.", **{step: bend})


def _indexed(scales: Array, axis: int, index: Callable[[Array], Array]) -> Array:
    return np.take(scales, index(np.arange(scales.shape[axis])), axis, mode="clip")


def _fitted_lanes(trial: Trial, comparison: Comparison, narrows: bool) -> Iterator[Bug]:
    """For each lane that is often wrong, the lane whose right value it holds."""
    width, blocks = trial.kind.width, comparison.wrong.any(axis=-1) & ~comparison.wrong_scales[..., 0]
    step = max(np.count_nonzero(blocks) // _SAMPLED_BLOCKS, 1)
    actual, right = trial.actual[blocks][::step], comparison.values[blocks][::step]
    if not len(actual):
        return
    if narrows:
        actual, right = (values_of(trial.kind.element)[codes] for codes in (actual, right))
    agree = (actual[:, :, None] == right[:, None, :]).sum(axis=0)
    source = np.where(agree.diagonal() >= agree.max(axis=1), np.arange(width), agree.argmax(axis=1))
    moved = np.flatnonzero(source != np.arange(width))
    if moved.size:
        listed = first_few([f"lane {lane} holds lane {source[lane]}'s" for lane in moved])
        summary = f"Values land in the wrong lanes: {listed}."
        yield fitted(_permuting("lanes-permuted", summary, lambda _: source))
