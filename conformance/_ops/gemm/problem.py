"""One product to compute, and the parts of its result that are judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from conformance._core.case import Array, Case, bits_of
from conformance._core.errors import InputError
from conformance._ops.gemm.operands import Kind, Matrix

Side: TypeAlias = Literal["a", "b"]
SIDES: tuple[Side, Side] = ("a", "b")

# No kernel's tile is smaller than this, and no product up to this many outputs is sampled.
LEAST_TILE = 16
_WHOLE_OUTPUTS = 1 << 18


class Shape(NamedTuple):
    m: int
    n: int
    k: int


class Window(NamedTuple):
    """Every output that lies in one of these rows and one of these columns."""

    rows: Array
    columns: Array

    def of(self, matrix: Array) -> Array:
        return np.asarray(matrix[np.ix_(self.rows, self.columns)])


@dataclass(frozen=True, eq=False)
class Problem:
    a: Matrix
    b: Matrix
    offsets: Array | None = None

    @classmethod
    def of(cls, case: Case, a: Kind, b: Kind, grouped: bool) -> "Problem":
        problem = cls(_matrix(case, "a", a, 2), _matrix(case, "b", b, 2 + grouped), case.arrays.get("offsets"))
        if problem.a.k != problem.b.k or (grouped and not problem._has_sound_offsets()):
            raise InputError("the case's operands do not fit each other")
        return problem

    def _has_sound_offsets(self) -> bool:
        offsets = self.offsets
        if offsets is None or offsets.dtype != np.int32 or offsets.shape != (len(self.b.codes) + 1,):
            return False
        return bool(offsets[0] == 0 and offsets[-1] == self.shape.m and (np.diff(offsets) >= 0).all())

    def case(self, label: str = "") -> Case:
        offsets = {} if self.offsets is None else {"offsets": self.offsets}
        return Case({**self.a.arrays("a"), **self.b.arrays("b"), **offsets}, label=label)

    @property
    def shape(self) -> Shape:
        return Shape(len(self.a.codes), self.b.codes.shape[-2], self.a.k)

    @property
    def group_sizes(self) -> Array:
        return np.array([self.shape.m]) if self.offsets is None else np.diff(self.offsets)

    @property
    def group_of_row(self) -> Array:
        return np.repeat(np.arange(len(self.group_sizes)), self.group_sizes)

    def side(self, name: Side) -> Matrix:
        return self.a if name == "a" else self.b

    def with_side(self, name: Side, matrix: Matrix) -> "Problem":
        return replace(self, a=matrix) if name == "a" else replace(self, b=matrix)

    def parts(self, window: Window) -> Iterator[tuple[Array, Matrix, Matrix]]:
        """For each group in the window: which of the window's rows it has, those rows of a, and its part of b."""
        groups = self.group_of_row[window.rows]
        for group in np.unique(groups):
            own = np.flatnonzero(groups == group)
            yield own, self.a.rows(window.rows[own]), self.b.group(int(group)).rows(window.columns)

    def windows(self) -> list[Window]:
        """The whole result, or for a large one a whole row and a whole column through every tile of every group."""
        m, n, _ = self.shape
        rows, columns = np.arange(m), np.arange(n)
        if m * n <= _WHOLE_OUTPUTS or min(m, n) <= 4 * LEAST_TILE:
            return [Window(rows, columns)] if m * n else []
        starts = np.cumsum(self.group_sizes) - self.group_sizes
        some = np.concatenate([start + covering(size) for start, size in zip(starts, self.group_sizes, strict=True)])
        return [Window(some, columns), Window(np.setdiff1d(rows, some), covering(n))]


def covering(size: int, stride: int = LEAST_TILE) -> Array:
    """One index from each run of `stride`, at a place that moves through all of the run's, and the last index."""
    runs = np.arange(-(-size // stride))
    return np.unique(np.minimum(np.append(runs * stride + runs * 5 % stride, size - 1), size - 1)) if size else runs


def offsets_of(sizes: Array | list[int]) -> Array:
    return np.cumsum([0, *sizes]).astype(np.int32)


def _matrix(case: Case, name: str, kind: Kind, ndim: int) -> Matrix:
    """A saved case may have been edited, so nothing is taken on trust."""
    codes, scales, factor = (case.arrays.get(name + suffix) for suffix in ("", "_scales", "_tensor_scale"))
    if (
        codes is None
        or codes.dtype != kind.dtype
        or codes.ndim != ndim
        or (kind.bits < 8 and (codes >> kind.bits).any())
    ):
        raise InputError(f"the case's {name} is not {kind.name} data with {ndim} axes")
    shape = (*codes.shape[:-1], kind.blocks(codes.shape[-1]))
    if kind.scaled and (scales is None or scales.dtype != np.uint8 or scales.shape != shape):
        raise InputError(f"the case's {name}_scales are not bytes of shape {shape}")
    if kind.is_nvfp4 and (factor is None or factor.dtype != np.float32 or factor.shape != shape[:-2]):
        raise InputError(f"the case's {name}_tensor_scale is not float32 of shape {shape[:-2]}")
    return Matrix(kind, bits_of(codes), scales if kind.scaled else None, factor if kind.is_nvfp4 else None)
