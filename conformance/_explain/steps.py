"""The steps of a cast, in words. Every code and scale shown is the reference's own."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import grid_of, values_of
from conformance._core.text import number_text, table
from conformance._stages.cast.trial import Choices
from conformance._stages.scalings import orders, scaling_of
from conformance._stages.scalings.two_level import TwoLevel

_INDENT = "   "
_WITHOUT_TENSOR_SCALE = {
    **dict.fromkeys(("a/(6·g)", "(a/6)/g", "G·(a/6)"), "a/6"),
    **dict.fromkeys(("x/(s·g)", "x/(s/G)"), "x/s"),
    "x·((1/g)/s)": "x·(1/s)",
}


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
    extra = " and a zero point" if kind.has_zero_point else ""
    yield (
        f"{kind.name}: {_blocks(kind)} {kind.element.name} elements, up to {_split(kind.max)}, "
        f"share one {kind.scale.name} scale{extra}."
    )
    if kind.block_shape[0] > 1:
        yield "These values are one row, and any other rows are taken to be zero."
    scaling, length = scaling_of(kind), min(kind.block_shape[1], len(x))
    chosen = question.scale_rule if scaling.is_exact else question.nvfp4_order
    choices: Iterable[str | float] = [chosen]
    if scaling.is_exact or isinstance(scaling, TwoLevel):
        choices = dict.fromkeys((*(mxref.SCALE_RULES if scaling.is_exact else mxref.NVFP4_ORDERS), chosen))
    results = {choice: _quantized(question, x, choice) for choice in choices}
    if kind.has_tensor_scale:
        yield _tensor_scale(question, results[chosen])
    for start in range(0, len(x), length):
        span = slice(start, start + length)
        if len(x) > length:
            yield f"\nBlock {start // length}: values {start} to {start + len(x[span]) - 1}"
        blocks = {choice: _block_of(mx, span) for choice, mx in results.items()}
        yield from _steps(kind, x[span], blocks[chosen], chosen)
        if len(blocks) > 1:
            yield f"\nThe {'scale rules' if scaling.is_exact else 'orders of float32 steps'} on this block:"
            heading = ("rule", "doubles the scale") if scaling.is_exact else ("order", "block scale, element")
            scale = "scale" if kind.has_wide_scales else "scale byte"
            rows = [_outcome(kind, x[span], mx, choice) for choice, mx in blocks.items()]
            yield from table([(*heading, scale, "largest error", "values"), *rows], _INDENT)


def _blocks(kind: Kind) -> str:
    height, length = kind.block_shape
    if length == mxref.WHOLE:
        return f"all of a {'row' if height == 1 else 'tensor'}'s"
    return f"blocks of {length}" if height == 1 else f"tiles of {height} × {length}"


def _quantized(question: Question, x: Array, choice: str | float) -> mxref.MXArray:
    is_rule = scaling_of(question.kind).is_exact
    rule, order = (choice, question.nvfp4_order) if is_rule else (question.scale_rule, str(choice))
    return mxref.quantize(x, question.kind.name, -1, rule, tensor_scale=question.tensor_scale, nvfp4_order=order)


def _block_of(mx: mxref.MXArray, span: slice) -> mxref.MXArray:
    block = [span.start // (span.stop - span.start)]
    return mxref.MXArray(
        mx.codes[span],
        mx.scales[block],
        mx.format,
        tensor_scale=mx.tensor_scale if mx.tensor_divisor is None else None,
        tensor_divisor=mx.tensor_divisor,
        zero_points=None if mx.zero_points is None else mx.zero_points[block],
    )


def _factors(mx: mxref.MXArray) -> orders.Factors:
    stored = mx.tensor_scale if mx.tensor_divisor is None else mx.tensor_divisor
    return orders.factors(Kind.named(mx.format), 1 if stored is None else stored.item(), mx.tensor_divisor is not None)


def _tensor_scale(question: Question, mx: mxref.MXArray) -> str:
    factors, source = _factors(mx), "as given"
    if not question.tensor_scale:
        source = f"the largest finite magnitude over {number_text(question.kind.range)}, or 1 if that is zero"
    return (
        f"Tensor scale g = {number_text(float(factors.g))} ({source}); its inverse G = {number_text(float(factors.G))}."
    )


def _step_text(kind: Kind, step: str) -> str:
    """With the format's own top for NVFP4's 6, and without a tensor scale that it lacks."""
    if not kind.has_tensor_scale:
        step = _WITHOUT_TENSOR_SCALE[step]
    return step.replace("6", number_text(float(scaling_of(kind).top(Choices()))))


def _values(kind: Kind, mx: mxref.MXArray) -> Array:
    return mxref.dequantize(mx, np.float64 if scaling_of(kind).is_exact else np.float32).astype(np.float64)


def _steps(kind: Kind, x: Array, mx: mxref.MXArray, choice: str | float) -> Iterator[str]:
    scaling, code = scaling_of(kind), int(bits_of(mx.scales)[0])
    amax, scale = float(scaling.measure(x.astype(np.float64))[0]), float(kind.scale_values(code))
    stored = f"scale {_power(scale)}" if kind.has_wide_scales else f"scale byte {code} (0x{code:02X}) = {_power(scale)}"
    measured = "length of the range, with 0 included," if kind.has_zero_point else "largest magnitude"
    yield f"\n1. The {measured} is {_split(amax)}."
    if not np.isfinite(amax):
        yield f"2. A block that holds NaN or Inf gets the NaN scale: {stored}."
        yield "3. Every code is 0, and the whole block reads back as NaN."
        return
    if scaling.is_exact:
        how, quotients, division = _exponent(kind, amax, choice), x.astype(np.float64) / scale, "input / scale"
    else:
        steps, factors = orders.QUANTIZE_ORDERS[str(choice)], _factors(mx)._replace(top=scaling.top(Choices()))
        wanted = float(orders.SCALE_STEPS[steps["scale_step"]](np.array(amax, np.float32), factors))
        how = (
            f"Call it a. {_step_text(kind, steps['scale_step'])} = {number_text(wanted)}, rounded to {kind.scale.name}"
        )
        if kind.scale_codes(wanted) != code and wanted < 1:
            how += f" (in this order: {steps['least_scale'] if kind.scale.name == 'e4m3' else 'never that small'})"
        quotients = orders.ELEMENT_STEPS[steps["element_step"]](
            x.astype(np.float32), np.array(scale, np.float32), factors
        )
        quotients = np.where((x == 0) | (scale == 0), np.copysign(0, x), quotients)
        division = _step_text(kind, steps["element_step"])
    yield f"2. {how if amax else 'The block is all zero'}: {stored}."
    zero = 0.0 if mx.zero_points is None else float(kind.table[mx.zero_points[0]])
    if kind.has_zero_point:
        yield f"{_INDENT}The zero point, the element that stands for 0, is {number_text(zero)}."
        yield f"3. Each quotient, {division}, is rounded once to the nearest integer, and the zero point is added:"
    else:
        yield f"3. Each quotient, {division}, is rounded once to the nearest element:"
    yield from _elements(kind, x, quotients, mx.codes, _values(kind, mx), zero)
    packing = ", least significant bits first" if kind.element.bits < 8 else ""
    yield f"4. The elements' bytes{packing}: {mxref.pack(mx.codes, kind.element).tobytes().hex(' ')}"


def _exponent(kind: Kind, amax: float, rule: str | float) -> str:
    assert kind.format is not None
    half, exponent = math.frexp(amax)
    bump = 2 * half >= kind.format.threshold(rule)
    wanted = exponent - 1 - kind.emax + bump
    text = f"The scale's exponent, by rule {rule}, is {exponent - 1} - {kind.emax}{' + 1' * bump} = {wanted}"
    return text + (f", clamped to {int(math.copysign(127, wanted))}" if abs(wanted) > 127 else "")


def _elements(kind: Kind, x: Array, quotients: Array, codes: Array, values: Array, zero: float = 0) -> list[str]:
    rows: list[Sequence[str]] = [("input", "quotient", "element", "code", "bits", "value", "error", "")]
    columns = (array.astype(np.float64).tolist() for array in (x, quotients, values))
    for code, given, quotient, value in zip(codes.tolist(), *columns, strict=True):
        element = values_of(kind.element)[code] * kind.unit
        numbers = [number_text(number) for number in (given, quotient, element)]
        error, remark = f"{value - given + 0.0:.6g}", _remark(kind, quotient + zero, element)
        if kind.has_zero_point and remark.startswith("tie"):
            remark = "tie: the quotient goes to the even integer"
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
    if not scaling_of(kind).is_exact:
        steps = orders.QUANTIZE_ORDERS[str(choice)]
        rule = ", ".join(_step_text(kind, steps[name]) for name in ("scale_step", "element_step"))
    elif (threshold := kind.format.threshold(choice)) == 2:
        rule = "never"
    elif choice in ("round_up", "ceil"):
        rule = f"above {number_text(math.nextafter(threshold, 0))} × 2^n"
    else:
        rule = f"from {number_text(threshold)} × 2^n"
    values = _values(kind, mx)
    error = np.abs(values - x.astype(np.float64)).max()
    return choice, rule, number_text(float(mx.scales[0])), f"{error:.6g}", " ".join(map(number_text, values))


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
