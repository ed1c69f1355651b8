"""A gated layer of experts with MXFP4 weights: index inputs, block-scaled inputs, and two products in a row.

mxcheck run examples/gated_moe.py
"""

import numpy as np
import torch

import conformance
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


E2M1 = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]


def dequantized(data, scales):
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    return torch.tensor(E2M1, device=data.device)[codes.long()] * (scales - 127.0).exp2().repeat_interleave(32, -1)


@conformance.subject(moe, finite=True)
def expert_by_expert(x, gate, gate_scales, up, up_scales, down, down_scales, chosen, shares):
    gate, up, down = dequantized(gate, gate_scales), dequantized(up, up_scales), dequantized(down, down_scales)
    y = torch.zeros(x.shape, device=x.device)
    for expert in chosen.unique().tolist():
        share = (shares * (chosen == expert)).sum(-1, keepdim=True)
        hidden = torch.nn.functional.silu(x.float() @ gate[expert].T) * (x.float() @ up[expert].T)
        y += share * (hidden.bfloat16().float() @ down[expert].T)
    return y
