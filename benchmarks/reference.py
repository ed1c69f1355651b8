"""The reference's casts beside eager torchao, on one CPU core. Exits 1 if a ratio misses its target.

Run it as `python -m benchmarks.reference`. Times are CPU times, the two sides taking turns.
"""

import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import numpy as np
import torch
from torchao.prototype.mx_formats.mx_tensor import to_dtype, to_mx

import mxref

SIZE = 4096
ROUNDS = 7
# format: torchao's element dtype, and the speed-ups wanted for quantize and dequantize
CASES = {"mxfp4": (torch.float4_e2m1fn_x2, 8, 4), "mxfp8_e4m3": (torch.float8_e4m3fn, 2, 4)}


def cpu_seconds(call: Callable[[], object]) -> float:
    start = time.process_time()
    call()
    return time.process_time() - start


def race(name: str, ours: Callable[[], object], theirs: Callable[[], object], target: float) -> bool:
    """Print both rates in millions of elements a second, and say whether their ratio reaches `target`."""
    ours(), theirs()
    rounds = [(cpu_seconds(ours), cpu_seconds(theirs)) for _ in range(ROUNDS)]
    our_rate, their_rate = (SIZE**2 / 1e6 / statistics.median(side) for side in zip(*rounds, strict=True))
    ratio = our_rate / their_rate
    verdict = "met" if ratio >= target else "MISSED"
    print(f"| {name} | {our_rate:.0f} | {their_rate:.0f} | {ratio:.1f}× | {target}× {verdict} |", flush=True)
    return ratio >= target


def race_format(format: str) -> bool:
    torch.set_num_threads(1)
    x = np.random.default_rng(0).standard_normal((SIZE, SIZE), np.float32)
    element, quantize_target, dequantize_target = CASES[format]
    ours, theirs = partial(mxref.quantize, x, format), partial(to_mx, torch.from_numpy(x), element, 32)
    met = race(f"quantize {format}", ours, theirs, quantize_target)
    mx, (scales, data) = ours(), theirs()
    ours, theirs = partial(mxref.dequantize, mx), partial(to_dtype, data, scales, element, 32, torch.float32)
    if not np.array_equal(ours(), theirs().numpy()):
        raise AssertionError(f"{format}: the two sides compute different values")
    return race(f"dequantize {format}", ours, theirs, dequantize_target) and met


def main() -> int:
    print("| Operation | mxref, M elements/s | torchao | Ratio | Target |\n|---|---|---|---|---|", flush=True)
    # A process for each format: torchao's speed depends on what earlier work has left in the heap.
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        met = list(pool.map(race_format, CASES))
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
