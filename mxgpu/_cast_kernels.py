"""The kernels behind `quantize` and `dequantize`. `_tiling` explains their coordinates."""

import triton
import triton.language as tl

from mxgpu import _encoding, _native, _native_eights, _native_nvfp4, _prologues, codecs
from mxgpu._describe import element_fact, element_of, format_fact
from mxgpu._swizzle_kernels import swizzled_offset
from mxgpu._tiling import UNSPECIALIZED, locate, place
from mxref import formats

_WHOLE = tl.constexpr(formats.WHOLE)


@triton.jit
def _locate_scales(
    scales: tl.tensor, strides: tl.tuple, at: tl.tuple, run: tl.tensor, FORMAT: tl.constexpr, ALIGN: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scale of each run's block. Here `at` has rows of blocks in place of lines."""
    batch, row, lines, length = at
    rows: tl.constexpr = format_fact(FORMAT, "block_rows")
    size: tl.constexpr = format_fact(FORMAT, "block_size")
    down = 1 if rows == _WHOLE else tl.cdiv(lines, rows)
    along = 1 if size == _WHOLE else tl.cdiv(length, size)
    where, inside = locate(scales, strides, batch, row, run * 0 if size == _WHOLE else run, down, along, ALIGN)
    return where, inside


@triton.jit
def _indices(first: tl.tensor, PIECES: tl.constexpr, WIDTH: tl.constexpr, RUN: tl.constexpr) -> tl.tuple:
    """What each load takes. A piece has one load, or else two that take a RUN in turn."""
    indices: tl.tuple = ()
    for piece in tl.static_range(PIECES):
        if RUN is None:
            indices += (first + piece * WIDTH + tl.arange(0, WIDTH),)
        else:
            half = tl.arange(0, WIDTH // 2)
            index = first + piece * WIDTH + half // RUN * (2 * RUN) + half % RUN
            indices += (index, index + RUN)
    return indices


@triton.jit
def _blocks_amax(
    parts: tl.tuple, known: tl.tensor, at: tl.tuple, ROWS: tl.constexpr, NATIVE: tl.constexpr, EIGHTS: tl.constexpr
) -> tl.tensor:
    """The float32 bits for each block of ROWS lines, from its parts unless they are `known`."""
    batch, line, lines, _ = at
    if known is None:
        amax = _native_eights.amax_bits(*parts) if EIGHTS else _encoding.amax_bits(parts, NATIVE)
        return tl.max(amax, axis=1, keep_dims=True)
    elif ROWS == _WHOLE:
        return tl.full((1, 1, 1, 1), 0, tl.int32) + tl.load(known + batch)
    else:
        return tl.load(known + batch * lines + line[:, None, None, None], line[:, None, None, None] < lines)


@triton.jit
def _store_scales(
    scales: tl.tensor, strides: tl.tuple, at: tl.tuple, block: tl.tensor, scale: tl.tensor, FORMAT: tl.constexpr,
    ALIGN: tl.constexpr, PLACEMENT: tl.constexpr, COPIES: tl.constexpr, SHARED: tl.constexpr,
) -> None:  # fmt: skip
    """Threads hold COPIES of each scale. Of the tiles that have a SHARED one, the first stores it."""
    rows: tl.constexpr = scale.shape[0]
    blocks: tl.constexpr = scale.shape[2]
    copy = tl.arange(0, blocks * COPIES)
    index, is_first = block + copy // COPIES, (copy % COPIES == 0)[None, :]
    scale = tl.broadcast_to(scale, (rows, 1, blocks, COPIES))
    scale = codecs._as_stored(tl.reshape(scale, (rows, blocks * COPIES)), FORMAT)
    where, inside = _locate_scales(scales, strides, at, index, FORMAT, ALIGN)
    if PLACEMENT is None:
        if SHARED:
            inside &= block == 0
        tl.store(where, scale, inside & is_first)
    else:
        batch, line, _, _ = at
        offset = batch * strides[0] + swizzled_offset(line[:, None], index[None, :], strides[2], PLACEMENT)
        padded = (line < strides[1])[:, None] & (index < strides[2])[None, :]
        tl.store(scales + offset, tl.where(inside, scale, 0), padded & is_first)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def quantize_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    other: tl.tensor, other_batch: tl.tensor, other_line: tl.tensor, other_step: tl.tensor,
    weight: tl.tensor, factors: tl.tensor, eps: tl.tensor, lines: tl.tensor, length: tl.tensor,
    line_tiles: tl.tensor, length_tiles: tl.tensor, known_amax: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, scales_batch: tl.tensor, scales_line: tl.tensor, scales_step: tl.tensor,
    tensor_scales: tl.tensor, tensor_scales_batch: tl.tensor, carry: tl.tensor,
    FORMAT: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, ACROSS: tl.constexpr,
    NATIVE: tl.constexpr, VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr, SCALES_ALIGN: tl.constexpr,
    PIECES: tl.constexpr, ORDER: tl.constexpr, PLACEMENT: tl.constexpr, AHEAD: tl.constexpr, FILLED: tl.constexpr,
) -> None:  # fmt: skip
    """`known_amax` is for blocks that are larger than a tile. A norm's tile is FILLED if it is exactly one line.

    With a PLACEMENT the scales are swizzled, and `scales_line` and `scales_step` are the padded sizes.
    """
    if NATIVE and FORMAT == "e4m3:row:float32":
        # Lets a GEMM that follows start up now. It waits for this kernel's end before it reads.
        tl.extra.cuda.gdc_launch_dependents()
    rows: tl.constexpr = format_fact(FORMAT, "block_rows")
    spans_line: tl.constexpr = format_fact(FORMAT, "block_size") == _WHOLE
    per_byte: tl.constexpr = 8 // element_fact(element_of(FORMAT), "bits")
    # A tile is lower than a block only if the tensor is.
    height: tl.constexpr = 1 if rows == _WHOLE else min(rows, LINES)
    batch, line, first_block = place(line_tiles, length_tiles, LINES, PIECES * BLOCKS, ACROSS)
    _, row, _ = place(line_tiles, length_tiles, 1 if rows == _WHOLE else LINES // height, PIECES * BLOCKS, ACROSS)
    at = (batch, line, lines, length)
    strides, other_strides = (values_batch, values_line, values_step), (other_batch, other_line, other_step)
    source = (values, strides, other, other_strides, weight, factors, eps)

    in_eights: tl.constexpr = NATIVE and VALUES_ALIGN == 8 and (not ACROSS or SIZE == 16)
    packs_eights: tl.constexpr = in_eights and per_byte == 2
    in_fours: tl.constexpr = NATIVE and VALUES_ALIGN == 4 and values.dtype.element_ty == tl.float32 and not ACROSS
    packs_fours: tl.constexpr = in_fours and per_byte == 2
    if in_eights or packs_fours:
        # Two loads put 32 bytes in one thread, which then stores their codes whole and works out fewer scales. With
        # narrower loads the threads' bytes would interleave, and Triton 3.6 then shuffles them into the wrong places.
        indices = _indices(first_block * SIZE, PIECES, BLOCKS * SIZE, VALUES_ALIGN)
    else:
        # Across lines, two loads put both elements of a byte in one thread.
        indices = _indices(first_block * SIZE, PIECES, BLOCKS * SIZE, 1 if ACROSS and per_byte == 2 else None)
    loads: tl.constexpr = len(indices) // PIECES
    # In a long line each thread offers its own copy of a scale, which saves gathering them through shared memory.
    copies: tl.constexpr = max(SIZE // 16, 1) if in_eights and LINES == 1 and BLOCKS > 1 else 1
    # Before the values, so that a norm's sum hides the wait for it.
    factor = 1.0 if tensor_scales is None else tl.load(tensor_scales + batch * tensor_scales_batch)
    if AHEAD:
        _prologues.prefetch(source, at, AHEAD)
    if FILLED:
        # With these sizes the compiler sees that no mask is needed.
        lines, length = tl.full((), 2**62, tl.int64), tl.full((), PIECES * BLOCKS * SIZE, tl.int32)
        at = (batch, line, lines, length)
    # The axes are: a row of blocks, a line in it, a run, and an element in that.
    loaded = _prologues.load(source, at, indices, VALUES_ALIGN, NATIVE, True)
    loaded = [tl.reshape(part, (LINES // height, height, BLOCKS, SIZE // loads)) for part in loaded]

    for piece in tl.static_range(PIECES):
        block, parts = first_block + piece * BLOCKS, loaded[piece * loads : (piece + 1) * loads]
        if packs_fours:
            parts = [_native.side_by_side(parts[0], parts[1], 4)]
        if per_byte == 2 and len(parts) == 1:
            # Before the amax, which Triton then arranges as these are.
            parts = _native.halves(parts[0])

        if piece == 0 or not spans_line:
            amax = _blocks_amax(loaded if spans_line else parts, known_amax, at, rows, NATIVE, packs_eights)
            scale = _encoding.scales_for(amax, carry, factor, FORMAT, ORDER, NATIVE)
        if in_eights:
            codes = _encoding.encode_eights(parts, scale, factor, FORMAT, ORDER)
        elif per_byte == 2:
            codes = _encoding.encode_pairs(parts[0], parts[1], scale, factor, FORMAT, ORDER, NATIVE)
        else:
            codes = _encoding.encode_singles(parts[0], scale, FORMAT, ORDER, NATIVE)

        index = block * (SIZE // per_byte) + tl.arange(0, BLOCKS * SIZE // per_byte)
        strides = (data_batch, data_line, data_step)
        where, inside = locate(data, strides, batch, line, index, lines, tl.cdiv(length, per_byte), DATA_ALIGN)
        tl.store(where, tl.reshape(codes, (LINES, BLOCKS * SIZE // per_byte)), inside)
        if piece == 0 or not spans_line:
            strides = (scales_batch, scales_line, scales_step)
            _store_scales(
                scales, strides, (batch, row, lines, length), block, scale,
                FORMAT, SCALES_ALIGN, PLACEMENT, copies, known_amax is not None,
            )  # fmt: skip


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dequantize_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, scales_batch: tl.tensor, scales_line: tl.tensor, scales_step: tl.tensor,
    tensor_scales: tl.tensor, tensor_scales_batch: tl.tensor,
    lines: tl.tensor, length: tl.tensor, line_tiles: tl.tensor, length_tiles: tl.tensor,
    FORMAT: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, ACROSS: tl.constexpr,
    NATIVE: tl.constexpr, VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr, SCALES_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    per_byte: tl.constexpr = 8 // element_fact(element_of(FORMAT), "bits")
    batch, line, block = place(line_tiles, length_tiles, LINES, BLOCKS, ACROSS)

    index = block * (SIZE // per_byte) + tl.arange(0, BLOCKS * SIZE // per_byte)
    strides = (data_batch, data_line, data_step)
    codes = tl.load(*locate(data, strides, batch, line, index, lines, tl.cdiv(length, per_byte), DATA_ALIGN))
    strides = (scales_batch, scales_line, scales_step)
    at = (batch, line // format_fact(FORMAT, "block_rows"), lines, length)
    scale = tl.load(*_locate_scales(scales, strides, at, block + tl.arange(0, BLOCKS), FORMAT, SCALES_ALIGN))
    tensor_scale = None if tensor_scales is None else tl.load(tensor_scales + batch * tensor_scales_batch)

    dtype: tl.constexpr = values.dtype.element_ty
    rounds_twice: tl.constexpr = NATIVE and tensor_scales is not None and dtype != tl.float32
    if rounds_twice and not ACROSS:
        codes, scale = tl.reshape(codes, (LINES * BLOCKS, SIZE // 2)), tl.reshape(scale, (LINES * BLOCKS, 1))
        x = _native_nvfp4.dequantize(codes, scale, tensor_scale, dtype)
    else:
        codes = tl.reshape(codecs.unpack(codes) if per_byte == 2 else codes, (LINES, BLOCKS, SIZE))
        scale = scale[:, :, None]
        if rounds_twice:
            x = _native.product_to_odd(codecs.dequantize(codes, scale, FORMAT, tl.float32), tensor_scale).to(dtype)
        elif NATIVE and format_fact(FORMAT, "scaling") == "float":
            exact = codes.to(tl.float8e4nv, bitcast=True).to(tl.float32)
            x = exact * scale if dtype == tl.float32 else _native.product_to_odd(exact, scale).to(dtype)
        else:
            x = codecs.dequantize(codes, scale, FORMAT, dtype, tensor_scale)
    index = block * SIZE + tl.arange(0, BLOCKS * SIZE)
    strides = (values_batch, values_line, values_step)
    where, inside = locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN)
    tl.store(where, tl.reshape(x, (LINES, BLOCKS * SIZE)), inside)


@triton.jit(do_not_specialize=["count"])
def clear_kernel(words: tl.tensor, count: tl.tensor, BLOCK: tl.constexpr) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    tl.store(words + index, 0, index < count)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def amax_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    other: tl.tensor, other_batch: tl.tensor, other_line: tl.tensor, other_step: tl.tensor,
    weight: tl.tensor, factors: tl.tensor, eps: tl.tensor, lines: tl.tensor, length: tl.tensor,
    line_tiles: tl.tensor, length_tiles: tl.tensor, amax: tl.tensor,
    FORMAT: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, SIZE: tl.constexpr, ACROSS: tl.constexpr,
    NATIVE: tl.constexpr, VALUES_ALIGN: tl.constexpr, PIECES: tl.constexpr,
) -> None:  # fmt: skip
    """Raises the float32 bits in `amax`: each block's, or for a tensor scale the largest finite magnitude of all."""
    batch, line, block = place(line_tiles, length_tiles, LINES, PIECES * BLOCKS, ACROSS)
    at = (batch, line, lines, length)
    strides, other_strides = (values_batch, values_line, values_step), (other_batch, other_line, other_step)
    source = (values, strides, other, other_strides, weight, factors, eps)
    indices = _indices(block * SIZE, PIECES, BLOCKS * SIZE, None)
    pieces = _prologues.load(source, at, indices, VALUES_ALIGN, NATIVE, False)
    if format_fact(FORMAT, "has_tensor_scale"):
        largest = tl.zeros(pieces[0].shape, tl.int32)
        for piece in tl.static_range(PIECES):
            magnitudes = codecs._magnitude_bits(pieces[piece])
            largest = tl.maximum(largest, tl.where(magnitudes < codecs._INF, magnitudes, 0))
        tl.atomic_max(amax, tl.max(largest), sem="relaxed")
    elif format_fact(FORMAT, "block_rows") == 1:
        line = line[:, None]
        tl.atomic_max(amax + batch * lines + line, _encoding.amax_bits(pieces, NATIVE), line < lines, sem="relaxed")
    else:
        everything = [tl.reshape(x, (1, LINES * SIZE), can_reorder=True) for x in pieces]
        tl.atomic_max(amax + batch, tl.max(_encoding.amax_bits(everything, NATIVE)), sem="relaxed")


@triton.jit
def tensor_scale_kernel(factor: tl.tensor, amax: tl.tensor, DIVISOR: tl.constexpr) -> None:
    """The nvfp4 tensor scale, or its inverse, from the bits of a tensor's amax. It is never zero or Inf."""
    bits = tl.load(amax)
    largest = bits.to(tl.float32, bitcast=True)
    wanted = tl.div_rn(1.0, largest) * (6.0 * 448.0) if DIVISOR else tl.div_rn(largest, 6.0 * 448.0)
    kept = tl.minimum(tl.maximum(wanted.to(tl.int32, bitcast=True), 1), codecs._INF - 1)
    tl.store(factor, tl.where(bits == 0, 1.0, kept.to(tl.float32, bitcast=True)))
