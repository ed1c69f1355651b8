"""Quantizers that first apply SiLU or RMSNorm, along the last axis.

Each computes in float32, rounds to the dtype of its input, and quantizes that as `quantize` does. A norm also rounds
before it applies the weight, as Llama's does. The float32 steps are the GPU's own, so these are held to an interval and
not to the bits of a reference.
"""

import math
from numbers import Real
from typing import TypedDict, Unpack

import torch

from mxgpu._arguments import FLOATS, as_axis, as_plain, check_dtype, check_like, check_tensor, check_writable
from mxgpu._casts import Factor, Out, Prologue, quantize_after
from mxgpu._tensor import MXTensor
from mxgpu._tiling import is_viewed_as_lines


class _Options(TypedDict, total=False):
    scale_rule: str | float
    tensor_scale: Factor
    scale_layout: str | None
    nvfp4_order: str
    tensor_divisor: Factor
    out: Out


def silu_mul_quantize(gate: torch.Tensor, up: torch.Tensor, format: str, **options: Unpack[_Options]) -> MXTensor:
    """`quantize(silu(gate) * up, format, **options)`. The two may be the halves of one tensor."""
    _check_values("gate", gate)
    check_like("up", up, gate.shape, [gate.dtype], "gate", gate.device)
    return quantize_after(Prologue(up=as_plain(up)), gate, format, -1, **options)


def rms_norm_quantize(
    x: torch.Tensor, weight: torch.Tensor, eps: float, format: str, **options: Unpack[_Options]
) -> MXTensor:
    """`quantize(x / sqrt(mean(x * x) + eps) * weight, format, **options)`. `weight` is (K,), of any float dtype."""
    return quantize_after(_norm(x, weight, eps), x, format, -1, **options)


def add_rms_norm_quantize(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float, format: str, **options: Unpack[_Options]
) -> MXTensor:
    """Adds `x` to `residual` in place, and gives `rms_norm_quantize` of the sum as it is stored."""
    norm = _norm(x, weight, eps)
    check_like("residual", residual, x.shape, [x.dtype], "x", x.device)
    written = as_plain(residual)
    check_writable("residual", written)
    written = written if is_viewed_as_lines(written, x.ndim - 1) else written.contiguous()
    mx = quantize_after(Prologue(None, written, norm.weight, norm.eps), x, format, -1, **options)
    if written is not residual:
        residual.detach().copy_(written)
    return mx


def _check_values(argument: str, x: torch.Tensor) -> None:
    check_tensor(argument, x)
    check_dtype(argument, x.dtype, FLOATS)
    as_axis(-1, x.shape, argument)


def _norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> Prologue:
    _check_values("x", x)
    check_like("weight", weight, x.shape[-1:], FLOATS, "x", x.device)
    if not isinstance(eps, Real) or not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps: expected a finite number that is not negative; got {eps!r}")
    return Prologue(weight=as_plain(weight).contiguous(), eps=float(eps))
