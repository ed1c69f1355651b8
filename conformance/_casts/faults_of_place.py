"""Faults of plumbing, which both directions share: where elements and scales go, signs, and the tensor scale."""

from collections.abc import Callable, Iterator
from functools import cache, partial

import numpy as np

import mxref
from conformance._casts.causes import cause
from conformance._casts.kinds import Kind, values_of
from conformance._casts.model import Fault, Run, Trial, Verdict, across_blocks, bending, fitted
from conformance._core.case import Array

Move = Callable[[Array], Array]

_SAMPLED_BLOCKS = 512


def _permuting(slug: str, summary: str, source: Callable[[int], Array]) -> Fault:
    """Lane i gets the value of lane `source(width)[i]`. Only one of the two steps exists in either direction."""

    def permute(values: Array, run: Run) -> Array:
        return values[..., source(values.shape[-1])]

    return bending(slug, summary, placed=permute, element=permute)


NIBBLES_SWAPPED = _permuting(
    "nibbles-swapped",
    "The two codes of each byte are swapped: the even index belongs in the low nibble.",
    lambda n: np.arange(n) ^ 1,
)


def candidates(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    narrows = trial.given.dtype != np.uint8
    yield from _fixed(trial.kind, narrows)
    yield from _fitted_lanes(trial, verdict, narrows)


@cache
def _fixed(kind: Kind, narrows: bool) -> tuple[Fault, ...]:
    faults = [NIBBLES_SWAPPED] * kind.is_packed + list(_signs_and_zeros(kind, narrows))
    if kind.format:
        faults += _halves(narrows)
        faults += [
            across_blocks(bending(slug, text, **_moving(move, narrows))) for slug, text, move in _scale_moves(narrows)
        ]
    faults += map(across_blocks, _block_moves(kind, narrows))
    if kind.is_mx and not narrows:
        summary = "Results are a few float32 steps off, as when the scale comes from an approximate pow or exp2."
        faults.append(Fault(cause("scale-approximate", summary), {"result": _if_adjacent}, loose=True))
    if kind.is_nvfp4:
        faults += _tensor_scales()
    return tuple(faults)


def _halves(narrows: bool) -> Iterator[Fault]:
    def zipped(n: int) -> Array:
        return np.arange(n).reshape(2, -1).T.ravel()

    summary = "Byte j holds elements j and j + half a block, as in GGUF, where it should hold 2j and 2j + 1."
    yield _permuting("lanes-permuted", summary, zipped if narrows else lambda n: np.argsort(zipped(n)))


def _signs_and_zeros(kind: Kind, narrows: bool) -> Iterator[Fault]:
    step = "quotient" if narrows else "element"
    yield bending("sign-lost", "Negative values come out positive.", **{step: lambda values, _: np.abs(values)})
    yield bending("sign-flipped", "Values come out with the opposite sign.", **{step: lambda values, _: -values})

    def zeros(values: Array, run: Run) -> Array:
        return np.zeros_like(values)

    yield bending("zeroed", "The values come out as zero.", **{"codes" if narrows else "result": zeros})
    if narrows and kind.format:
        yield bending("zeroed", "The elements and the scales come out as zero.", placed=zeros, stored=zeros)
        yield bending("zeroed", "The scale bytes come out as zero.", stored=zeros)


def _tensor_scales() -> Iterator[Fault]:
    for slug, summary, rescale in (
        ("tensor-scale-ignored", "The tensor scale is ignored.", lambda g: 1.0),
        (
            "tensor-scale-inverted",
            "The tensor scale is inverted: it divides where it should multiply.",
            lambda g: _over(1, g),
        ),
        ("tensor-scale-twice", "The tensor scale is applied twice.", lambda g: float(np.float32(g) * np.float32(g))),
    ):
        yield Fault(cause(slug, summary), rescale=rescale)
        # The same to within a rounding or two, for which there are too many orders to list.
        yield Fault(cause(slug, summary), {"result": _if_adjacent, "codes": _if_near_tie}, rescale=rescale, fitted=True)


def _over(a: float, b: float) -> float:
    return float(np.float32(a) / np.float32(b))


def _if_adjacent(result: Array, run: Run) -> Array:
    """The subject's value where that is the rounding of a product within four float32 steps of the model's."""
    low, high = (
        mxref.round_to(run["product"] * (1 + side * 2.0**-21), run.trial.dtype).astype(np.float32) for side in (-1, 1)
    )
    actual = run.trial.actual
    return np.where((np.minimum(low, high) <= actual) & (actual <= np.maximum(low, high)), actual, result)


def _if_near_tie(codes: Array, run: Run) -> Array:
    quotient, actual = np.nan_to_num(run["quotient"]).astype(np.float64), run.trial.actual
    low, high = (mxref.encode(quotient * (1 + side * 2.0**-21), run.kind.element) for side in (-1, 1))
    return np.where((actual == low) | (actual == high), actual, codes)


def _moving(move: Move, narrows: bool) -> dict[str, Callable[[Array, Run], Array]]:
    def read(scales: Array, run: Run) -> Array:
        return move(scales[..., 0])[..., None]

    def write(scales: Array, run: Run) -> Array:
        # The scale of an empty or non-finite block is the subject's own choice, which has moved too.
        chosen = (~np.isfinite(run["amax"]) | (run["amax"] == 0)).astype(np.uint8)
        return np.where(read(chosen, run), run.trial.scales, read(scales, run))

    return {"stored": write} if narrows else {"scale_bytes": read}


def _scale_moves(narrows: bool) -> Iterator[tuple[str, str, Move]]:
    slug = "scales-misplaced"
    by_column: list[Move] = [lambda s: s.T.reshape(s.shape), lambda s: s.reshape(s.shape[::-1]).T]
    for move in by_column:
        yield slug, f"The scales are {'stored' if narrows else 'read'} column by column, not row by row.", move
    for axis, noun in ((1, "block"), (0, "row"), (None, "block")):
        for step, words in ((1, "previous"), (-1, "next")):
            summary = f"A block gets the scale of the {words} {noun}."
            yield slug, summary, partial(np.roll, shift=step, axis=axis)
            if axis is not None:
                yield slug, summary, partial(_indexed, axis=axis, index=partial(lambda i, by: i - by, by=step))
    for axis, noun in ((1, "block of its row"), (0, "row")):
        yield slug, f"A block gets the scale of the first {noun}.", partial(_indexed, axis=axis, index=lambda i: 0 * i)
    for index, words in (
        (lambda i: i // 2, "Scales are indexed as if blocks were twice as long."),
        (lambda i: i & ~1, "Two neighbouring blocks share the first one's scale."),
        (lambda i: i ^ 1, "The scales of neighbouring blocks are swapped."),
    ):
        yield slug, words, partial(_indexed, axis=1, index=index)
    for name, layout in mxref.LAYOUTS.items():
        if layout.holds == "scales":
            swizzled = f"Scales are {'written' if narrows else 'read'} in the {name} layout, which is not declared."
            plain = f"Scales in the {name} layout are {'written' if narrows else 'read'} as plain rows."
            for padded in (True, False):
                yield "scale-layout", swizzled if narrows else plain, partial(_swizzled, layout=layout, padded=padded)
                yield "scale-layout", plain if narrows else swizzled, partial(_unswizzled, layout=layout, padded=padded)


def _block_moves(kind: Kind, narrows: bool) -> Iterator[Fault]:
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
    steps |= {"placed" if narrows else "element": "The elements, but not the scales,"} if kind.format else {}
    for words, axis, index in sources:
        for step, what in steps.items():
            bend = partial(lambda values, _, axis, index: _indexed(values, axis, index), axis=axis, index=index)
            yield bending("blocks-misplaced", f"{what} come from {words}.", **{step: bend})


def _indexed(scales: Array, axis: int, index: Callable[[Array], Array]) -> Array:
    return np.take(scales, index(np.arange(scales.shape[axis])), axis, mode="clip")


def _pitch(scales: Array, layout: mxref.Layout, padded: bool) -> int:
    columns: int = scales.shape[1]
    return columns + -columns % layout.tile[1] * padded


def _swizzled(scales: Array, layout: mxref.Layout, padded: bool) -> Array:
    """Swizzled bytes taken for rows."""
    rows, pitch = len(scales), _pitch(scales, layout, padded)
    return mxref.swizzle(scales, layout).ravel()[: rows * pitch].reshape(rows, pitch)[:, : scales.shape[1]]


def _unswizzled(scales: Array, layout: mxref.Layout, padded: bool) -> Array:
    """Rows taken for swizzled bytes."""
    flat = np.pad(scales, ((0, 0), (0, _pitch(scales, layout, padded) - scales.shape[1]))).ravel()
    size = int(np.prod(mxref.swizzled_shape(layout, scales.shape)))
    return mxref.unswizzle(np.pad(flat, (0, size - flat.size)), layout, scales.shape)


def _fitted_lanes(trial: Trial, verdict: Verdict, narrows: bool) -> Iterator[Fault]:
    """For each lane that is often wrong, the lane whose right value it holds."""
    width, blocks = trial.kind.width, verdict.wrong.any(axis=-1) & ~verdict.wrong_scales[..., 0]
    step = max(np.count_nonzero(blocks) // _SAMPLED_BLOCKS, 1)
    actual, right = trial.actual[blocks][::step], verdict.values[blocks][::step]
    if not len(actual):
        return
    if narrows:
        actual, right = (values_of(trial.kind.element)[codes] for codes in (actual, right))
    agree = (actual[:, :, None] == right[:, None, :]).sum(axis=0)
    source = np.where(agree.diagonal() >= agree.max(axis=1), np.arange(width), agree.argmax(axis=1))
    moved = np.flatnonzero(source != np.arange(width))
    if moved.size:
        listed = ", ".join(f"lane {lane} holds lane {source[lane]}'s" for lane in moved[:4])
        summary = f"Values land in the wrong lanes: {listed}{', and so on' * (len(moved) > 4)}."
        yield fitted(_permuting("lanes-permuted", summary, lambda _: source))
