"""The Hopper kernel's shared memory: where a step's operands lie, and the descriptors by which TMA puts them there.

It is one array of lines, so that PTX can address it. In turn it holds every stage's activations, weights and scales,
and then a line for each stage's barriers and job. In a deep program each warpgroup has its own part of a stage.
"""

import functools
from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl

from mxgpu._gemm import memory
from mxgpu._gemm.config import (
    LINE,
    GemmConfig,
    chunk_length,
    scratch_bytes,
    slices_per_program,
    stage_bytes,
    usable_stages,
    weight_format,
)
from mxgpu._gemm.operands import Operand
from mxgpu._launch import BoxedDescriptor

LINE_LAYOUT = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=8, rank=3)
FULL, EMPTY, JOB = 0, 8, 32  # bytes into a stage's line
TALLEST_BOX = 256
# In a row of prepared scales, two blocks of 128 columns take 64 bytes, the first half of them for the first 64.
_PAIR_BYTES = 64


class Region(NamedTuple):
    """In bytes. `size` is that of one part of a stage."""

    start: int
    size: int


class Ring(NamedTuple):
    """In a step, a row of prepared weights has `data_lines`, and a row of scales has `pairs` of `pair_bytes` each."""

    stages: int
    parts: int
    chunks: int
    activations: Region
    weights: Region
    scales: Region
    controls: int
    end: int
    data_lines: int
    pairs: int
    pair_bytes: int


@functools.cache
def ring_of(config: GemmConfig) -> Ring:
    stages, parts, chunks = usable_stages(config), slices_per_program(config), config.block_k // chunk_length(config)
    pairs = 0 if config.kernel == "hopper_bf16" else config.block_k // weight_format(config).block_size // 2
    activations, scales = chunks * config.block_m * LINE, 2 * pairs * config.block_n
    weights, controls = stage_bytes(config) // parts - activations - scales, stages * stage_bytes(config)
    return Ring(
        stages,
        parts,
        chunks,
        activations=Region(0, activations),
        weights=Region(stages * parts * activations, weights),
        scales=Region(stages * parts * (activations + weights), scales),
        controls=controls,
        # Triton puts the largest array first, and `hopper_loop` checks that this one is.
        end=max(controls + stages * LINE, 2 * scratch_bytes(config)),
        data_lines=weights // (config.block_n // 4) // LINE,
        pairs=pairs,
        pair_bytes=min(config.block_n // 2, _PAIR_BYTES),
    )


def _described(
    matrix: torch.Tensor, shape: list[int], strides: list[int], box: list[int], swizzled: bool
) -> BoxedDescriptor:
    """Of bytes. The tensor core reads swizzled lines, and the words that are decoded first stay as they are."""
    as_bytes = matrix.view(torch.uint8)
    return BoxedDescriptor(as_bytes, shape, [*strides, 1], [1, 1, LINE], LINE_LAYOUT, box=box, swizzled=swizzled)


def _a_line_of_rows(matrix: torch.Tensor, groups: int, rows: int) -> BoxedDescriptor:
    (height, width), size = matrix.shape[-2:], matrix.element_size()
    shape = [1, groups * height, width * size]
    return _described(matrix, shape, [LINE, matrix.stride(-2) * size], [1, rows, LINE], swizzled=True)


def _runs_of_rows(matrix: torch.Tensor, groups: int, run: int, box: list[int]) -> BoxedDescriptor:
    shape = [groups * matrix.shape[-2], matrix.shape[-1] // run, run]
    return _described(matrix, shape, [matrix.stride(-2), run], box, swizzled=False)


def describe_activations(a: torch.Tensor, config: GemmConfig, whole_chunks: bool) -> BoxedDescriptor:
    """Where K is whole chunks, an axis for them lets one copy fetch a whole step."""
    if not whole_chunks:
        return _a_line_of_rows(a, 1, config.block_m)
    (m, k), chunk = a.shape, chunk_length(config)
    box = [ring_of(config).chunks, config.block_m, LINE]
    return _described(a, [k // chunk, m, LINE], [LINE, a.stride(0) * a.element_size()], box, swizzled=True)


def describe_weights(b: Operand, config: GemmConfig) -> tuple[BoxedDescriptor, BoxedDescriptor | None, int, int]:
    """The data and the scales, a stack being one tall matrix, and the rows that a group has in each."""
    groups, ring = b.shape[0] if len(b.shape) == 3 else 1, ring_of(config)
    if b.scales is None:
        return _a_line_of_rows(b.data, groups, min(config.block_n, TALLEST_BOX)), None, b.data.shape[-2], 0
    data, scales = memory.for_tma(b.data), memory.for_tma(b.scales)
    return (
        _runs_of_rows(data, groups, LINE, [config.block_n // 4, ring.data_lines, LINE]),
        _runs_of_rows(scales, groups, _PAIR_BYTES, [max(config.block_n // 32, 4), ring.pairs, ring.pair_bytes]),
        data.shape[-2],
        scales.shape[-2],
    )
