"""The steps of a cast, in words. Every code and scale shown is the reference's own."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import grid_of, values_of
from conformance._core.text import number_text, table
from conformance._stages.scalings import orders

_INDENT = "   "


@dataclass(frozen=True)
class Question:
    kind: Kind
    scale_rule: str | float
    nvfp4_order: str
    tensor_scale: float | None


def explanation(question: Question, x: Array) -> Iterator[str]:
    kind = question.kind
    if kind.format is None:
        codes = mxref.encode(x, kind.element)
        yield f"{kind.name}: no scale, magnitudes from {_power(kind.element.least)} to {_power(kind.max)}."
        yield ""
        yield from _elements(kind, x, x, codes, mxref.decode(codes, kind.element))
        return
    yield (
        f"{kind.name}: blocks of {kind.block} {kind.element.name} elements, up to {_split(kind.max)}, "
        f"share one {kind.scale.name} scale."
    )
    choices = mxref.NVFP4_ORDERS if kind.has_tensor_scale else dict.fromkeys((*mxref.SCALE_RULES, question.scale_rule))
    results = {choice: _quantized(question, x, choice) for choice in choices}
    chosen = question.nvfp4_order if kind.has_tensor_scale else question.scale_rule
    if kind.has_tensor_scale:
        yield _tensor_scale(question, results[chosen])
    for start in range(0, len(x), kind.block):
        span = slice(start, start + kind.block)
        if len(x) > kind.block:
            yield f"\nBlock {start // kind.block}: values {start} to {start + len(x[span]) - 1}"
        blocks = {choice: _block_of(mx, span) for choice, mx in results.items()}
        yield from _steps(kind, x[span], blocks[chosen], chosen)
        yield f"\nThe {'orders of float32 steps' if kind.has_tensor_scale else 'scale rules'} on this block:"
        heading = ("order", "block scale, element") if kind.has_tensor_scale else ("rule", "doubles the scale")
        rows = [_outcome(kind, x[span], mx, choice) for choice, mx in blocks.items()]
        yield from table([(*heading, "scale byte", "largest error", "values"), *rows], _INDENT)


def _quantized(question: Question, x: Array, choice: str | float) -> mxref.MXArray:
    if question.kind.has_tensor_scale:
        return mxref.quantize(
            x, "nvfp4", -1, question.scale_rule, tensor_scale=question.tensor_scale, nvfp4_order=str(choice)
        )
    return mxref.quantize(x, question.kind.name, scale_rule=choice, tensor_scale=question.tensor_scale)


def _block_of(mx: mxref.MXArray, span: slice) -> mxref.MXArray:
    scale = mx.scales[[span.start // (span.stop - span.start)]]
    multiplier = mx.tensor_scale if mx.tensor_divisor is None else None
    return mxref.MXArray(mx.codes[span], scale, mx.format, tensor_scale=multiplier, tensor_divisor=mx.tensor_divisor)


def _factors(mx: mxref.MXArray) -> orders.Factors:
    stored = mx.tensor_scale if mx.tensor_divisor is None else mx.tensor_divisor
    assert stored is not None
    return orders.factors(Kind.named(mx.format), stored.item(), mx.tensor_divisor is not None)


def _tensor_scale(question: Question, mx: mxref.MXArray) -> str:
    factors = _factors(mx)
    source = "as given" if question.tensor_scale else "the largest finite magnitude over 2688, or 1 if that is zero"
    return (
        f"Tensor scale g = {number_text(float(factors.g))} ({source}); its inverse G = {number_text(float(factors.G))}."
    )


def _steps(kind: Kind, x: Array, mx: mxref.MXArray, choice: str | float) -> Iterator[str]:
    amax, byte = np.abs(x.astype(np.float64)).max(), int(mx.scales[0])
    scale = values_of(kind.scale)[byte]
    stored = f"scale byte {byte} (0x{byte:02X}) = {_power(scale)}"
    yield f"\n1. The largest magnitude is {_split(amax)}."
    if not np.isfinite(amax):
        yield f"2. A block that holds NaN or Inf gets the NaN scale: {stored}."
        yield "3. Every code is 0, and the whole block reads back as NaN."
        return
    if kind.has_tensor_scale:
        steps, factors = orders.QUANTIZE_ORDERS[str(choice)], _factors(mx)
        wanted = orders.SCALE_STEPS[steps["scale_step"]](np.array(amax, np.float32), factors)
        least = f" (in this order: {steps['least_scale']})" if mxref.encode(wanted, kind.scale) != byte else ""
        how = f"Call it a. {steps['scale_step']} = {number_text(float(wanted))}, rounded to e4m3{least}"
        quotients = orders.ELEMENT_STEPS[steps["element_step"]](
            x.astype(np.float32), np.asarray(scale, np.float32), factors
        )
        quotients, division = np.where((x == 0) | (scale == 0), np.copysign(0, x), quotients), steps["element_step"]
    else:
        how, quotients, division = _exponent(kind, float(amax), choice), x.astype(np.float64) / scale, "input / scale"
    yield f"2. {how if amax else 'The block is all zero'}: {stored}."
    yield f"3. Each quotient, {division}, is rounded once to the nearest element:"
    yield from _elements(
        kind, x, quotients, mx.codes, mxref.dequantize(mx, np.float32 if kind.has_tensor_scale else np.float64)
    )
    packing = ", least significant bits first" if kind.element.bits < 8 else ""
    yield f"4. The elements' bytes{packing}: {mxref.pack(mx.codes, kind.element).tobytes().hex(' ')}"


def _exponent(kind: Kind, amax: float, rule: str | float) -> str:
    assert kind.format is not None
    half, exponent = math.frexp(amax)
    bump = 2 * half >= kind.format.threshold(rule)
    wanted = exponent - 1 - kind.emax + bump
    text = f"The scale's exponent, by rule {rule}, is {exponent - 1} - {kind.emax}{' + 1' * bump} = {wanted}"
    return text + (f", clamped to {int(math.copysign(127, wanted))}" if abs(wanted) > 127 else "")


def _elements(kind: Kind, x: Array, quotients: Array, codes: Array, values: Array) -> list[str]:
    rows: list[Sequence[str]] = [("input", "quotient", "element", "code", "bits", "value", "error", "")]
    columns = (array.astype(np.float64).tolist() for array in (x, quotients, values))
    for code, given, quotient, value in zip(codes.tolist(), *columns, strict=True):
        element = values_of(kind.element)[code] * kind.unit
        numbers = [number_text(number) for number in (given, quotient, element)]
        error, remark = f"{value - given + 0.0:.6g}", _remark(kind, quotient, element)
        rows.append((*numbers, f"0x{code:02X}", _bits(code, kind.element), number_text(value), error, remark))
    return table(rows if kind.format else [(row[0], *row[3:]) for row in rows], _INDENT)


def _remark(kind: Kind, quotient: float, element: float) -> str:
    if math.isnan(element):
        return "NaN" if math.isnan(quotient) else "negative: NaN"
    if quotient == element:
        return "exact"
    grid = grid_of(kind.element)[:-1] * kind.unit
    if (
        abs(quotient) > max(grid[-1], abs(element))
        or abs(quotient) < grid[0]
        or (quotient < 0 and not kind.element.signed)
    ):
        return "saturated"
    grid = np.append(grid, 2.0 ** (kind.emax + 1))
    above = int(np.searchsorted(grid, abs(quotient)))
    ends = " and ".join(number_text(math.copysign(end, quotient)) for end in grid[above - 1 : above + 1])
    if 2 * abs(quotient) != grid[above - 1] + grid[above]:
        return f"between {ends}"
    return f"tie between {ends}: {'to the even code' if kind.element.has_zero else 'up'}"


def _outcome(kind: Kind, x: Array, mx: mxref.MXArray, choice: str | float) -> tuple[object, ...]:
    assert kind.format is not None
    if kind.has_tensor_scale:
        steps = orders.QUANTIZE_ORDERS[str(choice)]
        rule = f"{steps['scale_step']}, {steps['element_step']}"
    elif (threshold := kind.format.threshold(choice)) == 2:
        rule = "never"
    elif choice in ("round_up", "ceil"):
        rule = f"above {number_text(math.nextafter(threshold, 0))} × 2^n"
    else:
        rule = f"from {number_text(threshold)} × 2^n"
    values = mxref.dequantize(mx, np.float32 if kind.has_tensor_scale else np.float64).astype(np.float64)
    error = np.abs(values - x.astype(np.float64)).max()
    return choice, rule, mx.scales[0], f"{error:.6g}", " ".join(map(number_text, values))


def _bits(code: int, element: mxref.Element) -> str:
    """Sign, exponent and mantissa apart."""
    bits, end = f"{code:0{element.bits}b}", element.signed + element.exponent_bits
    return bits if element.is_integer else f"{bits[: element.signed]} {bits[element.signed : end]} {bits[end:]}".strip()


def _split(value: float) -> str:
    if not value or not math.isfinite(value):
        return number_text(value)
    half, exponent = math.frexp(value)
    return f"{number_text(value)} = {number_text(2 * half)} × 2^{exponent - 1}"


def _power(value: float) -> str:
    half, exponent = math.frexp(value)
    return f"2^{exponent - 1}" if half == 0.5 and abs(exponent) > 4 else number_text(value)
