"""Ways to go wrong between codes and their values."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np

import mxref
from conformance._core.bug import Bend, Bug, Steps, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import (
    BEYOND_FLOAT32,
    BFLOAT16,
    FLOAT16,
    FLOAT32_NORMAL,
    commonest,
    flushed,
    half_away,
    largest,
    rounded,
    through,
    values_of,
    widen,
)
from conformance._core.text import number_text
from conformance._stages.cast.clamping import low_clamps
from conformance._stages.cast.trial import CastSteps, Comparison, Trial, loosely
from conformance._stages.scalings import scaling_of
from conformance._stages.scalings.base import byte_as, zero_times_inf

_MOST_MISREAD = 4
_LEAST_RATIOS, _FACTOR_BLUR = 32, 2.0**-9
SCALES_IGNORED = bending("scale-misapplied", "The block scales are ignored.", factor=lambda s, _: np.ones_like(s))
_FLOAT16_SCALE = bending(
    "narrow-scale",
    "The scale is converted to float16, whose range it exceeds, before it is applied.",
    factor=stored_in("float16"),
)


@cache
def fixed(kind: Kind) -> tuple[Bug, ...]:
    return *(_scales(kind) if kind.scaled else ()), *_elements(kind), *_products()


def observed(trial: Trial, comparison: Comparison) -> Iterable[Bug]:
    return *_of_result(trial.kind), *_fitted(trial, comparison)


@cache
def _of_result(kind: Kind) -> tuple[Bug, ...]:
    narrow = [replace(_FLOAT16_SCALE, bends={**_FLOAT16_SCALE.bends, "result": zero_times_inf})] if kind.scaled else []
    return *scaling_of(kind).multiplying_bugs(), *narrow, *_nonfinite(kind)


def _table(kind: Kind, table: Array) -> Bend:
    """Read the codes for which `table` differs from the right values as it says."""
    differs = (table != kind.table) & ~(np.isnan(table) & np.isnan(kind.table))
    return lambda element, steps: np.where(differs[steps["code"]], table[steps["code"]], element)


def code_misread(kind: Kind, code: int, value: float) -> Bug:
    table = np.where(np.arange(len(kind.table)) == code, value, kind.table)
    read, right = (number_text(number / kind.unit) for number in (value, kind.table[code]))
    return fitted(
        bending("code-misread", f"Code {code:#04x} is read as {read}, not {right}.", element=_table(kind, table))
    )


def scale_misread(kind: Kind, byte: int, value: float) -> Bug:
    summary = f"Scale byte {byte} is read as {scale_text(value)}, not {scale_text(kind.scale_table[byte])}."
    return fitted(bending(scaling_of(kind).misread_slug(byte), summary, factor=byte_as(byte, value)))


def scale_text(value: float) -> str:
    fraction, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if fraction == 0.5 and abs(exponent) > 8 else number_text(value)


def _elements(kind: Kind) -> Iterator[Bug]:
    element = kind.element
    codes, right = np.arange(1 << element.bits), kind.table / kind.unit
    top = 1 << element.bits - 1
    signs = np.where(codes & top, -1.0, 1.0)

    def reading(slug: str, summary: str, where: Array | bool, values: Array | float) -> Bug:
        return bending(slug, summary, element=_table(kind, np.where(where, values, right) * kind.unit))

    if element.is_integer:
        yield reading("wrong-element", "The codes are read as unsigned.", True, codes)
        yield reading("wrong-element", "The codes are read as two's complement.", True, codes - 2 * (codes & top))
        yield reading("wrong-element", "The codes are read as sign and magnitude.", True, signs * (codes & top - 1))
        yield reading("wrong-element", f"The codes are read with an offset of {top}.", True, codes - top)
        return
    if not element.has_zero:
        yield reading("scale-zero-as-zero", "Byte 0 is read as zero, not 2^-127.", codes == 0, 0.0)
        yield reading("scale-zero-misread", "Byte 0 is read as 2^-126, not 2^-127.", codes == 0, FLOAT32_NORMAL)
        return
    field, fraction = np.divmod(codes & top - 1, 1 << element.mantissa_bits)
    as_normal = signs * np.ldexp(1 + fraction / (1 << element.mantissa_bits), field - element.bias)
    subnormal = (field == 0) & (fraction > 0)
    yield reading("subnormals-flushed", "Subnormal elements are read as zero.", subnormal, 0 * signs)
    for where, zero in ((subnormal, ""), (field == 0, ", and so is zero")):
        for factor in (1, 2):
            summary = f"Subnormal elements are read as normal ones, with the hidden bit set{zero}."
            yield reading("subnormal-misread", summary, where, factor * as_normal)
    yield reading("subnormal-misread", "Subnormal elements come out half as large.", subnormal, right / 2)
    yield reading("subnormal-misread", "Subnormal elements come out twice as large.", subnormal, right * 2)
    if element.nan_code is not None:
        example = number_text(as_normal[element.nan_code])
        yield reading(
            "nan-as-number", f"NaN codes are read as ordinary numbers, such as {example}.", np.isnan(right), as_normal
        )
    if element.nonfinite == "fnuz":
        yield reading("nan-as-number", "The NaN code is read as -0.", np.isnan(right), -0.0)
    if element.nonfinite == "ieee":
        summary = f"The Inf codes are read as ±{number_text(as_normal[element.max_code + 1])}."
        yield reading("inf-as-number", summary, np.isinf(right), as_normal)
        summary = "The Inf codes are read as the largest finite element."
        yield reading("inf-as-number", summary, np.isinf(right), signs * element.max)
    others = {name: values_of(other) for name, other in mxref.ALL_ELEMENTS.items() if other.bits == element.bits}
    others.pop(element.name, None)
    if element.name == "e4m3":
        others["e4m3 with Inf, as IEEE 754 would have it"] = (
            np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3).astype(np.float64)
        )
    for name, values in others.items():
        yield reading("wrong-element", f"The codes are read as {name}.", True, values[: len(codes)])


def _scales(kind: Kind) -> Iterator[Bug]:
    yield from scaling_of(kind).reading_bugs()
    yield SCALES_IGNORED
    yield bending("scale-misapplied", "Elements are divided by their scale, not multiplied.", factor=lambda s, _: 1 / s)
    yield bending("scale-misapplied", "The block scale is applied twice.", factor=lambda s, _: s * s)
    yield _FLOAT16_SCALE
    yield from _mantissas(kind)
    if kind.has_signed_scales:
        yield bending("scale-sign-lost", "A negative scale loses its sign.", factor=lambda s, _: np.abs(s))
        yield bending("scale-sign-lost", "A negative scale is taken for zero.", factor=lambda s, _: np.maximum(s, 0))
    summary = "The scale is clamped to the range of float16 before it is applied."
    yield bending("narrow-scale", summary, factor=lambda s, _: through(np.minimum(s, 65504), "float16"))


def _mantissas(kind: Kind) -> Iterator[Bug]:
    def keeping(bits: int, to_integer: Callable[[Array], Array]) -> Bend:
        return lambda factor, _: through(rounded(factor, bits, -126 if bits else -149, to_integer), "float32")

    def by_logarithm(to_integer: Callable[[Array], Array]) -> Bend:
        return lambda factor, _: through(np.exp2(to_integer(through(np.log2(factor), "float32"))), "float32")

    if not kind.scale.has_zero or kind.has_tensor_scale:
        return
    for words, how in (("down to a", np.floor), ("up to a", np.ceil), ("to the nearest", half_away)):
        summary = f"The scale loses its mantissa: it is rounded {words} power of two, as if it were e8m0."
        yield from (bending("scale-mantissa-lost", summary, factor=way) for way in (keeping(0, how), by_logarithm(how)))
    # A subnormal's exponent field is 0, and so is zero's. NaN's is that of Inf.
    summary = "The scale loses its mantissa: only its exponent field is kept."
    for least in (0.0, 2.0 ** (kind.scale.emin - 1)):
        yield bending("scale-mantissa-lost", summary, factor=partial(_exponent_only, least=least))
    if kind.scale.mantissa_bits > 7:
        yield bending("narrow-scale", "The scale is rounded to bfloat16.", factor=stored_in("bfloat16"))
        yield bending("narrow-scale", "The scale is truncated to bfloat16.", factor=keeping(7, np.trunc))
    if kind.has_wide_scales:
        summary = "The scale is rounded to the output dtype before it is applied."
        yield bending("narrow-scale", summary, factor=lambda factor, steps: through(factor, steps.dtype))
    if kind.scale.bits == 16:
        other = BFLOAT16 if kind.scale_dtype == FLOAT16 else FLOAT16
        summary = f"The bits of the scales are read as {other.name}, not {kind.scale.name}."
        yield bending("wrong-element", summary, factor=lambda _, steps: widen(steps["byte"].view(other)))


def _exponent_only(factor: Array, steps: Steps, least: float) -> Array:
    power = np.where(np.isnan(factor), np.inf, rounded(factor, 0, to_integer=np.trunc))
    return np.where(np.abs(power) < 2.0**steps.kind.scale.emin, least, power)


def _products() -> Iterator[Bug]:
    for dtype in ("float16", "bfloat16"):
        yield bending("narrow-intermediate", f"The values pass through {dtype}.", product=stored_in(dtype))
    summary = "Values that are subnormal in float32 become zero."
    yield bending("output-flushed", summary, product=lambda product, _: flushed(product, FLOAT32_NORMAL))


def _nonfinite(kind: Kind) -> Iterator[Bug]:
    values = values_of(kind.element)

    def not_nan(trial: Trial) -> Array:
        return np.asarray(~np.isnan(trial.actual))

    def has_nan_scale(trial: Trial) -> Array:
        return np.asarray(np.isnan(kind.scale_values(trial.scales)))

    def overflows(trial: Trial) -> Array:
        exact = np.abs(values[trial.given] * kind.unit * kind.scale_values(trial.scales) * trial.multiplier)
        return np.asarray((exact > largest(trial.dtype)) & (exact < BEYOND_FLOAT32))

    summary = "A value beyond the output dtype comes out as NaN or small, not as Inf or the largest value."
    yield loosely("output-overflow", summary, overflows, lambda t: ~(np.abs(t.actual) >= largest(t.dtype)), "result")
    if kind.format:
        summary = "A block under the NaN scale comes out as numbers or Inf."
        yield loosely("scale-nan-as-number", summary, has_nan_scale, not_nan, "result")
    if kind.element.nan_code is not None:
        is_scale = not kind.element.has_zero
        slug, summary = ("scale-nan-as-number", "Byte 0xFF") if is_scale else ("nan-as-number", "A NaN code")
        yield loosely(
            slug,
            f"{summary} comes out as a number or Inf, not NaN.",
            lambda trial: np.isnan(values[trial.given]) & ~has_nan_scale(trial),
            not_nan,
            "result",
        )
    if kind.element.nonfinite == "ieee":
        yield loosely(
            "inf-as-number",
            "An Inf code comes out as NaN, or as a number short of the largest.",
            lambda trial: np.isinf(values[trial.given]) & ~has_nan_scale(trial),
            lambda trial: ~(np.abs(trial.actual) >= largest(trial.dtype)),
            "result",
        )


def _constant_factor(ratios: Array) -> Iterator[Bug]:
    """Such as 448 / 240, between two FP8 types' largest values. The results tell it only to within their rounding."""

    def if_near(result: Array, steps: CastSteps) -> Array:
        actual, product = steps.trial.actual, steps["product"] * ratio
        low, high = (through(product * (1 + side * _FACTOR_BLUR), steps.dtype) for side in (-1, 1))
        is_near = (np.minimum(low, high) <= actual) & (actual <= np.maximum(low, high))
        return np.where(is_near, actual, through(product, steps.dtype))

    ratios = ratios[np.isfinite(ratios) & (ratios > 0)]
    ratio = float(np.median(ratios)) if ratios.size >= _LEAST_RATIOS else 1.0
    if abs(ratio / rounded(np.array(ratio), 0) - 1) > 4 * _FACTOR_BLUR:
        yield fitted(bending("scale-misapplied", f"Every value is {ratio:.3g} times the right one.", result=if_near))


def _fitted(trial: Trial, comparison: Comparison) -> Iterator[Bug]:
    kind, wrong = trial.kind, comparison.wrong
    codes, scale_bytes = trial.given[wrong], np.broadcast_to(trial.scales, wrong.shape)[wrong]
    zeros = 0 if trial.zero_points is None else kind.table[np.broadcast_to(trial.zero_points, wrong.shape)[wrong]]
    elements = kind.table[codes] - zeros
    scales = kind.scale_values(scale_bytes)
    actual = trial.actual[wrong] / trial.multiplier

    def snapped(values: Array) -> float:
        """The commonest value, without the output's rounding error."""
        return float(commonest(rounded(values, 7 if kind.element.is_integer else 4)))

    ratio = snapped(actual / (elements * scales))
    if np.frexp(ratio)[0] == 0.5 and ratio != 1:
        times = f"2^{np.frexp(ratio)[1] - 1} times the right one"
        step = {"factor" if kind.format else "element": lambda value, _: value * ratio}
        bias = bending(
            "scale-bias" if kind.format else "wrong-element", f"Every value is {times}: a bias is off.", **step
        )
        yield bias
        if kind.scaled and not kind.scale.has_zero:
            # The scale is often built in a float32 exponent field, which cannot hold the ends of the shifted range.
            ends: Bend = lambda result, steps: np.where(  # noqa: E731
                (steps["factor"] >= FLOAT32_NORMAL) & (steps["factor"] < 2.0**128), result, steps.trial.actual
            )
            yield fitted(replace(bias, bends={**bias.bends, "result": ends}))
    if kind.scaled:
        yield from _constant_factor(actual / (elements * scales))
    yield from low_clamps(kind.element, rounded(actual / scales / kind.unit, 7), "element", kind.unit)
    distinct = np.unique(codes)
    for code in distinct.tolist() if len(distinct) <= _MOST_MISREAD else ():
        yield code_misread(kind, code, snapped((actual / scales + zeros)[codes == code]))
    if not kind.format:
        return
    distinct = np.unique(scale_bytes)
    for byte in distinct.tolist() if len(distinct) <= _MOST_MISREAD and not kind.has_wide_scales else ():
        yield scale_misread(kind, byte, snapped((actual / elements)[scale_bytes == byte]))
    for side, clamp in (("below", np.maximum), ("above", np.minimum)):
        read = rounded(actual / elements, 4)
        read = read[np.isfinite(read) & (read > 0) & (clamp(read, scales) == read)]
        if read.size:
            summary = f"Scales {side} {number_text(limit := commonest(read))} are read as that."
            yield fitted(
                bending("scale-clamped", summary, factor=partial(lambda s, _, f, to: f(s, to), f=clamp, to=limit))
            )
