"""A product as the choice of a configuration sees it."""

import math
import statistics
from typing import NamedTuple

from mxgpu._gemm.config import GemmConfig
from mxgpu._launch import Target, ceil_div


class Problem(NamedTuple):
    """What the choice depends on. `form` is "dense", "offsets" or "list", and `m` counts the rows of all groups."""

    a: str
    b: str
    prepared: bool
    arithmetic: str
    form: str
    groups: int
    m: int
    n: int
    k: int
    target: Target


def most_tiles(config: GemmConfig, m: int, n: int, groups: int) -> int:
    """However the rows are divided among the groups."""
    return min(ceil_div(m, config.block_m) + groups - 1, m) * ceil_div(n, config.block_n)


def expected_tiles(config: GemmConfig, problem: Problem) -> float:
    """The host cannot see the sizes of groups, so it expects those that rows sent at random would give."""
    mean, across = problem.m / problem.groups, ceil_div(problem.n, config.block_n)
    if problem.groups == 1 or mean == 0:
        return math.ceil(mean / config.block_m) * across
    rows = statistics.NormalDist(mean, math.sqrt(mean))
    certain = max(int((mean - 4 * rows.stdev) / config.block_m), 0)
    edges = range(certain * config.block_m, int(mean + 4 * rows.stdev) + 1, config.block_m)
    return problem.groups * (certain + sum(1 - rows.cdf(edge + 0.5) for edge in edges)) * across


def groups_in_use(problem: Problem) -> float:
    return problem.groups * (1 - (1 - 1 / problem.groups) ** problem.m)
