"""The matmul stage: its keywords, and what is learnt of how a subject sums."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Case
from conformance._core.judgement import Coverage
from conformance._core.keywords import Keywords, flag, named
from conformance._core.kind import Kind
from conformance._core.numbers import FLOAT16
from conformance._core.operation import Level, Operation, Stage
from conformance._stages.matmul import bias, bugs_of_indexing, bugs_of_sums
from conformance._stages.matmul.accumulators import default_envelope, exact_bits, is_weaker, of_scaled_sums
from conformance._stages.matmul.cases import ProductCases
from conformance._stages.matmul.inputs import Inputs
from conformance._stages.matmul.problem import Shape

# Stands for an accumulator that is a function of the shape. Each result then brings its model's text along.
PER_SHAPE = "per shape"
# What a dialect prints, and so what may be declared.
UNIDENTIFIED = "unidentified"
FOLDED = "folded into bf16 operands"
# The causes whose bugs are read off a result.
FITTED_CAUSES = (
    "zeroed", "sign-flipped", "outputs-misplaced", "scale-bias", "terms-dropped", "terms-miscounted", "code-misread",
    "scale-byte-misread", "scale-clamped", "k-tail-dropped", "group-weight-wrong", "empty-group-shifts",
)  # fmt: skip


@dataclass(frozen=True, eq=False)
class ProductDialect:
    # The model that was declared, or for one that depends on the shape, the first that was reported.
    declared: mxref.Accumulator | None = None
    dtype: np.dtype[Any] | None = None
    # The subject takes only sizes that are multiples of this, though it does not declare so.
    grain: int = 16
    # Tensor scales are rounded into bf16 operands.
    folds: bool = False
    # The model that probes identified, and the form that it has at each shape where it gave all bits.
    model: mxref.Accumulator | None = None
    by_shape: Mapping[Shape, mxref.Accumulator] = field(default_factory=dict)
    was_probed: bool = False
    probes: int = 0
    notes: tuple[str, ...] = ()


@dataclass(frozen=True)
class Matmul(Stage):
    a: Kind
    b: Kind
    grouped: bool
    has_bias: bool = False

    @property
    def of_integers(self) -> bool:
        return all(kind.element.is_integer and not kind.scaled for kind in (self.a, self.b))

    @property
    def has_wide_scales(self) -> bool:
        return self.a.has_wide_scales or self.b.has_wide_scales

    def keywords(self) -> Keywords:
        flags = dict.fromkeys(("bit_exact", "torch_reductions", "empty"), flag)
        return {"accumulator": _accumulator, **flags, "tensor_scale": named(FOLDED)}

    def envelope(self, dialect: ProductDialect) -> mxref.Accumulator:
        """The weakest lawful accumulator."""
        return dialect.declared or default_envelope(self.a, self.b, dialect.dtype)

    def lawful_models(self, dialect: ProductDialect) -> dict[Shape, mxref.Accumulator]:
        envelope = self.envelope(dialect)
        return {shape: model for shape, model in dialect.by_shape.items() if not is_weaker(model, envelope)}

    def cases(self, operation: Operation, dialect: ProductDialect, level: Level) -> ProductCases:
        envelope = self.envelope(dialect)
        narrow = dialect.dtype is None or dialect.dtype == FLOAT16 or envelope.sum_type == "float16"
        most = 31 if dialect.dtype == np.int32 else 24
        bits, bare_bits = (min(exact_bits(each), most) for each in (of_scaled_sums(self.a, self.b, envelope), envelope))
        inputs = Inputs(self.a, self.b, bits, bare_bits, narrow, np.random.default_rng(0))
        kind = bias.BiasedCases if self.has_bias else ProductCases
        return kind(operation, inputs, level, dialect.grain, list(self.lawful_models(dialect)))

    def bugs(self) -> Sequence[Bug]:
        of_bias = bias.bugs(self.grouped) if self.has_bias else ()
        of_sums = *bugs_of_sums.early_roundings(self.a, self.b), *bugs_of_sums.bugs(self.of_integers)
        return *of_bias, *bugs_of_indexing.bugs(self.b, self.grouped), *of_sums

    def cover(self, operation: Operation, case: Case, dialect: ProductDialect, coverage: Coverage) -> None:
        if dialect.dtype is not None:
            coverage.dtypes[dialect.dtype.name] += 1


def _accumulator(keyword: str, model: Any) -> str | None:
    if isinstance(model, str) and model == UNIDENTIFIED:
        return None
    return PER_SHAPE if callable(model) or model == PER_SHAPE else str(mxref.get_accumulator(model))
