"""Broken encoders and decoders of bare elements."""

import torch

from conformance import subject
from tests.catalogue import steps


@subject("encode", "e2m1")
def encode_adds_half_and_floors(x):
    return steps.encode(x, "e2m1", steps.half_away)


@subject("encode", "e3m2")
def encode_negative_ties_go_down(x):
    return torch.where(x < 0, steps.encode(x, "e3m2", steps.half_away), steps.encode(x, "e3m2"))


@subject("encode", "e4m3")
def encode_through_bfloat16(x):
    return steps.encode(x.bfloat16(), "e4m3")


@subject("encode", "e4m3")
def encode_drops_the_carry(x):
    return steps.encode(x, "e4m3", lambda units: torch.where(units.round() == 16, 8, units.round()))


@subject("encode", "e2m3", finite=True)
def encode_reads_the_top_half_word(x):
    return steps.encode(steps.truncate_to_bfloat16(x), "e2m3")


@subject("encode", "e5m2")
def encode_flushes_subnormals(x):
    codes = steps.encode(x, "e5m2")
    return torch.where(codes & 0x7C == 0, codes & 0x80, codes)


@subject("encode", "e4m3")
def encode_clamps_with_fmin(x):
    limit = x.new_tensor(448)
    return steps.encode(torch.fmax(torch.fmin(x, limit), -limit), "e4m3")


@subject("encode", "int8", finite=True)
def encode_wraps_integers(x):
    return x.double().round().remainder(256).to(torch.uint8)


@subject("decode", "e2m1")
def decode_always_sets_the_hidden_bit(codes, dtype):
    size = (1 + (codes & 1) / 2) * steps.pow2((codes >> 1 & 3).long() - 1)
    return torch.where(codes > 7, -1, 1).mul(size.masked_fill(codes & 7 == 0, 0)).to(dtype)


@subject("decode", "e2m1")
def decode_table_has_a_typo(codes, dtype):
    table = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, 3, -4, -6], dtype=dtype)
    return table.to(codes.device)[codes.long()]


@subject("decode", "e4m3")
def decode_shifts_into_float16(codes, dtype):
    bits = (codes & 0x7F).short() << 7 | (codes & 0x80).short() << 8
    return (bits.view(torch.float16).float() * 256).to(dtype)


@subject("decode", "e5m2", dtypes=("float32", "bfloat16"))
def decode_rebiases_infinity(codes, dtype):
    values = steps.decode(codes, "e5m2")
    return torch.where(values.isinf(), values.sign() * 65536, values).to(dtype)


@subject("decode", "e8m0", dtypes=("float32", "bfloat16"))
def decode_shifts_scale_into_exponent(codes, dtype):
    return (codes.int() << 23).view(torch.float32).masked_fill(codes == 255, torch.nan).to(dtype)
