"""One subject for each thing that the engine finds by itself."""

import itertools
import os
import sys

import torch
from plain import beyond, quantize, subject

calls = itertools.count()


@subject()
def aborts(x):
    if x.shape[0] > 2:
        print("last words", flush=True)
        os.abort()
    return quantize(x)


@subject()
def sound_but_chatty(x):
    print("{chatter} \x1b[2J" * 50)
    os.write(sys.__stdout__.fileno(), b"\x80chatter")
    return quantize(x)


@subject()
def raises(x):
    if x.shape[1] > 64:
        raise RuntimeError("too wide")
    return quantize(x)


@subject()
def refuses(x):
    raise NotImplementedError("needs sm100")


@subject()
def returns_nothing(x):
    quantize(x)


@subject()
def flattens_its_scales(x):
    data, scales = quantize(x)
    return data, scales.flatten()


@subject()
def swaps_nibbles(x):
    data, scales = quantize(x)
    return data >> 4 | data << 4, scales


@subject()
def changes_input(x):
    result = quantize(x)
    x[-1:, -1:] = 0.125
    return result


@subject(strided=False)
def stores_past_the_end(x):
    data, scales = quantize(x)
    out = torch.empty_like(scales).copy_(scales)
    if scales.numel() % 4:
        beyond(out, 1).zero_()
    return data, out


@subject(strided=False)
def reads_past_the_end(x):
    data, scales = quantize(x)
    if x.shape[0] > 1:
        scales[-1, -1:] += beyond(x, 1) == 0xFF
    return data, scales


@subject()
def leaves_the_last_scale(x):
    data, scales = quantize(x)
    out = torch.empty_like(scales)
    written = scales.numel() - (scales.numel() > 4)
    out.view(-1)[:written] = scales.flatten()[:written]
    return data, out


@subject()
def ignores_row_stride(x):
    return quantize(x.as_strided(x.shape, (x.shape[1], 1)) if x.stride(1) == 1 else x)


@subject()
def wraps_offsets(x):
    rows = x.contiguous().clone()
    rows[torch.arange(len(x), device=x.device) * x.stride(0) >= 2**31] = 0
    return quantize(rows)


@subject()
def races(x):
    data, scales = quantize(x)
    return data, scales ^ (next(calls) % 19 == 18)


@subject()
def loses_rows_past_sixteen(x):
    data, scales = quantize(x)
    data[16:] = 0x35
    return data, scales


@subject()
def has_two_faults(x):
    result = quantize(x, ties_away=True)
    if x.shape[0] > 1:
        x[1, :1] = 0.125
    return result
