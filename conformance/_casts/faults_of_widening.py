"""Ways for decode and dequantize to go wrong."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import ml_dtypes
import numpy as np

import mxref
from conformance._casts import nvfp4
from conformance._casts.kinds import (
    BEYOND_FLOAT32,
    FLOAT32_NORMAL,
    Kind,
    flushed,
    half_away,
    largest,
    least_normal,
    rounded,
    through,
    values_of,
)
from conformance._casts.model import Bend, Fault, Run, Trial, Verdict, bending, fitted, loosely, stored_in
from conformance._core.case import Array
from conformance._core.text import number_text

_MOST_MISREAD = 4


def candidates(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    yield from _fixed(trial.kind)
    yield from _fitted(trial, verdict)


@cache
def _fixed(kind: Kind) -> tuple[Fault, ...]:
    return (*(_scales(kind) if kind.format else ()), *_elements(kind), *_results(kind), *_nonfinite(kind))


def _table(kind: Kind, values: Array) -> Bend:
    """Read the codes for which `values` differ from the right ones as those values."""
    right = values_of(kind.element)
    table = np.resize(values, 256)
    differs = (table != right) & ~(np.isnan(table) & np.isnan(right))
    return lambda element, run: np.where(differs[run.trial.given], table[run.trial.given] * kind.unit, element)


def _elements(kind: Kind) -> Iterator[Fault]:
    element = kind.element
    codes, right = np.arange(1 << element.bits), values_of(element)[: 1 << element.bits]
    top = 1 << element.bits - 1
    signs = np.where(codes & top, -1.0, 1.0)

    def reading(slug: str, summary: str, where: Array | bool, values: Array | float) -> Fault:
        return bending(slug, summary, element=_table(kind, np.where(where, values, right)))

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
    if element.nonfinite == "ieee":
        summary = f"The Inf codes are read as ±{number_text(as_normal[element.max_code + 1])}."
        yield reading("inf-as-number", summary, np.isinf(right), as_normal)
    others = {
        name: values_of(other)
        for name, other in mxref.ELEMENTS.items()
        if other.bits == element.bits and other != element
    }
    if element.bits == 8:
        fnuz = np.arange(256, dtype=np.uint8).view(getattr(ml_dtypes, f"float8_{element.name}fnuz"))
        others[f"{element.name}fnuz"] = fnuz.astype(np.float64)
    if element.name == "e4m3":
        others["e4m3 with Inf, as IEEE 754 would have it"] = (
            np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3).astype(np.float64)
        )
    for name, values in others.items():
        yield reading("wrong-element", f"The codes are read as {name}.", True, values[: len(codes)])


def _byte_as(byte: int, value: float) -> Bend:
    return lambda factor, run: np.where(run["scale_bytes"] == byte, value, factor)


def _zero_times_inf(result: Array, run: Run) -> Array:
    """What a clamp or a select makes of 0 × Inf is a detail of the fault that made the Inf."""
    return np.where(
        np.isinf(run["factor"]) & (run["element"] == 0) | (run["factor"] == 0) & np.isinf(run["element"]),
        run.trial.actual,
        result,
    )


def _scales(kind: Kind) -> Iterator[Fault]:
    if kind.is_mx:
        summary = "Scale byte 0 is read as zero, not 2^-127."
        yield bending("scale-zero-as-zero", summary, factor=_byte_as(0, 0.0))
        yield bending("scale-zero-as-zero", summary, factor=_byte_as(0, 0.0), result=_zero_times_inf)
        summary = "Scale byte 0 is read as 2^-126, not 2^-127."
        yield bending("scale-zero-misread", summary, factor=_byte_as(0, FLOAT32_NORMAL))
        for value, words in ((np.inf, "Inf"), (2.0**128, "2^128"), (2.0**127, "2^127"), (0.0, "zero"), (1.0, "1")):
            yield bending(
                "scale-nan-as-number", f"Scale byte 0xFF is read as {words}, not NaN.", factor=_byte_as(255, value)
            )
        summary = "Scale byte 254 is read as Inf, as when its reciprocal, 2^-127, is flushed."
        yield bending("scale-byte-misread", summary, factor=_byte_as(254, np.inf))
        summary = "Scale bytes are read as signed, so those from 128 wrap round."
        yield bending(
            "scale-byte-misread", summary, factor=lambda _, run: 2.0 ** (run["scale_bytes"].view(np.int8) - 127.0)
        )
    else:
        yield bending("scale-nan-as-number", "Scale byte 0x7F is read as 480, not NaN.", factor=_byte_as(0x7F, 480.0))
        yield bending(
            "subnormals-flushed", "Subnormal block scales are read as zero.", factor=lambda s, _: flushed(s, 2.0**-6)
        )
        summary = "Subnormal block scales are read as normal ones, with the hidden bit set."
        yield bending(
            "subnormal-misread", summary, factor=lambda s, _: np.where((s > 0) & (s < 2.0**-6), 2.0**-7 + s / 2, s)
        )
        for name in ("e8m0", "e5m2"):
            table = partial(lambda _, run, table: table[run["scale_bytes"]], table=values_of(mxref.get_element(name)))
            yield bending("wrong-element", f"The block scales are read as {name}, not e4m3.", factor=table)
    yield bending("scale-misapplied", "The block scales are ignored.", factor=lambda factor, _: np.ones_like(factor))
    yield bending(
        "scale-misapplied", "Elements are divided by their scale, not multiplied.", factor=lambda factor, _: 1 / factor
    )
    yield bending("scale-misapplied", "The block scale is applied twice.", factor=lambda factor, _: factor * factor)
    summary = "The scale is converted to float16, whose range it exceeds, before it is applied."
    yield bending("narrow-scale", summary, factor=lambda factor, _: through(factor, "float16"))
    yield bending("narrow-scale", summary, factor=lambda factor, _: through(factor, "float16"), result=_zero_times_inf)
    summary = "The scale is clamped to the range of float16 before it is applied."
    yield bending("narrow-scale", summary, factor=lambda factor, _: through(np.minimum(factor, 65504), "float16"))
    if kind.is_nvfp4:
        yield from _tensor_steps()


def _tensor_steps() -> Iterator[Fault]:
    def multiplying(step: Callable[..., Array], dtype: str) -> Bend:
        def bend(product: Array, run: Run) -> Array:
            e, s = (run[name].astype(np.float32) for name in ("element", "factor"))
            return step(e, s, nvfp4.factors(run.trial), partial(through, dtype=dtype)).astype(np.float64)

        return bend

    for dtype in ("bfloat16", "float16"):
        for what, step in (
            ("Block scale × tensor scale", lambda e, s, f, narrow: e * narrow(s * f.g)),
            ("Block scale ÷ tensor divisor", lambda e, s, f, narrow: e * narrow(s / f.G)),
            ("The tensor scale", lambda e, s, f, narrow: e * s * narrow(np.asarray(f.g))),
            (
                "The tensor scale, and its product with the block scale,",
                lambda e, s, f, narrow: e * narrow(s * narrow(np.asarray(f.g))),
            ),
        ):
            summary = f"{what} is rounded to {dtype} before the elements are multiplied."
            yield bending("narrow-scale", summary, product=multiplying(step, dtype))


def _to_output(to_integer: Callable[[Array], Array], via_float32: bool) -> Bend:
    def bend(product: Array, run: Run) -> Array:
        limits = ml_dtypes.finfo(run.trial.dtype)
        return rounded(through(product, "float32") if via_float32 else product, limits.nmant, limits.minexp, to_integer)

    return bend


def _results(kind: Kind) -> Iterator[Fault]:
    for via_float32 in (False, True)[: 1 + kind.is_nvfp4]:
        summary = "The result is truncated to the output dtype, not rounded."
        yield bending("output-truncated", summary, product=_to_output(np.trunc, via_float32))
        summary = "The result is rounded to the output dtype with ties away from zero."
        yield bending("output-rounding", summary, product=_to_output(half_away, via_float32))
    for dtype in ("float16", "bfloat16"):
        store = stored_in(dtype)
        yield bending(
            "narrow-intermediate", f"The product passes through {dtype} on its way to the result.", product=store
        )
    summary = "Results that are subnormal in the output dtype become zero."
    yield bending("output-flushed", summary, result=lambda result, run: flushed(result, least_normal(run.trial.dtype)))
    yield bending(
        "output-flushed", summary, product=lambda product, run: flushed(product, least_normal(run.trial.dtype))
    )
    summary = "Products that are subnormal in float32 become zero."
    yield bending("output-flushed", summary, product=lambda product, _: flushed(product, FLOAT32_NORMAL))


def _nonfinite(kind: Kind) -> Iterator[Fault]:
    values = values_of(kind.element)
    scales = values_of(kind.scale) if kind.format else np.ones(256)

    def not_nan(trial: Trial) -> Array:
        return np.asarray(~np.isnan(trial.actual))

    def overflows(trial: Trial) -> Array:
        exact = np.abs(values[trial.given] * kind.unit * scales[trial.scales] * trial.multiplier)
        return np.asarray((exact > largest(trial.dtype)) & (exact < BEYOND_FLOAT32))

    summary = "A value beyond the output dtype comes out as NaN or small, not as Inf or the largest value."
    yield loosely("output-overflow", summary, overflows, lambda t: ~(np.abs(t.actual) >= largest(t.dtype)), "result")
    if kind.format:
        summary = "A block under the NaN scale comes out as numbers or Inf."
        yield loosely("scale-nan-as-number", summary, lambda trial: np.isnan(scales[trial.scales]), not_nan, "result")
    if kind.element.nan_code is not None:
        is_scale = not kind.element.has_zero
        slug, summary = ("scale-nan-as-number", "Byte 0xFF") if is_scale else ("nan-as-number", "A NaN code")
        yield loosely(
            slug,
            f"{summary} comes out as a number or Inf, not NaN.",
            lambda trial: np.isnan(values[trial.given]) & ~np.isnan(scales[trial.scales]),
            not_nan,
            "result",
        )
    if kind.element.nonfinite == "ieee":
        yield loosely(
            "inf-as-number",
            "An Inf code comes out as NaN, or as a number short of the largest.",
            lambda trial: np.isinf(values[trial.given]) & ~np.isnan(scales[trial.scales]),
            lambda trial: ~(np.abs(trial.actual) >= largest(trial.dtype)),
            "result",
        )


def _mode(values: Array) -> float:
    distinct, counts = np.unique(values, return_counts=True)
    return float(distinct[counts.argmax()])


def _fitted(trial: Trial, verdict: Verdict) -> Iterator[Fault]:
    kind, wrong = trial.kind, verdict.wrong
    codes, scale_bytes = trial.given[wrong], np.broadcast_to(trial.scales, wrong.shape)[wrong]
    elements = values_of(kind.element)[codes] * kind.unit
    scales = values_of(kind.scale)[scale_bytes] if kind.format else np.ones(len(codes))
    actual = trial.actual[wrong] / trial.multiplier

    def snapped(values: Array) -> float:
        """The commonest value, without the output's rounding error."""
        return _mode(rounded(values, 7 if kind.element.is_integer else 4))

    ratio = snapped(actual / (elements * scales))
    if np.frexp(ratio)[0] == 0.5 and ratio != 1:
        times = f"2^{np.frexp(ratio)[1] - 1} times the right one"
        step = {"factor" if kind.format else "element": lambda value, _: value * ratio}
        bias = bending(
            "scale-bias" if kind.format else "wrong-element", f"Every value is {times}: a bias is off.", **step
        )
        yield bias
        if kind.is_mx:
            # The scale is often built in a float32 exponent field, which cannot hold the ends of the shifted range.
            ends: Bend = lambda result, run: np.where(  # noqa: E731
                (run["factor"] >= FLOAT32_NORMAL) & (run["factor"] < 2.0**128), result, run.trial.actual
            )
            yield fitted(replace(bias, bends={**bias.bends, "result": ends}))
    distinct = np.unique(codes)
    for code in distinct.tolist() if len(distinct) <= _MOST_MISREAD else ():
        value = snapped((actual / scales)[codes == code]) / kind.unit
        table = np.where(np.arange(256) == code, value, values_of(kind.element))
        summary = f"Code {code:#04x} is read as {number_text(value)}, not {number_text(values_of(kind.element)[code])}."
        yield fitted(bending("code-misread", summary, element=_table(kind, table)))
    if not kind.format:
        return
    distinct = np.unique(scale_bytes)
    for byte in distinct.tolist() if len(distinct) <= _MOST_MISREAD else ():
        value = snapped((actual / elements)[scale_bytes == byte])
        summary = f"Scale byte {byte} is read as {number_text(value)}, not {number_text(values_of(kind.scale)[byte])}."
        slug = "scale-zero-misread" if kind.is_mx and byte == 0 else "scale-byte-misread"
        yield fitted(bending(slug, summary, factor=_byte_as(byte, value)))
    for side, clamp in (("below", np.maximum), ("above", np.minimum)):
        read = rounded(actual / elements, 4)
        read = read[np.isfinite(read) & (read > 0) & (clamp(read, scales) == read)]
        if read.size:
            summary = f"Scales {side} {number_text(limit := _mode(read))} are read as that."
            yield fitted(
                bending("scale-clamped", summary, factor=partial(lambda s, _, f, to: f(s, to), f=clamp, to=limit))
            )
