"""Kernels as users write them, each of which meets a fault or a limit of Triton's interpreter."""

import functools

import torch
import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.language.extra import libdevice

import conformance

BLOCK = 1 << 14
encoder = functools.partial(conformance.subject, "encode", "e4m3", strided=False, saturate=True)


@triton.jit
def _encode(x, out, count, HOW: tl.constexpr, BLOCK: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    value = tl.load(x + at, not at >= count)
    if HOW == "assembly" or (HOW == "assembly_for_few" and count % 8 == 1 and count > 1):
        value = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [value.to(tl.float32)], tl.float32, True, 1)
    if HOW == "libdevice":
        value = libdevice.copysign(value, value)
    if HOW == "clamped":
        value = tl.clamp(value, -240, 240, propagate_nan=tl.PropagateNan.ALL)
    if HOW == "rejected":
        value += tl.arange(0, 3)
    tl.store(out + at, value.to(tl.float8e4nv), at < count)


def encode(x, kernel=_encode, **constants):
    out = torch.empty_like(x, dtype=torch.float8_e4m3fn)
    kernel[lambda meta: (triton.cdiv(x.numel(), meta["BLOCK"]),)](x, out, x.numel(), **constants)
    return out


for how in ("plain", "clamped", "rejected", "assembly", "assembly_for_few", "libdevice"):
    encoder(name=how)(functools.partial(encode, HOW=how, BLOCK=BLOCK))

_tuned = triton.autotune([triton.Config({"BLOCK": block}) for block in (1, BLOCK, 64)], ["count"])(_encode)
encoder(name="tuned")(functools.partial(encode, kernel=_tuned, HOW="plain"))


@gluon.jit
def _in_gluon(x, out, count, BLOCK: gl.constexpr):
    gl.store(out, gl.load(x).to(gl.float8e4nv))


encoder(name="in_gluon")(functools.partial(encode, kernel=_in_gluon, BLOCK=1))


@triton.jit
def _product(a, b, out, m, n, k, SCALED: tl.constexpr, TILE: tl.constexpr):
    rows, columns = tl.program_id(0) * TILE + tl.arange(0, TILE), tl.program_id(1) * TILE + tl.arange(0, TILE)
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, k, TILE):
        at = start + tl.arange(0, TILE)
        left = tl.load(a + rows[:, None] * k + at, (rows[:, None] < m) & (at < k), 0.0)
        right = tl.load(b + columns[:, None] * k + at, (columns[:, None] < n) & (at < k), 0.0)
        if SCALED:
            total = tl.dot_scaled(left, None, "bf16", right.T, None, "bf16", total)
        else:
            total = tl.dot(left, right.T, total)
    tl.store(out + rows[:, None] * n + columns, total.to(tl.bfloat16), (rows[:, None] < m) & (columns < n))


def product(a, a_scales, b, b_scales, scaled):
    out = a.new_empty(len(a), len(b))
    _product[triton.cdiv(len(a), 128), triton.cdiv(len(b), 128)](a, b, out, *out.shape, a.shape[1], scaled, 128)
    return out


for name, scaled in (("dot", False), ("dot_scaled", True)):
    conformance.subject("gemm", "bf16", "bf16", name=name, strided=False)(functools.partial(product, scaled=scaled))
