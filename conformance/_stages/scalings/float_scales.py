"""One level of scales that are floats, as in FP8 with float32 scales, and integers with zero points."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug, bending
from conformance._core.case import Array
from conformance._core.keywords import Keywords, named
from conformance._core.kind import Kind
from conformance._core.numbers import flushed, through, values_of
from conformance._core.signature import Parameter
from conformance._core.text import number_text
from conformance._stages.cast.trial import ANY, Answer, CastSteps, Choices
from conformance._stages.scalings.base import Scaling, byte_as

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


class FloatScales(Scaling):
    is_exact = False

    @property
    def pin(self) -> float:
        return self.kind.max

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
        return {"product": named(*self._products, ANY)}

    def habits(self, narrows: bool) -> Mapping[str, Sequence[Any]]:
        return {"product_step": tuple(self._products)}

    def declared_choices(self, options: Mapping[str, Any], parameter: Parameter, narrows: bool) -> Answer:
        product = options.get("product", "exact" if options.get("exact") else None)
        return {"product_step": product} if product else {}

    def described(self, choices: Choices, narrows: bool) -> dict[str, str]:
        return {"product": choices.product_step}

    def ordinary_bytes(self, rng: np.random.Generator, count: int) -> Array:
        return ordinary_codes(self.kind, rng, count)

    def reading_bugs(self) -> Iterable[Bug]:
        return misread_scales(self.kind)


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
