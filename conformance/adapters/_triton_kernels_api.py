"""One way to call triton_kernels, whether it has the 2025 interface (`matmul_ogs`) or the 2026 one (`matmul`)."""

import importlib.metadata
import importlib.util
from pathlib import Path
from typing import Any

import torch
import triton

from conformance.adapters._triton_compat import import_triton_kernels

import_triton_kernels()

from triton_kernels import tensor as tensors  # noqa: E402
from triton_kernels.tensor_details import layout as layouts  # noqa: E402

IS_2025 = importlib.util.find_spec("triton_kernels.matmul_ogs") is not None


def distribution() -> str:
    """The package that brought it: Triton's own build, a vendor's, or vLLM."""
    if Path(tensors.__file__).parents[2].name == "vllm":
        return "vllm"
    return importlib.metadata.packages_distributions().get("triton_kernels", ["triton_kernels"])[0]


def to_layout(data: torch.Tensor, layout: str, packed: bool = False, **options: int) -> Any:
    """Convert (rows, columns) bytes with the layout class of that name. The library holds weights transposed."""
    wrapped = tensors.wrap_torch_tensor(data.mT, dtype=tensors.FP4 if packed else None)
    if layout.startswith("Hopper"):
        options["mx_axis"] = data.ndim - 2 if IS_2025 else -2
    if IS_2025:
        return tensors.convert_layout(wrapped, getattr(layouts, layout), **options)
    return tensors.convert_layout(wrapped, getattr(layouts, layout)(**options))


def pads_values() -> bool:
    """Whether Hopper values are padded past the layout's tile, as they have been since late 2025."""
    tile = torch.zeros(16, 32, dtype=torch.uint8)
    return bool(to_layout(tile, "HopperMXValueLayout", packed=True, mma_version=3).storage.data.numel() > tile.numel())


def default_layouts(data: torch.Tensor, scales: torch.Tensor) -> list[Any]:
    """An mxfp4 weight and its scales, in the layouts that the library picks for this device."""
    # In 2025 the default of 8 warps refuses an N of 128 or less.
    axis, warps = (data.ndim - 2, 4) if IS_2025 else (-2, 8)
    choices = (
        (tensors.wrap_torch_tensor(data.mT, dtype=tensors.FP4), layouts.make_default_matmul_mxfp4_w_layout(axis)),
        (tensors.wrap_torch_tensor(scales.mT), layouts.make_default_matmul_mxfp4_w_scale_layout(axis, warps)),
    )
    if IS_2025:
        return [tensors.convert_layout(tensor, layout, **options) for tensor, (layout, options) in choices]
    return [tensors.convert_layout(tensor, layout) for tensor, layout in choices]


def matmul(a: torch.Tensor, weight: Any, scales: Any, offsets: torch.Tensor | None = None) -> Any:
    """`a` times a (K, N) weight, or row groups of `a` times a stack of them."""
    sizes = None if offsets is None else offsets.diff().int()
    return (_matmul_2025 if IS_2025 else _matmul_2026)(a, weight, scales, sizes)


def _matmul_2025(a: torch.Tensor, weight: Any, scales: Any, sizes: torch.Tensor | None) -> Any:
    from triton_kernels.matmul_ogs import PrecisionConfig, RoutingData, matmul_ogs

    routing = None
    if sizes is not None:
        if hasattr(tensors, "make_ragged_tensor_metadata"):
            schedule = tensors.make_ragged_tensor_metadata(sizes, len(a))
        else:
            schedule = importlib.import_module("triton_kernels.routing").compute_expt_data(sizes, len(sizes), len(a))
        routing = RoutingData(None, sizes, len(sizes), 1, schedule)
    return matmul_ogs(a, weight, None, routing, precision_config=PrecisionConfig(weight_scale=scales))


def _matmul_2026(a: torch.Tensor, weight: Any, scales: Any, sizes: torch.Tensor | None) -> Any:
    from triton_kernels.matmul import PrecisionConfig, matmul, scoped_opt_flags_constraints

    schedule = None if sizes is None else tensors.make_ragged_tensor_metadata(sizes, len(a))
    precision = PrecisionConfig(b_mx_scale=scales, b_microblock_size=32)
    # Triton 3.6 cannot compile the split-K reduction.
    with scoped_opt_flags_constraints({"split_k": 1} if triton.__version__.startswith("3.6.") else {}):
        return matmul(a, weight, None, a_ragged_metadata=schedule, precision_config=precision)
