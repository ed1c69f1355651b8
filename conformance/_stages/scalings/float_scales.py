"""One level of scales that are floats, as in FP8 with float32 scales, and integers with zero points."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, bending
from conformance._core.case import Array
from conformance._core.keywords import Keywords, named, number
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS, flushed, is_power_of_two, power_above, through, values_of, widen
from conformance._core.parameter import Parameter
from conformance._core.text import number_text
from conformance._stages.cast.trial import ANY, Answer, CastSteps, Choices, Comparison, Questions, Trial, question
from conformance._stages.scalings import float_bugs, ties
from conformance._stages.scalings.base import (
    Scaling,
    around,
    bounded_quotients,
    bounded_scales,
    byte_as,
    without_zero_divisions,
)
from conformance._stages.scalings.orders import RADIUS

_float32 = partial(through, dtype="float32")

# The lawful ways to a value from an element e, its zero point z and its scale s. Each product is exact in float64.
_PRODUCTS: Mapping[str, Callable[[Array, Array | int, Array], Array]] = {
    "exact": lambda e, z, s: (e - z) * s,
    "float32": lambda e, z, s: _float32((e - z) * s),
}
_PRODUCTS_WITH_ZERO_POINTS: Mapping[str, Callable[[Array, Array | int, Array], Array]] = {
    **_PRODUCTS,
    "e·s - z·s": lambda e, z, s: _float32(_float32(e * s) - _float32(z * s)),
    "fma(e, s, -z·s)": lambda e, z, s: _float32(e * s - _float32(z * s)),
    "fma(-z, s, e·s)": lambda e, z, s: _float32(_float32(e * s) - z * s),
}


# The known float32 steps. `a` is a block's largest magnitude, `s` its scale, and `max` what `a` is taken to.
SCALE_STEPS: Mapping[str, Callable[[Array, np.float32], Array]] = {
    "a/max": lambda a, top: a / top,
    "a·(1/max)": lambda a, top: a * (1 / top),
    "1/(max/a)": lambda a, top: 1 / (top / a),
}
ELEMENT_STEPS: Mapping[str, Callable[[Array, Array, Array], Array]] = {
    "x/s": lambda x, s, ratio: x / s,
    "x·(1/s)": lambda x, s, ratio: x * (1 / s),
    "x·(max/a)": lambda x, s, ratio: x * ratio,
}
_ORDER = re.compile(r"scale (\S+), element (\S+)")
# A float32 logarithm of a scale near 2^±127 is this far off. Rounding up from it is harmless.
_LOG2_RADIUS = 2.0**-16
# Beyond this and its inverse, a scale or its reciprocal may be no normal float32.
_FARTHEST = 2.0**125
# The largest scale, other than 1, that a kernel gives a block that it takes for empty.
_MOST_GUARD = 2.0**-10


class FloatScales(Scaling):
    is_exact = False

    @property
    def pin(self) -> float:
        return self.kind.max

    @property
    def tops(self) -> Sequence[float]:
        """What libraries take a largest magnitude to. vLLM stops short in e4m3fnuz; integers have half a step more."""
        element = self.kind.element
        if element.is_integer and element.signed:
            return self.kind.max, self.kind.max + self.kind.unit / 2
        return (self.kind.max, 224.0) if element.name == "e4m3fnuz" else (self.kind.max,)

    def top(self, choices: Choices) -> np.float32:
        return np.float32(choices.scale_to or self.tops[0])

    @property
    def has_floors(self) -> bool:
        return True

    @property
    def least_inf_scale(self) -> int:
        return int(self.kind.scale_codes(_FARTHEST / self.kind.max))

    def choose(self, steps: CastSteps, amax: Array) -> tuple[Array, Array]:
        choices, kind = steps.choices, self.kind
        rounds_up = choices.scale_rule == "round_up"
        amax = in_arithmetic(steps, amax)
        if choices.scale_step == ANY:
            exact = widen(amax) / self.top(choices)
            wanted = [exact, *around(exact, _LOG2_RADIUS if rounds_up else RADIUS)]
        else:
            wanted = [SCALE_STEPS[choices.scale_step](amax, self.top(choices))]
        scales = bounded_scales(steps, wanted, lambda v: kind.scale_codes(power_above(v) if rounds_up else v))
        # Libraries put all sorts of things in place of a scale that rounds to zero.
        is_lost = (kind.scale_codes(steps["wanted"]) == 0) & (not choices.exact)
        return scales, ((amax == 0) | is_lost) & self._may_be_empty(steps)

    def _may_be_empty(self, steps: CastSteps) -> Array:
        """An empty block may have any scale, so a bug that empties one would excuse any fault but for this."""
        scales = self.kind.scale_values(steps.trial.scales)
        if not (self.kind.has_wide_scales and steps.bends("input", "measured", "amax", "wanted")):
            return np.ones(scales.shape, bool)
        is_small = steps.trial.amax <= self.top(steps.choices) * max(self.kind.scale.least, 1 / _FARTHEST)
        return np.asarray(is_small | ~((np.abs(scales) > _MOST_GUARD) & (scales != 1)))

    def unrounded(self, steps: CastSteps) -> Array:
        return widen(steps["wanted"])

    def divide(self, steps: CastSteps, x: Array, divisor: Array) -> list[Array]:
        if (step := steps.choices.element_step) != ANY:
            ratio = self.top(steps.choices) / steps["amax"]
            ends = [ELEMENT_STEPS[step](x, (divisor * self.kind.unit).astype(np.float32), ratio / self.kind.unit)]
        else:
            is_exact = is_power_of_two(divisor) & steps.choices.exact_element_ties
            ends = bounded_quotients(steps, x, divisor * self.kind.unit, np.where(is_exact, 0, RADIUS))
        return without_zero_divisions([in_arithmetic(steps, end) for end in ends], x, divisor)

    def unbounded(self, steps: CastSteps) -> Array | None:
        size = np.abs(steps["extremes"]).max(axis=-1, keepdims=True)
        is_tiny = (steps["wanted"] < 1 / _FARTHEST) & self._may_be_empty(steps)
        return np.asarray(np.isfinite(size) & (size > 0) & (is_tiny | (size > _FARTHEST)))

    def multiply(self, steps: CastSteps, element: Array, factor: Array) -> list[Array]:
        parts = steps["element"], steps["zero_point"] if self.kind.has_zero_point else 0, factor
        if (step := steps.choices.product_step) != ANY:
            return [self._products[step](*parts)]
        products = [product(*parts) for product in self._products.values()]
        return [np.fmin.reduce(products), np.fmax.reduce(products)]

    @property
    def _products(self) -> Mapping[str, Callable[[Array, Array | int, Array], Array]]:
        return _PRODUCTS_WITH_ZERO_POINTS if self.kind.has_zero_point else _PRODUCTS

    def keywords(self, narrows: bool) -> Keywords:
        return (
            {"order": _order, "scale_to": _top, "arithmetic": named(*FLOATS)}
            if narrows
            else {"product": named(*self._products, ANY)}
        )

    def questions(self, narrows: bool) -> Questions:
        if not narrows:
            return {}
        rules = question("scale_rule", ("ratio", "round_up")) if self.kind.scale.has_zero else {}
        return rules | (question("scale_to", (None, *self.tops[1:])) if self.tops[1:] else {})

    def shown(self, trials: Sequence[Trial]) -> Answer:
        return {"exact_element_ties": ties.has_exact_element_ties(trials)} if self.kind.scale.bits == 32 else {}

    def habits(self, narrows: bool) -> Mapping[str, Sequence[Any]]:
        if not narrows:
            return {"product_step": tuple(self._products)}
        # Under a scale of fewer bits, max / a is not its inverse.
        element_steps = tuple(ELEMENT_STEPS)[: 3 if self.kind.scale.bits == 32 else 2]
        return {"scale_step": tuple(SCALE_STEPS), "element_step": element_steps}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        if not narrows:
            product = options.get("product", "exact" if options.get("exact") else None)
            return {"product_step": product} if product else {}
        choices: dict[str, Any] = {
            name: options[name] for name in ("scale_rule", "scale_to", "arithmetic") if name in options
        }
        if order := _ORDER.fullmatch(options.get("order", "scale a/max, element x/s" if options.get("exact") else "")):
            choices["scale_step"], choices["element_step"] = order.groups()
        return choices

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        if not narrows:
            return {"product": choices.product_step}
        described = {"order": f"scale {choices.scale_step}, element {choices.element_step}"}
        if choices.arithmetic != "float32":
            described["arithmetic"] = choices.arithmetic
        if self.kind.scale.has_zero:
            described["scale_rule"] = choices.scale_rule
        return described | ({"scale_to": f"{self.top(choices):g}"} if self.tops[1:] or choices.scale_to else {})

    def ordinary_scales(self, rng: np.random.Generator, count: int) -> Array:
        return self.kind.scale_values(ordinary_codes(self.kind, rng, count)).reshape(-1, 1)

    @cached_property
    def thresholds(self) -> Array:
        # Where a scale reaches a power of two, and where it is a tie of bfloat16 or float16.
        return np.array([self.pin * (1 + step) for step in (0, 2.0**-8, 3 * 2.0**-8, 2.0**-11, 3 * 2.0**-11)])

    @cached_property
    def fixed_choosing_bugs(self) -> list[Bug]:
        return list(float_bugs.of_storing(self.kind))

    def choosing_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterable[Bug]:
        return *self.fixed_choosing_bugs, *float_bugs.of_factors(trial, comparison, float(self.top(choices)))

    def dividing_bugs(self) -> Iterable[Bug]:
        return float_bugs.of_dividing()

    def ordinary_bytes(self, rng: np.random.Generator, count: int) -> Array:
        return ordinary_codes(self.kind, rng, count)

    def reading_bugs(self) -> Iterable[Bug]:
        return misread_scales(self.kind)


def in_arithmetic(steps: CastSteps, values: Array) -> Array:
    return values if steps.choices.arithmetic == "float32" else through(values, steps.choices.arithmetic)


def _order(keyword: str, value: object) -> str:
    order = _ORDER.fullmatch(str(value).strip())
    if not order or order[1] not in (*SCALE_STEPS, ANY) or order[2] not in (*ELEMENT_STEPS, ANY):
        scales, elements = (", ".join((*steps, ANY)) for steps in (SCALE_STEPS, ELEMENT_STEPS))
        raise ValueError(
            f"{keyword}: expected 'scale S, element E', with S among {scales} and E among {elements}; got {value!r}"
        )
    return order.group()


def _top(keyword: str, value: object) -> float:
    if not (top := number(keyword, value)):
        raise ValueError(f"{keyword}: expected a positive number, got {value!r}")
    return top


def ordinary_codes(kind: Kind, rng: np.random.Generator, count: int) -> Array:
    """Scales under which no dtype overflows. Some have short mantissas, so that products fall on ties."""
    scale, top = kind.scale, rng.integers(-3 if kind.emax < 15 else 3, 13, count)
    short = rng.integers(0, scale.mantissa_bits + 1, count) * (rng.random(count) < 0.3)
    mantissas = rng.integers(0, 1 << scale.mantissa_bits, count) >> short << short
    powers = kind.power_scales(np.minimum(top - kind.emax, scale.emax - 1))
    return np.asarray(powers | mantissas, kind.scale_code_dtype)


def misread_scales(kind: Kind) -> Iterator[Bug]:
    """Those that come of a scale's being a float."""
    least = 2.0**kind.scale.emin
    if kind.scale.name == "e4m3":
        for value in (480.0, 448.0, 0.0, 1.0, np.inf):
            summary = f"Scale byte 0x7F is read as {number_text(value)}, not NaN."
            yield bending("scale-nan-as-number", summary, factor=byte_as(0x7F, value))
    if not kind.scale.has_zero:
        return
    yield bending(
        "subnormals-flushed", "Subnormal block scales are read as zero.", factor=lambda s, _: flushed(s, least)
    )
    summary = "Subnormal block scales are read as normal ones, with the hidden bit set."
    yield bending("subnormal-misread", summary, factor=lambda s, _: np.where((s > 0) & (s < least), (least + s) / 2, s))
    for name in ("e8m0", "e5m2") if kind.scale.name == "e4m3" else ():
        table = partial(lambda _, steps, table: table[steps["byte"]], table=values_of(mxref.get_element(name)))
        yield bending("wrong-element", f"The block scales are read as {name}, not e4m3.", factor=table)
