"""Ways for a quantizer to go wrong in finding a block's largest magnitude."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

import mxref
from conformance._core.bug import Bend, Bug, across_blocks, bending, fitted
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks, rounded, through
from conformance._core.text import numbered
from conformance._stages.cast.trial import CastSteps, Comparison, Trial, loosely
from conformance._stages.scalings import scaling_of
from conformance._stages.scalings.float_bugs import EPSILONS

_STALE = replace(
    bending(
        "amax-wrong-block",
        "The scale is too large, and the elements follow it, as when amax is not cleared between calls.",
        scale=lambda scales, steps: np.maximum(scales, steps.trial.scales),
    ),
    local=False,
    loose=True,
)


def observed(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    yield from _fixed(trial.kind)
    if not trial.kind.runs_are_blocks:
        yield from map(across_blocks, _skipped_parts(trial, comparison))
        if trial.kind.block_shape[0] == mxref.WHOLE:
            yield _STALE
        elif trial.kind.block_shape[0] > 1:
            yield from _padded_rows()
        return
    yield from _skipped_lanes(trial, comparison)
    if trial.length % trial.kind.block:
        yield from _paddings()


@cache
def _fixed(kind: Kind) -> tuple[Bug, ...]:
    return tuple(_amaxes(kind))


@cache
def of_nonfinite(kind: Kind) -> tuple[Bug, ...]:
    """A block may lose its Inf under a scale that is lawful."""
    return tuple(_nonfinite(kind))


def _without_lanes(x: Array, steps: CastSteps, lanes: Array, but_sign: int = 0) -> Array:
    is_skipped = np.isin(np.arange(x.shape[-1]), lanes)
    return np.where(is_skipped & (but_sign * x <= 0 if but_sign else True), 0, x)


def _amaxes(kind: Kind) -> Iterator[Bug]:
    def narrowed(amax: Array, steps: CastSteps, dtype: str, guarded: bool) -> Array:
        stored = through(amax, dtype)
        return np.where(np.isinf(stored) & guarded, amax, stored)

    for dtype in ("bfloat16", "float16"):
        for guarded in (True, False):
            summary = f"The largest magnitude is rounded to {dtype} before the scale is chosen."
            yield bending("amax-rounded", summary, amax=partial(narrowed, dtype=dtype, guarded=guarded))
    summary = "The largest magnitude is truncated to bfloat16 before the scale is chosen."
    yield bending("amax-rounded", summary, amax=lambda amax, _: rounded(amax, 7, -126, np.trunc))

    def signed(steps: CastSteps) -> Array:
        return np.asarray(steps["extremes"].max(axis=-1, keepdims=True))

    summary = "The scale comes from the largest value, not the largest magnitude: negative elements do not count."
    yield bending("amax-without-abs", summary, amax=lambda _, steps: np.abs(signed(steps)))
    yield bending("amax-without-abs", summary, amax=lambda _, steps: np.maximum(signed(steps), 0))
    for epsilon in EPSILONS:
        for words, combine in (("has {:g} added to it", np.add), ("is raised to at least {:g}", np.maximum)):
            bend = partial(lambda amax, _, f, by: f(amax, np.float32(by)), f=combine, by=epsilon)
            bug = fitted(bending("amax-epsilon", f"The largest magnitude {words.format(epsilon)}.", amax=bend))
            # Another bug may have hidden a lawful guard from the inference.
            is_lawful = combine is np.maximum and scaling_of(kind).has_floors
            yield replace(bug, answer={"least_amax": epsilon}, fitted=False) if is_lawful else bug

    def shared(amax: Array, steps: CastSteps, blocks: int) -> Array:
        runs = blocks * kind.block // kind.width
        groups = in_blocks(amax[..., 0], runs).max(axis=-1)
        return np.asarray(groups.repeat(runs, axis=1)[:, : amax.shape[1], None])

    counts = (2, 4) if kind.block >= kind.width else ()
    spans: list[tuple[str, Bend]] = [(f"{n * kind.block} elements", partial(shared, blocks=n)) for n in counts]
    spans += [
        (words, partial(lambda amax, _, axis: np.broadcast_to(amax.max(axis, keepdims=True), amax.shape), axis=axis))
        for words, axis in (("the whole row", 1), ("all the rows", 0), ("the whole tensor", None))
    ]
    for words, span in spans:
        yield across_blocks(bending("amax-wrong-block", f"The largest magnitude is taken over {words}.", amax=span))


def _nonfinite(kind: Kind) -> Iterator[Bug]:
    def skipping(amax: Array, steps: CastSteps, skipped: Callable[[Array], Array]) -> Array:
        x = steps["extremes"]
        return np.where(skipped(amax), scaling_of(kind).measure(np.where(skipped(x), 0, x)), amax)

    summary = "A block that holds NaN gets a finite scale: the largest magnitude skips NaN."
    yield bending("nan-lost", summary, amax=partial(skipping, skipped=np.isnan))

    def scale(trial: Trial) -> Array:
        return kind.scale_values(trial.scales)

    def holds(test: Callable[[Array], Array]) -> Callable[[Trial], Array]:
        return lambda trial: np.asarray(test(trial.block_values).any(axis=-1, keepdims=True))

    summary = "A block that holds NaN gets a finite scale."
    yield loosely(
        "nan-lost", summary, holds(np.isnan), lambda t: np.isfinite(scale(t)) & ~t.keeps_nan, "scale", "codes"
    )
    summary = "A NaN is kept in its element, but it spoils the scale, so the block's other values become wrong numbers."
    yield loosely("nan-spoils-block", summary, holds(np.isnan), lambda trial: trial.keeps_nan, "scale", "codes")

    def is_small(trial: Trial) -> Array:
        least = kind.scale_values(scaling_of(kind).least_inf_scale)
        is_lost = np.isinf(trial.given) & ~(trial.returned() * np.sign(trial.given) >= kind.max * least)
        return np.asarray((is_lost.any(axis=-1, keepdims=True) | (scale(trial) < least)) & np.isfinite(scale(trial)))

    def only_inf(trial: Trial) -> Array:
        return np.asarray(holds(np.isinf)(trial) & (~holds(np.isnan)(trial) | trial.keeps_nan))

    summary = "Inf comes out small: its block gets neither the NaN scale nor a top scale with a saturated element."
    yield loosely("inf-lost", summary, only_inf, is_small, "scale", "codes")


def _skipped_lanes(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    kind, wrong = trial.kind, comparison.wrong_scales[..., 0]
    magnitudes, actual, right = np.abs(trial.given[wrong]), trial.scales[wrong][:, 0], comparison.scales[wrong][:, 0]
    # Equal magnitudes elsewhere in a block would have saved its scale, so every lane that holds one is left out.
    is_peak = magnitudes == magnitudes.max(axis=-1, keepdims=True)
    lanes = np.unique(np.nonzero(is_peak[actual < right])[1])
    half = np.arange(kind.block // 2)
    for skipped in (
        lanes,
        half,
        half + kind.block // 2,
        2 * half,
        2 * half + 1,
        *lanes[:, None][: 4 * (len(lanes) > 1)],
    ):
        if 0 < len(skipped) < kind.block:
            summary = f"The largest magnitude leaves out {numbered('lane', skipped)}."
            yield fitted(bending("amax-lane-skipped", summary, measured=partial(_without_lanes, lanes=skipped)))
            for sign, words in ((1, "negative"), (-1, "positive")):
                bend = partial(_without_lanes, lanes=skipped, but_sign=sign)
                yield fitted(bending("amax-lane-skipped", f"{summary[:-1]}, where {words}.", measured=bend))


def _skipped_parts(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    """Of a block with several runs, only a part is looked at: up to some row or column, or all but a ragged end."""
    height, length = trial.kind.block_shape

    def rows(x: Array) -> Array:
        return np.arange(len(x))[:, None, None] % height

    def columns(x: Array) -> Array:
        return np.arange(x[0].size).reshape(x.shape[1:]) % length

    def skipping(words: str, is_skipped: Callable[[Array, CastSteps], Array]) -> Bug:
        def bend(x: Array, steps: CastSteps) -> Array:
            return np.where(is_skipped(x, steps), 0, x)

        return fitted(bending("amax-lane-skipped", f"The largest magnitude leaves out {words}.", measured=bend))

    is_missed = (np.abs(trial.given) == trial.amax) & (trial.scales < comparison.scales)
    if trial.is_sample or not is_missed.any():
        return
    for noun, place in (("row", rows), ("column", columns)):
        if first := int(np.broadcast_to(place(trial.given), is_missed.shape)[is_missed].min()):
            for start in dict.fromkeys((1 << first.bit_length() - 1, 1 << max(first.bit_length() - 2, 0), first, 1)):
                is_later = partial(lambda x, _, place, start: place(x) >= start, place=place, start=start)
                yield skipping(f"a block's {noun}s from {start} on", is_later)
    yield skipping("the last row", lambda x, _: rows(x) == (len(x) - 1) % height)
    yield skipping("the last column", lambda x, steps: columns(x) == (steps.trial.length - 1) % length)
    for tile in (32, 64, 128, 256, 512, 1024):
        in_tail = partial(lambda x, steps, tile: columns(x) >= steps.trial.length // tile * tile, tile=tile)
        yield skipping(f"the columns after the last whole tile of {tile}", in_tail)


def _paddings() -> Iterator[Bug]:
    def raised(amax: Array, steps: CastSteps, pad: Callable[[CastSteps], Array | float]) -> Array:
        result = amax.copy()
        if steps.trial.length % steps.kind.block:
            result[:, -1, 0] = np.maximum(amax[:, -1, 0], pad(steps))
        return result

    def next_row(steps: CastSteps) -> Array:
        flat, length = np.abs(steps.trial.matrix(steps["input"])).ravel(), steps.trial.length
        after = np.arange(1, len(steps["input"]) + 1)[:, None] * length + np.arange(-length % steps.kind.block)
        return np.asarray(np.append(flat, 0)[np.minimum(after, flat.size)].max(axis=1))

    summary = "The largest magnitude of a short last block takes in {}."
    for words, pad in (
        ("padding of 1", lambda run: 1.0),
        ("padding of Inf or NaN", lambda run: np.nan),
        ("the start of the next row", next_row),
    ):
        yield across_blocks(bending("amax-includes-padding", summary.format(words), amax=partial(raised, pad=pad)))

    def too_large(scales: Array, steps: CastSteps) -> Array:
        result = scales.copy()
        if steps.trial.length % steps.kind.block:
            result[:, -1] = np.maximum(scales[:, -1], steps.trial.scales[:, -1])
        return result

    summary = "The scale of a short last block is too large, and the elements follow it: padding is inside amax."
    yield replace(bending("amax-includes-padding", summary, scale=too_large), local=False, loose=True)


def _padded_rows() -> Iterator[Bug]:
    def raised(amax: Array, steps: CastSteps, pad: float) -> Array:
        rows, height = np.arange(len(amax))[:, None, None], steps.kind.block_shape[0]
        return np.where(rows >= len(amax) // height * height, np.maximum(amax, np.float32(pad)), amax)

    for words, pad in (("1", 1.0), ("Inf or NaN", np.nan)):
        summary = f"The largest magnitude of a short last row of tiles takes in padding of {words}."
        yield across_blocks(bending("amax-includes-padding", summary, amax=partial(raised, pad=pad)))
