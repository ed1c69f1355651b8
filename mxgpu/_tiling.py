"""How the casts walk a tensor of any rank and strides: as batches of lines, with the blocks along each line."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

from mxgpu._launch import Target, ceil_div

# Triton would compile anew for each size or stride that is 1 or a multiple of 16. The ALIGN constants say what matters.
UNSPECIALIZED = [
    "lines", "length", "line_tiles", "length_tiles", "carry", "tensor_scales_batch",
    *(f"{tensor}_{axis}" for tensor in ("values", "data", "scales") for axis in ("batch", "line", "step")),
]  # fmt: skip
_SHORT_LINE = 32


def as_lines(tensors: Sequence[torch.Tensor], axis: int, block_size: int, keep_batches: bool) -> list[torch.Tensor]:
    """Values, data and scales, or the first few, as (batches, lines, length). Views, wherever the strides allow."""
    shape = tensors[0].shape
    if axis < len(shape) - 1:
        batches, lines = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
        return [t.reshape(batches, t.shape[axis], lines).transpose(1, 2) for t in tensors]
    if keep_batches or not all(t.is_contiguous() for t in tensors):
        batches = math.prod(shape[:-2])
        return [t.reshape(batches, -1, t.shape[-1]) for t in tensors]
    # Whole blocks in contiguous memory make short lines, whatever the shape.
    count = math.prod(shape)
    lines = count // shape[-1] if shape[-1] % block_size or count % _SHORT_LINE else count // _SHORT_LINE
    return [t.view(1, lines, -1) for t in tensors]


def addressing(tensor: torch.Tensor) -> tuple[tuple[int, int | None, int | None], int]:
    """The strides for `locate`, None marking the contiguous axis, and how many elements one access can take."""
    (batches, lines, length), (batch, line, step) = tensor.shape, tensor.stride()
    batch, widest = batch * (batches > 1), 16 // tensor.element_size()
    if step == 1 and length > 1:
        return (batch, line * (lines > 1), None), math.gcd(widest, batch, line * (lines > 1), length)
    if line == 1:
        return (batch, None, step * (length > 1)), math.gcd(widest, batch, step * (length > 1), lines)
    return (batch, line, step), 1


@dataclass(frozen=True)
class Tile:
    """What one program takes: `blocks` blocks from each of `lines` lines."""

    lines: int
    blocks: int
    warps: int = 4
    across: bool = False

    @property
    def constants(self) -> dict[str, int]:
        return {"LINES": self.lines, "BLOCKS": self.blocks, "ACROSS": self.across, "num_warps": self.warps}


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def choose_tile(
    values: torch.Tensor, block_size: int, target: Target, quantizing: bool, covered: Sequence[int] = ()
) -> Tile:
    """`covered` is the lines and blocks to visit, where padding makes them more than the values have."""
    _, lines, length = values.shape
    across = values.stride(1) == 1 and values.stride(2) != 1
    if target.interpreted:
        # The interpreter pays for each program, and little for its size.
        lines, blocks = covered or (lines, ceil_div(length, block_size))
        blocks = min(_power_of_two(blocks), 2048)
        return Tile(min(_power_of_two(lines), 4096 // blocks), blocks, across=across)
    # AMD's warps are twice as wide, and each thread needs 16 packed bytes.
    warps = 4 if target.sm else 2
    if across:
        # Within one warp, a block's amax needs no shared memory.
        return Tile(64 if block_size == 32 else 256, 1, 1, True) if quantizing else Tile(256, 1, warps, True)
    blocks = (_SHORT_LINE if length <= _SHORT_LINE else 256) // block_size
    elements = 8192 if quantizing and block_size == 32 else 4096
    return Tile(elements // block_size // blocks, blocks, warps)


def grid_of(tile: Tile, batches: int, lines: int, blocks: int) -> tuple[tuple[int], int | None, int | None]:
    """The grid, and the counts of tiles for `place`."""
    line_tiles, length_tiles = ceil_div(lines, tile.lines), ceil_div(blocks, tile.blocks)
    grid = (batches * line_tiles * length_tiles,)
    if batches == 1 and length_tiles == 1 and tile.blocks <= 2:
        return grid, None, None
    return grid, line_tiles, length_tiles


@triton.jit
def place(
    line_tiles: tl.tensor, length_tiles: tl.tensor, LINES: tl.constexpr, BLOCKS: tl.constexpr, ACROSS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's batch, lines and first block, as int64. Consecutive programs follow the memory."""
    program = tl.program_id(0)
    if line_tiles is None:
        batch, line_tile, length_tile = 0, program, 0
    else:
        batch = program // (line_tiles * length_tiles)
        if ACROSS:
            line_tile, length_tile = program % line_tiles, program // line_tiles % length_tiles
        else:
            line_tile, length_tile = program // length_tiles % line_tiles, program % length_tiles
    line = line_tile.to(tl.int64) * LINES + tl.arange(0, LINES)
    return tl.cast(batch, tl.int64), line, tl.cast(length_tile, tl.int64) * BLOCKS


@triton.jit
def locate(
    base: tl.tensor,
    strides: tl.tuple,
    batch: tl.tensor,
    line: tl.tensor,
    index: tl.tensor,
    lines: tl.tensor,
    length: tl.tensor,
    ALIGN: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to a (lines, indices) tile and their mask. `n // ALIGN * ALIGN` is n, but tells the compiler more."""
    if strides[1] is None:
        down, lines = line, lines // ALIGN * ALIGN
    else:
        down = line * (strides[1] // ALIGN * ALIGN)
    if strides[2] is None:
        along, length = index, length // ALIGN * ALIGN
    else:
        along = index * (strides[2] // ALIGN * ALIGN)
    pointers = base + batch * (strides[0] // ALIGN * ALIGN) + down[:, None] + along[None, :]
    return pointers, (line < lines)[:, None] & (index < length)[None, :]
