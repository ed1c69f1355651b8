"""gguf: llama.cpp's Python MXFP4, where a block is its scale byte and then 16 bytes of elements j and j + 16."""

import gguf
import numpy as np
import torch

import conformance

_MXFP4 = gguf.GGMLQuantizationType.MXFP4


def _unpacked(data: np.ndarray) -> np.ndarray:
    return np.stack([data & 15, data >> 4], axis=-1)


def _packed(codes: np.ndarray) -> np.ndarray:
    return np.asarray(codes[..., 0::2] | codes[..., 1::2] << 4)


@conformance.subject("quantize", "mxfp4", device="cpu", dtypes="float32", library="gguf")
def quantize(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    with np.errstate(all="ignore"):
        blocks = gguf.quants.quantize(x.numpy(), _MXFP4).reshape(len(x), -1, 17)
    codes = _unpacked(blocks[..., 1:]).reshape(-1, 16, 2).mT.reshape(x.shape)
    return torch.from_numpy(_packed(codes)), torch.from_numpy(blocks[..., 0].copy())


@conformance.subject("dequantize", "mxfp4", device="cpu", dtypes="float32", library="gguf")
def dequantize(data: torch.Tensor, scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    codes = _unpacked(data.numpy()).reshape(-1, 2, 16).mT.reshape(*scales.shape, 32)
    blocks = np.concatenate([scales.numpy()[..., None], _packed(codes)], axis=-1)
    with np.errstate(all="ignore"):
        return torch.from_numpy(gguf.quants.dequantize(blocks.reshape(len(data), -1), _MXFP4))
