"""The fused quantizers against a copy."""

from functools import partial
from itertools import product

import torch

import mxgpu
import mxref
from benchmarks.casts import DTYPES, OF_COPY, SIZE, TARGET, of_copy
from benchmarks.tables import Table, sample
from benchmarks.timing import microseconds, release_memory
from conformance import assert_conforms

FORMATS = ("mxfp4", "mxfp8_e4m3", "nvfp4", "e4m3:1x128:float32", "e4m3:row:float32")
# How many tensors of values each one reads or writes. The weight stays in the cache, and is not counted.
PASSES = {"silu_mul_quantize": 2, "rms_norm_quantize": 1, "add_rms_norm_quantize": 3}
# A norm's program holds a whole row, so its speed depends on the length. These are real models' hidden sizes.
LENGTHS = (2048, 2880, 3584, 4096, 5120, 6144, 7168, 8192)
_EPS = 1e-6


def _share(operation: str, format: str, dtype: torch.dtype = torch.bfloat16, length: int = SIZE) -> float:
    """Of copy. A residual changes with every call, so the call that is checked comes first."""
    release_memory()
    gaussian, height = partial(torch.randn, dtype=dtype, device="cuda"), SIZE * SIZE // length
    x, other, weight, rows = gaussian(height, length), gaussian(height, length), gaussian(length), sample(height, 2)
    matrices = (x,) if PASSES[operation] == 1 else (x, other)
    rest = () if operation == "silu_mul_quantize" else (weight, _EPS)
    scale = torch.full((), 0.01, device="cuda") if mxref.get_format(format).has_tensor_scale else None
    call = partial(getattr(mxgpu, operation), *matrices, *rest, format, tensor_scale=scale)

    inputs = [*(matrix[rows] for matrix in matrices), *rest, *([] if scale is None else [scale])]
    mx = call()
    result = [mx.data[rows], mx.scales[rows], *([other[rows]] if operation == "add_rms_norm_quantize" else [])]
    assert_conforms(operation, format, inputs=inputs, result=result, exact=True)
    return of_copy(PASSES[operation] * x.nbytes + mx.data.nbytes + mx.scales.nbytes, microseconds(call))


def _by_dtype() -> Table:
    headings = [str(dtype).removeprefix("torch.") for dtype in DTYPES]
    table = Table(f"Fused quantizers, {SIZE} × {SIZE}, as a share of copy", ["Operation", *headings, "Target"])
    for operation, format in product(PASSES, FORMATS):
        shares = [_share(operation, format, dtype) for dtype in DTYPES]
        verdict = table.verdict(min(shares), TARGET, OF_COPY)
        table.add(f"{operation} {format}", *(f"{share:.0%}" for share in shares), verdict)
    return table.close()


def _by_length() -> Table:
    table = Table("Norms of as many bf16 values, by the length of a row", ["Operation", *map(str, LENGTHS)])
    for operation, format in product(("rms_norm_quantize", "add_rms_norm_quantize"), FORMATS):
        table.add(f"{operation} {format}", *(f"{_share(operation, format, length=length):.0%}" for length in LENGTHS))
    return table.close()


def report() -> list[Table]:
    return [_by_dtype(), _by_length()]
