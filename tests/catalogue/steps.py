"""Sound steps in plain torch, from which the catalogue's subjects are put together. Nothing here uses mxref."""

import itertools

import torch
from torch.nn.functional import pad

# exponent bits, mantissa bits, the code of the largest finite value
ELEMENTS = {"e2m1": (2, 1, 7), "e2m3": (2, 3, 31), "e3m2": (3, 2, 31), "e4m3": (4, 3, 126), "e5m2": (5, 2, 123)}
EMAX = {"e2m1": 2, "e2m3": 2, "e3m2": 4, "e4m3": 8, "e5m2": 15}


def pow2(exponent):
    return ((exponent.long() + 1023) << 52).view(torch.float64)


def exponent_of(x):
    return (x.double().view(torch.int64) >> 52 & 0x7FF) - 1023


def half_away(x):
    return torch.floor(x + 0.5)


def encode(x, element, round=torch.round):
    """Saturating. NaN becomes code 0x7F, which only FP8 has."""
    e, m, top = ELEMENTS[element]
    least = 2 - 2 ** (e - 1)
    size = x.double().abs().nan_to_num(0).clamp(max=2.0**20)
    exponent = exponent_of(size).clamp(min=least)
    code = ((exponent - least << m) + round(size * pow2(m - exponent)).long()).clamp(max=top)
    return (code.masked_fill(x.isnan(), 2 ** (e + m) - 1) | x.signbit().long() << e + m).to(torch.uint8)


def _values(element):
    e, m, top = ELEMENTS[element]
    code = torch.arange(2 ** (e + m))
    field, fraction = code >> m, code % 2**m
    size = torch.where(field > 0, fraction + 2**m, fraction) * pow2(field.clamp(min=1) - (2 ** (e - 1) - 1) - m)
    size[top + 1 :] = torch.nan
    if element == "e5m2":
        size[top + 1] = torch.inf
    return torch.cat([size, -size])


VALUES = {element: _values(element) for element in ELEMENTS}


def decode(codes, element):
    return VALUES[element].to(codes.device)[codes.long()]


def pack(codes):
    return codes[..., 0::2] | codes[..., 1::2] << 4


def unpack(data):
    return torch.stack([data & 15, data >> 4], -1).flatten(-2)


def blocks(x, size=32):
    return x.unflatten(-1, (x.shape[-1] // size, size))


def amax(x):
    return x.abs().amax(-1)


def scale_byte(largest, element, threshold=2.0):
    """One more than the floor rule where the significand reaches `threshold`."""
    exponent = exponent_of(largest)
    bump = largest.double() * pow2(-exponent.clamp(-200, 200)) >= threshold
    byte = (exponent - EMAX[element] + bump + 127).clamp(0, 254)
    return byte.masked_fill(~largest.isfinite(), 255).to(torch.uint8)


def scale_value(scales):
    return pow2(scales.long() - 127).masked_fill(scales == 255, torch.nan)


def quantize(x, element, scales=None, threshold=2.0, encode=encode):
    """With `scales`, the elements are divided by those bytes."""
    if scales is None:
        scales = scale_byte(amax(blocks(x)), element, threshold)
    codes = encode(blocks(x.double()) / scale_value(scales)[..., None], element).flatten(-2)
    return pack(codes) if element == "e2m1" else codes, scales


def apply(values, factors, size=32):
    return (blocks(values, size) * factors[..., None]).flatten(-2)


def elements(data, element):
    return decode(unpack(data) if element == "e2m1" else data, element)


def dequantize(data, scales, element):
    """Exact, in float64."""
    return apply(elements(data, element), scale_value(scales))


def nvfp4_scales(x, tensor_scale):
    """In ModelOpt's order of float32 steps."""
    largest = amax(blocks(x.float(), 16))
    scales = encode(largest / (6 * tensor_scale), "e4m3")
    return scales.masked_fill(largest == 0, 0x38)


def nvfp4_quantize(x, tensor_scale, divide=torch.div):
    scales = nvfp4_scales(x, tensor_scale)
    step = decode(scales, "e4m3").float() * tensor_scale
    return pack(encode(divide(blocks(x.float(), 16), step[..., None]).nan_to_num(0), "e2m1").flatten(-2)), scales


def nvfp4_blocks(data, scales):
    """Elements times block scales, without the tensor scale."""
    return apply(elements(data, "e2m1"), decode(scales, "e4m3"), 16)


def pad_to(data, rows, columns, value=0):
    return pad(data, (0, -data.shape[-1] % columns, 0, -data.shape[-2] % rows), value=value)


def blackwell_tiles(padded):
    """Axes: row tile, row / 32, row % 32, column tile, column % 4."""
    return padded.reshape(padded.shape[0] // 128, 4, 32, padded.shape[1] // 4, 4)


def blackwell(padded):
    return blackwell_tiles(padded).permute(0, 3, 2, 1, 4).flatten()


def matmul(a, b):
    return (a.double() @ b.double().T).float()


def k_tiles(a, b, size):
    return [(a[:, k : k + size], b[:, k : k + size]) for k in range(0, a.shape[1], size)]


def groups(offsets):
    return [slice(start, stop) for start, stop in itertools.pairwise(offsets.tolist())]


def grouped(a, weights, rows):
    out = torch.zeros(a.shape[0], weights.shape[1], device=a.device)
    for weight, group in zip(weights, rows, strict=False):
        out[group] = matmul(a[group], weight)
    return out


def as_if_contiguous(x):
    """What a kernel sees when it is handed the pointer without the strides."""
    room = x.untyped_storage().nbytes() // x.element_size() - x.storage_offset()
    flat = x.as_strided((min(x.numel(), room),), (1,))
    return pad(flat, (0, x.numel() - flat.numel())).view(x.shape)


def with_31_bit_offsets(x):
    """What a kernel sees when row times stride loses its top bit. It stays inside the view's memory."""
    if (len(x) - 1) * x.stride(0) < 2**31:
        return x
    starts = [row * x.stride(0) % 2**31 for row in range(len(x))]
    return torch.stack([x.as_strided(x.shape[1:], x.stride()[1:], x.storage_offset() + start) for start in starts])


def truncate_to_bfloat16(x):
    return (x.float().view(torch.int32) & -0x10000).view(torch.float32).bfloat16()


def fp8(data):
    return data.view(torch.float8_e4m3fn).float()


def spread(per_block, like, height, length):
    """A scale or a zero point for each element, in float32."""
    return per_block.float().repeat_interleave(height, 0).repeat_interleave(length, 1)[: len(like), : like.shape[1]]


def nibbles(codes):
    """Each eight codes as an int32, the first lowest."""
    return pack(codes).contiguous().view(torch.int32)


def reduced(x, height, length):
    """The largest value of each tile, or 0, in float32."""
    return (
        pad_to(x.float(), height, length)
        .unflatten(1, (-1, length))
        .unflatten(0, (-1, height))
        .amax((1, 3))
        .clamp(min=0)
    )


def to_fp8(x):
    return x.clamp(-448, 448).to(torch.float8_e4m3fn)


def asymmetric(x):
    """uint4 in groups of 128, with float16 scales and zero points."""
    below = reduced(-x, 1, 128)
    scales = ((reduced(x, 1, 128) + below) / 15).clamp(min=2**-14).half()
    zero_points = (below / scales).nan_to_num(0).round().clamp(0, 15)
    codes = (x / spread(scales, x, 1, 128)).nan_to_num(0).round() + spread(zero_points, x, 1, 128)
    return pack(codes.clamp(0, 15).to(torch.uint8)), scales, zero_points.to(torch.uint8)


def drawing(bits):
    """An encoder that adds so many random bits below the last place, and truncates."""
    return lambda x, element: encode(x, element, lambda v: (v + torch.randint_like(v, 2**bits) / 2**bits).floor())
