"""How a tensor's values are stored: as a block format, as the codes of a bare element, or as plain numbers."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.numbers import FLOATS, values_of, widen

_BYTE = np.dtype(np.uint8)
_OPERAND_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2"}
_UNSCALED_WIDTH = 32
_MOST_WIDTH = 256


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
                if isinstance(name, str) and ":" in name:
                    mxref.get_format(name)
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
    def has_zero_point(self) -> bool:
        return self.format is not None and self.format.has_zero_point

    @property
    def is_packed(self) -> bool:
        return self.scaled and self.element.bits == 4

    @property
    def block_shape(self) -> tuple[int, int]:
        """The rows and columns that share a scale. Either may be `mxref.WHOLE`."""
        return (self.format.block_rows, self.format.block_size) if self.format else (1, _UNSCALED_WIDTH)

    @property
    def block(self) -> int:
        """Rows whose length is a multiple of this hold whole blocks."""
        return self.format.block_size if self.format and self.format.block_size != mxref.WHOLE else 1

    @property
    def height(self) -> int:
        """The same for the number of rows."""
        return 1 if self.block_shape[0] == mxref.WHOLE else self.block_shape[0]

    @cached_property
    def width(self) -> int:
        """The length of a run: values of one row and under one scale, which are made and judged together."""
        length = self.block_shape[1]
        if length == mxref.WHOLE:
            return _UNSCALED_WIDTH
        return next(width for width in range(min(length, _MOST_WIDTH), 0, -1) if length % width == 0)

    @property
    def runs_are_blocks(self) -> bool:
        """False where a block has several runs, as a tile or a whole row has."""
        return self.block_shape == (1, self.width)

    def blocks(self, k: int) -> int:
        """How many runs a row has."""
        return -(-k // self.width)

    def per_element(self, per_run: Array, k: int) -> Array:
        return np.repeat(per_run, self.width, axis=-1)[..., :k]

    def per_run(self, per_block: Array, rows: int, runs: int) -> Array:
        """An entry for each block, repeated for each of its runs."""
        if self.runs_are_blocks:
            return per_block
        height, length = self.block_shape
        return per_block.take(np.arange(rows) // height, -2).take(np.arange(runs) * self.width // length, -1)

    def per_block(self, per_run: Array, reduce: np.ufunc | None = None) -> Array:
        """The entry of each block's first run, or those of all its runs reduced, as by `np.maximum`."""
        if self.format is None or self.runs_are_blocks:
            return per_run
        *leading, rows, runs = per_run.shape
        if not per_run.size:
            return np.zeros(self.format.scales_shape((*leading, rows, runs * self.width)), per_run.dtype)
        down, across = self.format.block_rows, self.format.block_size // self.width
        if reduce is None:
            return per_run[..., ::down, ::across]
        return reduce.reduceat(reduce.reduceat(per_run, range(0, runs, across), -1), range(0, rows, down), -2)

    @cached_property
    def untiled(self) -> "Kind":
        """The same elements and scales, with one scale for each run."""
        if self.format is None or self.runs_are_blocks:
            return self
        return Kind.of(replace(self.format, block_rows=1, block_size=self.width))

    def part_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        """The shapes of the data, and of any scales and zero points, as a subject has them, for elements of `shape`."""
        data = (*shape[:-1], -(-shape[-1] // 2)) if self.is_packed else shape
        return [data, *[self.format.scales_shape(shape)] * (1 + self.has_zero_point)] if self.format else [data]

    @property
    def part_dtypes(self) -> list[np.dtype[Any]]:
        return [self.dtype, self.scale_dtype, _BYTE][: 1 + self.scaled + self.has_zero_point]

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
    def range(self) -> float:
        """The largest magnitude of a tensor whose tensor scale is 1. Wider scales count only as far as e4m3 goes."""
        return self.max * min(self.scale.max, mxref.ELEMENTS["e4m3"].max) if self.scaled else self.max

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

    @property
    def has_negative_zero(self) -> bool:
        return bool(self.sign_bit) and self.element.nonfinite != "fnuz"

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

    # Scales. A scale's code is its bit pattern, as an unsigned integer of its own size.

    @property
    def scale(self) -> mxref.Element:
        assert self.format is not None
        return self.format.scale

    @property
    def has_wide_scales(self) -> bool:
        return self.scaled and self.scale.bits > 8

    @property
    def has_signed_scales(self) -> bool:
        """Some integer quantizers give the scale a sign, to have the lowest integer on the larger side."""
        return self.has_wide_scales and self.element.is_integer

    @property
    def scale_dtype(self) -> np.dtype[Any]:
        """That in which a subject and a case have the scales."""
        return FLOATS[self.scale.name] if self.has_wide_scales else _BYTE

    @property
    def scale_code_dtype(self) -> np.dtype[Any]:
        return np.dtype(f"u{self.scale_dtype.itemsize}")

    @cached_property
    def scale_table(self) -> Array:
        """The value of every scale byte. Without scales, each is 1. Wide scales have only `scale_values`."""
        assert not self.has_wide_scales
        return values_of(self.scale) if self.scaled else np.ones(256)

    def scale_values(self, codes: Array | int) -> Array:
        """In float64."""
        if self.has_wide_scales:
            return widen(np.asarray(codes, self.scale_code_dtype).view(self.scale_dtype))
        return np.asarray(self.scale_table.take(codes))

    def scale_codes(self, values: Array | float) -> Array:
        """Those of the nearest scales, saturating. e8m0 rounds up."""
        assert self.format is not None
        if self.scale.bits == 32:
            # The same, without the reference's cost for each call, of which a search makes thousands.
            return bits_of(np.array(np.clip(values, -self.scale.max, self.scale.max), np.float32))
        return bits_of(mxref.encode_scales(np.asarray(values, np.float64), self.format))

    def power_scales(self, exponents: Array | int) -> Array:
        """The codes of these powers of two, or of the nearest that are normal."""
        fields = np.clip(exponents, self.scale.emin, self.scale.emax).astype(np.int64) + self.scale.bias
        return np.asarray(fields << self.scale.mantissa_bits).astype(self.scale_code_dtype)

    def scale_bytes(self, codes: Array) -> Array:
        """A byte for each scale, by which to count them: the code itself, or a wide scale's exponent field."""
        if not self.has_wide_scales:
            return codes
        return (codes >> self.scale.mantissa_bits & (1 << self.scale.exponent_bits) - 1).astype(np.uint8)

    @cached_property
    def unit_scale(self) -> int:
        return int(self.power_scales(0))

    @property
    def nan_scale(self) -> int:
        assert self.scale.nan_code is not None
        return self.scale.nan_code


def part_held(layout: mxref.Layout) -> str:
    """Which part of a tensor a layout is for."""
    return layout.holds if layout.holds in ("scales", "zero_points") else "data"


def layout_bytes(array: Array, layout: mxref.Layout | None) -> Array:
    """Libraries keep some layouts in integer words, which count as their bytes."""
    if layout and not layout.is_simple and array.dtype.kind in "iu" and array.itemsize > 1:
        return np.ascontiguousarray(array).view(np.uint8)
    return array


def _element_of(dtype: DTypeLike) -> mxref.Element:
    dtype = np.dtype(dtype)
    bits, signed = 8 * dtype.itemsize, dtype.kind != "u"
    if dtype.kind in "iu":
        return mxref.Element(dtype.name, bits, 0, bits - signed, 0, signed=signed)
    limits = ml_dtypes.finfo(dtype)
    return mxref.Element(dtype.name, bits, limits.nexp, limits.nmant, 1 - limits.minexp, "ieee")
