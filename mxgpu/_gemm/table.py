"""Which configurations suit a product, and the one that it gets. Nothing is timed at run time."""

import functools
from dataclasses import replace
from typing import NamedTuple

import triton

from mxgpu._gemm.config import GemmConfig, is_deep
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


_HOPPER_MXFP4 = (
    GemmConfig("hopper_mxfp4", 16, 64, 128, 16, 6, split=4),
    GemmConfig("hopper_mxfp4", 16, 256, 128, 16, 8),
    GemmConfig("hopper_mxfp4", 64, 256, 128, 16, 6),
    GemmConfig("hopper_mxfp4", 128, 128, 128, 8, 5),
    GemmConfig("hopper_mxfp4", 128, 256, 128, 8, 4),
)
_HOPPER_BF16 = (
    GemmConfig("hopper_bf16", 128, 128, 64, 8, 6),
    GemmConfig("hopper_bf16", 128, 256, 64, 8, 4),
)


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
    depth = 128 if problem.arithmetic in ("int8", "fp8") else 64
    large = GemmConfig("portable", 128, 128, 32 if problem.arithmetic == "tf32" else depth, 8, stages)
    # AMD's warps are twice as wide, and each thread needs 16 bytes to store.
    few_rows = GemmConfig("portable", 16, 128 if problem.target.backend == "hip" else 64, 128, 4, stages)
    return few_rows, GemmConfig("portable", 64, 64, depth, 4, stages), large


def _tiles(config: GemmConfig, problem: Problem) -> int:
    rows = ceil_div(problem.m, problem.groups)
    return problem.groups * ceil_div(rows, config.block_m) * ceil_div(problem.n, config.block_n)


def _filling(config: GemmConfig, problem: Problem, programs: int) -> GemmConfig:
    """The configuration with K split until there are about that many programs."""
    if problem.form != "dense" or is_deep(config):
        return config
    split = min(programs // max(_tiles(config, problem), 1), problem.k // 512, 8)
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
    return large if _tiles(large, problem) >= problem.target.processors else small


def _choose_hopper(problem: Problem) -> GemmConfig | None:
    rows = ceil_div(problem.m, problem.groups)
    worth_staging = problem.form == "dense" and problem.n * problem.k >= 1 << 22
    if problem.b == "mxfp4" and (problem.prepared or worth_staging):
        index = (problem.form != "dense") if rows <= 16 else 2 if rows <= 64 else 3 if rows <= 256 else 4
        return _filling(_HOPPER_MXFP4[index], problem, problem.target.processors)
    if worth_staging and rows > 128:
        return _HOPPER_BF16[_tiles(_HOPPER_BF16[1], problem) >= problem.target.processors]
    return None


@functools.lru_cache(maxsize=4096)
def choose(problem: Problem) -> GemmConfig:
    fast = _choose_hopper(problem) if problem.target.sm == 90 else None
    return fast if fast is not None and obstacle(fast, problem) is None else _choose_portable(problem)


def candidates(problem: Problem) -> list[GemmConfig]:
    """The chosen configuration, then every other tile that other sizes would get, and each option once."""
    few_rows, small, large = _portable(problem)
    options = [replace(few_rows, split=3), replace(large, cluster=2)]
    options += [replace(small, descriptors="host"), replace(small, descriptors="device")]
    options += [replace(large, cluster=2, descriptors="host"), replace(_HOPPER_MXFP4[2], split=3)]
    everything = [choose(problem), few_rows, small, large, *options, *_HOPPER_MXFP4, *_HOPPER_BF16]
    return [config for config in dict.fromkeys(everything) if obstacle(config, problem) is None]
