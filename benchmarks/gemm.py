"""The GEMM with both operands MX, and what an eager call costs the host."""

import math
from collections.abc import Callable
from functools import partial

import torch

import mxgpu
from benchmarks import peers
from benchmarks.products import Judge, gaussian
from benchmarks.tables import Table, checked_time, times
from benchmarks.timing import host_microseconds

SIZE = 8192
HOST_TARGET = 0.6
HOST_ROUNDS = 15


def both_mx() -> list[Table]:
    table = Table(f"GEMM, both operands MX, {SIZE}³, µs", ["Operands", "mxgpu", "cuBLAS bf16", "Time ratio", "Target"])
    for format in ("mxfp8_e4m3", "mxfp4"):
        a, b = (mxgpu.quantize(gaussian(SIZE, SIZE), format) for _ in range(2))
        ours = checked_time(partial(mxgpu.gemm, a, b), partial(Judge(a, b), accumulator=mxgpu.gemm_accumulator(a, b)))
        # Full-precision data, as a bf16 model has: short significands draw less power, and run faster.
        left, right = gaussian(SIZE, SIZE), gaussian(SIZE, SIZE)
        cublas = checked_time(partial(torch.mm, left, right.T), Judge(left, right))
        verdict = table.verdict(cublas / ours, 1 / 1.2, "≤ 1.2× the time")
        table.add(format, ours, cublas, times(ours / cublas), verdict)
    return [table.close()]


def host() -> list[Table]:
    table = Table("Host time of one eager call, µs", ["Call", "Library", "Time", "Target"])
    a, weight = gaussian(8, 4096), mxgpu.quantize(gaussian(6144, 4096), "mxfp4")
    parts = weight.data, weight.scales
    makers: dict[tuple[str, str], Callable[[], Callable[[], object]]] = {
        ("GEMM, M = 8", "Humming"): lambda: partial(peers.humming_layer(*parts, "mxfp4", [len(a)]), a),
        ("GEMM, M = 8", "mxgpu"): lambda: partial(mxgpu.gemm, a, mxgpu.prepare(weight)),
        ("GEMM, M = 8", "cuBLAS"): lambda: partial(torch.mm, a, mxgpu.dequantize(weight, torch.bfloat16).T),
        ("GEMM, M = 8", "triton_kernels"): lambda: peers.triton_kernels_layer(*parts)(a),
        ("quantize mxfp4", "mxgpu"): lambda: partial(mxgpu.quantize, a, "mxfp4"),
        ("quantize mxfp4", "triton_kernels"): lambda: peers.triton_kernels_quantize(a, "mxfp4"),
        ("dequantize mxfp4", "mxgpu"): lambda: partial(mxgpu.dequantize, weight, torch.bfloat16),
        ("dequantize mxfp4", "triton_kernels"): lambda: peers.triton_kernels_dequantize(*parts, "mxfp4"),
    }
    runs = {}
    for (call, library), make in makers.items():
        try:
            run = make()
            run()
            runs[call, library] = run
        except Exception as error:
            if library == "mxgpu":
                raise
            table.notes.append(f"{library}: {type(error).__name__}")
    # The calls take turns, so that a spell in which the host is slow meets all of them.
    rounds = [{name: host_microseconds(run) for name, run in runs.items()} for _ in range(HOST_ROUNDS)]
    least = {name: min(each[name] for each in rounds) for name in runs}
    humming = least.get(("GEMM, M = 8", "Humming"), math.nan)
    for (call, library), time in least.items():
        unit = f"≤ {HOST_TARGET}× Humming's GEMM"
        verdict = table.verdict(humming / time, 1 / HOST_TARGET, unit) if library == "mxgpu" else ""
        table.add(call, library, time, verdict)
    return [table.close()]
