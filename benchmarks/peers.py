"""Other libraries' kernels as calls to time. Each imports its library itself, so one failure costs one figure.

Formats go by mxcheck's names. Packed data and scales are uint8, and weights are (N, K) or (groups, N, K).
"""

import json
from collections.abc import Callable, Sequence
from typing import Any

import torch

from conformance.adapters._triton_compat import import_triton_kernels

Cast = Callable[[], tuple[torch.Tensor, torch.Tensor]]
Call = Callable[[], torch.Tensor]

_STORAGE = {"mxfp4": torch.uint8, "mxfp8_e4m3": torch.float8_e4m3fn, "mxfp8_e5m2": torch.float8_e5m2}
_HUMMING_WEIGHTS = {
    "mxfp4": ("float4e2m1", 32, "float8e8m0", torch.float8_e8m0fnu),
    "nvfp4": ("float4e2m1", 16, "float8e4m3", torch.float8_e4m3fn),
    "mxfp8_e4m3": ("float8e4m3", 32, "float8e8m0", torch.float8_e8m0fnu),
}


def triton_kernels_quantize(x: torch.Tensor, format: str, axis: int = -1) -> Cast:
    """Its scale rule is `round_up`. Along the first axis it writes the result transposed in memory."""
    import_triton_kernels()
    from triton_kernels.numerics_details.mxfp import downcast_to_mxfp

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        data, scales = downcast_to_mxfp(x, _STORAGE[format], axis)
        return data.view(torch.uint8), scales

    return call


def triton_kernels_dequantize(
    data: torch.Tensor, scales: torch.Tensor, format: str, dtype: torch.dtype = torch.bfloat16, axis: int = -1
) -> Call:
    import_triton_kernels()
    from triton_kernels.numerics_details.mxfp import upcast_from_mxfp

    elements = data.view(_STORAGE[format])
    return lambda: upcast_from_mxfp(elements, scales, dtype, axis)


def triton_kernels_hopper_swizzle(data: torch.Tensor) -> Call:
    """Packed e2m1 to `hopper_value_mma3`, padded to 64 × 64 bytes."""
    import_triton_kernels()
    from triton_kernels.tensor_details.layout import HopperMXValueLayout

    layout = HopperMXValueLayout(mx_axis=-1, mma_version=3)
    transformation = layout.make_transformation([data.shape[0], 2 * data.shape[1]], True)
    return lambda: transformation.swizzle_data(data)


def triton_kernels_layer(data: torch.Tensor, scales: torch.Tensor, warps: int = 8) -> Callable[..., Call]:
    """mxfp4 in its Hopper layouts. It makes calls of bf16 activations, and of offsets if the weights are a stack.

    `warps` is 4 or 8; time both. The ragged schedule is built outside the call. Split-K is off on Triton 3.6, which
    cannot compile its reduction.
    """
    import_triton_kernels()
    import triton
    from triton_kernels.matmul import PrecisionConfig, matmul, scoped_opt_flags_constraints
    from triton_kernels.tensor import FP4, convert_layout, make_ragged_tensor_metadata, wrap_torch_tensor
    from triton_kernels.tensor_details.layout import HopperMXScaleLayout, HopperMXValueLayout

    weight = convert_layout(wrap_torch_tensor(data.mT, dtype=FP4), HopperMXValueLayout(mx_axis=-2, mma_version=3))
    weight_scales = convert_layout(wrap_torch_tensor(scales.mT), HopperMXScaleLayout(mx_axis=-2, num_warps=warps))
    precision = PrecisionConfig(b_mx_scale=weight_scales, b_microblock_size=32, out_dtype=torch.bfloat16)
    constraints = {"split_k": 1} if triton.__version__.startswith("3.6.") else {}

    def make(a: torch.Tensor, offsets: torch.Tensor | None = None) -> Call:
        ragged = None if offsets is None else make_ragged_tensor_metadata(offsets.diff().int(), len(a))

        def call() -> Any:
            with scoped_opt_flags_constraints(constraints):
                return matmul(a, weight, None, a_ragged_metadata=ragged, precision_config=precision)

        return call

    return make


def torchao_quantize(x: torch.Tensor, format: str) -> Cast:
    """`to_mx` under `torch.compile`, with the `floor` scale rule. It takes bf16 and float32."""
    from torchao.prototype.mx_formats.mx_tensor import to_mx

    element = torch.float4_e2m1fn_x2 if format == "mxfp4" else _STORAGE[format]
    compiled = torch.compile(to_mx, dynamic=False)

    def call() -> tuple[torch.Tensor, torch.Tensor]:
        scales, data = compiled(x, element, 32)
        return data.view(torch.uint8), scales.view(torch.uint8)

    return call


def torchao_blackwell_swizzle(scales: torch.Tensor) -> Call:
    from torchao.prototype.mx_formats.utils import to_blocked

    return lambda: to_blocked(scales, use_triton_kernel=True)


def humming_layer(
    data: torch.Tensor, scales: torch.Tensor, format: str, rows: Sequence[int], fp8: bool = False
) -> Callable[..., torch.Tensor]:
    """A function of bf16 activations, and of int64 offsets if the weights are a stack. With `fp8` it quantizes them.

    Its first call compiles the kernels that Humming selects for each number of `rows`, so keep one per weight.
    """
    from humming.layer import HummingLayer
    from humming.tune import get_heuristics_config

    element, block, scale, scale_dtype = _HUMMING_WEIGHTS[format]
    grouped = data.ndim == 3
    layer = HummingLayer(
        shape_n=data.shape[-2],
        shape_k=block * scales.shape[-1],
        num_experts=len(data) if grouped else None,
        weight_config={"dtype": element, "group_size": block, "scale_dtype": scale},
        input_config={"dtype": "float8e4m3"} if fp8 else None,
        torch_dtype=torch.bfloat16,
    ).to(data.device)
    layer.load_from_tensors({"weight": data.view(torch.int32), "weight_scale": scales.view(scale_dtype)})
    layer.transform()
    kind = "grouped_contiguous" if grouped else "dense"
    ranges = get_heuristics_config(layer.humming_config, gemm_type=kind)
    tuning = json.dumps([each for each in ranges if any(each[0] < m <= each[1] for m in rows)])
    compute = json.dumps({"gemm_type": kind})
    return lambda a, offsets=None: layer(a, expert_layout=offsets, compute_config=compute, tuning_config=tuning)


def torch_grouped_gemm(a: torch.Tensor, weights: torch.Tensor, offsets: torch.Tensor) -> Call:
    """`torch._grouped_mm` on bf16 weights."""
    ends = offsets[1:].int().clone()
    return lambda: torch._grouped_mm(a, weights.mT, offs=ends)
