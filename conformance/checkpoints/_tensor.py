"""A tensor of a checkpoint, and the ways its bytes can lie."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance.checkpoints._grids import Grid
from conformance.checkpoints._stored import Stored

PIECE_ELEMENTS = 1 << 20
# Parts start at multiples of this many columns: whole blocks, and whole bytes, in every container.
ALIGNMENT = 64

FLOAT_DTYPES = ("F64", "F32", "BF16", "F16")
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
    """A tensor that is still in its file. `shape` counts elements.

    `format` is the block format, or None for a tensor that is not block-scaled. `dtype` is the file's name for the
    type that holds the elements. `problem` says why the tensor cannot be read, if it cannot. `alternatives` are the
    conventions that fit the checkpoint as well as `convention`, which was then only assumed.
    """

    name: str
    shape: tuple[int, ...]
    format: str | None
    dtype: str
    container: str
    nbytes: int
    problem: str | None
    convention: str | None = field(default=None, kw_only=True)
    alternatives: tuple[str, ...] = field(default=(), kw_only=True)
    # The same arrays under every other convention that fits their header, even if the checkpoint rules it out.
    _rivals: tuple["Tensor", ...] = field(default=(), kw_only=True)
    _trait: str = field(default="", kw_only=True)

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.format or self.dtype}, shape={self.shape})"

    @property
    def _described(self) -> str:
        return f"{self.convention} ({self._trait})" if self._trait else str(self.convention)

    def read(self) -> mxref.MXArray | Array:
        """The whole tensor, in memory: an `MXArray` if it has a `format`, and otherwise a NumPy array."""
        return self._reshaped(self.read_part(slice(None), slice(None)))

    def read_part(self, rows: slice, columns: slice = slice(None)) -> mxref.MXArray | Array:
        """A matrix out of the tensor, whose leading axes count as one axis of rows.

        The columns of a block-scaled tensor must start at a multiple of 64. A block that spans rows, or that the
        part cuts, comes as several smaller blocks with the same scale.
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
        return self._read(np.arange(down.start, down.stop, down.step), across or range(0))

    def pieces(self) -> Iterator[tuple[int, int, mxref.MXArray | Array]]:
        """All of the tensor as (first row, first column, matrix), about a million elements at a time."""
        if self.problem:
            raise InputError(f"{self.name}: {self.problem}")
        for rows, columns in boxes(self.shape):
            yield rows.start, columns.start, self.read_part(rows, columns)

    def _read(self, rows: Array, columns: range) -> mxref.MXArray | Array:
        raise NotImplementedError

    def _reshaped(self, matrix: Any) -> mxref.MXArray | Array:
        raise NotImplementedError


def matrix_shape(shape: tuple[int, ...]) -> tuple[int, int]:
    return math.prod(shape[:-1]), math.prod(shape[-1:])


def matrix_height(shape: tuple[int, ...]) -> int:
    """The rows of one matrix of a stack."""
    return math.prod(shape[-2:-1])


def boxes(shape: tuple[int, ...], widest: int | None = None, run: int = 1) -> Iterator[tuple[slice, slice]]:
    """Rows and columns of the pieces of a tensor. No piece cuts a `run` of columns."""
    _keep_freed_memory()
    height, width = matrix_shape(shape)
    if across := min(width, widest or width, PIECE_ELEMENTS):
        across = min(across + -across % math.lcm(run, ALIGNMENT), width)
        # A row shorter than a block still takes a block's room once it is padded.
        down = max(PIECE_ELEMENTS // max(across, ALIGNMENT), 1)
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


def read_array(stored: Stored, items: range | None = None) -> Array:
    """Some consecutive items of an array, or all."""
    count = math.prod(stored.shape)
    grid = Grid(stored, 1, count, DTYPES[stored.dtype])
    return grid.read(np.arange(1), range(count) if items is None else items).reshape(-1)


@dataclass(frozen=True, eq=False, repr=False)
class Plain(Tensor):
    stored: Stored

    def _read(self, rows: Array, columns: range) -> Array:
        return Grid(self.stored, *matrix_shape(self.shape), DTYPES[self.dtype]).read(rows, columns)

    def _reshaped(self, matrix: Array) -> Array:
        return matrix.reshape(self.shape)
