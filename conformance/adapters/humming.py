"""Humming: its bf16 × mxfp4 layer."""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import conformance

_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
# Each new N or K costs seconds of compiling, so only a few are tried.
_SIZES: dict[str, Any] = {"n_multiple": 256, "max_n": 256, "k_multiple": 512, "max_k": 1024}


@conformance.subject("gemm", "bf16", "mxfp4", device="cuda", strided=False, library="humming-kernels", **_SIZES)
def layer(a: torch.Tensor, a_scales: None, b: torch.Tensor, b_scales: torch.Tensor) -> Any:
    linear = HummingLayer(shape_n=len(b), shape_k=a.shape[1], weight_config=dict(_MXFP4), torch_dtype=a.dtype).to(
        a.device
    )
    linear.load_from_tensors({"weight": b.view(torch.int32), "weight_scale": b_scales.view(torch.float8_e8m0fnu)})
    linear.transform()
    # Left to itself it would compile the kernels for every M.
    return linear(a, tuning_config=get_heuristics_config(linear.humming_config, shape_m=len(a)))
