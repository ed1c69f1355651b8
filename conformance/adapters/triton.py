"""Triton's language: its FP8 and bf16 casts and `tl.dot_scaled`. `TRITON_INTERPRET=1` checks the interpreter's."""

import functools

import torch
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder

import conformance

_subject = functools.partial(conformance.subject, library="triton", strided=False)

_FP8 = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}
# format -> Triton's name for its elements.
_OPERANDS = {"mxfp4": "e2m1", "mxfp8_e4m3": "e4m3", "mxfp8_e5m2": "e5m2", "bf16": "bf16", "fp16": "fp16"}
_TILE = 128


@triton.jit
def _cast_kernel(source, result, count, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    offsets = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    values = tl.load(source + offsets, mask=offsets < count)
    tl.store(result + offsets, values.to(result.dtype.element_ty), mask=offsets < count)


@triton.jit
def _load_tile(matrix, rows, row_count, start, width, WIDTH: tl.constexpr):  # type: ignore[no-untyped-def]
    columns = start + tl.arange(0, WIDTH)
    inside = (rows < row_count)[:, None] & (columns < width)[None, :]
    return tl.load(matrix + rows[:, None] * width + columns[None, :], mask=inside, other=0)


@triton.jit(do_not_specialize=["m", "n", "k"])
def _dot_kernel(a, a_scales, b, b_scales, out, m, n, k, A: tl.constexpr, B: tl.constexpr, TILE: tl.constexpr):  # type: ignore[no-untyped-def]
    rows = tl.program_id(0) * TILE + tl.arange(0, TILE)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    A_PACK: tl.constexpr = 2 if A == "e2m1" else 1
    B_PACK: tl.constexpr = 2 if B == "e2m1" else 1
    total = tl.zeros((TILE, TILE), tl.float32)
    start = 0
    while start < k:
        left = _load_tile(a, rows, m, start // A_PACK, k // A_PACK, TILE // A_PACK)
        right = _load_tile(b, columns, n, start // B_PACK, k // B_PACK, TILE // B_PACK)
        if b_scales is None:
            total = tl.dot(left, right.T, total)
        else:
            right_scales = _load_tile(b_scales, columns, n, start // 32, k // 32, TILE // 32)
            if a_scales is None:
                total = tl.dot_scaled(left, None, A, right.T, right_scales, B, total)
            else:
                left_scales = _load_tile(a_scales, rows, m, start // 32, k // 32, TILE // 32)
                total = tl.dot_scaled(left, left_scales, A, right.T, right_scales, B, total)
        start += TILE
    inside = (rows < m)[:, None] & (columns < n)[None, :]
    tl.store(out + rows[:, None] * n + columns[None, :], total.to(out.dtype.element_ty), mask=inside)


def _cast(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    lacks_e4m3 = x.is_cuda and torch.version.hip is None and torch.cuda.get_device_capability(x.device) < (8, 9)
    if lacks_e4m3 and torch.float8_e4m3fn in (x.dtype, dtype):
        raise NotImplementedError("Triton has no e4m3 before sm89")
    result = torch.empty_like(x, dtype=dtype)
    block = 1024 if x.is_cuda else 16384
    _cast_kernel[(triton.cdiv(x.numel(), block),)](x, result, x.numel(), block)
    return result


def _declare_casts(element: str, fp8: torch.dtype) -> None:
    # The compiled cast saturates. The interpreter's overflows follow no rule from which that could be inferred.
    @_subject("encode", element, name=f"to_{element}", saturate=triton.knobs.runtime.interpret or None)
    def encode(x: torch.Tensor) -> torch.Tensor:
        return _cast(x, fp8)

    @_subject("decode", element, name=f"from_{element}")
    def decode(codes: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        return _cast(codes.view(fp8), dtype)


def _declare_dot(name: str, a_format: str, b_format: str, out_dtype: torch.dtype = torch.float32) -> None:
    @_subject("gemm", a_format, b_format, name=name)
    def dot(
        a: torch.Tensor, a_scales: torch.Tensor | None, b: torch.Tensor, b_scales: torch.Tensor | None
    ) -> torch.Tensor:
        if (
            b_scales is not None
            and triton.knobs.runtime.interpret
            and not hasattr(InterpreterBuilder, "create_dot_scaled")
        ):
            raise NotImplementedError("the interpreter has no tl.dot_scaled before Triton 3.8")
        (m, n), k = (len(a), len(b)), b.shape[1] * (2 if b_format == "mxfp4" else 1)
        out = torch.empty(m, n, dtype=out_dtype, device=a.device)
        grid = (triton.cdiv(m, _TILE), triton.cdiv(n, _TILE))
        _dot_kernel[grid](
            a, a_scales, b, b_scales, out, m, n, k, _OPERANDS[a_format], _OPERANDS[b_format], _TILE, num_warps=8
        )
        return out


for _element, _fp8 in _FP8.items():
    _declare_casts(_element, _fp8)

# No operation has bf16 codes, so the cast from float32 is checked where kernels use it: on a product.
_declare_dot("dot_to_bfloat16", "fp16", "fp16", torch.bfloat16)
for _pair in (("bf16", "mxfp4"), ("mxfp4", "mxfp4"), ("mxfp8_e4m3", "mxfp8_e4m3"), ("mxfp8_e5m2", "mxfp4")):
    _declare_dot("dot_scaled_{}_{}".format(*_pair), *_pair)
