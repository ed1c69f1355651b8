"""One call as a dump recorded it: its tensors in plain rows, from which any piece can be cut."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import mxref
from conformance._core.arguments import case_of, sizes_of
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.causes import Cause
from conformance._core.errors import InputError
from conformance._core.operation import Operation
from conformance._core.text import first_few
from conformance._core.wiring import padding_causes
from conformance._dumps.parts import Part, input_parts, output_parts
from conformance._dumps.reading import Dump

# For some dimensions, the positions to take, in rising order.
Piece = Mapping[str, Array]

_MOST_LISTED = 24


@dataclass(frozen=True)
class Naming:
    """By the name that an operation has for a tensor: its name in the dump, the dtype that the kernel had, and the
    value of a number that the dump lacks.
    """

    names: Mapping[str, str] = field(default_factory=dict)
    dtypes: Mapping[str, np.dtype[Any]] = field(default_factory=dict)
    values: Mapping[str, float] = field(default_factory=dict)


class MisshapenError(InputError):
    def __init__(self, message: str, part: Part, found: Array, wanted: tuple[int, ...]) -> None:
        super().__init__(message)
        self.part, self.found, self.wanted = part, found, wanted


class Recording:
    """Raises InputError unless the dump holds what the operation takes and returns."""

    def __init__(self, operation: Operation, dump: Dump, naming: Naming) -> None:
        self.operation, self.signature, self.dump, self._naming = operation, operation.signature, dump, naming
        self._inputs, self._outputs = input_parts(self.signature), output_parts(self.signature)
        self.parts = [*filter(None, self._inputs), *self._outputs]
        known = [part.name for part in self.parts]
        for option, given in (("--name", naming.names), ("--dtype", naming.dtypes), ("--value", naming.values)):
            if unknown := [name for name in given if name not in known]:
                raise InputError(f"{option}: expected one of {', '.join(known)} before the =, got {unknown[0]!r}")
        wanted = [self._name(part) for part in self.parts if part.name not in naming.values]
        if missing := [name for name in wanted if name not in dump.contents]:
            hint = "Map a tensor with --name NAME=NAME_IN_THE_FILE, or give a number with --value NAME=NUMBER"
            raise InputError(self.misfit(f"it has no {' and no '.join(map(repr, missing))}. {hint}"))
        self._stored = {part.name: self._read(part) for part in self.parts}
        self.sizes = sizes_of(self.signature, self._stored, self._results(self._stored))
        self._plain = {part.name: self._in_plain_rows(part) for part in self.parts}

    def misfit(self, problem: str) -> str:
        subject = self.operation.subject
        found = first_few([f"{name}: {what}" for name, what in self.dump.contents.items()], _MOST_LISTED)
        return (
            f"{self.dump.path} does not fit {' '.join((subject.op, *subject.format_names))}: {problem}. "
            f"Expected {', '.join(map(str, self.parts))}. Found {found or 'no tensor'}."
        )

    def cut(self, piece: Piece) -> tuple[Case, Outputs]:
        """As if the subject had been called on that piece alone."""
        piece, offsets = dict(piece), self.signature.offsets
        arrays = dict(self._plain)
        if offsets and offsets.cuts in piece:
            ends, rows = arrays[offsets.name], piece[offsets.cuts]
            first, last = np.searchsorted(ends, rows[[0, -1]], side="right") - 1
            piece[offsets.into] = np.arange(first, last + 1)
            arrays[offsets.name] = np.searchsorted(rows, ends[first : last + 2]).astype(np.int32)
        arrays = {part.name: self._typed(part, self._taken(part, arrays[part.name], piece)) for part in self.parts}
        self.dump.release()
        for part in self.parts:
            if part.layout and part.parameter:
                cuts = self.signature.offsets_of(part.parameter, arrays)
                arrays[part.name] = mxref.swizzle(arrays[part.name], part.layout, offsets=cuts).ravel()
        try:
            inputs = [arrays[part.name] if part else None for part in self._inputs]
            case, outputs = case_of(self.signature, inputs, self._results(arrays))
            self.signature.call(case)
        except (TypeError, ValueError) as error:
            raise InputError(self.misfit(str(error))) from error
        return case, outputs

    def padding_causes(self) -> Iterator[Cause]:
        """A piece has lost the padding of its outputs."""
        shapes = {
            each.key: [self.sizes[dim] for dim in each.dims or () if dim in self.sizes]
            for each in self.signature.inputs
        }
        hollow = Case({key: np.broadcast_to(0, shape) for key, shape in shapes.items()})
        return padding_causes(self.signature, hollow, self._results(self._stored))

    def _name(self, part: Part) -> str:
        return self._naming.names.get(part.name, part.name)

    def _results(self, arrays: Mapping[str, Array]) -> Outputs:
        return tuple(arrays[part.name] for part in self._outputs)

    def _read(self, part: Part) -> Array:
        """With further leading axes folded into the first."""
        if part.name in self._naming.values:
            return np.array(self._naming.values[part.name], np.float32)
        array, rank = self.dump.array(self._name(part)), len(part.dims or ())
        if not array.size:
            raise InputError(self.misfit(f"{part.name} is empty"))
        if part.layout or part.dims is None or not (rank and part.parameter) or array.ndim == rank:
            return array
        if part.parameter.batched and array.ndim == rank - 1:
            return array
        shape = (1,) * rank + array.shape
        return array.reshape(-1, *shape[len(shape) + 1 - rank :])

    def _in_plain_rows(self, part: Part) -> Array:
        array, offsets = self._stored[part.name], self.signature.offsets
        if part.dims is None:
            return array
        if offsets and part.name == offsets.name:
            total, is_list = self.sizes[offsets.cuts], array.dtype.kind in "iu" and array.ndim == 1
            if not is_list or array[0] or array[-1] != total or (array[1:] < array[:-1]).any():
                raise InputError(self.misfit(f"{part.name} should be integers that rise from 0 to {total}"))
            return array.astype(np.int32)
        wanted = part.shape(self.sizes)
        if part.layout and part.parameter:
            cuts = self.signature.offsets_of(part.parameter, self._stored)
            swizzled = mxref.swizzled_shape(part.layout, wanted, groups=None if cuts is None else len(cuts) - 1)
            if array.size == math.prod(swizzled):
                return mxref.unswizzle(self._typed(part, array).ravel(), part.layout, wanted, offsets=cuts)
            wanted = swizzled
        elif part.parameter is None and array.size == 1:
            # One tensor scale may stand for that of every group.
            return np.broadcast_to(array.reshape(()), wanted)
        elif array.squeeze().shape == tuple(size for size in wanted if size != 1):
            return array.reshape(wanted)
        found = () if part.name in self._naming.values else self.dump.array(self._name(part)).shape
        problem = f"{part.name} has the shape {found}, where {wanted} is expected"
        raise MisshapenError(self.misfit(problem), part, array, wanted)

    def _taken(self, part: Part, array: Array, piece: Piece) -> Array:
        dims = (part.dims or ())[-array.ndim :]
        cut = [axis for axis, dim in enumerate(dims) if dim in piece]
        if not cut:
            return np.array(array, order="C")
        entries = [
            np.unique(piece[dim] // part.extent(dim)) if dim in piece else np.arange(size)
            for dim, size in zip(dims[: cut[-1] + 1], array.shape, strict=False)
        ]
        return np.ascontiguousarray(array[np.ix_(*entries)])

    def _typed(self, part: Part, array: Array) -> Array:
        """Integers of the right width hold bits, and other numbers hold values."""
        dtypes = (self._naming.dtypes[part.name],) if part.name in self._naming.dtypes else part.dtypes
        if array.dtype in dtypes:
            return array
        dtype, are_integers = dtypes[0], array.dtype.kind in "iu"
        if len(dtypes) == 1 and array.itemsize == dtype.itemsize and (are_integers or dtype == np.uint8):
            return bits_of(array).view(dtype)
        if len(dtypes) == 1 and dtype != np.uint8 and are_integers == (dtype.kind in "iu"):
            with np.errstate(all="ignore"):
                converted = array.astype(dtype)
                is_exact = np.array_equal(converted.astype(array.dtype), array, equal_nan=True)
            # A number that was saved as a Python float reached the kernel as a float32.
            if is_exact or part.parameter is None or part.parameter.is_number:
                return converted
            raise InputError(self.misfit(f"{part.name} has values that {dtype.name} does not hold"))
        hint = f". If it stands for one of those, say which with --dtype {part.name}=DTYPE" if len(dtypes) > 1 else ""
        wanted = " or ".join(each.name for each in dtypes)
        raise InputError(self.misfit(f"{part.name} is {array.dtype.name}, where {wanted} is expected{hint}"))
