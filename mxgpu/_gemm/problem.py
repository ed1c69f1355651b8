"""A product as the choice of a configuration sees it."""

import functools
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


def _empty_groups(m: int, groups: int) -> float:
    return groups * (1 - 1 / groups) ** m


def groups_in_use(problem: Problem) -> float:
    return problem.groups - _empty_groups(problem.m, problem.groups)


@functools.lru_cache(maxsize=256)
def _tiles_down(height: int, m: int, groups: int) -> tuple[float, float]:
    """The mean and the standard deviation of the rows of tiles, when each row goes to a random group."""
    if groups == 1 or m == 0:
        return ceil_div(m, height), 0
    empty = _empty_groups(m, groups)
    variance = max(groups * (groups - 1) * (1 - 2 / groups) ** m + empty - empty**2, 0)
    # A normal distribution is near enough for a group's further tiles, but not for whether it has rows at all.
    rows = statistics.NormalDist(m / groups, math.sqrt(m / groups))
    certain = max(int((rows.mean - 4 * rows.stdev) / height), 1)
    chances = [
        1 - rows.cdf(edge + 0.5) for edge in range(certain * height, int(rows.mean + 4 * rows.stdev) + 1, height)
    ]
    variance += groups * sum(chance * (1 - chance) for chance in chances)
    return groups * (certain + sum(chances)) - empty, math.sqrt(variance)


def expected_tiles(config: GemmConfig, problem: Problem, deviations: float = 0) -> float:
    """The host cannot see the sizes of groups, so it expects those that rows sent at random would give."""
    mean, deviation = _tiles_down(config.block_m, problem.m, problem.groups)
    tiles = (mean + deviations * deviation) * ceil_div(problem.n, config.block_n)
    return min(tiles, most_tiles(config, problem.m, problem.n, problem.groups))
