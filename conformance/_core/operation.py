"""What an operation gives the engine. An operation is one subclass of `Checker`, listed in `_ops`.

A checker never imports torch and never sees the subject's function. For each subject the engine makes one and uses it
in this order:

1. `wiring_cases`, each result going to `wiring`. A hint ends the subject with that one finding.
2. `calibrate`, which may call the subject, to settle the dialect or the accumulator once.
3. `directed`, `from_data`, `ordinary` (under every view, and repeated) and draws from `strategy`. Each case goes
   through `call`, the subject, `cover` and `judge`.
4. For a mismatch, `diagnose`. Each cause not seen before is shrunk with `axes`, `take`, `zero` and `simpler` for as
   long as `shows` holds, and the smallest case is described by `evidence`.

The engine itself finds and names crashes, exceptions, hangs, changed inputs, stray stores, and results that depend on
a view, on poisoned memory or on the call. `diagnose` only gets failures that repeat on contiguous operands.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, TypeAlias

import numpy as np

from conformance._core.case import Array, Call, Case, Outputs
from conformance._core.results import Picture, Table

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

    from conformance._subject import Subject

Level: TypeAlias = Literal["quick", "standard", "exhaustive"]

# Calls the subject on a case. None means that there is no result: the case is unsupported, or the subject crashed.
Probe: TypeAlias = Callable[[Case], Outputs | None]


@dataclass(frozen=True)
class Cause:
    """An explanation: a stable slug, one sentence on what the subject does, and the rule that this breaks."""

    slug: str
    summary: str
    rule: str = ""


UNEXPLAINED = Cause(
    "unexplained",
    "The result differs from the reference, and no known explanation reproduces it.",
    "The result equals the reference's, in the subject's dialect.",
)


@dataclass(frozen=True, eq=False)
class Expected:
    """What one output should be, for the stand-alone script of a finding. It is compared flat, in row-major order.

    One-byte `values` are compared as bytes; wider ones as numbers, with NaN equal to NaN and within `tolerance` where
    there is one. `checked` is false where any value is lawful. Both broadcast against `values`.
    """

    values: Array
    checked: Array | None = None
    tolerance: Array | None = None


@dataclass(frozen=True, eq=False)
class Mismatch:
    """`wrong` of `compared` values break the rules. `detail` is the checker's own, handed back to it untouched."""

    wrong: int
    compared: int
    detail: Any = None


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


@dataclass(frozen=True)
class Axis:
    """A direction in which a case can shrink. It is cut only at multiples of `step`, to no less than `step`."""

    name: str
    size: int
    step: int = 1


@dataclass(eq=False)
class Coverage:
    """What a subject's cases held. A checker adds to these; the engine adds shapes and views."""

    scale_bytes: Array = field(default_factory=lambda: np.zeros(256, np.int64))
    codes: Array = field(default_factory=lambda: np.zeros(0, np.int64))
    value_classes: Counter[str] = field(default_factory=Counter)
    dtypes: Counter[str] = field(default_factory=Counter)

    def add_scale_bytes(self, scales: Array) -> None:
        self.scale_bytes += np.bincount(scales.ravel(), minlength=256)

    def add_codes(self, codes: Array, bits: int) -> None:
        counts = np.bincount(codes.ravel(), minlength=max(1 << bits, self.codes.size))
        counts[: self.codes.size] += self.codes
        self.codes = counts


@dataclass(frozen=True, eq=False)
class Sweep:
    """Inputs too many to send, which the worker makes and compares on the device, one chunk a request.

    `function` is "module:name". The worker imports it and calls `function(subject_function, device, params, chunk)` for
    each chunk in `range(chunks)` that falls to this shard. It returns the number of inputs it compared and a few small
    `Case`s that hold the suspect ones; those are then judged, shrunk and diagnosed like any other case.
    """

    label: str
    function: str
    params: Mapping[str, Any]
    chunks: int


class Checker(ABC):
    """Makes cases for one subject, judges its results, and remembers what it learns about it."""

    # The decorator's keywords that belong to this operation. Any other unknown keyword is refused before `declare`.
    keywords: ClassVar[tuple[str, ...]] = ()

    # How many cases the engine draws from `strategy` at each level.
    examples: ClassVar[Mapping[Level, int]] = {"quick": 4, "standard": 60, "exhaustive": 400}

    @classmethod
    @abstractmethod
    def declare(cls, subject: "Subject") -> "Subject":
        """Validate a subject as the user wrote it, and return it (by `dataclasses.replace`) in canonical form.

        That is: `formats` of the right number and canonical, `options` as plain JSON, and `k_multiple`, which is 0
        unless the user gave it, filled in. Raise ValueError or TypeError naming the argument. It must accept its own
        result, because saved cases come back through it.
        """

    @classmethod
    def instrument(cls, function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
        """What the worker calls in place of the function. `options` are the decorator's keywords, as given."""
        return function

    def __init__(self, subject: "Subject") -> None:
        # The engine sets this before the first case.
        self.level: Level = "standard"
        self.subject = subject
        # Sentences for the result, such as "accumulator identified from 12 probes".
        self.notes: list[str] = []

    # Cases

    @abstractmethod
    def wiring_cases(self) -> Iterable[Case]:
        """One or two trivial cases, whose result any sound dialect agrees on."""

    @abstractmethod
    def directed(self, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        """Enumerated cases, made lazily, the small and telling ones first. All randomness comes from `rng`."""

    @abstractmethod
    def ordinary(self, rng: np.random.Generator) -> Case:
        """A small case of varied finite values, some rows by some blocks, in which any misplaced read shows.

        The engine runs it under every view and repeats it to find races. Successive calls should vary the dtype and the
        shape, and prefer sizes that fill no tile.
        """

    @abstractmethod
    def strategy(self, level: Level) -> "SearchStrategy[Case]":
        """Random cases, best drawn as a recipe and expanded with NumPy. The engine only generates from it."""

    def from_data(self, tensor: Array, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        """Cases cut from one real matrix (float32, bfloat16 or float16, at most 2^20 elements, any shape)."""
        return ()

    @abstractmethod
    def call(self, case: Case) -> Call:
        """The subject's arguments: packing and layouts are applied here."""

    # Judging

    @abstractmethod
    def wiring(self, case: Case, outputs: Outputs) -> Cause | None:
        """A hint for a result that is hooked up wrongly: its count, dtypes or shapes, swapped values, nibble order.

        None for a right result, and for one that is wrong in another way: that goes on to `judge`.
        """

    def calibrate(self, probe: Probe) -> None:  # noqa: B027
        """Settle what the subject left undeclared. Probes are not judged, unless `directed` repeats them."""

    def dialect(self) -> Mapping[str, str]:
        """What was declared or inferred, for the result."""
        return {}

    def state(self) -> Mapping[str, Any]:
        """What `calibrate` settled, as JSON. It is saved with each case."""
        return {}

    def restore(self, state: Mapping[str, Any]) -> None:  # noqa: B027
        """Take `state` in place of calibrating."""

    @abstractmethod
    def judge(self, case: Case, outputs: Outputs) -> Mismatch | None:
        """None if the result is lawful. Outputs of any number, dtype and shape get an answer, never an exception."""

    def cover(self, case: Case, coverage: Coverage) -> None:  # noqa: B027
        """Count what a case that ran held."""

    # Explaining

    @abstractmethod
    def diagnose(self, case: Case, outputs: Outputs, mismatch: Mismatch, probe: Probe) -> Sequence[Cause]:
        """The fewest causes that together reproduce the outputs exactly, and `UNEXPLAINED` if wrong values remain.

        Never empty. The engine keeps one finding per slug, so prefer causes already named for this subject.
        """

    def shows(self, case: Case, outputs: Outputs, mismatch: Mismatch, cause: Cause, probe: Probe) -> bool:
        """Whether a smaller failing case still shows `cause`. Shrinking asks often: override it to be quicker."""
        return any(found.slug == cause.slug for found in self.diagnose(case, outputs, mismatch, probe))

    @abstractmethod
    def evidence(
        self, case: Case, outputs: Outputs | None, mismatch: Mismatch | None, cause: Cause | None = None
    ) -> Evidence:
        """Describe a case. `outputs` is None after a crash, and `mismatch` is None when the values are right.

        It is asked twice per finding: tables and `expected` come from the shrunk case, and maps and `pattern` from the
        case that first failed.
        """

    # Shrinking

    @abstractmethod
    def axes(self, case: Case) -> Sequence[Axis]:
        """The case's axes, outermost first. Their sizes are the shape that results report."""

    @abstractmethod
    def take(self, case: Case, axis: str, indices: Array) -> Case | None:
        """The case with only these positions along an axis, or None if the subject does not admit that.

        `indices` are a run that starts on a multiple of the step; to try a larger shape they wrap round to 0.
        """

    def zero(self, case: Case, axis: str, start: int, stop: int) -> Case | None:
        """The same shape with neutral values in `start:stop` (not tied to the step), or None if nothing changes."""
        return None

    def simpler(self, case: Case) -> Iterable[Case]:
        """Other plainer versions of a small case, such as unit scales. Each must be a step towards an end."""
        return ()
