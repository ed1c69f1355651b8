"""The steps of shipped fused kernels in Triton, whose exp, division and rsqrt are approximate on a GPU."""

import torch
import triton
import triton.language as tl

from conformance import subject
from mxgpu import codecs

HAS_GPU = torch.cuda.is_available()
BLOCKS = 64 if HAS_GPU else 1024
COMMON = {"dtypes": "bfloat16", "strided": False}


@triton.jit
def _maybe(value, dtype: tl.constexpr, IS_ROUNDED: tl.constexpr):
    if IS_ROUNDED:
        value = codecs.widen(codecs.narrow(value, dtype))
    return value


@triton.jit
def _store(y, data, scales, block, count, FORMAT: tl.constexpr):
    codes, bytes_ = codecs.quantize(y, FORMAT)
    if FORMAT == "mxfp4":
        tl.store(data + block[:, None] * 16 + tl.arange(0, 16), codecs.pack(codes), block[:, None] < count)
    else:
        tl.store(data + block[:, None] * 32 + tl.arange(0, 32), codes, block[:, None] < count)
    tl.store(scales + block, bytes_, block < count)


@triton.jit(do_not_specialize=["count"])
def _silu_mul(
    gate, up, data, scales, count, FORMAT: tl.constexpr, FORM: tl.constexpr, ROUNDS: tl.constexpr, BLOCKS: tl.constexpr
):
    block = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS)
    at, mask = block[:, None] * 32 + tl.arange(0, 32), block[:, None] < count
    dtype: tl.constexpr = gate.dtype.element_ty
    x = codecs.widen(tl.load(gate + at, mask, 0.0))
    if FORM == "sigmoid":
        silu = x * tl.sigmoid(x)
    elif FORM == "division":
        silu = x / (1 + tl.exp(-x))
    else:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x * 0.5], tl.float32, True, 1)
        silu = x * 0.5 * (1 + tanh)
    y = _maybe(silu, dtype, ROUNDS > 1) * codecs.widen(tl.load(up + at, mask, 0.0))
    _store(_maybe(y, dtype, ROUNDS > 0), data, scales, block, count, FORMAT)


@triton.jit(do_not_specialize=["count"])
def _rms_norm(x, weight, eps, data, scales, count, FORMAT: tl.constexpr, ROUNDS: tl.constexpr, BLOCKS: tl.constexpr):
    dtype: tl.constexpr = x.dtype.element_ty
    row, lane = tl.program_id(0).to(tl.int64) * count, tl.arange(0, 32)
    squares = tl.zeros((BLOCKS, 32), tl.float32)
    for start in range(0, count, BLOCKS):
        block = start + tl.arange(0, BLOCKS)[:, None]
        values = codecs.widen(tl.load(x + (row + block) * 32 + lane, block < count, 0.0))
        squares += values * values
    inverse = tl.rsqrt(tl.sum(squares) / (count * 32) + eps)
    for start in range(0, count, BLOCKS):
        own = start + tl.arange(0, BLOCKS)
        at, mask = own[:, None] * 32 + lane, own[:, None] < count
        normalized = _maybe(codecs.widen(tl.load(x + row * 32 + at, mask, 0.0)) * inverse, dtype, ROUNDS > 1)
        y = _maybe(normalized * codecs.widen(tl.load(weight + at, mask, 0.0)), dtype, ROUNDS > 0)
        _store(y, data, scales, row + own, row + count, FORMAT)


def _outputs(x, format):
    sizes = x.shape[1] // (2 if format == "mxfp4" else 1), x.shape[1] // 32
    return tuple(torch.empty((len(x), size), dtype=torch.uint8, device=x.device) for size in sizes)


def silu_mul(format, form, rounds):
    @subject("silu_mul_quantize", format, name=f"silu_{form}_{format}", **COMMON)
    def kernel(gate, up):
        outputs, count = _outputs(gate, format), gate.numel() // 32
        _silu_mul[(triton.cdiv(count, BLOCKS),)](gate, up, *outputs, count, format, form, rounds, BLOCKS)
        return outputs


def rms_norm(format, rounds):
    @subject("rms_norm_quantize", format, name=f"norm_{format}", **COMMON)
    def kernel(x, weight, eps):
        outputs = _outputs(x, format)
        _rms_norm[(len(x),)](x, weight, eps, *outputs, x.shape[1] // 32, format, rounds, BLOCKS)
        return outputs


silu_mul("mxfp8_e4m3", "sigmoid", 0)
silu_mul("mxfp4", "division", 2)
if HAS_GPU:
    silu_mul("mxfp4", "tanh", 0)
    silu_mul("mxfp8_e4m3", "tanh", 2)
    rms_norm("mxfp8_e4m3", 0)
    rms_norm("mxfp4", 2)
