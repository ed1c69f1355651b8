"""Ways to go wrong between a scaled value and its code."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

import mxref
from conformance._core.bug import Bend, Bug, bending, fitted, late, stored_in
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.kind import Kind
from conformance._core.numbers import (
    FLOAT32_NORMAL,
    flushed,
    grid_of,
    half_away,
    least_normal,
    rounded,
    values_of,
)
from conformance._core.text import number_text
from conformance._stages.cast.clamping import low_clamps
from conformance._stages.cast.trial import CastSteps, Comparison, Trial, loosely, quotients
from conformance._stages.quantize.model import encoded

_MOST_THRESHOLDS = 3


def observed(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    codes_only = comparison.wrong & ~comparison.wrong_scales
    if codes_only.any():
        for fit in (_low_clamp, _moved_thresholds, _single_ties, _wrong_codes):
            yield from fit(trial, comparison, codes_only)


@cache
def fixed(kind: Kind) -> tuple[Bug, ...]:
    return (
        *_modes(),
        *_ranges(kind),
        *_flushes(kind),
        *map(late, (*_carries(kind), *_subnormals(kind))),
        *_narrowings(kind),
        *_nonfinite(kind),
        *_other_elements(kind),
    )


def _recoding(recode: Callable[[Array, CastSteps], Array]) -> Bend:
    """Change the codes that `recode` makes differently from the quotient, and leave other bugs' work alone."""

    def bend(codes: Array, steps: CastSteps) -> Array:
        made = recode(steps["quotient"], steps)
        return np.where(made != encoded(steps, steps["quotient"]), made, codes)

    return bend


def _mode(rounding: str) -> Callable[[Array, CastSteps], Array]:
    return lambda q, steps: encoded(steps, q, rounding)


def _by_sign(negative: str, positive: str) -> Callable[[Array, CastSteps], Array]:
    return lambda q, steps: np.where(q < 0, encoded(steps, q, negative), encoded(steps, q, positive))


def _to_odd(q: Array, steps: CastSteps) -> Array:
    away, inward = encoded(steps, q, "nearest_away"), encoded(steps, q, "nearest_toward_zero")
    return np.where(away & 1, away, inward)


def _on_grid(q: Array, steps: CastSteps, to_integer: Callable[[Array], Array]) -> Array:
    element = steps.kind.element
    return rounded(q, element.fraction_bits, element.emin, to_integer)


def _add_half(q: Array, steps: CastSteps) -> Array:
    return encoded(
        steps, _on_grid(q.astype(np.float32), steps, lambda units: np.trunc(units + np.copysign(0.5, units)))
    )


def _modes() -> Iterator[Bug]:
    for slug, summary, recode in (
        ("ties-away", "Ties round away from zero.", _mode("nearest_away")),
        ("ties-toward-zero", "Ties round toward zero.", _mode("nearest_toward_zero")),
        ("ties-up", "Ties round up, toward +Inf.", _by_sign("nearest_toward_zero", "nearest_away")),
        ("ties-down", "Ties round down, toward -Inf.", _by_sign("nearest_away", "nearest_toward_zero")),
        ("ties-to-odd", "Ties round to the odd code.", _to_odd),
        ("ties-away", "Ties round away from zero: it adds a half in float32 and truncates.", _add_half),
        ("truncation", "Elements are truncated toward zero, not rounded.", _mode("toward_zero")),
        ("directed-rounding", "Elements round up, toward +Inf.", _mode("up")),
        ("directed-rounding", "Elements round down, toward -Inf.", _mode("down")),
        ("directed-rounding", "Elements round away from zero.", _mode("away")),
    ):
        yield bending(slug, summary, codes=_recoding(recode))


def _carries(kind: Kind) -> Iterator[Bug]:
    element = kind.element
    if element.is_integer or not element.has_zero:
        return
    mantissa = np.uint8((1 << element.mantissa_bits) - 1)

    def losing(instead: Callable[[Array], Array], subnormals_too: bool) -> Bend:
        def bend(codes: Array, steps: CastSteps) -> Array:
            q = np.abs(steps["quotient"])
            below = encoded(steps, steps["quotient"], "toward_zero") | mantissa
            # In the top binade the clamp may come before the rounding or after it.
            at_top = (q > element.max) & (steps.trial.actual == instead(below))
            carried = (codes == below + 1) & ((below & ~np.uint8(kind.sign_bit) > mantissa) | subnormals_too)
            return np.where(carried | at_top & (q < 2.0 ** (element.emax + 1)), instead(below), codes)

        return bend

    for what, instead in (
        ("wraps to zero and the exponent stays", lambda below: below & ~mantissa),
        ("is ORed into the exponent, not added", lambda below: below & ~mantissa | mantissa + 1),
        ("stays at its largest value", lambda below: below),
    ):
        for subnormals_too in (True, False):
            summary = f"The carry out of the mantissa is lost: a mantissa that overflows {what}."
            yield bending("carry-lost", summary, codes=losing(instead, subnormals_too))


def _subnormals(kind: Kind) -> Iterator[Bug]:
    element = kind.element
    if element.is_integer or not element.has_zero:
        return
    width = element.mantissa_bits

    def among_subnormals(recode: Callable[[Array, CastSteps], Array]) -> Bend:
        return lambda codes, steps: np.where(
            np.abs(steps["quotient"]) < 2.0**element.emin, recode(steps["quotient"], steps), codes
        )

    def shifted(q: Array, steps: CastSteps) -> Array:
        half, exponent = np.frexp(np.nan_to_num(np.abs(q), posinf=0))
        fraction = half_away(np.ldexp(np.maximum(2 * half - 1, 0), width)).astype(np.int64)
        shift = np.clip(element.emin + 1 - exponent, 0, 31)
        magnitude = np.where(q == 0, 0, fraction >> shift | 1 << width >> shift)
        return np.asarray(magnitude | np.signbit(q) * kind.sign_bit, np.uint8)

    for summary, recode in (
        ("Subnormal elements are truncated, not rounded.", _mode("toward_zero")),
        ("Among subnormal elements, ties round away from zero.", _mode("nearest_away")),
        ("A subnormal element is rounded as if it were normal, and then shifted down with truncation.", shifted),
    ):
        yield bending("subnormal-rounding", summary, codes=among_subnormals(recode))


def _narrowings(kind: Kind) -> Iterator[Bug]:
    element = kind.element
    for dtype in ("bfloat16", "float16"):
        store = stored_in(dtype)
        yield bending("double-rounding", f"The value is rounded to {dtype} and then to {element.name}.", quotient=store)
        if kind.format:
            yield bending("narrow-intermediate", f"The input is converted to {dtype} first.", input=store)
    for bits in range(element.fraction_bits + 1, 24):
        for emin in (-126, element.emin):
            place = f"{bits} fraction bits of the element's own exponent" if emin > -126 else f"{bits} fraction bits"
            cut = partial(_shortened, bits=bits, emin=emin, to_integer=np.trunc)
            if bits < 23 or emin == element.emin:
                yield bending("sticky-bits-lost", f"Rounding sees only {place}: lower bits are dropped.", quotient=cut)
            if bits <= element.fraction_bits + 3 or bits in (10, 15):
                for to_integer in (np.rint, half_away):
                    step = partial(_shortened, bits=bits, emin=emin, to_integer=to_integer)
                    yield bending("double-rounding", f"The value is rounded to {place}, and then again.", quotient=step)
    cut = partial(_shortened, bits=7, emin=-126, to_integer=np.trunc)
    yield bending("sticky-bits-lost", "Only the top 16 bits of a float32 input are read.", input=cut)


def _shortened(values: Array, steps: CastSteps, bits: int, emin: int, to_integer: Callable[[Array], Array]) -> Array:
    return rounded(values, bits, emin, to_integer)


def _flushes(kind: Kind) -> Iterator[Bug]:
    element = kind.element
    if not element.is_integer and element.has_zero:
        normal, exponent = 2.0**element.emin, np.uint8((1 << element.bits - 1) - (1 << element.mantissa_bits))

        def after(codes: Array, steps: CastSteps) -> Array:
            return np.where(codes & exponent, codes, codes & np.uint8(kind.sign_bit if kind.has_negative_zero else 0))

        def to_normal(q: Array, steps: CastSteps) -> Array:
            return np.where(np.abs(q) < normal, np.rint(q / normal) * normal, q)

        slug = "subnormals-flushed"
        yield late(bending(slug, "Subnormal elements become zero.", codes=after))
        yield bending(
            slug, "Values below the least normal element become zero.", quotient=lambda q, _: flushed(q, normal)
        )
        yield bending(slug, "Subnormal elements are never made: values round to zero or a normal.", quotient=to_normal)
        summary = "Values below the least subnormal element become zero, even those that round up to it."
        yield bending(slug, summary, quotient=lambda q, _: flushed(q, element.least))
    summary = "Subnormal inputs are read as zero."
    yield bending("input-flushed", summary, input=lambda x, _: flushed(x, FLOAT32_NORMAL))
    yield bending("input-flushed", summary, input=lambda x, steps: flushed(x, least_normal(steps.dtype)))
    if kind.format:

        def unless_subnormal(q: Array, steps: CastSteps) -> Array:
            return np.where(np.abs(steps["input"]) < FLOAT32_NORMAL, np.copysign(0, q), q)

        yield bending(
            "input-flushed", "Subnormal inputs are read as zero when they are scaled.", quotient=unless_subnormal
        )


def _ranges(kind: Kind) -> Iterator[Bug]:
    element, slug = kind.element, "saturation-missing"
    if kind.format and element.nan_code is not None:
        becomes = "Inf" if element.nonfinite == "ieee" else "NaN"
        summary = f"There is no clamp before the cast: values past {number_text(element.max)} become {becomes}."
        yield Bug(cause(slug, summary), choices={"saturate": False})

    def beyond(trial: Trial) -> Array:
        q = quotients(trial, trial.scales)
        is_below = (q < 0) & element.is_integer & (not element.signed)
        return np.asarray(((np.abs(q) > element.max) | is_below) & np.isfinite(trial.given))

    def unsaturated(trial: Trial) -> Array:
        returned = values_of(element)[trial.actual] * np.sign(trial.given)
        return np.asarray(
            (beyond(trial) & (returned < np.where(trial.given < 0, element.signed, 1) * element.max)).any()
        )

    summary = f"Values past {number_text(element.max)} do not saturate: the code wraps round or overflows."
    yield loosely(slug, summary, beyond, unsaturated, "codes")
    if element.bits < 8 and not kind.is_packed:
        spare = np.uint8(0xFF << element.bits & 0xFF)
        summary = f"The codes are right, but bits above the low {element.bits} are set."
        bend: Bend = lambda codes, steps: codes | steps.trial.actual & spare  # noqa: E731
        yield replace(bending("spare-bits-set", summary, placed=bend), loose=True)


def _nonfinite(kind: Kind) -> Iterator[Bug]:
    if kind.format:
        return
    values = values_of(kind.element)
    yield loosely(
        "nan-lost",
        "NaN comes out as a number.",
        lambda trial: np.isnan(trial.given),
        lambda trial: ~np.isnan(values[trial.actual]),
        "codes",
    )
    yield loosely(
        "subnormal-misread",
        "Subnormal inputs come out far too large.",
        lambda trial: (trial.given != 0) & (np.abs(trial.given) < least_normal(trial.dtype)),
        lambda trial: np.abs(values[trial.actual]) > 4 * np.abs(trial.given),
        "codes",
    )
    yield loosely(
        "inf-lost",
        "Inf comes out small, or with the wrong sign.",
        lambda trial: np.isinf(trial.given),
        lambda trial: values[trial.actual] * np.sign(trial.given) < kind.element.max,
        "codes",
    )


def _other_elements(kind: Kind) -> Iterator[Bug]:
    element = kind.element

    def encoding(other: str) -> Bend:
        def bend(codes: Array, steps: CastSteps) -> Array:
            q = steps["quotient"].astype(np.float32)
            return mxref.encode(q if element.nan_code else np.nan_to_num(q), other, saturate=steps.choices.saturate)

        return bend

    twins: dict[str, tuple[str, ...]] = {
        "e4m3": ("e5m2", "e4m3fnuz"),
        "e5m2": ("e4m3", "e5m2fnuz"),
        "e2m3": ("e3m2",),
        "e3m2": ("e2m3",),
    }
    twins |= {"e4m3fnuz": ("e4m3",), "e5m2fnuz": ("e5m2",)}
    for other in twins.get(element.name, ()):
        bug = bending("wrong-element", f"The codes are {other}, not {element.name}.", codes=encoding(other))
        yield bug
        yield replace(bug, choices={"saturate": False}) if element.nan_code else bug
        if kind.has_wide_scales:
            tops = (mxref.get_element(other).max, *([224.0] if other == "e4m3fnuz" else []))
            yield from (replace(bug, choices={"scale_to": top}) for top in tops)
    if element.is_integer and element.signed:
        half = np.uint8(1 << element.bits - 1)
        summary = f"The codes are the values plus {half}, not two's complement."
        yield bending("wrong-element", summary, placed=lambda codes, _: codes ^ half)
        summary = "The codes are a sign and a magnitude, not two's complement."
        yield bending("wrong-element", summary, placed=lambda c, _: np.where(c & half, -c & (half - 1) | half, c))


def _single_ties(trial: Trial, comparison: Comparison, wrong: Array) -> Iterator[Bug]:
    ties = np.unique(quotients(trial, comparison.scales)[wrong].astype(np.float32))
    if len(ties) > _MOST_THRESHOLDS:
        return

    def recode(q: Array, steps: CastSteps, rounding: str) -> Array:
        return np.where(np.isin(q, ties), encoded(steps, q, rounding), encoded(steps, q))

    for slug, words, rounding in (
        ("ties-away", "away from", "nearest_away"),
        ("ties-toward-zero", "toward", "nearest_toward_zero"),
    ):
        summary = f"Ties round {words} zero, but only at {' and '.join(map(number_text, ties))}."
        yield fitted(bending(slug, summary, codes=_recoding(partial(recode, rounding=rounding))))


def _wrong_codes(trial: Trial, comparison: Comparison, wrong: Array) -> Iterator[Bug]:
    """A table with a wrong entry."""
    table, right, got = np.arange(256, dtype=np.uint8), comparison.values[wrong], trial.actual[wrong]
    table[right] = got
    changed = np.unique(right)
    is_number = np.isfinite(values_of(trial.kind.element)[changed]).all()
    if len(changed) <= _MOST_THRESHOLDS and is_number and np.array_equal(table[right], got):
        listed = ", ".join(f"{code:#04x} comes out as {table[code]:#04x}" for code in changed)
        yield fitted(bending("wrong-code", f"Code {listed}.", codes=lambda codes, _: table[codes]))


def _low_clamp(trial: Trial, comparison: Comparison, wrong: Array) -> Iterator[Bug]:
    return low_clamps(trial.kind.element, values_of(trial.kind.element)[trial.actual[wrong]], "quotient")


def _moved_thresholds(trial: Trial, comparison: Comparison, wrong: Array) -> Iterator[Bug]:
    """A chain of comparisons with a wrong constant: the wrong values fill a range beside a midpoint."""
    grid, table = grid_of(trial.kind.element)[:-1], values_of(trial.kind.element)
    q, got = np.abs(quotients(trial, comparison.scales)[wrong]).astype(np.float32), np.abs(table[trial.actual[wrong]])
    lower = np.clip(np.searchsorted(grid, q, side="right") - 1, 0, len(grid) - 2)
    intervals = np.unique(lower)
    if len(intervals) > _MOST_THRESHOLDS:
        return
    for index in intervals:
        low, high, here = grid[index], grid[index + 1], lower == index
        if (got[here] == high).all():
            start, stop, value = q[here].min(), (low + high) / 2, high
        elif (got[here] == low).all():
            start, stop, value = (low + high) / 2, q[here].max(), low
        else:
            continue
        if low < start < stop < high:
            summary = (
                f"The code changes from {number_text(low)} to {number_text(high)} near "
                f"{start if value == high else stop:.4g}, not halfway between them."
            )
            yield fitted(
                bending("threshold-misplaced", summary, quotient=partial(_pulled, span=(start, stop), to=value))
            )


def _pulled(q: Array, steps: CastSteps, span: tuple[float, float], to: float) -> Array:
    return np.where((np.abs(q) >= span[0]) & (np.abs(q) <= span[1]), np.copysign(to, q), q).astype(q.dtype)
