"""Which configurations suit a product, and the one that it gets. Nothing is timed at run time."""

import functools
from dataclasses import replace

import triton

from mxgpu._arguments import ROW_FP8
from mxgpu._gemm import hopper_table
from mxgpu._gemm.config import HOPPER_WEIGHTS, GemmConfig
from mxgpu._gemm.operands import DTYPES, FP8
from mxgpu._gemm.problem import Problem, expected_tiles
from mxgpu._launch import ceil_div
from mxgpu._layouts import FOLDED


def obstacle(config: GemmConfig, problem: Problem) -> str | None:
    """Why this configuration cannot run this product, or None if it can."""
    hopper, kinds = config.kernel != "portable", (problem.a, problem.b)
    native = problem.arithmetic in ("fp8", "half") or problem.a == problem.b == problem.arithmetic
    if hopper and problem.target.sm != 90:
        return "a Hopper GPU"
    if config.kernel == "hopper_fp8" and problem.b != FOLDED:
        return f"a in {ROW_FP8}, accumulate='fp8', and an mxfp4 b that `prepare` has folded for that"
    if problem.b == FOLDED:
        return None if config.kernel == "hopper_fp8" else "another `accumulate`, as only hopper_fp8 reads a folded b"
    if hopper and (problem.arithmetic != "bf16" or any(kind in FP8 for kind in kinds)):
        return "operands that are bfloat16 or in a block format"
    if hopper and problem.form == "list":
        return "a dense product, or groups by offsets"
    if hopper and (weights := HOPPER_WEIGHTS[config.kernel]) != "bf16" and (problem.b != weights or problem.k % 2):
        return f"b in {weights}, and an even K"
    if not hopper and config.split > 1 and problem.form != "dense":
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


def _filling(config: GemmConfig, problem: Problem, programs: int) -> GemmConfig:
    """The configuration with K split until there are up to that many programs."""
    if problem.form != "dense":
        return config
    split = min(int(programs / max(expected_tiles(config, problem), 1)), problem.k // 512, 8)
    return replace(config, split=max(split, 1))


def _choose_portable(problem: Problem) -> GemmConfig:
    if problem.target.interpreted:
        # The interpreter pays for each step, and little for its size.
        sizes = (ceil_div(problem.m, problem.groups), 16, 128), (problem.n, 64, 128), (problem.k, 32, 1024)
        block_m, block_n, block_k = (min(max(triton.next_power_of_2(n), least), most) for n, least, most in sizes)
        return GemmConfig("portable", block_m, block_n, block_k)
    few_rows, small, large = _portable(problem)
    if problem.m <= 32 * problem.groups:
        return _filling(few_rows, problem, 4 * problem.target.processors)
    if expected_tiles(large, problem) >= problem.target.processors:
        return large
    return _filling(small, problem, 4 * problem.target.processors)


def _hopper_variant(problem: Problem) -> str | None:
    # Converting an operand first pays only for a large weight, and would make a grouped product two launches.
    large = problem.n * problem.k >= 1 << 22
    worth_staging = large and (problem.form == "dense" or problem.a == problem.b == "bf16")
    for kernel, weights in HOPPER_WEIGHTS.items():
        if problem.b == weights and (problem.prepared or worth_staging):
            return kernel
    return "hopper_bf16" if worth_staging and problem.m > 64 else None


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem) -> GemmConfig:
    kernel = _hopper_variant(problem)
    if kernel is None or obstacle(hopper_table.tiles_of(kernel)[0], problem):
        return _choose_portable(problem)
    return hopper_table.ranked(kernel, problem)[0]


def candidates(problem: Problem) -> list[GemmConfig]:
    """The chosen configuration, then every other tile that other sizes would get, and each option once."""
    few_rows, small, large = _portable(problem)
    options = [replace(few_rows, split=3), replace(large, cluster=2), replace(large, cluster=2, descriptors="host")]
    if problem.target.sm >= 90 or problem.target.interpreted:
        # Without a copy engine Triton reads through a descriptor one element at a time.
        options += [replace(small, descriptors="host"), replace(small, descriptors="device")]
    tiles = [tile for kernel in HOPPER_WEIGHTS for tile in hopper_table.tiles_of(kernel)]
    options += [replace(tile, split=3 * tile.split) for tile in tiles if tile.block_m == 64 and tile.warps == 8]
    options += [replace(tile, split=2, tails=3) for tile in tiles if tile.block_m == 160]
    everything = [choose(problem), few_rows, small, large, *options, *tiles]
    return [config for config in dict.fromkeys(everything) if obstacle(config, problem) is None]
