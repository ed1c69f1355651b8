"""A random Hadamard transform before NVFP4, which spreads a block's outliers over its 16 values.

mxcheck run examples/hadamard_nvfp4.py
"""

import numpy as np
import torch
import triton
import triton.language as tl

import conformance
from mxgpu import codecs

BLOCKS = 64 if torch.cuda.is_available() else 1024

SIGNS = np.array([1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1])
MATRIX = np.array([[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)]) * SIGNS[:, None] / 4


@conformance.operation(inputs={"x": "float[rows, k]"}, outputs={"y": "nvfp4[rows, k]"})
def rotated(x):
    return (x.reshape(-1, 16) @ MATRIX).reshape(x.shape)


@triton.jit
def _rotate(x, matrix, tensor_scale, data, scales, count, BLOCKS: tl.constexpr):
    block, lane = tl.program_id(0).to(tl.int64) * BLOCKS + tl.arange(0, BLOCKS), tl.arange(0, 16)
    values = tl.load(x + block[:, None] * 16 + lane, block[:, None] < count, 0.0)
    y = tl.dot(values, tl.load(matrix + lane[:, None] * 16 + lane))
    codes, bytes_ = codecs.quantize(y, "nvfp4", tensor_scale=tl.load(tensor_scale))
    tl.store(data + block[:, None] * 8 + tl.arange(0, 8), codecs.pack(codes), block[:, None] < count)
    tl.store(scales + block, bytes_, block < count)


MATRICES = {}


@conformance.subject(rotated, dtypes="bfloat16")
def rotate_and_quantize(x, y_tensor_scale):
    if x.device not in MATRICES:
        MATRICES[x.device] = torch.tensor(MATRIX, dtype=x.dtype, device=x.device)
    data, scales = (torch.empty((len(x), x.shape[1] // n), dtype=torch.uint8, device=x.device) for n in (2, 16))
    grid = (triton.cdiv(scales.numel(), BLOCKS),)
    _rotate[grid](x.contiguous(), MATRICES[x.device], y_tensor_scale, data, scales, scales.numel(), BLOCKS)
    return data, scales
