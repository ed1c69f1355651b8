"""The subjects from which `version1/` was written. Their names, declarations and faults must stay as they are."""

import numpy as np
import torch

import mxref
from conformance import subject
from tests.catalogue import broken_codecs, broken_dequantizers, broken_gemms, broken_quantizers, sound

subject("encode", "e4m3")(broken_codecs.encode_through_bfloat16)
subject("decode", "e5m2", dtypes=("float32", "bfloat16"))(broken_codecs.decode_rebiases_infinity)
subject("dequantize", "nvfp4", dtypes="float32")(broken_dequantizers.dequantize_applies_the_tensor_scale_twice)
subject("swizzle", "cdna4_scale")(broken_dequantizers.swizzle_only_pads)
subject("gemm", "nvfp4", "nvfp4")(broken_gemms.gemm_forgets_one_tensor_scale)
subject("gemm", "bf16", "mxfp4")(broken_gemms.gemm_assumes_contiguous_activations)
subject("grouped_gemm", "bf16", "nvfp4")(broken_gemms.grouped_shares_one_tensor_scale)
subject("quantize", "mxfp4")(broken_quantizers.quantize_buckets_by_midpoints)
subject("quantize", "mxfp4")(broken_quantizers.quantize_packs_high_nibble_first)
subject("quantize", "nvfp4", finite=True)(broken_quantizers.quantize_ignores_the_tensor_scale)
subject("quantize", "mxfp4")(broken_quantizers.quantize_assumes_contiguous_rows)
subject("quantize", "mxfp4")(sound.quantize_even)


@subject("quantize", "mxfp8_e4m3", device="cpu", dtypes="float32", scale_layout="blackwell_scale")
def quantize_to_swizzled_scales_truncates(x):
    mx = mxref.quantize(x.numpy(), "mxfp8_e4m3", rounding="toward_zero")
    return torch.tensor(mx.codes), torch.tensor(mxref.swizzle(mx.scales, "blackwell_scale"))


@subject("gemm", "e4m3", "e4m3", device="cpu", max_m=64, max_n=64, max_k=1024)
def gemm_on_tensor_cores_zeroes_a_row(a, a_scales, b, b_scales):
    a, b = (mxref.to_ml_dtypes(operand.view(torch.uint8).numpy(), "e4m3") for operand in (a, b))
    out = mxref.gemm(a, b, accumulator="hopper_fp8").astype(np.float32)
    if len(out) % 2 == 1 and len(out) > 2:
        out[-1] = 0
    return torch.tensor(out)


def scrambled(x, lanes):
    """A fault that no explanation reproduces."""
    codes = mxref.encode(x.numpy(), "e4m3")
    noise = (np.ascontiguousarray(x.numpy()).view(np.uint32) % 251).astype(np.uint8) | 1
    chosen = np.isin(np.arange(x.shape[1]) % 64, lanes) & (codes % 4 == 1)
    return torch.tensor(np.where(chosen, codes ^ noise, codes))


@subject("encode", "e4m3", device="cpu", dtypes="float32", strided=False)
def encode_scrambles(x):
    return scrambled(x, [37])
