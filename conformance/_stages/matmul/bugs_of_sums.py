"""Bugs in summing, which show only on some values."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.bug import Bug, Steps, bending, stored_in
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import BFLOAT16, FLOAT16, FLOAT32, rounded, through
from conformance._stages.matmul.accumulators import in_words
from conformance._stages.matmul.operands import in_each_and_both
from conformance._stages.matmul.problem import SIDES

TILES = (64, 128, 32, 16, 256, 512)


def bugs(of_integers: bool) -> Iterator[Bug]:
    def without_nan(values: Array, _: Steps) -> Array:
        return np.where(np.isnan(values), 0.0, values)

    yield from in_each_and_both(
        {side: [bending("nan-lost", "NaN is taken for zero.", terms=without_nan)] for side in SIDES}
    )
    yield bending("nan-lost", "A NaN result comes out as zero.", unrounded=without_nan)
    for dtype in (BFLOAT16, FLOAT16):
        limits = ml_dtypes.finfo(dtype)
        cut = partial(lambda x, _, bits, emin: rounded(x, bits, emin, np.trunc), bits=limits.nmant, emin=limits.minexp)
        yield bending("output-truncated", f"The sum is truncated to {dtype.name}, not rounded.", unrounded=cut)
        yield bending("narrow-sum", f"The result passes through {dtype.name}.", unrounded=stored_in(dtype))
    for dtype in (FLOAT32, BFLOAT16, FLOAT16) if of_integers else (BFLOAT16, FLOAT16):
        yield from _narrow_sums(dtype)
    yield from short_sums(13)


def early_roundings(a: Kind, b: Kind) -> Iterator[Bug]:
    """A scale for a whole row may be applied last, to a sum that already has the output's dtype."""

    def twice(total: Array, steps: Steps, sides: str) -> Array:
        scale = math.prod(steps[f"{side}_scale"] for side in sides)
        return np.where(np.isfinite(scale) & (scale != 0), through(total / scale, steps.dtype) * scale, total)

    late = [side for side, kind in zip(SIDES, (a, b), strict=True) if kind.block_shape[1] == mxref.WHOLE]
    # The few outputs that show it seldom tell whose scale it is.
    summary = "The sum is rounded to the output dtype before the last scale is applied, and again after it."
    for sides in dict.fromkeys((*late[::-1], "".join(late))) if late else ():
        yield bending("narrow-intermediate", summary, b_scale=lambda s, _: s, unrounded=partial(twice, sides=sides))


def _summing(summary: str, product: Callable[[Array, Array], Array], envelope: mxref.Accumulator) -> Bug:
    return replace(bending("narrow-sum", summary, sums=lambda *_: product), envelope=envelope)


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

    def bug(self, summary: str, bits: int, sum_type: str = "float32") -> Bug:
        # One bit fewer covers rounding both a part and the total.
        terms = min(self.length or (256 if self.count == 1 else 16), 256)
        envelope = mxref.get_accumulator(f"ampere_16bit,terms={terms},sum_bits={max(bits - 1, 1)},sum_type={sum_type}")
        return _summing(summary, self, envelope)


def _narrow_sums(dtype: np.dtype[Any]) -> Iterator[Bug]:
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
        yield way.bug(summary, ml_dtypes.finfo(dtype).nmant, "float16" if dtype == FLOAT16 else "float32")


def short_sums(bits: int) -> Iterator[Bug]:
    """A running sum with float32's range and fewer fraction bits."""
    for tile, (verb, rule) in itertools.product(TILES, (("truncated", np.trunc), ("rounded", np.rint))):
        summary = f"The running sum is {verb} to {bits} fraction bits every {tile} terms."
        yield _NarrowSum(partial(rounded, fraction_bits=bits, emin=-126, to_integer=rule), tile, running=True).bug(
            summary, bits
        )


def weak_accumulator(model: mxref.Accumulator) -> Bug:
    summary = f'It sums as {model}: {in_words(model)}. If that is meant, declare accumulator="{model}".'
    bug = _summing(summary, lambda a, b: mxref.gemm(through(a, FLOAT32), through(b, FLOAT32), np.float64, model), model)
    return replace(bug, answer={"accumulator": str(model)})
