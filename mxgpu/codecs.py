"""Device functions that convert elements and blocks in registers, for use inside any Triton kernel.

They use integer and float32 operations alone, so they give the same bits on every GPU and under the interpreter,
whose own bfloat16 and FP8 casts are wrong.
"""

import triton
import triton.language as tl

from mxgpu._describe import carry_of, element_fact, element_of, format_fact, scale_fact

__all__ = ["decode", "decode_scale", "dequantize", "encode", "narrow", "pack", "quantize", "unpack", "widen"]

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
# Triton 3.6 cannot compile a default that is a plain string.
_FLOOR = tl.constexpr("floor")
_INF = tl.constexpr(0x7F800000)
_NAN = tl.constexpr(0x7FC00000)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """float32, float16 or bfloat16 as float32."""
    if x.dtype == tl.bfloat16:
        return (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """float32 rounded to nearest even in float32, float16 or bfloat16."""
    if _INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.int32, bitcast=True)
        rounded = tl.where((bits & 0x7FFFFFFF) > _INF, _NAN, bits + 0x7FFF + ((bits >> 16) & 1))
        return (rounded >> 16).to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def pack(codes: tl.tensor) -> tl.tensor:
    """(rows, 2n) 4-bit codes as (rows, n) bytes, the even index in the low nibble."""
    even, odd = tl.split(tl.reshape(codes, (codes.shape[0], codes.shape[1] // 2, 2)))
    return even | (odd << 4)


@triton.jit
def unpack(data: tl.tensor) -> tl.tensor:
    """(rows, n) bytes as (rows, 2n) 4-bit codes."""
    return tl.reshape(tl.join(data & 15, data >> 4), (data.shape[0], 2 * data.shape[1]))


@triton.jit
def _encode_number(x: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """Adding a large power of two makes float32 do the rounding, and leaves the significand in the low bits."""
    bits: tl.constexpr = element_fact(element, "bits")
    largest: tl.constexpr = element_fact(element, "max")
    if element_fact(element, "is_integer"):
        least: tl.constexpr = -largest - 1 if element_fact(element, "signed") else 0.0
        code = (tl.minimum(tl.maximum(x, least), largest) + 12582912.0).to(tl.int32, bitcast=True) & (2**bits - 1)
    else:
        dropped: tl.constexpr = 23 - element_fact(element, "mantissa_bits")
        least_normal: tl.constexpr = (127 + element_fact(element, "emin")) << 23
        magnitude = tl.minimum(tl.abs(x), largest)
        binade = tl.maximum(magnitude.to(tl.int32, bitcast=True) & _INF, least_normal)
        rounded = magnitude + binade.to(tl.float32, bitcast=True) * 2.0**dropped
        code = rounded.to(tl.int32, bitcast=True) + (binade >> dropped) - (least_normal >> dropped)
        code |= (x.to(tl.int32, bitcast=True) >> (32 - bits)) & (1 << (bits - 1))
    return code.to(tl.uint8)


@triton.jit
def encode(x: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """The uint8 codes nearest to `x`, ties to even, saturating. NaN gives the NaN code, or 0 where there is none."""
    tl.static_assert(element_fact(element, "has_zero"), "element: a scale rule chooses e8m0 bytes; see quantize")
    x = widen(x)
    nan: tl.constexpr = 0 if element_fact(element, "nonfinite") == "none" else element_fact(element, "nan_code")
    return tl.where(x == x, _encode_number(x, element), nan).to(tl.uint8)


@triton.jit
def decode(codes: tl.tensor, element: tl.constexpr) -> tl.tensor:
    """uint8 codes as float32."""
    bits: tl.constexpr = element_fact(element, "bits")
    if not element_fact(element, "has_zero"):
        return decode_scale(codes)
    elif element_fact(element, "nonfinite") == "ieee":
        return (codes.to(tl.uint16) << 8).to(tl.float16, bitcast=True).to(tl.float32)
    elif not element_fact(element, "signed"):
        return (codes & (2**bits - 1)).to(tl.float32)
    else:
        topmost = codes.to(tl.int32) << (32 - bits)
        if element_fact(element, "is_integer"):
            value = (topmost >> (32 - bits)).to(tl.float32)
        else:
            # With the fields at the bottom of float32's own, subnormals line up too, and only the bias differs.
            gap: tl.constexpr = 8 - element_fact(element, "exponent_bits")
            fields = (topmost >> gap) & ~((2**gap - 1) << (31 - gap))
            value = fields.to(tl.float32, bitcast=True) * 2.0 ** (127 - element_fact(element, "bias"))
            if element_fact(element, "nonfinite") == "nan":
                value = tl.where(tl.abs(value) > element_fact(element, "max"), float("nan"), value)
        return value


@triton.jit
def decode_scale(scales: tl.tensor) -> tl.tensor:
    """e8m0 bytes as float32: byte 0 is 2^-127 and byte 255 is NaN."""
    byte = scales.to(tl.int32)
    return tl.where(byte == 255, _NAN, tl.maximum(byte << 23, 1 << 22)).to(tl.float32, bitcast=True)


@triton.jit
def _magnitude_bits(x: tl.tensor) -> tl.tensor:
    """Ordered like the magnitudes, with NaN on top: `tl.max` of floats would drop it."""
    return widen(x).to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _amax_bits(x: tl.tensor) -> tl.tensor:
    """The largest `_magnitude_bits` along the last axis, which stays."""
    return tl.max(_magnitude_bits(x), axis=-1, keep_dims=True)


@triton.jit
def _scales_for(
    amax: tl.tensor, format: tl.constexpr, carry: tl.tensor, factor: tl.tensor, order: tl.constexpr
) -> tl.tensor:
    """The bits of the scales as int32, from `_amax_bits`.

    `factor` is the tensor's divisor in the order of compressed-tensors, and its scale in the others.
    """
    if format_fact(format, "scaling") == "power_of_two":
        emax: tl.constexpr = format_fact(format, "emax")
        exponent = amax
        if emax == 0:
            # Only here can a subnormal amax reach byte 1, so it needs its leading one removed.
            exponent = tl.where(amax < (1 << 23), tl.maximum(2 * amax - (1 << 23), 0), amax)
        scales = tl.minimum(tl.maximum(((exponent + carry) >> 23) - emax, 0), 254)
    else:
        span, top = amax.to(tl.float32, bitcast=True), format_fact(format, "max")
        is_wide: tl.constexpr = scale_fact(format, "bits") == 32
        if order == "modelopt":
            wanted = tl.where(amax == 0, 1.0, tl.div_rn(span, top * factor))
        elif order == "torchao":
            wanted = tl.maximum(tl.div_rn(tl.div_rn(span, top), factor), 2.0 ** scale_fact(format, "emin"))
        else:
            wanted = factor * tl.div_rn(span, top)
            rounds_to_zero = wanted <= (0.0 if is_wide else scale_fact(format, "least") / 2)
            wanted = tl.where(rounds_to_zero, 2.0 ** -scale_fact(format, "mantissa_bits"), wanted)
        scales = wanted.to(tl.int32, bitcast=True) if is_wide else _encode_number(wanted, "e4m3").to(tl.int32)
    return tl.where(amax < _INF, scales, scale_fact(format, "nan_code"))


@triton.jit
def _as_stored(scales: tl.tensor, format: tl.constexpr) -> tl.tensor:
    return scales.to(tl.float32, bitcast=True) if scale_fact(format, "bits") == 32 else scales.to(tl.uint8)


@triton.jit
def _divisor(scales: tl.tensor, format: tl.constexpr, factor: tl.tensor, order: tl.constexpr) -> tl.tensor:
    """For scales that are no powers of two. torchao's order applies the factor apart from this."""
    value = scales.to(tl.float32, bitcast=True) if scale_fact(format, "bits") == 32 else decode(scales, "e4m3")
    if order == "modelopt":
        value *= factor
    elif order == "compressed_tensors":
        value = tl.div_rn(value, factor)
    return value


@triton.jit
def _divide(x: tl.tensor, scales: tl.tensor, format: tl.constexpr, factor: tl.tensor, order: tl.constexpr) -> tl.tensor:
    """What `_encode_number` is to round. Under e8m0 it is exact, but for quotients far below the least element."""
    wide = widen(x)
    if format_fact(format, "scaling") == "power_of_two":
        quotient = wide * tl.maximum((254 - scales) << 23, 1 << 22).to(tl.float32, bitcast=True)
        if format_fact(format, "element_exponent") != 0:
            quotient *= 2.0 ** -format_fact(format, "element_exponent")
    else:
        divisor = _divisor(scales, format, factor, order)
        if order == "torchao":
            # Zeros stay zeros under a multiplier that overflowed, and all else saturates.
            multiplier = tl.div_rn(tl.div_rn(1.0, factor), divisor)
            overflowed = multiplier == float("inf")
            quotient = wide * tl.where(overflowed, 2.0**127, multiplier) * tl.where(overflowed, 2.0**127, 1.0)
        else:
            # A divisor that underflowed leaves zeros with their signs.
            quotient = tl.div_rn(wide, tl.where(divisor == 0, float("inf"), divisor))
    return quotient


@triton.jit
def _encode_scaled(
    x: tl.tensor, scales: tl.tensor, format: tl.constexpr, factor: tl.tensor, order: tl.constexpr
) -> tl.tensor:
    quotient = _divide(x, scales, format, factor, order)
    if format_fact(format, "element_exponent") != 0:
        quotient = tl.maximum(quotient, -element_fact(element_of(format), "max"))
    return _encode_number(tl.where(scales == scale_fact(format, "nan_code"), 0.0, quotient), element_of(format))


@triton.jit
def quantize(
    x: tl.tensor, format: tl.constexpr, scale_rule: tl.constexpr = _FLOOR, tensor_scale: tl.tensor = 1.0
) -> tuple[tl.tensor, tl.tensor]:
    """(blocks, block size) values as uint8 codes of that shape, and (blocks,) scales: uint8, or else float32."""
    tl.static_assert(x.shape[1] == format_fact(format, "block_size"), "x: expected one block in each row")
    tl.static_assert(format_fact(format, "block_rows") == 1, "format: expected blocks of one row")
    scales = _scales_for(_amax_bits(x), format, carry_of(format, scale_rule), tensor_scale, "modelopt")
    codes = _encode_scaled(x, scales, format, tensor_scale, "modelopt")
    return codes, _as_stored(tl.reshape(scales, (x.shape[0],)), format)


@triton.jit
def dequantize(
    codes: tl.tensor, scales: tl.tensor, format: tl.constexpr, dtype: tl.constexpr, tensor_scale: tl.tensor = None
) -> tl.tensor:
    """Codes times the scales that broadcast against them, rounded once to `dtype`."""
    value = decode(codes, element_of(format))
    if format_fact(format, "element_exponent") != 0:
        value *= 2.0 ** format_fact(format, "element_exponent")
    if format_fact(format, "scaling") == "float":
        return _scaled_once(value, scales, dtype)
    else:
        value *= decode(scales, scale_fact(format, "name"))
        return narrow(value, dtype) if tensor_scale is None else _scaled_once(value, tensor_scale, dtype)


@triton.jit
def _scaled_once(value: tl.tensor, scale: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """The product of two float32, rounded once to `dtype`."""
    if dtype == tl.float32:
        return value * scale
    else:
        # Rounding the exact product to odd at 13 bits makes the trip through float32 harmless.
        below: tl.constexpr = 2**40 - 1
        exact = (value.to(tl.float64) * tl.cast(scale, tl.float64)).to(tl.int64, bitcast=True)
        return narrow(((exact | ((exact & below) + below)) & ~below).to(tl.float64, bitcast=True).to(tl.float32), dtype)
