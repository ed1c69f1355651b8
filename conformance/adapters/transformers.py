"""transformers: the MXFP4 dequantizer that loads gpt-oss."""

import torch
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

import conformance


@conformance.subject("dequantize", "mxfp4", library="transformers")
def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    one_expert: torch.Tensor = convert_moe_packed_tensors(data.unflatten(-1, (-1, 16))[None], scales[None], dtype=dtype)
    return one_expert[0].T
