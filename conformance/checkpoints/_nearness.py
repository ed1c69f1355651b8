"""What can be said of weights that were changed before they were rounded, as GPTQ and AWQ do.

GPTQ moves each weight by about a rounding step. AWQ multiplies rows and columns by positive factors. Under both, a
weight that is not stored as zero nearly always keeps its sign. In another tensor or another order, half of them do.
"""

import numpy as np

from conformance.checkpoints._declarations import RESCALING, ROTATION
from conformance.checkpoints._findings import Advance, Finding, Tally, counted, share_of_bytes
from conformance.checkpoints._views import UNRELATED, Error, Pair, values

_LEAST_SHARE = 0.7
# A shorter row cannot tell that share from chance.
_LEAST_SIGNS = 64


@np.errstate(all="ignore")
def nearness(pair: Pair, method: str, advance: Advance) -> tuple[list[Finding], Error]:
    error, strange, lost = Error(), Tally(), Tally()
    kept = signs = 0
    for row, column, x, mx in pair.pieces():
        expected, actual = values(x), values(mx)
        error.add(expected, actual)
        lost.add(np.isfinite(expected) & ~np.isfinite(actual), row, column)
        products = expected * actual
        same = np.count_nonzero(products > 0, axis=1)
        both = same + np.count_nonzero(products < 0, axis=1)
        strange.add(((both >= _LEAST_SIGNS) & (same < _LEAST_SHARE * both))[:, None], row, column)
        kept, signs = kept + same.sum(), signs + both.sum()
        advance(share_of_bytes(pair.second.tensor, expected.size))
    findings = []
    if lost.first:
        summary = f"{counted(lost.count, 'value')} NaN or Inf where the original is finite"
        findings.append(Finding("non-finite-element", summary, pair.second.index(*lost.first)))
    is_far = error.relative > UNRELATED and not (RESCALING.search(method) and signs)
    if method != ROTATION and (is_far or kept < _LEAST_SHARE * signs):
        findings.append(Finding("unrelated", f"The values are further from the original's than {method} moves them"))
    elif method != ROTATION and strange.first:
        summary = f"In {counted(strange.count, 'row')} the signs are not the original's"
        findings.append(Finding("unrelated", summary, pair.second.index(*strange.first)))
    return findings, error
