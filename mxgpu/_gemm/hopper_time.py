"""A model of the Hopper kernel's time, and of when its programs should share work. It is the same on every card.

The constants were fitted to timings on an H200, on layers that `benchmarks/shapes.py` does not hold out.
"""

import functools
import math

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

# The ns that a multiprocessor spends on decoding a fragment. One of folded weights is twice as deep.
_DECODING_NS = {"hopper_mxfp4": 13.2, "hopper_nvfp4": 16.1, "hopper_mxfp8": 16.6, "hopper_fp8": 16.6, "hopper_bf16": 0}
# And on each row that the fragment meets: the tensor core's time, and the part of it in which nothing is decoded.
_ROW_NS, _ROW_STALL_NS = 0.276, 0.184
_DEEP_NS = 0.8  # more for each fragment, where each warpgroup has copies of its own to wait for
_STEP_NS = 26
_ALONE = 0.11  # how much longer one of a pair of programs takes without the other to hide its waits behind
_BYTES_PER_MICROSECOND = 4.3e6  # between an H100's and an H200's, at their peaks
_BYTES_FROM_L2 = 102e3  # that one multiprocessor can take in a µs
_BYTES_OUT_OF_STEP = 56e3  # and when no other reads the same ones at the same time


def room_for(config: GemmConfig, processors: int, groups: int) -> int:
    """How many programs to run at once. Groups may leave the last ones without work.

    A grid that fills the chip starts some of its first programs in pairs. One program fewer, and each starts alone.
    """
    programs = programs_per_processor(config)
    return processors * programs - (programs == 2 and groups > 1)


def _sums(config: GemmConfig) -> int:
    """That one program holds."""
    return config.block_m * config.block_n * slices_per_program(config)


@functools.cache
def _step_microseconds(config: GemmConfig) -> float:
    """Of a multiprocessor's time, if the operands come fast enough."""
    fragments = config.block_n // 64 * slices_per_program(config) * config.block_k * 4 // chunk_length(config)
    decoding_ns = _DECODING_NS[config.kernel] + _DEEP_NS * is_deep(config)
    fragment_ns = max(_ROW_NS * config.block_m, decoding_ns + _ROW_STALL_NS * config.block_m)
    return (fragments * fragment_ns + _STEP_NS / programs_per_processor(config)) / 1000


def _sharing_microseconds(config: GemmConfig) -> float:
    """To park a tile's sums in every program, and to take them up again."""
    return 1.6 + 1.65e-4 * _sums(config) * programs_per_processor(config)


def steps_worth_sharing(config: GemmConfig, steps: int) -> float:
    """How long a program must stand idle, on average, in a last round of units of `steps` for sharing it to pay.

    Programs that share no longer read the same operands at the same time, so a step may take longer.
    """
    step = _step_microseconds(config)
    shared_step = max(stage_bytes(config) / _BYTES_OUT_OF_STEP, step)
    cost = _sharing_microseconds(config) / programs_per_processor(config) + steps * (shared_step - step)
    return cost / shared_step


def _unit_microseconds(config: GemmConfig, steps: int) -> float:
    finishing = (0.77 + 6.4e-5 * _sums(config)) / programs_per_processor(config)
    return steps * max(_step_microseconds(config), stage_bytes(config) / _BYTES_FROM_L2) + finishing


def _adding_microseconds(config: GemmConfig) -> float:
    splits = config.split // slices_per_program(config)
    return 0.78 + (9.3e-5 + 3.4e-5 * splits) * config.block_m * config.block_n if splits > 1 else 0


def _overlapped(multiplying: float, reading: float) -> float:
    both: float = (multiplying**4.25 + reading**4.25) ** (1 / 4.25)
    return both


@functools.lru_cache(maxsize=4096)
def most_units_unpaired(config: GemmConfig, steps: int, processors: int) -> int:
    """Up to this many units, one program a multiprocessor that shares them out beats pairs on some multiprocessors."""
    # FP8 programs start beside the quantizer, so the first ones need not get a multiprocessor each.
    if programs_per_processor(config) == 1 or config.tails > 1 or config.kernel == "hopper_fp8":
        return 0
    unit, sharing = _unit_microseconds(config, steps), _sharing_microseconds(config) + _adding_microseconds(config)
    weights = steps * config.block_k * slices_per_program(config) * config.block_n * weight_bits(config) / 8
    for rounds in (1.7, 1.6, 1.5, 1.4, 1.3, 1.2, 1.1):
        reading = rounds * processors * weights / _BYTES_PER_MICROSECOND
        if _overlapped(rounds * (1 + _ALONE) * unit, reading) + sharing < _overlapped(2 * unit, reading):
            return int(rounds * processors)
    return 0


def _microseconds(config: GemmConfig, problem: Problem, tiles: float) -> float:
    programs, splits = programs_per_processor(config), config.split // slices_per_program(config)
    steps, processors = slice_length(config, problem.k) // config.block_k, problem.target.processors
    units, room = tiles * splits, room_for(config, processors, problem.groups)
    fits = splits == 1 or most_tiles(config, problem.m, problem.n, problem.groups) * splits < 2 * room
    unpaired = fits and processors < units < room and units <= most_units_unpaired(config, steps, processors)
    if config.tails > 1:
        units, shares = units / 2 + math.ceil(units / 2 / config.tails), False
    elif unpaired:
        shares = True
    elif splits == 1:
        shares = units > room and -units % room / room * steps >= steps_worth_sharing(config, steps)
    else:
        shares = fits and room < units
    waves = math.ceil(units / processors)
    if config.kernel == "hopper_fp8" and units + problem.m > processors:
        # It starts while the quantizer holds a multiprocessor for each row, so its programs pair up on the others.
        waves = max(waves, programs)
    turns = units / processors if shares else waves + _ALONE * (programs == 2 and waves % 2)
    unit = _unit_microseconds(config, steps) * (1 + _ALONE * unpaired)
    multiplying = turns * unit
    if shares:
        multiplying += turns % 1 * max(steps * stage_bytes(config) / _BYTES_OUT_OF_STEP - unit, 0)
    weights = groups_in_use(problem) * problem.n * problem.k * weight_bits(config) / 8
    reading = (weights + 2 * problem.m * (problem.k + problem.n)) / _BYTES_PER_MICROSECOND
    # Shared slices end at different times, and the first must wait for the others.
    sharing = _sharing_microseconds(config) + _adding_microseconds(config) if shares else 0
    return _overlapped(multiplying, reading) + _adding_microseconds(config) + sharing


def microseconds(config: GemmConfig, problem: Problem) -> float:
    """The time of a product, less what every configuration pays. A few tiles more than expected can cost a round."""
    counts = {expected_tiles(config, problem, deviations) for deviations in (0, 1)}
    return sum(_microseconds(config, problem, tiles) for tiles in counts) / len(counts)
