"""Counts how many outputs the reference forced to one value. With too few, a pass would say little."""

import math
from collections.abc import Iterator, Mapping

import numpy as np

from conformance._core.signature import Signature
from conformance._diagnosis.formulas.outputs import Examined

_WAYS = _EXACT, _FORCED, _LOOSE, _FREE = "from exact inputs", "forced", "within an interval", "left free"
_LEAST_FORCED = 0.25


def counted(examined: Examined) -> dict[str, int]:
    """As a judgement's `judged_by`."""
    counts: dict[str, int] = {}
    for held in examined.held:
        is_free, name = held.free(), held.parameter.name
        free = int(np.count_nonzero(is_free))
        if (held.bounds.is_exact | is_free).all():
            own = {_EXACT: is_free.size - free}
        else:
            forced = int(np.count_nonzero(held.forced() & ~is_free))
            own = {_FORCED: forced, _LOOSE: is_free.size - free - forced}
        counts |= {f"{name} {way}": count for way, count in {**own, _FREE: free}.items()}
    return counts


def _by_output(signature: Signature, judged_by: Mapping[str, int]) -> Iterator[tuple[str, list[int]]]:
    for name in (each.name for each in signature.outputs):
        if any(counts := [judged_by.get(f"{name} {way}", 0) for way in _WAYS]):
            yield name, counts


def remarks(signature: Signature, judged_by: Mapping[str, int]) -> list[str]:
    shares = []
    for name, (exact, forced, loose, _) in _by_output(signature, judged_by):
        share = forced / (forced + loose) if forced + loose else float(exact > 0)
        shares.append(f"{math.floor(share * 1e4) / 1e4:.2%} of {name}")
    if not shares:
        return []
    return [f"The reference forced {' and '.join(shares)} to one lawful value. The rest could take a neighbour too."]


def gaps(signature: Signature, judged_by: Mapping[str, int], has_sums: bool) -> list[str]:
    """Exact inputs were chosen to force every value, so they count only for sums, whose sizes they test."""
    found = []
    for name, (exact, forced, loose, free) in _by_output(signature, judged_by):
        forced += exact if has_sums or not forced + loose else 0
        if (share := forced / (forced + loose + free)) < _LEAST_FORCED:
            found.append(
                f"Only {share:.0%} of {name} was forced to one value, since float32 could give a wide range of "
                "results. That comes of a long sum, a cancellation, an overflow, or a division by a value near zero."
            )
    return found
