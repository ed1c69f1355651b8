"""Bugs in which weight and which terms a GEMM takes. They do not depend on the values."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.bug import Bug, Steps, bending
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.tensor import Tensor
from conformance._stages.matmul.bugs_of_sums import TILES
from conformance._stages.matmul.problem import Problem


def bugs(b: Kind, grouped: bool) -> Iterator[Bug]:
    if grouped:
        yield from _groups(b)
    for tile in (2, 4, 8, *sorted(TILES)):
        summary = f"The products after the last whole tile of {tile} along K are left out."
        yield weighted_terms("k-tail-dropped", summary, partial(_whole_tiles, tile))
    for limit in (256, 512, 1024, 2048, 4096, 8192):
        summary = f"The products from k = {limit} on are left out."
        yield weighted_terms("k-tail-dropped", summary, partial(_before, limit))


def _whole_tiles(tile: int, k: int) -> Array:
    return _before(k // tile * tile, k)


def _before(limit: int, k: int) -> Array:
    return np.arange(k) < limit


def weighted_terms(slug: str, summary: str, weights: Callable[[int], Array]) -> Bug:
    def weigh(values: Array, steps: Steps) -> Array:
        factors = weights(values.shape[1])
        # A dropped term takes the other side's NaN with it; any other weight is applied once.
        return np.where(factors == 0, 0.0, values * factors if steps.name == "a" else values)

    return bending(slug, summary, terms=weigh)


def _groups(b: Kind) -> Iterator[Bug]:
    def compacted(problem: Problem) -> Problem:
        return replace(problem, b=problem.b.group(np.maximum(np.cumsum(problem.group_sizes > 0) - 1, 0)))

    def first(problem: Problem) -> Tensor:
        return problem.b.group(np.zeros(len(problem.b.codes), int))

    def moved(move: Callable[[Array], Array], problem: Problem) -> Problem:
        assert problem.offsets is not None
        inner = np.clip(move(problem.offsets[1:-1]), 0, problem.shape.m)
        return replace(problem, offsets=np.concatenate([[0], inner, [problem.shape.m]]))

    def bug(slug: str, summary: str, apply: Callable[[Problem], Problem]) -> Bug:
        return bending(slug, summary, problem=lambda problem, _: apply(problem))

    yield bug("empty-group-shifts", "An empty group is not counted, so later groups use an earlier weight.", compacted)
    yield bug("group-weight-wrong", "Every group uses the first weight.", lambda p: replace(p, b=first(p)))
    summary = "Every group uses the first weight's elements."
    yield bug("group-weight-wrong", summary, lambda p: replace(p, b=p.b.with_codes(first(p).codes)))
    if b.scaled:
        summary = "Every group uses the first weight's block scales."
        yield bug("group-scales-shared", summary, lambda p: replace(p, b=p.b.with_scales(first(p).scales)))
    if b.has_tensor_scale:
        summary = "Every group uses the first weight's tensor scale."
        yield bug(
            "tensor-scale-shared", summary, lambda p: replace(p, b=replace(p.b, tensor_scale=first(p).tensor_scale))
        )
    for summary, move in (
        ("A group's first row uses the weight of the group before.", lambda edges: edges + 1),
        ("A group's first row uses the weight of the group before.", lambda edges: edges + (edges > 0)),
        ("A group's last row uses the weight of the group after.", lambda edges: edges - 1),
        *(
            (f"All rows of a tile of {t} use its first row's weight.", lambda edges, t=t: edges + -edges % t)
            for t in TILES[:4]
        ),
    ):
        yield bug("group-boundary", summary, partial(moved, move))
