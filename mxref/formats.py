"""Descriptions of elements, block formats and scale rules. No arithmetic on data lives here."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Literal, TypeVar

__all__ = [
    "ALL_ELEMENTS", "ELEMENTS", "FORMATS", "NVFP4_ORDERS", "OPERANDS", "ROUNDINGS", "SCALES", "SCALE_RULES", "WHOLE",
    "Element", "Format", "get_element", "get_format", "get_operand", "get_scale_rule",
]  # fmt: skip

_T = TypeVar("_T")

# A block's length or height when it takes in the whole axis. No index reaches it, so `index // WHOLE` is block 0.
WHOLE = 1 << 62


@dataclass(frozen=True)
class Element:
    """A number type: of at most eight bits, unless it is a scale's. An integer has no exponent bits.

    `nonfinite` says where NaN is: at the largest magnitude ("nan"), as in IEEE 754, or in place of -0 ("fnuz").
    """

    name: str
    bits: int
    exponent_bits: int
    mantissa_bits: int
    bias: int
    nonfinite: Literal["none", "nan", "ieee", "fnuz"] = "none"
    signed: bool = True

    @property
    def is_integer(self) -> bool:
        return self.exponent_bits == 0

    @property
    def max_code(self) -> int:
        """The code of the largest finite value."""
        all_ones = (1 << (self.exponent_bits + self.mantissa_bits)) - 1
        return all_ones - {"nan": 1, "ieee": 1 << self.mantissa_bits}.get(self.nonfinite, 0)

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
    def min(self) -> float:
        """The lowest value."""
        if not self.signed:
            return 0.0 if self.has_zero else self.least
        return -self.max - 1 if self.is_integer else -self.max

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
        """The NaN that encoding produces, positive if it has a sign."""
        if self.nonfinite == "ieee":
            return self.max_code + 1 + (1 << (self.mantissa_bits - 1))
        return None if self.nonfinite == "none" else self.max_code + 1


@dataclass(frozen=True)
class Format:
    """Blocks of `block_rows` × `block_size` elements that share a scale. Either size may be `WHOLE`.

    A value is (element - zero point) × 2**element_exponent × scale × tensor scale.
    """

    name: str
    element: Element
    scale: Element
    block_size: int = 32
    element_exponent: int = 0
    has_tensor_scale: bool = False
    block_rows: int = 1
    has_zero_point: bool = False

    @property
    def scaling(self) -> Literal["power_of_two", "two_level", "float"]:
        """How a block's scale is chosen and divided by."""
        if self.has_tensor_scale:
            return "two_level"
        return "float" if self.scale.has_zero or self.has_zero_point else "power_of_two"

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
        blocks = self.block_shape(len(shape), axis)
        return tuple([1 if block == WHOLE else -(-size // block) for size, block in zip(shape, blocks, strict=True)])

    def block_shape(self, rank: int, axis: int = -1) -> tuple[int, ...]:
        """A block's extent on each axis. Its rows lie on the other of the last two axes; a vector is one row."""
        sizes = [1] * rank
        sizes[axis] = self.block_size
        if self.block_rows > 1 and rank > 1:
            if axis % rank < rank - 2:
                raise ValueError(f"axis: the tiles of {self.name} lie in the last two axes; got axis {axis} of {rank}")
            sizes[-2 if axis % rank == rank - 1 else -1] = self.block_rows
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
# Programs loop over ELEMENTS and hand each to a kernel, so it keeps to those that every package takes.
ALL_ELEMENTS: Mapping[str, Element] = {
    **ELEMENTS,
    "e4m3fnuz": Element("e4m3fnuz", 8, 4, 3, 8, "fnuz"),
    "e5m2fnuz": Element("e5m2fnuz", 8, 5, 2, 16, "fnuz"),
}

SCALES: Mapping[str, Element] = {
    scale.name: scale
    for scale in (
        ELEMENTS["e8m0"],
        ELEMENTS["e4m3"],
        Element("float32", 32, 8, 23, 127, "ieee"),
        Element("bfloat16", 16, 8, 7, 127, "ieee"),
        Element("float16", 16, 5, 10, 15, "ieee"),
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
    "e4m3fnuz": ("float8_e4m3fnuz", "float8e4b8"),
    "e5m2fnuz": ("float8_e5m2fnuz", "float8e5b16"),
    "e8m0": ("ue8m0", "e8m0fnu", "float8_e8m0", "float8_e8m0fnu"),
    "int8": ("i8", "s8"),
    "uint8": ("u8",),
    "int4": ("i4", "s4"),
    "uint4": ("u4",),
    "bf16": ("bfloat16",),
    "fp16": ("float16", "half", "f16"),
    "float32": ("fp32", "f32"),
    "mxfp4": ("mxfp4_e2m1", "mx4"),
    "mxfp8_e4m3": ("mxfp8", "mxfp8_e4m3fn"),
    "nvfp4": ("nvfp4_e2m1",),
    "round_up": ("rceil",),
    "floor": ("round_down", "ocp"),
}


def _letters(name: str) -> str:
    return name.strip().lower().removeprefix("torch.").replace("_", "").replace("-", "")


_CANONICAL = {_letters(other): name for name, others in _SPELLINGS.items() for other in others}


def _canonical(name: str) -> str:
    return _letters(_CANONICAL.get(_letters(name), name))


def _look_up(name: object, known: Mapping[str, _T], argument: str) -> _T:
    """Find `name` whatever its case and punctuation, or say which names `argument` takes."""
    if isinstance(name, str):
        if name in known:
            return known[name]
        for candidate, value in known.items():
            if _canonical(candidate) == _canonical(name):
                return value
    raise ValueError(f"{argument}: unknown name {name!r}; expected one of {', '.join(known)}")


def _named(names: Sequence[str]) -> dict[str, str]:
    return {name: name for name in names}


def get_element(element: str | Element) -> Element:
    if not isinstance(element, Element):
        return _look_up(element, ALL_ELEMENTS, "element")
    if flaw := _element_flaw(element):
        raise ValueError(f"element: {flaw}")
    return element


def get_format(format: str | Format) -> Format:
    """A format by its short name or as `ELEMENT:BLOCK:SCALE[:EXTRA]`. One that cannot be served is refused."""
    if not isinstance(format, Format):
        if not _is_spelled(format):
            return _look_up(format, FORMATS, "format")
        format = _read_format(format)
    is_built_in = any(format is known for known in FORMATS.values())
    if not is_built_in and (flaw := _format_flaw(format)):
        raise ValueError(f"format: in {format.name}, {flaw}")
    return format


def get_operand(operand: str) -> str:
    """The canonical name of a GEMM operand's format, block-scaled or not."""
    if _is_spelled(operand):
        return get_format(operand).name
    return _look_up(operand, _named((*FORMATS, *OPERANDS)), "operand format")


def get_scale_rule(scale_rule: str) -> str:
    return _look_up(scale_rule, _named(SCALE_RULES), "scale_rule")


def _is_spelled(name: object) -> bool:
    return isinstance(name, str) and ":" in name


def _read_format(text: str) -> Format:
    parts = text.split(":")
    if len(parts) not in (3, 4):
        raise ValueError(f"format: expected ELEMENT:BLOCK:SCALE[:EXTRA], such as e4m3:1x128:float32; got {text!r}")
    element = _look_up(parts[0], ALL_ELEMENTS, f"format: the element of {text!r}")
    block = parts[1].strip().lower().replace("×", "x")
    sizes = block.split("x")
    if len(sizes) == 2 and all(size.isdecimal() and len(size) < 19 for size in sizes):
        rows, length = int(sizes[0]), int(sizes[1])
        block = f"{rows}x{length}"
    elif block in ("row", "tensor"):
        rows, length = 1 if block == "row" else WHOLE, WHOLE
    else:
        raise ValueError(f"format: the block of {text!r}: expected ROWSxLENGTH such as 1x128, row or tensor")
    scale = _look_up(parts[2], SCALES, f"format: the scale of {text!r}")
    extras = _named(("tensor_scale", "zero_point"))
    extra = [_look_up(part, extras, f"format: the extra of {text!r}") for part in parts[3:]]
    name = ":".join([element.name, block, scale.name, *extra])
    format = Format(name, element, scale, length, 0, "tensor_scale" in extra, rows, "zero_point" in extra)
    return next((known for known in FORMATS.values() if replace(known, name=name) == format), format)


def _element_flaw(element: Element) -> str | None:
    fields = (element.signed, element.exponent_bits, element.mantissa_bits)
    if not 2 <= element.bits <= 8 or sum(fields) != element.bits or min(fields) < 0:
        return f"{element.name} needs 2 to 8 bits, shared out among sign, exponent and mantissa"
    if element.is_integer:
        return None if element.nonfinite == "none" else f"the integer {element.name} cannot have NaN"
    can_be = {"none": True, "nan": True, "ieee": element.mantissa_bits > 0, "fnuz": element.signed}
    if not can_be.get(element.nonfinite) or element.emax < element.emin:
        return f"{element.name} cannot have nonfinite={element.nonfinite!r}"
    if not element.has_zero:
        is_e8m0 = replace(element, name="e8m0") == ELEMENTS["e8m0"]
        return None if is_e8m0 else f"{element.name} has no mantissa, which only e8m0 may lack"
    if element.emax > 32 or element.emin < -32:
        return f"{element.name} has exponents beyond ±32"
    return None


def _format_flaw(format: Format) -> str | None:
    element, scale = format.element, format.scale
    if not (isinstance(element, Element) and isinstance(scale, Element)):
        return "the element and the scale must be Element records, as get_element gives"
    if not all(isinstance(size, int) and 1 <= size <= WHOLE for size in (format.block_rows, format.block_size)):
        return f"a block needs positive integer sizes; got {format.block_rows!r} by {format.block_size!r}"
    if flaw := _element_flaw(element) or (None if scale in SCALES.values() else _element_flaw(scale)):
        return flaw
    if not element.has_zero:
        return f"{element.name} cannot be the element: it has neither zero nor a sign"
    if scale.nan_code is None:
        return f"{scale.name} cannot be the scale: it has no NaN to mark a block that holds NaN or Inf"
    if format.has_zero_point and not element.is_integer:
        return f"a zero point needs an integer element, and {element.name} is a float"
    if format.has_zero_point and format.has_tensor_scale:
        return "there may be a zero point or a tensor scale, but not both"
    # These two limits keep element × e8m0 exact in float32, and every value exact in float64.
    if format.emax > 22 or math.ldexp(element.least, format.element_exponent) < 2.0**-22:
        return "elements must lie within 2^±22"
    if format.has_tensor_scale and element.fraction_bits + scale.fraction_bits + 26 > 53:
        return f"{element.name} × {scale.name} × a tensor scale has more than the 53 bits that can be kept exact"
    return None
