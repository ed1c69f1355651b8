"""An operation's inputs and outputs over named dimensions. Calling and cropping are derived from them, here."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

import mxref
from conformance._core.case import Argument, Array, Call, Case, DType, Operand, bits_of, same_bits
from conformance._core.errors import InputError
from conformance._core.numbers import FLOATS
from conformance._core.parameter import Parameter

UNLIMITED = 1 << 40
# No shape that a user asks for may have more elements in its inputs.
MOST_INPUT_SIZE = 1 << 32
# The keyword through which a wrapper in the worker learns the sizes. It never reaches the subject.
SIZES_KEYWORD = "_shape"
# A case with this parameter keeps its layouts' own padding, even for a subject that declares any.
PLAIN_PADDING = "plain_padding"


@dataclass(frozen=True)
class Dimension:
    """The sizes that a subject admits along a named dimension. `label` is its name in results, if that differs."""

    name: str
    multiple: int = 1
    limit: int = UNLIMITED
    label: str = ""
    # Those that declare its multiple and its limit, if there are any.
    keywords: tuple[str, ...] = ()
    # If there are any, it admits no others. They rise.
    sizes: tuple[int, ...] = ()

    def fit(self, size: int) -> int:
        """The nearest admitted size: rounded up, within the limit."""
        if self.sizes:
            return next((listed for listed in self.sizes if listed >= size), self.sizes[-1])
        return int(max(1, min(-(-size // self.multiple), self.limit // self.multiple)) * self.multiple)

    def only(self, sizes: Sequence[int]) -> "Dimension":
        return replace(self, limit=sizes[-1], sizes=tuple(sizes))


@dataclass(frozen=True)
class Axis:
    """A dimension of one case. It is cut only at multiples of `step`, to no less than `step`."""

    name: str
    label: str
    size: int
    step: int
    # The only sizes that it may have, if the subject lists them.
    listed: tuple[int, ...] = ()


@dataclass(frozen=True)
class Offsets:
    """An int32 input that cuts one dimension into as many runs as another is long. It starts at 0."""

    name: str
    cuts: str
    into: str


@dataclass(frozen=True)
class Signature:
    """`dimensions` are in the order in which results list them."""

    dimensions: tuple[Dimension, ...]
    inputs: tuple[Parameter, ...]
    outputs: tuple[Parameter, ...]
    offsets: Offsets | None = None
    # The output's dtype is an argument, after the tensors.
    takes_dtype: bool = False
    # The dimensions whose sizes are keyword arguments.
    takes_sizes: tuple[str, ...] = ()
    # A wrapper in the worker is told these sizes, and returns a text about the call as one more output.
    annotated_by: tuple[str, ...] = ()
    admits_empty: bool = False
    # The padding of a layout is not judged in an output, and is poisoned in an input.
    any_padding: bool = False

    def dimension(self, name: str) -> Dimension:
        return next(dimension for dimension in self.dimensions if dimension.name == name)

    def sizes(self, case: Case) -> dict[str, int]:
        found: dict[str, int] = {}
        for parameter in self.inputs:
            found.update(zip(reversed(parameter.dims or ()), reversed(case.arrays[parameter.key].shape), strict=False))
        return found

    def axes(self, case: Case) -> list[Axis]:
        sizes = self.sizes(case)
        return [
            Axis(each.name, each.label or each.name, sizes[each.name], self.steps[each.name], each.sizes)
            for each in self.dimensions
            if each.name in sizes
        ]

    def shape(self, case: Case) -> list[int]:
        return [axis.size for axis in self.axes(case)]

    def result_size(self, case: Case) -> int:
        """How many values the first output stands for, and at least one."""
        sizes = self.sizes(case)
        return max(1, math.prod(sizes[name] for name in self.outputs[0].dims or sizes))

    def input_size(self, sizes: Mapping[str, int]) -> int:
        """How many elements the inputs have. A dimension without a size counts as 1."""
        return sum(math.prod(sizes.get(dim, 1) for dim in parameter.dims or ()) for parameter in self.inputs)

    @cached_property
    def row_dimensions(self) -> list[str]:
        """Those of every output along which no row of an input runs, so that each position's result is its own."""
        along_rows = {parameter.dims[-1] for parameter in self.inputs if parameter.dims and len(parameter.dims) > 1}
        names = (dimension.name for dimension in self.dimensions if dimension.name not in along_rows)
        return [name for name in names if all(output.axis(name) for output in self.outputs)]

    @cached_property
    def steps(self) -> dict[str, int]:
        """For each dimension, the least size that is admitted and holds whole blocks."""
        steps = {dimension.name: dimension.multiple for dimension in self.dimensions}
        for parameter in (*self.inputs, *self.outputs):
            if parameter.kind and parameter.dims:
                steps[parameter.dims[-1]] = math.lcm(steps[parameter.dims[-1]], parameter.kind.block)
        return steps

    def dtype(self, case: Case) -> str | None:
        """Which of the subject's `dtypes` the case is in, if the operation has such a choice."""
        if self.takes_dtype:
            return str(case.params["dtype"])
        return next((case.arrays[each.key].dtype.name for each in self.inputs if each.takes_any_float), None)

    # Calling

    def call(self, case: Case) -> Call:
        """Raises InputError unless the case holds what it should, since a saved one may have been edited."""
        self._check(case)
        args: list[Argument] = []
        kwargs: dict[str, Argument] = {}
        for parameter in self.inputs:
            parts = parameter.tensor(case).to_arguments(parameter.layouts, self.offsets_of(parameter, case.arrays))
            if self.any_padding and not case.params.get(PLAIN_PADDING):
                for part, padding in zip(parts, self.padding(parameter, case), strict=True):
                    if padding is not None:
                        # All ones are NaN in every type of scale.
                        bits_of(part)[padding] = np.iinfo(bits_of(part).dtype).max
            named = zip(parameter.part_names, parts, parameter.layouts, strict=False)
            operands = [Operand(name, part, not layout, parameter.is_written) for name, part, layout in named]
            if parameter.by_keyword:
                kwargs[parameter.name] = operands[0]
            else:
                args += [float(parts[0])] if parameter.is_number else operands[:2]
            kwargs |= {zero_points.name: zero_points for zero_points in operands[2:]}
            if parameter.paired and len(parts) == 1:
                args.append(None)
        if self.offsets:
            args.append(Operand(self.offsets.name, case.arrays[self.offsets.name], viewable=False))
        if self.takes_dtype:
            args.append(DType(case.params["dtype"]))
        sizes = self.sizes(case)
        kwargs |= {name: Operand(name, case.arrays[name], viewable=False) for name in self.tensor_scale_names}
        kwargs |= {name: sizes[name] for name in self.takes_sizes}
        if self.annotated_by:
            kwargs[SIZES_KEYWORD] = " ".join(str(sizes[name]) for name in self.annotated_by)
        return Call(tuple(args), kwargs)

    def padding(self, parameter: Parameter, case: Case) -> list[Array | None]:
        """For each part of a tensor, as a subject has it, where its layout adds padding."""
        if parameter.kind is None or parameter.dims is None:
            return [None]
        sizes, offsets = self.sizes(case), self.offsets_of(parameter, case.arrays)
        shapes = parameter.kind.part_shapes(tuple(sizes[name] for name in parameter.dims if name in sizes))
        return [
            mxref.padding_mask(layout, shape, offsets=offsets) if layout else None
            for shape, layout in zip(shapes, parameter.layouts, strict=False)
        ]

    @property
    def tensor_scale_names(self) -> list[str]:
        return list(dict.fromkeys(filter(None, (each.given_tensor_scale for each in (*self.inputs, *self.outputs)))))

    @property
    def keyword_tensors(self) -> list[str]:
        """The names of the tensors that a subject gets by keyword: a bias, the tensor scales, and the zero points."""
        whole = (parameter.name for parameter in self.inputs if parameter.by_keyword)
        return [*whole, *self.tensor_scale_names, *filter(None, (each.zero_points_name for each in self.inputs))]

    def offsets_of(self, parameter: Parameter, arrays: Mapping[str, Array]) -> Array | None:
        """The offsets that cut this tensor's rows, if any do. A layout pads each run on its own."""
        return arrays[self.offsets.name] if self.offsets and parameter.axis(self.offsets.cuts) else None

    def _check(self, case: Case) -> None:
        sizes: dict[str, int] = {}
        for parameter in self.inputs:
            kind, dims = parameter.kind, parameter.dims or ()
            array = _required(case, parameter.key, [kind.dtype.name] if kind else parameter.dtypes)
            dims = dims[1:] if parameter.batched and array.ndim < len(dims) else dims
            if array.ndim != len(dims) or not (array.size or self.admits_empty):
                wanted = f"({', '.join(dims)})" if self.admits_empty else f"({', '.join(dims)}), not empty"
                raise InputError(f"{parameter.key}: expected shape {wanted}, got {array.shape}")
            shape = tuple(map(sizes.setdefault, dims, array.shape))
            _required(case, parameter.key, [array.dtype.name], shape)
            if kind and kind.format:
                for name, dtype in zip(parameter.part_names[1:], kind.part_dtypes[1:], strict=True):
                    _required(case, name, [dtype.name], kind.format.scales_shape(shape))
            for name in filter(None, (parameter.key, parameter.zero_points_name)):
                if kind and kind.element.bits < 8 and (most := case.arrays[name].max(initial=0)) >> kind.element.bits:
                    raise InputError(f"{name}: expected {kind.element.name} codes, one a byte; got {most}")
        for parameter in (*self.inputs, *self.outputs):
            if keyword := parameter.given_tensor_scale:
                _required(case, keyword, ["float32"], tuple(sizes[dim] for dim in (parameter.dims or ())[:-2]))
        for parameter in (each for each in self.inputs if each.indexes):
            count, indices = sizes[parameter.indexes], case.arrays[parameter.key]
            if ((indices < 0) | (indices >= count)).any():
                raise InputError(
                    f"{parameter.key}: expected positions along {parameter.indexes}, from 0 to {count - 1}"
                )
        if self.offsets:
            name, total = self.offsets.name, sizes[self.offsets.cuts]
            offsets = _required(case, name, ["int32"], (sizes[self.offsets.into] + 1,))
            if offsets[0] != 0 or offsets[-1] != total or (np.diff(offsets) < 0).any():
                raise InputError(f"{name}: expected them to rise from 0 to {total}")
        if self.takes_dtype and case.params.get("dtype") not in tuple(FLOATS):
            raise InputError(f"dtype: expected one of {', '.join(FLOATS)}, got {case.params.get('dtype')!r}")

    # Cropping

    def admits(self, case: Case) -> bool:
        """Whether the case's sizes are among those that the subject declares. An empty axis does not count."""
        if self.offsets and (case.arrays[self.offsets.name] % self.dimension(self.offsets.cuts).multiple).any():
            return False
        return all(self.dimension(name).fit(size) == size for name, size in self.sizes(case).items() if size)

    def take(self, case: Case, dimension: str, indices: Array) -> Case | None:
        """The case with only these positions of a dimension, or None if the subject does not admit that."""
        chosen = {dimension: indices}
        arrays: dict[str, Array] = {}
        if self.offsets and dimension in (self.offsets.cuts, self.offsets.into):
            lengths = np.diff(case.arrays[self.offsets.name])
            run_of = np.repeat(np.arange(len(lengths)), lengths)
            if dimension == self.offsets.cuts:
                chosen[dimension] = indices[np.argsort(run_of[indices], kind="stable")]
                lengths = np.bincount(run_of[indices], minlength=len(lengths))
            else:
                chosen[self.offsets.cuts] = np.concatenate([np.flatnonzero(run_of == run) for run in indices])
                lengths = lengths[indices]
            arrays[self.offsets.name] = offsets_of(lengths)
        for name, positions in chosen.items():
            for parameter, axis in self._along(name):
                tensor = parameter.tensor(case.with_arrays(**arrays))
                arrays |= tensor.take(axis, positions).to_arrays(parameter.key, parameter.prefix)
        for parameter in (each for each in self.inputs if each.indexes == dimension):
            # An entry whose position is gone takes the first.
            moved = np.zeros(self.sizes(case)[dimension], np.int32)
            moved[indices] = np.arange(len(indices))
            arrays[parameter.key] = moved[arrays.get(parameter.key, case.arrays[parameter.key])]
        return self.changed(case, arrays)

    def zero(self, case: Case, dimension: str, start: int, stop: int) -> Case | None:
        """The same shape with neutral values from `start` to `stop`, or None if nothing changes."""
        positions = np.arange(self.sizes(case)[dimension])
        arrays: dict[str, Array] = {}
        for parameter, axis in self._along(dimension):
            zeroed = parameter.tensor(case).zero(axis, (positions >= start) & (positions < stop))
            arrays |= zeroed.to_arrays(parameter.key, parameter.prefix)
        return self.changed(case, arrays)

    def changed(self, case: Case, arrays: Mapping[str, Array]) -> Case | None:
        """The case with these arrays, unless that is the same case, an empty one, or one that is not admitted."""
        other = case.with_arrays(**arrays)
        is_same = same_bits(tuple(arrays.values()), tuple(case.arrays[name] for name in arrays))
        return other if not is_same and all(self.sizes(other).values()) and self.admits(other) else None

    def _along(self, dimension: str) -> Iterator[tuple[Parameter, int]]:
        for parameter in self.inputs:
            dims = parameter.dims or ()
            yield from ((parameter, axis - len(dims)) for axis, name in enumerate(dims) if name == dimension)


def offsets_of(lengths: Array | list[int]) -> Array:
    return np.cumsum([0, *lengths]).astype(np.int32)


def _required(case: Case, name: str, dtypes: Sequence[str], shape: tuple[int, ...] | None = None) -> Array:
    array = case.arrays.get(name)
    if array is None:
        raise InputError(f"{name}: it is missing")
    if array.dtype.name not in dtypes:
        raise InputError(f"{name}: expected {' or '.join(dtypes)}, got {array.dtype}")
    if shape is not None and array.shape != shape:
        raise InputError(f"{name}: expected shape {shape}, got {array.shape}")
    return array
