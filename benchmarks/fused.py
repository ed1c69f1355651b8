"""The fused quantizers against a copy."""

from functools import partial

import torch

import mxgpu
import mxref
from benchmarks.casts import OF_COPY, SIZE, TARGET, of_copy
from benchmarks.products import gaussian
from benchmarks.tables import Table, sample
from benchmarks.timing import microseconds
from conformance import assert_conforms

FORMATS = ("mxfp4", "mxfp8_e4m3", "nvfp4", "e4m3:1x128:float32", "e4m3:row:float32")
# How many tensors of values each one reads or writes. The weight stays in the cache, and is not counted.
PASSES = {"silu_mul_quantize": 2, "rms_norm_quantize": 1, "add_rms_norm_quantize": 3}
_EPS = 1e-6


def _measure(operation: str, format: str) -> tuple[float, float]:
    """The time, and the share of copy. A residual changes with every call, so the call that is checked comes first."""
    x, other, weight, rows = gaussian(SIZE, SIZE), gaussian(SIZE, SIZE), gaussian(SIZE), sample(SIZE, 2)
    matrices = (x,) if PASSES[operation] == 1 else (x, other)
    rest = () if operation == "silu_mul_quantize" else (weight, _EPS)
    scale = torch.full((), 0.01, device="cuda") if mxref.get_format(format).has_tensor_scale else None
    call = partial(getattr(mxgpu, operation), *matrices, *rest, format, tensor_scale=scale)

    inputs = [*(matrix[rows] for matrix in matrices), *rest, *([] if scale is None else [scale])]
    mx = call()
    result = [mx.data[rows], mx.scales[rows], *([other[rows]] if operation == "add_rms_norm_quantize" else [])]
    assert_conforms(operation, format, inputs=inputs, result=result, exact=True)
    time = microseconds(call)
    return time, of_copy(PASSES[operation] * x.nbytes + mx.data.nbytes + mx.scales.nbytes, time)


def report() -> list[Table]:
    table = Table(f"Fused quantizers, {SIZE} × {SIZE} bf16, µs", ["Operation", "mxgpu", "Of copy", "Target"])
    for operation in PASSES:
        for format in FORMATS:
            time, share = _measure(operation, format)
            table.add(f"{operation} {format}", time, f"{share:.0%}", table.verdict(share, TARGET, OF_COPY))
    return [table.close()]
