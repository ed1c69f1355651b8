"""The one tensor type: codes, with the block scales and the tensor scale that their kind has."""

from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import quietly


@dataclass(frozen=True, eq=False)
class Tensor:
    """One code to an entry, with blocks along the last axis. Each matrix of a stack has its own tensor scale."""

    kind: Kind
    codes: Array
    scale_bytes: Array | None = None
    tensor_scale: Array | None = None

    @staticmethod
    def of_array(array: Array) -> "Tensor":
        return Tensor(Kind.of_numbers(array.dtype.name), bits_of(array))

    @staticmethod
    def of_codes(kind: Kind, codes: Array, exponents: Array | int = 0) -> "Tensor":
        """A matrix under scales that are these powers of two. An unscaled kind has the codes alone."""
        if not kind.scaled:
            return Tensor(kind, codes)
        scales = kind.scale_bytes(np.broadcast_to(exponents, (len(codes), kind.blocks(codes.shape[1]))))
        return Tensor(kind, codes, scales, np.ones((), np.float32) if kind.has_tensor_scale else None)

    @staticmethod
    def of_values(kind: Kind, elements: Array, exponents: Array | int = 0) -> "Tensor":
        """`elements` times a power of two per block, which an unscaled kind takes into its values as far as it can."""
        if kind.scaled:
            return Tensor.of_codes(kind, kind.encode(elements), exponents)
        rows, k = elements.shape
        per_block = np.broadcast_to(exponents, (rows, kind.blocks(k))).astype(np.int32)
        return Tensor(kind, kind.encode(np.ldexp(elements, kind.per_element(per_block, k))))

    @staticmethod
    def quantized(kind: Kind, x: Array) -> "Tensor":
        """Data under scales from that data. Plain integers are stretched to their range."""
        if kind.format is None:
            stretch = kind.max / np.abs(x).max(initial=1e-30) if kind.element.is_integer else 1.0
            return Tensor(kind, kind.encode((x if kind.element.signed else np.abs(x)) * stretch))
        mx = mxref.quantize(x.astype(np.float32), kind.format)
        return Tensor(kind, mx.codes, mx.scales, np.asarray(mx.tensor_scale) if kind.has_tensor_scale else None)

    # Its parts and values

    @property
    def array(self) -> Array:
        """The codes in their own dtype."""
        return np.ascontiguousarray(self.codes).view(self.kind.dtype)

    @property
    def scales(self) -> Array:
        assert self.scale_bytes is not None
        return self.scale_bytes

    @property
    def k(self) -> int:
        return int(self.codes.shape[-1])

    def elements(self) -> Array:
        return self.kind.table.take(self.codes)

    def factors(self) -> Array:
        """The value of each block's scale."""
        if self.kind.scaled:
            return self.kind.scale_table.take(self.scales)
        return np.ones((*self.codes.shape[:-1], self.kind.blocks(self.k)))

    @quietly
    def values(self) -> Array:
        """Exact, and with the tensor scale."""
        factors = self.factors() if self.tensor_scale is None else self.factors() * self.tensor_scale[..., None, None]
        return np.asarray(self.elements() * self.kind.per_element(factors, self.k))

    def for_reference(self) -> mxref.MXArray | Array:
        if self.kind.format is None:
            return self.array
        return mxref.MXArray(self.codes, self.scales, self.kind.format, tensor_scale=self.tensor_scale)

    def to_arrays(self, name: str, prefix: str) -> dict[str, Array]:
        """As a case holds it."""
        arrays = {name: self.array}
        if self.scale_bytes is not None:
            arrays[f"{prefix}scales"] = np.ascontiguousarray(self.scale_bytes)
        if self.tensor_scale is not None:
            arrays[f"{prefix}tensor_scale"] = self.tensor_scale
        return arrays

    def to_arguments(self, layouts: tuple[mxref.Layout | None, ...], offsets: Array | None = None) -> list[Array]:
        """The data and any scales as a subject has them: packed, and each in its layout."""
        parts = [self.kind.pack(self.array), *([self.scales] if self.kind.scaled else [])]
        return [
            mxref.swizzle(part, layout, offsets=offsets) if layout else part
            for part, layout in zip(parts, layouts, strict=False)
        ]

    # Changed copies

    def with_codes(self, codes: Array) -> "Tensor":
        return replace(self, codes=codes)

    def with_scales(self, scales: Array) -> "Tensor":
        return replace(self, scale_bytes=scales.astype(np.uint8)) if self.kind.scaled else self

    def with_tensor_scale(self, scale: Array | float) -> "Tensor":
        if self.tensor_scale is None:
            return self
        return replace(self, tensor_scale=np.full(self.codes.shape[:-2], scale, np.float32))

    def take(self, axis: int, indices: Array | int) -> "Tensor":
        """These positions of an axis, counted from the end. A new block takes the scale of its first element."""
        scales, tensor_scale, blocks = self.scale_bytes, self.tensor_scale, indices
        if axis == -1:
            blocks = np.asarray(indices)[:: self.kind.block] // self.kind.block
        if scales is not None:
            scales = scales.take(blocks, axis)
        if tensor_scale is not None and axis < -2:
            tensor_scale = np.asarray(tensor_scale.take(indices, axis + 2))
        return Tensor(self.kind, self.codes.take(indices, axis), scales, tensor_scale)

    def zero(self, axis: int, where: Array) -> "Tensor":
        """With zeros where a mask along the axis is set, and unit scales for the blocks that it covers."""
        mask = where.reshape(-1, *[1] * (-axis - 1))
        zeroed = self.with_codes(self.codes * ~mask)
        if not self.kind.scaled or not self.k:
            return zeroed
        if axis == -1:
            mask = np.logical_and.reduceat(mask, np.arange(0, self.k, self.kind.block))
        return zeroed.with_scales(np.where(mask, self.kind.unit_scale, self.scales))

    def rows(self, indices: Array) -> "Tensor":
        return self.take(-2, indices)

    def group(self, indices: Array | int) -> "Tensor":
        return self.take(-3, indices) if self.codes.ndim > 2 else self

    def negated(self, where: Array) -> "Tensor":
        flipped = -self.codes if self.kind.element.is_integer else self.codes ^ self.kind.sign_bit
        return self.with_codes(np.where(where, flipped, self.codes))

    def stacked(self, groups: int) -> "Tensor":
        """The rows cut into equal groups."""
        rows = len(self.codes) // groups
        scales = self.scales.reshape(groups, rows, self.scales.shape[1]) if self.kind.scaled else None
        factor = None if self.tensor_scale is None else np.full(groups, self.tensor_scale, np.float32)
        return Tensor(self.kind, self.codes.reshape(groups, rows, self.k), scales, factor)
