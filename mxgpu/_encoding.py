"""From a tile's values to its codes, by the fastest conversion that the target, the dtype and the format allow."""

import triton
import triton.language as tl

from mxgpu import _native, _native_mxfp4, _native_nvfp4, codecs
from mxgpu._describe import element_fact, element_of, format_fact, scale_fact


@triton.jit
def amax_bits(parts: tl.tuple, NATIVE: tl.constexpr) -> tl.tensor:
    """Along the last axis of one or two tensors."""
    if NATIVE and parts[0].dtype != tl.float32:
        return _native.amax_bits(parts[0] if len(parts) == 1 else _native.larger_magnitude(parts[0], parts[1]))
    elif len(parts) == 1:
        return codecs._amax_bits(parts[0])
    else:
        magnitudes = tl.maximum(codecs._magnitude_bits(parts[0]), codecs._magnitude_bits(parts[1]))
        return tl.max(magnitudes, axis=-1, keep_dims=True)


@triton.jit
def encode_pairs(
    even: tl.tensor, odd: tl.tensor, scales: tl.tensor, factor: tl.tensor,
    FORMAT: tl.constexpr, ORDER: tl.constexpr, NATIVE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The even and odd elements as packed e2m1 bytes."""
    if NATIVE and FORMAT == "mxfp4":
        return _native_mxfp4.quantize(even, odd, scales)
    elif NATIVE and ORDER != "torchao":
        return _native.quantize_nvfp4(even, odd, scales, codecs._divisor(scales, FORMAT, factor, ORDER))
    else:
        low = codecs._encode_scaled(even, scales, FORMAT, factor, ORDER)
        return low | (codecs._encode_scaled(odd, scales, FORMAT, factor, ORDER) << 4)


@triton.jit
def encode_singles(
    x: tl.tensor, scales: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr, NATIVE: tl.constexpr
) -> tl.tensor:
    element: tl.constexpr = element_of(FORMAT)
    if NATIVE and element_fact(element, "nonfinite") != "none":
        if format_fact(FORMAT, "scaling") == "float" and ORDER != "torchao":
            quotient = _native.divide_for_e4m3(x, scales.to(tl.float32, bitcast=True))
        else:
            quotient = codecs._divide(_native.widen(x), scales, FORMAT, 1.0, ORDER)
        return _native.encode_fp8(quotient, scales == scale_fact(FORMAT, "nan_code"), element)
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
def quantize_eights(
    parts: tl.tuple, amax: tl.tensor, carry: tl.tensor, factor: tl.tensor, FORMAT: tl.constexpr, ORDER: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The first and the second eight of every 16 elements as bytes, and their scales."""
    two_level: tl.constexpr = format_fact(FORMAT, "has_tensor_scale")
    if two_level and ORDER == "modelopt":
        scales = _native_nvfp4.scales_for(amax, factor)
        divisor = _native_nvfp4.scale_values(scales) * factor
    else:
        scales = codecs._scales_for(amax, FORMAT, carry, factor, ORDER)
        divisor = codecs._divisor(scales, FORMAT, factor, ORDER)
    if two_level and ORDER != "torchao":
        codes = _native.from_words(_native.from_words(_native_nvfp4.quantize(parts[0], parts[1], scales, divisor)))
    elif FORMAT == "mxfp4":
        words = _native.interleaved(*[_native_mxfp4.quantize_eights(part, scales) for part in parts])
        codes = _native.from_words(_native.from_words(words))
    else:
        both = tl.join(*[_encode(part, scales, factor, FORMAT, ORDER) for part in parts])
        eight: tl.constexpr = 4 if element_fact(element_of(FORMAT), "bits") == 4 else 8
        codes = tl.permute(tl.reshape(both, (both.numel // (2 * eight), eight, 2)), (0, 2, 1))
    return codes, scales
