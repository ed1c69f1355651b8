"""The lawful orders of NVFP4's float32 steps.

`a` is a block's largest magnitude, `s` its scale, `e` an element, `g` the tensor scale and `G` its inverse.
The 6 in a step's name is the largest element.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._stages.cast.trial import Choices

_ONE = np.float32(1)


class Factors(NamedTuple):
    g: np.float32
    G: np.float32
    # The one of the two that the subject has, in float64. The other is 1.
    times: np.float64
    over: np.float64
    top: np.float32


def factors(kind: Kind, factor: float, divides: bool) -> Factors:
    given, top = np.float32(factor), np.float32(kind.max)
    if divides:
        return Factors(_ONE / given, given, np.float64(1), np.float64(given), top)
    return Factors(given, _ONE / given, np.float64(given), np.float64(1), top)


SCALE_STEPS: Mapping[str, Callable[[Array, Factors], Array]] = {
    "a/(6·g)": lambda a, f: a / (f.top * f.g),
    "(a/6)/g": lambda a, f: a / f.top / f.g,
    "G·(a/6)": lambda a, f: f.G * (a / f.top),
    "(a/g)/6": lambda a, f: a / f.g / f.top,
    "(a·G)/6": lambda a, f: a * f.G / f.top,
    # On CUDA, torch divides by a Python number by multiplying with its reciprocal.
    "a·(1/(6·g))": lambda a, f: a * (_ONE / (f.top * f.g)),
    "(a·(1/6))/g": lambda a, f: a * (_ONE / f.top) / f.g,
    "G·(a·(1/6))": lambda a, f: f.G * (a * (_ONE / f.top)),
    "exact": lambda a, f: a.astype(np.float64) * f.over / (float(f.top) * f.times),
}

# What becomes of a scale byte at the bottom of e4m3.
LEAST_SCALES: Mapping[str, Callable[[Array], Array]] = {
    "may be 0": lambda byte: byte,
    "at least 2^-6": lambda byte: np.maximum(byte, 0x08),
    "0 becomes 0.125": lambda byte: np.where(byte == 0, np.uint8(0x20), byte),
    "at least 2^-9": lambda byte: np.maximum(byte, 0x01),
    "0 becomes 1": lambda byte: np.where(byte == 0, np.uint8(0x38), byte),
}

ELEMENT_STEPS: Mapping[str, Callable[[Array, Array, Factors], Array]] = {
    "x/(s·g)": lambda x, s, f: x / (s * f.g),
    "x·((1/g)/s)": lambda x, s, f: x * (f.G / s),
    "x/(s/G)": lambda x, s, f: x / (s / f.G),
    "(x/g)/s": lambda x, s, f: x / f.g / s,
    "(x/s)/g": lambda x, s, f: x / s / f.g,
    "(x·G)/s": lambda x, s, f: x * f.G / s,
    "exact": lambda x, s, f: x.astype(np.float64) * f.over / (s.astype(np.float64) * f.times),
}

PRODUCT_STEPS: Mapping[str, Callable[[Array, Array, Factors], Array]] = {
    "exact": lambda e, s, f: e.astype(np.float64) * s * f.times / f.over,
    "(e·s)·g": lambda e, s, f: e * s * f.g,
    "e·(s·g)": lambda e, s, f: e * (s * f.g),
    "e·(s/G)": lambda e, s, f: e * (s / f.G),
    "(e·s)/G": lambda e, s, f: e * s / f.G,
    "(e·g)·s": lambda e, s, f: e * f.g * s,
}

QUANTIZE_ORDERS: Mapping[str, Mapping[str, str]] = {
    "modelopt": {"scale_step": "a/(6·g)", "least_scale": "may be 0", "element_step": "x/(s·g)"},
    "torchao": {"scale_step": "(a/6)/g", "least_scale": "at least 2^-6", "element_step": "x·((1/g)/s)"},
    "compressed_tensors": {"scale_step": "G·(a/6)", "least_scale": "0 becomes 0.125", "element_step": "x/(s/G)"},
}
ZERO_BLOCK_SCALES: Mapping[str, int] = {"modelopt": 0x38, "torchao": 0x08, "compressed_tensors": 0x20}

DEQUANTIZE_ORDERS: Mapping[str, Mapping[str, str]] = {
    "exact": {"product_step": "exact"},
    "torchao": {"product_step": "e·(s·g)"},
    "modelopt": {"product_step": "e·(s·g)"},
    "compressed_tensors": {"product_step": "e·(s/G)"},
}


def order_name(choices: Choices) -> str | None:
    """The library whose order of quantizing this is."""
    for name, steps in QUANTIZE_ORDERS.items():
        if all(getattr(choices, step) == choice for step, choice in steps.items()):
            return name
    return None


def order_text(choices: Choices) -> str:
    return order_name(choices) or f"scale {choices.scale_step} ({choices.least_scale}), element {choices.element_step}"
