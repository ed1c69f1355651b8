"""Judges the results of a formula, and infers where the kernel rounds and how it casts."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

from conformance._core.bug import Bug
from conformance._core.case import Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Judgement, Mismatch, Probe
from conformance._core.operation import Level, Operation
from conformance._core.parameter import Parameter
from conformance._core.tensor import Tensor
from conformance._core.wiring import parts_of
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.formulas import forcing
from conformance._diagnosis.formulas.diagnosis import FormulaDiagnosis
from conformance._diagnosis.formulas.dialect import FormulaDialect, Narrow
from conformance._diagnosis.formulas.outputs import (
    Examined,
    Held,
    OutputCastJudge,
    Read,
    as_cast,
    hold_floats,
    with_zeros_of,
)
from conformance._diagnosis.judge import Calls, Diagnosis, Judge, Memory
from conformance._stages.formula.evaluation import Rounding
from conformance._stages.formula.roundings import roundings
from conformance._stages.formula.stage import Formula

# Once a subject has failed, a case larger than this gets only the likeliest rounding.
_SMALL = 128
_MUCH_FEWER = 0.2


class FormulaJudge(Judge[FormulaDialect]):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        (self.formula,) = operation.stages_of(Formula)
        self.cases = self.formula.cases(operation, None, "standard")
        self.coded = [each for each in self.signature.outputs if each.kind]
        self.casts = {each.name: self.cast_judge(each, self.declared) for each in self.coded}
        allowed = [bug for bug in self.formula.bugs() if bug.cause.slug in self.subject.options.get("allow", ())]
        # A loose bug only widens the bounds, so it can always hold. Of the others, one form at a time does.
        self.always = tuple(bug for bug in allowed if bug.loose)
        self._conventions = [(), *((bug,) for bug in allowed if not bug.loose)]

    def examine(
        self,
        call: Read,
        rounding: Rounding,
        casts: Mapping[str, CastDialect],
        bugs: Sequence[Bug] = (),
    ) -> Examined:
        (case, outputs, results), held, every = call, [], (*self.always, *bugs)
        bounds = self.formula.bounds(case, rounding, every)
        for each in zip(self.signature.outputs, bounds, results, parts_of(self.signature, outputs), strict=True):
            parameter, lawful, result, parts = each
            if parameter.kind is None:
                held.append(hold_floats(parameter, lawful, result, every))
                continue
            lawful = with_zeros_of(result, lawful)
            plain, judge = as_cast(parameter, lawful, case, parts), self.casts[parameter.name]
            result = result if lawful.low.ndim == 2 else judge.read(*plain)[0]  # type: ignore[index]
            judgement = judge.compare(*plain, [result], casts[parameter.name])
            held.append(Held(parameter, lawful, result, judgement.mismatch, plain, judgement.dialect))
        return Examined(call, rounding, tuple(bugs), held)

    def miswired(self, case: Case, outputs: Outputs, results: Sequence[Tensor]) -> Cause | None:
        dialect = self.declared()
        for rounding in self.roundings(case, dialect) if self.coded else ():
            examined = self.examine((case, outputs, results), rounding, dialect.casts)
            if not examined.wrong:
                return None
            for held in examined.held:
                if held.call and (found := self.casts[held.parameter.name].miswired(*held.call, [held.result])):
                    return found
        return None

    def compare(
        self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: FormulaDialect
    ) -> Judgement[FormulaDialect]:
        ranked, tried = self.roundings(case, dialect), []
        conventions = list(dict.fromkeys([dialect.conventions, *self._conventions]))
        is_hopeless = dialect.has_failed and self.signature.result_size(case) > _SMALL
        for rounding, bugs in islice(((r, b) for b in conventions for r in ranked), 1 if is_hopeless else None):
            tried.append(examined := self.examine((case, outputs, results), rounding, dialect.casts, bugs))
            if not examined.wrong:
                if (unfit := ranked[: ranked.index(rounding)]) and not dialect.has_failed:
                    dialect = dialect.with_order(self.narrow(case), [*ranked[len(unfit) :], *unfit], unfit)
                casts = {each.parameter.name: each.dialect for each in examined.held if each.dialect}
                dialect = dialect.changed(casts=casts, conventions=bugs or dialect.conventions)
                break
        else:
            examined, dialect = tried[0], dialect.changed(has_failed=True)
        mismatches = [each.mismatch for each in examined.held if each.mismatch]
        mismatch = None
        if mismatches:
            plain = [found for each in mismatches for found in each.plain]
            wrong, compared = sum(each.wrong for each in mismatches), sum(each.codes.size for each in results)
            mismatch = Mismatch(wrong, compared, examined if examined.wrong else None, plain)
        return Judgement(mismatch, dialect, forcing.counted(examined))

    def remarks(self, judged_by: Mapping[str, int]) -> Sequence[str]:
        return forcing.remarks(self.signature, judged_by)

    def gaps(self, dialect: FormulaDialect, judged_by: Mapping[str, int]) -> Sequence[str]:
        return forcing.gaps(self.signature, judged_by, self.cases.has_sums)

    def diagnosis(self, memory: Memory[FormulaDialect]) -> Diagnosis:
        return FormulaDiagnosis(self, memory)

    # Dialects

    def narrow(self, case: Case) -> Narrow:
        return self.formula.narrow_dtypes(case)

    def roundings(self, case: Case, dialect: FormulaDialect, declared: bool = True) -> list[Rounding]:
        """The likeliest first."""
        if declared and (known := dialect.ranked.get(self.narrow(case))):
            return list(known)
        text = self.subject.options.get("rounds") if declared else None
        return roundings(dialect.sites or self.formula.sites(case), self.narrow(case), text)

    def declared(self) -> FormulaDialect:
        return FormulaDialect({name: judge.declared() for name, judge in self.casts.items()})

    def inferred(self, probe: Probe, level: Level) -> FormulaDialect:
        calls = self.readable((case, probe(case)) for case in map(self.cases.telling, self.cases.dtypes))
        dialect = self._ranked(calls, self.declared())
        casts = {each.name: self.cast_judge(each, lambda: dialect).inferred(probe, level) for each in self.coded}
        carried = self._ranked(calls, replace(self.declared(), casts=casts))
        if not (wrong := self._wrong(calls, carried)):
            return carried
        # A formula that is wrong on exact inputs makes its cast seem to have other choices than it has.
        ordinary = self.inferred_from([call[:2] for call in calls])
        return ordinary if self._wrong(calls, ordinary) < wrong * _MUCH_FEWER else carried

    def _wrong(self, calls: Sequence[Read], dialect: FormulaDialect) -> int:
        return sum(self.examine(call, self.roundings(call[0], dialect)[0], dialect.casts).wrong for call in calls)

    def inferred_from(self, results: Calls) -> FormulaDialect:
        calls = self.readable(results)
        dialect = self._ranked(calls, self.declared())
        casts = {
            each.name: self.casts[each.name].inferred_from(self._as_casts(each, calls, dialect)) for each in self.coded
        }
        return self._ranked(calls, replace(self.declared(), casts=casts))

    def _ranked(self, calls: Sequence[Read], dialect: FormulaDialect) -> FormulaDialect:
        """With the roundings in the order of how many values they leave wrong."""
        for call in calls:
            dialect = replace(dialect, sites=dialect.sites or self.formula.sites(call[0]))
            every = self.roundings(call[0], dialect)
            wrong = {each: self.examine(call, each, dialect.casts).wrong if every[1:] else 0 for each in every}
            unfit = [each for each in every if wrong[each] > min(wrong.values()) == 0]
            dialect = dialect.with_order(self.narrow(call[0]), sorted(every, key=wrong.__getitem__), unfit)
        return dialect

    def readable(self, results: Iterable[tuple[Case, Outputs | None]]) -> list[Read]:
        read = ((case, outputs, self.read(case, outputs)) for case, outputs in results if outputs is not None)
        return [(case, outputs, tensors) for case, outputs, tensors in read if not isinstance(tensors, Cause)]

    def cast_judge(self, output: Parameter, dialect: Callable[[], FormulaDialect]) -> OutputCastJudge:
        return OutputCastJudge(self.formula.casts[output.name], partial(self._carried, output, dialect))

    def _carried(
        self, output: Parameter, dialect: Callable[[], FormulaDialect], cases: Iterable[Case], probe: Probe
    ) -> Calls:
        """Where no inputs can carry a cast's cases, inputs of a few bits stand in for them."""
        if not (cases := list(cases)):
            return []
        dtype = cases[0].arrays["x"].dtype.name
        wanted = [each for case in cases for each in self.cases.carrying(output, case)] or self.cases.stand_ins(dtype)
        return self._as_casts(output, self.readable((case, probe(case)) for case in wanted), dialect())

    def _as_casts(self, output: Parameter, calls: Sequence[Read], dialect: FormulaDialect) -> Calls:
        index, plain = self.signature.outputs.index(output), []
        for case, outputs, _ in calls:
            bounds = self.formula.bounds(case, self.roundings(case, dialect)[0], self.always)[index]
            plain.append(as_cast(output, bounds, case, parts_of(self.signature, outputs)[index]))
        return plain

    def describe(self, dialect: FormulaDialect) -> dict[str, str]:
        described = {"rounds": rounds} if (rounds := dialect.rounds()) else {}
        for output in self.coded:
            prefix = output.prefix if len(self.coded) > 1 else ""
            choices = self.casts[output.name].describe(dialect.casts[output.name])
            described |= {prefix + name: value for name, value in choices.items() if name != "allow"}
        if allowed := self.subject.options.get("allow"):
            described["allow"] = ", ".join(allowed)
        return described
