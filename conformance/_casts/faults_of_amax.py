"""Ways for a quantizer to go wrong in finding a block's largest magnitude."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from conformance._casts.kinds import Kind, in_blocks, largest, rounded, through, values_of
from conformance._casts.model import (
    Bend,
    Fault,
    Run,
    Trial,
    Verdict,
    across_blocks,
    bending,
    fitted,
    loosely,
)
from conformance._casts.narrowing import significands
from conformance._core.case import Array
from conformance._core.text import runs_text


def candidates(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    yield from _fixed(trial.kind)
    yield from _skipped_lanes(trial, verdict)
    if trial.length % trial.kind.block:
        yield from _paddings()


@cache
def _fixed(kind: Kind) -> tuple[Fault, ...]:
    return (*_amaxes(kind), *_nonfinite(kind), *(_dtype_ends(kind) if kind.is_mx else ()))


def _of_lanes(amax: Array, run: Run, lanes: Array) -> Array:
    return np.asarray(np.abs(np.delete(run["input"], lanes, axis=-1)).max(axis=-1, keepdims=True))


def _of_one_sign(amax: Array, run: Run, lanes: Array, sign: int) -> Array:
    return np.asarray(np.maximum(_of_lanes(amax, run, lanes), (sign * run["input"][..., lanes]).max(-1, keepdims=True)))


def _amaxes(kind: Kind) -> Iterator[Fault]:
    def narrowed(amax: Array, run: Run, dtype: str, guarded: bool) -> Array:
        stored = through(amax, dtype)
        return np.where(np.isinf(stored) & guarded, amax, stored)

    for dtype in ("bfloat16", "float16"):
        for guarded in (True, False):
            summary = f"The largest magnitude is rounded to {dtype} before the scale is chosen."
            yield bending("amax-rounded", summary, amax=partial(narrowed, dtype=dtype, guarded=guarded))
    summary = "The largest magnitude is truncated to bfloat16 before the scale is chosen."
    yield bending("amax-rounded", summary, amax=lambda amax, _: rounded(amax, 7, -126, np.trunc))

    def signed(run: Run) -> Array:
        return np.asarray(run["input"].max(axis=-1, keepdims=True))

    summary = "The scale comes from the largest value, not the largest magnitude: negative elements do not count."
    yield bending("amax-without-abs", summary, amax=lambda _, run: np.abs(signed(run)))
    yield bending("amax-without-abs", summary, amax=lambda _, run: np.maximum(signed(run), 0))
    for epsilon in (1e-4, 1e-5, 1e-6, 1e-7, 1e-8, 1e-9, 1e-10, 1e-12, 1e-20, 1e-30, 2.0**-23, 2.0**-126):
        for words, combine in (("has {:g} added to it", np.add), ("is raised to at least {:g}", np.maximum)):
            bend = partial(lambda amax, _, f, by: f(amax, np.float32(by)), f=combine, by=epsilon)
            yield fitted(bending("amax-epsilon", f"The largest magnitude {words.format(epsilon)}.", amax=bend))

    def shared(amax: Array, run: Run, blocks: int) -> Array:
        groups = in_blocks(amax[..., 0], blocks).max(axis=-1)
        return np.asarray(groups.repeat(blocks, axis=1)[:, : amax.shape[1], None])

    spans: list[tuple[str, Bend]] = [(f"{n * kind.block} elements", partial(shared, blocks=n)) for n in (2, 4)]
    spans += [
        (words, partial(lambda amax, _, axis: np.broadcast_to(amax.max(axis, keepdims=True), amax.shape), axis=axis))
        for words, axis in (("the whole row", 1), ("all the rows", 0), ("the whole tensor", None))
    ]
    for words, span in spans:
        yield across_blocks(bending("amax-wrong-block", f"The largest magnitude is taken over {words}.", amax=span))


def _nonfinite(kind: Kind) -> Iterator[Fault]:
    def skipping(amax: Array, run: Run, skipped: Callable[[Array], Array]) -> Array:
        x = run["input"]
        return np.where(skipped(amax), np.abs(x).max(axis=-1, keepdims=True, where=~skipped(x), initial=0), amax)

    summary = "A block that holds NaN gets a finite scale: the largest magnitude skips NaN."
    yield bending("nan-lost", summary, amax=partial(skipping, skipped=np.isnan))

    def scale(trial: Trial) -> Array:
        return values_of(kind.scale)[trial.scales]

    def holds(test: Callable[[Array], Array]) -> Callable[[Trial], Array]:
        return lambda trial: np.asarray(test(trial.given).any(axis=-1, keepdims=True))

    summary = "A block that holds NaN gets a finite scale."
    yield loosely("nan-lost", summary, holds(np.isnan), lambda trial: ~np.isnan(scale(trial)), "scale", "codes")

    def is_small(trial: Trial) -> Array:
        returned = values_of(kind.element)[trial.actual] * kind.unit * scale(trial) * np.sign(trial.given)
        top = kind.max * (kind.scale.max if kind.is_nvfp4 else 2.0 ** (kind.scale.emax - kind.emax))
        return np.asarray(
            (np.isinf(trial.given) & ~(returned >= top)).any(axis=-1, keepdims=True) & ~np.isnan(scale(trial))
        )

    def only_inf(trial: Trial) -> Array:
        return np.asarray(holds(np.isinf)(trial) & ~holds(np.isnan)(trial))

    summary = "Inf comes out small: its block gets neither the NaN scale nor a top scale with a saturated element."
    yield loosely("inf-lost", summary, only_inf, is_small, "scale", "codes")


def _dtype_ends(kind: Kind) -> Iterator[Fault]:
    def amax(trial: Trial) -> Array:
        return np.asarray(np.abs(trial.given).max(axis=-1, keepdims=True))

    def in_top_binade(trial: Trial) -> Array:
        return np.asarray(np.isfinite(amax(trial)) & (amax(trial) > largest(trial.dtype) * 0.75))

    def is_far_off(trial: Trial) -> Array:
        return np.asarray(np.abs(trial.scales - significands(kind, amax(trial))[1] - 0.5) > 1)

    summary = (
        "A block near the top of the input dtype gets a scale that is far off, as when its rounded amax overflows."
    )
    yield loosely("amax-overflows", summary, in_top_binade, is_far_off, "scale", "codes")

    def is_subnormal(trial: Trial) -> Array:
        return np.asarray((amax(trial) > 0) & (amax(trial) < 2.0**-14) & (trial.dtype == np.float16))

    def is_not_floor(trial: Trial) -> Array:
        return np.asarray(trial.scales != significands(kind, amax(trial))[1])

    summary = "A block whose largest magnitude is a float16 subnormal gets the wrong scale."
    yield loosely("subnormal-misread", summary, is_subnormal, is_not_floor, "scale", "codes")


def _skipped_lanes(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    kind, wrong = trial.kind, verdict.wrong_scales[..., 0]
    magnitudes, actual, right = np.abs(trial.given[wrong]), trial.scales[wrong][:, 0], verdict.scales[wrong][:, 0]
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
            summary = f"The largest magnitude leaves out lane{'s' * (len(skipped) > 1)} {runs_text(skipped)}."
            yield fitted(bending("amax-lane-skipped", summary, amax=partial(_of_lanes, lanes=skipped)))
            for sign, words in ((1, "negative"), (-1, "positive")):
                bend = partial(_of_one_sign, lanes=skipped, sign=sign)
                yield fitted(bending("amax-lane-skipped", f"{summary[:-1]}, where {words}.", amax=bend))


def _paddings() -> Iterator[Fault]:
    def raised(amax: Array, run: Run, pad: Callable[[Run], Array | float]) -> Array:
        result = amax.copy()
        if run.trial.length % run.kind.block:
            result[:, -1, 0] = np.maximum(amax[:, -1, 0], pad(run))
        return result

    def next_row(run: Run) -> Array:
        flat, length = np.abs(run.trial.matrix(run["input"])).ravel(), run.trial.length
        after = np.arange(1, len(run["input"]) + 1)[:, None] * length + np.arange(-length % run.kind.block)
        return np.asarray(np.append(flat, 0)[np.minimum(after, flat.size)].max(axis=1))

    summary = "The largest magnitude of a short last block takes in {}."
    for words, pad in (
        ("padding of 1", lambda run: 1.0),
        ("padding of Inf or NaN", lambda run: np.nan),
        ("the start of the next row", next_row),
    ):
        yield across_blocks(bending("amax-includes-padding", summary.format(words), amax=partial(raised, pad=pad)))

    def too_large(scales: Array, run: Run) -> Array:
        result = scales.copy()
        if run.trial.length % run.kind.block:
            result[:, -1] = np.maximum(scales[:, -1], run.trial.scales[:, -1])
        return result

    summary = "The scale of a short last block is too large, and the elements follow it: padding is inside amax."
    yield replace(bending("amax-includes-padding", summary, scale=too_large), local=False, loose=True)
