"""Subjects for mxgpu's fused quantizers. Each declares what it rounds, and is allowed no other dialect."""

import functools
from collections.abc import Callable

import torch

import conformance
import mxgpu
import mxref
from conformance.adapters._mxgpu_casts import FEW_DTYPES, ON_GPU, in_words


def _silu_mul(
    gate: torch.Tensor, up: torch.Tensor, tensor_scale: torch.Tensor | None = None, *, format: str
) -> tuple[torch.Tensor, ...]:
    mx = mxgpu.silu_mul_quantize(gate, up, format, tensor_scale=tensor_scale)
    return mx.data, mx.scales


def _rms_norm(
    x: torch.Tensor, weight: torch.Tensor, eps: float, tensor_scale: torch.Tensor | None = None, *, format: str
) -> tuple[torch.Tensor, ...]:
    mx = mxgpu.rms_norm_quantize(x, weight, eps, format, tensor_scale=tensor_scale)
    return mx.data, mx.scales


def _add_rms_norm(
    x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor, eps: float,
    tensor_scale: torch.Tensor | None = None, *, format: str,
) -> tuple[torch.Tensor, ...]:  # fmt: skip
    mx = mxgpu.add_rms_norm_quantize(x, residual, weight, eps, format, tensor_scale=tensor_scale)
    return mx.data, mx.scales, residual


# The function, what it rounds, and its format under the interpreter, where all formats share a prologue's code.
_OPERATIONS: dict[str, tuple[Callable[..., object], str, str]] = {
    "silu_mul_quantize": (_silu_mul, "result", "mxfp4"),
    "rms_norm_quantize": (_rms_norm, "normalized, result", "e4m3:1x128:float32"),
    "add_rms_norm_quantize": (_add_rms_norm, "sum, normalized, result", "mxfp8_e4m3"),
}
_FORMATS = ("mxfp4", "mxfp8_e4m3", "nvfp4", "e4m3:1x128:float32", "e4m3:row:float32", "e4m3:128x128:e8m0")

for _operation, (_function, _rounds, _sample) in _OPERATIONS.items():
    for _name in _FORMATS if ON_GPU else [_sample]:
        conformance.subject(
            _operation,
            _name,
            name=f"{_operation}_{in_words(_name)}",
            library="mxcheck",
            k_multiple=8 // mxref.get_format(_name).element.bits,
            rounds=_rounds,
            exact=True,
            **FEW_DTYPES,
        )(functools.partial(_function, format=_name))
