"""Speed of the accumulator models beside mmasim, and of the exact product, on one core.

OMP_NUM_THREADS=1 python benchmarks/accumulators.py
"""

import time
from collections.abc import Callable

import ml_dtypes
import numpy as np
import torch
from mmasim.nv_ptx.sim import WGMMA

import mxref

M, N, K = 128, 256, 1024
MODELS = {
    "hopper_16bit": (ml_dtypes.bfloat16, torch.bfloat16, "m64n256k16.f32.bf16.bf16"),
    "hopper_fp8": (ml_dtypes.float8_e4m3fn, torch.float8_e4m3fn, "m64n256k32.f32.e4m3.e4m3"),
}


def seconds(function: Callable[..., object], *arguments: object) -> float:
    """The least CPU time of three calls."""
    times = []
    for _ in range(3):
        start = time.process_time()
        function(*arguments)
        times.append(time.process_time() - start)
    return min(times)


def simulate(instruction: WGMMA, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.cat([instruction(rows, b.T, torch.zeros(len(rows), len(b))) for rows in a.split(instruction.m)])


def main() -> None:
    torch.set_num_threads(1)
    rng = np.random.default_rng(0)
    print(f"{M} x {N} x {K}, million multiply-adds a second")
    for name, (dtype, torch_dtype, instruction) in MODELS.items():
        a, b = (rng.standard_normal((rows, K)).astype(dtype) for rows in (M, N))
        tensors = [torch.from_numpy(x.astype(np.float32)).to(torch_dtype) for x in (a, b)]
        simulator = WGMMA("Hopper", instruction)
        assert np.array_equal(simulate(simulator, *tensors).numpy(), mxref.gemm(a, b, np.float32, name))
        ours = M * N * K / seconds(mxref.gemm, a, b, np.float32, name) / 1e6
        theirs = M * N * K / seconds(simulate, simulator, *tensors) / 1e6
        print(f"{name:14} mxref {ours:6.0f}   mmasim {theirs:5.1f}   {ours / theirs:.1f}x")
    print("exact product, 1024 x 1024 x 1024, seconds")
    x, y = rng.standard_normal((2, 1024, 1024), np.float32)
    pairs = {
        "mxfp8 x mxfp8": (mxref.quantize(x, "mxfp8"), mxref.quantize(y, "mxfp8")),
        "bf16 x mxfp4": (x.astype(ml_dtypes.bfloat16), mxref.quantize(y, "mxfp4")),
        "nvfp4 x nvfp4": (mxref.quantize(x, "nvfp4"), mxref.quantize(y, "nvfp4")),
    }
    for name, pair in pairs.items():
        print(f"{name:14} {seconds(mxref.gemm, *pair):.2f}")


if __name__ == "__main__":
    main()
