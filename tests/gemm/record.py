"""Record what a GPU's tensor cores give, for test_recordings.py to replay anywhere.

python -m tests.gemm.record tests/data/accumulators.npz
"""

import json
import sys
from functools import partial

import numpy as np
import torch
import triton
import triton.language as tl

from tests.gemm.operands import BF16, E4M3, E5M2, spread, to_torch

ROWS, DEVICE_ROWS = 32, 128
# operand -> its dtype, K, and for each band of rows the range of its exponents. Bands meet in every pairing.
WIDE = [(-3, 3), (-1, 0), (-12, 12), (-60, 50), (-135, -120), (100, 118), (-78, -66), (60, 64)]
OPERANDS = {
    "bf16": (BF16, 128, WIDE),
    "tf32": (np.float32, 128, WIDE),
    "fp16": (np.float16, 128, [(-3, 3), (-1, 0), (-8, 2), (-25, -12), (0, 15), (-16, -9), (-12, -6), (4, 7)]),
    "e4m3": (E4M3, 512, [(-3, 3), (-1, 0), (-10, 8), (-10, -6)]),
    "e5m2": (E5M2, 512, [(-3, 3), (-1, 0), (-17, 15), (-17, -13)]),
}


@triton.jit
def _dot(a, b, out, k, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, PROMOTE: tl.constexpr):
    rows, columns = tl.program_id(0) * M + tl.arange(0, M), tl.arange(0, N)
    total = tl.zeros((M, N), out.dtype.element_ty)
    for start in range(0, k, K):
        along = start + tl.arange(0, K)
        left = tl.load(a + rows[:, None] * k + along[None, :])
        right = tl.load(b + columns[None, :] * k + along[:, None])
        total = tl.dot(left, right, total, max_num_imprecise_acc=PROMOTE, out_dtype=out.dtype.element_ty)
    tl.store(out + rows[:, None] * N + columns[None, :], total)


def triton_dot(a, b, rows=64, dtype=torch.float32, promote=None):
    """A tile of 64 rows compiles to wgmma on Hopper, and one of 16 to mma.sync."""
    out = torch.empty(len(a), len(b), dtype=dtype, device=a.device)
    _dot[(len(a) // rows,)](a, b, out, a.shape[1], rows, len(b), 128 // a.itemsize, promote)
    return out


def cublas(a, b, dtype=torch.float32, setting=None):
    matmul = torch.backends.cuda.matmul
    if setting:
        setattr(matmul, setting, True)
    try:
        return torch.mm(a, b.T) if a.dtype == dtype else torch.mm(a, b.T, out_dtype=dtype)
    finally:
        if setting:
            setattr(matmul, setting, False)


def cublas_fp8(a, b, fast):
    one = torch.ones((), device=a.device)
    return torch._scaled_mm(a, b.T, one, one, out_dtype=torch.float32, use_fast_accum=fast)


# name -> the operands, and the product.
PRODUCTS = {
    **{f"wgmma {name}": (name, name, triton_dot) for name in OPERANDS},
    **{f"mma.sync {name}": (name, name, partial(triton_dot, rows=16)) for name in ("bf16", "fp16", "tf32", "e4m3")},
    "wgmma e4m3 e5m2": ("e4m3", "e5m2", triton_dot),
    "wgmma fp16 into fp16": ("fp16", "fp16", partial(triton_dot, dtype=torch.float16)),
    "mma.sync fp16 into fp16": ("fp16", "fp16", partial(triton_dot, rows=16, dtype=torch.float16)),
    **{f"wgmma e4m3 promoted at {n}": ("e4m3", "e4m3", partial(triton_dot, promote=n)) for n in (32, 128)},
    **{f"cuBLAS {name}": (name, name, cublas) for name in ("bf16", "fp16")},
    "cuBLAS tf32": ("tf32", "tf32", partial(cublas, setting="allow_tf32")),
    "cuBLAS fp16 into fp16": ("fp16", "fp16", partial(cublas, dtype=torch.float16, setting="allow_fp16_accumulation")),
    "cuBLAS e4m3 fast": ("e4m3", "e4m3", partial(cublas_fp8, fast=True)),
    "cuBLAS e4m3": ("e4m3", "e4m3", partial(cublas_fp8, fast=False)),
}


def operands():
    rng = np.random.default_rng(0)
    return {
        f"{side} {name}": np.concatenate([spread(rng, (ROWS // len(bands), k), dtype, *band) for band in bands])
        for name, (dtype, k, bands) in OPERANDS.items()
        for side in "ab"
    }


def product(name, inputs):
    left, right, function = PRODUCTS[name]
    a, b = (to_torch(np.tile(inputs[key], (DEVICE_ROWS // ROWS, 1))).cuda() for key in (f"a {left}", f"b {right}"))
    return function(a, b)[:ROWS, :ROWS].float().cpu().numpy()


def main(path):
    inputs, outputs = operands(), {}
    for name in PRODUCTS:
        try:
            outputs[name] = product(name, inputs)
        except Exception as error:
            print(f"{name}: not recorded: {error}", file=sys.stderr)
    about = {
        "version": 1,
        "gpu": torch.cuda.get_device_name(),
        "torch": torch.__version__,
        "triton": triton.__version__,
        "operands": {name: PRODUCTS[name][:2] for name in outputs},
    }
    bits = {key: x.view(f"u{x.itemsize}") for key, x in inputs.items()}
    np.savez_compressed(path, about=json.dumps(about), **bits, **outputs)


if __name__ == "__main__":
    main(sys.argv[1])
