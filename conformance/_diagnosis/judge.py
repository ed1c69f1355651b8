"""What the judges of casts, products and layouts have in common."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Changes, Evidence, Judgement, Mismatch, Probe
from conformance._core.operation import Level, Operation
from conformance._core.tensor import Tensor
from conformance._core.wiring import read_outputs

Dialect = TypeVar("Dialect")
# Cases, each with what the subject returned for it.
Calls = Sequence[tuple[Case, Outputs]]


@dataclass
class Memory(Generic[Dialect]):
    """Holds a subject's dialect. A diagnosis changes it when it finds that a bug misled the inference."""

    dialect: Dialect


class Diagnosis(ABC):
    """Searches for the causes of one subject's mismatches, and remembers them so that one fault keeps one name.

    `detail` is that of a `Mismatch` from its own judge.
    """

    @abstractmethod
    def causes(self, case: Case, detail: Any, probe: Probe, /) -> list[Cause]:
        """The fewest that together reproduce the result, and `UNEXPLAINED` if wrong values remain. Never empty."""

    def shows(self, case: Case, detail: Any, wanted: Cause, probe: Probe, /) -> bool:
        """Whether a smaller failing case still shows a cause. Shrinking asks often."""
        return any(found.slug == wanted.slug for found in self.causes(case, detail, probe))

    def changes(self, detail: Any, wanted: Cause, /) -> Changes | None:
        """What one cause does to the result. None if its values are no numbers."""
        return None

    @abstractmethod
    def evidence(self, case: Case, results: Sequence[Tensor] | None, detail: Any, wanted: Cause | None, /) -> Evidence:
        """Describe a case. `results` is None if there were none that could be read."""


class Judge(ABC, Generic[Dialect]):
    """Holds results against an operation's stages. It has no state: all that is known of a subject is its dialect."""

    def __init__(self, operation: Operation) -> None:
        self.operation, self.signature, self.subject = operation, operation.signature, operation.subject

    def judge(self, case: Case, outputs: Outputs, dialect: Dialect) -> Judgement[Dialect]:
        """Outputs of any number, dtype and shape get an answer, never an exception."""
        results = self.read(case, outputs)
        if not isinstance(results, Cause):
            return self.compare(case, outputs, results, dialect)
        count = self.signature.result_size(case)
        return Judgement(Mismatch(count, count, plain=[results]), dialect)

    def read(self, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
        return read_outputs(self.signature, case, outputs)

    def padding(self, case: Case) -> list[Array | None]:
        """For each tensor that the subject returns, where a layout adds padding."""
        return [
            mask
            for output in self.signature.outputs
            for mask in (*self.signature.padding(output, case), *[None] * output.returns_tensor_scale)
        ]

    def miswired(self, case: Case, outputs: Outputs, results: Sequence[Tensor]) -> Cause | None:
        """For the wiring case: a mistake in hooking the subject up that only the values show, such as nibble order."""
        return None

    @abstractmethod
    def compare(self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: Dialect) -> Judgement[Dialect]:
        """`results` are the outputs, once they are read."""

    @abstractmethod
    def diagnosis(self, memory: Memory[Dialect]) -> Diagnosis: ...

    # Dialects

    @abstractmethod
    def declared(self) -> Dialect: ...

    def inferred(self, probe: Probe, level: Level) -> Dialect:
        """With what the subject left undeclared settled by calling it."""
        return self.declared()

    def inferred_from(self, results: Calls) -> Dialect:
        """The same from results at hand."""
        return self.declared()

    def restored(self, state: Mapping[str, Any]) -> Dialect:
        return self.declared()

    def state(self, dialect: Dialect) -> Mapping[str, Any]:
        """What was inferred, as JSON. It is saved with each case."""
        return {}

    def describe(self, dialect: Dialect) -> dict[str, str]:
        return {}

    def notes(self, dialect: Dialect) -> Sequence[str]:
        return ()

    def remarks(self, judged_by: Mapping[str, int]) -> Sequence[str]:
        """Notes on how the outputs were judged. `judged_by` is the sum over a run's judgements."""
        return ()

    def gaps(self, dialect: Dialect, judged_by: Mapping[str, int]) -> Sequence[str]:
        """Why a run with no finding is still no pass, a sentence each. `judged_by` is the sum over its judgements."""
        return ()
