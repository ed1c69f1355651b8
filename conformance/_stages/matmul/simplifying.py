"""Plainer versions of a small GEMM case."""

from collections.abc import Iterator

import numpy as np

from conformance._core.case import Case
from conformance._core.signature import Signature
from conformance._stages.matmul.problem import SIDES, Problem


def plainer_cases(signature: Signature, case: Case, span: int) -> Iterator[Case]:
    """With one group fewer, without rows or runs of `span` zeros, with unit scales, or with ones for elements."""
    problem = Problem.of(signature, case)
    count = len(problem.group_sizes)
    kept = [("groups", np.delete(np.arange(count), group)) for group in range(count if 1 < count <= 8 else 0)]
    for dimension, tensor in (("m", problem.a), ("n", problem.b)):
        live = (tensor.values() != 0).any(axis=-1)
        kept.append((dimension, np.flatnonzero(live.any(axis=0) if live.ndim > 1 else live)))
    # Terms that cancel may lie far apart, where no crop keeps them all.
    runs = np.arange(problem.shape.k) // span
    kept.append(("k", np.flatnonzero(np.isin(runs, runs[(problem.a.values() != 0).any(axis=0)]))))
    yield from filter(None, (signature.take(case, dimension, indices) for dimension, indices in kept))
    # A result that became tiny would suggest flushing, whatever the fault is.
    least = min(_least_product(problem), 2.0**-20)
    plainer = (other for other in _plainer_values(problem) if _least_product(other) >= least)
    yield from filter(None, (signature.changed(case, other.case().arrays) for other in plainer))


def _plainer_values(problem: Problem) -> Iterator[Problem]:
    for side in SIDES:
        tensor = problem.side(side)
        yield problem.with_side(side, tensor.with_tensor_scale(1))
        if tensor.kind.scaled:
            yield problem.with_side(side, tensor.with_scales(np.full_like(tensor.scales, tensor.kind.unit_scale)))
            yield problem.with_side(side, tensor.with_zero_points(np.zeros_like(tensor.scales)))
        if tensor.zero_points is None or not tensor.zero_points.any():
            one = tensor.kind.encode(np.ones(1))
            yield problem.with_side(side, tensor.with_codes(one * (tensor.elements() != 0)))


def _least_product(problem: Problem) -> float:
    a, b = (np.abs(tensor.values()) for tensor in (problem.a, problem.b))
    return float(a[a > 0].min(initial=np.inf)) * float(b[b > 0].min(initial=np.inf))
