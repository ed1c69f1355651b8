"""From a tile's values to its codes, by the fastest conversion that the target, the dtype and the format allow."""

import triton
import triton.language as tl

from mxgpu import _native, _native_bytes, _native_mxfp4, _native_nvfp4, codecs
from mxgpu._describe import element_fact, element_of, format_fact, scale_fact


@triton.jit
def amax_bits(parts: tl.tuple, NATIVE: tl.constexpr) -> tl.tensor:
    """Along the last axis of all the tensors."""
    if NATIVE and parts[0].dtype != tl.float32:
        largest = parts[0]
        for part in tl.static_range(1, len(parts)):
            largest = _native.larger_magnitude(largest, parts[part])
        return _native.amax_bits(largest)
    else:
        largest = codecs._magnitude_bits(parts[0])
        for part in tl.static_range(1, len(parts)):
            largest = tl.maximum(largest, codecs._magnitude_bits(parts[part]))
        return tl.max(largest, axis=-1, keep_dims=True)


@triton.jit
def scales_for(
    amax: tl.tensor, carry: tl.tensor, factor: tl.tensor,
    FORMAT: tl.constexpr, ORDER: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    if NATIVE and format_fact(FORMAT, "has_tensor_scale") and ORDER == "modelopt":
        return _native_nvfp4.scales_for(amax, factor)
    else:
        return codecs._scales_for(amax, FORMAT, carry, factor, ORDER)


@triton.jit
def _nvfp4_divisor(scales: tl.tensor, factor: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    if ORDER == "modelopt":
        return _native_nvfp4.scale_values(scales) * factor
    else:
        return codecs._divisor(scales, FORMAT, factor, ORDER)


@triton.jit
def encode_pairs(
    even: tl.tensor, odd: tl.tensor, scales: tl.tensor, factor: tl.tensor,
    FORMAT: tl.constexpr, ORDER: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The even and odd elements as packed e2m1 bytes."""
    if NATIVE and FORMAT == "mxfp4":
        return _native_mxfp4.quantize(even, odd, scales)
    elif NATIVE and ORDER == "torchao":
        # Its products are coded as mxfp4's elements are under a scale of 1.
        even, odd = [codecs._divide(_native.widen(half), scales, FORMAT, factor, ORDER) for half in (even, odd)]
        return _native_mxfp4.quantize(even, odd, tl.where(scales == 0x7F, 255, 127))
    elif NATIVE:
        return _native.quantize_nvfp4(even, odd, scales, _nvfp4_divisor(scales, factor, FORMAT, ORDER))
    else:
        low = codecs._encode_scaled(even, scales, FORMAT, factor, ORDER)
        return low | (codecs._encode_scaled(odd, scales, FORMAT, factor, ORDER) << 4)


@triton.jit
def encode_singles(
    x: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    if NATIVE:
        if format_fact(FORMAT, "scaling") == "float" and ORDER != "torchao":
            quotient = _native.divide_for_e4m3(x, scales.to(tl.float32, bitcast=True))
        else:
            quotient = codecs._divide(_native.widen(x), scales, FORMAT, 1.0, ORDER)
        return _native_bytes.encode(quotient, scales == scale_fact(FORMAT, "nan_code"), element_of(FORMAT))
    else:
        return codecs._encode_scaled(x, scales, FORMAT, 1.0, ORDER)


@triton.jit
def _encode(x: tl.tensor, scales: tl.tensor, factor: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr) -> tl.tensor:
    """Neighbouring elements as bytes."""
    if element_fact(element_of(FORMAT), "bits") == 4:
        even, odd = _native.halves(x)
        return encode_pairs(even, odd, scales, factor, FORMAT, ORDER, True)
    else:
        return encode_singles(x, scales, FORMAT, ORDER, True)


@triton.jit
def encode_eights(
    parts: tl.tuple, scales: tl.tensor, factor: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr
) -> tl.tensor:
    """The first and the second eight of every 16 elements as bytes."""
    if format_fact(FORMAT, "has_tensor_scale") and ORDER != "torchao":
        words = _native_nvfp4.quantize(parts[0], parts[1], scales, _nvfp4_divisor(scales, factor, FORMAT, ORDER))
        return _native.from_words(_native.from_words(words))
    elif FORMAT == "mxfp4":
        words = _native.interleaved(*[_native_mxfp4.quantize_eights(part, scales) for part in parts])
        return _native.from_words(_native.from_words(words))
    else:
        first, second = [_encode(part, scales, factor, FORMAT, ORDER) for part in parts]
        return _native.side_by_side(first, second, 4 if element_fact(element_of(FORMAT), "bits") == 4 else 8)
