"""An operation is data: a signature, and the stages between its inputs and its outputs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, TypeVar

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array, Case
from conformance._core.judgement import Coverage
from conformance._core.picking import Pick
from conformance._core.signature import Signature
from conformance._core.subject import Subject

Level: TypeAlias = Literal["quick", "standard", "exhaustive"]
_Stage = TypeVar("_Stage", bound="Stage")


class Cases(ABC):
    """The inputs that put a stage to the test, at one level and in the sizes that the subject admits."""

    # How many cases a run draws at each level.
    draws: Mapping[Level, int] = {"quick": 2, "standard": 60, "exhaustive": 400}
    # False where a zero in the input would hide what went wrong.
    shrinks_to_zeros = True
    # The classes of values that `drawn` can mix.
    classes: tuple[str, ...] = ()

    @abstractmethod
    def wiring(self) -> Case:
        """A trivial case, whose result any sound dialect agrees on."""

    @abstractmethod
    def directed(self, rng: np.random.Generator) -> Iterable[Case]:
        """Enumerated cases, made lazily, the small and telling ones first. All randomness comes from `rng`."""

    @abstractmethod
    def ordinary(self, rng: np.random.Generator) -> Case:
        """A small case of varied finite values in sizes that fill no tile, in which any misplaced read shows."""

    @abstractmethod
    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        """A random case. Its sizes suit the level, or else go up to the subject's limits."""

    @abstractmethod
    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterable[Case]:
        """Cases cut from one real matrix of floats that is not empty."""

    def large_sizes(self) -> Iterable[Mapping[str, int]]:
        """Admitted sizes like those of real layers, the cheapest first."""
        return ()

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        """An ordinary case of these sizes, but short in the dimensions along which the result just repeats it."""
        raise NotImplementedError

    def notes(self) -> Iterable[str]:
        """What these cases cannot test."""
        return ()

    def huge(self, rng: np.random.Generator) -> Iterable[Case]:
        """Ordinary cases with one input under the view `HUGE`. Its rows fill whole tiles, and are no power of two."""
        return ()

    def simpler(self, case: Case) -> Iterable[Case]:
        """Plainer versions of a small case, such as one with unit scales. Each must be a step towards an end."""
        return ()


class Stage:
    """One step of an operation. Its module holds its model, its lawful choices, its inputs and its known bugs."""

    def cases(self, operation: "Operation", dialect: Any, level: Level) -> Cases | None:
        """None if the stage has no inputs of its own to ask for."""
        return None

    def connect(self, ask: Callable[[Any], Any]) -> None:
        """`ask` runs a user's reference in the process that has loaded their file."""

    def bugs(self) -> Sequence[Bug]:
        """The known ways to go wrong in this stage, in whichever operation it stands."""
        return ()

    def cover(self, operation: "Operation", case: Case, dialect: Any, coverage: Coverage) -> None:
        """Count what this stage meets in a case."""


@dataclass(frozen=True)
class Operation:
    """What one subject has to do."""

    subject: Subject
    signature: Signature
    stages: tuple[Stage, ...]
    # The causes that `allow=` takes.
    allowable: tuple[str, ...] = ()
    # Gives what the worker calls in place of the subject's function.
    wrap: Callable[[Callable[..., Any]], Callable[..., Any]] = lambda function: function

    def stages_of(self, kind: type[_Stage]) -> list[_Stage]:
        return [stage for stage in self.stages if isinstance(stage, kind)]

    def cases(self, dialect: Any, level: Level) -> Cases:
        """Those of the last stage that asks for any."""
        return next(filter(None, (stage.cases(self, dialect, level) for stage in reversed(self.stages))))

    def cover(self, case: Case, dialect: Any, coverage: Coverage) -> None:
        if dtype := self.signature.dtype(case):
            coverage.dtypes[dtype] += 1
        for stage in self.stages:
            stage.cover(self, case, dialect, coverage)
