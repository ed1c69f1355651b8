"""Quantizers that are right in every plain call. Some are wrong on a side stream or in a CUDA graph."""

import functools

import plain
import torch
from plain import quantize

subject = functools.partial(plain.subject, strided=False, dtypes="bfloat16")


@subject()
def launches_with_no_stream(x):
    """As a launch with no stream argument, followed by a wait for the whole device."""
    with torch.cuda.stream(torch.cuda.default_stream()):
        result = quantize(x)
    torch.cuda.synchronize()
    return result


@subject()
def clears_on_the_default_stream(x):
    """As cudaMemset in place of cudaMemsetAsync."""
    data, scales = quantize(x)
    total = torch.empty_like(scales)
    with torch.cuda.stream(torch.cuda.default_stream()):
        total.zero_()
    return data, total.add_(scales)


_seen = {}


@subject()
def keeps_a_host_value(x):
    """It skips the work for zeros, and during a capture goes by the last call."""
    if not torch.cuda.is_current_stream_capturing():
        _seen["zeros"] = not x.view(torch.int16).any().item()
    return quantize(torch.zeros_like(x) if _seen["zeros"] else x)


_sums = {}


@subject()
def clears_outside_the_graph(x):
    data, scales = quantize(x)
    if not torch.cuda.is_current_stream_capturing():
        _sums["scales"] = torch.zeros_like(scales)
    return data, _sums["scales"].add_(scales).clone()


@subject()
def reads_a_value(x):
    x.sum().item()
    return quantize(x)


@subject()
def breaks_the_capture(x):
    torch.cuda.current_stream().query()
    return quantize(x)


@subject()
def joins_its_own_stream(x):
    """It draws random numbers too, which fails in a process whose last capture was broken."""
    torch.rand(1, device=x.device)
    caller, own = torch.cuda.current_stream(), torch.cuda.Stream()
    own.wait_stream(caller)
    with torch.cuda.stream(own):
        result = quantize(x)
    caller.wait_stream(own)
    return result
