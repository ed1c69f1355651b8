"""What judging and diagnosing give."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np

from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.results import CoverageRecord, Impact, Picture, Source, Table

_Dialect = TypeVar("_Dialect")

# Calls the subject on a case. None means that there is no result: the case is unsupported, or the subject crashed.
Probe: TypeAlias = Callable[[Case], Outputs | None]


@dataclass(frozen=True, eq=False)
class Mismatch:
    """`wrong` of `compared` values break the rules.

    `plain` are the causes that need no search. `detail` is what the judge hands to its own diagnosis, if there is more.
    """

    wrong: int
    compared: int
    detail: Any = None
    plain: Sequence[Cause] = ()


@dataclass(frozen=True, eq=False)
class Judgement(Generic[_Dialect]):
    """`mismatch` is None for a lawful result. `dialect` lacks the open answers that this result rules out."""

    mismatch: Mismatch | None
    dialect: _Dialect
    # How many outputs each way of judging decided, where there are several.
    judged_by: Mapping[str, int] = field(default_factory=dict)
    # From 0 to 1, how hard the case pressed on a rounding boundary or on the error bound. Fuzzing climbs it.
    pressure: Callable[[], float] = lambda: 0.0


@dataclass(frozen=True, eq=False)
class Changes:
    """One cause changes `count` of `compared` values. `errors` says by how much, where the values are numbers."""

    count: int
    compared: int
    errors: Array = field(default_factory=lambda: np.zeros(0))

    @staticmethod
    def between(actual: Array, right: Array, blamed: Array) -> "Changes":
        """The errors are in units of the right values' root mean square."""
        finite = right[np.isfinite(right)]
        unit = np.sqrt(np.mean(np.square(finite))) if finite.any() else 1.0
        return Changes(int(np.count_nonzero(blamed)), blamed.size, np.abs(actual - right)[blamed] / unit)

    def impact(self, on: Source, dtype: str) -> Impact:
        finite = self.errors[np.isfinite(self.errors)]
        mean, largest = (float(finite.mean()), float(finite.max())) if finite.size else (None, None)
        return Impact(on, dtype, int(self.count), int(self.compared), mean, largest, self.errors.size - finite.size)


@dataclass(frozen=True, eq=False)
class Naming:
    """An output in a script's message. Without a `shape` it has only offsets.

    `values` has the text of each code, of which a `packed` byte holds two. `offsets` are the entries' in a layout.
    """

    name: str = "the result"
    shape: tuple[int, ...] = ()
    values: tuple[str, ...] = ()
    packed: bool = False
    offsets: Array | None = None


@dataclass(frozen=True, eq=False)
class Expected:
    """What one output should be, for the stand-alone script of a finding. It is compared flat, in row-major order.

    One-byte `values` are compared as bytes; wider ones as numbers, with NaN equal to NaN and within `tolerance` where
    there is one. `checked` is false where any value is lawful. Both broadcast against `values`.
    """

    values: Array
    checked: Array | None = None
    tolerance: Array | None = None
    naming: Naming = Naming()


@dataclass(frozen=True, eq=False)
class Evidence:
    """What a report shows of a failing case.

    `pattern` holds short sentences on where the wrong values are: rows, lanes, scale bytes, dtypes.
    `expected` has one entry per output, or None for an output that the script need not check.
    """

    tables: Sequence[Table] = ()
    pictures: Sequence[Picture] = ()
    pattern: Sequence[str] = ()
    expected: Sequence[Expected | None] = ()


@dataclass(eq=False)
class Coverage:
    """What a subject's cases held. Its stages add to these; the engine adds shapes and views."""

    scale_bytes: Array = field(default_factory=lambda: np.zeros(256, np.int64))
    codes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    value_classes: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)

    def add(self, other: "Coverage") -> None:
        self.scale_bytes += other.scale_bytes
        if len(other.codes):
            self.add_codes(other.codes)
        self.value_classes.update(other.value_classes)
        self.dtypes.update(other.dtypes)

    def add_scale_bytes(self, scales: Array) -> None:
        self.scale_bytes += np.bincount(scales.ravel(), minlength=256)

    def add_codes(self, counts: Array) -> None:
        """How often each code came up. Of several operands, only those with the narrowest element are kept."""
        if len(counts) == len(self.codes):
            self.codes += counts
        elif len(counts) <= (len(self.codes) or 256):
            self.codes = counts.astype(np.int64)

    def add_classes(self, counts: Mapping[str, Any]) -> None:
        self.value_classes.update({name: int(count) for name, count in counts.items() if count})

    def record(self) -> CoverageRecord:
        return CoverageRecord(
            self.scale_bytes.tolist(), self.codes.tolist(), dict(self.value_classes), dict(self.dtypes)
        )
