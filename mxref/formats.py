"""Descriptions of elements, block formats and scale rules. No arithmetic on data lives here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Literal, TypeVar

__all__ = [
    "ELEMENTS", "FORMATS", "NVFP4_ORDERS", "OPERANDS", "ROUNDINGS", "SCALE_RULES",
    "Element", "Format", "get_element", "get_format", "get_operand", "get_scale_rule",
]  # fmt: skip

_T = TypeVar("_T")


@dataclass(frozen=True)
class Element:
    """A number type of at most eight bits. An integer has no exponent bits."""

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    nonfinite: Literal["none", "nan", "ieee"] = "none"
    signed: bool = True

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        all_ones = (1 << (self.exponent_bits + self.mantissa_bits)) - 1
        return all_ones - {"none": 0, "nan": 1, "ieee": 1 << self.mantissa_bits}[self.nonfinite]

    @property
    def emax(self) -> int:
        """The exponent of the largest finite value."""
        return self.mantissa_bits - 1 if self.is_integer else (self.max_code >> self.mantissa_bits) - self.bias

    @property
    def max(self) -> float:
        if self.is_integer:
            return float(self.max_code)
        steps = 1 << self.mantissa_bits
        return math.ldexp(1 + self.max_code % steps / steps, self.emax)

    @property
    def has_zero(self) -> bool:
        """False for e8m0, whose exponent field 0 is one more power of two."""
        return self.mantissa_bits > 0

    @property
    def emin(self) -> int:
        """The exponent of the least normal value. Below it, and for all integers, the spacing is constant."""
        return self.emax if self.is_integer else self.has_zero - self.bias

    @property
    def fraction_bits(self) -> int:
        """The bits after the leading one of the largest value."""
        return self.mantissa_bits - self.is_integer

    @property
    def least(self) -> float:
        """The least positive value."""
        return math.ldexp(1, self.emin - self.fraction_bits)

    @property
    def nan_code(self) -> int | None:
        """The positive NaN that encoding produces."""
        if self.nonfinite == "ieee":
            return self.max_code + 1 + (1 << (self.mantissa_bits - 1))
        return self.max_code + 1 if self.nonfinite == "nan" else None


@dataclass(frozen=True)
class Format:
    """Blocks of elements that share a scale. An element counts `2**element_exponent` times its bare value."""

    name: str
    element: Element
    scale: Element
    block_size: int = 32
    element_exponent: int = 0
    has_tensor_scale: bool = False

    @property
    def scaling(self) -> Literal["power_of_two", "two_level", "float"]:
        """How a block's scale is chosen and divided by."""
        if self.has_tensor_scale:
            return "two_level"
        return "float" if self.scale.has_zero else "power_of_two"

    @property
    def emax(self) -> int:
        return self.element.emax + self.element_exponent

    @property
    def max(self) -> float:
        return math.ldexp(self.element.max, self.element_exponent)

    def threshold(self, scale_rule: str | float) -> float:
        """The least float64 significand of a block's largest magnitude at which `scale_rule` doubles the scale."""
        if isinstance(scale_rule, Real):
            if not 1 < float(scale_rule) <= 2:
                raise ValueError(f"scale_rule: a threshold lies above 1 and at most at 2; got {scale_rule}")
            return float(scale_rule)
        return {
            "floor": 2.0,
            "even": 2 - math.ldexp(1, -self.element.fraction_bits - 1),
            "round_up": math.nextafter(math.ldexp(self.max, -self.emax), 2),
            "ceil": math.nextafter(1, 2),
        }[_look_up(scale_rule, _named(SCALE_RULES), "scale_rule")]

    def scales_shape(self, shape: Sequence[int], axis: int = -1) -> tuple[int, ...]:
        """The shape of the scales for elements of `shape` with blocks along `axis`."""
        sizes = list(shape)
        sizes[axis] = -(-sizes[axis] // self.block_size)
        return tuple(sizes)


ELEMENTS: Mapping[str, Element] = {
    element.name: element
    for element in (
        Element("e2m1", 4, 2, 1, 1),
        Element("e2m3", 6, 2, 3, 1),
        Element("e3m2", 6, 3, 2, 3),
        Element("e4m3", 8, 4, 3, 7, "nan"),
        Element("e5m2", 8, 5, 2, 15, "ieee"),
        Element("e8m0", 8, 8, 0, 127, "nan", signed=False),
        Element("int8", 8, 0, 7, 0),
        Element("int4", 4, 0, 3, 0),
        Element("uint4", 4, 0, 4, 0, signed=False),
    )
}

FORMATS: Mapping[str, Format] = {
    format.name: format
    for format in (
        Format("mxfp4", ELEMENTS["e2m1"], ELEMENTS["e8m0"]),
        Format("mxfp6_e2m3", ELEMENTS["e2m3"], ELEMENTS["e8m0"]),
        Format("mxfp6_e3m2", ELEMENTS["e3m2"], ELEMENTS["e8m0"]),
        Format("mxfp8_e4m3", ELEMENTS["e4m3"], ELEMENTS["e8m0"]),
        Format("mxfp8_e5m2", ELEMENTS["e5m2"], ELEMENTS["e8m0"]),
        Format("mxint8", ELEMENTS["int8"], ELEMENTS["e8m0"], element_exponent=-6),
        Format("nvfp4", ELEMENTS["e2m1"], ELEMENTS["e4m3"], block_size=16, has_tensor_scale=True),
    )
}

OPERANDS = ("bf16", "fp16", "e4m3", "e5m2", "int8", "uint8")
SCALE_RULES = ("floor", "even", "round_up", "ceil")
ROUNDINGS = ("nearest_even", "nearest_away", "nearest_toward_zero", "toward_zero", "away", "up", "down")
NVFP4_ORDERS = ("modelopt", "torchao", "compressed_tensors")

_SPELLINGS = {
    "e2m1": ("fp4", "fp4_e2m1", "float4_e2m1", "float4_e2m1fn", "float4_e2m1fn_x2"),
    "e2m3": ("fp6_e2m3", "float6_e2m3", "float6_e2m3fn"),
    "e3m2": ("fp6_e3m2", "float6_e3m2", "float6_e3m2fn"),
    "e4m3": ("fp8", "e4m3fn", "fp8_e4m3", "float8_e4m3fn", "float8e4nv"),
    "e5m2": ("fp8_e5m2", "float8_e5m2", "float8e5"),
    "e8m0": ("ue8m0", "e8m0fnu", "float8_e8m0", "float8_e8m0fnu"),
    "int8": ("i8", "s8"),
    "uint8": ("u8",),
    "int4": ("i4", "s4"),
    "uint4": ("u4",),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "mxfp4": ("mxfp4_e2m1", "mx4"),
    "mxfp8_e4m3": ("mxfp8", "mxfp8_e4m3fn"),
    "nvfp4": ("nvfp4_e2m1",),
    "round_up": ("rceil",),
    "floor": ("round_down", "ocp"),
}


def _letters(name: str) -> str:
    return name.strip().lower().removeprefix("torch.").replace("_", "").replace("-", "")


_CANONICAL = {_letters(other): name for name, others in _SPELLINGS.items() for other in others}


def _look_up(name: object, known: Mapping[str, _T], argument: str) -> _T:
    """Find `name` whatever its case and punctuation, or say which names `argument` takes."""
    if isinstance(name, str):
        if name in known:
            return known[name]
        wanted = _letters(_CANONICAL.get(_letters(name), name))
        for candidate, value in known.items():
            if _letters(candidate) == wanted:
                return value
    raise ValueError(f"{argument}: unknown name {name!r}; expected one of {', '.join(known)}")


def _named(names: Sequence[str]) -> dict[str, str]:
    return {name: name for name in names}


def get_element(element: str | Element) -> Element:
    return element if isinstance(element, Element) else _look_up(element, ELEMENTS, "element")


def get_format(format: str | Format) -> Format:
    return format if isinstance(format, Format) else _look_up(format, FORMATS, "format")


def get_operand(operand: str) -> str:
    """The canonical name of a GEMM operand's format, block-scaled or not."""
    return _look_up(operand, _named((*FORMATS, *OPERANDS)), "operand format")


def get_scale_rule(scale_rule: str) -> str:
    return _look_up(scale_rule, _named(SCALE_RULES), "scale_rule")
