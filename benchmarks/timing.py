"""How every GPU figure is measured."""

import functools
import statistics
import time
from collections.abc import Callable

import torch

REPLAYS = 25


@functools.cache
def _cache_filler() -> torch.Tensor:
    return torch.zeros(64 << 20, dtype=torch.float32, device="cuda")


def release_memory() -> None:
    """Each graph leaves memory of its own behind. For some ms after gigabytes are freed, kernels run a tenth slower."""
    torch.cuda.empty_cache()
    time.sleep(0.04)


def microseconds(call: Callable[[], object], replays: int = REPLAYS) -> float:
    """The median time of a CUDA graph of `call`, each replay after 256 MiB were read to empty L2."""
    call()
    torch.cuda.synchronize()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            call()
        finally:
            graph.capture_end()
    spans = []
    for _ in range(replays + 2):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        _cache_filler().sum()
        start.record()
        graph.replay()
        end.record()
        spans.append((start, end))
    torch.cuda.synchronize()
    return statistics.median(1000 * start.elapsed_time(end) for start, end in spans[2:])


def host_microseconds(call: Callable[[], object], calls: int = 100) -> float:
    """The time that one eager call keeps the host busy."""
    call()
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        call()
    elapsed = time.perf_counter() - start
    torch.cuda.synchronize()
    return 1e6 * elapsed / calls


@functools.cache
def copy_bandwidth() -> float:
    """GB/s, read plus written, of an elementwise kernel: the ceiling for a cast or a layout."""
    source = torch.randn(16384, 16384, dtype=torch.bfloat16, device="cuda")
    result = torch.empty_like(source)
    return 2 * source.nbytes / microseconds(lambda: torch.neg(source, out=result)) / 1000
