"""The formats of a GEMM's operands, and one operand as codes and scale bytes."""

from dataclasses import dataclass, replace
from functools import cache, cached_property
from types import EllipsisType
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array, bits_of

BFLOAT16, FLOAT16, FLOAT32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)
LEAST_NORMAL = 2.0**-126

_UNSCALED: dict[str, np.dtype[Any]] = {
    "bf16": BFLOAT16,
    "fp16": FLOAT16,
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "int8": np.dtype(np.int8),
    "uint8": np.dtype(np.uint8),
}


def widen(x: Array) -> Array:
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64)


def through(x: Array, dtype: np.dtype[Any]) -> Array:
    """float64 values after one rounding to `dtype`."""
    return np.rint(x) if dtype.kind == "i" else widen(mxref.round_to(x, dtype))


class Kind:
    """A block format or an unscaled type. An unscaled element's code is its bit pattern."""

    CLASSES = ("normal", "zero", "subnormal", "NaN", "Inf")

    def __init__(self, name: str) -> None:
        self.name = name
        self.format = mxref.FORMATS.get(name)
        self.element = self.format.element if self.format else mxref.ELEMENTS.get(name)
        self.dtype = _UNSCALED.get(name, np.dtype(np.uint8))
        self.bits = self.element.bits if self.element else 8 * self.dtype.itemsize
        self.block = self.format.block_size if self.format else 32
        self.scaled = self.format is not None
        self.is_nvfp4 = self.format is not None and self.format.has_tensor_scale
        self.is_mx = self.scaled and not self.is_nvfp4
        self.is_integer = name in ("int8", "uint8", "mxint8")
        self.signed = name != "uint8"
        self.precision: int
        self.least_normal: float
        if self.is_integer:
            self.precision, self.least_normal = 8 - self.signed, 0.0
        elif self.element:
            self.precision, self.least_normal = self.element.mantissa_bits + 1, 2.0**self.element.emin
        else:
            info = ml_dtypes.finfo(self.dtype)
            self.precision, self.least_normal = info.nmant + 1, 2.0**info.minexp

    @cached_property
    def table(self) -> Array:
        """The value of every code."""
        codes = np.arange(1 << self.bits, dtype=f"u{self.dtype.itemsize}")
        if self.format is None:
            return widen(codes.view(self.dtype))
        return np.ldexp(widen(mxref.decode(codes, self.format.element)), self.format.element_exponent)

    @cached_property
    def scale_table(self) -> Array:
        return widen(mxref.decode(np.arange(256, dtype=np.uint8), "e4m3" if self.is_nvfp4 else "e8m0"))

    @cached_property
    def classes(self) -> Array:
        """Every code's place in `CLASSES`."""
        size = np.abs(self.table)
        return np.select([size == 0, size < self.least_normal, np.isnan(size), np.isinf(size)], [1, 2, 3, 4]).astype(
            np.uint8
        )

    @cached_property
    def max(self) -> float:
        return float(self.table[np.isfinite(self.table)].max())

    @cached_property
    def least(self) -> float:
        return float(self.table[self.table > 0].min())

    @cached_property
    def exponents(self) -> tuple[int, int]:
        """The least and the greatest power of two that it holds as a normal number, short of float32's own ends."""
        if self.is_mx or self.name == "bf16":
            return -120, 120
        if self.is_nvfp4:
            return -6, 8
        return 0 if self.is_integer else int(np.log2(self.least_normal)), int(np.log2(self.max))

    @property
    def is_wide(self) -> bool:
        return self.exponents[1] > 100

    @property
    def unit_scale(self) -> int:
        return 0x38 if self.is_nvfp4 else 127

    @property
    def nan_scale(self) -> int:
        return 0x7F if self.is_nvfp4 else 0xFF

    def codes_where(self, wanted: Array) -> Array:
        return np.flatnonzero(wanted).astype(f"u{self.dtype.itemsize}")

    def blocks(self, k: int) -> int:
        return -(-k // self.block)

    def per_element(self, per_block: Array, k: int) -> Array:
        return np.repeat(per_block, self.block, axis=-1)[..., :k]

    def encode(self, elements: Array) -> Array:
        """The nearest codes to finite values, saturating."""
        elements = np.clip(elements, -self.max if self.signed else 0, self.max)
        if self.format is not None:
            return mxref.encode(
                np.ldexp(elements, -self.format.element_exponent).astype(np.float32), self.format.element
            )
        return bits_of((np.rint(elements) if self.is_integer else elements.astype(np.float32)).astype(self.dtype))

    def matrix(self, elements: Array, exponents: Array | int = 0) -> "Matrix":
        """`elements` times a power of two per block, which an unscaled type takes into its values as far as it can."""
        if self.scaled:
            return self.scaled_codes(self.encode(elements), exponents)
        rows, k = elements.shape
        per_block = np.broadcast_to(exponents, (rows, self.blocks(k))).astype(np.int32)
        return Matrix(self, self.encode(np.ldexp(elements, self.per_element(per_block, k))))

    def scaled_codes(self, codes: Array, exponents: Array | int) -> "Matrix":
        """`codes` under scales that are powers of two. An unscaled type has the codes alone."""
        if not self.scaled:
            return Matrix(self, codes)
        per_block = np.broadcast_to(exponents, (len(codes), self.blocks(codes.shape[1])))
        if self.is_mx:
            return Matrix(self, codes, np.clip(per_block + 127, 0, 254).astype(np.uint8))
        return Matrix(self, codes, (np.clip(per_block, -6, 8) + 7 << 3).astype(np.uint8), np.ones((), np.float32))

    def quantized(self, x: Array) -> "Matrix":
        """Finite data under scales from that data."""
        if self.format is None:
            stretch = self.max / np.abs(x).max(initial=1e-30) if self.is_integer else 1.0
            return Matrix(self, self.encode((x if self.signed else np.abs(x)) * stretch))
        mx = mxref.quantize(x.astype(np.float32), self.format)
        return Matrix(self, mx.codes, mx.scales, np.asarray(mx.tensor_scale) if self.is_nvfp4 else None)


@cache
def kind_named(name: str) -> Kind:
    return Kind(name)


@dataclass(frozen=True, eq=False)
class Matrix:
    """Shape (rows, K), or (groups, rows, K) with a tensor scale per group."""

    kind: Kind
    codes: Array
    scale_bytes: Array | None = None
    tensor_scale: Array | None = None

    @property
    def scales(self) -> Array:
        assert self.scale_bytes is not None
        return self.scale_bytes

    @property
    def k(self) -> int:
        return int(self.codes.shape[-1])

    def with_codes(self, codes: Array) -> "Matrix":
        return replace(self, codes=codes)

    def with_scales(self, scales: Array) -> "Matrix":
        return replace(self, scale_bytes=scales.astype(np.uint8)) if self.kind.scaled else self

    def with_tensor_scale(self, scale: Array | float) -> "Matrix":
        if self.tensor_scale is None:
            return self
        return replace(self, tensor_scale=np.full(self.codes.shape[:-2], scale, np.float32))

    def negated(self, where: Array) -> "Matrix":
        flipped = -self.codes if self.kind.is_integer else self.codes ^ (1 << self.kind.bits - 1)
        return self.with_codes(np.where(where, flipped, self.codes))

    def cleared(self, rows: Array | slice, groups: Array | slice | EllipsisType = ...) -> "Matrix":
        """With zeros under unit scales in these rows."""
        codes, scales = self.codes.copy(), None if self.scale_bytes is None else self.scale_bytes.copy()
        codes[groups, rows, :] = 0
        if scales is not None:
            scales[groups, rows, :] = self.kind.unit_scale
        return replace(self, codes=codes, scale_bytes=scales)

    def rows(self, index: Array | slice) -> "Matrix":
        scales = self.scales[..., index, :] if self.kind.scaled else None
        return replace(self, codes=self.codes[..., index, :], scale_bytes=scales)

    def along_k(self, index: Array) -> "Matrix":
        """These elements. Each new block takes the scale of its first one."""
        scales = self.scales[..., index[:: self.kind.block] // self.kind.block] if self.kind.scaled else None
        return replace(self, codes=self.codes[..., index], scale_bytes=scales)

    def group(self, index: Array | int) -> "Matrix":
        if self.codes.ndim == 2:
            return self
        scales = self.scales[index] if self.kind.scaled else None
        factor = None if self.tensor_scale is None else np.asarray(self.tensor_scale[index])
        return Matrix(self.kind, self.codes[index], scales, factor)

    def stacked(self, groups: int) -> "Matrix":
        """The rows cut into equal groups."""
        rows = len(self.codes) // groups
        scales = self.scales.reshape(groups, rows, self.scales.shape[1]) if self.kind.scaled else None
        factor = None if self.tensor_scale is None else np.full(groups, self.tensor_scale, np.float32)
        return Matrix(self.kind, self.codes.reshape(groups, rows, self.k), scales, factor)

    def elements(self) -> Array:
        return self.kind.table.take(self.codes)

    def factors(self) -> Array:
        """The value of each block's scale."""
        if self.kind.scaled:
            return self.kind.scale_table.take(self.scales)
        return np.ones((*self.codes.shape[:-1], self.kind.blocks(self.k)))

    def scaled_values(self) -> Array:
        """Exact, and with the tensor scale."""
        factors = self.factors() if self.tensor_scale is None else self.factors() * self.tensor_scale[..., None, None]
        with np.errstate(invalid="ignore"):
            return np.asarray(self.elements() * self.kind.per_element(factors, self.k))

    def for_reference(self) -> mxref.MXArray | Array:
        if self.kind.format is None:
            return np.ascontiguousarray(self.codes).view(self.kind.dtype)
        return mxref.MXArray(self.codes, self.scales, self.kind.format, tensor_scale=self.tensor_scale)

    def arrays(self, name: str) -> dict[str, Array]:
        named = {
            name: np.ascontiguousarray(self.codes).view(self.kind.dtype),
            f"{name}_scales": None if self.scale_bytes is None else np.ascontiguousarray(self.scale_bytes),
            f"{name}_tensor_scale": self.tensor_scale,
        }
        return {key: array for key, array in named.items() if array is not None}
