"""The dequantize stage, as the whole of a cast or as the way in which a GEMM reads an operand."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Case
from conformance._core.judgement import Coverage, Expected
from conformance._core.keywords import Keywords, flag, named, or_varies
from conformance._core.numbers import FLOATS
from conformance._core.operation import Level, Operation
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._stages.cast import placement, scrambling
from conformance._stages.cast.stage import Cast, cover_codes, nearness_to_ties
from conformance._stages.cast.trial import Answer, Choices, Comparison, Questions, Trial, question
from conformance._stages.dequantize import bugs, zero_points
from conformance._stages.dequantize.cases import CodeCases
from conformance._stages.dequantize.model import to_floats


@cache
def _fixed_bugs(parameter: Parameter) -> tuple[Bug, ...]:
    assert parameter.kind is not None
    moves = placement.fixed(parameter, narrows=False)
    return *moves, *zero_points.fixed(parameter.kind, moves), *bugs.fixed(parameter.kind)


class Dequantize(Cast):
    narrows = False
    model = staticmethod(to_floats)
    fitted_causes = ("code-misread", "wrong-element", "output-overflow", "nan-as-number", "inf-as-number")
    fitted_causes_of_scales = (
        "scale-bias", "scale-byte-misread", "scale-clamped", "scale-nan-as-number", "scale-zero-as-zero",
    )  # fmt: skip

    def observed_causes(self) -> Iterable[str]:
        # A bare e8m0 is decoded as an element, and has a scale's causes.
        return *super().observed_causes(), *(() if self.kind.element.has_zero else self.fitted_causes_of_scales)

    def keywords(self) -> Keywords:
        keywords = {"overflow": named("inf", "saturate"), "exact": flag, "signed_zero": or_varies(flag)}
        return {**keywords, **self.scaling.keywords(narrows=False)}

    def questions(self) -> Questions:
        return question("overflow", ("inf", "saturate")) | self.scaling.questions(narrows=False)

    def cases(self, operation: Operation, dialect: Any, level: Level) -> CodeCases:
        return CodeCases(operation, self.parameter, level)

    def trial(self, signature: Signature, case: Case, result: Tensor | None) -> Trial:
        given = self.parameter.tensor(case)
        floats = result.array if result else np.ones(given.codes.shape, FLOATS[case.params["dtype"]])
        return Trial.of(self.parameter, given, floats, narrows=False)

    def bugs(self) -> Sequence[Bug]:
        return _fixed_bugs(self.parameter)

    def observed_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterable[Bug]:
        scrambled = scrambling.observed(self.parameter, trial, comparison)
        return *placement.observed(trial, comparison), *scrambled, *bugs.observed(trial, comparison)

    def expected(self, trial: Trial, comparison: Comparison, choices: Choices) -> list[Expected | None]:
        # A value is free if the model follows a changed result there.
        other = np.where(comparison.values == 1, np.float32(3), np.float32(1))
        free = to_floats(replace(trial, actual=other), choices).values == other
        values = trial.matrix(comparison.values).astype(trial.dtype)
        return [Expected(values, ~trial.matrix(free) if free.any() else None)]

    def pressure(self, trial: Trial) -> float:
        exact = self.kind.table[trial.given] * self.kind.scale_values(trial.scales) * trial.multiplier
        limits = ml_dtypes.finfo(trial.dtype)
        return nearness_to_ties(exact, limits.nmant, limits.minexp)

    def cover(self, operation: Operation, case: Case, dialect: Any, coverage: Coverage) -> None:
        tensor = self.parameter.tensor(case)
        cover_codes(self.kind, tensor.codes, coverage)
        if self.kind.scaled:
            coverage.add_scale_bytes(self.kind.scale_bytes(tensor.scales))
