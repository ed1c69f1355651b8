"""The Hopper kernel's tiles, and the choice among them."""

import contextlib
import functools
import math
from dataclasses import replace
from typing import NamedTuple

from mxgpu._gemm.config import GemmConfig, is_deep, programs_per_processor, usable_stages
from mxgpu._gemm.hopper_time import microseconds, room_for
from mxgpu._gemm.problem import Problem, expected_tiles


class _Family(NamedTuple):
    """Tiles that differ only in height, and how many of their programs share a multiprocessor."""

    block_n: int
    warps: int
    programs: int
    heights: range


_FAMILIES = [
    _Family(64, 8, 2, range(8, 33, 8)),
    _Family(64, 8, 1, range(16, 105, 8)),
    _Family(128, 8, 2, range(8, 81, 8)),
    _Family(128, 8, 1, range(72, 257, 8)),
    _Family(256, 8, 2, range(8, 25, 8)),
    _Family(256, 16, 1, range(48, 105, 8)),
    _Family(256, 8, 1, range(112, 177, 8)),
]
_BF16_FAMILIES = [_Family(128, 8, 1, range(64, 257, 32)), _Family(256, 8, 1, range(128, 161, 32))]


def _configured(kernel: str, family: _Family, height: int) -> GemmConfig:
    """With the longest steps of which three fit, and as many stages as do."""
    split = family.warps // 4 if family.block_n == 64 else 1
    for block_k in (512, 256, 128) if kernel == "hopper_fp8" else (256, 128, 64):
        for stages in range(12, 2, -1):
            with contextlib.suppress(ValueError):
                config = GemmConfig(kernel, height, family.block_n, block_k, family.warps, stages, split)
                if usable_stages(config, family.programs) == stages:
                    return config
    raise AssertionError(f"{kernel} has no room for {height} rows in {family}")


@functools.cache
def tiles_of(kernel: str) -> list[GemmConfig]:
    families = _BF16_FAMILIES if kernel == "hopper_bf16" else _FAMILIES
    return [_configured(kernel, family, rows) for family in families for rows in family.heights]


@functools.cache
def _in_slices(tile: GemmConfig, splits: int, tails: int = 1) -> GemmConfig:
    return replace(tile, split=tile.split * splits, tails=tails)


def _splits(tile: GemmConfig, problem: Problem) -> list[GemmConfig]:
    """K is split only to fill the chip, and into slices of at least two steps."""
    tiles, processors = max(expected_tiles(tile, problem), 1), problem.target.processors
    room, most = room_for(tile, processors, problem.groups), min(problem.k // (2 * tile.split * tile.block_k), 8)
    filling = (1, int(processors / tiles), int(room / tiles), math.ceil(room / tiles))
    configs = [_in_slices(tile, splits) for splits in sorted({max(min(each, most), 1) for each in filling})]
    if problem.groups == 1 and not is_deep(tile) and room / 2 < tiles <= room * 4 // 5 and most > 2:
        configs.append(_in_slices(tile, 2, math.ceil(tiles / (room - tiles))))
    return configs


def ranked(kernel: str, problem: Problem) -> list[GemmConfig]:
    """The configurations that are worth a thought, the fastest first."""
    # Of the heights that give a family the same number of tiles, only the lowest is worth an estimate.
    lowest = {
        (tile.block_n, tile.warps, programs_per_processor(tile), round(expected_tiles(tile, problem))): tile
        for tile in reversed(tiles_of(kernel))
    }
    configs = [config for tile in lowest.values() for config in _splits(tile, problem)]
    return sorted(configs, key=lambda config: microseconds(config, problem))
