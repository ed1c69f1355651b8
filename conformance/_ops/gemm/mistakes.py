"""Ways to state a mistake once for either operand, or both."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from conformance._core.case import Array
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.judges import Mistake, Stage
from conformance._ops.gemm.operands import Kind, Matrix
from conformance._ops.gemm.problem import SIDES, Problem, Side

TILES = (64, 128, 32, 16, 256, 512)

Kinds = Mapping[Side, Kind]


def _sides(kinds: Kinds, applies: Callable[[Kind], object]) -> list[tuple[Side, ...]]:
    single: list[tuple[Side, ...]] = [(side,) for side in SIDES if applies(kinds[side])]
    return [*single, SIDES] if len(single) == 2 else single


def on_values(
    kinds: Kinds, applies: Callable[[Kind], object], stage: Stage, slug: str, summary: str, bend: Callable[..., Array]
) -> Iterator[Mistake]:
    for sides in _sides(kinds, applies):
        yield Mistake(cause(slug, summary.format(" and ".join(sides))), stage, bend, sides)


def on_bytes(
    kinds: Kinds, applies: Callable[[Kind], object], slug: str, summary: str, change: Callable[[Matrix], Matrix | None]
) -> Iterator[Mistake]:
    def apply(problem: Problem, sides: tuple[Side, ...]) -> Problem:
        for side in sides:
            problem = problem.with_side(side, change(problem.side(side)) or problem.side(side))
        return problem

    for sides in _sides(kinds, applies):
        yield Mistake(cause(slug, summary.format(" and ".join(sides))), "problem", partial(apply, sides=sides))


def with_tensor_scale(change: Callable[[Array], Array], matrix: Matrix) -> Matrix:
    with np.errstate(all="ignore"):
        return matrix.with_tensor_scale(change(np.asarray(matrix.tensor_scale, np.float64)))


def is_nvfp4(kind: Kind) -> bool:
    return kind.is_nvfp4


def is_scaled(kind: Kind) -> bool:
    return kind.scaled
