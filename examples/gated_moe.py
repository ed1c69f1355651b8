"""A gated layer of experts with MXFP4 weights: index inputs, block-scaled inputs, and two products in a row.

mxcheck run examples/gated_moe.py
"""

import numpy as np
import torch

import conformance
import mxgpu
from conformance import may_round


@conformance.operation(
    inputs={
        "x": "bfloat16[tokens, k]",
        "gate": "mxfp4[experts, hidden, k]",
        "up": "mxfp4[experts, hidden, k]",
        "down": "mxfp4[experts, k, hidden]",
        "chosen": "index(experts)[tokens, top]",
        "shares": "float32[tokens, top]",
    },
    outputs={"y": "float32[tokens, k]"},
)
def moe(x, gate, up, down, chosen, shares):
    answers = np.zeros_like(x, shape=(*chosen.shape, x.shape[1]))
    for expert in np.unique(chosen):
        tokens, places = np.nonzero(chosen == expert)
        g, u = x[tokens] @ gate[expert].T, x[tokens] @ up[expert].T
        answers[tokens, places] = may_round(g / (1 + np.exp(-g)) * u, "hidden") @ down[expert].T
    return (answers * shares[:, :, None]).sum(1)


@conformance.subject(moe, strided=False, finite=True, sizes={"k": [64], "hidden": [96]}, max_experts=16)
def sorted_by_expert(x, gate, gate_scales, up, up_scales, down, down_scales, chosen, shares):
    experts, order = chosen.flatten().sort(stable=True)
    offsets = torch.searchsorted(experts, torch.arange(len(gate) + 1, device=x.device)).int()

    def linear(rows, data, scales):
        return mxgpu.grouped_gemm(rows, mxgpu.MXTensor(data, scales, "mxfp4"), offsets, torch.float32)

    rows = x[order // chosen.shape[1]]
    hidden = torch.nn.functional.silu(linear(rows, gate, gate_scales)) * linear(rows, up, up_scales)
    answers = linear(hidden.bfloat16(), down, down_scales)[order.argsort()]
    return (answers.view(*chosen.shape, -1) * shares[:, :, None]).sum(1)
