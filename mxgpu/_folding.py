"""mxfp4 weights as e4m3 with one scale a row, for the FP8 tensor core, where that loses nothing.

An e2m1 value times 2^d is a normal e4m3 for d from -5 to 6. So a row folds if the scales of its blocks that are not all
zeros lie within 2^11 of the largest. The codes stay 4 bits wide, and the kernel shifts them as it decodes.
"""

from typing import NamedTuple

import torch

from mxgpu._layouts import FOLDED, PREPARED
from mxgpu._swizzle import swizzle

_LEAST_SHIFT, _MOST_SHIFT = -5, 6
# Under these scale bytes no sum leaves float32's normal range, so it does not matter when a row's scale is applied.
_LEAST_SCALE, _MOST_SCALE = 64, 190


class Folding(NamedTuple):
    shifts: torch.Tensor
    """Each block's d + 5, laid out like the prepared scales."""
    row_scales: torch.Tensor


def fold(data: torch.Tensor, scales: torch.Tensor) -> Folding | None:
    """From plain bytes. It waits for the device, to learn whether every row folds."""
    if data.numel() == 0:
        return None
    padded = torch.nn.functional.pad(data & 0x77, (0, 16 * scales.shape[-1] - data.shape[-1]))
    counts = padded.unflatten(-1, (-1, 16)).amax(-1) > 0
    exponents = scales.to(torch.int32)
    top = torch.where(counts, exponents, 0).amax(-1, keepdim=True).clamp(min=_LEAST_SCALE)
    shifts = torch.where(counts, exponents - top + _MOST_SHIFT - _LEAST_SHIFT, 0)
    fits = (shifts >= 0).all() & (top <= _MOST_SCALE).all() & (scales != 255).all()
    if not data.is_meta and not fits:
        return None
    row_scales = (top.squeeze(-1) - _MOST_SHIFT << 23).view(torch.float32)
    return Folding(swizzle(shifts.to(torch.uint8), PREPARED[FOLDED][1]), row_scales.contiguous())
