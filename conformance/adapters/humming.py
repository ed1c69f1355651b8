"""Humming: its layers for mxfp4, int4 and FP8 weights. The batch-invariant mode does not split K."""

from typing import Any

import torch
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config

import conformance

_INT4 = {"dtype": "uint4", "group_size": 128}
# Each format, as Humming's configuration of a weight or of an input.
_CONFIGS: dict[str, dict[str, Any]] = {
    "bf16": {},
    "mxfp4": {"dtype": "float4e2m1", "group_size": 32, "scale_dtype": "float8e8m0"},
    "int4:1x128:bfloat16": _INT4,
    "uint4:1x128:bfloat16:zero_point": {**_INT4, "has_zero_point": True},
    "e4m3:row:bfloat16": {"dtype": "float8e4m3"},
    "e4m3:row:float32": {"dtype": "float8e4m3"},
    "e4m3:1x128:float32": {"dtype": "float8e4m3", "group_size": 128},
    "e4m3:128x128:float32": {"dtype": "float8e4m3", "group_size": 128, "group_size_n": 128},
}
# It compiles for seconds for each N, each K and each of some 25 ranges of M, so only a few of each are tried.
_SIZES: dict[str, Any] = {"n_multiple": 256, "max_n": 256, "k_multiple": 512, "max_k": 1024}
_SMALL_M, _LARGE_M = 16, 64


def _declare(name: str, a_format: str, b_format: str, **mode: bool) -> None:
    keywords = {**_SIZES, "b_zero_point_layout": "gptq_v2_zeros" if b_format.endswith("zero_point") else None}

    @conformance.subject(
        "gemm", a_format, b_format, name=name, device="cuda", strided=False, library="humming-kernels", **keywords
    )
    def gemm(
        a: torch.Tensor,
        a_scales: torch.Tensor | None,
        b: torch.Tensor,
        b_scales: torch.Tensor,
        b_zero_points: torch.Tensor | None = None,
    ) -> Any:
        configs = {"input_config": dict(_CONFIGS[a_format]), "weight_config": dict(_CONFIGS[b_format])}
        layer = HummingLayer(shape_n=len(b), shape_k=a.shape[1], torch_dtype=torch.bfloat16, **configs)
        layer.to(a.device)
        # It stores a signed nibble plus 8.
        codes = b ^ 0x88 if b_format.startswith("int4") else b
        tensors = {"weight": codes.view(torch.int32), "weight_scale": b_scales.view(layer.weight_scale.dtype)}
        if b_zero_points is not None:
            tensors["zero_point"] = b_zero_points.view(torch.int32).T
        layer.load_from_tensors(tensors)
        layer.transform()
        tuned_for = _SMALL_M if len(a) <= _SMALL_M else _LARGE_M
        tuning = get_heuristics_config(layer.humming_config, shape_m=tuned_for, **mode)
        inputs = a if a_scales is None else a.view(torch.float8_e4m3fn)
        return layer(inputs, input_scale=a_scales, compute_config=mode or None, tuning_config=tuning)


_declare("layer", "bf16", "mxfp4")
_declare("layer_batch_invariant", "bf16", "mxfp4", use_batch_invariant=True)
_declare("layer_int4", "bf16", "int4:1x128:bfloat16")
_declare("layer_int4_zero_points", "bf16", "uint4:1x128:bfloat16:zero_point")
_declare("layer_fp8_row", "e4m3:row:float32", "e4m3:row:bfloat16")
_declare("layer_fp8_128x128", "e4m3:1x128:float32", "e4m3:128x128:float32")
