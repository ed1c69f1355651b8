"""One product to compute, and the parts of its result that are judged."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor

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
    a: Tensor
    b: Tensor
    offsets: Array | None = None
    # One for each row of b.
    bias: Array | None = None

    @staticmethod
    def of(signature: Signature, case: Case) -> "Problem":
        a, b = (parameter.tensor(case) for parameter in signature.inputs[:2])
        return Problem(a, b, case.arrays["offsets"] if signature.offsets else None, case.arrays.get("bias"))

    def case(self, label: str = "") -> Case:
        others = {name: each for name, each in (("offsets", self.offsets), ("bias", self.bias)) if each is not None}
        return Case({**self.a.to_arrays("a", "a_"), **self.b.to_arrays("b", "b_"), **others}, label=label)

    @property
    def shape(self) -> Shape:
        return Shape(len(self.a.codes), self.b.codes.shape[-2], self.a.k)

    @property
    def group_sizes(self) -> Array:
        return np.array([self.shape.m]) if self.offsets is None else np.diff(self.offsets)

    @property
    def group_of_row(self) -> Array:
        return np.repeat(np.arange(len(self.group_sizes)), self.group_sizes)

    def side(self, name: Side) -> Tensor:
        return self.a if name == "a" else self.b

    def with_side(self, name: Side, matrix: Tensor) -> "Problem":
        return replace(self, a=matrix) if name == "a" else replace(self, b=matrix)

    def groups_in(self, window: Window) -> Iterator[tuple[int, Array]]:
        """Each group that the window reaches, and which of the window's rows it has."""
        groups = self.group_of_row[window.rows]
        return ((int(group), np.flatnonzero(groups == group)) for group in np.unique(groups))

    def first_part(self, window: Window) -> tuple[Array, Tensor, Tensor]:
        """For the first group in the window: which of the window's rows it has, those rows of a, and its part of b."""
        group, own = next(self.groups_in(window))
        return own, self.a.by_row().rows(window.rows[own]), self.b.group(group).by_row().rows(window.columns)

    def windows(self) -> list[Window]:
        """The whole result, unless it is large and few rows repeat: then a row and a column through every tile."""
        m, n, _ = self.shape
        rows, columns = np.arange(m), np.arange(n)
        if m * n <= _WHOLE_OUTPUTS or min(m, n) <= 4 * LEAST_TILE:
            return [Window(rows, columns)] if m * n else []
        if len(distinct_rows(self.a)[0]) * len(distinct_rows(self.b)[0]) <= _WHOLE_OUTPUTS:
            return [Window(rows, columns)]
        starts = np.cumsum(self.group_sizes) - self.group_sizes
        some = np.concatenate([start + covering(size) for start, size in zip(starts, self.group_sizes, strict=True)])
        return [Window(some, columns), Window(np.setdiff1d(rows, some), covering(n))]


def distinct_rows(tensor: Tensor) -> tuple[Array, Array]:
    """The first of each set of equal rows, and for each row the number of its set. A stack's rows span its groups."""
    tensor = tensor.by_row()
    held = (tensor.codes, tensor.scale_codes, tensor.zero_points)
    parts = [np.moveaxis(part, -2, 0) for part in held if part is not None]
    numbers: dict[tuple[bytes, ...], int] = {}
    rows = (tuple(part.tobytes() for part in row) for row in zip(*parts, strict=True))
    sets = np.array([numbers.setdefault(row, len(numbers)) for row in rows])
    return np.unique(sets, return_index=True)[1], sets


def covering(size: int, stride: int = LEAST_TILE) -> Array:
    """One index from each run of `stride`, at a place that moves through all of the run's, and the last index."""
    runs = np.arange(-(-size // stride))
    return np.unique(np.minimum(np.append(runs * stride + runs * 5 % stride, size - 1), size - 1)) if size else runs
