"""The GEMMs beside cuBLAS, Humming, triton_kernels and `torch._grouped_mm`."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import torch

import mxgpu
import mxref
from benchmarks import peers
from benchmarks.tables import Table, checked_time, lines_on_host, on_host, require, sample, times
from benchmarks.timing import host_microseconds

SIZE = 8192
DENSE_TARGETS = {1: 1.0, 16: 1.0, 64: 1.0, 256: 0.9, 1024: 0.9, 8192: 0.9}
NEARBY = [(m, n, k) for n, k in ((SIZE, SIZE), (4096, 2880), (14336, 4096), (4096, 14336)) for m in (3, 300)]
GROUPS, GROUPED_N, GROUPED_K = 32, 5760, 2880
DENSE_TITLE = f"GEMM, bf16 × mxfp4, N = K = {SIZE}, µs"
GROUPED_TITLE = f"Grouped GEMM, bf16 × mxfp4, {GROUPS} groups, N = {GROUPED_N}, K = {GROUPED_K}, µs"
_Matrix = torch.Tensor | mxgpu.MXTensor


def _random(*shape: int) -> torch.Tensor:
    return torch.randn(*shape, dtype=torch.bfloat16, device="cuda")


@dataclass
class _Judge:
    """Checks sampled rows and columns: ours in every bit on Hopper, and the peers by the bound of their sums."""

    a: _Matrix
    b: _Matrix

    def __call__(self, result: torch.Tensor, accumulator: str | None = None) -> None:
        rows, columns = sample(self.a.shape[0], 8), sample(self.b.shape[0], 64)
        a, b = (
            lines_on_host(each, lines) if isinstance(each, mxgpu.MXTensor) else on_host(each[lines])
            for each, lines in ((self.a, rows), (self.b, columns))
        )
        actual = on_host(result[rows][:, columns])
        if accumulator and torch.cuda.get_device_capability() == (9, 0):
            require(actual.tobytes() == mxref.gemm(a, b, ml_dtypes.bfloat16, accumulator).tobytes(), "the product")
        else:
            bound = mxref.error_bound(a, b, ml_dtypes.bfloat16, accumulator or "hopper_16bit")
            if accumulator is None:
                # A peer may round partial sums to bf16. This only keeps a time for nonsense out of the table.
                bound = bound + math.sqrt(self.a.shape[1]) / 16
            require((np.abs(actual.astype(float) - mxref.gemm(a, b, np.float64)) <= bound).all(), "the product")


def _ours(a: _Matrix, plain: mxgpu.MXTensor, b: mxgpu.MXTensor) -> float:
    return checked_time(partial(mxgpu.gemm, a, b), partial(_Judge(a, plain), accumulator=mxgpu.gemm_accumulator(a, b)))


def _cublas(a: _Matrix, b: mxgpu.MXTensor) -> float:
    left = mxgpu.dequantize(a, torch.bfloat16) if isinstance(a, mxgpu.MXTensor) else a
    return checked_time(partial(torch.mm, left, mxgpu.dequantize(b, torch.bfloat16).T), _Judge(a, b))


def _triton_kernels(table: Table, check: Callable[[torch.Tensor], None], *operands: torch.Tensor | None) -> float:
    makers = (partial(peers.triton_kernels_gemm, *operands, warps=warps) for warps in (4, 8))
    return float(np.fmin.reduce([table.peer("triton_kernels", make, check) for make in makers]))


@functools.cache
def _square_weight() -> mxgpu.MXTensor:
    return mxgpu.quantize(_random(SIZE, SIZE), "mxfp4")


@functools.cache
def _humming_layer() -> Callable[[torch.Tensor], torch.Tensor]:
    return peers.humming_layer(_square_weight().data, _square_weight().scales)


def _humming(a: torch.Tensor) -> Callable[[], torch.Tensor]:
    return partial(_humming_layer(), a)


def dense() -> list[Table]:
    columns = ["M", "mxgpu", "Humming", "Speed-up", "cuBLAS, bf16 weights", "triton_kernels", "Target"]
    table, weight = Table(DENSE_TITLE, columns), _square_weight()
    prepared = mxgpu.prepare(weight)
    for m, target in DENSE_TARGETS.items():
        a = _random(m, SIZE)
        ours, humming = _ours(a, weight, prepared), table.peer("Humming", partial(_humming, a), _Judge(a, weight))
        others = _cublas(a, weight), _triton_kernels(table, _Judge(a, weight), a, weight.data, weight.scales)
        verdict = table.verdict(humming / ours, target, "≥ {:.1f}× Humming")
        table.add(str(m), ours, humming, times(humming / ours), *others, verdict)
    return [table.close()]


def nearby() -> list[Table]:
    table = Table("GEMM, bf16 × mxfp4, other shapes, µs", ["M × N × K", "mxgpu", "cuBLAS, bf16 weights", "Speed-up"])
    for m, n, k in NEARBY:
        a, weight = _random(m, k), mxgpu.quantize(_random(n, k), "mxfp4")
        ours, cublas = _ours(a, weight, mxgpu.prepare(weight)), _cublas(a, weight)
        table.add(f"{m} × {n} × {k}", ours, cublas, times(cublas / ours))
    return [table.close()]


def both_mx() -> list[Table]:
    table = Table(f"GEMM, both operands MX, {SIZE}³, µs", ["Operands", "mxgpu", "cuBLAS bf16", "Time ratio", "Target"])
    for format in ("mxfp8_e4m3", "mxfp4"):
        a, b = (mxgpu.quantize(_random(SIZE, SIZE), format) for _ in range(2))
        ours = _ours(a, b, b)
        # Full-precision data, as a bf16 model has: short significands draw less power, and run faster.
        left, right = _random(SIZE, SIZE), _random(SIZE, SIZE)
        cublas = checked_time(partial(torch.mm, left, right.T), _Judge(left, right))
        verdict = table.verdict(cublas / ours, 1 / 1.2, "≤ 1.2× the time")
        table.add(format, ours, cublas, times(ours / cublas), verdict)
    return [table.close()]


def _check_groups(
    a: torch.Tensor, b: mxgpu.MXTensor, edges: list[int], result: torch.Tensor, accumulator: str | None = None
) -> None:
    for group in range(GROUPS):
        rows = slice(edges[group], edges[group + 1])
        if len(a[rows]):
            _Judge(a[rows], mxgpu.MXTensor(b.data[group], b.scales[group], b.format))(result[rows], accumulator)


def grouped() -> list[Table]:
    columns = ["Rows in all", "mxgpu", "`torch._grouped_mm`, bf16 weights", "triton_kernels", "Speed-up", "Target"]
    table = Table(GROUPED_TITLE, columns)
    weights = mxgpu.quantize(_random(GROUPS, GROUPED_N, GROUPED_K), "mxfp4")
    prepared, widened = mxgpu.prepare(weights), mxgpu.dequantize(weights, torch.bfloat16)
    for rows in (128, 2048, 32768):
        # Each row goes to a random group, as a router sends it.
        edges = [0, *np.random.default_rng(rows).multinomial(rows, [1 / GROUPS] * GROUPS).cumsum().tolist()]
        a, offsets = _random(rows, GROUPED_K), torch.tensor(edges, dtype=torch.int32, device="cuda")
        check = partial(_check_groups, a, weights, edges)
        exact = partial(check, accumulator=mxgpu.gemm_accumulator(a, prepared))
        ours = checked_time(partial(mxgpu.grouped_gemm, a, prepared, offsets), exact)
        torch_time = table.peer("torch._grouped_mm", partial(peers.torch_grouped_gemm, a, widened, offsets), check)
        triton_time = _triton_kernels(table, check, a, weights.data, weights.scales, offsets)
        if rows < 32768:
            ratio, target, unit = float(np.minimum(torch_time, triton_time)) / ours, 1.1, "≥ {}× the faster peer"
        else:
            ratio, target, unit = triton_time / ours, 1.3, "≥ {}× triton_kernels"
        table.add(str(rows), ours, torch_time, triton_time, times(ratio), table.verdict(ratio, target, unit))
    return [table.close()]


def host() -> list[Table]:
    table = Table("Host time of one eager call, µs", ["Call", "Library", "Time"])
    a, weight = _random(16, SIZE), _square_weight()
    makers: dict[tuple[str, str], Callable[[], Callable[[], object]]] = {
        ("GEMM, M = 16", "mxgpu"): lambda: partial(mxgpu.gemm, a, mxgpu.prepare(weight)),
        ("GEMM, M = 16", "cuBLAS"): lambda: partial(torch.mm, a, mxgpu.dequantize(weight, torch.bfloat16).T),
        ("GEMM, M = 16", "Humming"): lambda: _humming(a),
        ("GEMM, M = 16", "triton_kernels"): lambda: peers.triton_kernels_gemm(a, weight.data, weight.scales),
        ("quantize mxfp4", "mxgpu"): lambda: partial(mxgpu.quantize, a, "mxfp4"),
        ("quantize mxfp4", "triton_kernels"): lambda: peers.triton_kernels_quantize(a, "mxfp4"),
        ("dequantize mxfp4", "mxgpu"): lambda: partial(mxgpu.dequantize, weight, torch.bfloat16),
        ("dequantize mxfp4", "triton_kernels"): lambda: peers.triton_kernels_dequantize(*parts, "mxfp4"),
    }
    parts = weight.data, weight.scales
    for (call, library), make in makers.items():
        try:
            table.add(call, library, min(host_microseconds(make()) for _ in range(3)))
        except Exception as error:
            if library == "mxgpu":
                raise
            table.notes.append(f"{library}: {type(error).__name__}")
    return [table.close()]
