"""The checkers of `gemm` and `grouped_gemm`, which tie the other modules of this package together."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

import mxref
from conformance._core.case import Array, Call, Case, Outputs, same_bits
from conformance._core.errors import InputError
from conformance._core.operation import Axis, Cause, Checker, Coverage, Evidence, Level, Mismatch, Probe
from conformance._ops.gemm import arithmetic, declaration, indexing, shrinking
from conformance._ops.gemm.cases import Cases
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.declaration import PER_SHAPE, Sizes
from conformance._ops.gemm.diagnosis import Diagnosis, Explanation, within_envelope
from conformance._ops.gemm.evidence import JUDGES, evidence_of, expected_of
from conformance._ops.gemm.identification import (
    PROBE_SHAPES,
    Identity,
    folds_tensor_scales,
    follows_another_model,
    is_weaker,
)
from conformance._ops.gemm.inputs import Inputs
from conformance._ops.gemm.judges import Mistake, Rules, Verdict, default_envelope, exact_bits, expectation
from conformance._ops.gemm.operands import BFLOAT16, FLOAT16, FLOAT32, kind_named, widen
from conformance._ops.gemm.problem import SIDES, Problem, Shape
from conformance._subject import Subject

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_OUTPUTS = {dtype.name: dtype for dtype in (FLOAT32, BFLOAT16, FLOAT16, np.dtype(np.float64), np.dtype(np.int32))}


class GemmChecker(Checker):
    keywords: ClassVar[tuple[str, ...]] = declaration.KEYWORDS
    examples: ClassVar[Mapping[Level, int]] = {"quick": 1, "standard": 60, "exhaustive": 500}
    _grouped: ClassVar[bool] = False

    @classmethod
    def declare(cls, subject: Subject) -> Subject:
        return declaration.declare(subject)

    @classmethod
    def instrument(cls, function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[..., Any]:
        if not options.get("torch_reductions"):
            function = declaration.with_wide_reductions(function)
        model = options.get("accumulator")
        return declaration.reporting_model(function, model) if callable(model) else function

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._options = subject.options
        self._kinds = {side: kind_named(name) for side, name in zip(SIDES, subject.formats, strict=True)}
        self._sizes = Sizes.of(subject)
        self._per_shape = self._options.get("accumulator") == PER_SHAPE
        text = None if self._per_shape else self._options.get("accumulator")
        # The model that was declared, or for one that depends on the shape, the first that was reported.
        self._declared = None if text is None else mxref.get_accumulator(text)
        self._dtype: np.dtype[Any] | None = None
        self._grain = 16
        self._folds = False
        self._identity = Identity()
        self._covered: tuple[Case, Coverage] | None = None

    def _problem(self, case: Case) -> Problem:
        return Problem.of(case, self._kinds["a"], self._kinds["b"], self._grouped)

    def _envelope(self, dtype: np.dtype[Any] | None) -> mxref.Accumulator:
        return self._declared or default_envelope(self._kinds["a"], self._kinds["b"], dtype)

    # Cases

    def _cases(self, rng: np.random.Generator) -> Cases:
        envelope = self._envelope(self._dtype)
        narrow = self._dtype is None or self._dtype == FLOAT16 or envelope.sum_type == "float16"
        bits = min(exact_bits(envelope), 31 if self._dtype == np.int32 else 24)
        inputs = Inputs(self._kinds["a"], self._kinds["b"], bits, narrow, rng)
        return Cases(inputs, self._sizes, self._grouped, self.subject.finite, self._grain)

    def _wiring_case(self, grain: int) -> Case:
        """The same before and after calibration, and exact in the narrowest accumulator."""
        inputs = Inputs(self._kinds["a"], self._kinds["b"], 11, True, np.random.default_rng(0))
        return Cases(inputs, self._sizes, self._grouped, True, grain).wiring()

    def wiring_cases(self) -> Iterable[Case]:
        return [self._wiring_case(16)]

    def directed(self, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        modelled = [shape for shape in self._identity.by_shape if self._identified_at(shape)]
        return self._cases(rng).directed(level, modelled, self._options.get("empty", False))

    def ordinary(self, rng: np.random.Generator) -> Case:
        return self._cases(rng).ordinary(self.level)

    def strategy(self, level: Level) -> "SearchStrategy[Case]":
        from conformance._ops.gemm import recipes

        return recipes.strategy(self._cases(np.random.default_rng(0)), level)

    def from_data(self, tensor: Array, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        return self._cases(rng).from_data(tensor, level)

    def call(self, case: Case) -> Call:
        return declaration.call_of(self._problem(case), self._options)

    # Calibration

    def wiring(self, case: Case, outputs: Outputs) -> Cause | None:
        problem = self._problem(case)
        if hint := self._misfit(problem, outputs):
            return hint
        verdict = self._first_verdict(problem, outputs)
        if not verdict.wrong.any():
            return None
        if problem.shape.m == problem.shape.n and not verdict.lawful.refuses(verdict.actual.T).any():
            return cause("output-transposed", "It returns the transpose: b × aᵀ.")
        found = Explanation(verdict).extended(indexing.element_order(self._kinds), whole=True)
        return found.mistakes[0].cause if found else None

    def _first_verdict(self, problem: Problem, outputs: Outputs) -> Verdict:
        self._dtype = outputs[0].dtype
        rules = self._rules(problem, outputs)
        if self._per_shape and self._declared is None:
            self._declared = rules.envelope
        return Verdict.on(problem, replace(rules, model=None), widen(outputs[0]))

    def _misfit(self, problem: Problem, outputs: Outputs) -> Cause | None:
        if len(outputs) != 1 + self._per_shape:
            return cause("wrong-count", f"It returns {len(outputs) - self._per_shape} tensors, not one.")
        result, shape = outputs[0], tuple(problem.shape[:2])
        integers = all(kind.is_integer and not kind.scaled for kind in self._kinds.values())
        if result.dtype.name not in _OUTPUTS or (result.dtype == np.int32 and not integers):
            return cause("wrong-dtype", f"The result's dtype is {result.dtype.name}.")
        if result.shape == shape[::-1] != shape:
            return cause(
                "output-transposed", f"The result has shape {result.shape}, which is (N, M). b comes as (N, K)."
            )
        if result.shape != shape:
            return cause("wrong-shape", f"The result has shape {result.shape}, and (M, N) is {shape}.")
        return None

    def calibrate(self, probe: Probe) -> None:
        for grain in (16, 64, 128, 256) if self._dtype is None else ():
            case = self._wiring_case(grain)
            if (outputs := probe(case)) is not None and not self._misfit(self._problem(case), outputs):
                self._first_verdict(self._problem(case), outputs)
                self._grain = grain
                break
        if self._dtype is None or self._dtype == np.int32:
            return
        cases = self._cases(np.random.default_rng(0))
        if "bit_exact" in self._options or self._per_shape:
            return
        if any(kind.is_nvfp4 for kind in self._kinds.values()):
            verdict = self._run(probe, cases.repeated(cases.inputs.gaussian(cases.round_shape(32, 32, 32)), groups=1))
            self._folds = verdict is not None and folds_tensor_scales(verdict)
        self._identify(probe, cases)

    def _identify(self, probe: Probe, cases: Cases) -> None:
        identity, thorough = self._identity, self.level != "quick"
        fit = cases.round_shape if self._grain > 16 else self._sizes.fit
        for shape in dict.fromkeys(fit(*shape) for shape in PROBE_SHAPES):
            if verdict := self._run(probe, cases.repeated(cases.inputs.fingerprint(shape), groups=1)):
                identity.observe(verdict.problem, verdict.actual, verdict.rules, thorough)
            if not identity.wants_more(thorough):
                break
        self.notes += identity.notes()
        # Only a subject that splits K over tensor cores, as it sees fit, looks like cuBLAS.
        splits = any(model.split and model.alignment_bits for model in identity.by_shape.values())
        if splits and self._dtype != FLOAT32 and not (self._declared or self._options.get("torch_reductions")):
            self.notes.append(declaration.REDUCTIONS_NOTE)

    def dialect(self) -> Mapping[str, str]:
        found = {"output": self._dtype.name} if self._dtype is not None else {}
        if model := self._identity.model or self._declared:
            found["accumulator"] = str(replace(model, split=None) if self._per_shape else model)
        elif self._dtype is not None:
            found["accumulator"] = "exact" if self._dtype == np.int32 else "unidentified"
        if self._folds:
            found["tensor_scale"] = "folded into bf16 operands"
        return found

    def state(self) -> Mapping[str, Any]:
        return {
            "output": None if self._dtype is None else self._dtype.name,
            "folds": self._folds,
            "accumulator": self._identity.model and str(self._identity.model),
            "models": [[*shape, str(model)] for shape, model in self._identity.by_shape.items()],
        }

    def restore(self, state: Mapping[str, Any]) -> None:
        try:
            self._dtype, self._folds = _OUTPUTS.get(state.get("output") or ""), state.get("folds") is True
            model = mxref.get_accumulator(state["accumulator"]) if state.get("accumulator") else None
            by_shape = {Shape(*shape): mxref.get_accumulator(text) for *shape, text in state.get("models", ())}
        except (TypeError, ValueError) as error:
            raise InputError(f"the case's state cannot be read: {error}") from error
        self._identity = Identity(model, by_shape)

    # Judging

    def _identified_at(self, shape: Shape) -> mxref.Accumulator | None:
        model = self._identity.by_shape.get(shape)
        return None if model is None or is_weaker(model, self._envelope(self._dtype)) else model

    def _rules(self, problem: Problem, outputs: Outputs | None, viewed: bool = False) -> Rules:
        dtype = outputs[0].dtype if outputs else FLOAT32 if self._dtype is None else self._dtype
        envelope = self._envelope(dtype)
        if self._per_shape and outputs:
            envelope = mxref.get_accumulator(outputs[1].tobytes().decode())
        declared = self._options.get("bit_exact", False) and not (self._per_shape and not outputs)
        # Strides and groups, like the shape, may choose another kernel.
        model = (
            envelope
            if declared
            else None
            if viewed or len(problem.group_sizes) > 1
            else self._identified_at(problem.shape)
        )
        return Rules(
            dtype, envelope, model, declared, self._folds, "subnormals-flushed" in self._options.get("allow", ())
        )

    def _run(self, probe: Probe, problem: Problem) -> Verdict | None:
        outputs = probe(problem.case("a probe"))
        if outputs is None or self._misfit(problem, outputs):
            return None
        return Verdict.on(problem, self._rules(problem, outputs), widen(outputs[0]))

    def judge(self, case: Case, outputs: Outputs) -> Mismatch | None:
        problem = self._problem(case)
        if hint := self._misfit(problem, outputs):
            count = max(1, problem.shape.m * problem.shape.n)
            return Mismatch(count, count, hint)
        verdict = Verdict.on(problem, self._rules(problem, outputs, bool(case.views)), widen(outputs[0]))
        if self._covered is not None and self._covered[0] is case:
            counts = np.bincount(verdict.lawful.judge.ravel(), minlength=4)
            self._covered[1].value_classes.update(
                {f"outputs judged: {name}": counts[judge] for judge, name in JUDGES.items()}
            )
            self._covered = None
        if not verdict.wrong.any() or self._is_allowed(verdict):
            return None
        return Mismatch(int(verdict.wrong.sum()), int(verdict.checked.sum()), verdict)

    def _is_allowed(self, verdict: Verdict) -> bool:
        if follows_another_model(verdict):
            return True
        allowed = [mistake for mistake in self._numeric if mistake.cause.slug in self._options.get("allow", ())]
        return bool(allowed) and (
            Explanation(verdict).grown(lambda _: allowed).complete or within_envelope(verdict, allowed) is not None
        )

    def cover(self, case: Case, coverage: Coverage) -> None:
        problem, self._covered = self._problem(case), (case, coverage)
        if self._dtype is not None:
            coverage.dtypes[self._dtype.name] += 1
        narrowest = min(problem.b, problem.a, key=lambda matrix: matrix.kind.bits)
        for matrix in (problem.a, problem.b):
            kind = matrix.kind
            if kind.scaled:
                coverage.add_scale_bytes(matrix.scales)
            if kind.bits <= 8 and kind is narrowest.kind:
                coverage.add_codes(matrix.codes, kind.bits)
            counts = np.bincount(kind.classes.take(matrix.codes).ravel(), minlength=len(kind.CLASSES))
            coverage.value_classes.update(
                {name: count for name, count in zip(kind.CLASSES, counts, strict=True) if count}
            )

    # Explaining

    @cached_property
    def _numeric(self) -> list[Mistake]:
        weak = [
            model
            for model in (self._identity.model, *self._identity.by_shape.values())
            if model and is_weaker(model, self._envelope(self._dtype))
        ]
        known = arithmetic.mistakes(self._kinds, FLOAT32 if self._dtype is None else self._dtype)
        return [*map(arithmetic.weak_accumulator, dict.fromkeys(weak)), *known]

    @cached_property
    def _diagnosis(self) -> Diagnosis:
        def dense(like: Problem) -> Problem:
            cases = self._cases(np.random.default_rng(1))
            return cases.fresh(cases.inputs.dense, like.shape, like.group_sizes)

        return Diagnosis(list(indexing.mistakes(self._kinds, self._options, self._grouped)), self._numeric, dense)

    def diagnose(self, case: Case, outputs: Outputs, mismatch: Mismatch, probe: Probe) -> Sequence[Cause]:
        if isinstance(mismatch.detail, Cause):
            return [mismatch.detail]
        return self._diagnosis.causes(mismatch.detail, case.label, partial(self._run, probe))

    def shows(self, case: Case, outputs: Outputs, mismatch: Mismatch, cause: Cause, probe: Probe) -> bool:
        if isinstance(mismatch.detail, Cause):
            return mismatch.detail.slug == cause.slug
        return self._diagnosis.shows(mismatch.detail, cause, partial(self._run, probe))

    def evidence(
        self, case: Case, outputs: Outputs | None, mismatch: Mismatch | None, cause: Cause | None = None
    ) -> Evidence:
        if mismatch is not None and isinstance(mismatch.detail, Verdict):
            return evidence_of(mismatch.detail, cause)
        problem = self._problem(case)
        rules = self._rules(
            problem, None if outputs is None or self._misfit(problem, outputs) else outputs, viewed=True
        )
        return Evidence(expected=[expected_of(expectation(problem, rules), rules.dtype)])

    # Shrinking

    def axes(self, case: Case) -> Sequence[Axis]:
        problem, sizes = self._problem(case), self._sizes
        blocks = [kind.block for kind in self._kinds.values() if kind.scaled]
        steps = sizes.m_multiple, sizes.n_multiple, int(np.lcm.reduce([sizes.k_multiple, *blocks]))
        axes = [Axis(name, size, step) for name, size, step in zip("MNK", problem.shape, steps, strict=True)]
        return [Axis("groups", len(problem.group_sizes)), *axes] if self._grouped else axes

    def take(self, case: Case, axis: str, indices: Array) -> Case | None:
        return self._changed(case, shrinking.taken(self._problem(case), axis, indices))

    def zero(self, case: Case, axis: str, start: int, stop: int) -> Case | None:
        return self._changed(case, shrinking.zeroed(self._problem(case), axis, slice(start, stop)))

    def simpler(self, case: Case) -> Iterator[Case]:
        return filter(None, (self._changed(case, problem) for problem in shrinking.plainer(self._problem(case))))

    def _changed(self, case: Case, problem: Problem) -> Case | None:
        arrays = problem.case().arrays
        if not self._sizes.admits(problem) or same_bits(
            tuple(arrays.values()), tuple(case.arrays[name] for name in arrays)
        ):
            return None
        return case.with_arrays(**arrays)


class GroupedGemmChecker(GemmChecker):
    keywords: ClassVar[tuple[str, ...]] = (*declaration.KEYWORDS, "max_groups")
    _grouped: ClassVar[bool] = True
