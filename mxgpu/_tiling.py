"""How the casts walk a tensor of any rank and strides: as batches of lines, with the blocks along each line."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl

from mxgpu._launch import Target, ceil_div
from mxref.formats import WHOLE, Format

# Triton would compile anew for each size or stride that is 1 or a multiple of 16. The ALIGN constants say what matters.
UNSPECIALIZED = [
    "lines", "length", "line_tiles", "length_tiles", "carry", "tensor_scales_batch",
    *(f"{tensor}_{axis}" for tensor in ("values", "other", "data", "scales") for axis in ("batch", "line", "step")),
]  # fmt: skip
_SHORT_LINE = 32
# The longest line that a program holds in registers.
_LONGEST_LINE = 32768
# A warp's least share of a line. A norm of shorter lines takes several at once.
_ONE_PIECE = 512
# The interpreter pays for each program, and little for its size.
_INTERPRETED_ELEMENTS = 1 << 17


def as_lines(tensors: Sequence[torch.Tensor], axis: int, format: Format, keep_lines: bool) -> list[torch.Tensor]:
    """The values and what goes with them, as (batches, lines, length). Views, wherever the strides allow."""
    shape = tensors[0].shape
    if axis < len(shape) - 1:
        batches = math.prod(shape[:axis])
        return [t.reshape(batches, t.shape[axis], -1).transpose(1, 2) for t in tensors]
    if keep_lines or format.block_rows > 1 or not all(t.is_contiguous() for t in tensors):
        batches = math.prod(shape[:-2])
        return [t.reshape(batches, -1, t.shape[-1]) for t in tensors]
    # Whole blocks in contiguous memory make short lines, whatever the shape.
    count, short = math.prod(shape), max(_SHORT_LINE, format.block_size)
    lines = count // shape[-1] if shape[-1] % format.block_size or count % short else count // short
    return [t.view(1, lines, -1) for t in tensors]


def is_viewed_as_lines(tensor: torch.Tensor, axis: int) -> bool:
    """Whether `as_lines` is sure not to copy it, so that a kernel can write there."""
    return tensor.is_contiguous() or (tensor.ndim <= 3 and axis >= tensor.ndim - 2)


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
    """What one program takes: `blocks` runs of `size` elements from each of `lines` lines.

    A run is as long as the format's block. If that is a whole line, the tile has one run, which may be shorter.
    Triton's sizes are powers of two, so a tile that is to fit other lengths repeats all this in `pieces`.
    It prefetches the line that is `ahead` lines on, and `registers` caps those of a thread.
    """

    lines: int
    blocks: int
    size: int
    warps: int = 4
    across: bool = False
    ahead: int = 0
    registers: int | None = None
    pieces: int = 1

    @property
    def width(self) -> int:
        return self.pieces * self.blocks * self.size

    @property
    def constants(self) -> dict[str, int]:
        shape = {"LINES": self.lines, "BLOCKS": self.blocks, "SIZE": self.size}
        return {**shape, "ACROSS": self.across, "num_warps": self.warps}


def _power_of_two(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _whole_lines(values: torch.Tensor, format: Format, target: Target, inputs: int) -> Tile:
    """Long lines take so many registers that the warps are chosen to let two or more programs share a processor."""
    width, is_narrow = max(_power_of_two(values.shape[2]), 256), values.element_size() == 2
    per_thread, registers = 32, None
    if is_narrow and inputs == 2 and width == 16384 and target.sm >= 90:
        per_thread, registers = 16, 32
    elif is_narrow and inputs == 1:
        per_thread = 64
    warps, size = max(width // per_thread // 32, 4), min(format.block_size, width)
    return Tile(max(4096 // width, 1), width // size, size, warps if target.sm else warps // 2, registers=registers)


def _line_in_pieces(values: torch.Tensor, format: Format, target: Target, inputs: int) -> Tile:
    """For a norm from sm90 on. A thread takes 32 bytes of each piece, so its stores to a sector come together.

    More pieces leave fewer lanes idle, which counts where instructions bound the time. But one line alone takes longer.
    """
    length, element_size = values.shape[2], values.element_size()
    most_pieces = 3 if inputs == 2 else 7 if format.element.bits == 4 else 5
    per_warp = 32 * 32 // element_size
    warps = min(_power_of_two(ceil_div(length, most_pieces * per_warp)), 32)
    piece = warps * per_warp
    pieces, size = ceil_div(length, piece), min(format.block_size, piece)
    ahead = target.processors * _LONGEST_LINE // length if inputs == 1 and length * element_size >= 32 << 10 else 0
    # With fewer, ptxas puts off loads and the stores that follow them. With more, large programs run one at a time.
    registers = 64 if inputs * pieces <= 4 and (inputs == 2 or warps * element_size >= 32) else None
    return Tile(1, piece // size, size, warps, False, ahead, registers, pieces)


def _across_lines(values: torch.Tensor, size: int, width: int) -> tuple[int, int]:
    """The lines and warps that quantize runs of `width` where the lines are contiguous.

    The fewer threads share a run, the less they exchange and the fewer copies of its scale they work out.
    """
    if values.element_size() == 2 or size == 1:
        return {16: (256, 1), 32: (256, 2), 128: (64, 2)}[width]
    return {16: (128, 1), 32: (64, 1), 128: (64, 2)}[width]


def choose_tile(
    values: torch.Tensor, format: Format, target: Target, quantizing: bool, inputs: int = 1, norm: bool = False,
    padding: Sequence[int] = (1, 1),
) -> Tile:  # fmt: skip
    """A norm and a scale for each row get whole lines, if those fit. A layout pads lines and blocks to `padding`.

    `inputs` counts the tensors that are read like the values. The sizes were chosen by timing on an H200.
    """
    _, lines, length = values.shape
    across = values.stride(1) == 1 and values.stride(2) != 1
    needs_lines = quantizing and format.block_rows == 1 and (norm or format.block_size == WHOLE)
    holds_lines = needs_lines and length <= _LONGEST_LINE and not across
    rows, size = (1 if extent == WHOLE else extent for extent in (format.block_rows, format.block_size))
    registers = None
    if holds_lines and norm and length > _ONE_PIECE and (target.sm >= 90 or target.interpreted):
        tile = _line_in_pieces(values, format, target, inputs)
        height = _power_of_two(min(max(lines, padding[0]), _INTERPRETED_ELEMENTS // tile.width))
        return replace(tile, lines=height, ahead=0, registers=None) if target.interpreted else tile
    elif target.interpreted:
        lines, length = _power_of_two(max(lines, padding[0])), _power_of_two(max(length, padding[1] * size, 2))
        width = min(length, _LONGEST_LINE, _INTERPRETED_ELEMENTS // min(rows, lines))
        height, warps = min(lines, _INTERPRETED_ELEMENTS // width), 4
    elif holds_lines:
        return _whole_lines(values, format, target, inputs)
    elif quantizing and rows == 128:
        height, width, warps = 128, 128, 4 if across else 8
    elif across:
        width = 32 if size == 1 else size
        height, warps = _across_lines(values, size, width) if quantizing else (max(8192 // width, 128), 4)
    else:
        is_wide_to_fp4 = values.element_size() == 4 and format.element.bits == 4
        elements = 8192 if quantizing and inputs == 1 and not is_wide_to_fp4 else 4096
        if inputs == 2 and values.element_size() == 2 and target.sm >= 90:
            # Unless it is told that it may use this many, ptxas saves registers by putting off half of the loads.
            registers = 64
        short = max(_SHORT_LINE, size)
        width = short if length <= short else elements // 16 if quantizing and rows == 16 else 256
        height, warps = elements // width, 4
    # AMD's warps are twice as wide, and each thread needs 16 packed bytes.
    warps = warps if target.sm else max(warps // 2, 1)
    size = width if size == 1 else size
    return Tile(height, width // size, size, warps, across, 0, registers)


def grid_of(tile: Tile, batches: int, lines: int, blocks: int) -> tuple[tuple[int], int | None, int | None]:
    """The grid, and the counts of tiles for `place`."""
    line_tiles, length_tiles = ceil_div(lines, tile.lines), ceil_div(blocks, tile.pieces * tile.blocks)
    grid = (batches * line_tiles * length_tiles,)
    if batches == 1 and length_tiles == 1 and (tile.blocks <= 2 or tile.lines == 1):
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
        # Unsigned division takes fewer instructions.
        program, down, along = program.to(tl.uint32), line_tiles.to(tl.uint32), length_tiles.to(tl.uint32)
        if ACROSS:
            batch, length_tile, line_tile = program // down // along, program // down % along, program % down
        else:
            batch, line_tile, length_tile = program // along // down, program // along % down, program % along
    line = line_tile.to(tl.int64) * LINES + tl.arange(0, LINES)
    return tl.cast(batch, tl.int64), line, tl.cast(length_tile, tl.int64) * BLOCKS


@triton.constexpr_function
def _log2(n: int) -> int:
    return n.bit_length() - 1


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
    """Pointers to a (lines, indices) tile and their mask. `n >> bits << bits` is n, but tells the compiler more."""
    bits: tl.constexpr = _log2(ALIGN)
    if strides[1] is None:
        down, lines = line, lines >> bits << bits
    else:
        down = line * (strides[1] >> bits << bits)
    if strides[2] is None:
        along, length = index, length >> bits << bits
    else:
        along = index * (strides[2] >> bits << bits)
    pointers = base + batch * (strides[0] >> bits << bits) + down[:, None] + along[None, :]
    return pointers, (line < lines)[:, None] & (index < length)[None, :]
