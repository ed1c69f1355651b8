"""Ways for a quantizer to go wrong in finding a block's largest magnitude."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from conformance._core.bug import Bend, Bug, across_blocks, bending, fitted
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks, rounded, through, values_of
from conformance._core.text import numbered
from conformance._stages.cast.trial import CastSteps, Comparison, Trial, loosely
from conformance._stages.quantize.model import keeps_nan
from conformance._stages.scalings import scaling_of


def observed(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    yield from _fixed(trial.kind)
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


def _of_lanes(amax: Array, steps: CastSteps, lanes: Array) -> Array:
    return np.asarray(np.abs(np.delete(steps["input"], lanes, axis=-1)).max(axis=-1, keepdims=True))


def _of_one_sign(amax: Array, steps: CastSteps, lanes: Array, sign: int) -> Array:
    return np.asarray(
        np.maximum(_of_lanes(amax, steps, lanes), (sign * steps["input"][..., lanes]).max(-1, keepdims=True))
    )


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
        return np.asarray(steps["input"].max(axis=-1, keepdims=True))

    summary = "The scale comes from the largest value, not the largest magnitude: negative elements do not count."
    yield bending("amax-without-abs", summary, amax=lambda _, steps: np.abs(signed(steps)))
    yield bending("amax-without-abs", summary, amax=lambda _, steps: np.maximum(signed(steps), 0))
    for epsilon in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-20, 1e-30, 2.0**-23, 2.0**-126):
        for words, combine in (("has {:g} added to it", np.add), ("is raised to at least {:g}", np.maximum)):
            bend = partial(lambda amax, _, f, by: f(amax, np.float32(by)), f=combine, by=epsilon)
            yield fitted(bending("amax-epsilon", f"The largest magnitude {words.format(epsilon)}.", amax=bend))

    def shared(amax: Array, steps: CastSteps, blocks: int) -> Array:
        groups = in_blocks(amax[..., 0], blocks).max(axis=-1)
        return np.asarray(groups.repeat(blocks, axis=1)[:, : amax.shape[1], None])

    spans: list[tuple[str, Bend]] = [(f"{n * kind.block} elements", partial(shared, blocks=n)) for n in (2, 4)]
    spans += [
        (words, partial(lambda amax, _, axis: np.broadcast_to(amax.max(axis, keepdims=True), amax.shape), axis=axis))
        for words, axis in (("the whole row", 1), ("all the rows", 0), ("the whole tensor", None))
    ]
    for words, span in spans:
        yield across_blocks(bending("amax-wrong-block", f"The largest magnitude is taken over {words}.", amax=span))


def _nonfinite(kind: Kind) -> Iterator[Bug]:
    def skipping(amax: Array, steps: CastSteps, skipped: Callable[[Array], Array]) -> Array:
        x = steps["input"]
        return np.where(skipped(amax), np.abs(x).max(axis=-1, keepdims=True, where=~skipped(x), initial=0), amax)

    summary = "A block that holds NaN gets a finite scale: the largest magnitude skips NaN."
    yield bending("nan-lost", summary, amax=partial(skipping, skipped=np.isnan))

    def scale(trial: Trial) -> Array:
        return kind.scale_table[trial.scales]

    def holds(test: Callable[[Array], Array]) -> Callable[[Trial], Array]:
        return lambda trial: np.asarray(test(trial.given).any(axis=-1, keepdims=True))

    summary = "A block that holds NaN gets a finite scale."
    yield loosely("nan-lost", summary, holds(np.isnan), lambda t: ~np.isnan(scale(t)) & ~keeps_nan(t), "scale", "codes")
    summary = "A NaN is kept in its element, but it spoils the scale, so the block's other values become wrong numbers."
    yield loosely("nan-spoils-block", summary, holds(np.isnan), keeps_nan, "scale", "codes")

    def is_small(trial: Trial) -> Array:
        returned = values_of(kind.element)[trial.actual] * kind.unit * scale(trial) * np.sign(trial.given)
        top = kind.max * kind.scale_table[scaling_of(kind).least_inf_scale]
        return np.asarray(
            (np.isinf(trial.given) & ~(returned >= top)).any(axis=-1, keepdims=True) & ~np.isnan(scale(trial))
        )

    def only_inf(trial: Trial) -> Array:
        return np.asarray(holds(np.isinf)(trial) & ~holds(np.isnan)(trial))

    summary = "Inf comes out small: its block gets neither the NaN scale nor a top scale with a saturated element."
    yield loosely("inf-lost", summary, only_inf, is_small, "scale", "codes")


def _skipped_lanes(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    kind, wrong = trial.kind, comparison.wrong_scales[..., 0]
    magnitudes, actual, right = np.abs(trial.given[wrong]), trial.scales[wrong][:, 0], comparison.scales[wrong][:, 0]
    # Equal magnitudes elsewhere in a block would have saved its scale, so every lane that holds one is left out.
    lanes = np.unique(np.nonzero((magnitudes == magnitudes.max(axis=-1, keepdims=True))[actual < right])[1])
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
            yield fitted(bending("amax-lane-skipped", summary, amax=partial(_of_lanes, lanes=skipped)))
            for sign, words in ((1, "negative"), (-1, "positive")):
                bend = partial(_of_one_sign, lanes=skipped, sign=sign)
                yield fitted(bending("amax-lane-skipped", f"{summary[:-1]}, where {words}.", amax=bend))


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
