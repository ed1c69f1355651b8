"""Which configurations suit a product, and the one that it gets. Nothing is timed at run time."""

import functools
import math
import statistics
from dataclasses import replace
from typing import NamedTuple

import triton

from mxgpu._gemm.config import GemmConfig, is_deep, programs_per_processor, slice_length
from mxgpu._gemm.operands import DTYPES, FP8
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


# Each Hopper tile, and the µs that a multiprocessor of an H200 spends on it for each 1024 of K that a warpgroup sums.
_HOPPER_RATES = {
    GemmConfig("hopper_mxfp4", 8, 64, 128, 16, 8, split=4): 5.89,
    GemmConfig("hopper_mxfp4", 16, 64, 128, 16, 6, split=4): 6.43,
    GemmConfig("hopper_mxfp4", 32, 64, 256, 8, 4, split=2): 3.58,
    GemmConfig("hopper_mxfp4", 64, 64, 128, 8, 5, split=2): 4.92,
    GemmConfig("hopper_mxfp4", 8, 128, 256, 8, 4): 2.24,
    GemmConfig("hopper_mxfp4", 16, 128, 256, 8, 3): 2.34,
    GemmConfig("hopper_mxfp4", 16, 256, 128, 16, 9): 5.22,
    GemmConfig("hopper_mxfp4", 32, 128, 128, 8, 6): 2.96,
    GemmConfig("hopper_mxfp4", 64, 128, 128, 8, 4): 3.51,
    GemmConfig("hopper_mxfp4", 96, 128, 256, 8, 3): 4.83,
    GemmConfig("hopper_mxfp4", 128, 128, 128, 8, 5): 5.46,
    GemmConfig("hopper_mxfp4", 128, 256, 128, 8, 4): 9.85,
    GemmConfig("hopper_mxfp4", 192, 128, 128, 8, 3): 7.66,
    GemmConfig("hopper_mxfp4", 256, 128, 64, 8, 5): 9.67,
    GemmConfig("hopper_bf16", 64, 128, 64, 8, 9): 3.84,
    GemmConfig("hopper_bf16", 128, 128, 64, 8, 6): 5.61,
    GemmConfig("hopper_bf16", 128, 256, 64, 8, 4): 9.45,
}


def obstacle(config: GemmConfig, problem: Problem) -> str | None:
    """Why this configuration cannot run this product, or None if it can."""
    hopper, kinds = config.kernel != "portable", (problem.a, problem.b)
    native = problem.arithmetic in ("fp8", "half") or problem.a == problem.b == problem.arithmetic
    if hopper and problem.target.sm != 90:
        return "a Hopper GPU"
    if hopper and (problem.arithmetic != "bf16" or any(kind in FP8 for kind in kinds)):
        return "operands that are bfloat16 or in a block format"
    if hopper and problem.form == "list":
        return "a dense product, or groups by offsets"
    if config.kernel == "hopper_mxfp4" and (problem.b != "mxfp4" or problem.k % 2):
        return "b in mxfp4, and an even K"
    if config.split > 1 and problem.form != "dense":
        return "a dense product, because it splits K"
    if config.cluster > 1 and (problem.target.sm != 90 or problem.form != "dense" or not native):
        return "a Hopper GPU and a dense product of operands that its tensor core takes as they are, for its cluster"
    if not hopper and config.descriptors and (problem.form != "dense" or not all(kind in DTYPES for kind in kinds)):
        return "a dense product of unscaled operands, for its descriptors"
    if not hopper and config.descriptors and config.block_k > 256:
        return "a block_k of at most 256, for its descriptors"
    return None


def _portable(problem: Problem) -> tuple[GemmConfig, GemmConfig, GemmConfig]:
    """For few rows, for small products and for large ones. Each fits the shared memory of every target."""
    stages = 3 if problem.target.sm else 2
    tf32, depth = problem.arithmetic == "tf32", 128 if problem.arithmetic in ("int8", "fp8") else 64
    few_rows = GemmConfig("portable", 16, 64, 128, 4, stages)
    small = GemmConfig("portable", 64, 64, depth, 4, stages)
    large = GemmConfig("portable", 128, 128, 32 if tf32 else depth, 8, stages)
    if problem.target.backend == "hip":
        # AMD's warps are twice as wide, and each thread needs 16 bytes to load and to store.
        few_rows = replace(few_rows, block_n=128, block_k=64 if tf32 else 128)
        small = replace(small, block_k=128 if {problem.a, problem.b} <= {"mxfp4", "nvfp4"} else depth)
        large = replace(large, warps=4)
    return few_rows, small, large


def _tiles(config: GemmConfig, problem: Problem) -> float:
    """The host cannot see the sizes of groups, so it expects those that rows sent at random would give."""
    mean, across = problem.m / problem.groups, ceil_div(problem.n, config.block_n)
    if problem.groups == 1 or mean == 0:
        return math.ceil(mean / config.block_m) * across
    rows = statistics.NormalDist(mean, math.sqrt(mean))
    certain = max(int((mean - 4 * rows.stdev) / config.block_m), 0)
    edges = range(certain * config.block_m, int(mean + 4 * rows.stdev) + 1, config.block_m)
    return problem.groups * (certain + sum(1 - rows.cdf(edge + 0.5) for edge in edges)) * across


def _filling(config: GemmConfig, problem: Problem, programs: int) -> GemmConfig:
    """The configuration with K split until there are up to that many programs."""
    if problem.form != "dense" or is_deep(config):
        return config
    split = min(int(programs / max(_tiles(config, problem), 1)), problem.k // 512, 8)
    return replace(config, split=max(split, 1))


def _microseconds(config: GemmConfig, rate: float, problem: Problem) -> float:
    """A Hopper kernel's time less its launch, by a least-squares fit to timings that is good to about a tenth."""
    slices = 1 if is_deep(config) else config.split
    waves = math.ceil(_tiles(config, problem) * slices / problem.target.processors)
    # The last of a pair of programs has nothing to hide its waits behind.
    turns = waves + 0.15 * (waves % 2) * (programs_per_processor(config) == 2)
    summing = turns * rate * slice_length(config, problem.k) / 1024
    storing = waves * (0.92 + 2.15 * config.block_m * config.block_n / 32768)
    return summing + storing + (slices > 1) * (2.92 + 1.53e-6 * slices * problem.m * problem.n)


def _choose_portable(problem: Problem) -> GemmConfig:
    if problem.target.interpreted:
        # The interpreter pays for each step, and little for its size.
        sizes = (ceil_div(problem.m, problem.groups), 16, 128), (problem.n, 64, 128), (problem.k, 32, 1024)
        block_m, block_n, block_k = (min(max(triton.next_power_of_2(n), least), most) for n, least, most in sizes)
        return GemmConfig("portable", block_m, block_n, block_k)
    few_rows, small, large = _portable(problem)
    if problem.m <= 32 * problem.groups:
        return _filling(few_rows, problem, 4 * problem.target.processors)
    if _tiles(large, problem) >= problem.target.processors:
        return large
    return _filling(small, problem, 4 * problem.target.processors)


def _choose_hopper(problem: Problem) -> GemmConfig | None:
    # Converting an operand first pays only for a large weight, and would make a grouped product two launches.
    large = problem.n * problem.k >= 1 << 22
    worth_staging = large and (problem.form == "dense" or problem.a == problem.b == "bf16")
    if problem.b == "mxfp4" and (problem.prepared or worth_staging):
        kernel = "hopper_mxfp4"
    elif worth_staging and (problem.m > 64 or problem.b == "bf16"):
        kernel = "hopper_bf16"
    else:
        return None
    estimates = {
        config: _microseconds(config, rate, problem)
        for tile, rate in _HOPPER_RATES.items()
        if tile.kernel == kernel and obstacle(tile, problem) is None
        for config in (tile, _filling(tile, problem, problem.target.processors))
    }
    return min(estimates, key=estimates.__getitem__, default=None)


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem) -> GemmConfig:
    return _choose_hopper(problem) or _choose_portable(problem)


def candidates(problem: Problem) -> list[GemmConfig]:
    """The chosen configuration, then every other tile that other sizes would get, and each option once."""
    few_rows, small, large = _portable(problem)
    options = [replace(few_rows, split=3), replace(large, cluster=2), replace(large, cluster=2, descriptors="host")]
    if problem.target.sm >= 90 or problem.target.interpreted:
        # Without a copy engine Triton reads through a descriptor one element at a time.
        options += [replace(small, descriptors="host"), replace(small, descriptors="device")]
    options += [replace(tile, split=3) for tile in _HOPPER_RATES if (tile.block_m, tile.block_n) == (64, 128)]
    everything = [choose(problem), few_rows, small, large, *options, *_HOPPER_RATES]
    return [config for config in dict.fromkeys(everything) if obstacle(config, problem) is None]
