"""gguf: llama.cpp's Python MXFP4, where a block is its scale byte and then 16 bytes of elements j and j + 16."""

import gguf
import numpy as np
import torch

import conformance
import mxref

_MXFP4 = gguf.GGMLQuantizationType.MXFP4


@conformance.subject("quantize", "mxfp4", device="cpu", dtypes="float32", library="gguf")
def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    with np.errstate(all="ignore"):
        blocks = gguf.quants.quantize(x.numpy(), _MXFP4).reshape(len(x), -1, 17)
    codes = mxref.unpack(blocks[..., 1:], "e2m1").reshape(-1, 16, 2).mT.reshape(x.shape)
    return torch.from_numpy(mxref.pack(codes, "e2m1")), torch.from_numpy(blocks[..., 0].copy())


@conformance.subject("dequantize", "mxfp4", device="cpu", dtypes="float32", library="gguf")
def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    codes = mxref.unpack(data.numpy(), "e2m1").reshape(-1, 2, 16).mT.reshape(*scales.shape, 32)
    blocks = np.concatenate([scales.numpy()[..., None], mxref.pack(codes, "e2m1")], axis=-1)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(blocks.reshape(len(data), -1), _MXFP4))
