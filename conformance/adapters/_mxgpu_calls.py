"""Calls of mxgpu's casts and swizzles that between them make it choose every kernel and configuration."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import product

import torch

import mxgpu
import mxref
from conformance._compile.records import Demands
from conformance.adapters import _mxgpu_codecs
from conformance.adapters._mxgpu_hopper import read_swizzled
from mxgpu._arguments import ROW_FP8, SPELLED

FLOATS = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_SIZE = 4096
# What a row's stride is a multiple of, in elements. 0 stands for a contiguous tensor.
_MULTIPLES = (0, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Call:
    """`prepare` makes the operands and returns the call; only the launches of the call itself are compiled."""

    label: str
    prepare: Callable[[], Callable[[], object]]
    demands: Demands
    in_default_set: bool = False


def empty(*shape: int, dtype: torch.dtype = torch.uint8) -> torch.Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")


def with_stride(tensor: torch.Tensor, multiple: int) -> torch.Tensor:
    """A view of the same shape whose row stride is a multiple of `multiple`, and of no larger power of two."""
    if not multiple:
        return tensor
    return empty(*tensor.shape[:-1], tensor.shape[-1] + multiple, dtype=tensor.dtype)[..., : tensor.shape[-1]]


def _bits(multiple: int, dtype: torch.dtype = torch.uint8) -> int:
    return min(128, 8 * dtype.itemsize * (multiple or 16))


def loads(bits: int) -> Demands:
    """For a call whose main input allows accesses of this width and no more."""
    return Demands(load_bits=bits, load_alignment=bits)


def stores(bits: int) -> Demands:
    return Demands(store_bits=bits, store_alignment=bits)


def _place(axis: int, multiple: int) -> str:
    return f"axis {axis}" + f", stride a multiple of {multiple}" * bool(multiple)


def _quantize(x: torch.Tensor, format: str, axis: int, scale_layout: str | None = None) -> Callable[[], object]:
    return partial(mxgpu.quantize, x, format, axis, scale_layout=scale_layout)


def _dequantize(x: torch.Tensor, format: str, axis: int, multiple: int) -> Callable[[], object]:
    mx = mxgpu.quantize(x, format, axis)
    mx = mxgpu.MXTensor(
        with_stride(mx.data, multiple), mx.scales, format, axis=axis, shape=x.shape, tensor_scale=mx.tensor_scale
    )
    return partial(mxgpu.dequantize, mx, x.dtype)


_DEFAULT_CASTS = {
    ("mxfp4", "bf16", -1, 0), ("mxfp8_e4m3", "fp32", -1, 0), ("nvfp4", "fp16", -1, 0),
    ("mxfp8_e5m2", "bf16", -2, 0), ("mxfp6_e2m3", "bf16", -1, 2), ("mxint8", "fp16", -1, 1),
}  # fmt: skip
_DEFAULT_SPELLED = {f"quantize {ROW_FP8}, bf16, axis -1", "dequantize e4m3:1x128:float32, bf16, axis -1"}
_DEFAULT_FUSED = {
    "add_rms_norm_quantize e4m3:128x128:float32, bf16, K 4096", "add_rms_norm_quantize nvfp4, bf16, K 2880",
    "silu_mul_quantize mxfp4, fp16, K 4096",
}  # fmt: skip


def casts() -> Iterator[Call]:
    scale_layouts = [name for name, layout in mxref.LAYOUTS.items() if layout.holds == "scales"]
    for format, (name, dtype), axis in product(mxref.FORMATS, FLOATS.items(), (-1, -2)):
        x = empty(_SIZE, _SIZE, dtype=dtype)
        for multiple in _MULTIPLES:
            label = f"{format}, {name}, {_place(axis, multiple)}"
            default = (format, name, axis, multiple) in _DEFAULT_CASTS
            quantize = partial(_quantize, with_stride(x, multiple), format, axis)
            yield Call(f"quantize {label}", quantize, loads(_bits(multiple, dtype)), default)
            dequantize = partial(_dequantize, x, format, axis, multiple)
            yield Call(f"dequantize {label}", dequantize, loads(_bits(multiple)), default)
        label = f"{format}, {name}, axis {axis}"
        odd = empty(_SIZE + 1, _SIZE + 1, dtype=dtype)
        yield Call(f"quantize {label}, odd sizes", partial(_quantize, odd, format, axis), Demands(8, 8))
        yield Call(f"dequantize {label}, odd sizes", partial(_dequantize, odd, format, axis, 0), Demands(8, 8))
        for layout in scale_layouts:
            default = (format, name, axis, layout) == ("mxfp8_e4m3", "bf16", -1, "blackwell_scale")
            yield Call(f"quantize {label}, {layout}", partial(_quantize, x, format, axis, layout), Demands(), default)
    for format, (name, dtype), axis in product(SPELLED, FLOATS.items(), (-1, -2)):
        x, label = empty(_SIZE, _SIZE, dtype=dtype), f"{format}, {name}, axis {axis}"
        for verb, prepare in (
            ("quantize", partial(_quantize, x, format, axis)),
            ("dequantize", partial(_dequantize, x, format, axis, 0)),
        ):
            yield Call(f"{verb} {label}", prepare, loads(128), f"{verb} {label}" in _DEFAULT_SPELLED)
    for format, order in product(("nvfp4", ROW_FP8), mxref.NVFP4_ORDERS[1:]):
        run = partial(mxgpu.quantize, empty(_SIZE, _SIZE, dtype=torch.bfloat16), format, nvfp4_order=order)
        yield Call(f"quantize {format}, in the order of {order}", partial(_ready, run), loads(128))


def fused() -> Iterator[Call]:
    lengths = (2880, _SIZE, 16 * _SIZE)
    for format, (name, dtype), length in product((*mxref.FORMATS, *SPELLED), FLOATS.items(), lengths):
        x, weight = empty(_SIZE, length, dtype=dtype), empty(length, dtype=dtype)
        runs = {
            "silu_mul_quantize": partial(mxgpu.silu_mul_quantize, x, x, format),
            "rms_norm_quantize": partial(mxgpu.rms_norm_quantize, x, weight, 1e-6, format),
            "add_rms_norm_quantize": partial(mxgpu.add_rms_norm_quantize, x, x, weight, 1e-6, format),
        }
        for verb, run in runs.items():
            label = f"{verb} {format}, {name}, K {length}"
            yield Call(label, partial(_ready, run), loads(128), label in _DEFAULT_FUSED)


def _swizzle(plain: torch.Tensor, layout: str, axis: int, offsets: torch.Tensor | None) -> Callable[[], object]:
    return partial(mxgpu.swizzle, plain, layout, axis=axis, offsets=offsets)


def _unswizzle(plain: torch.Tensor, layout: str, axis: int, offsets: torch.Tensor | None) -> Callable[[], object]:
    swizzled = mxgpu.swizzle(plain, layout, axis=axis, offsets=offsets)
    return partial(mxgpu.unswizzle, swizzled, layout, plain.shape, axis=axis, offsets=offsets)


_DEFAULT_SWIZZLES = {
    "swizzle hopper_value_mma3, axis -1", "unswizzle hopper_value_mma2, axis -2", "swizzle blackwell_scale, axis -1",
    "swizzle hopper_scale_w4, axis -1, stride a multiple of 2", "swizzle hopper_scale_w8, axis -1, in groups",
    "unswizzle cdna4_scale, axis -1, stride a multiple of 1",
}  # fmt: skip


def swizzles() -> Iterator[Call]:
    groupings = (None, empty(9, dtype=torch.int32))
    for layout, axis, multiple, offsets in product(mxref.LAYOUTS, (-1, -2), (0, 8, 4, 2, 1), groupings):
        plain = empty(_SIZE, _SIZE + multiple)
        label = f"{layout}, {_place(axis, multiple)}" + ", in groups" * (offsets is not None)
        # A group may start anywhere, which along the contiguous axis means at any byte.
        bits = 8 if offsets is not None and axis == -2 else _bits(multiple)
        for verb, prepare, demands in (
            ("swizzle", _swizzle, loads(bits)),
            ("unswizzle", _unswizzle, stores(bits)),
        ):
            call = partial(prepare, plain, layout, axis, offsets)
            yield Call(f"{verb} {label}", call, demands, f"{verb} {label}" in _DEFAULT_SWIZZLES)
    for layout in mxref.LAYOUTS:
        scattered = partial(_swizzle, empty(_SIZE, _SIZE)[::2, ::2], layout, -1, None)
        yield Call(f"swizzle {layout}, no contiguous axis", scattered, loads(8))


def _hopper(mma: int, warps: int, axis: int) -> Callable[[], object]:
    return partial(read_swizzled, empty(_SIZE // 4, 2 * _SIZE), empty(_SIZE // 32, _SIZE), mma, warps, axis)


def device_functions() -> Iterator[Call]:
    for choice in product((3, 2), (4, 8), (1, 0)):
        label = "hopper.dequantize mma{}, {} warps, axis {}".format(*choice)
        yield Call(label, partial(_hopper, *choice), Demands(), choice == (3, 4, 1))
    for name, dtype in FLOATS.items():
        x = empty(_SIZE, _SIZE, dtype=dtype)
        for element, description in mxref.ELEMENTS.items():
            verbs: dict[str, Callable[[], object]] = {
                "decode": partial(_mxgpu_codecs.decode, empty(_SIZE, _SIZE), dtype, element=element)
            }
            if description.has_zero:
                verbs["encode"] = partial(_mxgpu_codecs.encode, x, element=element)
            yield from _codec_calls(verbs, f"{element}, {name}")
        for format, block in mxref.FORMATS.items():
            scale = empty(dtype=torch.float32) if block.has_tensor_scale else None
            packed = empty(_SIZE, _SIZE // (8 // block.element.bits)), empty(_SIZE, _SIZE // block.block_size)
            verbs = {
                "quantize": partial(_mxgpu_codecs.quantize, x, scale, format=format),
                "dequantize": partial(_mxgpu_codecs.dequantize, *packed, dtype, scale, format=format),
            }
            yield from _codec_calls(verbs, f"{format}, {name}")


def _codec_calls(verbs: Mapping[str, Callable[[], object]], what: str) -> Iterator[Call]:
    for verb, run in verbs.items():
        yield Call(f"codecs.{verb} {what}", partial(_ready, run), Demands(), what in ("e4m3, bf16", "mxfp4, fp16"))


def _ready(run: Callable[[], object]) -> Callable[[], object]:
    return run
