"""Block scales under one float32 scale for the tensor, as in NVFP4. Without that, e4m3 scales take it to be 1."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, bending, fitted, stored_in
from conformance._core.case import Array
from conformance._core.keywords import Keywords
from conformance._core.numbers import FLOAT32_NORMAL, is_power_of_two, values_of, widen
from conformance._core.parameter import Parameter
from conformance._stages.cast.trial import ANY, Answer, CastSteps, Choices, Comparison, Questions, Trial, question
from conformance._stages.scalings import float_bugs, orders, ties, two_level_bugs
from conformance._stages.scalings.base import (
    Scaling,
    around,
    bounded_quotients,
    bounded_scales,
    if_adjacent,
    without_zero_divisions,
)
from conformance._stages.scalings.float_scales import misread_scales, ordinary_codes
from conformance._stages.scalings.two_level_bugs import factors_of

# A block below this may reach float32's subnormals on its way, if the tensor scale is that small too.
_TINY_BLOCK = 2.0**-100
# Half a subnormal step, which a scale of up to 2^9 may then multiply.
_UNDERFLOW = 2.0**-141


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
            exact = orders.SCALE_STEPS["exact"](amax, factors_of(steps))
            is_forced = choices.exact_scale_ties and _has_exact_tensor_scale(steps)
            wanted = [
                exact,
                *around(exact, np.where(is_forced & (exact == exact.astype(np.float32)), 0, orders.RADIUS)),
            ]
        else:
            wanted = [orders.SCALE_STEPS[choices.scale_step](amax, factors_of(steps))]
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
        return widen(orders.SCALE_STEPS[step](steps["amax"], factors_of(steps)))

    def divide(self, steps: CastSteps, x: Array, divisor: Array) -> list[Array]:
        if (step := steps.choices.element_step) != ANY:
            ends = [orders.ELEMENT_STEPS[step](x, divisor.astype(np.float32), factors_of(steps))]
        else:
            ends = bounded_quotients(steps, x, divisor, _radius(steps, divisor))
        return without_zero_divisions(ends, x, divisor)

    def multiply(self, steps: CastSteps, element: Array, factor: Array) -> list[Array]:
        if (step := steps.choices.product_step) != ANY:
            parts = element.astype(np.float32), factor.astype(np.float32)
            return [widen(orders.PRODUCT_STEPS[step](*parts, factors_of(steps)))]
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
                bend = partial(lambda _, steps, step: step(steps["amax"], factors_of(steps).g), step=step)
                yield fitted(bending("scale-offset", summary, wanted=bend))

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        return [
            *(two_level_bugs.of_e4m3_scales(self.kind) if self._is_e4m3 else float_bugs.of_storing(self.kind)),
            *two_level_bugs.misplaced_factors(),
        ]

    def dividing_bugs(self) -> Iterable[Bug]:
        return (
            *two_level_bugs.MISUSED_TENSOR_SCALES,
            *two_level_bugs.roughly(two_level_bugs.MISUSED_TENSOR_SCALES, codes=two_level_bugs.if_near_tie),
            *two_level_bugs.of_quotients(),
        )

    def reading_bugs(self) -> Iterator[Bug]:
        yield from two_level_bugs.MISUSED_TENSOR_SCALES
        yield from misread_scales(self.kind)
        for dtype in ("bfloat16", "float16"):
            yield bending("narrow-scale", f"The tensor scale passes through {dtype}.", tensor_scale=stored_in(dtype))

    def multiplying_bugs(self) -> Iterable[Bug]:
        return *two_level_bugs.roughly(
            two_level_bugs.MISUSED_TENSOR_SCALES, result=if_adjacent
        ), *two_level_bugs.of_products()


def _usual_order(divides: bool) -> str:
    return "compressed_tensors" if divides else "modelopt"


def _has_exact_tensor_scale(steps: CastSteps) -> bool:
    return steps.choices.exact_tensor_scale and bool(is_power_of_two(steps.trial.factor))


def _radius(steps: CastSteps, scales: Array) -> Array:
    """Powers of two have exact products and reciprocals, so under them every order gives the same bits."""
    # An amax is no power of two, and a dequantizer has no ties by which to show what it makes of one.
    is_exact = _has_exact_tensor_scale(steps) and (steps.trial.narrows or not steps.trial.from_amax)
    return np.where(is_power_of_two(scales) & is_exact, 0, orders.RADIUS)
