"""An MXFP4 quantizer with one deliberate fault: a value halfway between two codes rounds away from zero.

Random float32 data almost never holds such a value. This exits 1, and its report shows one block that does:

    mxcheck run examples/broken_quantizer.py
"""

import torch

import conformance

MIDPOINTS = (0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)


@conformance.subject("quantize", "mxfp4", scale_rule="floor")
def broken_quantizer(x):
    blocks = x.float().unflatten(-1, (-1, 32))
    exponent = (blocks.view(torch.int32) & 0x7FFFFFFF).amax(-1, keepdim=True) >> 23
    scales = (exponent - 2).clamp(min=0)
    scaled = blocks.abs() * ((254 - scales) << 23).view(torch.float32)
    # The fault: every second comparison should be `>`, so that a tie goes to the even code.
    codes = sum((scaled >= midpoint).to(torch.uint8) for midpoint in MIDPOINTS)
    codes = (codes | (blocks.signbit().to(torch.uint8) << 3)).masked_fill(exponent == 255, 0).flatten(-2)
    scales = scales.masked_fill(exponent == 255, 255).squeeze(-1).to(torch.uint8)
    return codes[..., 0::2] | (codes[..., 1::2] << 4), scales
