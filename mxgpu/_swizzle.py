"""`swizzle` and `unswizzle`: checks the arguments, chooses a block and launches the kernel."""

import ast
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxgpu._launch import Target, ceil_div, launch, operation, target_of
from mxgpu._layouts import find_layout
from mxgpu._swizzle_kernels import swizzle_kernel
from mxgpu._swizzle_plan import ACCESS_BYTES, plan_of
from mxref.layouts import LAYOUTS, Digit, Layout, _geometry

_INTERPRETED_BLOCK_BYTES = 1 << 18


class _Tuning(NamedTuple):
    thread_bytes: int
    warps: int
    line_bytes: int  # of plain memory, read or written in one piece


def swizzle(
    data: torch.Tensor,
    layout: str | Layout,
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rearrange plain bytes into `layout`, padding with zeros. Leading axes are batches.

    Blocks run along `axis`, one of the last two. Along the second last the result is a transposed view, so that memory
    is in the hardware's order either way. `pad_to` pads both axes to a multiple of it as well as to whole tiles.
    `offsets`, from 0 to the number of rows, cuts the rows into groups that each start on a new tile.
    """
    data = _as_bytes(data)
    geometry = _geometry(find_layout(layout), data.shape, axis, pad_to, _count_groups(offsets, data))
    result = data.new_empty(geometry.stored_shape)
    plain = data.mT if geometry.transposed else data
    plain = plain.reshape(math.prod(geometry.batch), geometry.rows, geometry.columns)
    padding = geometry.padded_rows, geometry.padded_columns, geometry.group_multiple
    _swizzle(plain, result, offsets, _to_text(geometry.layout), *padding)
    return result.mT if geometry.transposes_back else result


def unswizzle(
    data: torch.Tensor,
    layout: str | Layout,
    shape: Sequence[int],
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    offsets: torch.Tensor | None = None,
) -> torch.Tensor:
    """Undo `swizzle`. `shape` is the plain shape; the keywords are those it was swizzled with."""
    data = _as_bytes(data)
    geometry = _geometry(find_layout(layout), shape, axis, pad_to, _count_groups(offsets, data))
    geometry.check_swizzled(data.shape)
    result = data.new_empty(shape)
    swizzled = data.reshape(geometry.shape).mT if geometry.transposes_back else data
    padding = geometry.padded_rows, geometry.padded_columns, geometry.group_multiple
    _unswizzle(result, swizzled, offsets, _to_text(geometry.layout), *padding, geometry.transposed)
    return result


def _as_bytes(data: torch.Tensor) -> torch.Tensor:
    if not isinstance(data, torch.Tensor) or data.dtype.itemsize != 1 or data.dtype == torch.bool:
        found = data.dtype if isinstance(data, torch.Tensor) else type(data).__name__
        raise TypeError(f"data: a layout moves bytes, so expected a tensor of a one-byte dtype, got {found}")
    return data if data.dtype == torch.uint8 else data.view(torch.uint8)


def _count_groups(offsets: torch.Tensor | None, data: torch.Tensor) -> int | None:
    if offsets is None:
        return None
    if not isinstance(offsets, torch.Tensor) or offsets.dtype not in (torch.int32, torch.int64) or offsets.ndim != 1:
        raise TypeError("offsets: expected an int32 or int64 tensor with one axis")
    if offsets.device != data.device:
        raise ValueError(f"offsets: on {offsets.device}, but data is on {data.device}")
    return offsets.shape[0] - 1


def _to_text(layout: Layout) -> str:
    """An operation's arguments cannot be records, so a layout crosses into one as its name or as a Python literal."""
    if not layout.is_simple:
        raise ValueError(f"layout: mxgpu has no kernel for {layout.name}; mxref.swizzle takes it")
    if LAYOUTS.get(layout.name) is layout:
        return layout.name
    digits = [
        [(digit.axis, digit.step, digit.size) for digit in part] for part in (layout.row_digits, layout.column_digits)
    ]
    return str((layout.name, layout.holds, digits, layout.word_bits))


@functools.cache
def _from_text(text: str) -> Layout:
    if text in LAYOUTS:
        return LAYOUTS[text]
    name, holds, digits, word_bits = ast.literal_eval(text)
    row_digits, column_digits = (tuple(Digit(*digit) for digit in part) for part in digits)
    return Layout(name, holds, row_digits, column_digits, word_bits)


@operation("swizzled")
def _swizzle(
    plain: torch.Tensor,
    swizzled: torch.Tensor,
    offsets: torch.Tensor | None,
    layout: str,
    padded_rows: int,
    padded_columns: int,
    group_multiple: int,
) -> None:
    _move(plain, swizzled, offsets, _from_text(layout), padded_rows, padded_columns, group_multiple, inverse=False)


@operation("plain")
def _unswizzle(
    plain: torch.Tensor,
    swizzled: torch.Tensor,
    offsets: torch.Tensor | None,
    layout: str,
    padded_rows: int,
    padded_columns: int,
    group_multiple: int,
    transposed: bool,
) -> None:
    if not swizzled.is_contiguous() or swizzled.data_ptr() % ACCESS_BYTES:
        swizzled = swizzled.clone(memory_format=torch.contiguous_format)
    plain = plain.view(math.prod(plain.shape[:-2]), *plain.shape[-2:])
    plain = plain.mT if transposed else plain
    _move(plain, swizzled, offsets, _from_text(layout), padded_rows, padded_columns, group_multiple, inverse=True)


def _move(
    plain: torch.Tensor,
    swizzled: torch.Tensor,
    offsets: torch.Tensor | None,
    layout: Layout,
    padded_rows: int,
    padded_columns: int,
    group_multiple: int,
    *,
    inverse: bool,
) -> None:
    target = target_of(plain)
    batches, rows, columns = plain.shape
    grouped = offsets is not None
    # Reading offsets that are on a GPU would make the host wait for it.
    if offsets is not None and offsets.is_cpu and (offsets[0] or offsets[-1] != rows or (offsets.diff() < 0).any()):
        raise ValueError(f"offsets: must run from 0 to the number of rows, {rows}, without falling")
    # One access down the rows must not reach into the next group.
    along_rows = plain.stride(1) == 1 and plain.stride(2) != 1 and not (grouped and layout.tile[0] < ACCESS_BYTES)
    # A group may start on any row.
    alignment = 1 if grouped and along_rows else _alignment(plain, 1 if along_rows else 2)
    height, width, warps = _block(layout, target, (padded_rows, padded_columns), along_rows, grouped, alignment)
    launch(
        swizzle_kernel,
        (batches * ceil_div(padded_rows, height) * ceil_div(padded_columns, width),),
        plain,
        swizzled,
        None if offsets is None else offsets.contiguous(),
        rows,
        columns,
        *plain.stride(),
        padded_rows,
        padded_columns,
        0 if offsets is None else len(offsets) - 1,
        group_multiple,
        PLAN=plan_of(layout, height, width, warps * _warp_size(target), along_rows, inverse),
        ALIGNMENT=alignment,
        INVERSE=inverse,
        PTX=target.sm > 0,
        num_warps=warps,
    )


def _alignment(plain: torch.Tensor, line_axis: int) -> int:
    """The widest access, in bytes, that never straddles the start or the end of a line."""
    if plain.stride(line_axis) != 1:
        return 1
    strides = [plain.stride(axis) for axis in range(3) if axis != line_axis and plain.shape[axis] > 1]
    return math.gcd(ACCESS_BYTES, plain.data_ptr(), plain.shape[line_axis], *strides)


def _warp_size(target: Target) -> int:
    return 64 if target.backend == "hip" else 32


def _tuning(layout: Layout, alignment: int) -> _Tuning:
    """Timed on an H200. Moving bits takes arithmetic, so those layouts spread the addressing over more bytes."""
    return _Tuning(128, 4, 256) if layout.word_bits and alignment == ACCESS_BYTES else _Tuning(64, 4, 128)


def _block(
    layout: Layout, target: Target, padded: tuple[int, int], along_rows: bool, grouped: bool, alignment: int
) -> tuple[int, int, int]:
    """The rows and columns that one program moves, and its warps."""
    line, across = (0, 1) if along_rows else (1, 0)
    block = list(layout.tile)
    block[line] = max(block[line], ACCESS_BYTES)
    tuning = _tuning(layout, alignment)
    if target.interpreted:
        budget = _INTERPRETED_BLOCK_BYTES
        limits = list(padded)
    else:
        budget = tuning.thread_bytes * tuning.warps * 32
        limits = [budget, budget]
        while block[line] < tuning.line_bytes and not (grouped and along_rows):
            block[line] *= 2
    if grouped:
        # All of a block's rows belong to one group.
        limits[0] = 0
    for axis in (across, line):
        while block[0] * block[1] < budget and block[axis] < limits[axis]:
            block[axis] *= 2
    warps = block[0] * block[1] // (tuning.thread_bytes * _warp_size(target))
    return block[0], block[1], min(max(warps, 1), 16)
