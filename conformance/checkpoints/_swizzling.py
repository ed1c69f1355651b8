"""Tells swizzled scales from plain ones by the values, where the header is the same.

One large value raises a block's scale and so shrinks its other elements. The scales and the elements' sizes therefore
go against each other when each scale is beside its own block, and hardly at all when the scales are shuffled.
"""

import itertools
import math
from collections.abc import Iterable, Sequence

import numpy as np

import mxref
from conformance._core.numbers import in_blocks
from conformance.checkpoints._tensor import Tensor

_MOST_TENSORS = 4
_ROWS, _COLUMNS = slice(128), slice(1024)
# In standard errors of a correlation.
_MARGIN = 6


def look_swizzled(readings: Iterable[Sequence[Tensor]]) -> bool:
    """Each item is one tensor, read with plain scales and with swizzled ones."""
    leads = []
    for plain, swizzled in itertools.islice(readings, _MOST_TENSORS):
        leads.append(_opposition(swizzled) - max(_opposition(plain), 0))
    return bool(leads) and sum(leads) / math.sqrt(len(leads)) > _MARGIN


@np.errstate(all="ignore")
def _opposition(tensor: Tensor) -> float:
    """How strongly the scales fall as the elements grow."""
    mx = tensor.read_part(_ROWS, _COLUMNS)
    assert isinstance(mx, mxref.MXArray)
    kind = mx.description
    if mx.scales.size < 2:
        return 0.0
    sizes = np.log(in_blocks(np.abs(mxref.decode(mx.codes, kind.element)), kind.block_size).mean(axis=-1))
    scales = np.log(mxref.decode_scales(mx.scales, kind))
    usable = np.isfinite(sizes) & np.isfinite(scales)
    if usable.sum() < 2:
        return 0.0
    correlation = np.corrcoef(sizes[usable], scales[usable])[0, 1]
    return float(-np.nan_to_num(correlation) * math.sqrt(usable.sum()))
