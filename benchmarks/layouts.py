"""Swizzle speed against a copy, beside triton_kernels and torchao."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial

import torch

import mxgpu
import mxref
from benchmarks import peers
from benchmarks.tables import checked_time, require
from benchmarks.timing import copy_bandwidth

TARGET = 0.70
# The packed bytes of a 16384 × 16384 weight, and as many bytes of scales.
SHAPES = {"e2m1": (16384, 8192), "scales": (65536, 2048)}
PEERS = {
    "hopper_value_mma3": ("triton_kernels", peers.triton_kernels_hopper_swizzle),
    "blackwell_scale": ("torchao", peers.torchao_blackwell_swizzle),
}


@dataclass(frozen=True)
class Figure:
    """One timed call whose result equalled the reference. A peer that failed has a `problem` in place of a time."""

    layout: str
    operation: str
    library: str
    microseconds: float = float("nan")
    gigabytes_per_second: float = float("nan")
    problem: str = ""

    @property
    def of_copy(self) -> float:
        return self.gigabytes_per_second / copy_bandwidth()


def _timed(layout: str, operation: str, library: str, call: Callable[[], torch.Tensor], right: torch.Tensor) -> Figure:
    def check(result: torch.Tensor) -> None:
        require(
            torch.equal(result.view(torch.uint8).reshape(right.shape), right), f"{library}'s {operation} of {layout}"
        )

    time = checked_time(call, check)
    return Figure(layout, operation, library, time, 2 * right.nbytes / time / 1000)


def _figures(layout: mxref.Layout, plain: torch.Tensor, swizzled: torch.Tensor, with_peers: bool) -> Iterator[Figure]:
    transposed = plain.mT.contiguous(), swizzled if layout.flat else swizzled.mT
    for axis, (data, moved) in ((-1, (plain, swizzled)), (-2, transposed)):
        swizzle = partial(mxgpu.swizzle, data, layout, axis=axis)
        yield _timed(layout.name, f"swizzle, axis {axis}", "mxgpu", swizzle, moved)
        unswizzle = partial(mxgpu.unswizzle, moved, layout, data.shape, axis=axis)
        yield _timed(layout.name, f"unswizzle, axis {axis}", "mxgpu", unswizzle, data)
    if with_peers and layout.name in PEERS:
        library, make = PEERS[layout.name]
        try:
            yield _timed(layout.name, "swizzle, axis -1", library, make(plain), swizzled)
        except Exception as error:
            yield Figure(layout.name, "swizzle, axis -1", library, problem=f"{type(error).__name__}: {error}"[:200])


def measure(with_peers: bool = True, device: str = "cuda") -> Iterator[Figure]:
    """Every layout, both ways along both axes. A wrong result from mxgpu raises."""
    plain = {holds: torch.randint(256, shape, dtype=torch.uint8, device=device) for holds, shape in SHAPES.items()}
    on_host = {holds: tensor.cpu().numpy() for holds, tensor in plain.items()}
    layouts = list(mxref.LAYOUTS.values())
    with ThreadPoolExecutor() as pool:
        references = list(pool.map(lambda layout: mxref.swizzle(on_host[layout.holds], layout), layouts))
    for layout, reference in zip(layouts, references, strict=True):
        yield from _figures(layout, plain[layout.holds], torch.from_numpy(reference).to(device), with_peers)
