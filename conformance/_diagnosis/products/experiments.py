"""Causes without a model of their own, shown by taking away what they need and seeing the result come right."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.tensor import Tensor
from conformance._stages.matmul.cases import ProductCases
from conformance._stages.matmul.model import Judged
from conformance._stages.matmul.problem import SIDES, Problem, Side

# Calls the subject and judges what it returns. None: there was no usable result.
Rerun = Callable[[Problem], Judged | None]

_SIXTEEN_BITS = mxref.get_accumulator("ampere_16bit,terms=16,sum_bits=6")
_LOSES_BITS = Bug(
    cause(
        "narrow-sum",
        "Sums that fit in 8 bits are right. Longer ones lose bits, as if they passed through 16-bit floats.",
    ),
    envelope=_SIXTEEN_BITS,
)
_SCALES_NARROWLY = Bug(
    cause("narrow-intermediate", "It is right under scales that are powers of two. Applying any other loses bits."),
    envelope=_SIXTEEN_BITS,
)
INTERFERENCE = cause(
    "rows-interfere", "An output that is right when its own rows stand alone goes wrong with the other rows' values."
)


def by_experiment(judged: Judged, dense: Judged | None, cases: ProductCases, rerun: Rerun) -> Bug | None:
    """`dense` is a wrong result on dense data of the same shape, if there is one that nothing explains.

    The bug bends nothing: it has an envelope, or else stands for any wrong result.
    """

    def is_right(problem: Problem) -> bool:
        again = rerun(problem)
        return again is not None and bool(again.checked.any()) and not again.wrong.any()

    problem = judged.problem
    has_wide_scales = problem.a.kind.has_wide_scales or problem.b.kind.has_wide_scales
    if has_wide_scales and _is_close(judged) and is_right(replace(problem, a=_powers(problem.a), b=_powers(problem.b))):
        return _SCALES_NARROWLY
    if dense is None:
        return None
    if _is_close(dense):
        short = partial(replace(cases.inputs, bits=7, bare_bits=7).dense_at_any_size, powers=True)
        is_narrow = all(is_right(cases.fresh(short, problem.shape, problem.group_sizes)) for _ in range(3))
        return _LOSES_BITS if is_narrow else None
    # A wrong index into a layout may land in its padding, of which whole tiles have none.
    whole = rerun(cases.in_whole_tiles()) if cases.has_layouts else None
    for each in (dense, *([whole] if whole and whole.wrong.any() else [])):
        for bug, even in _evened(each.problem, cases):
            if is_right(even):
                return bug
    return None


def _is_close(judged: Judged) -> bool:
    errors, expected = (judged.actual - judged.lawful.expected)[judged.wrong], judged.lawful.expected[judged.checked]
    return bool(np.abs(errors).max() <= np.abs(expected).max() / 32)


def _powers(tensor: Tensor) -> Tensor:
    """Under scales that have lost their mantissas."""
    bits = tensor.kind.scale.mantissa_bits if tensor.kind.has_wide_scales else 0
    return tensor.with_scales(tensor.scales >> bits << bits) if bits else tensor


def _evened(problem: Problem, cases: ProductCases) -> Iterator[tuple[Bug, Problem]]:
    """With the same scale, or the same zero point, in every block of one operand or of both."""

    def same_scales(tensor: Tensor) -> Tensor:
        # Not 1, which a kernel that ignores or inverts its scales gets right too.
        usual = tensor.scales[tensor.scales != tensor.kind.unit_scale]
        return tensor.with_scales(np.full_like(tensor.scales, usual[0])) if usual.size else tensor

    def same_zero_points(tensor: Tensor) -> Tensor:
        return tensor.with_zero_points(np.full_like(tensor.scales, 3))

    choices: list[tuple[Side, ...]] = [("a",), ("b",), SIDES]
    for what, even in (("scale", same_scales), ("zero point", same_zero_points)):
        for sides in choices:
            kinds = [problem.side(side).kind for side in sides]
            if not all(kind.scaled if what == "scale" else kind.has_zero_point for kind in kinds):
                continue
            changed = problem
            for side in sides:
                changed = changed.with_side(side, even(problem.side(side)))
            slug = "scale-layout" if any(map(cases.has_scale_layout, sides)) else "scales-misplaced"
            summary = (
                f"{'Operand' if len(sides) == 1 else 'Operands'} {' and '.join(sides)}: Blocks get other blocks' "
                f"{what}s, by no known index. The result is right if every block has the same one."
            )
            yield Bug(cause(slug if what == "scale" else "zero-points-misplaced", summary)), changed


def interferes(judged: Judged, wrong: Array, rerun: Rerun) -> bool:
    """Whether a wrong output comes right once all other rows are zero."""
    problem = alone = judged.problem
    if judged.actual.size == 1 and len(problem.group_sizes) == 1:
        return False
    clean = wrong & np.isfinite(judged.lawful.expected)
    place = tuple(np.argwhere(clean if clean.any() else wrong)[0])
    for side, index in zip(SIDES, place, strict=True):
        matrix = problem.side(side)
        alone = alone.with_side(side, matrix.zero(-2, np.arange(matrix.codes.shape[-2]) != index))
    if problem.offsets is not None:
        foreign = np.arange(len(problem.b.codes)) != problem.group_of_row[place[0]]
        alone = replace(alone, b=alone.b.zero(-3, foreign))
    again = rerun(alone)
    return again is not None and bool(again.checked[place]) and not again.wrong[place]


def reshuffled(problem: Problem, rng: np.random.Generator) -> Problem:
    """The same codes under the same scales, but paired otherwise."""
    for side in SIDES:
        tensor = problem.side(side)
        order = np.lexsort((rng.random(tensor.k), np.arange(tensor.k) // tensor.kind.width))
        problem = problem.with_side(side, tensor.with_codes(tensor.codes[..., order]))
    return problem


def refutes(fresh: Judged, bug: Bug, others: list[Bug]) -> bool:
    """Whether the subject gets some output right that this bug would have spoilt."""
    without = fresh.under(others) if others else fresh
    return bool((fresh.under([*others, bug]).wrong & without.checked & ~without.wrong).any())
