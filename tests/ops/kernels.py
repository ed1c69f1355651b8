"""Casts in NumPy whose steps can be replaced one by one. They share nothing with the checkers' models."""

import ml_dtypes
import numpy as np

import mxref

BF16, F16, F32 = ml_dtypes.bfloat16, np.float16, np.float32


def same(value, *_):
    return value


def via(dtype):
    return lambda value, *_: value.astype(F32).astype(dtype).astype(value.dtype)


def top_bits(x, dropped):
    return (x.astype(F32).view(np.uint32) >> dropped << dropped).view(F32)


def blocks_of(x, size, fill=0):
    return np.pad(x, ((0, 0), (0, -x.shape[1] % size)), constant_values=fill).reshape(len(x), -1, size)


def rounding(mode):
    return lambda q, element: mxref.encode(q, element, rounding=mode)


def only(where, mode):
    """Round in another mode where `where(quotients)` holds. They are (rows, blocks, lanes)."""
    return lambda q, element: np.where(where(q), rounding(mode)(q, element), mxref.encode(q, element))


def exponent_of(amax):
    return np.frexp(amax)[1] - 1


def quantizer(
    format, *, load=same, fill=0, amax=None, threshold=2.0, exponent=None, byte=None, divisor=same, quotient=same,
    encode=mxref.encode, codes=same, stored=same,
):  # fmt: skip
    kind = mxref.get_format(format)

    def quantize(x):
        blocks = blocks_of(load(x).astype(np.float64), 32, fill)
        largest = amax(blocks) if amax else np.abs(blocks).max(-1)
        limit = threshold(x, largest) if callable(threshold) else threshold
        unbiased = (
            exponent(largest) if exponent else exponent_of(largest) - kind.emax + (2 * np.frexp(largest)[0] >= limit)
        )
        biased = np.where(largest == 0, 0, unbiased + 127)
        scales = np.where(np.isfinite(largest), np.clip(biased, 0, 254), 255)
        scales = (byte(scales, largest, biased) if byte else scales).astype(np.int64)
        q = quotient(blocks / divisor(2.0 ** (scales - 127), scales)[..., None], blocks) / 2.0**kind.element_exponent
        q = np.where(np.isnan(q) | (scales == 255)[..., None], 0, q)
        made = codes(encode(q, kind.element)).reshape(len(x), -1)[:, : x.shape[1]]
        return mxref.pack(made, "e2m1") if kind.element.bits == 4 else made, stored(scales).astype(np.uint8)

    return quantize


def keeping_nan(amax=same, others=same):
    """An mxfp8 quantizer that keeps a NaN in its element. `amax` and `others` change such a block."""

    def quantize(x):
        blocks = blocks_of(x.astype(F32), 32)
        is_nan, has_nan = np.isnan(blocks), np.isnan(blocks).any(-1, keepdims=True)
        largest = np.abs(np.where(is_nan, 0, blocks)).max(-1, keepdims=True)
        scales = mxref.quantize(np.where(has_nan, amax(largest), largest), "mxfp8").scales
        quotients = blocks / mxref.decode(scales, "e8m0")
        return mxref.encode(np.where(has_nan, others(quotients), quotients), "e4m3").reshape(x.shape), scales[..., 0]

    return quantize


def nvfp4_quantizer(
    *, factor=same, wanted=lambda a, g: a / (6 * g), scale=mxref.encode, element=lambda x, s, g, w: x / (s * g)
):
    def quantize(x, tensor_scale):
        blocks, g = blocks_of(x.astype(F32), 16), factor(tensor_scale)
        largest = np.abs(blocks).max(-1, keepdims=True)
        exact = np.where(largest == 0, F32(1), wanted(largest, g))
        scales = np.where(np.isfinite(largest), scale(exact, "e4m3"), np.uint8(0x7F))
        q = np.nan_to_num(element(blocks, mxref.decode(scales, "e4m3"), g, exact))
        return mxref.pack(mxref.encode(q, "e2m1").reshape(len(x), -1), "e2m1"), scales[..., 0]

    return quantize


def dequantizer(
    format, *, codes=same, element=same, scale_bytes=same, scale=same, times=None, product=same, result=same
):
    kind = mxref.get_format(format)

    def dequantize(data, scales, dtype, tensor_scale=1.0):
        plain = mxref.unpack(data, "e2m1") if kind.element.bits == 4 else data
        read, chosen = codes(blocks_of(plain, kind.block_size)), scale_bytes(scales)[..., None]
        e = element(mxref.decode(read, kind.element).astype(np.float64) * 2.0**kind.element_exponent, read)
        s = scale(mxref.decode(chosen, kind.scale).astype(np.float64), chosen)
        exact = product(times(e, s, tensor_scale) if times else e * s * float(tensor_scale), dtype)
        return result(mxref.round_to(exact, dtype).reshape(len(data), -1)[:, : plain.shape[1]])

    return dequantize


def changed(array, where, value):
    array = np.array(array)
    array[where] = value
    return array
