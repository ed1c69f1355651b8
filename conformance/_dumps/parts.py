"""Which tensors a dump of an operation holds, and the shape of each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import mxref
from conformance._core.arguments import input_names
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature


@dataclass(frozen=True)
class Part:
    """One tensor that a subject gets or returns. `index` counts a parameter's data, scales and zero points."""

    name: str
    dims: tuple[str, ...] | None
    dtypes: tuple[np.dtype[Any], ...]
    parameter: Parameter | None = None
    index: int = 0

    @property
    def layout(self) -> mxref.Layout | None:
        return self.parameter.layouts[self.index] if self.parameter else None

    def shape(self, sizes: Mapping[str, int]) -> tuple[int, ...]:
        """In plain rows."""
        shape = tuple(sizes[dim] for dim in self.dims or () if dim in sizes)
        return self.parameter.kind.part_shapes(shape)[self.index] if self.parameter and self.parameter.kind else shape

    def extent(self, dim: str) -> int:
        """How many positions of a dimension share one entry. It may be `mxref.WHOLE`."""
        if self.parameter is None or (kind := self.parameter.kind) is None:
            return 1
        block = kind.block_shape if self.index else (1, 2 if kind.is_packed else 1)
        return dict(zip(reversed(self.dims or ()), reversed(block), strict=False)).get(dim, 1)

    def __str__(self) -> str:
        text = f"{self.name}: {' or '.join(dtype.name for dtype in self.dtypes)}"
        if self.layout:
            return f"{text} in the {self.layout.name} layout"
        extents = {dim: self.extent(dim) for dim in self.dims or ()}
        axes = [{1: dim, mxref.WHOLE: "1"}.get(extent, f"{dim}/{extent}") for dim, extent in extents.items()]
        return text if self.dims is None else f"{text} ({', '.join(axes)})"


def input_parts(signature: Signature) -> list[Part | None]:
    """In the order of `case_of`. None stands for the scales of an operand that has none."""
    parts = {part.name: part for parameter in signature.inputs for part in _parts(parameter, parameter.part_names)}
    for parameter in (*signature.inputs, *signature.outputs):
        if name := parameter.given_tensor_scale:
            parts[name] = Part(name, (parameter.dims or ())[:-2], (np.dtype(np.float32),))
    if offsets := signature.offsets:
        parts[offsets.name] = Part(offsets.name, (f"{offsets.into} + 1",), (np.dtype(np.int32),))
    return [parts.get(name) for name in input_names(signature)]


def output_parts(signature: Signature) -> list[Part]:
    """A lone tensor is `out`, and so is the end of a name that an input has."""
    parts, taken = [], input_names(signature)
    for parameter in signature.outputs:
        names = [f"{name}_out" if name in taken else name for name in parameter.part_names]
        parts += _parts(parameter, ["out"] if len(names) == len(signature.outputs) == 1 else names)
        if parameter.returns_tensor_scale:
            parts.append(Part(f"{parameter.prefix}tensor_scale", (), (np.dtype(np.float32),)))
    return parts


def _parts(parameter: Parameter, names: list[str]) -> list[Part]:
    if parameter.kind is None:
        return [Part(names[0], parameter.dims, tuple(map(np.dtype, parameter.dtypes)), parameter)]
    named = zip(names, parameter.kind.part_dtypes, strict=True)
    return [Part(name, parameter.dims, (dtype,), parameter, index) for index, (name, dtype) in enumerate(named)]
