"""Swizzle speed against a copy, beside triton_kernels and torchao. Run `python -m benchmarks.layouts` on a GPU."""

import sys
from collections.abc import Callable
from functools import partial

import torch

import mxgpu
import mxref
from benchmarks import peers
from benchmarks.timing import copy_bandwidth, microseconds

TARGET = 0.70
# The packed bytes of a 16384 × 16384 weight, and as many bytes of scales.
SHAPES = {"e2m1": (16384, 8192), "scales": (65536, 2048)}
PEERS = {
    "hopper_value_mma3": ("triton_kernels", peers.triton_kernels_hopper_swizzle),
    "blackwell_scale": ("torchao", peers.torchao_blackwell_swizzle),
}


def report(label: str, call: Callable[[], object], moved: int) -> float:
    """Print one row, and give its share of the copy's speed."""
    time = microseconds(call)
    share = moved / time / 1000 / copy_bandwidth()
    print(f"| {label} | {time:,.1f} | {moved / time / 1000:,.0f} | {share:.0%} |", flush=True)
    return share


def measure(layout: mxref.Layout) -> list[float]:
    plain = torch.randint(256, SHAPES[layout.holds], dtype=torch.uint8, device="cuda")
    shares = []
    for axis, data in ((-1, plain), (-2, plain.mT.contiguous())):
        swizzle = partial(mxgpu.swizzle, data, layout, axis=axis)
        unswizzle = partial(mxgpu.unswizzle, swizzle(), layout, data.shape, axis=axis)
        if not torch.equal(unswizzle(), data):
            raise AssertionError(f"{layout.name}, axis {axis}: the bytes did not come back")
        shares.append(report(f"{layout.name} | swizzle, axis {axis}", swizzle, 2 * plain.nbytes))
        shares.append(report(f"{layout.name} | unswizzle, axis {axis}", unswizzle, 2 * plain.nbytes))
    if layout.name in PEERS:
        library, make = PEERS[layout.name]
        try:
            report(f"{layout.name} | swizzle, {library}", make(plain), 2 * plain.nbytes)
        except Exception as error:
            print(f"| {layout.name} | swizzle, {library} | not measured: {type(error).__name__} | | |")
    return shares


def main() -> int:
    if not torch.cuda.is_available():
        print("This benchmark needs a CUDA GPU.", file=sys.stderr)
        return 2
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; copy {copy_bandwidth():,.0f} GB/s\n")
    print("| Layout | Operation | µs | GB/s | Of copy |\n|---|---|---|---|---|")
    slowest = min(share for layout in mxref.LAYOUTS.values() for share in measure(layout))
    print(f"\nSlowest: {slowest:.0%} of copy; the target is {TARGET:.0%}.")
    return int(slowest < TARGET)


if __name__ == "__main__":
    sys.exit(main())
