"""The cases that the engine adds or draws for any operation: views, repeats and random ones."""

import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance._core.case import Case
from conformance._core.picking import Pick
from conformance._diagnosis.referee import Referee


def generator(seed: int, referee: Referee, purpose: str) -> np.random.Generator:
    """A stream that depends only on the seed and the kind of subject, so that any run can be repeated in part."""
    subject = referee.subject
    return np.random.default_rng(
        [abs(seed), seed < 0, zlib.crc32(repr((subject.op, subject.format_names, purpose)).encode())]
    )


def viewable(referee: Referee, case: Case) -> list[str]:
    return [
        operand.name for operand in referee.signature.call(case).operands if operand.viewable and operand.array.ndim
    ]


def viewed_cases(referee: Referee, view: str, rounds: int, rng: np.random.Generator) -> Iterator[Case]:
    """Ordinary cases with every operand under the view, and then with each operand alone under it."""
    for number in range(rounds):
        case = replace(_tall(referee, rng) if view == "far" else referee.cases.ordinary(rng), label=f"view: {view}")
        names = viewable(referee, case)
        singly = [[name] for name in names]
        # Far operands take gigabytes of a GPU's memory, so they come one at a time.
        groups = singly[: 1 if rounds == 1 else None] if view == "far" else singly if number == 1 else [names]
        if view != "far" or number < max(1, rounds // 3):
            yield from (case.with_views(dict.fromkeys(group, view)) for group in groups if group)


def _tall(referee: Referee, rng: np.random.Generator) -> Case:
    """A case with three rows or more if one comes up: with two, the stride alone needs 64 bits, and gets them."""
    for _ in range(8):
        case = referee.cases.ordinary(rng)
        if all(
            len(part.array) > 2 for part in referee.signature.call(case).operands if part.viewable and part.array.ndim
        ):
            break
    return case


def enlarged(referee: Referee, case: Case) -> Case:
    """The case repeated along each axis, as far as the subject admits, to about a million elements."""
    for _ in range(10):
        for axis in referee.signature.axes(case):
            if case.size < 2**19 and axis.size:
                size = axis.size + -(-axis.size // axis.step) * axis.step
                case = referee.signature.take(case, axis.name, np.arange(size) % axis.size) or case
    return case


def drawn_case(referee: Referee, pick: Pick) -> Case:
    """A random case. A third of them are under random views."""
    case = replace(referee.cases.drawn(pick, referee.cases.classes), label="drawn at random")
    views = [view for view in referee.subject.views if view != "far"]
    is_viewed = pick((False, False, True))
    if not (views and is_viewed):
        return case
    return case.with_views({name: pick(views) for name in viewable(referee, case) if pick((False, True, True))})
