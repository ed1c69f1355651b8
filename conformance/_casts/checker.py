"""What the checkers of the four casts share."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from conformance._casts import options, recipes
from conformance._casts.cases import Cases, CodeCases, FloatCases, fitted_matrix
from conformance._casts.causes import RULES
from conformance._casts.coverage import cover
from conformance._casts.diagnosis import Diagnosis
from conformance._casts.dialects import Inference, finest
from conformance._casts.evidence import describe
from conformance._casts.faults_of_place import NIBBLES_SWAPPED
from conformance._casts.model import Model, Trial, Verdict
from conformance._casts.narrowing import narrow
from conformance._casts.ports import NarrowingPort, Port, WideningPort
from conformance._casts.simplifying import simpler
from conformance._casts.sizes import Sizes
from conformance._casts.widening import widen
from conformance._core.case import Array, Call, Case, Outputs
from conformance._core.operation import UNEXPLAINED, Axis, Cause, Checker, Coverage, Evidence, Level, Mismatch, Probe
from conformance._subject import Subject

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

# NaN and overflow are inputs like any other here.
_quietly = np.errstate(all="ignore")


@dataclass(frozen=True, eq=False)
class _Reading:
    """`trial` is None if the outputs could not be read. `plain` are the causes that need no search."""

    trial: Trial | None
    plain: Sequence[Cause]


class CastChecker(Checker):
    examples: ClassVar[Mapping[Level, int]] = {"quick": 2, "standard": 60, "exhaustive": 400}

    @classmethod
    def declare(cls, subject: Subject) -> Subject:
        kind = options.kind_of(subject.op, subject.formats)
        declared = options.canonical(subject.op, kind, subject.options)
        k_multiple = subject.k_multiple or kind.block
        if kind.is_packed and subject.op == "dequantize" and not declared.get("pass_shape"):
            # Packed data cannot say that its last nibble is spare.
            k_multiple = math.lcm(k_multiple, 2)
        subject = replace(subject, formats=(kind.name,), options=declared, k_multiple=k_multiple)
        Sizes.of(subject)
        return subject

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self.kind = kind = options.kind_of(subject.op, subject.formats)
        self._narrows = options.narrows(subject.op)
        self._matrix = "x" if self._narrows else "codes"
        self.cases: Cases = (FloatCases if self._narrows else CodeCases)(subject, kind)
        self.port: Port = (NarrowingPort if self._narrows else WideningPort)(kind, subject.options)
        self._model: Model = narrow if self._narrows else widen
        self._inference = Inference(subject, kind, lambda trial, dialect: self._model(trial, dialect, ()))
        self._diagnosis = Diagnosis(subject, self._inference, self._model, self._survey, self._around)
        self._surveys: dict[str, list[Trial]] = {}
        # For each dtype, the kinds of case that passed and that failed.
        self._tally: defaultdict[tuple[str, bool], set[object]] = defaultdict(set)

    # Cases

    def wiring_cases(self) -> Iterable[Case]:
        return [self.cases.wiring()]

    def directed(self, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        return self.cases.directed(level, rng)

    def ordinary(self, rng: np.random.Generator) -> Case:
        return self.cases.ordinary(rng)

    def strategy(self, level: Level) -> "SearchStrategy[Case]":
        return recipes.drawn_cases(self.cases, self.cases.classes, *((12, 256) if level == "quick" else (140, 1100)))

    def from_data(self, tensor: Array, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        if not tensor.size:
            return
        matrix = fitted_matrix(tensor, self.cases.sizes, 1 << (16 if level == "quick" else 20))
        dtypes = sorted(self.subject.dtypes, key=lambda name: name != tensor.dtype.name)
        for dtype in dtypes[: 1 if level == "quick" else None]:
            yield self.cases.from_data(matrix, dtype)

    def case_of(self, x: Array) -> Case:
        """The case of an encoder or a quantizer for one matrix."""
        assert isinstance(self.cases, FloatCases)
        return self.cases.holding(x)

    def call(self, case: Case) -> Call:
        return self.port.call(case)

    # Judging

    @_quietly
    def wiring(self, case: Case, outputs: Outputs) -> Cause | None:
        trial = self.port.read(case, outputs)
        if isinstance(trial, Cause):
            return trial
        dialect = self._inference.dialect
        if self.kind.is_packed and self._model(trial, dialect, ()).count:
            return None if self._model(trial, dialect, [NIBBLES_SWAPPED]).count else NIBBLES_SWAPPED.cause
        return None

    @_quietly
    def calibrate(self, probe: Probe) -> None:
        if self._inference.is_settled:
            return
        dtypes = self.subject.dtypes
        # Overflow shows in float16, and a scale rule's last bit in the finest dtype.
        chosen = [finest(dtypes), *(["float16"] if "float16" in dtypes and not self._narrows else [])]
        trials = [trial for dtype in dict.fromkeys(chosen) for trial in self._survey(dtype, probe)]
        trials += [trial for dtype in chosen for trial in self._trials(self.cases.calibration(dtype), probe)]

        def quantize(f: Array) -> list[Trial]:
            assert isinstance(self.cases, FloatCases)
            return self._trials(self.cases.with_significands(chosen[0], f), probe)

        self._inference.settle(trials, quantize)

    @_quietly
    def calibrate_on(self, results: Iterable[tuple[Case, Outputs]]) -> None:
        """Infer the dialect from results at hand, where there is no subject to call."""
        read = (self.port.read(case, outputs) for case, outputs in results)
        trials = [trial for trial in read if isinstance(trial, Trial)]
        self._inference.settle(trials)
        for trial in trials:
            self._surveys.setdefault(trial.dtype.name, []).append(trial)

    def dialect(self) -> Mapping[str, str]:
        return self._inference.describe()

    def state(self) -> Mapping[str, Any]:
        return self._inference.state()

    def restore(self, state: Mapping[str, Any]) -> None:
        self._inference.restore(state)

    @_quietly
    def judge(self, case: Case, outputs: Outputs) -> Mismatch | None:
        size = case.arrays[self._matrix].size
        trial = self.port.read(case, outputs)
        if isinstance(trial, Cause):
            return Mismatch(size, size, _Reading(None, [trial]))
        plain = self.port.beside_values(case, outputs)
        wrong = self._diagnosis.unexcused(trial, self._inference.verdict(trial))
        is_about_values = "sizes" not in case.label and "random" not in case.label
        self._tally[trial.dtype.name, bool(wrong or plain)].add(case.label if is_about_values else trial.given.shape)
        return Mismatch(max(wrong, 1), size, _Reading(trial if wrong else None, plain)) if wrong or plain else None

    def cover(self, case: Case, coverage: Coverage) -> None:
        cover(self.port.blank(case), self._narrows, self._inference.dialect, coverage)

    # Explaining

    @_quietly
    def diagnose(self, case: Case, outputs: Outputs, mismatch: Mismatch, probe: Probe) -> Sequence[Cause]:
        reading: _Reading = mismatch.detail
        return [*(self._diagnosis.causes(reading.trial, probe) if reading.trial else ()), *reading.plain]

    @_quietly
    def shows(self, case: Case, outputs: Outputs, mismatch: Mismatch, cause: Cause, probe: Probe) -> bool:
        reading: _Reading = mismatch.detail
        if any(plain.slug == cause.slug for plain in reading.plain):
            return True
        return reading.trial is not None and self._diagnosis.shows(reading.trial, cause, probe)

    @_quietly
    def evidence(
        self, case: Case, outputs: Outputs | None, mismatch: Mismatch | None, cause: Cause | None = None
    ) -> Evidence:
        read = None if outputs is None else self.port.read(case, outputs)
        dialect = self._inference.dialect
        if not isinstance(read, Trial):
            trial = self.port.blank(case)
            # With no result to follow, the reference's own choices stand in wherever any would do.
            verdict = self._model(trial, replace(dialect, signed_zero=dialect.signed_zero is not False), ())
            shown = describe(trial, verdict, None, self._narrows, [], locate=False)
        else:
            trial, verdict = read, self._model(read, dialect, ())
            blame = self._diagnosis.blame
            others = [(other, blame(other, cause)) for other in self._surveys.get(trial.dtype.name, ())]
            shown = describe(
                trial, verdict, blame(trial, cause), self._narrows, others, not self._diagnosis.is_about_values(cause)
            )
        free = self._free(trial, verdict)
        verdict = self._with_usual_zeros(trial, verdict)
        is_ours = cause is None or cause.slug in RULES or cause.slug == UNEXPLAINED.slug
        pattern = [*shown.pattern, *self._dtype_pattern() * is_ours] if mismatch else []
        return replace(shown, pattern=pattern, expected=self.port.expected(trial, verdict, *free))

    # Shrinking

    def axes(self, case: Case) -> Sequence[Axis]:
        rows, k = case.arrays[self._matrix].shape
        sizes = self.cases.sizes
        return [Axis("rows", rows, sizes.row_multiple), Axis("k", k, math.lcm(sizes.k_multiple, self.kind.block))]

    def take(self, case: Case, axis: str, indices: Array) -> Case | None:
        along = int(axis == "k")
        arrays = {self._matrix: np.take(case.arrays[self._matrix], indices, along)}
        if "scales" in case.arrays:
            block = self.kind.block if along else 1
            arrays["scales"] = np.take(case.arrays["scales"], indices[::block] // block, along)
        return case.with_arrays(**arrays) if self.cases.sizes.admits(*arrays[self._matrix].shape) else None

    def zero(self, case: Case, axis: str, start: int, stop: int) -> Case | None:
        matrix = case.arrays[self._matrix].copy()
        part = matrix[:, start:stop] if axis == "k" else matrix[start:stop]
        if not part.view(f"u{part.itemsize}").any():
            return None
        part[...] = 0
        return case.with_arrays(**{self._matrix: matrix})

    def simpler(self, case: Case) -> Iterable[Case]:
        return simpler(case, self.kind)

    # Parts

    def _trials(self, cases: Iterable[Case], probe: Probe) -> list[Trial]:
        results = ((case, probe(case)) for case in cases)
        read = (self.port.read(case, outputs) for case, outputs in results if outputs is not None)
        return [trial for trial in read if isinstance(trial, Trial)]

    def _survey(self, dtype: str, probe: Probe) -> list[Trial]:
        if dtype not in self._surveys:
            self._surveys[dtype] = self._trials(self.cases.survey(dtype), probe)
        return self._surveys[dtype]

    def _around(self, trial: Trial, scale_bytes: Array | None, probe: Probe) -> list[Trial]:
        if scale_bytes is None:
            shape, rng = (len(trial.given), trial.length), np.random.default_rng(0)
            count = 12 if shape[0] * shape[1] < 16 else 6
            return self._trials(
                (self.cases.random(shape, trial.dtype.name, ["normal"], rng) for _ in range(count)), probe
            )
        if not 0 < trial.factor < np.inf:
            return []
        return self._trials(self.cases.around(trial.dtype.name, scale_bytes, float(trial.multiplier)), probe)

    def _free(self, trial: Trial, verdict: Verdict) -> tuple[Array, Array]:
        """The values and scales that may be anything: those for which the verdict follows a changed result."""
        if self._narrows:
            other = replace(trial, actual=verdict.values ^ np.uint8(1), scales=verdict.scales ^ np.uint8(1))
        else:
            other = replace(trial, actual=np.where(verdict.values == 1, np.float32(3), np.float32(1)))
        second = self._model(other, self._inference.dialect, ())
        return second.values == other.actual, second.scales == other.scales

    def _with_usual_zeros(self, trial: Trial, verdict: Verdict) -> Verdict:
        """In a wrong block the subject's signs of zero say nothing of those it will give once it is mended."""
        signed = self.dialect().get("signed_zero") != "false" and self._inference.dialect.signed_zero is not False
        usual = self._model(trial, replace(self._inference.dialect, signed_zero=signed), ())
        return replace(
            verdict, values=np.where(verdict.wrong.any(axis=-1, keepdims=True), usual.values, verdict.values)
        )

    def _dtype_pattern(self) -> list[str]:
        failing = [dtype for dtype in self.subject.dtypes if self._tally[dtype, True]]
        failed = set().union(*(self._tally[dtype, True] for dtype in failing))
        passing = [name for name in self.subject.dtypes if name not in failing and self._tally[name, False] & failed]
        return [f"Only {' and '.join(failing)}: every case in {' and '.join(passing)} passed."] * bool(
            failing and passing
        )
