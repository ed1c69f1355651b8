"""An operand's values, and what decides how a sum of their products may round."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, Steps
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import BFLOAT16, FLOAT16, FLOAT32_NORMAL, in_blocks, in_rows, through
from conformance._core.tensor import Tensor
from conformance._stages.dequantize.model import decode, fetch, fetch_zero_points
from conformance._stages.matmul.accumulators import scales_sums
from conformance._stages.matmul.problem import Side


@dataclass(frozen=True)
class Rules:
    """`envelope` is the weakest lawful accumulator. `model` gives all bits: on any input if `declared`, else where no
    choice that probes cannot see has a say. `folds`: tensor scales are rounded into bf16 operands. `dequantizes`:
    operands may be rounded to 16 bits once they are scaled.
    """

    dtype: np.dtype[Any]
    envelope: mxref.Accumulator
    model: mxref.Accumulator | None = None
    declared: bool = False
    folds: bool = False
    flushes: bool = False
    dequantizes: bool = True


def _in_runs(tensor: Tensor) -> tuple[Array, Array, Array | None]:
    codes = in_blocks(tensor.codes, tensor.kind.width)
    scales = tensor.per_run(tensor.scales) if tensor.kind.scaled else np.zeros(codes.shape[:2], np.uint8)
    return (
        codes,
        scales[..., None],
        None if tensor.zero_points is None else tensor.per_run(tensor.zero_points)[..., None],
    )


def fetched(tensor: Tensor, side: Side, rules: Rules, bugs: Sequence[Bug]) -> Tensor:
    """The operand that a kernel with these bugs works on, with scales of its own for each row."""
    steps, result = Steps(tensor.kind, rules.dtype, bugs, side), tensor.by_row()
    if steps.bends("fetched", "scale_bytes", "zero_codes") and tensor.codes.size:
        codes, scales, zero_points = _in_runs(tensor)
        codes, scales = fetch(steps, codes, scales)
        result = result.with_codes(in_rows(codes, tensor.k)).with_scales(result.kind.per_block(scales[..., 0]))
        if (zero_points := fetch_zero_points(steps, zero_points)) is not None:
            result = result.with_zero_points(result.kind.per_block(zero_points[..., 0]))
    if tensor.tensor_scale is not None and steps.bends("tensor_scale"):
        result = result.with_tensor_scale(steps.step("tensor_scale", tensor.tensor_scale))
    return result


class Terms:
    """`nominal` bounds what each value may count for in a partial sum, and `slack` how far it may be rounded first."""

    def __init__(self, matrix: Tensor, other: Kind, side: Side, rules: Rules, bugs: Sequence[Bug]) -> None:
        kind, k = matrix.kind, matrix.k
        self.kind, self._k = kind, k
        self._steps = steps = Steps(kind, rules.dtype, bugs, side)
        element, factor = decode(steps, *_in_runs(matrix))
        self.values = steps.step("terms", in_rows(steps.step("product", element * factor), k))
        self.tensor_scale = 1.0 if matrix.tensor_scale is None else float(matrix.tensor_scale)
        self.finite = bool(np.isfinite(np.abs(self.values).max(initial=0.0)))
        size, self.factors = _sizes(self.values, self.finite), _sizes(factor[..., 0], False)
        self.quantum = lowest_bits(size)
        if kind.has_zero_point:
            # A kernel may sum the elements' and the zero points' products apart.
            offsets = kind.per_element(np.abs(steps["zero_point"][..., 0]) * self.factors, k)
            self.quantum, size = np.minimum(self.quantum, lowest_bits(offsets)), size + 2 * offsets
        self.least_quantum = self.quantum.min(axis=1, initial=np.inf)
        self.beyond = size.max(axis=1, initial=0.0) >= 2.0**128
        # Whether its scales may multiply sums, and the rows in which doing so can round.
        self.is_apart = scales_sums(kind, rules.envelope) or kind.has_wide_scales
        self.is_fine = np.asarray(self.is_apart & (np.frexp(self.factors)[0] > 0.5).any(axis=1))
        changes = (*self._dequantized(other, rules), *self._underflows(size, rules))
        self.slack = np.fmax.reduce(changes) if any(change.any() for change in changes) else None
        # Hardware aligns a subnormal as if it were the least normal number.
        floor = np.fmax(self.factors * kind.least_normal, FLOAT32_NORMAL)
        self.nominal = np.where(size > 0, np.maximum(size, kind.per_element(floor, k)), 0.0)
        if self.slack is not None:
            self.beyond |= np.isinf(self.slack).any(axis=1)
            self.slack[~np.isfinite(self.slack)] = 0
            self.nominal += self.slack
        if bugs or kind.has_wide_scales or self.slack is not None:
            # The bound takes float32's precision and a little more than its range.
            self.nominal = _truncated(np.minimum(self.nominal, 2.0**190), 23, upwards=True)

    @cached_property
    def bare(self) -> tuple[Array, Array]:
        """`nominal` and `quantum` of what is multiplied if the scales multiply sums."""
        if not self.is_apart:
            return self.nominal, self.quantum
        size = in_rows(_sizes(self._steps["element"], False), self._k)
        quantum = lowest_bits(size)
        if self.kind.has_zero_point:
            size, quantum = size + self.kind.max, np.full_like(size, self.kind.least)
        return np.where(size > 0, np.maximum(size, self.kind.least_normal), 0.0), quantum

    def scale_range(self) -> tuple[Array, Array]:
        """For each row, the least and the greatest of 1 and the scales that may multiply sums."""
        live = self.is_apart & (self.factors > 0)
        return self.factors.min(axis=1, where=live, initial=1.0), self.factors.max(axis=1, where=live, initial=1.0)

    def _underflows(self, size: Array, rules: Rules) -> Iterator[Array]:
        if self.least_quantum.min(initial=np.inf) < 2.0**-133:
            yield np.where(size % 2.0**-133 != 0, 2.0**-133, 0.0)
        if rules.flushes:
            tiny_scale = self.kind.per_element(self.factors < FLOAT32_NORMAL, self._k)
            yield np.where((size < FLOAT32_NORMAL) | tiny_scale, size, 0.0)

    def _dequantized(self, other: Kind, rules: Rules) -> Iterator[Array]:
        """By how much each lawful way of rounding the values changes them."""
        kind, values, declared = (
            self.kind,
            np.where(np.isfinite(self.values), self.values, 0.0),
            rules.envelope.operands,
        )
        is_long = kind.precision + (kind.scale.mantissa_bits if kind.scaled else 0) > 8
        dtypes = {FLOAT16} if declared == "fp16" else {BFLOAT16} if declared == "bf16" and is_long else set()
        if kind.scaled and is_long and (rules.dequantizes or declared == "tf32"):
            yield np.abs(_truncated(values, 10) - values)
        if kind.scaled and is_long and rules.dequantizes:
            dtypes |= {BFLOAT16} | ({FLOAT16} & {other.dtype, rules.dtype, kind.scale_dtype})
        for dtype in dtypes:
            yield np.abs(through(values, dtype) - values)
        if kind.has_wide_scales and other.dtype in dtypes:
            # Each block's few codes are far less work than its elements.
            by_code = len(kind.table) < kind.width and not self._steps.bends("element", "zero_point")
            elements = kind.table if by_code else self._steps["element"]
            change = reduce(np.fmax, self._in_arithmetic_of(other.dtype, elements))
            yield in_rows(np.take_along_axis(change, self._steps["code"], -1) if by_code else change, self._k)

    def _in_arithmetic_of(self, dtype: np.dtype[Any], element: Array) -> Iterator[Array]:
        """The same for a kernel that decodes its weights step by step in its activations' dtype, or the scales' own."""
        kind, factor = self.kind, self._steps["factor"]
        zero = self._steps["zero_point"] if kind.has_zero_point else np.zeros(1)
        exact = (element - zero) * factor
        # torch's int4 kernels count elements and zero points from the middle code.
        origins = {0.0, np.ceil(kind.table.mean())} if kind.has_zero_point else ()
        for inner in dict.fromkeys((dtype, kind.scale_dtype)):
            narrow = partial(through, dtype=inner)
            scale = narrow(factor)
            ways = [through(narrow((element - zero) * scale), dtype)]
            for origin in origins:
                product, offset = (element - origin) * scale, narrow((zero - origin) * scale)
                ways += [product - offset, *(through(narrow(p - offset), dtype) for p in (product, narrow(product)))]
            for way in ways:
                yield np.where(np.isfinite(exact), np.nan_to_num(np.abs(way - exact), nan=np.inf, posinf=np.inf), 0.0)


def _truncated(values: Array, fraction_bits: int, upwards: bool = False) -> Array:
    """Finite values with so many fraction bits, rounded toward zero or away from it."""
    dropped = (1 << 52 - fraction_bits) - 1
    bits = np.ascontiguousarray(values).view(np.int64)
    return np.asarray((bits + dropped if upwards else bits) & ~dropped).view(np.float64)


def _sizes(values: Array, are_finite: bool) -> Array:
    return np.asarray(np.abs(values) if are_finite else np.where(np.isfinite(values), np.abs(values), 0.0))


def lowest_bits(size: Array) -> Array:
    """The value of each number's lowest set bit, and Inf for zero."""
    bits = np.ascontiguousarray(size).view(np.int64)
    rest = np.where(bits & (1 << 52) - 1, bits & bits - 1, 0).view(np.float64)
    return np.where(size > 0, size - rest, np.inf)
