"""Autotuned kernels. Timing one is an error, and one configuration of each spoils the scales."""

import torch
import triton
import triton.language as tl
from plain import quantize


@triton.jit
def _copy(source, target, count, BLOCK: tl.constexpr, FAULT: tl.constexpr):
    tl.static_assert(BLOCK > 1)
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    scales = tl.load(source + index, index < count)
    if FAULT == 1:
        scales += ((scales > 0) & (scales < 254)).to(tl.uint8)
    if FAULT == 2:
        scales = tl.where(tl.program_id(0) > 0, 0, scales)
    tl.store(target + index, scales, index < count)


def _never(*_, **__):
    raise SystemExit("a configuration was timed")


def tuned(*configs, prune=None):
    """A quantizer whose scales go through the kernel. Each configuration is a BLOCK, a FAULT and a number of stages."""
    made = [triton.Config({"BLOCK": block, "FAULT": fault}, num_stages=stages) for block, fault, stages in configs]
    pruning = {"early_config_prune": prune} if prune else None
    kernel = triton.autotune(made, ["count"], prune_configs_by=pruning, do_bench=_never)(_copy)

    def mine(x):
        data, scales = quantize(x)
        out = torch.empty_like(scales)
        kernel[lambda meta: (triton.cdiv(out.numel(), meta["BLOCK"]),)](scales, out, out.numel())
        return data, out

    return mine
