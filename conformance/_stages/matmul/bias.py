"""A GEMM's bias: the cases that have one, and the ways to add it wrongly. Its step in the model is called bias."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.bug import Bug, Steps, bending, stored_in
from conformance._core.case import Array, Case
from conformance._core.numbers import BFLOAT16, FLOAT16, cast, quietly, through
from conformance._core.picking import Pick, pick_generator
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._stages.matmul.cases import ProductCases
from conformance._stages.matmul.problem import Problem

Rng = np.random.Generator


def with_any_bias(signature: Signature, case: Case) -> Case:
    """With zeros for a bias that the signature has and the case lacks."""
    if len(signature.inputs) < 3 or "bias" in case.arrays:
        return case
    return case.with_arrays(bias=np.zeros(case.arrays["b"].shape[:-1], np.float32))


class BiasedCases(ProductCases):
    """The first case has a bias of zero, so that a fault of the product is met alone."""

    def wiring(self) -> Case:
        return with_any_bias(self._signature, super().wiring())

    def directed(self, rng: Rng) -> Iterator[Case]:
        for number, case in enumerate(super().directed(rng)):
            if number == 0:
                yield with_any_bias(self._signature, case)
                # The bound for scales with all their bits would hide the bias's last ones.
                cases = self.using(np.random.default_rng(0))
                exact = cases.fresh(partial(cases.inputs.dense, powers=True), self.round_shape(32, 48, 128))
                yield _biased(self._signature, exact.case("a bias with all its bits"), rng, bits=20)
            # A model's bits show best without a bias.
            is_plain = "accumulator" in case.label or not case.size
            yield with_any_bias(self._signature, case) if is_plain else _biased(self._signature, case, rng)

    def ordinary(self, rng: Rng) -> Case:
        return _biased(self._signature, super().ordinary(rng), rng)

    def pattern(self, sizes: Mapping[str, int], rng: Rng) -> Case:
        return _biased(self._signature, super().pattern(sizes, rng), rng)

    def huge(self, rng: Rng) -> Iterator[Case]:
        return (_biased(self._signature, case, rng) for case in super().huge(rng))

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        case = super().drawn(pick, classes, up_to_limits)
        return _biased(self._signature, case, pick_generator(pick), bits=pick((3, 20)))

    def from_data(self, tensor: Array, rng: Rng) -> Iterator[Case]:
        return (_biased(self._signature, case, rng, bits=20) for case in super().from_data(tensor, rng))


@quietly
def _biased(signature: Signature, case: Case, rng: Rng, bits: int = 3) -> Case:
    """With a bias about as large as a few products. One of few bits leaves an exact sum exact."""

    def typical(tensor: Tensor) -> float:
        sizes = np.abs(tensor.by_row().rows(np.arange(min(4, tensor.codes.shape[-2]))).values())
        sizes = sizes[np.isfinite(sizes) & (sizes > 0)]
        return float(np.exp2(np.ceil(np.log2(np.median(sizes))))) if sizes.size else 1.0

    case = with_any_bias(signature, case)
    problem, shape = Problem.of(signature, case), case.arrays["bias"].shape
    unit = np.clip(typical(problem.a) * typical(problem.b), 2.0**-100, 2.0**100) * 2.0 ** (3 - bits)
    bias = rng.integers(1, 1 << bits, shape) * rng.choice([-1, 1], shape) * unit
    return case.with_arrays(bias=cast(bias, np.dtype(np.float32)))


def bugs(grouped: bool) -> Iterator[Bug]:
    def scaled(*sides: str) -> Bug:
        def bend(bias: Array, steps: Steps) -> Array:
            return np.asarray(bias * np.prod(np.broadcast_arrays(*(steps[f"{side}_scale"] for side in sides)), axis=0))

        summary = f"The bias is added before the scale of {' and of '.join(sides)} is applied."
        return bending("bias-before-scale", summary, bias=bend)

    def moved(words: str, axis: int, wrong: str) -> Bug:
        def bend(problem: Problem, _: Steps) -> Problem:
            assert problem.bias is not None
            positions = np.arange(problem.bias.shape[axis])
            taken = {"first": 0 * positions, "previous": np.maximum(positions - 1, 0)}.get(wrong)
            return replace(problem, bias=problem.bias.take(positions % int(wrong) if taken is None else taken, axis))

        return bending("bias-misplaced", words, problem=bend)

    yield bending("bias-dropped", "The bias is not added.", bias=lambda bias, _: 0 * bias)
    yield bending("bias-twice", "The bias is added twice.", bias=lambda bias, _: 2 * bias)
    for count in (3, 4, 8):
        summary = f"The bias is added {count} times, as by each part of a split K."
        yield bending("bias-twice", summary, bias=lambda bias, _, count=count: count * bias)  # type: ignore[misc]
    yield from (scaled("b"), scaled("a"), scaled("a", "b"))
    yield moved("Every column gets the bias of the first.", -1, "first")
    for tile in (16, 32, 64, 128, 256):
        yield moved(f"Every tile of {tile} columns gets the bias of the first tile.", -1, str(tile))
    if grouped:
        yield moved("Every group gets the bias of the first.", 0, "first")
        yield moved("Each group gets the bias of the one before it.", 0, "previous")
    for dtype in (BFLOAT16, FLOAT16):
        yield bending("narrow-intermediate", f"The bias is rounded to {dtype} first.", bias=stored_in(dtype))
    summary = "The product is rounded to the output dtype before the bias is added."
    yield bending("double-rounding", summary, unbiased=lambda sums, steps: through(sums, steps.dtype))
