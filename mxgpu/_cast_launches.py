"""The launches of a cast: the passes that must come first, and then the one that writes."""

import math
from dataclasses import replace
from typing import Any

import torch

from mxgpu._arguments import as_format
from mxgpu._cast_kernels import amax_kernel, clear_kernel, dequantize_kernel, quantize_kernel, tensor_scale_kernel
from mxgpu._launch import ceil_div, launch, operation, scratch, target_of
from mxgpu._prologues import norm_factors_kernel
from mxgpu._replay import replayed
from mxgpu._swizzle_plan import placement_of
from mxgpu._tiling import Tile, addressing, as_lines, choose_tile, grid_of
from mxref.formats import WHOLE, Format
from mxref.layouts import get_layout

_BLOCK = 2048


def _per_batch(tensor_scale: torch.Tensor | None) -> bool:
    return tensor_scale is not None and tensor_scale.ndim > 0


def _tensor_scales(tensor_scale: torch.Tensor | None) -> tuple[torch.Tensor | None, int | None]:
    """The pointer, and its step from batch to batch."""
    return (None, None) if tensor_scale is None else (tensor_scale.contiguous(), int(_per_batch(tensor_scale)))


def _scales_addressing(scales: torch.Tensor, format: Format, tile: Tile) -> tuple[tuple[int | None, ...], int]:
    """Scales are too few for wide accesses, unless each line has its own and a tile runs across the lines."""
    strides, align = addressing(scales)
    return strides, align if tile.across and format.block_rows == 1 and format.block_size != WHOLE else 1


def _source(
    values: torch.Tensor, other: torch.Tensor | None, weight: torch.Tensor | None, eps: float | None, tile: Tile
) -> tuple[tuple[Any, ...], int]:
    """The arguments from which a prologue reads, and their alignment. A norm may need a pass of its own."""
    batches, lines, length = values.shape
    strides, align = addressing(values)
    other_strides, other_align = ((None, None, None), align) if other is None else addressing(other)
    factors = None if weight is None or length <= tile.width else scratch(values, batches * lines, torch.float32)
    source = (values, *strides, other, *other_strides, weight, factors, eps, lines, length)
    starts_aligned = all(each.data_ptr() % 16 == 0 for each in (values, other, weight) if each is not None)
    align = min(align, other_align) if starts_aligned else 1
    if factors is not None:
        launch(norm_factors_kernel, (batches * lines,), *source, BLOCK=_BLOCK, VALUES_ALIGN=align)
    return source, align


def _cleared(like: torch.Tensor, count: int) -> torch.Tensor:
    words = scratch(like, count, torch.int32)
    launch(clear_kernel, (ceil_div(count, 128),), words, count, BLOCK=128, num_warps=1)
    return words


@operation("data", "scales", "found_factor", "residual")
@replayed
def quantize_into(
    x: torch.Tensor, up: torch.Tensor | None, residual: torch.Tensor | None, weight: torch.Tensor | None,
    eps: float | None, data: torch.Tensor, scales: torch.Tensor,
    given_factor: torch.Tensor | None, found_factor: torch.Tensor | None,
    format: str, axis: int, carry: int, order: str, scale_layout: str | None,
) -> None:  # fmt: skip
    """`x` has elements. A factor is the tensor scale in the order's own terms."""
    description, target, other = as_format(format), target_of(x), residual if up is None else up
    keep_lines = _per_batch(given_factor) or weight is not None or scale_layout is not None
    parts = [x, x if other is None else other, data, data if scale_layout is not None else scales]
    values, other_lines, data, plain_scales = as_lines(parts, axis, description, keep_lines)
    batches, lines, length = values.shape
    padding = (1, 1) if scale_layout is None else get_layout(scale_layout).tile
    tile = choose_tile(values, description, target, True, 1 if other is None else 2, weight is not None, padding)
    source, values_align = _source(values, None if other is None else other_lines, weight, eps, tile)
    constants = {"FORMAT": format, "NATIVE": target.sm >= 90, "VALUES_ALIGN": values_align, "PIECES": tile.pieces}
    covered = [lines, ceil_div(length, tile.size)]

    amax = None
    outgrows_tile = description.block_rows == WHOLE or (description.block_size == WHOLE and length > tile.width)
    if outgrows_tile or found_factor is not None:
        amax = _cleared(x, plain_scales.numel() if outgrows_tile else 1)
        # Atomics on one word queue up, so there should not be one for every warp.
        larger = replace(tile, lines=4 * tile.lines, warps=4) if tile.warps == 1 else tile
        grid, *tiles = grid_of(larger, batches, *covered)
        launch(amax_kernel, grid, *source, *tiles, amax, **constants, **larger.constants)
    if found_factor is not None:
        launch(tensor_scale_kernel, (1,), found_factor, amax, DIVISOR=order == "compressed_tensors", num_warps=1)

    if scale_layout is None:
        scales, placement = plain_scales, None
        scales_strides, scales_align = _scales_addressing(scales, description, tile)
    else:
        covered = [ceil_div(n, multiple) * multiple for n, multiple in zip(covered, padding, strict=True)]
        scales_strides, scales_align = (math.prod(covered), *covered), 1
        placement = placement_of(get_layout(scale_layout))
    grid, *tiles = grid_of(tile, batches, *covered)
    data_strides, data_align = addressing(data)
    has_widest_loads = target.sm >= 90 and values_align * values.element_size() == 16
    is_float32_norm = weight is not None and values.element_size() == 4
    if has_widest_loads and (not outgrows_tile if tile.across else description.element.bits == 4 or is_float32_norm):
        # Wider stores would give a thread more lines, each with a scale to work out. Or they would give it more
        # neighbours, and loads that far apart crowd the cache's banks. A norm would pass its codes between threads.
        data_align = min(data_align, values_align)
    launch(
        quantize_kernel,
        grid,
        *(*source, *tiles, amax if outgrows_tile else None, data, *data_strides, scales, *scales_strides),
        *(*_tensor_scales(found_factor if given_factor is None else given_factor), carry),
        DATA_ALIGN=data_align,
        SCALES_ALIGN=scales_align,
        ORDER=order,
        **({"maxnreg": tile.registers} if tile.registers else {}),
        AHEAD=tile.ahead,
        FILLED=weight is not None and (tile.lines, tile.width) == (1, length) and placement is None,
        PLACEMENT=placement,
        **constants,
        **tile.constants,
    )


@operation("values")
@replayed
def dequantize_into(
    values: torch.Tensor,
    data: torch.Tensor,
    scales: torch.Tensor,
    tensor_scale: torch.Tensor | None,
    format: str,
    axis: int,
) -> None:
    description, target = as_format(format), target_of(values)
    if values.numel() == 0:
        return
    values, data, scales = as_lines([values, data, scales], axis, description, _per_batch(tensor_scale))
    batches, lines, length = values.shape
    tile = choose_tile(values, description, target, quantizing=False)
    grid, *tiles = grid_of(tile, batches, lines, ceil_div(length, tile.size))
    (values_strides, values_align), (data_strides, data_align) = addressing(values), addressing(data)
    scales_strides, scales_align = _scales_addressing(scales, description, tile)
    launch(
        dequantize_kernel,
        grid,
        *(values, *values_strides, data, *data_strides, scales, *scales_strides, *_tensor_scales(tensor_scale)),
        *(lines, length, *tiles),
        FORMAT=format,
        NATIVE=target.sm >= 90,
        VALUES_ALIGN=values_align,
        DATA_ALIGN=data_align,
        SCALES_ALIGN=scales_align,
        **tile.constants,
    )
