"""Find the accumulator model that gives a subject's bits.

A library picks its kernel by shape, and the order of summation is its own choice. So a model that was identified is
tried again only at shapes where it gave every bit of a probe, and a result that lacks its bits refutes only the model.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import BFLOAT16, through
from conformance._core.tensor import Tensor
from conformance._stages.matmul.accumulators import in_words, is_weaker
from conformance._stages.matmul.model import Judged, modelled
from conformance._stages.matmul.problem import SIDES, Problem, Shape, Window
from conformance._stages.matmul.terms import Rules
from mxref import ACCUMULATORS, WHOLE, Accumulator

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

    def place_scales(self, problem: Problem, actual: Array, rules: Rules) -> None:
        """After `observe` has seen the bare elements' sums: where wide scales enter them."""
        own = [model for model in (self.by_shape.get(problem.shape), self.model) if model]
        bases = dict.fromkeys([*own, *ACCUMULATORS.values()])
        models = [ACCUMULATORS["exact"], *(replace(base, **place) for base in bases for place in _places(problem))]
        found = fitting(_within_budget(models, problem.shape.k, 4 * _STEPS_PER_SEARCH), problem, actual, rules)
        if found is not None and self.model is not None and _bare(found) in map(_bare, own):
            self.model = _placed(self.model, found)
            self.by_shape = {shape: _placed(model, found) for shape, model in self.by_shape.items()}
        else:
            self.model, self.by_shape = found, {problem.shape: found} if found else {}

    def refuted_by(self, judged: Judged) -> "Identity":
        """What is left once a lawful result lacks the bits of the model for its shape."""
        other, shape = other_model(judged), judged.problem.shape
        if other is None or self.model is None:
            return Identity(probes=self.probes)
        if _step(other) != _step(self.model):
            return Identity(replace(other, split=None), {shape: other}, self.probes)
        by_shape = {each: _placed(model, other) for each, model in self.by_shape.items()}
        return Identity(_placed(self.model, other), {**by_shape, shape: other}, self.probes)

    def wants_more(self, thorough: bool) -> bool:
        """An exact sum is the same at every shape, but only a long one shows that it is exact."""
        if self.model is None:
            return self.probes == 0
        return self.probes < 2 if self.model.terms is None else thorough

    def notes(self) -> list[str]:
        if not self.probes:
            return []
        if self.model is None:
            return ["No accumulator model gives its bits, so it is judged by exact cases and the bound."]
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
    # Short sums are often exact by chance, so the exact model comes last among these.
    yield from (replace(model, promote=interval) for interval in (32, 64) for model in [*models][1:])
    yield from (replace(ACCUMULATORS["exact"], promote=interval) for interval in (32, 64))


def bare_problem(problem: Problem) -> Problem:
    """For one whose wide scales are all 1: the same values, with no block's end to break a model's sum."""
    for side in SIDES:
        tensor = problem.side(side).by_row()
        if tensor.kind.format and tensor.kind.has_wide_scales:
            kind = Kind.of(replace(tensor.kind.format, block_size=WHOLE))
            zero_points = None if tensor.zero_points is None else tensor.zero_points[..., :1]
            bare = replace(tensor, kind=kind, scale_codes=tensor.scales[..., :1], zero_points=zero_points)
            problem = problem.with_side(side, bare)
    return problem


def _places(problem: Problem) -> Iterator[dict[str, Any]]:
    """The ways in which wide scales may enter."""
    lengths = [kind.block_shape[1] for kind in (problem.a.kind, problem.b.kind) if kind.has_wide_scales]
    if not lengths:
        return
    for scales in ("last",) if min(lengths) == WHOLE else ("fma", "add"):
        yield from ({"scales": scales, "scale_order": order} for order in ("product", "a_first", "b_first"))
    yield {"scales": "operands"}
    yield from ({"operands": operands} for operands in ("bf16", "fp16", "tf32"))


def _placed(model: Accumulator, like: Accumulator) -> Accumulator:
    return replace(model, scales=like.scales, scale_order=like.scale_order, operands=like.operands)


def _bare(model: Accumulator) -> Accumulator:
    return _placed(model, ACCUMULATORS["exact"])


def _step(model: Accumulator) -> Accumulator:
    return replace(_bare(model), promote=None, split=None)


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


def _within_budget(models: Iterable[Accumulator], k: int, steps: int = _STEPS_PER_SEARCH) -> Iterator[Accumulator]:
    spent = 0
    for model in dict.fromkeys(models):
        yield model
        spent += 8 + k // (model.terms or min(k, model.promote or k, model.split or k) // 8 or 1)
        if spent > steps:
            return


def fitting(models: Iterable[Accumulator], problem: Problem, actual: Array, rules: Rules) -> Accumulator | None:
    """The first model that gives every output. Each is tried first on a few, such as those that the last one missed."""

    def sample(places: Array) -> tuple[Tensor, Tensor, Array]:
        window = Window(np.unique(places[:, 0]), np.unique(places[:, 1]))
        rows, a, b = problem.first_part(window)
        return a, b, window.of(actual)[rows]

    a, b, seen = sample(np.minimum(np.arange(4)[:, None], np.array(actual.shape) - 1))
    for model in models:
        if not model.is_exact and not np.array_equal(modelled(a, b, model, rules.dtype), seen, equal_nan=True):
            continue
        for input_bits in dict.fromkeys((model.input_bits, 16, 8, 32) if model.alignment_bits else (model.input_bits,)):
            variant = replace(model, input_bits=input_bits)
            envelope = variant if is_weaker(variant, rules.envelope) else rules.envelope
            wrong = Judged.on(problem, replace(rules, envelope=envelope, model=variant, declared=False), actual).wrong
            if not wrong.any():
                return variant
        if not model.is_exact:
            a, b, seen = sample(np.argwhere(wrong)[:: wrong.sum() // 4 + 1])
    return None


def other_model(judged: Judged) -> Accumulator | None:
    """For a result that is within the bound but not its model's: a model that it does follow."""
    model, k = judged.rules.model, judged.problem.shape.k
    assert model is not None
    steps = [replace(ACCUMULATORS[name], promote=model.promote) for name in ("float32", "exact")]
    placed = (replace(_bare(model), **place) for place in _places(judged.problem))
    others = itertools.chain(placed, (_placed(other, model) for other in _orders([*steps, model], k)))
    return fitting(
        _within_budget((other for other in others if other != model), k), judged.problem, judged.actual, judged.rules
    )


def folds_tensor_scales(judged: Judged) -> bool:
    """Whether the result is that of nvfp4 operands that were dequantized to bf16, tensor scales included."""
    window = judged.problem.windows()[0]
    rows, a, b = judged.problem.first_part(window)
    actual, wrong = (window.of(matrix)[rows] for matrix in (judged.actual, judged.wrong))
    bias = None if judged.problem.bias is None else np.atleast_2d(judged.problem.bias)[0, window.columns]

    def dequantized(matrix: Tensor, twice: bool) -> Tensor:
        if matrix.tensor_scale is None:
            return matrix
        factors = matrix.factors() * float(matrix.tensor_scale)
        factors = matrix.kind.per_element(through(factors, BFLOAT16) if twice else factors, matrix.k)
        return Tensor.of_values(Kind.of_numbers("bf16"), matrix.elements() * factors)

    # An order of float32 steps other than ours moves a rare value to the neighbouring bf16.
    return bool(wrong.any()) and any(
        Judged.on(Problem(dequantized(a, twice), dequantized(b, twice), bias=bias), judged.rules, actual).wrong.mean()
        < wrong.mean() / 8
        for twice in (False, True)
    )
