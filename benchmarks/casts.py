"""quantize and dequantize against a copy, beside triton_kernels and compiled torchao."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import mxgpu
import mxref
from benchmarks import peers
from benchmarks.tables import Table, checked_time, lines_on_host, on_host, require, sample, times
from benchmarks.timing import copy_bandwidth, release_memory
from mxgpu._arguments import SPELLED

SIZE = 16384
OF_COPY = "≥ {:.0%} of copy"
_OVER_PEER = "≥ {:.1f}× triton_kernels"


class Row(NamedTuple):
    operation: str
    format: str
    axis: int
    dtype: torch.dtype = torch.bfloat16


TARGETS = {
    Row("quantize", "mxfp4", -1): (0.85, OF_COPY),
    Row("quantize", "mxfp8_e4m3", -1): (0.95, OF_COPY),
    Row("dequantize", "mxfp4", -1): (1.2, _OVER_PEER),
    Row("dequantize", "mxfp8_e4m3", -1): (1.0, _OVER_PEER),
    **{
        Row(operation, format, 0): (0.85, OF_COPY)
        for operation in ("quantize", "dequantize")
        for format in ("mxfp4", "mxfp8_e4m3")
    },
}
TARGET = 0.85
FORMATS = (*mxref.FORMATS, *SPELLED)
DTYPES = (torch.bfloat16, torch.float16, torch.float32)
COLUMNS = [(axis, dtype) for axis in (-1, 0) for dtype in DTYPES]


def of_copy(size: int, microseconds: float) -> float:
    return size / microseconds / 1000 / copy_bandwidth()


class _Cast:
    """One row's input, and the checks of a result on some whole lines of it."""

    def __init__(self, row: Row, x: torch.Tensor) -> None:
        self.row, self.x = row, x.to(row.dtype)
        self.mx = mxgpu.quantize(self.x, row.format, row.axis)
        description = mxref.get_format(row.format)
        height = description.block_rows
        # A scale for the tensor or a column is known only once all of it has been read, and no cache holds that much.
        spans_rows = height == mxref.WHOLE or (description.block_size == mxref.WHOLE and row.axis == 0)
        reads = 2 if spans_rows and row.operation == "quantize" else 1
        self.bytes = reads * self.x.nbytes + self.mx.data.nbytes + self.mx.scales.nbytes
        if height == mxref.WHOLE:
            self.lines = torch.cat([sample(SIZE, 64), self._along_rows(self.x).abs().amax(1).argmax()[None]])
        else:
            firsts = height * sample(SIZE // height, max(64 // height, 1))
            self.lines = (firsts[:, None] + torch.arange(height, device=x.device)).flatten()

    def _along_rows(self, matrix: Any) -> Any:
        return matrix.mT if self.row.axis == 0 else matrix

    def check_quantized(self, mx: mxgpu.MXTensor, rule: str = "floor") -> None:
        actual = lines_on_host(self._along_rows(mx), self.lines)
        values = on_host(self._along_rows(self.x)[self.lines])
        right = mxref.quantize(values, self.row.format, -1, rule, tensor_scale=actual.tensor_scale)
        require(np.array_equal(actual.codes, right.codes) and np.array_equal(actual.scales, right.scales), "quantize")

    def check_pair(self, pair: tuple[torch.Tensor, torch.Tensor], rule: str) -> None:
        self.check_quantized(mxgpu.MXTensor(*pair, self.row.format, axis=self.row.axis), rule)

    def check_dequantized(self, values: torch.Tensor) -> None:
        actual = on_host(self._along_rows(values)[self.lines])
        right = mxref.dequantize(lines_on_host(self._along_rows(self.mx), self.lines), actual.dtype)
        require(actual.tobytes() == right.tobytes(), "dequantize")

    def ours(self) -> float:
        if self.row.operation == "dequantize":
            return checked_time(partial(mxgpu.dequantize, self.mx, self.row.dtype), self.check_dequantized)
        call = partial(mxgpu.quantize, self.x, self.row.format, self.row.axis, tensor_scale=self.mx.tensor_scale)
        return checked_time(call, self.check_quantized)

    def theirs(self, table: Table) -> tuple[float, float]:
        _, format, axis, dtype = self.row
        make: Callable[[], Any]
        if self.row.operation == "dequantize":
            make = partial(peers.triton_kernels_dequantize, self.mx.data, self.mx.scales, format, dtype, axis)
            return table.peer("triton_kernels", make, self.check_dequantized), math.nan
        make = partial(peers.triton_kernels_quantize, self.x, format, axis)
        first = table.peer("triton_kernels", make, partial(self.check_pair, rule="round_up"))
        make = partial(peers.torchao_quantize, self.x, format)
        return first, table.peer("torchao", make, partial(self.check_pair, rule="floor")) if axis else math.nan

    def of_copy(self, time: float) -> float:
        return of_copy(self.bytes, time)


def _beside_peers(x: torch.Tensor) -> Table:
    columns = ["Operation", "mxgpu", "Of copy", "triton_kernels", "Speed-up", "torchao, compiled", "Target"]
    table = Table(f"Casts, {SIZE} × {SIZE} bf16, µs", columns)
    for row, (target, unit) in TARGETS.items():
        cast = _Cast(row, x)
        ours, (triton_kernels, torchao) = cast.ours(), cast.theirs(table)
        verdict = table.verdict(cast.of_copy(ours) if unit == OF_COPY else triton_kernels / ours, target, unit)
        name = f"{row.operation} {row.format}, {'last' if row.axis else 'first'} axis"
        table.add(
            name, ours, f"{cast.of_copy(ours):.0%}", triton_kernels, times(triton_kernels / ours), torchao, verdict
        )
    return table.close()


def _share(row: Row, x: torch.Tensor) -> float:
    release_memory()
    cast = _Cast(row, x)
    return cast.of_copy(cast.ours())


def _finding_tensor_scale(row: Row, x: torch.Tensor) -> float:
    cast = _Cast(row, x)
    time = checked_time(partial(mxgpu.quantize, cast.x, row.format, row.axis), cast.check_quantized)
    return of_copy(cast.bytes + cast.x.nbytes, time)


def _every_cast(x: torch.Tensor) -> Table:
    headings = [f"{str(dtype).removeprefix('torch.')}, {'last' if axis else 'first'} axis" for axis, dtype in COLUMNS]
    table = Table(f"Every cast, {SIZE} × {SIZE}, as a share of copy", ["Operation", *headings, "Target"])

    def add(name: str, measure: Callable[[Row, torch.Tensor], float], operation: str, format: str) -> None:
        shares = [measure(Row(operation, format, *column), x) for column in COLUMNS]
        table.add(name, *(f"{share:.0%}" for share in shares), table.verdict(min(shares), TARGET, OF_COPY))

    for operation in ("quantize", "dequantize"):
        for format in FORMATS:
            add(f"{operation} {format}", _share, operation, format)
    add("quantize nvfp4, finding its tensor scale", _finding_tensor_scale, "quantize", "nvfp4")
    return table.close()


def report() -> list[Table]:
    x = torch.randn(SIZE, SIZE, device="cuda")
    return [_beside_peers(x), _every_cast(x)]
