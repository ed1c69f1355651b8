"""Mistakes in decoding, summing and rounding. They show only on some values."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.identification import describe
from conformance._ops.gemm.judges import Mistake
from conformance._ops.gemm.mistakes import TILES, Kinds, is_nvfp4, is_scaled, on_bytes, on_values, with_tensor_scale
from conformance._ops.gemm.operands import BFLOAT16, FLOAT16, FLOAT32, LEAST_NORMAL, Kind, Matrix, kind_named, through

_SIBLINGS = {
    "e4m3": "e5m2",
    "e5m2": "e4m3",
    "e2m3": "mxfp6_e3m2",
    "e3m2": "mxfp6_e2m3",
    "int8": "uint8",
    "uint8": "int8",
}


def mistakes(kinds: Kinds, dtype: np.dtype[Any]) -> Iterator[Mistake]:
    yield from _scale_values(kinds)
    yield from _element_values(kinds)
    yield from _roundings(dtype)
    for narrow in (FLOAT32,) if dtype.kind == "i" else (BFLOAT16, FLOAT16):
        yield from _narrow_sums(narrow)
    yield from _narrow_operands(kinds)
    yield from short_sums(13)


def byte_as(byte: int, value: float) -> Callable[[Matrix, Array], Array]:
    return lambda matrix, factors: np.where(matrix.scales == byte, value, factors)


def _scale_values(kinds: Kinds) -> Iterator[Mistake]:
    def is_mx(kind: Kind) -> bool:
        return kind.is_mx

    yield from on_values(
        kinds, is_mx, "factors", "scale-zero-as-zero", "It reads scale byte 0 of {} as zero.", byte_as(0, 0.0)
    )
    for text, value in {
        "Inf": np.inf,
        "2^128": 2.0**128,
        "2^127": 2.0**127,
        "zero": 0.0,
        "1": 1.0,
        "480": 480.0,
        "448": 448.0,
    }.items():
        bend = partial(_nan_as, value)
        yield from on_values(
            kinds, is_scaled, "factors", "scale-nan-as-number", f"It reads a NaN scale of {{}} as {text}.", bend
        )
    summary = "It reads a subnormal e4m3 scale of {} as zero."
    yield from on_values(kinds, is_nvfp4, "factors", "subnormals-flushed", summary, lambda _, x: _flushed(x, 2.0**-6))


def _nan_as(value: float, _: Matrix, x: Array) -> Array:
    return np.where(np.isnan(x), value, x)


def _flushed(x: Array, least: float) -> Array:
    return np.where(np.abs(x) < least, 0.0, x)


def _element_values(kinds: Kinds) -> Iterator[Mistake]:
    def is_float(kind: Kind) -> bool:
        return not kind.is_integer

    def has(test: Callable[[Array], Array]) -> Callable[[Kind], bool]:
        return lambda kind: bool(test(kind.table).any())

    def as_normal(matrix: Matrix, x: Array) -> Array:
        least = matrix.kind.least_normal
        return np.where((np.abs(x) < least) & (x != 0), np.copysign(least + np.abs(x), x) / 2, x)

    def as_number(where: Callable[[Array], Array], matrix: Matrix, x: Array) -> Array:
        kind, codes = matrix.kind, matrix.codes.astype(np.int64)
        steps = 1 << kind.precision - 1
        field, fraction = np.divmod(codes % (1 << kind.bits - 1), steps)
        size = np.ldexp((1 + fraction / steps) * kind.least_normal / 2, field.astype(np.int32))
        return np.where(where(x), np.where(codes >> kind.bits - 1, -size, size), x)

    def sibling(kind: Kind) -> str | None:
        return None if kind.name == "mxint8" else _SIBLINGS.get(kind.element.name if kind.element else kind.name)

    on = partial(on_values, kinds)
    summary = "It flushes values of {} that are subnormal in float32 to zero, as a bfloat16 matmul does on some CPUs."
    yield from on(
        lambda kind: kind.is_wide, "values", "subnormals-flushed", summary, lambda _, x: _flushed(x, LEAST_NORMAL)
    )
    summary = "It flushes subnormal elements of {} to zero."
    yield from on(is_float, "elements", "subnormals-flushed", summary, lambda m, x: _flushed(x, m.kind.least_normal))
    yield from on(
        is_float, "elements", "subnormal-misread", "It gives subnormal elements of {} a leading 1.", as_normal
    )
    summary = "It decodes the elements of {} as the other type of the same width."
    yield from on(
        sibling, "elements", "wrong-element", summary, lambda m, _: kind_named(str(sibling(m.kind))).table.take(m.codes)
    )
    yield from on(
        has(np.isnan), "elements", "nan-as-number", "It decodes NaN in {} as a number.", partial(as_number, np.isnan)
    )
    yield from on(
        has(np.isinf), "elements", "inf-as-number", "It decodes Inf in {} as a number.", partial(as_number, np.isinf)
    )
    summary = "It clamps Inf in {} to the largest finite element."
    yield from on(has(np.isinf), "elements", "inf-as-number", summary, lambda m, x: np.clip(x, -m.kind.max, m.kind.max))
    yield from on(lambda _: True, "values", "nan-lost", "It takes NaN in {} for zero.", partial(_nan_as, 0.0))


def _narrow_operands(kinds: Kinds) -> Iterator[Mistake]:
    for dtype in (FLOAT16, BFLOAT16):
        bend = partial(lambda dtype, _, x: through(x, dtype), dtype)
        passes = f"{{}} pass through {dtype.name}."
        yield from on_values(kinds, lambda _: True, "values", "narrow-intermediate", f"The values of {passes}", bend)
        yield from on_values(kinds, is_scaled, "factors", "narrow-intermediate", f"The block scales of {passes}", bend)
        change = partial(with_tensor_scale, partial(through, dtype=dtype))
        yield from on_bytes(kinds, is_nvfp4, "narrow-intermediate", f"The tensor scales of {passes}", change)


def _roundings(output: np.dtype[Any]) -> Iterator[Mistake]:
    def mistake(slug: str, summary: str, change: Callable[[Array], Array]) -> Mistake:
        return Mistake(cause(slug, summary), "rounding", lambda x, dtype: through(change(x), dtype))

    if output.kind == "i":
        return
    for dtype in (output,) if output.itemsize == 2 else (BFLOAT16, FLOAT16):
        summary = f"The sum is truncated to {dtype.name}, not rounded."
        yield mistake("output-truncated", summary, partial(_rounded_by, np.trunc, *_grid(dtype)))
    if output.itemsize == 2:
        for words, rule in (
            ("to nearest with ties away from zero", lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x)),
            ("to nearest with ties toward zero", lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x)),
            ("away from zero", lambda x: np.copysign(np.ceil(np.abs(x)), x)),
            ("down", np.floor),
            ("up", np.ceil),
        ):
            yield mistake(
                "output-rounding",
                f"The sum is rounded to {output.name} {words}.",
                partial(_rounded_by, rule, *_grid(output)),
            )
    least = float(ml_dtypes.finfo(output).smallest_normal)
    yield mistake("subnormals-flushed", "It flushes subnormal results to zero.", partial(_flushed, least=least))
    yield mistake("nan-lost", "A NaN result comes out as zero.", lambda x: np.where(np.isnan(x), 0.0, x))
    for dtype in (other for other in (BFLOAT16, FLOAT16) if other != output):
        yield mistake("narrow-sum", f"The result passes through {dtype.name}.", partial(through, dtype=dtype))


def _grid(dtype: np.dtype[Any]) -> tuple[int, int]:
    info = ml_dtypes.finfo(dtype)
    return info.nmant, info.minexp


def _rounded_by(rule: Callable[[Array], Array], bits: int, least_exponent: int, x: Array) -> Array:
    exponent = np.maximum(np.frexp(np.where(np.isfinite(x), x, 0.0))[1] - 1, least_exponent)
    spacing = np.ldexp(1.0, exponent - bits)
    return np.asarray(rule(x / spacing) * spacing)


@dataclass(frozen=True)
class _NarrowSum:
    """K goes in slices, of `length` or else `count` of them. `narrow` rounds each slice's sum, the total, or both."""

    narrow: Callable[[Array], Array]
    length: int = 0
    count: int = 1
    parts: bool = False
    running: bool = False

    def __call__(self, a: Array, b: Array) -> Array:
        total, k = np.zeros((len(a), len(b))), a.shape[1]
        # Single products are tried only where that is cheap.
        step = self.length if self.length > 1 or 0 < self.length * k <= 256 else 32 * max(1, -(-k // (32 * self.count)))
        for start in range(0, k, step):
            part = a[:, start : start + step] @ b[:, start : start + step].T
            total += self.narrow(part) if self.parts else part
            total = self.narrow(total) if self.running else total
        return total

    def mistake(self, summary: str, bits: int, sum_type: str = "float32") -> Mistake:
        # One bit fewer covers rounding both a part and the total.
        terms = min(self.length or (256 if self.count == 1 else 16), 256)
        envelope = mxref.get_accumulator(f"ampere_16bit,terms={terms},sum_bits={max(bits - 1, 1)},sum_type={sum_type}")
        return Mistake(cause("narrow-sum", summary), "sums", self, envelope=envelope)


def _narrow_sums(dtype: np.dtype[Any]) -> Iterator[Mistake]:
    name, sums = dtype.name, partial(_NarrowSum, partial(through, dtype=dtype))
    ways = {f"The sum passes through {name}.": sums(parts=True)}
    for tile in TILES:
        ways[f"The running sum is rounded to {name} every {tile} terms."] = sums(tile, running=True)
        ways[f"Sums of {tile} terms are rounded to {name} and added in {name}."] = sums(tile, parts=True, running=True)
        ways[f"Sums of {tile} terms are rounded to {name} before they are added."] = sums(tile, parts=True)
    for count in (2, 3, 4, 6, 8):
        ways[f"K is split in {count}, and the parts are stored as {name}."] = sums(count=count, parts=True)
        ways[f"K is split in {count}, and the parts are added in {name}."] = sums(count=count, running=True)
    ways[f"Each product is rounded to {name}."] = sums(1, parts=True)
    for summary, way in ways.items():
        yield way.mistake(summary, _grid(dtype)[0], "float16" if dtype == FLOAT16 else "float32")


def short_sums(bits: int) -> Iterator[Mistake]:
    """A running sum with float32's range and fewer fraction bits."""
    for tile, (verb, rule) in itertools.product(TILES, (("truncated", np.trunc), ("rounded", np.rint))):
        summary = f"The running sum is {verb} to {bits} fraction bits every {tile} terms."
        yield _NarrowSum(partial(_rounded_by, rule, bits, -126), tile, running=True).mistake(summary, bits)


def weak_accumulator(model: mxref.Accumulator) -> Mistake:
    summary = f'It sums as {model}: {describe(model)}. If that is meant, declare accumulator="{model}".'
    return Mistake(
        cause("narrow-sum", summary), "sums", lambda a, b: mxref.gemm(a, b, np.float64, model), envelope=model
    )
