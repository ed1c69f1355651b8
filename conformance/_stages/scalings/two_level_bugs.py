"""Ways to go wrong with a tensor scale, and with the e4m3 scales under it."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import mxref
from conformance._core.bug import Bend, Bug, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import flushed, through, widen
from conformance._stages.cast.trial import CastSteps
from conformance._stages.scalings import orders

# How a subject may get the tensor scale wrong as a whole, whatever it then does with it.
MISUSED_TENSOR_SCALES = (
    bending("tensor-scale-ignored", "The tensor scale is ignored.", tensor_scale=lambda g, _: np.ones_like(g)),
    bending(
        "tensor-scale-inverted",
        "The tensor scale is inverted: it divides where it should multiply.",
        tensor_scale=lambda g, _: 1 / g,
    ),
    bending("tensor-scale-twice", "The tensor scale is applied twice.", tensor_scale=lambda g, _: g * g),
)


def factors_of(steps: CastSteps) -> orders.Factors:
    return orders.factors(steps.kind, steps.trial.factor, steps.trial.divides)


def roughly(bugs: Iterable[Bug], **bends: Bend) -> list[Bug]:
    """The same to within a rounding or two, for which there are too many orders to list."""
    return [fitted(replace(bug, bends={**bug.bends, **bends})) for bug in bugs]


def if_near_tie(codes: Array, steps: CastSteps) -> Array:
    quotient, actual = widen(np.nan_to_num(steps["quotient"])), steps.trial.actual
    low, high = (mxref.encode(quotient * (1 + side * 2.0**-21), steps.kind.element) for side in (-1, 1))
    return np.where((actual == low) | (actual == high), actual, codes)


def of_e4m3_scales(kind: Kind) -> Iterator[Bug]:
    def rounding(wanted: Array, steps: CastSteps, mode: str) -> Array:
        return kind.scale_table[mxref.encode(wanted, kind.scale, rounding=mode)]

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
        yield bending("scale-rounding", summary, wanted=stored_in(dtype))
        summary = f"A block's largest magnitude over 6 is rounded to {dtype} before the tensor scale is applied."
        yield bending("narrow-intermediate", summary, wanted=partial(_narrow_sixth, dtype=dtype))


def misplaced_factors() -> Iterator[Bug]:
    summary = "The tensor scale is left out of the block scales."
    yield bending("tensor-scale-ignored", summary, wanted=lambda _, steps: steps["amax"] / factors_of(steps).top)
    summary = "The tensor scale is applied twice in the block scales."
    yield bending("tensor-scale-twice", summary, wanted=lambda wanted, steps: wanted / factors_of(steps).g)


def _narrow_sixth(wanted: Array, steps: CastSteps, dtype: str) -> Array:
    return np.asarray(through(steps["amax"] / factors_of(steps).top, dtype) * factors_of(steps).G)


def of_quotients() -> Iterator[Bug]:
    def dividing(step: Callable[[Array, Array, orders.Factors], Array]) -> Bend:
        def bend(quotient: Array, steps: CastSteps) -> Array:
            x, s = steps["input"], steps["divisor"].astype(np.float32)
            return np.where((x == 0) | (s == 0), quotient, step(x, s, factors_of(steps)))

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
        narrow = partial(lambda x, s, f, dtype: x * through(one / (s * f.g), dtype), dtype=dtype)
        yield bending("narrow-scale", f"The reciprocal of the scale passes through {dtype}.", quotient=dividing(narrow))
    summary = "The tensor scale is in the block scales but is left out when the elements are divided."
    yield bending("tensor-scale-ignored", summary, quotient=dividing(lambda x, s, f: x / s))
    summary = "The tensor scale is applied twice when the elements are divided."
    yield bending("tensor-scale-twice", summary, quotient=lambda q, steps: q / factors_of(steps).g)
    summary = "Elements are multiplied by the tensor scale where they should be divided by it."
    yield bending("tensor-scale-inverted", summary, quotient=dividing(lambda x, s, f: x * f.g / s))


def of_products() -> Iterator[Bug]:
    def multiplying(step: Callable[..., Array], dtype: str) -> Bend:
        def bend(product: Array, steps: CastSteps) -> Array:
            e, s = (steps[name].astype(np.float32) for name in ("element", "factor"))
            return step(e, s, factors_of(steps), partial(through, dtype=dtype)).astype(np.float64)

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
