"""Find the accumulator model that gives a subject's bits.

A library picks its kernel by shape, and the order of summation is its own choice. So a model that was identified is
held against the subject only at shapes where it gave every bit of a probe.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import BFLOAT16, through
from conformance._core.tensor import Tensor
from conformance._stages.matmul.accumulators import in_words, is_weaker
from conformance._stages.matmul.model import MODELLED, Judged, Rules, modelled
from conformance._stages.matmul.problem import Problem, Shape, Window
from mxref import ACCUMULATORS, Accumulator

# The first is too short to be split or promoted late, and settles the step. The second settles promotion.
PROBE_SHAPES = (Shape(64, 64, 128), Shape(64, 96, 1024), Shape(16, 64, 4096), Shape(144, 160, 384), Shape(1, 256, 512))
_PROMOTIONS = (128, 256, 512, 64, 32)
# A model costs about 50 µs a step, however few outputs it is tried on.
_STEPS_PER_SEARCH = 12_000


@dataclass
class Identity:
    """The model, and for each shape at which it gave all bits, the form that it has there."""

    model: Accumulator | None = None
    by_shape: dict[Shape, Accumulator] = field(default_factory=dict)
    probes: int = 0

    def observe(self, problem: Problem, actual: Array, rules: Rules, thorough: bool) -> None:
        self.probes += 1
        found = None
        if self.model is None:
            first = named_models(rules.envelope)
            found = fitting(itertools.chain(first, _unnamed_models(actual) if thorough else ()), problem, actual, rules)
        else:
            known = [*reversed(self.by_shape.values()), self.model]
            found = fitting(_within_budget(_orders(known, problem.shape.k), problem.shape.k), problem, actual, rules)
        if found is not None:
            self.by_shape[problem.shape] = found if (found.split or 0) < problem.shape.k else replace(found, split=None)
            self.model = self._summary(self.model or found)
        elif self.model is not None and self.model.terms is None:
            # It only had too few terms to round.
            self.model, self.by_shape = None, {}

    def wants_more(self, thorough: bool) -> bool:
        """An exact sum is the same at every shape, but only a long one shows that it is exact."""
        if self.model is None:
            return self.probes == 0
        return self.probes < 2 if self.model.terms is None else thorough

    def notes(self) -> list[str]:
        if self.model is None:
            return (
                ["No accumulator model gives its bits, so it is judged by exact cases and the bound."]
                if self.probes
                else []
            )
        shapes = {" × ".join(map(str, shape)): (shape.k, model) for shape, model in self.by_shape.items()}
        notes = [
            f"Accumulator identified as {self.model}: {in_words(self.model)}.",
            f"A model gave every bit in {len(shapes)} of {self.probes} probes, at M × N × K = {', '.join(shapes)}.",
        ]
        for text, (k, model) in shapes.items():
            if model not in (self.model, replace(self.model, promote=None) if k <= (self.model.promote or 0) else None):
                notes.append(f"At {text} it sums as {model}.")
        return notes

    def _summary(self, model: Accumulator) -> Accumulator:
        """One interval at every K is promotion. Otherwise it is a split, chosen by shape, and no part of the name."""
        step = replace(model, promote=None, split=None)
        longer = {
            shape.k: found.promote
            for shape, found in self.by_shape.items()
            if replace(found, promote=None, split=None) == step
        }
        for interval in filter(None, longer.values()):
            seen = [promote for k, promote in longer.items() if k > interval]
            if set(seen) == {interval} and (len(seen) > 1 or step.sum_bits < 23):
                return replace(step, promote=interval)
        return step if None in longer.values() else model


def named_models(first: Accumulator) -> Iterator[Accumulator]:
    models = dict.fromkeys([*ACCUMULATORS.values(), replace(first, promote=None, split=None)])
    yield from models
    yield from (replace(model, promote=interval) for interval in (32, 64) for model in models)


def fraction_bits(values: Array) -> int:
    """The most that any of these float32 values has."""
    significands = (np.frexp(values[np.isfinite(values)])[0] * 2**24).astype(np.int64)
    used = int(np.bitwise_or.reduce(significands, axis=None, initial=1 << 23))
    return 24 - (used & -used).bit_length()


def _unnamed_models(actual: Array) -> Iterator[Accumulator]:
    shown = fraction_bits(actual)
    for kept in (*range(28, 20, -1), *range(8, 21)):
        # Only a float32 output shows how many bits the sum has.
        widths = {min(kept, 23), shown if shown > 10 else 23}
        for terms, sum_bits in itertools.product((64, 32, 16, 8, 4, 2), sorted(widths)):
            model = replace(ACCUMULATORS["hopper_16bit"], terms=terms, alignment_bits=kept, sum_bits=sum_bits)
            yield from (model, replace(model, rounding="nearest_even"))


def _orders(known: Sequence[Accumulator], k: int) -> Iterator[Accumulator]:
    """The models seen so far under any promotion and split, then other kernels' models."""
    unsplit = list(dict.fromkeys(replace(model, split=None) for model in known))
    step = replace(known[-1], promote=None, split=None)
    yield from (*known, *unsplit, step)
    yield from (replace(step, promote=interval) for interval in _PROMOTIONS if interval < k)
    yield from (model for model in ACCUMULATORS.values() if model.terms != 1)
    parts = (2, 4, 8, 3, 16, 6, 5, 7, *range(9, 16), 32)
    lengths = dict.fromkeys(-(-k // (count * tile)) * tile for count in parts for tile in (64, 128, 32, 256))
    yield from (
        replace(model, split=length) for length in lengths if length < k for model in dict.fromkeys([*unsplit, step])
    )


def _within_budget(models: Iterable[Accumulator], k: int) -> Iterator[Accumulator]:
    spent = 0
    for model in dict.fromkeys(models):
        yield model
        spent += 8 + k // (model.terms or min(k, model.promote or k, model.split or k) // 8 or 1)
        if spent > _STEPS_PER_SEARCH:
            return


def fitting(models: Iterable[Accumulator], problem: Problem, actual: Array, rules: Rules) -> Accumulator | None:
    """The first model that gives every output. Each is tried on a corner first."""
    corner = Window(np.arange(min(problem.shape.m, 4)), np.arange(min(problem.shape.n, 4)))
    rows, a, b = problem.first_part(corner)
    seen = corner.of(actual)[rows]
    for model in models:
        is_exact = model == ACCUMULATORS["exact"]
        if not is_exact and not np.array_equal(modelled(a, b, model, rules.dtype), seen, equal_nan=True):
            continue
        for input_bits in dict.fromkeys((model.input_bits, 16, 8, 32) if model.alignment_bits else (model.input_bits,)):
            variant = replace(model, input_bits=input_bits)
            envelope = variant if is_weaker(variant, rules.envelope) else rules.envelope
            if not Judged.on(
                problem, replace(rules, envelope=envelope, model=variant, declared=False), actual
            ).wrong.any():
                return variant
    return None


def other_model(judged: Judged) -> Accumulator | None:
    """For a result that is within the bound but not its model's: a model that it does follow."""
    model, k = judged.rules.model, judged.problem.shape.k
    assert model is not None
    others = (replace(other, operands=model.operands) for other in _orders([ACCUMULATORS["float32"], model], k))
    return fitting(
        _within_budget((other for other in others if other != model), k), judged.problem, judged.actual, judged.rules
    )


def follows_another_model(judged: Judged) -> bool:
    """Whether a result that lacks an identified model's bits shows only that the probes left two lawful ones open."""
    if judged.rules.declared or not (judged.lawful.judge[judged.wrong] == MODELLED).all():
        return False
    other = other_model(judged)
    return other is not None and not is_weaker(other, judged.rules.envelope)


def folds_tensor_scales(judged: Judged) -> bool:
    """Whether the result is that of nvfp4 operands that were dequantized to bf16, tensor scales included."""
    window = judged.problem.windows()[0]
    rows, a, b = judged.problem.first_part(window)
    actual, wrong = (window.of(matrix)[rows] for matrix in (judged.actual, judged.wrong))

    def dequantized(matrix: Tensor, twice: bool) -> Tensor:
        if matrix.tensor_scale is None:
            return matrix
        factors = matrix.factors() * float(matrix.tensor_scale)
        factors = matrix.kind.per_element(through(factors, BFLOAT16) if twice else factors, matrix.k)
        return Tensor.of_values(Kind.of_numbers("bf16"), matrix.elements() * factors)

    # An order of float32 steps other than ours moves a rare value to the neighbouring bf16.
    return bool(wrong.any()) and any(
        Judged.on(Problem(dequantized(a, twice), dequantized(b, twice)), judged.rules, actual).wrong.mean()
        < wrong.mean() / 8
        for twice in (False, True)
    )
