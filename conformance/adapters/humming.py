"""Humming: its bf16 × mxfp4 layer, as it comes and in its batch-invariant mode, which does not split K."""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import conformance

_MXFP4 = {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"}
# It compiles for seconds for each N, each K and each of some 25 ranges of M, so only a few of each are tried.
_SIZES: dict[str, Any] = {"n_multiple": 256, "max_n": 256, "k_multiple": 512, "max_k": 1024}
_SMALL_M, _LARGE_M = 16, 64


def _declare(name: str, **mode: bool) -> None:
    @conformance.subject(
        "gemm", "bf16", "mxfp4", name=name, device="cuda", strided=False, library="humming-kernels", **_SIZES
    )
    def gemm(a: torch.Tensor, a_scales: None, b: torch.Tensor, b_scales: torch.Tensor) -> Any:
        layer = HummingLayer(shape_n=len(b), shape_k=a.shape[1], weight_config=dict(_MXFP4), torch_dtype=a.dtype)
        layer.to(a.device)
        layer.load_from_tensors({"weight": b.view(torch.int32), "weight_scale": b_scales.view(torch.float8_e8m0fnu)})
        layer.transform()
        tuned_for = _SMALL_M if len(a) <= _SMALL_M else _LARGE_M
        tuning = get_heuristics_config(layer.humming_config, shape_m=tuned_for, **mode)
        return layer(a, compute_config=mode or None, tuning_config=tuning)


_declare("layer")
_declare("layer_batch_invariant", use_batch_invariant=True)
