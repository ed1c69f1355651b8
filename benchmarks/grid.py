"""The GEMMs on the layers of real models, beside Humming, cuBLAS and triton_kernels."""

import functools
import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

import mxgpu
from benchmarks import peers
from benchmarks.products import Judge, Matrix, gaussian
from benchmarks.shapes import DENSE_ROWS, GROUPED_ROWS, Layer, layers_of
from benchmarks.tables import Table, checked_time, times
from benchmarks.timing import release_memory
from mxgpu._gemm import hopper_table
from mxgpu._gemm.api import _problem
from mxgpu._gemm.table import choose

PEERS = ("Humming", "cuBLAS", "triton_kernels")


class Work(NamedTuple):
    """`mean` and `worst` are the targets for Humming's time over ours."""

    name: str
    weights: str
    mean: float
    worst: float
    fp8: bool = False


WORKS = [
    Work("bf16 × mxfp4", "mxfp4", 1.15, 0.95),
    Work("bf16 × nvfp4", "nvfp4", 1.05, 0.9),
    Work("bf16 × mxfp8", "mxfp8_e4m3", 1.05, 0.9),
    Work("FP8 × mxfp4", "mxfp4", 1.0, 0.85, fp8=True),
]


class Point(NamedTuple):
    """Times in µs. A peer that gave none has NaN."""

    work: Work
    layer: Layer
    rows: int
    ours: float
    theirs: dict[str, float]

    def speed_up(self, peer: str) -> float:
        return self.theirs[peer] / self.ours


def _offsets(layer: Layer, rows: int, dtype: torch.dtype = torch.int32) -> torch.Tensor | None:
    return torch.tensor(layer.edges(rows), dtype=dtype, device="cuda") if layer.groups else None


def _judge(a: Matrix, b: Matrix, layer: Layer) -> Judge:
    return Judge(a, b, layer.edges(a.shape[0]) if layer.groups else None)


class Product:
    """mxgpu on one layer. FP8 activations are quantized inside the timed call, as Humming's are."""

    def __init__(self, work: Work, layer: Layer) -> None:
        self._layer, self._accumulate = layer, "fp8" if work.fp8 else "float32"
        tensor_scale = 1.0 if work.weights == "nvfp4" else None
        self.weight = mxgpu.quantize(gaussian(*layer.shape), work.weights, tensor_scale=tensor_scale)
        self._prepared = mxgpu.prepare(self.weight, accumulate=self._accumulate)

    def _left(self, a: torch.Tensor) -> Matrix:
        return mxgpu.quantize(a, "e4m3:row:float32") if self._accumulate == "fp8" else a

    def ranked(self, a: torch.Tensor) -> list[mxgpu.GemmConfig]:
        problem = _problem(self._left(a), self._prepared, self._accumulate)
        return hopper_table.ranked(choose(problem).kernel, problem)

    def time(self, a: torch.Tensor, config: mxgpu.GemmConfig | None = None) -> float:
        offsets = _offsets(self._layer, len(a))
        how: dict[str, Any] = {"accumulate": self._accumulate, "config": config}

        def call() -> torch.Tensor:
            if offsets is None:
                return mxgpu.gemm(self._left(a), self._prepared, **how)
            return mxgpu.grouped_gemm(self._left(a), self._prepared, offsets, **how)

        accumulator = mxgpu.gemm_accumulator(self._left(a), self._prepared, **how)
        return checked_time(call, partial(_judge(self._left(a), self.weight, self._layer), accumulator=accumulator))


@functools.cache
def _cublas(layer: Layer) -> dict[int, float]:
    """On weights that were never quantized. Groups go through `torch._grouped_mm`."""
    weight, found = gaussian(*layer.shape), {}
    for rows in layer.rows:
        a, offsets = gaussian(rows, layer.k), _offsets(layer, rows)
        call = partial(torch.mm, a, weight.T) if offsets is None else peers.torch_grouped_gemm(a, weight, offsets)
        found[rows] = checked_time(call, _judge(a, weight, layer))
    return found


def _points(work: Work, layer: Layer, table: Table) -> Iterator[Point]:
    product = Product(work, layer)
    parts = product.weight.data, product.weight.scales
    humming_layer = functools.cache(partial(peers.humming_layer, *parts, work.weights, layer.rows, work.fp8))
    triton_layer = functools.cache(partial(peers.triton_kernels_layer, *parts))

    def humming(a: torch.Tensor) -> Callable[[], torch.Tensor]:
        return partial(humming_layer(), a, _offsets(layer, len(a), torch.int64))

    def triton_kernels(a: torch.Tensor, warps: int) -> Callable[[], torch.Tensor]:
        return triton_layer(warps)(a, _offsets(layer, len(a)))

    for rows in layer.rows:
        a = gaussian(rows, layer.k)
        judge = _judge(a, product.weight, layer)
        theirs = {"cuBLAS": _cublas(layer)[rows], "triton_kernels": math.nan}
        release_memory()
        ours = product.time(a)
        theirs["Humming"] = table.peer("Humming", partial(humming, a), judge)
        if work == WORKS[0]:
            both = [table.peer("triton_kernels", partial(triton_kernels, a, warps), judge) for warps in (4, 8)]
            theirs["triton_kernels"] = float(np.fmin(*both))
        yield Point(work, layer, rows, ours, theirs)


@functools.cache
def measure(form: str, only_held_out: bool) -> tuple[Point, ...]:
    """`form` is "Dense" or "Grouped". Prints every point as it goes."""
    rows = DENSE_ROWS if form == "Dense" else GROUPED_ROWS
    table = Table(f"{form}: µs, and Humming's time over that", ["Work", "Layer", *(f"M = {m}" for m in rows)])
    points: list[Point] = []
    for work in WORKS:
        for layer in layers_of(form, only_held_out):
            line = list(_points(work, layer, table))
            name = f"{layer.name}, {' × '.join(map(str, layer.shape))}{', held out' if layer.held_out else ''}"
            table.add(work.name, name, *(f"{each.ours:.1f}, {times(each.speed_up('Humming'))}" for each in line))
            points += line
    table.close()
    return tuple(points)


def mean_and_worst(points: Sequence[Point], peer: str) -> tuple[float, float]:
    """NaN unless the peer has a time at every point."""
    ratios = [point.speed_up(peer) for point in points]
    if any(map(math.isnan, ratios)):
        return math.nan, math.nan
    return statistics.geometric_mean(ratios), min(ratios)


def report(form: str, only_held_out: bool = False) -> list[Table]:
    points = measure(form, only_held_out)
    title = f"{form}: each peer's time over ours, as geometric mean and worst point"
    table = Table(title, ["Work", "Layers", *PEERS, "Target for the mean", "For the worst"])
    for work in WORKS:
        for held_out in sorted({point.layer.held_out for point in points}):
            chosen = [point for point in points if point.work == work and point.layer.held_out == held_out]
            figures = [mean_and_worst(chosen, peer) for peer in PEERS]
            cells = ["n/a" if math.isnan(mean) else f"{times(mean)}, {times(worst)}" for mean, worst in figures]
            targets = zip(figures[0], (work.mean, work.worst), strict=True)
            verdicts = [table.verdict(reached, target, "≥ {:.2f}×") for reached, target in targets]
            table.add(work.name, "held out" if held_out else "fitted", *cells, *verdicts)
    return [table.close()]
