"""The kernel that moves bytes into or out of any layout, following a plan from `_swizzle_plan`."""

import triton
import triton.language as tl

_GROUPS_AT_ONCE = tl.constexpr(128)
_UNSPECIALIZED = ["rows", "columns", "batch_stride", "padded_rows", "padded_columns", "groups", "group_multiple"]


@triton.constexpr_function
def _constant(value: object) -> object:
    """Triton 3.6 does not take a constant's attribute for a constant when it is passed to a function."""
    return value


@triton.jit
def _move_bits(x: tl.tensor, MOVES: tl.constexpr, PTX: tl.constexpr = False) -> tl.tensor:
    moved = x & 0
    for i in tl.static_range(len(MOVES.masks)):
        shifted = x << MOVES.shifts[i] if MOVES.shifts[i] >= 0 else x >> -MOVES.shifts[i]
        mask = tl.full((), MOVES.masks[i], x.dtype)
        if PTX:
            # The other branch as one instruction, which LLVM would otherwise take apart.
            moved = tl.inline_asm_elementwise(
                "lop3.b32 $0, $1, $2, $3, 0xF8;", "=r,r,r,r", [moved, shifted, mask], x.dtype, is_pure=True, pack=1
            )
        else:
            moved |= shifted & mask
    return moved


@triton.jit
def swizzled_offset(row: tl.tensor, column: tl.tensor, padded_columns: tl.tensor, PLACEMENT: tl.constexpr) -> tl.tensor:
    """Where plain byte (row, column) of one matrix lies in a layout, as int64. `PLACEMENT` is from `placement_of`."""
    band = _move_bits(row, _constant(PLACEMENT.row_to_band)) + _move_bits(column, _constant(PLACEMENT.column_to_band))
    place = _move_bits(row, _constant(PLACEMENT.row_to_run)) + _move_bits(column, _constant(PLACEMENT.column_to_run))
    band += row // PLACEMENT.tile_rows * PLACEMENT.bands
    run = band.to(tl.int64) * (padded_columns // PLACEMENT.tile_columns) + column // PLACEMENT.tile_columns
    return run * PLACEMENT.run + place


@triton.jit
def _rows_of_group(
    offsets: tl.tensor, groups: tl.tensor, multiple: tl.tensor, rows: tl.tensor, padded_row: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The plain row that became `padded_row`, and the end of its group: inside the array whatever the offsets hold."""
    first = padded_row * 0
    last = padded_row * 0
    ahead = padded_row
    done = 0
    while done < groups:
        group = done + tl.arange(0, _GROUPS_AT_ONCE)
        start = tl.maximum(tl.load(offsets + group, group < groups, 0), 0)
        end = tl.minimum(tl.load(offsets + group + 1, group < groups, 0), rows)
        size = (tl.maximum(end - start, 0).to(tl.int64) + multiple - 1) // multiple * multiple
        inside = ahead - (tl.cumsum(size, 0) - size)
        mine = (inside >= 0) & (inside < size)
        first += tl.sum(tl.where(mine, start + inside, 0))
        last += tl.sum(tl.where(mine, end, 0))
        ahead -= tl.sum(size)
        done += _GROUPS_AT_ONCE
    return first, last


@triton.jit
def _to_words(data: tl.tensor) -> tl.tensor:
    even, odd = tl.split(tl.reshape(data, (data.shape[0], 4, 2, 2)))
    low, high = tl.split(even.to(tl.uint32) | odd.to(tl.uint32) << 8)
    return low | high << 16


@triton.jit
def _to_bytes(words: tl.tensor) -> tl.tensor:
    halves = tl.join(words, words >> 16)
    return tl.reshape(tl.join(halves.to(tl.uint8), (halves >> 8).to(tl.uint8)), (words.shape[0], 16))


@triton.jit
def _map_words(words: tl.tensor, PLAN: tl.constexpr, PTX: tl.constexpr) -> tl.tensor:
    for stage in tl.static_range(len(PLAN.word_stages)):
        words = _move_bits(words, _constant(PLAN.word_stages[stage]), PTX)
    return words


@triton.jit
def _reorder(data: tl.tensor, PLAN: tl.constexpr) -> tl.tensor:
    return tl.reshape(tl.permute(tl.reshape(data, PLAN.digit_sizes), PLAN.digit_order), data.shape)


@triton.jit(do_not_specialize=_UNSPECIALIZED)
def swizzle_kernel(
    plain: tl.tensor,
    swizzled: tl.tensor,
    offsets: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    batch_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    padded_rows: tl.tensor,
    padded_columns: tl.tensor,
    groups: tl.tensor,
    group_multiple: tl.tensor,
    PLAN: tl.constexpr,
    ALIGNMENT: tl.constexpr,
    INVERSE: tl.constexpr,
    PTX: tl.constexpr,
) -> None:
    """`swizzled` is contiguous and aligned. Plain lines start and end on multiples of `ALIGNMENT` bytes."""
    PLACEMENT: tl.constexpr = PLAN.placement
    row_blocks = (padded_rows - 1) // PLAN.rows + 1
    column_blocks = (padded_columns - 1) // PLAN.columns + 1
    batch = (tl.program_id(0) // (row_blocks * column_blocks)).to(tl.int64)
    block = tl.program_id(0) % (row_blocks * column_blocks)
    if PLAN.along_rows:
        row_block, column_block = block % row_blocks, block // row_blocks
    else:
        row_block, column_block = block // column_blocks, block % column_blocks
    top = row_block.to(tl.int64) * PLAN.rows
    left = column_block.to(tl.int64) * PLAN.columns
    access = tl.arange(0, PLAN.accesses)[:, None]

    row = _move_bits(access, _constant(PLAN.swizzled_row))
    column = _move_bits(access, _constant(PLAN.swizzled_column))
    in_padded = (row < _within_block(padded_rows - top)) & (column < _within_block(padded_columns - left))
    swizzled += (batch * padded_rows + top) * padded_columns + left // PLACEMENT.tile_columns * PLACEMENT.run
    first_words = (swizzled + swizzled_offset(row, column, padded_columns, PLACEMENT)).to(tl.pointer_type(tl.uint32))
    word_pointers = tl.multiple_of(first_words + tl.arange(0, 4)[None, :], (16, 16))

    if offsets is not None:
        top, rows = _rows_of_group(offsets, groups, group_multiple, rows, top)
    row = _move_bits(access, _constant(PLAN.plain_row))
    column = _move_bits(access, _constant(PLAN.plain_column))
    rows_left, columns_left = _within_block(rows - top), _within_block(columns - left)
    byte = tl.arange(0, 16)[None, :]
    if PLAN.along_rows:
        row_step, column_step = row_stride, _aligned(column_stride, ALIGNMENT)
        row = _aligned(row, 16) + byte
        rows_left = _aligned(rows_left, ALIGNMENT)
    else:
        row_step, column_step = _aligned(row_stride, ALIGNMENT), column_stride
        column = _aligned(column, 16) + byte
        columns_left = _aligned(columns_left, ALIGNMENT)
    plain += batch * _aligned(batch_stride, ALIGNMENT) + top * row_step + left * column_step
    plain = tl.multiple_of(plain, ALIGNMENT) + (row.to(tl.int64) * row_step + column.to(tl.int64) * column_step)
    in_plain = (row < rows_left) & (column < columns_left)

    if INVERSE:
        words = _map_words(tl.load(word_pointers, in_padded), PLAN, PTX)
        tl.store(plain, _reorder(_to_bytes(words), PLAN), in_plain)
    else:
        words = _to_words(_reorder(tl.load(plain, in_plain, 0), PLAN))
        tl.store(word_pointers, _map_words(words, PLAN, PTX), in_padded)


@triton.jit
def _within_block(remaining: tl.tensor) -> tl.tensor:
    """A count that compares as `remaining` does with any index in a block, in 32 bits."""
    return tl.minimum(remaining, 1 << 30).to(tl.int32)


@triton.jit
def _aligned(n: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """`n` itself wherever it matters, in a form that tells the compiler what it is a multiple of."""
    return n // ALIGNMENT * ALIGNMENT
