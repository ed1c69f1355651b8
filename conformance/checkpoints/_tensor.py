"""A tensor of a checkpoint, and the ways its bytes can lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance.checkpoints._stored import Stored

PIECE_ELEMENTS = 1 << 20
# Parts start at multiples of this many columns: whole blocks, and whole bytes, in every container.
ALIGNMENT = 64

DTYPES: dict[str, np.dtype[Any]] = {
    **{f"{kind}{8 * size}": np.dtype(f"<{kind.lower()}{size}") for kind in "UI" for size in (1, 2, 4, 8)},
    **{f"F{8 * size}": np.dtype(f"<f{size}") for size in (2, 4, 8)},
    "BOOL": np.dtype(bool),
    "C64": np.dtype("<c8"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "F8_E4M3": np.dtype(ml_dtypes.float8_e4m3fn),
    "F8_E5M2": np.dtype(ml_dtypes.float8_e5m2),
    "F8_E8M0": np.dtype(ml_dtypes.float8_e8m0fnu),
    "F8_E4M3FNUZ": np.dtype(ml_dtypes.float8_e4m3fnuz),
    "F8_E5M2FNUZ": np.dtype(ml_dtypes.float8_e5m2fnuz),
}


@dataclass(frozen=True, eq=False, repr=False)
class Tensor:
    """A tensor that is still in its file. `shape` counts elements, and blocks run along the last axis.

    `format` is the block format, or None for a tensor that is not block-scaled. `dtype` is the file's name for the
    type that holds the elements. `problem` says why the tensor cannot be read, if it cannot.
    """

    name: str
    shape: tuple[int, ...]
    format: str | None
    dtype: str
    container: str
    nbytes: int
    problem: str | None

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.format or self.dtype}, shape={self.shape})"

    def read(self) -> mxref.MXArray | Array:
        """The whole tensor, in memory: an `MXArray` if it has a `format`, and otherwise a NumPy array."""
        whole = self.read_part(slice(None), slice(None))
        return self._reshaped(whole) if isinstance(whole, mxref.MXArray) else whole.reshape(self.shape)

    def read_part(self, rows: slice, columns: slice = slice(None)) -> mxref.MXArray | Array:
        """A matrix out of the tensor, whose leading axes count as one axis of rows.

        The columns of a block-scaled tensor must start at a multiple of 64.
        """
        if self.problem:
            raise InputError(f"{self.name}: {self.problem}")
        if not isinstance(rows, slice) or not isinstance(columns, slice):
            raise TypeError(f"rows, columns: expected two slices; got {rows!r}, {columns!r}")
        height, width = matrix_shape(self.shape)
        down, across = range(height)[rows], range(width)[columns]
        if across.step != 1 or (self.format and across and across.start % ALIGNMENT):
            raise ValueError(
                f"columns: expected a step of 1, and for blocks a start at a multiple of 64; got {columns}"
            )
        return self._read(down, across or range(0))

    def pieces(self) -> Iterator[tuple[int, int, mxref.MXArray | Array]]:
        """All of the tensor as (first row, first column, matrix), about a million elements at a time."""
        if self.problem:
            raise InputError(f"{self.name}: {self.problem}")
        for rows, columns in boxes(self.shape):
            yield rows.start, columns.start, self.read_part(rows, columns)

    def _read(self, rows: range, columns: range) -> mxref.MXArray | Array:
        raise NotImplementedError

    def _reshaped(self, matrix: mxref.MXArray) -> mxref.MXArray:
        raise NotImplementedError


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def boxes(shape: tuple[int, ...], widest: int | None = None) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of the pieces of a tensor."""
    _keep_freed_memory()
    height, width = matrix_shape(shape)
    if across := min(width, widest or width, PIECE_ELEMENTS):
        # A row shorter than a block still takes a block's room once it is padded.
        down = PIECE_ELEMENTS // max(across, ALIGNMENT)
        for row in range(0, height, down):
            for column in range(0, width, across):
                yield slice(row, min(row + down, height)), slice(column, min(column + across, width))


@cache
def _keep_freed_memory() -> None:
    """Once glibc has freed a block this large, it stops handing each piece's arrays back to the system.

    Without that, page faults take three quarters of the time of an audit.
    """
    np.empty(30 << 20, np.uint8)


def stored_factors(piece: mxref.MXArray) -> Array:
    """For each row of a piece, nvfp4's tensor scale as the file has it, be that multiplier or divisor. Else ones."""
    factor = piece.tensor_scale if piece.tensor_divisor is None else piece.tensor_divisor
    return np.broadcast_to(np.float32(1) if factor is None else factor, piece.shape[:1])


def _span(columns: range, elements: int, size: int) -> range:
    """The bytes of `columns`, where every `elements` of them take `size` bytes."""
    return range(columns.start * size // elements, -(-columns.stop * size // elements))


def read_array(stored: Stored, rows: range, columns: range) -> Array:
    dtype = DTYPES[stored.dtype]
    row_bytes = matrix_shape(stored.shape)[1] * dtype.itemsize
    return stored.read(row_bytes, rows, _span(columns, 1, dtype.itemsize)).view(dtype)


@dataclass(frozen=True, eq=False, repr=False)
class Plain(Tensor):
    stored: Stored

    def _read(self, rows: range, columns: range) -> Array:
        return read_array(self.stored, rows, columns)


@dataclass(frozen=True, eq=False, repr=False)
class Scaled(Tensor):
    """`factor` is nvfp4's tensor scale, one or one for each index of some leading axes. It `divides` or multiplies."""

    data: Stored
    factor: Stored | None
    divides: bool

    @property
    def kind(self) -> mxref.Format:
        return mxref.get_format(self.format or "")

    def _factors(self, rows: range) -> Array:
        """The tensor scale of each row, as stored."""
        if self.factor is None or not rows:
            return np.ones(len(rows), np.float32)
        dtype = DTYPES[self.factor.dtype]
        index = np.arange(rows.start, rows.stop, rows.step) * math.prod(self.factor.shape) // math.prod(self.shape[:-1])
        first, last = int(index.min()), int(index.max())
        found = self.factor.read(dtype.itemsize, range(first, last + 1), range(dtype.itemsize)).view(dtype)
        with np.errstate(all="ignore"):
            return np.asarray(found[index - first, 0], np.float32)

    def _read(self, rows: range, columns: range) -> mxref.MXArray:
        codes, scales = self._codes_and_scales(rows, columns)
        if not self.kind.has_tensor_scale:
            return mxref.MXArray(codes, scales, self.kind)
        return self._with_factor(codes, scales, self._factors(rows))

    def _reshaped(self, matrix: mxref.MXArray) -> mxref.MXArray:
        codes, scales = matrix.codes.reshape(self.shape), matrix.scales.reshape(self.kind.scales_shape(self.shape))
        if self.factor is None:
            return mxref.MXArray(codes, scales, self.kind)
        count = math.prod(self.factor.shape)
        leading = next(self.shape[:n] for n in range(len(self.shape)) if math.prod(self.shape[:n]) == count)
        factor = read_array(self.factor, *map(range, matrix_shape(self.factor.shape)))
        return self._with_factor(codes, scales, factor.reshape(leading))

    def _with_factor(self, codes: Array, scales: Array, factor: Array) -> mxref.MXArray:
        if self.divides:
            return mxref.MXArray(codes, scales, self.kind, tensor_divisor=factor)
        return mxref.MXArray(codes, scales, self.kind, tensor_scale=factor)

    def _codes_and_scales(self, rows: range, columns: range) -> tuple[Array, Array]:
        raise NotImplementedError


@dataclass(frozen=True, eq=False, repr=False)
class Split(Scaled):
    """Elements of `bits` each in one array, and scales in another, perhaps `swizzled` for Blackwell."""

    bits: int
    scales: Stored
    swizzled: bool

    def _codes_and_scales(self, rows: range, columns: range) -> tuple[Array, Array]:
        element, width = self.kind.element, self.shape[-1]
        codes = self.data.read(width * self.bits // 8, rows, _span(columns, 8, self.bits))
        if self.bits < 8:
            codes = mxref.unpack(codes, element, length=len(columns))
        elif element.bits < 8:
            codes &= (1 << element.bits) - 1
        blocks, row_blocks = _span(columns, self.kind.block_size, 1), -(-width // self.kind.block_size)
        if not (self.swizzled and rows and blocks):
            return codes, self.scales.read(row_blocks, rows, blocks)
        # A tile of 128 rows and 4 columns is 512 consecutive bytes.
        down, across = _span(range(min(rows), max(rows) + 1), 128, 1), _span(blocks, 4, 1)
        tiles = self.scales.read(-(-row_blocks // 4) * 512, down, _span(across, 1, 512))
        scales = mxref.unswizzle(tiles.reshape(-1), "blackwell_scale", (128 * len(down), 4 * len(across)))
        return codes, scales[np.array(rows) - 128 * down.start, blocks.start % 4 :][:, : len(blocks)]


@dataclass(frozen=True, eq=False, repr=False)
class Inline(Scaled):
    """GGUF: the scales of `group` elements and then their bytes, byte j of a block holding j and j + half a block."""

    group: int

    def _codes_and_scales(self, rows: range, columns: range) -> tuple[Array, Array]:
        size, groups = self.kind.block_size, _span(columns, self.group, 1)
        head = self.group // size
        layout = np.dtype([("scales", f"V{head}"), ("data", f"V{self.group // 2}")])
        row_bytes = self.shape[-1] // self.group * layout.itemsize
        records = self.data.read(row_bytes, rows, _span(groups, 1, layout.itemsize)).reshape(-1).view(layout)
        data, half = records["data"].copy().view(np.uint8), f"V{size // 2}"
        codes = np.stack([(data & 15).view(half), (data.view(np.uint16) >> 4 & 0x0F0F).view(half)], axis=1)
        codes = codes.view(np.uint8).reshape(len(rows), len(groups) * self.group)
        scales = records["scales"].copy().view(np.uint8).reshape(len(rows), len(groups) * head)
        return codes[:, : len(columns)], scales[:, : -(-len(columns) // size)]
