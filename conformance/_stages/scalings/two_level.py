"""Block scales under one float32 scale for the tensor, as in NVFP4. Without that, e4m3 scales take it to be 1."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bend, Bug, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.keywords import Keywords
from conformance._core.kind import Kind
from conformance._core.numbers import FLOAT32_NORMAL, flushed, is_power_of_two, through, values_of, widen
from conformance._core.signature import Parameter
from conformance._stages.cast.trial import ANY, Answer, CastSteps, Choices, Comparison, Questions, Trial, question
from conformance._stages.scalings import float_bugs, orders, ties
from conformance._stages.scalings.base import (
    Scaling,
    around,
    bounded_quotients,
    bounded_scales,
    if_adjacent,
    without_zero_divisions,
)
from conformance._stages.scalings.float_scales import misread_scales, ordinary_codes

# A block below this may reach float32's subnormals on its way, if the tensor scale is that small too.
_TINY_BLOCK = 2.0**-100
# Half a subnormal step, which a scale of up to 2^9 may then multiply.
_UNDERFLOW = 2.0**-141

# How a subject may get the tensor scale wrong as a whole, whatever it then does with it.
_MISUSED_TENSOR_SCALES = (
    bending("tensor-scale-ignored", "The tensor scale is ignored.", tensor_scale=lambda g, _: np.ones_like(g)),
    bending(
        "tensor-scale-inverted",
        "The tensor scale is inverted: it divides where it should multiply.",
        tensor_scale=lambda g, _: 1 / g,
    ),
    bending("tensor-scale-twice", "The tensor scale is applied twice.", tensor_scale=lambda g, _: g * g),
)


class TwoLevel(Scaling):
    is_exact = False

    @property
    def _is_e4m3(self) -> bool:
        return self.kind.scale.name == "e4m3"

    @property
    def has_floors(self) -> bool:
        return not self._is_e4m3

    @property
    def least_inf_scale(self) -> int:
        return int(self.kind.scale_codes(self.kind.range / self.kind.max))

    @property
    def pin(self) -> float:
        return self.kind.max

    def choose(self, steps: CastSteps, amax: Array) -> tuple[Array, Array]:
        choices, kind = steps.choices, self.kind
        if choices.scale_step == ANY:
            exact = orders.SCALE_STEPS["exact"](amax, _factors(steps))
            is_forced = choices.exact_scale_ties and _has_exact_tensor_scale(steps)
            wanted = [
                exact,
                *around(exact, np.where(is_forced & (exact == exact.astype(np.float32)), 0, orders.RADIUS)),
            ]
        else:
            wanted = [orders.SCALE_STEPS[choices.scale_step](amax, _factors(steps))]
        guard = orders.LEAST_SCALES[choices.least_scale if self._is_e4m3 else "may be 0"]
        scales = bounded_scales(steps, wanted, lambda values: guard(kind.scale_codes(values)))
        rounded = kind.scale_codes(steps["wanted"])
        steps.telling["least_scale"] = (rounded < orders.LEAST_NORMAL_BYTE) & (amax > 0)
        # Where a step underflows float32, a library cannot tell the block from one of zeros.
        is_tiny = (amax < self.kind.max * FLOAT32_NORMAL) | (steps["wanted"] < FLOAT32_NORMAL)
        looks_empty = is_tiny & (rounded == 0) & (not choices.exact)
        return scales, (amax == 0) | looks_empty

    def unrounded(self, steps: CastSteps) -> Array:
        step = "exact" if steps.choices.scale_step == ANY else steps.choices.scale_step
        return widen(orders.SCALE_STEPS[step](steps["amax"], _factors(steps)))

    def divide(self, steps: CastSteps, x: Array, divisor: Array) -> list[Array]:
        if (step := steps.choices.element_step) != ANY:
            ends = [orders.ELEMENT_STEPS[step](x, divisor.astype(np.float32), _factors(steps))]
        else:
            ends = bounded_quotients(steps, x, divisor, _radius(steps, divisor))
        return without_zero_divisions(ends, x, divisor)

    def multiply(self, steps: CastSteps, element: Array, factor: Array) -> list[Array]:
        if (step := steps.choices.product_step) != ANY:
            parts = element.astype(np.float32), factor.astype(np.float32)
            return [widen(orders.PRODUCT_STEPS[step](*parts, _factors(steps)))]
        exact = element * (factor * steps.trial.multiplier)
        low, high = around(exact, _radius(steps, factor))
        if self._may_underflow(steps.trial):
            slack = np.copysign(np.where(exact == 0, 0, _UNDERFLOW), exact)
            return [low - slack, high + slack]
        return [low, high]

    def unbounded(self, steps: CastSteps) -> Array | None:
        if self._is_e4m3 and (steps.choices.element_step != ANY or not self._may_underflow(steps.trial)):
            return None
        is_beyond = ((steps["wanted"] < _TINY_BLOCK) | (steps["wanted"] > 1 / _TINY_BLOCK)) & (not self._is_e4m3)
        return np.asarray(
            (steps["amax"] > 0) & np.isfinite(steps["amax"]) & ((steps["amax"] < _TINY_BLOCK) | is_beyond)
        )

    def _may_underflow(self, trial: Trial) -> bool:
        return bool(0 < trial.multiplier * self.kind.scale.least * self.kind.least / 2 < FLOAT32_NORMAL)

    def reference_keywords(self, choices: Choices, multiplier: float) -> dict[str, Any]:
        return (
            {"tensor_scale": np.clip(np.float32(multiplier), 2.0**-126, 2.0**126)} if self.kind.has_tensor_scale else {}
        )

    def keywords(self, narrows: bool) -> Keywords:
        return {"nvfp4_order": orders.quantize_order if narrows else orders.dequantize_order}

    def questions(self, narrows: bool) -> Questions:
        return question("least_scale", orders.LEAST_SCALES) if narrows and self._is_e4m3 else {}

    def habits(self, narrows: bool) -> Mapping[str, Sequence[Any]]:
        if not narrows:
            return {"product_step": tuple(orders.PRODUCT_STEPS)}
        steps = {"scale_step": tuple(orders.SCALE_STEPS), "element_step": orders.FLOAT32_ELEMENT_STEPS}
        return {**steps, "least_scale": tuple(orders.LEAST_SCALES)}

    def shown(self, trials: Sequence[Trial]) -> Answer:
        return ties.shown(trials)

    def presets(self, divides: bool) -> Mapping[str, Answer]:
        usual = _usual_order(divides)
        return {usual: orders.QUANTIZE_ORDERS[usual], **orders.QUANTIZE_ORDERS}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        order, is_exact = options.get("nvfp4_order"), options.get("exact")
        if not (order or is_exact):
            return {}
        if not narrows:
            return {"product_step": orders.product_step(order or "exact")}
        order = order or _usual_order(parameter.divides)
        steps = orders.quantize_steps(order)
        if is_exact:
            value = values_of(mxref.ELEMENTS["e4m3"])[orders.ZERO_BLOCK_SCALES.get(order, 0)]
            return {**steps, "zero_block_scale": int(self.kind.scale_codes(value))}
        if order in orders.APPROXIMATE_ORDERS:
            return {**steps, "scale_step": ANY, "element_step": ANY}
        if order == "modelopt":
            return {
                **steps,
                "least_scale": (steps["least_scale"], orders.quantize_steps("modelopt_0.49")["least_scale"]),
            }
        return steps

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        return {"nvfp4_order": orders.order_text(choices) if narrows else choices.product_step}

    def ordinary_scales(self, rng: np.random.Generator, count: int) -> Array:
        scales = values_of(mxref.ELEMENTS["e4m3"])[rng.integers(0x08, 0x7F, (count, 1))]
        return self.kind.scale_values(self.kind.scale_codes(scales))

    def ordinary_bytes(self, rng: np.random.Generator, count: int) -> Array:
        if self.kind.scale.name != "e4m3":
            return ordinary_codes(self.kind, rng, count)
        return rng.integers(0x08, 0x7F, count, np.uint8)

    @cached_property
    def thresholds(self) -> Array:
        # Around every e4m3 scale lie ties, at one of these ratios to it.
        return np.array([self.pin, *(self.pin + self.pin / (2 * significand) for significand in range(8, 16))])

    def fitted_causes(self, narrows: bool) -> Iterable[str]:
        return *super().fitted_causes(narrows), *(("tensor-scale-choice",) if narrows else ())

    def choosing_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterator[Bug]:
        yield from self.fixed_choosing_bugs
        kind, wrong = self.kind, comparison.wrong_scales[..., 0]
        scales = kind.scale_values(trial.scales[wrong][:, 0]) * trial.multiplier
        top = np.float32(np.round(np.median(np.nan_to_num(trial.amax[wrong][:, 0] / scales))))
        if 0 < top < 1e4 and top != kind.max:
            summary = f"A block scale takes the largest magnitude to {top:g}, not to {kind.max:g}."
            for step in (lambda a, g: a / (top * g), lambda a, g: a / top / g):
                bend = partial(lambda _, steps, step: step(steps["amax"], _factors(steps).g), step=step)
                yield fitted(bending("scale-offset", summary, wanted=bend))

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        return [
            *(_e4m3_scales(self.kind) if self._is_e4m3 else float_bugs.of_storing(self.kind)),
            *_misplaced_factors(),
        ]

    def dividing_bugs(self) -> Iterable[Bug]:
        return *_MISUSED_TENSOR_SCALES, *_roughly(_MISUSED_TENSOR_SCALES, codes=_if_near_tie), *_quotients()

    def reading_bugs(self) -> Iterator[Bug]:
        yield from _MISUSED_TENSOR_SCALES
        yield from misread_scales(self.kind)
        for dtype in ("bfloat16", "float16"):
            yield bending("narrow-scale", f"The tensor scale passes through {dtype}.", tensor_scale=stored_in(dtype))

    def multiplying_bugs(self) -> Iterable[Bug]:
        return *_roughly(_MISUSED_TENSOR_SCALES, result=if_adjacent), *_products()


def _usual_order(divides: bool) -> str:
    return "compressed_tensors" if divides else "modelopt"


def _factors(steps: CastSteps) -> orders.Factors:
    return orders.factors(steps.kind, steps.trial.factor, steps.trial.divides)


def _has_exact_tensor_scale(steps: CastSteps) -> bool:
    return steps.choices.exact_tensor_scale and bool(is_power_of_two(steps.trial.factor))


def _radius(steps: CastSteps, scales: Array) -> Array:
    """Powers of two have exact products and reciprocals, so under them every order gives the same bits."""
    # An amax is no power of two, and a dequantizer has no ties by which to show what it makes of one.
    is_exact = _has_exact_tensor_scale(steps) and (steps.trial.narrows or not steps.trial.from_amax)
    return np.where(is_power_of_two(scales) & is_exact, 0, orders.RADIUS)


def _roughly(bugs: Iterable[Bug], **bends: Bend) -> list[Bug]:
    """The same to within a rounding or two, for which there are too many orders to list."""
    return [fitted(replace(bug, bends={**bug.bends, **bends})) for bug in bugs]


def _if_near_tie(codes: Array, steps: CastSteps) -> Array:
    quotient, actual = widen(np.nan_to_num(steps["quotient"])), steps.trial.actual
    low, high = (mxref.encode(quotient * (1 + side * 2.0**-21), steps.kind.element) for side in (-1, 1))
    return np.where((actual == low) | (actual == high), actual, codes)


def _e4m3_scales(kind: Kind) -> Iterator[Bug]:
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


def _misplaced_factors() -> Iterator[Bug]:
    summary = "The tensor scale is left out of the block scales."
    yield bending("tensor-scale-ignored", summary, wanted=lambda _, steps: steps["amax"] / _factors(steps).top)
    summary = "The tensor scale is applied twice in the block scales."
    yield bending("tensor-scale-twice", summary, wanted=lambda wanted, steps: wanted / _factors(steps).g)


def _narrow_sixth(wanted: Array, steps: CastSteps, dtype: str) -> Array:
    return np.asarray(through(steps["amax"] / _factors(steps).top, dtype) * _factors(steps).G)


def _quotients() -> Iterator[Bug]:
    def dividing(step: Callable[[Array, Array, orders.Factors], Array]) -> Bend:
        def bend(quotient: Array, steps: CastSteps) -> Array:
            x, s = steps["input"], steps["divisor"].astype(np.float32)
            return np.where((x == 0) | (s == 0), quotient, step(x, s, _factors(steps)))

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
    yield bending("tensor-scale-twice", summary, quotient=lambda q, steps: q / _factors(steps).g)
    summary = "Elements are multiplied by the tensor scale where they should be divided by it."
    yield bending("tensor-scale-inverted", summary, quotient=dividing(lambda x, s, f: x * f.g / s))


def _products() -> Iterator[Bug]:
    def multiplying(step: Callable[..., Array], dtype: str) -> Bend:
        def bend(product: Array, steps: CastSteps) -> Array:
            e, s = (steps[name].astype(np.float32) for name in ("element", "factor"))
            return step(e, s, _factors(steps), partial(through, dtype=dtype)).astype(np.float64)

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
