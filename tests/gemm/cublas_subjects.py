"""cuBLAS through PyTorch, with nothing declared about its accumulators."""

import torch

from conformance import subject


@subject("gemm", "bf16", "bf16", device="cuda")
def mm_bf16(a, a_scales, b, b_scales):
    return torch.mm(a, b.T)


def _declare_scaled_mm(name, fast, out_dtype):
    @subject("gemm", "e4m3", "e4m3", name=name, device="cuda", k_multiple=16, n_multiple=16, strided=False)
    def scaled_mm(a, a_scales, b, b_scales):
        one = torch.ones((), device=a.device)
        return torch._scaled_mm(a, b.T, one, one, out_dtype=out_dtype, use_fast_accum=fast)


_declare_scaled_mm("scaled_mm", False, torch.bfloat16)
_declare_scaled_mm("scaled_mm_fast", True, torch.bfloat16)
_declare_scaled_mm("scaled_mm_float32", False, torch.float32)
_declare_scaled_mm("scaled_mm_fast_float32", True, torch.float32)
