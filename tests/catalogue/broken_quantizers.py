"""Broken quantizers."""

import itertools

import torch
from torch.nn.functional import pad

from conformance import subject
from tests.catalogue import steps
from tests.catalogue.steps import amax, blocks, quantize, scale_byte


def _byte(exponent, largest):
    return (exponent + 127).clamp(0, 254).masked_fill(~largest.isfinite(), 255).to(torch.uint8)


def _ties_away(x, element):
    return steps.encode(x, element, steps.half_away)


@subject("quantize", "mxfp4")
def quantize_floors_amax_over_six(x):
    largest = amax(blocks(x.double()))
    return quantize(x, "e2m1", _byte(steps.exponent_of(largest / 6), largest))


@subject("quantize", "mxfp6_e2m3")
def quantize_subtracts_emax_twice(x):
    largest = amax(blocks(x.double()))
    return quantize(x, "e2m3", scale_byte(largest / 4, "e2m3"))


@subject("quantize", "mxfp8_e4m3", scale_rule="floor")
def quantize_keeps_amax_in_bfloat16(x):
    largest = amax(blocks(x.float()))
    rounded = largest.bfloat16().float()
    return quantize(x, "e4m3", scale_byte(torch.where(rounded.isinf(), largest, rounded), "e4m3"))


@subject("quantize", "mxfp4", scale_rule="floor")
def quantize_takes_a_float_log2(x):
    largest = amax(blocks(x.float()))
    return quantize(x, "e2m1", _byte(largest.log2().floor() - 2, largest))


@subject("quantize", "mxfp8_e4m3", finite=True)
def quantize_reduces_31_lanes(x):
    return quantize(x, "e4m3", scale_byte(amax(blocks(x)[..., :31]), "e4m3"))


@subject("quantize", "mxfp4", finite=True)
def quantize_forgets_abs(x):
    return quantize(x, "e2m1", scale_byte(blocks(x).amax(-1).clamp(min=0).abs(), "e2m1"))


@subject("quantize", "mxfp4")
def quantize_buckets_by_midpoints(x):
    def bucket(scaled, _):
        midpoints = scaled.new_tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
        return (torch.bucketize(scaled.abs().contiguous(), midpoints) + 8 * scaled.signbit()).to(torch.uint8)

    return quantize(x, "e2m1", encode=bucket)


@subject("quantize", "mxfp8_e4m3")
def quantize_rounds_through_float16(x):
    return quantize(x, "e4m3", encode=lambda scaled, element: steps.encode(scaled.half(), element))


@subject("quantize", "mxfp6_e3m2")
def quantize_float16_path_truncates(x):
    rounding = torch.floor if x.dtype == torch.float16 else torch.round
    return quantize(x, "e3m2", encode=lambda scaled, element: steps.encode(scaled, element, rounding))


@subject("quantize", "nvfp4", finite=True, nvfp4_order="modelopt")
def quantize_multiplies_by_a_reciprocal(x, tensor_scale):
    return steps.nvfp4_quantize(x, tensor_scale, lambda values, step: values * (1 / step))


@subject("quantize", "mxfp4")
def quantize_divides_by_a_normal_scale(x):
    scales = scale_byte(amax(blocks(x)), "e2m1")
    return quantize(x, "e2m1", scales.clamp(min=1))[0], scales


@subject("quantize", "mxfp8_e4m3")
def quantize_flushes_its_input(x):
    return quantize(torch.where(x.float().abs() < 2.0**-126, x * 0, x), "e4m3")


@subject("quantize", "mxfp8_e5m2", finite=True)
def quantize_lets_the_scale_wrap(x):
    largest = amax(blocks(x))
    byte = (steps.exponent_of(largest) - 15 + 127).masked_fill(largest == 0, 0)
    return quantize(x, "e5m2", (byte & 255).to(torch.uint8))


@subject("quantize", "mxfp4")
def quantize_packs_high_nibble_first(x):
    data, scales = quantize(x, "e2m1")
    return data << 4 | data >> 4, scales


@subject("quantize", "mxfp8_e4m3")
def quantize_stores_scales_by_column(x):
    data, scales = quantize(x, "e4m3")
    return data, scales.T.reshape(scales.shape)


@subject("quantize", "mxfp8_e4m3")
def quantize_casts_without_a_clamp(x):
    def overflowing(scaled, element):
        return steps.encode(scaled.masked_fill(scaled.abs() > 464, torch.nan), element)

    return quantize(x, "e4m3", encode=overflowing)


@subject("quantize", "nvfp4", finite=True)
def quantize_divides_zero_by_zero(x, tensor_scale):
    data, scales = steps.nvfp4_quantize(x, tensor_scale)
    return data, scales.masked_fill(amax(blocks(x, 16)) == 0, 0x7F)


@subject("quantize", "nvfp4", finite=True)
def quantize_ignores_the_tensor_scale(x, tensor_scale):
    return steps.nvfp4_quantize(x, torch.ones_like(tensor_scale))


@subject("quantize", "mxfp8_e4m3", k_multiple=1, finite=True)
def quantize_pads_with_ones(x):
    data, scales = quantize(pad(x, (0, -x.shape[1] % 32), value=1), "e4m3")
    return data[:, : x.shape[1]], scales


@subject("quantize", "mxfp4")
def quantize_assumes_contiguous_rows(x):
    return quantize(steps.as_if_contiguous(x), "e2m1")


@subject("quantize", "mxfp8_e4m3")
def quantize_takes_abs_in_place(x):
    result = quantize(x, "e4m3")
    if x.is_contiguous():
        x.abs_()
    return result


_calls = itertools.count(1)


@subject("quantize", "mxfp4")
def quantize_races_on_one_call_in_twenty(x):
    data, scales = quantize(x, "e2m1")
    if next(_calls) % 20 == 0 and scales.numel() > 1:
        scales = scales.contiguous()
        scales.view(-1)[-1] = scales.view(-1)[0]
    return data, scales


@subject("quantize", "mxfp4")
def quantize_rounds_away_and_drops_nan(x):
    return quantize(x.masked_fill(x.isnan(), 0), "e2m1", encode=_ties_away)
