"""One subject's operation, with all that has been learnt of the subject. Every way of checking goes through this."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import OF_CALLS, OF_VALUES, Cause, cause
from conformance._core.judgement import Changes, Coverage, Evidence, Expected, Judgement, Mismatch, Probe
from conformance._core.numbers import quietly
from conformance._core.operation import Level, Operation
from conformance._core.signature import PLAIN_PADDING
from conformance._core.sized import cases_of
from conformance._core.subject import Subject
from conformance._core.tensor import Tensor
from conformance._diagnosis.casts.judge import CastJudge
from conformance._diagnosis.formulas.judge import FormulaJudge
from conformance._diagnosis.judge import Calls, Judge, Memory
from conformance._diagnosis.layouts.judge import LayoutJudge
from conformance._diagnosis.naming import named
from conformance._diagnosis.products.judge import ProductJudge
from conformance._operations import operation_of
from conformance._stages.formula.stage import Formula
from conformance._stages.layout import Rearrange
from conformance._stages.matmul.stage import Matmul

_PADDING_READ = cause("padding-read", "The result is wrong when an operand's padding holds NaN, and right otherwise.")
_DRAWS = 16


class Referee:
    """The judges are pure. This keeps the dialect that they return, and the diagnosis that remembers the causes."""

    def __init__(self, subject: Subject, level: Level = "standard") -> None:
        self.subject, self.level, self.operation = subject, level, operation_of(subject)
        self.signature = self.operation.signature
        self._judge = _judge_of(self.operation)
        self._memory = Memory(self._judge.declared())
        self._diagnosis = self._judge.diagnosis(self._memory)
        self.cases = cases_of(self.operation, self.dialect, level)
        # For each dtype, the kinds of case that failed and that passed.
        self.kinds_of_case: defaultdict[tuple[str, bool], set[object]] = defaultdict(set)

    # The dialect

    @property
    def dialect(self) -> Any:
        return self._memory.dialect

    @quietly
    def calibrate(self, probe: Probe) -> None:
        self._adopt(self._judge.inferred(probe, self.level))

    @quietly
    def calibrate_on(self, results: Calls) -> None:
        self._adopt(self._judge.inferred_from(results))

    def lent(self) -> "Referee":
        """Another, for a variant of the subject, that starts from this one's dialect."""
        other = Referee(self.subject, self.level)
        other._adopt(self.dialect)
        return other

    def restore(self, state: Mapping[str, Any]) -> None:
        self._adopt(self._judge.restored(state))

    def state(self) -> Mapping[str, Any]:
        return self._judge.state(self.dialect)

    def describe(self) -> dict[str, str]:
        return self._judge.describe(self.dialect)

    def notes(self) -> Sequence[str]:
        return self._judge.notes(self.dialect)

    def remarks(self, judged_by: Mapping[str, int]) -> Sequence[str]:
        return self._judge.remarks(judged_by)

    def gaps(self, judged_by: Mapping[str, int]) -> Sequence[str]:
        return self._judge.gaps(self.dialect, judged_by)

    def _adopt(self, dialect: Any) -> None:
        self._memory.dialect = dialect
        self.cases = cases_of(self.operation, dialect, self.level)

    # Judging

    def without_free_padding(self, case: Case, outputs: Outputs) -> Outputs:
        """With zeros where a subject may leave anything, so that two of its results can be compared."""
        cleared = list(outputs)
        masks = self._judge.padding(case) if self.signature.any_padding else []
        for index, (output, mask) in enumerate(zip(outputs, masks, strict=False)):
            # A result may be in words, whose bytes the mask is for.
            if mask is not None and mask.size in (output.size, output.nbytes) and mask.size:
                as_bytes = output.ravel().view(np.uint8).reshape(mask.size, -1) * ~mask.reshape(-1, 1)
                cleared[index] = as_bytes.ravel().view(output.dtype).reshape(output.shape)
        return tuple(cleared)

    def read(self, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
        return self._judge.read(case, outputs)

    @quietly
    def miswired(self, case: Case, outputs: Outputs) -> Cause | None:
        """Why the wiring case's result is hooked up wrongly. None if it is right, or wrong in another way."""
        results = self._judge.read(case, outputs)
        return results if isinstance(results, Cause) else self._judge.miswired(case, outputs, results)

    @quietly
    def judge(self, case: Case, outputs: Outputs) -> Judgement[Any]:
        judgement = self._judge.judge(case, outputs, self.dialect)
        self._memory.dialect = judgement.dialect
        if dtype := self.signature.dtype(case):
            is_about_sizes = "sizes" in case.label or "random" in case.label
            kind = tuple(self.signature.shape(case)) if is_about_sizes else case.label
            self.kinds_of_case[dtype, judgement.mismatch is not None].add(kind)
        return judgement

    def note_kinds(self, kinds: Mapping[tuple[str, bool], set[object]]) -> None:
        """Take in the `kinds_of_case` of a copy of this referee."""
        for key, seen in kinds.items():
            self.kinds_of_case[key] |= seen

    @quietly
    def cover(self, case: Case, coverage: Coverage) -> None:
        self.operation.cover(case, self.dialect, coverage)

    # Explaining

    @quietly
    def causes(self, case: Case, mismatch: Mismatch, probe: Probe) -> list[Cause]:
        if self._reads_padding(case, probe):
            return [_PADDING_READ]
        found = [] if mismatch.detail is None else self._diagnosis.causes(case, mismatch.detail, probe)
        return [self._with_way_out(each) for each in (*found, *mismatch.plain)]

    @quietly
    def shows(self, case: Case, mismatch: Mismatch, wanted: Cause, probe: Probe) -> bool:
        if wanted.slug == _PADDING_READ.slug:
            return self._reads_padding(case, probe)
        if _has_plain(mismatch, wanted):
            # A case that shows a bias only by luck would not show it when it is replayed.
            again = (probe(case) for _ in range(_DRAWS if self.subject.is_random else 0))
            return all(
                each and _has_plain(self._judge.judge(case, each, self.dialect).mismatch, wanted) for each in again
            )
        return mismatch.detail is not None and self._diagnosis.shows(case, mismatch.detail, wanted, probe)

    @quietly
    def evidence(self, case: Case, outputs: Outputs | None, mismatch: Mismatch | None, wanted: Cause) -> Evidence:
        """`outputs` is None after a crash, and `mismatch` is None when the values are right."""
        read = None if outputs is None else self._judge.read(case, outputs)
        results = None if isinstance(read, Cause) else read
        shown = self._diagnosis.evidence(case, results, mismatch and mismatch.detail, wanted)
        if self.signature.any_padding:
            shown = replace(shown, expected=list(map(_unchecked, shown.expected, self._judge.padding(case))))
        shown = replace(shown, expected=named(self.signature, case, shown.expected))
        if mismatch is None:
            return replace(shown, pattern=[])
        return shown if wanted.slug in OF_CALLS else replace(shown, pattern=[*shown.pattern, *self._dtype_pattern()])

    @quietly
    def changes(self, case: Case, mismatch: Mismatch, wanted: Cause) -> Changes:
        is_searched = mismatch.detail is not None and all(plain.slug != wanted.slug for plain in mismatch.plain)
        measured = self._diagnosis.changes(mismatch.detail, wanted) if is_searched else None
        return measured or Changes(int(mismatch.wrong), int(mismatch.compared))

    def _reads_padding(self, case: Case, probe: Probe) -> bool:
        """Whether a failing case passes once the poison is taken out of its operands' padding."""
        if not (self.signature.any_padding and any(any(each.layouts) for each in self.signature.inputs)):
            return False
        outputs = probe(replace(case, params={**case.params, PLAIN_PADDING: True}))
        return outputs is not None and self._judge.judge(case, outputs, self.dialect).mismatch is None

    def _with_way_out(self, found: Cause) -> Cause:
        # A fault in the indices can be allowed too, but it is nobody's convention.
        if found.slug not in self.operation.allowable or found.slug not in OF_VALUES:
            return found
        return replace(found, rule=f'{found.rule} To accept this as a convention, declare allow=["{found.slug}"].')

    def _dtype_pattern(self) -> list[str]:
        dtypes, seen = self.subject.dtypes, self.kinds_of_case
        failing = [dtype for dtype in dtypes if seen[dtype, True]]
        failed = set().union(*(seen[dtype, True] for dtype in failing))
        passing = [dtype for dtype in dtypes if dtype not in failing and seen[dtype, False] & failed]
        return [f"Only {' and '.join(failing)}: every case in {' and '.join(passing)} passed."] if passing else []


def _has_plain(mismatch: Mismatch | None, wanted: Cause) -> bool:
    return mismatch is not None and any(plain.slug == wanted.slug for plain in mismatch.plain)


def _unchecked(expected: Expected | None, padding: Array | None) -> Expected | None:
    if expected is None or padding is None:
        return expected
    is_data = ~padding.reshape(expected.values.shape)
    return replace(expected, checked=is_data if expected.checked is None else is_data & expected.checked)


def _judge_of(operation: Operation) -> Judge[Any]:
    """A sum hides the values that went into it and a layout has none, so each needs a judge of its own."""
    if operation.stages_of(Formula):
        return FormulaJudge(operation)
    if operation.stages_of(Matmul):
        return ProductJudge(operation)
    return LayoutJudge(operation) if operation.stages_of(Rearrange) else CastJudge(operation)
