"""The bugs that any formula can have, read off its signature."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np

from conformance._core.bug import Bend, Bug, bending
from conformance._core.case import Array
from conformance._core.causes import cause
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._stages.dequantize.stage import Dequantize
from conformance._stages.formula.shapes import summed_dimensions
from conformance._stages.matmul.operands import in_each_and_both
from conformance._stages.rounding import Round

_TILES = (16, 32, 64, 128, 256, 512, 1024, 2048, 4096)

ROUGH_TANH = Bug(
    cause("approximate-activation", "Its errors are those of a tanh with 11 good bits, such as `tanh.approx`."),
    {"precision": lambda precision, _: replace(precision, rough_tanh=True)},
    loose=True,
)


def changing(name: str, change: Callable[[Any], Any]) -> Bend:
    """Bends one of the inputs or the outputs."""
    return lambda values, _: {**values, name: change(values[name])}


def swapping(first: str, second: str) -> Bend:
    return lambda inputs, _: {**inputs, first: inputs[second], second: inputs[first]}


def of_any_formula(signature: Signature) -> Iterator[Bug]:
    inputs = {each.name: each for each in signature.inputs}
    for a, b in combinations(signature.inputs, 2):
        if a.dims == b.dims and a.indexes == b.indexes:
            yield bending(
                "inputs-swapped", f"It takes {a.name} and {b.name} for each other.", inputs=swapping(a.name, b.name)
            )
    for output in signature.outputs:
        if output.name in inputs and inputs[output.name].dims == output.dims and not inputs[output.name].indexes:
            summary = f"The {output.name} comes back as it went in."
            yield bending("residual-not-written", summary, outputs=_left_as_given(output.name))
    for parameter in signature.inputs:
        if parameter.indexes:
            yield from _wrong_indices(parameter)
    coded = filter(_is_coded_matrix, signature.inputs)
    yield from in_each_and_both({each.name: [*_shared(each), *Dequantize(each).bugs()] for each in coded})
    yield from _dropped_tails(signature)
    if any(output.kind is None for output in signature.outputs):
        yield from Round().bugs()
    yield ROUGH_TANH


def _is_coded_matrix(parameter: Parameter) -> bool:
    is_coded = parameter.kind is not None and parameter.kind.dtype.itemsize == 1 and not parameter.holds_integers
    return is_coded and len(parameter.dims or ()) > 1


def _shared(parameter: Parameter) -> Iterator[Bug]:
    """One part of the first matrix of a stack serves them all."""

    def of_the_first(stack: Tensor, _: object, part: str) -> Tensor:
        return replace(stack, **{part: getattr(stack.group(np.zeros(len(stack.codes), int)), part)})

    kind = parameter.kind
    if kind is None or len(parameter.dims or ()) < 3:
        return
    for slug, part, words, has_it in (
        ("group-weight-wrong", "codes", "elements", kind.scaled),
        ("group-scales-shared", "scale_codes", "block scales", kind.scaled),
        ("tensor-scale-shared", "tensor_scale", "tensor scale", kind.has_tensor_scale),
    ):
        if has_it:
            yield bending(slug, f"Every matrix uses the first one's {words}.", tensor=partial(of_the_first, part=part))


def _left_as_given(name: str) -> Bend:
    return lambda outputs, steps: {**outputs, name: steps["inputs"][name]}


def _wrong_indices(parameter: Parameter) -> Iterator[Bug]:
    def shifted(step: int) -> Callable[[Array], Array]:
        return lambda indices: np.clip(indices + step, 0, indices.max())

    name, last = parameter.name, len(parameter.dims or ()) - 1
    changes: Mapping[str, Callable[[Array], Array]] = {
        "0, whatever it holds": np.zeros_like,
        "one less": shifted(-1),
        "one more": shifted(1),
        "the first of its row": lambda indices: np.broadcast_to(indices[..., :1], indices.shape),
        "the last of its row": lambda indices: np.broadcast_to(indices[..., -1:], indices.shape),
        "the one at the same place of the first row": lambda indices: np.broadcast_to(indices[:1], indices.shape),
        "the one before it": lambda indices: np.roll(indices, 1, last),
        "the one after it": lambda indices: np.roll(indices, -1, last),
        "the one at the mirrored place of its row": lambda indices: indices[..., ::-1],
        "the one that its row would have there if it were sorted": np.sort,
    }
    for words, change in changes.items() if parameter.dims else ():
        summary = f"It uses another expert's weight: each entry of {name} is taken as {words}."
        yield bending("wrong-expert", summary, inputs=changing(name, change))


def _dropped_tails(signature: Signature) -> Iterator[Bug]:
    """For each dimension that is summed over."""

    def without_tail(end: Array, axis: int, tile: int) -> Array:
        is_kept = np.arange(end.shape[axis]) < end.shape[axis] // tile * tile
        return np.where(is_kept.reshape(-1, *[1] * (-axis - 1)), end, 0.0)

    def drop(inputs: Mapping[str, Any], _: object, dimension: str, tile: int) -> dict[str, Any]:
        """From every input, since zero times a NaN of another would still be NaN."""
        axes = {
            each.name: axis for each in signature.inputs if (axis := each.axis(dimension)) and not each.holds_integers
        }
        cut = {name: inputs[name].moved(partial(without_tail, axis=axis, tile=tile)) for name, axis in axes.items()}
        return {**inputs, **cut}

    for name in summed_dimensions(signature):
        for tile in _TILES:
            summary = f"The terms after the last whole {tile} along {name} are left out."
            yield bending("k-tail-dropped", summary, inputs=partial(drop, dimension=name, tile=tile))
