"""The one tensor type: codes, with the block scales, zero points and tensor scale that their kind has."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import quietly, widen


@dataclass(frozen=True, eq=False)
class Tensor:
    """One code to an entry, with blocks along the last axis. Each matrix of a stack has its own tensor scale.

    Scales and zero points are codes too, one for each block.
    """

    kind: Kind
    codes: Array
    scale_codes: Array | None = None
    tensor_scale: Array | None = None
    zero_points: Array | None = None

    @staticmethod
    def of_array(array: Array) -> "Tensor":
        return Tensor(Kind.of_numbers(array.dtype.name), bits_of(array))

    @staticmethod
    def of_codes(kind: Kind, codes: Array, exponents: Array | int = 0) -> "Tensor":
        """A matrix under scales that are these powers of two, given for each run. A block takes its first run's.

        Any zero points are 0. An unscaled kind has the codes alone.
        """
        if not kind.scaled:
            return Tensor(kind, codes)
        per_run = np.broadcast_to(exponents, (len(codes), kind.blocks(codes.shape[1])))
        scales = kind.power_scales(kind.per_block(per_run))
        factor = np.ones((), np.float32) if kind.has_tensor_scale else None
        return Tensor(kind, codes, scales, factor, np.zeros(scales.shape, np.uint8) if kind.has_zero_point else None)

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
        x = x if kind.element.signed or kind.has_zero_point else np.abs(x)
        if kind.format is None:
            stretch = kind.max / np.abs(x).max(initial=1e-30) if kind.element.is_integer else 1.0
            return Tensor(kind, kind.encode(x * stretch))
        mx = mxref.quantize(x.astype(np.float32), kind.format)
        factor = np.asarray(mx.tensor_scale) if kind.has_tensor_scale else None
        return Tensor(kind, mx.codes, bits_of(mx.scales), factor, mx.zero_points)

    # Its parts and values

    @property
    def array(self) -> Array:
        """The codes in their own dtype."""
        return np.asarray(self.codes, order="C").view(self.kind.dtype)

    @property
    def scales(self) -> Array:
        assert self.scale_codes is not None
        return self.scale_codes

    @property
    def scale_array(self) -> Array:
        """The scales in their own dtype."""
        return np.ascontiguousarray(self.scales).view(self.kind.scale_dtype)

    @property
    def k(self) -> int:
        return int(self.codes.shape[-1])

    def per_run(self, per_block: Array) -> Array:
        return self.kind.per_run(per_block, self.codes.shape[-2], self.kind.blocks(self.k))

    def elements(self) -> Array:
        """Less any zero points."""
        elements = widen(self.array) if self.codes.itemsize > 2 else self.kind.table.take(self.codes)
        if self.zero_points is not None:
            elements -= self.kind.per_element(self.kind.table.take(self.per_run(self.zero_points)), self.k)
        return elements

    def factors(self) -> Array:
        """The value of each run's scale."""
        if self.kind.scaled:
            return self.per_run(self.kind.scale_values(self.scales))
        return np.ones((*self.codes.shape[:-1], self.kind.blocks(self.k)))

    @quietly
    def values(self) -> Array:
        """Exact, and with the tensor scale."""
        factors = self.factors() if self.tensor_scale is None else self.factors() * self.tensor_scale[..., None, None]
        return np.asarray(self.elements() * self.kind.per_element(factors, self.k))

    def for_reference(self) -> mxref.MXArray | Array:
        if self.kind.format is None:
            return self.array
        extras = {"tensor_scale": self.tensor_scale, "zero_points": self.zero_points}
        return mxref.MXArray(self.codes, self.scale_array, self.kind.format, axis=-1, **extras)

    def to_arrays(self, name: str, prefix: str) -> dict[str, Array]:
        """As a case holds it."""
        arrays = {name: self.array}
        if self.scale_codes is not None:
            arrays[f"{prefix}scales"] = self.scale_array
        if self.zero_points is not None:
            arrays[f"{prefix}zero_points"] = np.ascontiguousarray(self.zero_points)
        if self.tensor_scale is not None:
            arrays[f"{prefix}tensor_scale"] = self.tensor_scale
        return arrays

    def to_arguments(self, layouts: tuple[mxref.Layout | None, ...], offsets: Array | None = None) -> list[Array]:
        """The data, and any scales and zero points, as a subject has them: packed, and each in its layout."""
        parts = [self.kind.pack(self.array), *([self.scale_array] if self.kind.scaled else [])]
        parts += [] if self.zero_points is None else [np.ascontiguousarray(self.zero_points)]
        return [
            mxref.swizzle(part, layout, offsets=offsets).view(part.dtype) if layout else part
            for part, layout in zip(parts, layouts, strict=False)
        ]

    # Changed copies

    def with_codes(self, codes: Array) -> "Tensor":
        return replace(self, codes=codes)

    def with_scales(self, scales: Array) -> "Tensor":
        return replace(self, scale_codes=scales.astype(self.kind.scale_code_dtype)) if self.kind.scaled else self

    def with_zero_points(self, zero_points: Array) -> "Tensor":
        return replace(self, zero_points=zero_points.astype(np.uint8)) if self.kind.has_zero_point else self

    def untiled(self) -> "Tensor":
        """The same values with a scale for each run, so that taking any rows keeps their values."""
        if self.kind.runs_are_blocks:
            return self
        return replace(self._with_blocks(self.per_run), kind=self.kind.untiled)

    def by_row(self) -> "Tensor":
        """The same, but with blocks as long as before."""
        if self.kind.format is None or (height := self.kind.block_shape[0]) == 1:
            return self
        rows = self._with_blocks(lambda part: part.take(np.arange(self.codes.shape[-2]) // height, -2))
        return replace(rows, kind=Kind.of(replace(self.kind.format, block_rows=1)))

    def _with_blocks(self, change: Callable[[Array], Array]) -> "Tensor":
        scales, zero_points = (None if part is None else change(part) for part in (self.scale_codes, self.zero_points))
        return replace(self, scale_codes=scales, zero_points=zero_points)

    def with_tensor_scale(self, scale: Array | float) -> "Tensor":
        if self.tensor_scale is None:
            return self
        return replace(self, tensor_scale=np.full(self.codes.shape[:-2], scale, np.float32))

    def take(self, axis: int, indices: Array | int) -> "Tensor":
        """These positions of an axis, counted from the end. A new block takes the scale of its first element."""
        extent, tensor_scale = self._block_extent(axis), self.tensor_scale
        blocks = indices if extent == 1 else np.asarray(indices)[::extent] // extent
        taken = self if extent == mxref.WHOLE else self._with_blocks(lambda part: part.take(blocks, axis))
        if tensor_scale is not None and axis < -2:
            tensor_scale = np.asarray(tensor_scale.take(indices, axis + 2))
        return replace(taken, codes=self.codes.take(indices, axis), tensor_scale=tensor_scale)

    def zero(self, axis: int, where: Array) -> "Tensor":
        """With zeros where a mask along the axis is set, and plain scales and zero points for the blocks it covers."""
        mask = where.reshape(-1, *[1] * (-axis - 1))
        if not self.kind.scaled or not self.codes.size:
            return self.zeroed(mask)
        covered = np.logical_and.reduceat(mask, range(0, len(mask), self._block_extent(axis)))
        plain = self.with_scales(np.where(covered, self.kind.unit_scale, self.scales))
        return (plain if self.zero_points is None else plain.with_zero_points(self.zero_points * ~covered)).zeroed(mask)

    def zeroed(self, where: Array) -> "Tensor":
        """With the code that stands for zero wherever the mask is set."""
        zeros = 0 if self.zero_points is None else self.kind.per_element(self.per_run(self.zero_points), self.k)
        return self.with_codes(np.where(where, zeros, self.codes))

    def _block_extent(self, axis: int) -> int:
        return self.kind.block_shape[axis] if axis >= -2 else 1

    def rows(self, indices: Array) -> "Tensor":
        return self.take(-2, indices)

    def group(self, indices: Array | int) -> "Tensor":
        return self.take(-3, indices) if self.codes.ndim > 2 else self

    def negated(self, where: Array) -> "Tensor":
        """For signed elements without zero points."""
        element = self.kind.element
        flipped = -self.codes & (1 << element.bits) - 1 if element.is_integer else self.codes ^ self.kind.sign_bit
        if element.nonfinite == "fnuz":
            # Zero has no sign, and NaN is where -0 would be.
            where = where & (self.codes & self.kind.sign_bit - 1 != 0)
        return self.with_codes(np.where(where, flipped, self.codes))

    def with_negative_scales(self) -> "Tensor":
        """Every third, from the first on."""
        is_negated = np.arange(self.scales.size).reshape(self.scales.shape) % 3 == 0
        return self.with_scales(self.scales | is_negated << self.kind.scale.bits - 1)

    def stacked(self, groups: int) -> "Tensor":
        """The rows cut into equal groups. A new block takes the scale of its first element."""
        rows, height = len(self.codes) // groups, self.kind.block_shape[0]
        starts = [0] if height == mxref.WHOLE else range(0, rows, height)
        blocks = (np.arange(groups)[:, None] * rows + np.array(starts, np.int64)) // height
        factor = None if self.tensor_scale is None else np.full(groups, self.tensor_scale, np.float32)
        stack = self._with_blocks(lambda part: part[blocks])
        return replace(stack, codes=self.codes.reshape(groups, rows, self.k), tensor_scale=factor)
