"""What the judge of casts asks of the quantize and the dequantize stage."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, ClassVar

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import Cause
from conformance._core.judgement import Coverage, Expected
from conformance._core.keywords import Keywords
from conformance._core.kind import Kind
from conformance._core.operation import Level, Operation, Stage
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._stages.cast.cases import CastCases
from conformance._stages.cast.trial import ANY, Answer, Choices, Comparison, Questions, Trial
from conformance._stages.scalings import Scaling, floors, scaling_of

# These keywords set the field of `Choices` that has their name.
_SAME_NAME = (
    "exact", "signed_zero", "saturate", "keeps_inf", "symmetric", "rounding", "inf_blocks", "overflow",
    "zero_block_scale", "subnormals_up",
)  # fmt: skip
_FITTED_CAUSES = ("dialect-differs", "zeroed", "tail-dropped", "lanes-permuted", "blocks-misplaced")


@dataclass(frozen=True)
class Cast(Stage, ABC):
    """`parameter` is the side that holds codes."""

    parameter: Parameter
    narrows: ClassVar[bool]
    # False if the subject's scales show only through its values.
    stores_scales: ClassVar[bool] = True
    # The causes of `observed_bugs`, which do not exist until there is a result to fit them to.
    fitted_causes: ClassVar[Sequence[str]]
    fitted_causes_of_scales: ClassVar[Sequence[str]]

    @property
    def kind(self) -> Kind:
        assert self.parameter.kind is not None
        return self.parameter.kind

    @property
    def scaling(self) -> Scaling:
        return scaling_of(self.kind)

    @property
    def reference_choices(self) -> Choices:
        return Choices(symmetric=self.kind.scaled)

    def declared_choices(self, options: Mapping[str, Any]) -> Answer:
        """The fields of `Choices` that a subject's keywords fix. `exact` fixes them all."""
        choices: dict[str, Any] = {}
        if options.get("exact"):
            choices = {
                **vars(self.reference_choices),
                "signed_zero": True,
                "zero_block_scale": self.scaling.zero_block_scale,
            }
        choices |= self.scaling.declared_choices(options, self.parameter, self.narrows)
        choices |= floors.declared(options)
        if options.get("scale_rule") == ANY:
            choices["scale_rule"] = ANY
        return choices | {keyword: options[keyword] for keyword in _SAME_NAME if keyword in options}

    def habits(self) -> dict[str, Sequence[Any]]:
        """For the fields of `Choices` in which a subject is free, the values that it could declare."""
        habits = dict(self.scaling.habits(self.narrows))
        if self.narrows and self.kind.scaled and not self.kind.has_wide_scales:
            habits["zero_block_scale"] = range(self.kind.scale.max_code + 1)
        return {**habits, "signed_zero": (True, False)} if self.kind.has_negative_zero else habits

    def observed_causes(self) -> Iterable[str]:
        of_scales = (*self.fitted_causes_of_scales, *self.scaling.fitted_causes(self.narrows))
        return *_FITTED_CAUSES, *self.fitted_causes, *(of_scales if self.kind.scaled else ())

    @abstractmethod
    def keywords(self) -> Keywords:
        """Those by which a subject that consists of this cast declares its choices."""

    @abstractmethod
    def questions(self) -> Questions: ...

    @abstractmethod
    def cases(self, operation: Operation, dialect: Any, level: Level) -> CastCases: ...

    @abstractmethod
    def trial(self, signature: Signature, case: Case, result: Tensor | None) -> Trial:
        """Without a result, one that stands for a call that gave nothing."""

    @staticmethod
    @abstractmethod
    def model(trial: Trial, choices: Choices, bugs: Sequence[Bug] = ()) -> Comparison:
        """The trial's result beside the nearest one that a subject with these choices and bugs may give."""

    @abstractmethod
    def observed_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterable[Bug]:
        """Further bugs, which need a look at the wrong values themselves."""

    @abstractmethod
    def expected(self, trial: Trial, comparison: Comparison, choices: Choices) -> list[Expected | None]:
        """The right outputs, as the subject would return them."""

    @abstractmethod
    def pressure(self, trial: Trial) -> float:
        """How near the values come to the boundaries of rounding, from 0 to 1."""

    def admitted(self, trial: Trial, outputs: Outputs, choices: Choices) -> tuple[Trial, list[Cause]]:
        """The trial to judge, and what is wrong with the outputs that is no part of it."""
        return trial, []


def nearness_to_ties(values: Array, fraction_bits: int, emin: int) -> float:
    """1 if all the values are ties of a format with these parameters, and less the farther they keep from them."""
    values = np.abs(values[np.isfinite(values)])
    units = np.ldexp(values, fraction_bits - np.maximum(np.frexp(values)[1] - 1, emin))
    distance = np.maximum(np.abs(2 * (units % 1) - 1), 2.0**-24)
    return float(np.log2(distance).mean() / -24) if values.size else 0.0


def cover_codes(kind: Kind, codes: Array, coverage: Coverage) -> None:
    counts, classes = np.bincount(codes.ravel(), minlength=len(kind.table)), _classes(kind)
    coverage.add_codes(counts)
    coverage.add_classes({name: counts[members].sum() for name, members in classes.items()})


@cache
def _classes(kind: Kind) -> dict[str, Array]:
    size = np.abs(kind.table)
    return {
        "zero": size == 0,
        "subnormal": (size > 0) & (size < kind.least_normal),
        "normal": (size > 0) & (size >= kind.least_normal) & np.isfinite(size),
        "NaN": np.isnan(size),
        "Inf": np.isinf(size),
    }
