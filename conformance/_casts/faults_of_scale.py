"""Ways for a quantizer to go wrong in choosing a block's scale, or in dividing by it."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

import mxref
from conformance._case import Array
from conformance._casts import nvfp4
from conformance._casts.dialects import best_threshold, bumps_of, named_thresholds, rule_text
from conformance._casts.kinds import Kind, flushed, in_blocks, largest, rounded, through, values_of
from conformance._casts.model import (
    Bend,
    Dialect,
    Fault,
    Run,
    Trial,
    Verdict,
    across_blocks,
    bending,
    commonest,
    fitted,
    loosely,
)
from conformance._casts.narrowing import significands
from conformance._evidence import number_text, runs_text

_FLOAT32_NORMAL = 2.0**-126
# A float32 logarithm of a number near 2^±127 cannot tell significands this close apart.
_LOG2_BLUR = 2.0**-15


def candidates(trial: Trial, verdict: Verdict, dialect: Dialect, declared: bool) -> Iterator[Fault]:
    kind = trial.kind
    if not kind.format:
        return
    if verdict.wrong_scales.any():
        if kind.is_mx:
            yield from _rules(trial, dialect, declared)
        yield from _fixed_choices(kind)
        yield from _fitted_choices(trial, verdict)
    yield from _fixed_uses(kind)
    yield from _misread_bytes(trial, verdict)


@cache
def _fixed_choices(kind: Kind) -> tuple[Fault, ...]:
    return (
        *((*_exponents(kind), *_dtype_ends(kind)) if kind.is_mx else _e4m3_scales(kind)),
        *_amaxes(kind),
        *_nonfinite(kind),
    )


# The rule


def _by_threshold(exponent: Array, run: Run, threshold: float, offset: int = 0) -> Array:
    f, floor = significands(run.kind, run["amax"])
    return np.asarray(floor + (f >= threshold) + offset)


def _either_neighbour(exponent: Array, run: Run, within: float) -> Array:
    """The subject's own scale, where that is one step off and the largest magnitude is `within` a threshold."""
    f, floor = significands(run.kind, run["amax"])
    threshold, actual = run.dialect.threshold, run.trial.scales.astype(np.int64)
    if within >= 1:
        return np.where((actual == floor) | ((actual == floor + 1) & (f > 1)), actual, exponent)
    distance = np.minimum(np.abs(f - threshold), np.abs(2 * f - threshold))
    distance = np.minimum(distance, np.abs(f / 2 - threshold))
    return np.where((distance < within) & (np.abs(actual - exponent) == 1), actual, exponent)


def _rules(trial: Trial, dialect: Dialect, declared: bool) -> Iterator[Fault]:
    kind = trial.kind
    slug, source = ("scale-rule", "it declares") if declared else ("scale-rule-mixed", "other blocks follow")
    usual = rule_text(kind, dialect.threshold)
    f, bumps = bumps_of([trial])
    offset = commonest(bumps[f == f.min()]) if f.size else None
    thresholds = list(named_thresholds(kind))
    if not offset:
        for threshold in thresholds:
            summary = f"Scales follow the rule {rule_text(kind, threshold)}, and {source} {usual}."
            fault = bending(slug, summary, exponent=partial(_by_threshold, threshold=threshold))
            yield replace(fault, answer={"threshold": threshold})
        for step, side in ((1, "above"), (-1, "below")):
            bend = partial(_by_threshold, threshold=dialect.threshold, offset=step)
            yield bending("scale-offset", f"The scale is 1 {side} the byte that {usual} gives.", exponent=bend)
    if offset is not None:
        own = best_threshold(f, bumps > offset)[1]
        for threshold in (dialect.threshold, *thresholds, own) if offset else (own,):
            bend, rule = partial(_by_threshold, threshold=threshold, offset=offset), rule_text(kind, threshold)
            if offset:
                hint = " That is emax left out." * (offset == kind.emax) + " That is emax taken twice." * (
                    offset == -kind.emax
                )
                summary = (
                    f"The scale is {abs(offset)} {'above' if offset > 0 else 'below'} the byte that {rule} gives.{hint}"
                )
                yield replace(bending("scale-offset", summary, exponent=bend), fitted=threshold not in thresholds)
            else:
                yield fitted(bending(slug, f"The scale doubles from a {rule}, and {source} {usual}.", exponent=bend))
    summary = "The scale is one step off beside its threshold, as when an exponent comes from a float32 logarithm."
    yield replace(
        bending("scale-float-log2", summary, exponent=partial(_either_neighbour, within=_LOG2_BLUR)), loose=True
    )
    summary = f"Some blocks take the scale that {usual} gives and others its neighbour, by no one threshold."
    yield replace(bending(slug, summary, exponent=partial(_either_neighbour, within=1)), loose=True)


def _exponents(kind: Kind) -> Iterator[Fault]:
    def by_log2(exponent: Array, run: Run, over: float, whole: Callable[[Array], Array], less: int) -> Array:
        ratio = run["amax"] / np.float32(over)
        logarithm = whole(np.log2(ratio.astype(np.float64)).astype(np.float32))
        return np.where(np.isfinite(logarithm), logarithm - less + kind.scale.bias, exponent).astype(np.int64)

    top = number_text(kind.max)
    for formula, bend in (
        ("floor(log2(amax))", partial(by_log2, over=1, whole=np.floor, less=kind.emax)),
        ("ceil(log2(amax))", partial(by_log2, over=1, whole=np.ceil, less=kind.emax)),
        (f"ceil(log2(amax / {top}))", partial(by_log2, over=kind.max, whole=np.ceil, less=0)),
        (f"floor(log2(amax / 2^{kind.emax}))", partial(by_log2, over=2.0**kind.emax, whole=np.floor, less=0)),
    ):
        summary = f"The exponent is {formula} in float32, whose rounding puts the scale one step off near a threshold."
        yield bending("scale-float-log2", summary, exponent=bend)
    summary = f"The scale is floor(log2(amax / {top})), which is one too small for most blocks, so that they saturate."
    for ratio in (
        partial(_by_threshold, threshold=kind.max / 2.0**kind.emax, offset=-1),
        partial(by_log2, over=kind.max, whole=np.floor, less=0),
    ):
        yield bending("scale-floor-of-ratio", summary, exponent=ratio)

    def by_bits(exponent: Array, run: Run) -> Array:
        ratio = run["amax"] / np.float32(kind.max)
        return np.where((ratio > 0) & (ratio < _FLOAT32_NORMAL), 1, exponent)

    summary = f"The scale never goes below byte 1: amax / {top} is rounded up on its float32 bits, even when subnormal."
    yield bending("scale-clamped", summary, exponent=by_bits)

    def outside(run: Run) -> Array:
        return np.asarray(((run["exponent"] < 0) | (run["exponent"] > 254)) & np.isfinite(run["amax"]))

    def wrapped(scales: Array, run: Run) -> Array:
        return np.where(outside(run), run["exponent"] & 0xFF, scales).astype(np.uint8)

    summary = "A scale beyond the range wraps round modulo 256, where it should clamp."
    yield bending("scale-wraps", summary, scale=wrapped)
    # What the elements become under a scale that is not stored is beside the point.
    yield bending(
        "scale-wraps", summary, scale=wrapped, codes=lambda c, run: np.where(outside(run), run.trial.actual, c)
    )


def _e4m3_scales(kind: Kind) -> Iterator[Fault]:
    def rounding(wanted: Array, run: Run, mode: str) -> Array:
        return values_of(kind.scale)[mxref.encode(wanted, kind.scale, rounding=mode)]

    for mode, words in (
        ("toward_zero", "are truncated to e4m3"),
        ("away", "are rounded up to e4m3"),
        ("nearest_away", "round to e4m3 with ties away from zero"),
        ("nearest_toward_zero", "round to e4m3 with ties toward zero"),
    ):
        yield bending("scale-rounding", f"Block scales {words}.", wanted=partial(rounding, mode=mode))
    summary = "A block scale past 448 becomes NaN: there is no clamp before the cast to e4m3."
    yield bending("scale-rounding", summary, wanted=lambda wanted, _: np.where(wanted > 464, np.nan, wanted))
    yield bending(
        "scale-rounding", "Subnormal block scales become zero.", wanted=lambda wanted, _: flushed(wanted, 2.0**-6)
    )
    for dtype in ("bfloat16", "float16"):
        summary = f"A block scale is rounded to {dtype} and then to e4m3."
        yield bending("scale-rounding", summary, wanted=partial(_through, dtype=dtype))
        summary = f"A block's largest magnitude over 6 is rounded to {dtype} before the tensor scale is applied."
        yield bending("narrow-intermediate", summary, wanted=partial(_narrow_sixth, dtype=dtype))
    for top in (4, 8, 3, 12, 1):
        summary = f"A block scale takes the largest magnitude to {top}, not to 6."
        yield bending(
            "scale-offset", summary, amax=partial(lambda a, _, top: a * np.float32(6) / np.float32(top), top=top)
        )


def _narrow_sixth(wanted: Array, run: Run, dtype: str) -> Array:
    return np.asarray(through(run["amax"] / np.float32(6), dtype) * nvfp4.factors(run.trial).G)


def _through(values: Array, run: Run, dtype: str) -> Array:
    return through(values, dtype)


# The largest magnitude


def _of_lanes(amax: Array, run: Run, lanes: Array) -> Array:
    return np.asarray(np.abs(np.delete(run["input"], lanes, axis=-1)).max(axis=-1, keepdims=True))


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


def _fitted_choices(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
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

    for side, limit, clamp in (
        ("below", commonest(actual[actual > right]), np.maximum),
        ("above", commonest(actual[actual < right]), np.minimum),
    ):
        if limit is not None and limit <= kind.scale.max_code:
            summary = f"The scale never goes {side} byte {limit}."
            bend = partial(_clamped, clamp=clamp, limit=limit)
            yield fitted(bending("scale-clamped", summary, scale=bend))
            yield fitted(
                bending("scale-clamped", f"{summary[:-1]}, though the elements assume that it does.", stored=bend)
            )

    shift = commonest(actual.astype(np.int64) - right) or 0
    if abs(shift) <= 16 or (kind.is_mx and abs(shift) in (127, 128)):
        summary = f"The elements are right, but the stored scale byte is off by {shift:+}."
        yield fitted(bending("scale-bias", summary, stored=partial(_shifted, by=shift)))
    if trial.length % kind.block:
        yield from _paddings(trial)


def _clamped(scales: Array, run: Run, clamp: Callable[..., Array], limit: int) -> Array:
    return np.where(np.isfinite(run["amax"]) & (run["amax"] > 0), clamp(scales, np.uint8(limit)), scales)


def _shifted(scales: Array, run: Run, by: int) -> Array:
    moved, actual = scales.astype(np.int64) + by, run.trial.scales
    # At the ends of the range the byte may clamp or wrap, and NaN and empty blocks may be set apart.
    top = run.kind.scale.max_code
    is_end = (np.minimum(moved, scales) <= 0) | (np.maximum(moved, scales) >= top) | (run["amax"] == 0)
    plausible = (actual == scales) | (actual == np.clip(moved, 0, top)) | (actual == np.clip(moved, 0, top + 1))
    return np.where(is_end & plausible, actual, moved & 0xFF).astype(np.uint8)


def _paddings(trial: Trial) -> Iterator[Fault]:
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


# Dividing by the scale


@cache
def _fixed_uses(kind: Kind) -> tuple[Fault, ...]:
    return (*(_mx_uses(kind) if kind.is_mx else _nvfp4_uses()), *_common_uses(kind))


def _common_uses(kind: Kind) -> Iterator[Fault]:
    for power in dict.fromkeys((1, -1, 2, -2, kind.emax, -kind.emax, 6, -6)):
        summary = f"Elements are divided by {number_text(2.0**power)} times the scale that is stored."
        yield bending("scale-misapplied", summary, divisor=partial(lambda d, _, by: d * by, by=2.0**power))
    yield bending("scale-misapplied", "Elements are not divided by their scale.", divisor=lambda d, _: d * 0 + 1)
    yield bending(
        "scale-misapplied", "Elements are multiplied by their scale, not divided.", divisor=lambda d, _: 1 / d
    )
    unrounded = "wanted" if kind.is_nvfp4 else "amax"
    summary = "Elements are divided by the scale as it was before rounding, not by the one that is stored."
    yield bending(
        "scale-unrounded", summary, divisor=lambda _, run: run[unrounded] / np.float64(1 if kind.is_nvfp4 else kind.max)
    )

    def is_empty(trial: Trial) -> Array:
        return np.asarray(~trial.given.any(axis=-1, keepdims=True))

    def not_zeros(trial: Trial) -> Array:
        values = values_of(kind.element)[trial.actual] * values_of(kind.scale)[trial.scales]
        return np.asarray(values.any(axis=-1, keepdims=True))

    summary = "An all-zero block comes out as NaN or as other numbers, as 0/0 would make it."
    yield loosely("zero-block-nan", summary, is_empty, not_zeros, "scale", "codes")


def _mx_uses(kind: Kind) -> Iterator[Fault]:
    def reading(value: float) -> Bend:
        return lambda divisor, run: np.where(run["scale"] == 0, value, divisor)

    yield bending("scale-zero-as-zero", "Under scale byte 0 the elements are divided by zero.", divisor=reading(0))
    yield bending("scale-zero-as-zero", "Under scale byte 0 the elements all become zero.", divisor=reading(np.inf))
    summary = "Under scale byte 0 the elements are divided by 2^-126, so they come out half as large."
    yield bending("scale-zero-misread", summary, divisor=reading(_FLOAT32_NORMAL))
    summary = "Under scale byte 254 the elements become zero: its reciprocal, 2^-127, is flushed."
    yield bending("scale-byte-misread", summary, divisor=lambda d, _: 1 / flushed(1 / d, _FLOAT32_NORMAL))
    for dtype in ("float16", "bfloat16"):
        yield bending("narrow-scale", f"The scale passes through {dtype}.", divisor=partial(_through, dtype=dtype))
        inverse = partial(lambda d, _, dtype: 1 / through(1 / d, dtype), dtype=dtype)
        yield bending("narrow-scale", f"The scale's reciprocal passes through {dtype}.", divisor=inverse)


def _nvfp4_uses() -> Iterator[Fault]:
    def dividing(step: Callable[[Array, Array, nvfp4.Factors], Array]) -> Bend:
        def bend(quotient: Array, run: Run) -> Array:
            x, s = run["input"], run["divisor"].astype(np.float32)
            return np.where((x == 0) | (s == 0), quotient, step(x, s, nvfp4.factors(run.trial)))

        return bend

    one = np.float32(1)
    summary = "Elements are multiplied by a rounded reciprocal of the scale, which moves values across ties."
    for step in (
        lambda x, s, f: x * (one / (s * f.g)),
        lambda x, s, f: x * (one / (s / f.G)),
        lambda x, s, f: x * (one / s) * f.G,
    ):
        yield bending("reciprocal", summary, quotient=dividing(step))
    for dtype in ("bfloat16", "float16"):
        narrow = partial(lambda x, s, f, dtype: x / through(s * f.g, dtype), dtype=dtype)
        yield bending("narrow-scale", f"Block scale × tensor scale passes through {dtype}.", quotient=dividing(narrow))
    summary = "The tensor scale is in the block scales but is left out when the elements are divided."
    yield bending("tensor-scale-ignored", summary, quotient=dividing(lambda x, s, f: x / s))
    summary = "The tensor scale is applied twice when the elements are divided."
    yield bending("tensor-scale-twice", summary, quotient=lambda q, run: q / nvfp4.factors(run.trial).g)
    summary = "Elements are multiplied by the tensor scale where they should be divided by it."
    yield bending("tensor-scale-inverted", summary, quotient=dividing(lambda x, s, f: x * f.g / s))


def _misread_bytes(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    kind, wrong = trial.kind, verdict.wrong & ~verdict.wrong_scales
    bytes_ = np.unique(verdict.scales[wrong.any(axis=-1)])
    for byte in bytes_.tolist() if len(bytes_) <= 3 else ():
        value = values_of(kind.scale)[byte]
        for misread in (2 * value, value / 2, 4 * value, value / 4, 1.0, 0.0, np.inf):
            slug = "scale-zero-misread" if kind.is_mx and byte == 0 else "scale-byte-misread"
            summary = (
                f"Under scale byte {byte} the elements are divided by {number_text(misread)}, not {number_text(value)}."
            )
            bend = partial(
                lambda d, run, byte, value: np.where(run["scale"] == byte, value, d), byte=byte, value=misread
            )
            yield fitted(bending(slug, summary, divisor=bend))
