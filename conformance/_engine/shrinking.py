"""Cut a failing case down: to one block for a fault in the values, to the smallest shape for a fault in the shape."""

import bisect
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TypeAlias

import numpy as np

from conformance._core.case import Case
from conformance._core.reach import rank_of, tamer_cases
from conformance._core.signature import Axis
from conformance._diagnosis.referee import Referee

_MOST_ATTEMPTS = 1500
_SMALL_SIZES = 8
_MOST_WINDOWS = 64
_MOST_HALVINGS = 8


# Hears of cases that may soon be called.
Foresee: TypeAlias = Callable[[Iterable[Case]], None]


def ignore(cases: Iterable[Case]) -> None:
    pass


class Shrinker:
    """Keeps the smallest case for which `fails` holds, and never one that is less ordinary than the last.

    It stops trying when its time or its attempts are spent.
    """

    def __init__(
        self,
        referee: Referee,
        case: Case,
        fails: Callable[[Case], bool],
        seconds: float,
        lethal: bool,
        foresee: Foresee = ignore,
    ) -> None:
        self._lethal, self._foresee = lethal, foresee
        self.case = case
        self.finished = True
        self._referee = referee
        self._fails = fails
        self._deadline = time.monotonic() + seconds
        self._attempts = 0
        self._rank = rank_of(referee.signature, case)

    def tame(self) -> bool:
        """Whether a case with more ordinary values fails too. This is worth its two calls even when time is up."""
        before = self._rank
        return any(map(self._keep, tamer_cases(self._referee.signature, self.case))) and self._rank < before

    def shrink_shape(self) -> None:
        for name in list(self.case.views):
            self._accept(self.case.with_views({key: view for key, view in self.case.views.items() if key != name}))
        before = None
        while before is not self.case:
            before = self.case
            axes = self._referee.signature.axes(self.case)
            # The longest first, which makes every later call cheaper.
            for index in sorted(range(len(axes)), key=lambda index: -axes[index].size):
                while any(map(self._accept, self._crops(index))):
                    pass

    def shrink_values(self) -> None:
        """Where cropping loses the failure, neutral values may still stand in for most of what is left."""
        if self._referee.cases.shrinks_to_zeros:
            for axis in self._referee.signature.axes(self.case):
                self._zero(axis, 0, axis.size)
        while self.tame() or any(map(self._accept, self._referee.cases.simpler(self.case))):
            pass

    def _accept(self, candidate: Case | None) -> bool:
        if candidate is None:
            return False
        if self._attempts >= _MOST_ATTEMPTS or time.monotonic() > self._deadline:
            self.finished = False
            return False
        self._attempts += 1
        return self._keep(candidate)

    def _keep(self, candidate: Case) -> bool:
        rank = rank_of(self._referee.signature, candidate)
        if rank > self._rank or not self._fails(candidate):
            return False
        self.case, self._rank = candidate, rank
        return True

    def _crops(self, index: int) -> Iterator[Case | None]:
        case = self.case
        axis = self._referee.signature.axes(case)[index]
        windows = list(_windows(axis))
        # A bad value is found by halving again and again, and a bad size among the windows.
        halves = [-(-axis.size // (axis.step << times)) * axis.step for times in range(1, _MOST_HALVINGS)]
        sizes = dict.fromkeys([*halves, *(stop - start for start, stop in windows)])
        self._foresee(filter(None, (self._referee.signature.take(case, axis.name, np.arange(n)) for n in sizes)))
        # Where a failure costs a new worker and a pass next to nothing, the smallest come first.
        for start, stop in sorted(windows, key=lambda run: run[1] - run[0]) if self._lethal else windows:
            if not self.finished:
                return
            yield self._referee.signature.take(case, axis.name, np.arange(start, stop))

    def _zero(self, axis: Axis, start: int, stop: int) -> None:
        candidate = self._referee.signature.zero(self.case, axis.name, start, stop) if self.finished else None
        if candidate is not None and not self._accept(candidate) and stop - start > 1:
            middle = (start + stop) // 2
            self._zero(axis, middle, stop)
            self._zero(axis, start, middle)


def _windows(axis: Axis) -> Iterator[tuple[int, int]]:
    """Runs to keep, the most promising first."""
    if axis.listed:
        for size in (size for size in axis.listed if size < axis.size):
            stride = -(-size // axis.step) * axis.step
            starts = [*range(0, axis.size - size, stride)[:_MOST_WINDOWS], (axis.size - size) // axis.step * axis.step]
            yield from ((start, start + size) for start in dict.fromkeys(starts))
        return
    units = -(-axis.size // axis.step)
    half = -(-units // 2)
    powers = [1 << bit for bit in range(units.bit_length())]
    # One unit and the halves find a bad value. The rest find the least size past a tile's edge, or with a bad residue.
    lengths = {*range(2, _SMALL_SIZES + 1)}
    for power in powers:
        lengths |= {power, power + 1, units % power, units % power + power, units - power}
    runs = [(0, 1), (0, half), (half, units), (units - 1, units)]
    runs += [(0, length) for length in sorted(lengths)]
    runs += [(power, units) for power in reversed(powers)]
    for start, stop in dict.fromkeys(runs):
        if 0 < stop - start < units and stop <= units:
            yield start * axis.step, min(stop * axis.step, axis.size)


def neighbours(referee: Referee, case: Case) -> Iterator[Case]:
    """The case one step smaller and one step larger along each axis, and at the next sizes that fill common tiles."""
    for axis in referee.signature.axes(case):
        below = (axis.size - 1) // axis.step * axis.step
        above = (axis.size // axis.step + 1) * axis.step
        whole_tiles = -(-(1 << above.bit_length()) // axis.step) * axis.step
        place = bisect.bisect_left(axis.listed, axis.size)
        for size in axis.listed[max(place - 1, 0) : place + 2] or (below, above, whole_tiles):
            if size and axis.size and (other := referee.signature.take(case, axis.name, np.arange(size) % axis.size)):
                yield other
