"""Block-scaled tensors, and the ways in which their elements and scales lie in a file."""

import math
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

import mxref
from conformance._core.case import Array
from conformance.checkpoints._conventions import Convention, Sense
from conformance.checkpoints._grids import Grid, span
from conformance.checkpoints._stored import Stored
from conformance.checkpoints._tensor import ALIGNMENT, Tensor, matrix_height, read_array, stored_factors

_NVFP4_RANGE = np.float32(6 * 448)


@dataclass(frozen=True, eq=False, repr=False)
class Scaled(Tensor):
    """Blocks run along the last axis. `factor` is the tensor scale: one, or one for each index of some leading axes."""

    kind: mxref.Format
    factor: Stored | None
    sense: Sense

    def _reshaped(self, matrix: mxref.MXArray) -> mxref.MXArray:
        kind, scales, zeros = matrix.description, matrix.scales, matrix.zero_points
        shape = kind.scales_shape(self.shape)
        factor = None
        if self.factor:
            count = math.prod(self.factor.shape)
            leading = next(self.shape[:n] for n in range(len(self.shape)) if math.prod(self.shape[:n]) == count)
            factor = read_array(self.factor).reshape(leading)
        zeros = None if zeros is None else zeros.reshape(shape)
        return self._array(kind, matrix.codes.reshape(self.shape), scales.reshape(shape), zeros, factor)

    def _factors(self, rows: Array) -> Array | None:
        """The tensor scale of each row, as stored."""
        if self.factor is None:
            return None
        if not len(rows):
            return np.ones(0, np.float32)
        index = rows // (math.prod(self.shape[:-1]) // math.prod(self.factor.shape))
        return np.asarray(read_array(self.factor, range(index.min(), index.max() + 1))[index - index.min()])

    @np.errstate(all="ignore")
    def _array(
        self, kind: mxref.Format, codes: Array, scales: Array, zeros: Array | None, factor: Array | None
    ) -> mxref.MXArray:
        if factor is not None and self.sense == "amax":
            factor = factor.astype(np.float32) / _NVFP4_RANGE
        multiplier, divisor = (None, factor) if self.sense == "divisor" else (factor, None)
        return mxref.MXArray(codes, scales, kind, tensor_scale=multiplier, tensor_divisor=divisor, zero_points=zeros)

    def block_rows(self, rows: Array) -> Array:
        """The row of blocks that each row is in."""
        if self.kind.block_rows == 1:
            return rows
        height = max(matrix_height(self.shape), 1)
        return np.asarray(rows // height * -(-height // self.kind.block_rows) + rows % height // self.kind.block_rows)

    def block_columns(self, columns: Array) -> Array:
        """The column of blocks that each of these rising columns is in."""
        return columns // self.kind.block_size

    def corners(self, row: int, column: int, piece: mxref.MXArray) -> Array:
        """Which of a piece's scales are the first that stand for their block."""
        rows, columns = row + np.arange(piece.shape[0]), column + block_width(piece) * np.arange(piece.scales.shape[1])
        across = np.zeros(len(columns), bool)
        across[np.unique(self.block_columns(columns), return_index=True)[1]] = True
        across[0] &= column % self.kind.block_size == 0
        return np.outer(rows % matrix_height(self.shape) % self.kind.block_rows == 0, across)


@dataclass(frozen=True, eq=False, repr=False)
class Split(Scaled):
    """Elements, scales and zero points, each in an array of their own. `groups` holds each column's block."""

    storage: Convention
    data: Grid
    scales: Grid
    zero_points: Grid | None
    groups: Stored | None

    def block_columns(self, columns: Array) -> Array:
        if self.groups is None or not len(columns):
            return super().block_columns(columns)
        return np.asarray(read_array(self.groups, range(columns[0], columns[-1] + 1))[columns - columns[0]], np.int64)

    def _read(self, rows: Array, columns: range) -> mxref.MXArray:
        size = 1 if self.groups else self.kind.block_size
        if columns.start % size and size != mxref.WHOLE:
            size = math.gcd(size, columns.start)
        kind = with_block(self.kind, 1, size)
        (count,) = kind.scales_shape((len(columns),))
        across = self.block_columns(columns.start + size * np.arange(count))
        scales, zeros = self.block_scales(self.block_rows(rows), across)
        return self._array(kind, self._codes(rows, columns), scales, zeros, self._factors(rows))

    def _reshaped(self, matrix: mxref.MXArray) -> mxref.MXArray:
        if self.kind.block_rows == 1:
            return super()._reshaped(matrix)
        shape = self.kind.scales_shape(self.shape)
        scales, zeros = self.block_scales(np.arange(math.prod(shape[:-1])), np.arange(shape[-1]))
        zeros = None if zeros is None else zeros.reshape(shape)
        return self._array(self.kind, matrix.codes.reshape(self.shape), scales.reshape(shape), zeros, None)

    def block_scales(self, down: Array, across: Array) -> tuple[Array, Array | None]:
        """The scales and zero points of these rows and columns of blocks."""
        columns = range(across.min(), across.max() + 1) if len(across) else range(0)
        places = (
            slice(None) if np.array_equal(across, np.arange(columns.start, columns.stop)) else across - columns.start
        )
        # One scale may serve a whole stack of matrices.
        down = down * 0 if math.prod(self.scales.stored.shape) == 1 else down
        scales = self.scales.read(down, columns)[:, places]
        return scales, self._unbiased(self.zero_points.read(down, columns)[:, places]) if self.zero_points else None

    def _codes(self, rows: Array, columns: range) -> Array:
        element = self.kind.element
        bits = 8 if self.storage.unpacked else element.bits
        codes = self.data.read(rows, span(columns, 8, bits))
        if self.storage.high_nibble_first:
            codes = codes << 4 | codes >> 4
        if bits < 8:
            codes = mxref.unpack(codes, element, length=len(columns))
        elif element.bits < 8:
            codes &= (1 << element.bits) - 1
        return self._unbiased(codes)

    def _unbiased(self, codes: Array) -> Array:
        return codes ^ np.uint8(1 << self.kind.element.bits - 1) if self.storage.biased else codes


@dataclass(frozen=True, eq=False, repr=False)
class Inline(Scaled):
    """GGUF: the scales of `group` elements and then their bytes, byte j of a block holding j and j + half a block.

    ggml ignores the sign bit of an nvfp4 scale and reads its NaN as 0. So does this, unless it `keeps_nan`.
    """

    data: Stored
    group: int
    keeps_nan: bool = False

    def _read(self, rows: Array, columns: range) -> mxref.MXArray:
        size, groups = self.kind.block_size, span(columns, self.group, 1)
        head = self.group // size
        layout = np.dtype([("scales", f"V{head}"), ("data", f"V{self.group // 2}")])
        grid = Grid(self.data, matrix_height(self.shape), self.shape[-1] // self.group * layout.itemsize)
        records = grid.read(rows, span(groups, 1, layout.itemsize)).reshape(-1).view(layout)
        data, half = records["data"].copy().view(np.uint8), f"V{size // 2}"
        codes = np.stack([(data & 15).view(half), (data.view(np.uint16) >> 4 & 0x0F0F).view(half)], axis=1)
        codes = codes.view(np.uint8).reshape(len(rows), len(groups) * self.group)
        scales = records["scales"].copy().view(np.uint8).reshape(len(rows), len(groups) * head)
        if self.kind.has_tensor_scale:
            if not self.keeps_nan:
                scales[scales == 0x7F] = 0
            scales &= 0x7F
        codes, scales = codes[:, : len(columns)], scales[:, : -(-len(columns) // size)]
        return self._array(self.kind, codes, scales, None, self._factors(rows))


@dataclass(frozen=True, eq=False, repr=False)
class Crosswise(Tensor):
    """Blocks run along the last axis but one. `lengthwise` is the tensor with those two axes exchanged."""

    lengthwise: Scaled

    def read(self) -> mxref.MXArray:
        mx = self.lengthwise.read()
        assert isinstance(mx, mxref.MXArray)
        return mxref.MXArray(mx.codes.mT, mx.scales.mT, mx.description, axis=-2, tensor_scale=mx.tensor_scale)

    def _read(self, rows: Array, columns: range) -> mxref.MXArray:
        (height, width), inner = self.shape[-2:], self.lengthwise
        shape = len(rows), len(columns)
        assert isinstance(inner, Split)
        codes, scales = np.zeros(shape, np.uint8), np.zeros(shape, inner.scales.dtype)
        factors = np.ones(len(rows), np.float32)
        for matrix in np.unique(rows // height) if codes.size else ():
            at = np.flatnonzero(rows // height == matrix)
            wanted = rows[at] % height
            start = wanted.min() // ALIGNMENT * ALIGNMENT
            part = inner._read(matrix * width + np.array(columns), range(start, wanted.max() + 1))
            codes[at] = part.codes.T[wanted - start]
            scales[at] = part.scales.T[(wanted - start) // part.description.block_size]
            factors[at] = stored_factors(part)[0]
        kind = with_block(inner.kind, 1, 1)
        return mxref.MXArray(codes, scales, kind, tensor_scale=factors if kind.has_tensor_scale else None)


def lengthwise(tensor: Tensor) -> Tensor:
    return tensor.lengthwise if isinstance(tensor, Crosswise) else tensor


def block_width(piece: mxref.MXArray) -> int:
    return min(piece.description.block_size, piece.shape[-1])


def per_element(per_block: Array, piece: mxref.MXArray) -> Array:
    return per_block.repeat(block_width(piece), axis=1)[:, : piece.shape[1]]


def exchanged(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (*shape[:-2], *shape[:-3:-1])


@cache
def with_block(kind: mxref.Format, rows: int, size: int) -> mxref.Format:
    if (rows, size) == (kind.block_rows, kind.block_size):
        return kind
    extra = ["tensor_scale"] if kind.has_tensor_scale else ["zero_point"] if kind.has_zero_point else []
    block = "row" if size == mxref.WHOLE else f"{rows}x{size}"
    spelled = mxref.get_format(":".join([kind.element.name, block, kind.scale.name, *extra]))
    return replace(spelled, element_exponent=kind.element_exponent)
