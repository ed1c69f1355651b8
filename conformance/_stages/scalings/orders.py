"""The orders of NVFP4's float32 steps that have a name, and the bound that holds for any order.

`a` is a block's largest magnitude, `s` its scale, `e` an element, `g` the tensor scale and `G` its inverse.
The 6 in a step's name is the largest element.
"""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from conformance._core.case import Array
from conformance._core.keywords import one_of
from conformance._core.kind import Kind
from conformance._core.numbers import through
from conformance._stages.cast.trial import ANY, Choices

# The relative error of any order. The longest takes six steps: two from an amax to g, a reciprocal, a product with the
# scale, another reciprocal and the last product. The worst instruction, an approximate division, is 2 ulp off.
RADIUS = (1 + 2 * 2.0**-23) ** 6 - 1

_ONE = np.float32(1)


class Factors(NamedTuple):
    g: np.float32
    G: np.float32
    # What a kernel that inverts g multiplies by. One that is given G has no need to.
    over_g: np.float32
    # The one of the two that the subject has, in float64. The other is 1.
    times: np.float64
    over: np.float64
    top: np.float32


def factors(kind: Kind, factor: float, divides: bool) -> Factors:
    exact, top, one = np.float64(factor), np.float32(kind.max), np.float64(1)
    given, inverse = np.float32(exact), np.float32(1 / exact)
    if divides:
        return Factors(inverse, given, given, one, exact, top)
    return Factors(given, inverse, _ONE / given, exact, one, top)


# On CUDA, torch divides by a Python number by multiplying with its reciprocal, and so does XLA by any shared divisor.
SCALE_STEPS: Mapping[str, Callable[[Array, Factors], Array]] = {
    "a/(6·g)": lambda a, f: a / (f.top * f.g),
    "(a/6)/g": lambda a, f: a / f.top / f.g,
    "G·(a/6)": lambda a, f: f.G * (a / f.top),
    "(a/g)/6": lambda a, f: a / f.g / f.top,
    "(a·G)/6": lambda a, f: a * f.G / f.top,
    "a·(G/6)": lambda a, f: a * (f.G / f.top),
    "a·(1/(6·g))": lambda a, f: a * (_ONE / (f.top * f.g)),
    "(a·(1/6))/g": lambda a, f: a * (_ONE / f.top) / f.g,
    "G·(a·(1/6))": lambda a, f: f.G * (a * (_ONE / f.top)),
    "a·(G·(1/6))": lambda a, f: a * (f.G * (_ONE / f.top)),
    "(a·G)·(1/6)": lambda a, f: a * f.G * (_ONE / f.top),
    "exact": lambda a, f: a.astype(np.float64) * f.over / (float(f.top) * f.times),
}

# What becomes of a scale byte at the bottom of e4m3. No choice changes a byte from this one up.
LEAST_NORMAL_BYTE = 0x08
LEAST_SCALES: Mapping[str, Callable[[Array], Array]] = {
    "may be 0": lambda byte: byte,
    "at least 2^-6": lambda byte: np.maximum(byte, LEAST_NORMAL_BYTE),
    "0 becomes 0.125": lambda byte: np.where(byte == 0, np.uint8(0x20), byte),
    "at least 2^-9": lambda byte: np.maximum(byte, 0x01),
    "0 becomes 1": lambda byte: np.where(byte == 0, np.uint8(0x38), byte),
}

ELEMENT_STEPS: Mapping[str, Callable[[Array, Array, Factors], Array]] = {
    "x/(s·g)": lambda x, s, f: x / (s * f.g),
    "x·((1/g)/s)": lambda x, s, f: x * (f.over_g / s),
    "x/(s/G)": lambda x, s, f: x / (s / f.G),
    "(x/g)/s": lambda x, s, f: x / f.g / s,
    "(x/s)/g": lambda x, s, f: x / s / f.g,
    "(x·G)/s": lambda x, s, f: x * f.G / s,
    "x·(G/s)": lambda x, s, f: x * (f.G / s),
    "x·(1/(s·g))": lambda x, s, f: x * (_ONE / (s * f.g)),
    "x·(1/(s·(1/G)))": lambda x, s, f: x * (_ONE / (s * (_ONE / f.G))),
    "x·(1/(s/G))": lambda x, s, f: x * (_ONE / (s / f.G)),
    "(x/s)·G": lambda x, s, f: x / s * f.G,
    "(x·G)·(1/s)": lambda x, s, f: x * f.G * (_ONE / s),
    "(x·(1/s))·G": lambda x, s, f: x * (_ONE / s) * f.G,
    "x·((1/s)·G)": lambda x, s, f: x * (_ONE / s * f.G),
    "exact": lambda x, s, f: x.astype(np.float64) * f.over / (s.astype(np.float64) * f.times),
    # Far outside the bound, so it is never inferred: a subject has to declare it.
    "x·bf16(G/s)": lambda x, s, f: x * through(f.G / s, "bfloat16"),
}
FLOAT32_ELEMENT_STEPS = tuple(step for step in ELEMENT_STEPS if "bf16" not in step)

PRODUCT_STEPS: Mapping[str, Callable[[Array, Array, Factors], Array]] = {
    "exact": lambda e, s, f: e.astype(np.float64) * s * f.times / f.over,
    "(e·s)·g": lambda e, s, f: e * s * f.g,
    "e·(s·g)": lambda e, s, f: e * (s * f.g),
    "e·(s/G)": lambda e, s, f: e * (s / f.G),
    "(e·s)/G": lambda e, s, f: e * s / f.G,
    "(e·g)·s": lambda e, s, f: e * f.g * s,
}


def _order(scale_step: str, least_scale: str, element_step: str) -> Mapping[str, str]:
    return {"scale_step": scale_step, "least_scale": least_scale, "element_step": element_step}


QUANTIZE_ORDERS: Mapping[str, Mapping[str, str]] = {
    "modelopt": _order("a/(6·g)", "may be 0", "x/(s·g)"),
    "modelopt_0.49": _order("a/(6·g)", "at least 2^-9", "x/(s·g)"),
    "torchao": _order("(a/6)/g", "at least 2^-6", "x·((1/g)/s)"),
    "compressed_tensors": _order("G·(a/6)", "0 becomes 0.125", "x/(s/G)"),
    "transformer_engine": _order("a·(G·(1/6))", "may be 0", "x·(1/(s·(1/G)))"),
    "transformer_engine_fast_math": _order("a·(G·(1/6))", "may be 0", "x·bf16(G/s)"),
    "vllm": _order("G·(a·(1/6))", "may be 0", "x·(1/(s·(1/G)))"),
    "flashinfer": _order("G·(a·(1/6))", "may be 0", "x·(1/(s·(1/G)))"),
    "flashinfer_rmsnorm": _order("(a·G)·(1/6)", "may be 0", "x·((1/s)·G)"),
    "mlx": _order("G·(a/6)", "may be 0", "(x/s)·G"),
    "jax": _order("(a·G)·(1/6)", "may be 0", "(x·G)·(1/s)"),
}
# On a GPU these take their reciprocals from rcp.approx, whose bits no document gives. Only the bound can be enforced.
APPROXIMATE_ORDERS = ("vllm", "flashinfer", "flashinfer_rmsnorm")
# For `exact=True`. In the other orders it is 0.
ZERO_BLOCK_SCALES = {"modelopt": 0x38, "modelopt_0.49": 0x38, "torchao": 0x08, "compressed_tensors": 0x20}

_DEQUANTIZE_ORDERS = {"torchao": "e·(s·g)", "modelopt": "e·(s·g)", "compressed_tensors": "e·(s/G)"}
_SPELLED = re.compile(r"scale (\S+) \((.+)\), element (\S+)")


def order_text(choices: Choices) -> str:
    """The library whose order of quantizing this is, or else its steps."""
    for name, steps in QUANTIZE_ORDERS.items():
        if all(getattr(choices, step) == choice for step, choice in steps.items()):
            return name
    return f"scale {choices.scale_step} ({choices.least_scale}), element {choices.element_step}"


def quantize_order(keyword: str, value: object) -> str:
    """Checks a declared order, which is a name or what `order_text` spells out."""
    if not (spelled := _SPELLED.fullmatch(str(value).strip())):
        return one_of(keyword, value, QUANTIZE_ORDERS)
    for part, known in zip(spelled.groups(), ((*SCALE_STEPS, ANY), LEAST_SCALES, (*ELEMENT_STEPS, ANY)), strict=True):
        if part not in known:
            raise ValueError(f"{keyword}: unknown step {part!r}; expected one of {', '.join(known)}")
    return spelled.group()


def quantize_steps(order: str) -> Mapping[str, str]:
    spelled = _SPELLED.fullmatch(order)
    return _order(*spelled.groups()) if spelled else QUANTIZE_ORDERS[order]


def dequantize_order(keyword: str, value: object) -> str:
    # The case of a step's letters matters, unlike a name's.
    is_step = isinstance(value, str) and value in PRODUCT_STEPS
    return str(value) if is_step else one_of(keyword, value, (*_DEQUANTIZE_ORDERS, *PRODUCT_STEPS, ANY))


def product_step(order: str) -> str:
    return _DEQUANTIZE_ORDERS.get(order, order)
