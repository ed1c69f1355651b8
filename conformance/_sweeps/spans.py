"""Runs of consecutive float32 bit patterns, and how they fill blocks."""

from collections.abc import Iterator
from dataclasses import dataclass

SIGN = 1 << 31
INFINITY = 0x7F800000


@dataclass(frozen=True)
class Span:
    """The magnitudes `start:stop`, as bits, dealt in order to `lanes` of successive blocks.

    The other lanes hold the bits `filler`. The last magnitude repeats to fill the last block.
    """

    start: int
    stop: int
    negative: bool
    lanes: range
    filler: int = 0

    @property
    def patterns(self) -> int:
        return self.stop - self.start

    @property
    def blocks(self) -> int:
        return -(-self.patterns // len(self.lanes))


def magnitudes(size: int, infinity: bool, nan: bool) -> Iterator[tuple[int, int]]:
    """Cut the magnitudes into runs of at most `size`. Inf and NaN stand apart: either would spoil a finite block."""
    kinds = ((0, INFINITY, True), (INFINITY, INFINITY + 1, infinity), (INFINITY + 1, SIGN, nan))
    for first, stop, wanted in kinds:
        if wanted:
            for start in range(first, stop, size):
                yield start, min(start + size, stop)
