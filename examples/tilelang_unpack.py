"""A TileLang kernel as a subject: `mxcheck run examples/tilelang_unpack.py`, after `pip install tilelang`.

It unpacks mxfp4 to float32 and runs on a GPU, or on the CPU through TileLang's C back end.
"""

import functools

import tilelang
import tilelang.language as T
import torch

import conformance

BLOCK = 32
VECTOR = 4


def e2m1_value(code):
    """Subnormal codes count halves. The others become float32 by moving their fields."""
    magnitude = code & 7
    bits = T.if_then_else(magnitude < 2, magnitude * (126 << 23), (magnitude + (126 << 1)) << 22)
    return T.reinterpret(bits | ((code & 8) << 28), "float32")


def e8m0_value(byte):
    """Byte 0 is 2^-127, a float32 subnormal, and byte 255 is NaN."""
    return T.reinterpret((byte << 23) | T.if_then_else((byte + 1) & 0xFE == 0, 1 << 22, 0), "float32")


@functools.cache
def compile_unpack(on_gpu):
    # 64 bits for tensors past 2^31 elements, and one axis of programs because a GPU's second axis ends at 65,535.
    rows, blocks, data_span = (T.dynamic(name, "int64") for name in ("rows", "blocks", "data_span"))

    @T.prim_func
    def unpack(
        data: T.Tensor((data_span,), "uint8"),
        row_stride: T.int64,
        scales: T.Tensor((rows, blocks), "uint8"),
        out: T.Tensor((rows, blocks * BLOCK), "float32"),
    ):
        with T.Kernel(rows * blocks) as program:
            row, block = program // blocks, program % blocks
            for group in T.Parallel(BLOCK // VECTOR):
                for lane in T.vectorized(VECTOR):
                    column = block * BLOCK + group * VECTOR + lane
                    code = T.cast(data[row * row_stride + column // 2] >> (column % 2 * 4), "int32")
                    out[row, column] = e2m1_value(code) * e8m0_value(T.cast(scales[row, block], "int32"))

    return tilelang.compile(unpack, target="cuda" if on_gpu else "c")


@conformance.subject("dequantize", "mxfp4", dtypes="float32", strided=["row_stride"], library="tilelang")
def unpack(data, scales, dtype):
    out = torch.empty(len(data), 2 * data.shape[1], dtype=dtype, device=data.device)
    span = data.as_strided([(len(data) - 1) * data.stride(0) + data.shape[1]], [1])
    compile_unpack(data.is_cuda)(span, data.stride(0), scales.contiguous(), out)
    return out
