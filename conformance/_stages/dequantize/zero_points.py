"""Ways to go wrong with a zero point."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from conformance._core.bug import Bend, Bug, Steps, across_blocks, bending
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.kind import Kind
from conformance._core.numbers import through
from conformance._stages.cast.placement import WORD_ORDERS, permuted


def fixed(kind: Kind, of_scales: Iterable[Bug]) -> Iterator[Bug]:
    """Each of the bugs `of_scales` that fetches the wrong scale may fetch the wrong zero point, as well or alone."""
    if not kind.has_zero_point:
        return
    yield from _values(kind)
    yield from _formulas()
    for words, order in WORD_ORDERS.items():
        summary = f"The zero points of every 8 rows are taken {words}."
        move = partial(lambda codes, _, order: permuted(codes, order, axis=0), order=order)
        yield across_blocks(bending("zero-points-misplaced", summary, zero_codes=move))
    for bug in of_scales:
        if bug.cause.slug == "scales-misplaced":
            moved = {"zero_codes": bug.bends["scale_bytes"]}
            both = f"{bug.cause.summary} So it is with the zero points."
            yield replace(bug, cause=cause(bug.cause.slug, both), bends={**bug.bends, **moved})
            alone = bug.cause.summary.replace("scale", "zero point").replace("Scale", "Zero point")
            yield replace(bug, cause=cause("zero-points-misplaced", alone), bends=moved)


def _values(kind: Kind) -> Iterator[Bug]:
    count, lowest = 1 << kind.element.bits, kind.element.min

    def reading(slug: str, summary: str, read: Callable[[Array], Array]) -> Bug:
        return bending(slug, summary, zero_point=lambda zero, _: read(zero / kind.unit) * kind.unit)

    for step, words in ((1, "high, as when GPTQ's first version is assumed"), (-1, "low")):
        summary = f"Each zero point is 1 too {words}."
        yield reading("zero-point-off-by-one", summary, partial(np.add, step))
        wrapped = partial(lambda zero, step: (zero + step - lowest) % count + lowest, step=step)
        yield reading("zero-point-off-by-one", summary, wrapped)
    summary = f"A zero point of 0 is read as {count}: it is stored less 1, and 1 is added without wrapping round."
    yield reading("zero-point-off-by-one", summary, lambda zero: np.where(zero == 0, count, zero))
    yield reading("zero-point-misapplied", "The zero points are ignored.", np.zeros_like)
    summary = f"Every zero point is taken to be {count // 2}."
    yield reading("zero-point-misapplied", summary, partial(np.full_like, fill_value=count // 2))
    yield reading("zero-point-misapplied", "The zero point is added, not subtracted.", np.negative)
    other, words = (0, "unsigned") if lowest else (-count // 2, "signed")
    summary = f"The zero points are read as {words}."
    yield reading("zero-point-misapplied", summary, lambda zero: (zero - other) % count + other)
    summary = "The element is subtracted from the zero point, so that values come out with the opposite sign."
    yield bending("sign-flipped", summary, element=lambda element, _: -element, zero_point=lambda zero, _: -zero)
    for modulus in sorted({count, 256}):
        summary = f"The zero point is subtracted modulo {modulus}, so that values below it come out large and positive."
        wrapping = partial(lambda zero, steps, modulus: zero - modulus * (steps["element"] < zero), modulus=modulus)
        yield bending("zero-point-misapplied", summary, zero_point=wrapping)
    summary = f"The element less its zero point overflows a signed integer of {kind.element.bits} bits."
    yield bending(
        "zero-point-misapplied",
        summary,
        zero_point=lambda zero, steps: zero + (steps["element"] - zero + count // 2) // count * count,
    )


def _formulas() -> Iterator[Bug]:
    def product(formula: Callable[[Array, Array, Array], Array]) -> Bend:
        def bend(right: Array, steps: Steps) -> Array:
            return formula(*(steps[name] for name in ("element", "zero_point", "factor")))

        return bend

    summary = "The zero point is subtracted after the scale is applied."
    yield bending("zero-point-misapplied", summary, product=product(lambda e, z, s: through(e * s, "float32") - z))
    for dtype in ("float16", "bfloat16"):
        narrow = partial(through, dtype=dtype)
        summary = f"Zero point × scale is rounded to {dtype} before it is subtracted."
        for formula in (lambda e, z, s, n: n(n(e * s) - n(z * s)), lambda e, z, s, n: n(e * s - n(z * s))):
            yield bending("narrow-intermediate", summary, product=product(partial(formula, n=narrow)))
