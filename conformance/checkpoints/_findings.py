"""What `inspect` and `compare` have against a tensor."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from conformance._core.case import Array
from conformance.checkpoints._tensor import Tensor, matrix_shape

# Told the bytes that were just dealt with.
Advance = Callable[[float], None]


@dataclass(frozen=True)
class Finding:
    """`first` is the index of the first element concerned. For a scale, that is the first element of its block."""

    cause: str
    summary: str
    first: tuple[int, ...] | None = None


@dataclass
class Tally:
    """How many places of a tensor are marked, and the first of them as (row, column)."""

    count: int = 0
    first: tuple[int, int] | None = None

    def add(self, marked: Array, row: int, column: int, width: int = 1) -> bool:
        """Count a piece whose items are `width` elements wide. True if the first place is now in this piece."""
        if not (count := int(np.count_nonzero(marked))):
            return False
        self.count += count
        down, across = divmod(int(marked.argmax()), marked.shape[1])
        found = row + down, column + across * width
        self.first = min(self.first or found, found)
        return self.first == found

    def index(self, shape: tuple[int, ...]) -> tuple[int, ...] | None:
        if self.first is None:
            return None
        return tuple(map(int, np.unravel_index(self.first[0] * matrix_shape(shape)[1] + self.first[1], shape)))


def malformed(tensor: Tensor) -> Finding:
    problem = tensor.problem or ""
    return Finding("part-missing" if problem.endswith("missing") else "shape-misfit", problem)


def bad_tensor_scale(factors: Array) -> Finding | None:
    bad = factors[~((factors > 0) & np.isfinite(factors))]
    return (
        Finding("tensor-scale", f"its tensor scale is {bad[0]}; expected a positive, finite number")
        if bad.size
        else None
    )


def share_of_bytes(tensor: Tensor, elements: int) -> float:
    return tensor.nbytes * elements / math.prod(tensor.shape)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
