"""The kernels behind `quantize` and `dequantize`. `_tiling` explains their coordinates."""

import triton
import triton.language as tl

from mxgpu import _native, _native_nvfp4, codecs
from mxgpu._describe import element_fact, element_of, format_fact
from mxgpu._swizzle_kernels import swizzled_offset
from mxgpu._tiling import UNSPECIALIZED, locate, place


@triton.jit
def _quantize_pairs(
    even: tl.tensor,
    odd: tl.tensor,
    carry: tl.tensor,
    tensor_scale: tl.tensor,
    FORMAT: tl.constexpr,
    NATIVE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The even and odd elements of one block a row, as packed e2m1 bytes and a column of scales."""
    paired: tl.constexpr = NATIVE and even.dtype != tl.float32
    if paired:
        magnitudes = codecs._magnitude_bits(_native.larger_magnitude(even, odd))
    else:
        magnitudes = tl.maximum(codecs._magnitude_bits(even), codecs._magnitude_bits(odd))
    scales = codecs._scales_for(magnitudes, FORMAT, carry, tensor_scale)
    if paired and FORMAT == "mxfp4":
        data = _native.quantize_e2m1(even, odd, scales)
    elif NATIVE and FORMAT == "nvfp4":
        data = _native.quantize_nvfp4(even, odd, scales, tensor_scale)
    else:
        low = codecs._encode_number(codecs._divide(even, scales, FORMAT, tensor_scale), "e2m1")
        data = low | (codecs._encode_number(codecs._divide(odd, scales, FORMAT, tensor_scale), "e2m1") << 4)
    return data, scales


@triton.jit
def _quantize_singles(
    x: tl.tensor, carry: tl.tensor, FORMAT: tl.constexpr, NATIVE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """One block a row, as codes and a column of scales."""
    element: tl.constexpr = element_of(FORMAT)
    scales = codecs._scales_for(codecs._magnitude_bits(x), FORMAT, carry, None)
    quotient = codecs._divide(x, scales, FORMAT, None)
    if NATIVE and element_fact(element, "nonfinite") != "none":
        codes = _native.encode_fp8(quotient, element)
    else:
        codes = codecs._encode_number(quotient, element)
    return codes, scales


@triton.jit(do_not_specialize=UNSPECIALIZED)
def quantize_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, scales_batch: tl.tensor, scales_line: tl.tensor, scales_step: tl.tensor,
    tensor_scales: tl.tensor, tensor_scales_batch: tl.tensor,
    lines: tl.tensor, length: tl.tensor, line_tiles: tl.tensor, length_tiles: tl.tensor, carry: tl.tensor,
    FORMAT: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, ACROSS: tl.constexpr, NATIVE: tl.constexpr,
    VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr, SCALES_ALIGN: tl.constexpr, PLACEMENT: tl.constexpr,
) -> None:  # fmt: skip
    """With a PLACEMENT the scales are swizzled, and `scales_line` and `scales_step` are the padded sizes."""
    size: tl.constexpr = format_fact(FORMAT, "block_size")
    per_byte: tl.constexpr = 8 // element_fact(element_of(FORMAT), "bits")
    batch, line, block = place(line_tiles, length_tiles, LINES, BLOCKS, ACROSS)

    strides = (values_batch, values_line, values_step)
    whole_blocks: tl.constexpr = NATIVE and FORMAT == "nvfp4" and VALUES_ALIGN == 8 and not ACROSS
    if ACROSS and per_byte == 2:
        # Two loads put both elements of a byte in one thread.
        index = block * size + 2 * tl.arange(0, BLOCKS * size // 2)
        even = tl.load(*locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
        odd = tl.load(*locate(values, strides, batch, line, index + 1, lines, length, VALUES_ALIGN), other=0.0)
        even, odd = tl.reshape(even, (LINES * BLOCKS, size // 2)), tl.reshape(odd, (LINES * BLOCKS, size // 2))
    elif whole_blocks:
        # Two loads put a whole block in one thread, so that its divisions are not done twice. With narrower loads
        # the threads' bytes would interleave, and Triton 3.6 then shuffles them into the wrong places.
        index = block * size + tl.arange(0, BLOCKS * 8) // 8 * size + tl.arange(0, BLOCKS * 8) % 8
        first = tl.load(*locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
        second = tl.load(*locate(values, strides, batch, line, index + 8, lines, length, VALUES_ALIGN), other=0.0)
        first, second = tl.reshape(first, (LINES * BLOCKS, 8)), tl.reshape(second, (LINES * BLOCKS, 8))
    else:
        index = block * size + tl.arange(0, BLOCKS * size)
        x = tl.load(*locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
        if per_byte == 2:
            even, odd = tl.split(tl.reshape(x, (LINES * BLOCKS, size // 2, 2)))

    tensor_scale = None if tensor_scales is None else tl.load(tensor_scales + batch * tensor_scales_batch)
    if whole_blocks:
        codes, scale = _native_nvfp4.quantize(first, second, tensor_scale)
    elif per_byte == 2:
        codes, scale = _quantize_pairs(even, odd, carry, tensor_scale, FORMAT, NATIVE)
    else:
        codes, scale = _quantize_singles(tl.reshape(x, (LINES * BLOCKS, size)), carry, FORMAT, NATIVE)

    index = block * (size // per_byte) + tl.arange(0, BLOCKS * size // per_byte)
    strides = (data_batch, data_line, data_step)
    where, inside = locate(data, strides, batch, line, index, lines, tl.cdiv(length, per_byte), DATA_ALIGN)
    tl.store(where, tl.reshape(codes, (LINES, BLOCKS * size // per_byte)), inside)

    index = block + tl.arange(0, BLOCKS)
    scale = tl.reshape(scale, (LINES, BLOCKS)).to(tl.uint8)
    strides = (scales_batch, scales_line, scales_step)
    where, inside = locate(scales, strides, batch, line, index, lines, tl.cdiv(length, size), SCALES_ALIGN)
    if PLACEMENT is None:
        tl.store(where, scale, inside)
    else:
        offset = batch * scales_batch + swizzled_offset(line[:, None], index[None, :], scales_step, PLACEMENT)
        padded = (line < scales_line)[:, None] & (index < scales_step)[None, :]
        tl.store(scales + offset, tl.where(inside, scale, 0), padded)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def dequantize_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    data: tl.tensor, data_batch: tl.tensor, data_line: tl.tensor, data_step: tl.tensor,
    scales: tl.tensor, scales_batch: tl.tensor, scales_line: tl.tensor, scales_step: tl.tensor,
    tensor_scales: tl.tensor, tensor_scales_batch: tl.tensor,
    lines: tl.tensor, length: tl.tensor, line_tiles: tl.tensor, length_tiles: tl.tensor,
    FORMAT: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, ACROSS: tl.constexpr, NATIVE: tl.constexpr,
    VALUES_ALIGN: tl.constexpr, DATA_ALIGN: tl.constexpr, SCALES_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    size: tl.constexpr = format_fact(FORMAT, "block_size")
    per_byte: tl.constexpr = 8 // element_fact(element_of(FORMAT), "bits")
    batch, line, block = place(line_tiles, length_tiles, LINES, BLOCKS, ACROSS)

    index = block * (size // per_byte) + tl.arange(0, BLOCKS * size // per_byte)
    strides = (data_batch, data_line, data_step)
    codes = tl.load(*locate(data, strides, batch, line, index, lines, tl.cdiv(length, per_byte), DATA_ALIGN))
    index = block + tl.arange(0, BLOCKS)
    strides = (scales_batch, scales_line, scales_step)
    scale = tl.load(*locate(scales, strides, batch, line, index, lines, tl.cdiv(length, size), SCALES_ALIGN))
    tensor_scale = None if tensor_scales is None else tl.load(tensor_scales + batch * tensor_scales_batch)

    dtype: tl.constexpr = values.dtype.element_ty
    rounds_twice: tl.constexpr = NATIVE and tensor_scales is not None and dtype != tl.float32
    if rounds_twice and not ACROSS:
        codes, scale = tl.reshape(codes, (LINES * BLOCKS, size // 2)), tl.reshape(scale, (LINES * BLOCKS, 1))
        x = _native_nvfp4.dequantize(codes, scale, tensor_scale, dtype)
    else:
        codes = tl.reshape(codecs.unpack(codes) if per_byte == 2 else codes, (LINES, BLOCKS, size))
        if rounds_twice:
            exact = codecs.dequantize(codes, scale[:, :, None], FORMAT, tl.float32)
            x = _native.product_to_odd(exact, tensor_scale).to(dtype)
        else:
            x = codecs.dequantize(codes, scale[:, :, None], FORMAT, dtype, tensor_scale)
    index = block * size + tl.arange(0, BLOCKS * size)
    strides = (values_batch, values_line, values_step)
    where, inside = locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN)
    tl.store(where, tl.reshape(x, (LINES, BLOCKS * size)), inside)


@triton.jit(do_not_specialize=UNSPECIALIZED)
def finite_amax_kernel(
    values: tl.tensor, values_batch: tl.tensor, values_line: tl.tensor, values_step: tl.tensor,
    amax: tl.tensor, lines: tl.tensor, length: tl.tensor, line_tiles: tl.tensor, length_tiles: tl.tensor,
    SIZE: tl.constexpr, LINES: tl.constexpr, BLOCKS: tl.constexpr, ACROSS: tl.constexpr, VALUES_ALIGN: tl.constexpr,
) -> None:  # fmt: skip
    """Raise the float32 bits at `amax` to this tile's largest finite magnitude."""
    batch, line, block = place(line_tiles, length_tiles, LINES, BLOCKS, ACROSS)
    index = block * SIZE + tl.arange(0, BLOCKS * SIZE)
    strides = (values_batch, values_line, values_step)
    x = tl.load(*locate(values, strides, batch, line, index, lines, length, VALUES_ALIGN), other=0.0)
    magnitudes = codecs._magnitude_bits(x)
    tl.atomic_max(amax, tl.max(tl.where(magnitudes < codecs._INF, magnitudes, 0)), sem="relaxed")


@triton.jit
def tensor_scale_kernel(amax: tl.tensor) -> None:
    """Replace the bits of a tensor's amax by those of its nvfp4 tensor scale, which is never zero."""
    bits = tl.load(amax)
    quotient = tl.div_rn(bits.to(tl.float32, bitcast=True), 6.0 * 448.0).to(tl.int32, bitcast=True)
    tl.store(amax, tl.where(bits == 0, 0x3F800000, tl.maximum(quotient, 1)))
