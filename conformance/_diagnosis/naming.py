"""How a script speaks of each output, so that its message has the report's indices and values."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.judgement import Expected, Naming
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._diagnosis.evidence import code_cell
from conformance._diagnosis.layouts.tracing import offsets_of
from conformance._stages.layout import Rearrange


def named(signature: Signature, case: Case, expected: Sequence[Expected | None]) -> list[Expected | None]:
    sizes = signature.sizes(case)
    namings = (naming for parameter in signature.outputs for naming in _of_parts(parameter, sizes))
    return [each and replace(each, naming=naming) for each, naming in zip(expected, namings, strict=False)]


def _of_parts(parameter: Parameter, sizes: dict[str, int]) -> Iterator[Naming]:
    kind, shape = parameter.kind, tuple(sizes.get(name, 1) for name in parameter.dims or ())
    if kind is None or parameter.dims is None:
        yield Naming(parameter.name, shape)
        return
    elements = (kind.element, kind.scale if kind.scaled and not kind.has_wide_scales else None, kind.element)
    parts = zip(parameter.part_names, kind.part_shapes(shape), elements, parameter.layouts, strict=False)
    for index, (name, stored, element, layout) in enumerate(parts):
        is_packed = index == 0 and kind.is_packed
        if layout and (layout.word_bits or layout.addend or layout.item_bits == 4):
            yield Naming(f"the stored bytes of {name}")
            continue
        offsets = _offsets(layout, stored) if layout else None
        yield Naming(name, stored, _texts(element) if element else (), is_packed, offsets)
    if parameter.returns_tensor_scale:
        yield Naming("the tensor scale")


def _offsets(layout: mxref.Layout, shape: tuple[int, ...]) -> Array:
    items = np.zeros(shape, np.uint8 if layout.item_bits else np.uint32)
    return offsets_of(Rearrange(layout, (1, 1)), items).ravel()


def _texts(element: mxref.Element) -> tuple[str, ...]:
    return tuple(code_cell(code, element).value for code in range(1 << element.bits))
