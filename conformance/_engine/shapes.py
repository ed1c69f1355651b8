"""`--shape`: sizes that the user wants tried, beside those of the level."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from conformance._core.case import NAN_POISON
from conformance._core.errors import InputError
from conformance._core.operation import Operation
from conformance._core.signature import MOST_INPUT_SIZE, Signature
from conformance._core.sized import cases_of
from conformance._core.subject import Subject
from conformance._engine.collector import Collector
from conformance._engine.large import check_large
from conformance._operations import operation_of

Shape = Mapping[str, int]

_MOST_IN_SMALL = 1 << 22
MOST_SECONDS = 300.0


def parse_shape(text: str) -> Shape:
    terms = [re.fullmatch(r"\s*(\w+)\s*=\s*([0-9]{1,12})\s*", term) for term in text.split(",") if term.strip()]
    shape = {term[1].lower(): int(term[2]) for term in terms if term}
    if not terms or len(shape) != len(terms) or not all(shape.values()):
        raise InputError(f"--shape: expected positive sizes, each named once, as in m=64,k=4096; got {text!r}")
    return shape


def shape_text(shape: Shape) -> str:
    return f"--shape {','.join(f'{name}={size}' for name, size in shape.items())}"


def require_takers(shapes: Sequence[Shape], subjects: Sequence[Subject]) -> None:
    """A shape that no subject takes is a slip of the pen."""
    for shape in shapes:
        if all(reasons := [misfit(operation_of(subject).signature, shape) for subject in subjects]):
            raise InputError(f"{shape_text(shape)} fits no subject. For {subjects[0].name}, {reasons[0]}")


def misfit(signature: Signature, shape: Shape) -> str | None:
    names = [dimension.name.lower() for dimension in signature.dimensions]
    if shape.keys() - names:
        return f"the dimensions are {', '.join(names)}"
    for dimension in signature.dimensions:
        if (size := shape.get(dimension.name.lower())) and dimension.fit(size) != size:
            return f"{dimension.name}={size} is not among the declared sizes; the nearest is {dimension.fit(size)}"
    if signature.input_size(completed(signature, shape)) > MOST_INPUT_SIZE:
        return f"the inputs would have more than the limit of {MOST_INPUT_SIZE:,} elements"
    return None


def completed(signature: Signature, shape: Shape) -> dict[str, int]:
    """With a small size for each dimension that it leaves out."""
    return {each.name: shape.get(each.name.lower()) or each.fit(16) for each in signature.dimensions}


def check_shape(collector: Collector, shape: Shape, rng: np.random.Generator, seconds: float) -> list[str]:
    """What was left unjudged. A small shape gets the quick level's values, and a large one a case of real size."""
    referee, text, refused = collector.caller.referee, shape_text(shape), collector.tally.refusals.total()
    sizes = completed(referee.signature, shape)
    if not collector.returned:
        return []
    if not collector.caller.can_finish(sizes, MOST_SECONDS):
        return [f"{text} was not tried: one call could take over {MOST_SECONDS:g} s, or pass the time limit."]
    if referee.signature.input_size(sizes) <= _MOST_IN_SMALL:
        for case in cases_of(_pinned(referee.operation, shape), referee.dialect, "quick").directed(rng):
            collector.check(replace(case, label=f"{case.label}, at {text}"), NAN_POISON)
    else:
        check_large(collector, sizes, rng, seconds)
    return [f"It refused a case at {text}."] if collector.tally.refusals.total() > refused else []


def _pinned(operation: Operation, shape: Shape) -> Operation:
    """As if the subject took no other size of these dimensions."""
    dimensions = tuple(
        each.only([shape[each.name.lower()]]) if each.name.lower() in shape else each
        for each in operation.signature.dimensions
    )
    return replace(operation, signature=replace(operation.signature, dimensions=dimensions))
