"""Smaller and plainer versions of a GEMM case."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance._core.case import Array
from conformance._ops.gemm.operands import Matrix
from conformance._ops.gemm.problem import SIDES, Problem, offsets_of


def taken(problem: Problem, axis: str, indices: Array) -> Problem:
    if axis == "K":
        return replace(problem, a=problem.a.along_k(indices), b=problem.b.along_k(indices))
    if axis == "N":
        return replace(problem, b=problem.b.rows(indices))
    if problem.offsets is None:
        return replace(problem, a=problem.a.rows(indices))
    if axis == "M":
        rows = np.sort(indices)
        sizes = np.bincount(problem.group_of_row[rows], minlength=len(problem.group_sizes))
        return Problem(problem.a.rows(rows), problem.b, offsets_of(sizes))
    rows = np.concatenate([np.arange(problem.offsets[group], problem.offsets[group + 1]) for group in indices])
    return Problem(problem.a.rows(rows), problem.b.group(indices), offsets_of(problem.group_sizes[indices]))


def zeroed(problem: Problem, axis: str, span: slice) -> Problem:
    if axis == "K":
        return replace(problem, a=_without_columns(problem.a, span), b=_without_columns(problem.b, span))
    if axis == "groups":
        return replace(problem, b=problem.b.cleared(slice(None), groups=span))
    return replace(problem, a=problem.a.cleared(span)) if axis == "M" else replace(problem, b=problem.b.cleared(span))


def _without_columns(matrix: Matrix, span: slice) -> Matrix:
    codes = matrix.codes.copy()
    codes[..., span] = 0
    if not matrix.kind.scaled:
        return matrix.with_codes(codes)
    block, scales = matrix.kind.block, matrix.scales.copy()
    scales[..., -(-span.start // block) : None if span.stop >= matrix.k else span.stop // block] = (
        matrix.kind.unit_scale
    )
    return matrix.with_codes(codes).with_scales(scales)


def plainer(problem: Problem) -> Iterator[Problem]:
    """With one group fewer, without rows or blocks of zeros, with unit scales, or with ones for elements."""
    count = len(problem.group_sizes)
    for group in range(count if 1 < count <= 8 else 0):
        yield taken(problem, "groups", np.delete(np.arange(count), group))
    for axis, matrix in (("M", problem.a), ("N", problem.b)):
        live = (matrix.scaled_values() != 0).any(axis=-1)
        yield taken(problem, axis, np.flatnonzero(live.any(axis=0) if live.ndim > 1 else live))
    # Terms that cancel may lie far apart, where no crop keeps them all.
    block = np.arange(problem.shape.k) // 32
    yield taken(problem, "K", np.flatnonzero(np.isin(block, block[(problem.a.scaled_values() != 0).any(axis=0)])))
    # A result that became tiny would suggest flushing, whatever the fault is.
    least = min(_least_product(problem), 2.0**-20)
    yield from (other for other in _plainer_values(problem) if _least_product(other) >= least)


def _plainer_values(problem: Problem) -> Iterator[Problem]:
    for side in SIDES:
        matrix = problem.side(side)
        yield problem.with_side(side, matrix.with_tensor_scale(1))
        if matrix.kind.scaled:
            yield problem.with_side(side, matrix.with_scales(np.full_like(matrix.scales, matrix.kind.unit_scale)))
        one = matrix.kind.encode(np.ones(1))
        yield problem.with_side(side, matrix.with_codes(one * (matrix.elements() != 0)))


def _least_product(problem: Problem) -> float:
    a, b = (np.abs(matrix.scaled_values()) for matrix in (problem.a, problem.b))
    return float(a[a > 0].min(initial=np.inf)) * float(b[b > 0].min(initial=np.inf))
