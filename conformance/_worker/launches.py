"""Calls as a server makes them: on a side stream, and from a CUDA graph.

Each takes a call without arguments and the tensors that it reads, and gives what the call returned for their values.
A finding's script holds a copy of this file, so it imports nothing of mxcheck's.
"""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

_CYCLES_A_SECOND = 2e9
_LEAST_WAIT, _MOST_WAIT = 0.01, 0.25


class CaptureError(Exception):
    """The call cannot be captured. A `graph` that CUDA gave up leaves torch's allocator and generator mid-capture."""

    def __init__(self, error: Exception, graph: object = None) -> None:
        super().__init__(f"{type(error).__name__}: {error}")
        self.graph = graph


def behind_other_work(call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
    """The values arrive late on a side stream, so whatever runs on another stream reads the old ones."""
    with _warmed_up(call, inputs) as (values, cycles):
        torch.cuda._sleep(cycles)
        _load(inputs, values)
        return _snapshot(call())


def beside_a_busy_default_stream(call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
    """The result is read on a side stream before anything on the default stream has run."""
    with _warmed_up(call, inputs) as (values, cycles):
        _load(inputs, values)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.cuda._sleep(cycles)
        return _snapshot(call())


def from_a_graph(call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Any:
    """The call is captured on other values. The last of three replays shows what an earlier one left behind, too."""
    with _warmed_up(call, inputs) as (values, _):
        graph, result = _captured(call)
        for each in (values, list(map(_other_values, values)), values):
            _load(inputs, each)
            graph.replay()
        return _snapshot(result)


@functools.cache
def _side_stream(device: int) -> Any:
    """Always the same, because cuBLAS keeps a workspace for each."""
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _warmed_up(call: Callable[[], Any], inputs: Sequence[torch.Tensor]) -> Iterator[tuple[list[torch.Tensor], int]]:
    """On a side stream, after a call on other values. Gives the true values, and a wait that outlasts a call."""
    values = [tensor.clone() for tensor in inputs]
    _load(inputs, list(map(_other_values, values)))
    torch.cuda.synchronize()
    with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
        started = time.monotonic()
        sizes = [part.untyped_storage().nbytes() for part in _parts(call()) if torch.is_tensor(part)]
        seconds = min(_LEAST_WAIT + 2 * (time.monotonic() - started), _MOST_WAIT)
        # The next results will get the same memory, where zeros would hide that nothing clears it.
        poison = [torch.full((size,), 0x7B, dtype=torch.uint8, device="cuda") for size in sizes]
        torch.cuda.synchronize()
        del poison
        yield values, int(seconds * _CYCLES_A_SECOND)
    torch.cuda.synchronize()


def _captured(call: Callable[[], Any]) -> tuple[Any, Any]:
    graph, mode, failure = torch.cuda.CUDAGraph(), torch.cuda.get_sync_debug_mode(), None
    with warnings.catch_warnings(action="ignore"):
        graph.capture_begin()
        # torch then refuses its own waits for the GPU before they can break the capture.
        torch.cuda.set_sync_debug_mode("error")
        try:
            result = call()
        except Exception as error:
            failure = error
        torch.cuda.set_sync_debug_mode(mode)
        try:
            graph.capture_end()
        except RuntimeError as error:
            raise CaptureError(failure or error, graph) from error
    if failure:
        raise CaptureError(failure) from failure
    return graph, result


def _other_values(tensor: torch.Tensor) -> torch.Tensor:
    """Indices stay valid, offsets put every row in one group, and a tensor scale stays positive."""
    if tensor.dtype in (torch.int32, torch.int64) and tensor.numel():
        return tensor.roll(1, 0) if tensor.ndim > 1 else tensor * (tensor == tensor.max())
    return tensor * 2 if tensor.ndim < 2 and tensor.element_size() > 1 else torch.zeros_like(tensor)


def _load(inputs: Sequence[torch.Tensor], values: Sequence[torch.Tensor]) -> None:
    for tensor, value in zip(inputs, values, strict=True):
        tensor.copy_(value)


def _parts(result: Any) -> Sequence[Any]:
    return result if isinstance(result, tuple | list) else [result]


def _snapshot(result: Any) -> list[Any]:
    """The result as the next kernel on this stream would read it."""

    def copied(part: torch.Tensor) -> torch.Tensor:
        # As bytes, because torch cannot copy every one-byte type.
        return part.view(torch.uint8).clone().view(part.dtype) if part.element_size() == 1 else part.clone()

    return [copied(part) if torch.is_tensor(part) else part for part in _parts(result)]
