"""The Hopper kernel's tiles, and a model of their time from which one is chosen. It is the same on every card.

The constants were fitted to timings on an H200, on 23 layers that `benchmarks/shapes.py` does not hold out.
"""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

from mxgpu._gemm.config import (
    GemmConfig,
    chunk_length,
    is_deep,
    programs_per_processor,
    slice_length,
    slices_per_program,
    stage_bytes,
    weight_bits,
)
from mxgpu._gemm.problem import Problem, expected_tiles, groups_in_use, most_tiles


class _Tile(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int = 8
    programs: int = 1


# The ns that a multiprocessor spends on one fragment, 64 × 16 mxfp4 weights, with all the rows of a tile.
_TILES = {
    _Tile(8, 64, 256, programs=2): 15.8,
    _Tile(16, 64, 128, programs=2): 17.2,
    _Tile(32, 64, 128, programs=2): 19.8,
    _Tile(32, 64, 256): 20.9,
    _Tile(64, 64, 128): 25.5,
    _Tile(80, 64, 128): 32.2,
    _Tile(112, 64, 128): 44.3,
    _Tile(8, 128, 256, programs=2): 15.9,
    _Tile(16, 128, 256, programs=2): 17.1,
    _Tile(32, 128, 128, programs=2): 19.7,
    _Tile(48, 128, 128, programs=2): 25.4,
    _Tile(48, 256, 128, warps=16): 23.8,
    _Tile(64, 128, 256): 25.6,
    _Tile(80, 128, 128, programs=2): 32.0,
    _Tile(80, 128, 256): 32.3,
    _Tile(80, 256, 128, warps=16): 29.8,
    _Tile(128, 128, 128): 37.0,
    _Tile(128, 256, 128): 36.5,
    _Tile(160, 128, 128): 52.2,
    _Tile(192, 128, 128): 56.0,
    _Tile(256, 128, 128): 65.8,
}
_BF16_TILES = {_Tile(64, 128, 64): 30, _Tile(128, 128, 64): 46, _Tile(160, 128, 64): 49, _Tile(128, 256, 64): 36}
# What the other decoders add to that. A fragment of folded weights is twice as deep.
_EXTRA_NS = {"hopper_nvfp4": 2.6, "hopper_mxfp8": 3.0, "hopper_fp8": 4.3}
_STEP_NS = 92  # to wait for the tensor core and hand a stage back
_BYTES_PER_MICROSECOND = 4.3e6  # between an H100's and an H200's, at their peaks
_BYTES_FROM_L2 = 89e3  # that one multiprocessor can take in a µs
_BYTES_OUT_OF_STEP = 53e3  # and when no other reads the same ones at the same time


def _configured(kernel: str, tile: _Tile) -> GemmConfig:
    """With as many stages as fit. Wider weights may need shorter steps, and narrower activations allow longer ones."""
    for block_k in (2 * tile.block_k, tile.block_k, tile.block_k // 2)[kernel != "hopper_fp8" :]:
        for stages in range(8, 2, -1):
            with contextlib.suppress(ValueError):
                split = tile.warps // 4 if tile.block_n == 64 else 1
                config = GemmConfig(kernel, tile.block_m, tile.block_n, block_k, tile.warps, stages, split)
                if programs_per_processor(config) >= tile.programs:
                    return config
    raise AssertionError(f"{kernel} has no room for {tile}")


@functools.cache
def tiles_of(kernel: str) -> dict[GemmConfig, float]:
    tiles = _BF16_TILES if kernel == "hopper_bf16" else _TILES
    return {_configured(kernel, tile): ns + _EXTRA_NS.get(kernel, 0) for tile, ns in tiles.items()}


def _fragments(config: GemmConfig, length: int) -> int:
    """In one unit of work, whose slices of K have this length."""
    return config.block_n // 64 * slices_per_program(config) * length * 4 // chunk_length(config)


def _sums(config: GemmConfig) -> int:
    """That one program holds."""
    return config.block_m * config.block_n * slices_per_program(config)


def _sharing_microseconds(config: GemmConfig) -> float:
    """To park a tile's sums in every program, and to take them up again."""
    return 1.5 + 1.4e-4 * _sums(config) * programs_per_processor(config)


def steps_worth_sharing(config: GemmConfig, steps: int, processors: int) -> float:
    """How long a program must stand idle, on average, in a last round of units of `steps` for sharing it to pay.

    Programs that share no longer read the same weights at the same time, so more of them come from memory.
    """
    programs = programs_per_processor(config)
    step = _fragments(config, config.block_k) * programs * (16 + config.block_m / 4) / 1000
    weights = config.block_n * config.block_k * slices_per_program(config) * weight_bits(config) / 8
    slowdown = max(processors * programs * weights / _BYTES_PER_MICROSECOND / step - 1, 0)
    return _sharing_microseconds(config) / step + steps * (0.11 + 0.3 * slowdown)


def microseconds(config: GemmConfig, fragment_ns: float, problem: Problem) -> float:
    """The time of a product, less what every configuration pays."""
    programs, splits = programs_per_processor(config), config.split // slices_per_program(config)
    length, processors = slice_length(config, problem.k), problem.target.processors
    units, room, steps = expected_tiles(config, problem) * splits, processors * programs, length // config.block_k
    if config.tails > 1:
        units, shares = units / 2 + math.ceil(units / 2 / config.tails), False
    elif splits == 1:
        shares = units > room and -units % room / room * steps >= steps_worth_sharing(config, steps, processors)
    else:
        shares = room < units and most_tiles(config, problem.m, problem.n, problem.groups) * splits < 2 * room
    waves = math.ceil(units / processors)
    # The last of a pair of programs has nothing to hide its waits behind.
    turns = units / processors if shares else waves + 0.14 * (programs == 2 and waves % 2)
    summing = (_fragments(config, length) * fragment_ns + steps * _STEP_NS / programs) / 1000
    finishing = (0.38 + 5.5e-5 * _sums(config)) / programs
    unit = max(summing, steps * stage_bytes(config) / _BYTES_FROM_L2) + finishing
    multiplying = turns * unit
    if shares:
        multiplying += turns % 1 * max(steps * stage_bytes(config) / _BYTES_OUT_OF_STEP - unit, 0)
    weights = groups_in_use(problem) * problem.n * problem.k * weight_bits(config) / 8
    reading = (weights + 2 * problem.m * (problem.k + problem.n)) / _BYTES_PER_MICROSECOND
    first_stage = 2.6e-6 * stage_bytes(config) * min(waves, programs)
    adding = 1 + 5e-5 * splits * config.block_m * config.block_n if splits > 1 else 0
    overlapped: float = (multiplying**3.5 + reading**3.5) ** (1 / 3.5)
    # Shared slices end at different times, and the first must wait for the others.
    sharing = _sharing_microseconds(config) + 2 * adding if shares else 0
    return overlapped + first_stage + adding + sharing


@functools.cache
def _in_slices(tile: GemmConfig, splits: int, tails: int = 1) -> GemmConfig:
    return replace(tile, split=tile.split * splits, tails=tails)


def _splits(tile: GemmConfig, problem: Problem) -> list[GemmConfig]:
    """K is split only to fill the chip, and into slices of at least two steps."""
    tiles, processors = max(expected_tiles(tile, problem), 1), problem.target.processors
    room, most = processors * programs_per_processor(tile), min(problem.k // (2 * tile.split * tile.block_k), 8)
    filling = (1, int(processors / tiles), int(room / tiles), math.ceil(room / tiles))
    configs = [_in_slices(tile, splits) for splits in sorted({max(min(each, most), 1) for each in filling})]
    if problem.groups == 1 and not is_deep(tile) and room / 2 < tiles <= room * 4 // 5 and most > 2:
        configs.append(_in_slices(tile, 2, math.ceil(tiles / (room - tiles))))
    return configs


def fastest(kernel: str, problem: Problem) -> GemmConfig:
    estimates = {
        config: microseconds(config, ns, problem)
        for tile, ns in tiles_of(kernel).items()
        for config in _splits(tile, problem)
    }
    return min(estimates, key=estimates.__getitem__)
