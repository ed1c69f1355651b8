"""Judges a GEMM's results, infers how it sums, and hands its mismatches to the search."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Case, Outputs
from conformance._core.causes import Cause, cause
from conformance._core.errors import InputError
from conformance._core.judgement import Changes, Evidence, Judgement, Mismatch, Probe
from conformance._core.numbers import FLOAT32, quietly, widen
from conformance._core.operation import Level, Operation
from conformance._core.tensor import Tensor
from conformance._core.wiring import annotation
from conformance._diagnosis.judge import Calls, Diagnosis, Judge, Memory
from conformance._diagnosis.products import fitting
from conformance._diagnosis.products.evidence import JUDGES, evidence_of, expected_of
from conformance._diagnosis.products.identification import (
    PROBE_SHAPES,
    Identity,
    bare_problem,
    folds_tensor_scales,
    other_model,
)
from conformance._diagnosis.products.search import Explanation, ProductSearch, within_envelope
from conformance._stages.dequantize.stage import Dequantize
from conformance._stages.matmul.accumulators import is_weaker
from conformance._stages.matmul.bias import with_any_bias
from conformance._stages.matmul.bugs_of_sums import weak_accumulator
from conformance._stages.matmul.cases import ProductCases
from conformance._stages.matmul.fingerprint import fingerprint
from conformance._stages.matmul.model import BOUNDED, Judged, expectation
from conformance._stages.matmul.operands import as_gemm_bug, in_each_and_both
from conformance._stages.matmul.problem import Problem, Shape
from conformance._stages.matmul.stage import FITTED_CAUSES, FOLDED, PER_SHAPE, UNIDENTIFIED, Matmul, ProductDialect
from conformance._stages.matmul.terms import Rules

_REDUCTIONS_NOTE = (
    "If it calls cuBLAS through PyTorch, 16-bit sums of split-K parts were switched off. "
    "torch_reductions=True leaves them on, as they are by default."
)
# A narrow sum can mimic a wrong rounding of the result, and narrow operands can mimic either, so they are tried last.
_LATE_SLUGS = {"narrow-sum": 1, "narrow-intermediate": 2}
# Fewer outputs could fit folded tensor scales by chance.
_LEAST_TELLING = 16
_MOST_PAIRED = 12


class ProductJudge(Judge[ProductDialect]):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        (self.stage,) = operation.stages_of(Matmul)
        self._options = operation.subject.options
        self._per_shape = self._options.get("accumulator") == PER_SHAPE

    def read(self, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
        results = super().read(case, outputs)
        m, n, _ = Problem.of(self.signature, case).shape
        if isinstance(results, Cause) and results.slug == "wrong-shape" and outputs[0].shape == (n, m):
            return cause("output-transposed", f"The result has shape {(n, m)}, which is (N, M). b comes as (N, K).")
        return results

    def miswired(self, case: Case, outputs: Outputs, results: Sequence[Tensor]) -> Cause | None:
        problem = Problem.of(self.signature, case)
        rules = replace(self.rules(problem, outputs, self.declared()), model=None)
        judged = Judged.on(problem, rules, widen(outputs[0]))
        if not judged.wrong.any():
            return None
        if problem.shape.m == problem.shape.n and not judged.lawful.refuses(judged.actual.T).any():
            return cause("output-transposed", "It returns the transpose: b × aᵀ.")
        slugs = {"nibbles-swapped", "lanes-permuted"} - set(self._options.get("allow", ()))
        orders = [bug for bug in self._stage_bugs if bug.cause.slug in slugs]
        found = Explanation(judged).extended(orders, whole=True)
        return found.bugs[0].cause if found else None

    def compare(
        self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: ProductDialect
    ) -> Judgement[ProductDialect]:
        if dialect.dtype is not None and outputs[0].dtype != dialect.dtype:
            changed = cause("wrong-dtype", f"It returns {outputs[0].dtype} here, and {dialect.dtype} for other inputs.")
            return Judgement(Mismatch(outputs[0].size, outputs[0].size, plain=[changed]), dialect)
        problem = Problem.of(self.signature, case)
        judged = Judged.on(problem, self.rules(problem, outputs, dialect, bool(case.views)), widen(outputs[0]))
        if judged.wrong.any() and judged.rules.model and not judged.rules.declared:
            # A model that was guessed is never the ground for a failure.
            guessed, judged = judged, judged.bounded()
            dialect = dialect if judged.wrong.any() else self._without_guess(dialect, guessed)
        counts = np.bincount(judged.lawful.judge.ravel(), minlength=4)
        mismatch = None
        if judged.wrong.any() and not self._is_allowed(judged, dialect):
            mismatch = Mismatch(int(judged.wrong.sum()), int(judged.checked.sum()), judged)
        judged_by = {name: int(counts[judge]) for judge, name in JUDGES.items()}
        return Judgement(mismatch, dialect, judged_by, partial(_share_of_bound, judged))

    def _without_guess(self, dialect: ProductDialect, guessed: Judged) -> ProductDialect:
        identity = Identity(dialect.model, dict(dialect.by_shape), dialect.probes).refuted_by(guessed)
        shape = " × ".join(map(str, guessed.problem.shape))
        note = f"{guessed.rules.model} fitted the probes, but not {guessed.wrong.sum():,} of the outputs at {shape}."
        return replace(dialect, model=identity.model, by_shape=identity.by_shape, notes=(note,))

    def rules(self, problem: Problem, outputs: Outputs | None, dialect: ProductDialect, viewed: bool = False) -> Rules:
        dtype = outputs[0].dtype if outputs else FLOAT32 if dialect.dtype is None else dialect.dtype
        envelope = self.stage.envelope(replace(dialect, dtype=dtype))
        if self._per_shape and outputs:
            envelope = mxref.get_accumulator(annotation(outputs))
        declared = bool(self._options.get("bit_exact")) and bool(outputs or not self._per_shape)
        model = envelope if declared else None
        # Strides and groups, like the shape, may choose another kernel.
        if not declared and not viewed and len(problem.group_sizes) == 1:
            model = self.stage.lawful_models(dialect).get(problem.shape)
        flushes = "subnormals-flushed" in self._options.get("allow", ())
        is_stated = bool(dialect.declared or self._per_shape) and bool(envelope.scales or envelope.operands)
        return Rules(dtype, envelope, model, declared, dialect.folds, flushes, dequantizes=not is_stated)

    def rerun(self, probe: Probe, dialect: ProductDialect, problem: Problem) -> Judged | None:
        case = with_any_bias(self.signature, problem.case("a probe"))
        outputs = probe(case)
        if outputs is None or isinstance(self.read(case, outputs), Cause):
            return None
        return Judged.on(problem, self.rules(problem, outputs, dialect), widen(outputs[0]))

    def _is_allowed(self, judged: Judged, dialect: ProductDialect) -> bool:
        def candidates(current: Explanation) -> Iterator[Bug]:
            yield from allowed
            if not set(slugs).isdisjoint(FITTED_CAUSES):
                fitted = (
                    *fitting.by_position(current.bent, current.wrong),
                    *fitting.by_value(current.bent, current.wrong),
                )
                yield from (bug for bug in fitted if bug.cause.slug in slugs)

        if not (slugs := self._options.get("allow", ())):
            return False
        bounded = judged.bounded()
        if not bounded.wrong.any():
            return "accumulator-differs" in slugs and other_model(judged) is not None
        allowed = [bug for bug in self.bugs(dialect) if bug.cause.slug in slugs]
        if Explanation(bounded).grown(candidates).complete or within_envelope(bounded, allowed):
            return True
        # Two conventions that touch the same outputs give them only together.
        pairs = itertools.combinations(allowed, 2) if len(allowed) <= _MOST_PAIRED else ()
        return any(Explanation(bounded, pair).complete for pair in pairs if pair[0].cause.slug != pair[1].cause.slug)

    def bugs(self, dialect: ProductDialect) -> list[Bug]:
        """Those of every stage, and the accumulators that were identified and are too weak."""
        models = dict.fromkeys(filter(None, (dialect.model, *dialect.by_shape.values())))
        weak = [weak_accumulator(model) for model in models if is_weaker(model, self.stage.envelope(dialect))]
        # An integer result is not rounded.
        rounds = dialect.dtype != np.int32
        return [*weak, *(bug for bug in self._stage_bugs if rounds or not {"unrounded", "result"} & bug.bends.keys())]

    @cached_property
    def _stage_bugs(self) -> list[Bug]:
        operands = {stage.parameter.name: stage.bugs() for stage in self.operation.stages_of(Dequantize)}
        later = (as_gemm_bug(bug) for stage in self.operation.stages[len(operands) :] for bug in stage.bugs())
        bugs = [*in_each_and_both(operands), *later]
        return sorted(bugs, key=lambda bug: _LATE_SLUGS.get(bug.cause.slug, 0))

    def diagnosis(self, memory: Memory[ProductDialect]) -> Diagnosis:
        return _ProductDiagnosis(self, memory)

    # Dialects

    def declared(self) -> ProductDialect:
        text = None if self._per_shape else self._options.get("accumulator")
        return ProductDialect(
            None if text is None else mxref.get_accumulator(text), folds="tensor_scale" in self._options
        )

    def inferred(self, probe: Probe, level: Level) -> ProductDialect:
        dialect = self._of_first_result(probe, level)
        if dialect.dtype is None or dialect.dtype == np.int32 or "bit_exact" in self._options or self._per_shape:
            return dialect
        cases = self.stage.cases(self.operation, dialect, level)
        if self.signature.tensor_scale_names and not dialect.folds:
            problem = cases.repeated(cases.inputs.gaussian(cases.round_shape(32, 32, 32)), groups=1)
            judged = self.rerun(probe, dialect, problem)
            dialect = replace(dialect, folds=judged is not None and folds_tensor_scales(judged))
        return self._identified(probe, dialect, cases)

    def _of_first_result(self, probe: Probe, level: Level) -> ProductDialect:
        for grain in (16, 64, 128, 256):
            dialect = replace(self.declared(), grain=grain, was_probed=True)
            case = self.stage.cases(self.operation, dialect, level).wiring()
            if (outputs := probe(case)) is not None and not isinstance(self.read(case, outputs), Cause):
                declared = mxref.get_accumulator(annotation(outputs)) if self._per_shape else dialect.declared
                return replace(dialect, declared=declared, dtype=outputs[0].dtype)
        return self.declared()

    def _identified(self, probe: Probe, dialect: ProductDialect, cases: ProductCases) -> ProductDialect:
        identity, thorough = Identity(), cases.level != "quick"
        fit = cases.round_shape if dialect.grain > 16 else cases.fit
        shapes, is_scaled = list(dict.fromkeys(fit(*shape) for shape in PROBE_SHAPES)), self.stage.has_wide_scales

        def result(shape: Shape, scaled: bool) -> Judged | None:
            return self.rerun(probe, dialect, cases.repeated(fingerprint(cases.inputs, shape, scaled), groups=1))

        for shape in shapes:
            if judged := result(shape, scaled=not is_scaled):
                identity.observe(bare_problem(judged.problem), judged.actual, judged.rules, thorough)
            if not identity.wants_more(thorough or (is_scaled and identity.probes < 2)):
                break
        # Only a sum over several blocks shows where their scales enter.
        if is_scaled and (judged := result(shapes[:2][-1], scaled=True)):
            identity.place_scales(judged.problem, judged.actual, judged.rules)
        notes = []
        # Only a subject that splits K over tensor cores, as it sees fit, looks like cuBLAS.
        splits = any(model.split and model.alignment_bits for model in identity.by_shape.values())
        if splits and dialect.dtype != FLOAT32 and not (dialect.declared or self._options.get("torch_reductions")):
            notes.append(_REDUCTIONS_NOTE)
        return replace(
            dialect, model=identity.model, by_shape=identity.by_shape, probes=identity.probes, notes=tuple(notes)
        )

    def inferred_from(self, results: Calls) -> ProductDialect:
        dialect, (case, outputs) = self.declared(), results[0]
        if isinstance(self.read(case, outputs), Cause):
            return dialect
        dialect, problem = replace(dialect, dtype=outputs[0].dtype), Problem.of(self.signature, case)
        if not self.signature.tensor_scale_names or "bit_exact" in self._options or outputs[0].size < _LEAST_TELLING:
            return dialect
        judged = Judged.on(problem, self.rules(problem, outputs, dialect), widen(outputs[0]))
        return replace(dialect, folds=dialect.folds or folds_tensor_scales(judged))

    def restored(self, state: Mapping[str, Any]) -> ProductDialect:
        try:
            dtype = np.dtype(state["output"]) if state.get("output") in self.signature.outputs[0].dtypes else None
            model = mxref.get_accumulator(state["accumulator"]) if state.get("accumulator") else None
            by_shape = {Shape(*shape): mxref.get_accumulator(text) for *shape, text in state.get("models", ())}
        except (TypeError, ValueError) as error:
            raise InputError(f"the case's state cannot be read: {error}") from error
        folds = state.get("folds") is True or self.declared().folds
        return replace(self.declared(), dtype=dtype, folds=folds, model=model, by_shape=by_shape)

    def state(self, dialect: ProductDialect) -> Mapping[str, Any]:
        return {
            "output": None if dialect.dtype is None else dialect.dtype.name,
            "folds": dialect.folds,
            "accumulator": dialect.model and str(dialect.model),
            "models": [[*shape, str(model)] for shape, model in dialect.by_shape.items()],
        }

    def describe(self, dialect: ProductDialect) -> dict[str, str]:
        found = {} if dialect.dtype is None else {"output": dialect.dtype.name}
        if model := dialect.model or dialect.declared:
            found["accumulator"] = str(replace(model, split=None) if self._per_shape else model)
        elif dialect.was_probed:
            found["accumulator"] = "exact" if dialect.dtype == np.int32 else UNIDENTIFIED
        if dialect.folds:
            found["tensor_scale"] = FOLDED
        return found

    def notes(self, dialect: ProductDialect) -> Sequence[str]:
        return *Identity(dialect.model, dict(dialect.by_shape), dialect.probes).notes(), *dialect.notes


class _ProductDiagnosis(Diagnosis):
    def __init__(self, judge: ProductJudge, memory: Memory[ProductDialect]) -> None:
        self._judge, self._memory = judge, memory

    @cached_property
    def _search(self) -> ProductSearch:
        cases = self._judge.stage.cases(self._judge.operation, self._memory.dialect, "standard")
        return ProductSearch(self._judge.bugs(self._memory.dialect), cases)

    def causes(self, case: Case, detail: Judged, probe: Probe) -> list[Cause]:
        return self._search.causes(detail, case.label, partial(self._judge.rerun, probe, self._memory.dialect))

    def shows(self, case: Case, detail: Judged, wanted: Cause, probe: Probe) -> bool:
        return self._search.shows(detail, wanted, partial(self._judge.rerun, probe, self._memory.dialect))

    def changes(self, detail: Judged, wanted: Cause) -> Changes:
        checked = detail.checked
        return Changes.between(detail.actual[checked], detail.lawful.expected[checked], detail.wrong[checked])

    def evidence(self, case: Case, results: Sequence[Tensor] | None, detail: Any, wanted: Cause | None) -> Evidence:
        if detail is not None:
            return evidence_of(detail, wanted)
        problem, dialect = Problem.of(self._judge.signature, case), self._memory.dialect
        dialect = replace(dialect, dtype=results[0].kind.dtype) if results else dialect
        rules = self._judge.rules(problem, None, dialect, viewed=True)
        return Evidence(expected=[expected_of(expectation(problem, rules), rules.dtype)])


@quietly
def _share_of_bound(judged: Judged) -> float:
    """How much of what is allowed the worst output uses."""
    lawful = judged.lawful
    room = np.where(judged.actual > lawful.expected, lawful.high, lawful.low) - lawful.expected
    shares = (judged.actual - lawful.expected) / room
    return float(np.clip(shares[(lawful.judge == BOUNDED) & np.isfinite(shares)].max(initial=0), 0, 1))
