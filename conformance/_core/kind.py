"""How a tensor's values are stored: as a block format, as the codes of a bare element, or as plain numbers."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.numbers import values_of, widen

_BYTE = np.dtype(np.uint8)
_OPERAND_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_UNSCALED_WIDTH = 32


@dataclass(frozen=True)
class Kind:
    """`dtype` is that of the array that a case holds. A plain number's code is its bit pattern."""

    name: str
    element: mxref.Element
    format: mxref.Format | None = None
    dtype: np.dtype[Any] = _BYTE

    @staticmethod
    @cache
    def of(described: mxref.Format | mxref.Element) -> "Kind":
        if isinstance(described, mxref.Element):
            return Kind(described.name, described)
        return Kind(described.name, described.element, described)

    @staticmethod
    @cache
    def of_numbers(name: str) -> "Kind":
        """Plain numbers, by their dtype's name or by one of `mxref.OPERANDS`."""
        dtype = np.dtype(_OPERAND_DTYPES.get(name, name))
        return Kind(name, mxref.ELEMENTS.get(name) or _element_of(dtype), None, dtype)

    @staticmethod
    def named(name: str | mxref.Format | mxref.Element) -> "Kind":
        """A block format or a bare element."""
        if isinstance(name, mxref.Format | mxref.Element):
            return Kind.of(name)
        try:
            return Kind.of(mxref.get_format(name))
        except ValueError:
            try:
                return Kind.of(mxref.get_element(name))
            except ValueError:
                known = ", ".join((*mxref.FORMATS, *mxref.ELEMENTS))
                raise ValueError(f"format: unknown name {name!r}; expected one of {known}") from None

    # Blocks

    @property
    def scaled(self) -> bool:
        return self.format is not None

    @property
    def has_tensor_scale(self) -> bool:
        return self.format is not None and self.format.has_tensor_scale

    @property
    def is_packed(self) -> bool:
        return self.scaled and self.element.bits == 4

    @property
    def block(self) -> int:
        return self.format.block_size if self.format else 1

    @property
    def width(self) -> int:
        """How many values are made and judged as one group: a block, or some values that have no scale."""
        return self.format.block_size if self.format else _UNSCALED_WIDTH

    def blocks(self, k: int) -> int:
        return -(-k // self.width)

    def per_element(self, per_block: Array, k: int) -> Array:
        return np.repeat(per_block, self.width, axis=-1)[..., :k]

    def part_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The shapes of the data and of any scales, as a subject has them, for elements of `shape`."""
        data = (*shape[:-1], -(-shape[-1] // 2)) if self.is_packed else shape
        return [data, self.format.scales_shape(shape)] if self.format else [data]

    def pack(self, codes: Array) -> Array:
        return mxref.pack(codes, self.element) if self.is_packed else codes

    def unpack(self, data: Array) -> Array:
        return mxref.unpack(data, self.element) if self.is_packed else data

    # Elements

    @property
    def unit(self) -> float:
        """What an element of bare value 1 counts."""
        return 2.0**self.format.element_exponent if self.format else 1.0

    @property
    def emax(self) -> int:
        return (self.format or self.element).emax

    @property
    def max(self) -> float:
        return self.element.max * self.unit

    @property
    def least(self) -> float:
        return self.element.least * self.unit

    @property
    def least_normal(self) -> float:
        return 0.0 if self.element.is_integer else 2.0**self.element.emin * self.unit

    @property
    def precision(self) -> int:
        return self.element.fraction_bits + 1

    @property
    def sign_bit(self) -> int:
        """The bit of a floating-point element that holds its sign alone; 0 if there is none."""
        return 0 if self.element.is_integer else self.element.signed << (self.element.bits - 1)

    @cached_property
    def table(self) -> Array:
        """The value of every code, for elements of up to 16 bits."""
        codes = np.arange(1 << self.element.bits, dtype=f"u{self.dtype.itemsize}")
        return values_of(self.element)[codes] * self.unit if self._is_coded else widen(codes.view(self.dtype))

    def codes_where(self, wanted: Array) -> Array:
        return np.flatnonzero(wanted).astype(f"u{self.dtype.itemsize}")

    def encode(self, elements: Array) -> Array:
        """The nearest codes to finite values, saturating."""
        elements = np.clip(elements, -self.max if self.element.signed else 0, self.max)
        if self._is_coded:
            return mxref.encode((elements / self.unit).astype(np.float32), self.element)
        nearest = np.rint(elements) if self.element.is_integer else elements.astype(np.float32)
        return bits_of(nearest.astype(self.dtype))

    @property
    def _is_coded(self) -> bool:
        return self.dtype == _BYTE and self.name != _BYTE.name

    # Scales

    @property
    def scale(self) -> mxref.Element:
        assert self.format is not None
        return self.format.scale

    @cached_property
    def scale_table(self) -> Array:
        """The value of every scale byte. Without scales, each is 1."""
        return values_of(self.scale) if self.scaled else np.ones(256)

    def scale_bytes(self, exponents: Array | int) -> Array:
        """The bytes of these powers of two, or of the nearest that are normal."""
        fields = np.clip(exponents, self.scale.emin, self.scale.emax) + self.scale.bias
        return np.asarray(fields << self.scale.mantissa_bits).astype(np.uint8)

    @cached_property
    def unit_scale(self) -> int:
        return int(self.scale_bytes(0))

    @property
    def nan_scale(self) -> int:
        return self.scale.max_code + 1


def _element_of(dtype: DTypeLike) -> mxref.Element:
    dtype = np.dtype(dtype)
    bits, signed = 8 * dtype.itemsize, dtype.kind != "u"
    if dtype.kind in "iu":
        return mxref.Element(dtype.name, bits, 0, bits - signed, 0, signed=signed)
    limits = ml_dtypes.finfo(dtype)
    return mxref.Element(dtype.name, bits, limits.nexp, limits.nmant, 1 - limits.minexp, "ieee")
