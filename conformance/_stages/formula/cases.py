"""The cases of an operation that is a formula, all derived from its signature and its reference."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, cycle
from typing import TYPE_CHECKING

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.numbers import FLOATS, cast, grid_of, quietly, widen
from conformance._core.operation import Cases, Level, Operation
from conformance._core.parameter import Parameter
from conformance._core.picking import Pick, pick_generator, pick_size
from conformance._core.tensor import Tensor
from conformance._stages.formula.carriers import Carrier, find_carrier
from conformance._stages.formula.coded import with_any_codes, with_far_scales, with_least_scales, with_nans
from conformance._stages.formula.shapes import Shapes, Sizes, summed_dimensions
from conformance._stages.formula.values import CLASSES, EXACT_CLASSES, FINITE_CLASSES, holding, of_class, shape_of
from conformance._stages.matmul.scales import has_fine_scales
from conformance._stages.quantize.cases import FloatCases

if TYPE_CHECKING:
    from conformance._stages.formula.stage import Formula

Rng = np.random.Generator

_STEERING_STEPS = 3


class FormulaCases(Cases):
    draws: Mapping[Level, int] = {"quick": 2, "standard": 40, "exhaustive": 400}

    def __init__(self, operation: Operation, formula: "Formula", level: Level) -> None:
        self._subject, self._signature, self._formula, self._level = (
            operation.subject,
            operation.signature,
            formula,
            level,
        )
        self._shapes = Shapes(operation.signature)
        self.classes = tuple(FINITE_CLASSES if self._subject.finite else CLASSES)
        # With no input of the type `float`, the subject's dtypes change nothing.
        has_floats = any(each.takes_any_float for each in self._signature.inputs)
        self.dtypes = self._subject.dtypes if has_floats else self._subject.dtypes[:1]
        self.has_sums = bool(summed_dimensions(self._signature))
        self._turns = count()

    # Making one case

    def of_classes(self, sizes: Sizes, dtype: str, rng: Rng, usual: str = "normal", /, **classes: str) -> Case:
        """`classes` names those of the inputs that do not have the `usual` one."""
        arrays: dict[str, Array] = {}
        for index, each in enumerate(self._signature.inputs):
            is_weight = self.has_sums and index > 0 and len(each.dims or ()) > 1
            arrays |= of_class(each, classes.get(each.name, usual), sizes, dtype, rng, is_weight)
        return self._completed(Case(arrays), exactly=usual in EXACT_CLASSES)

    def _completed(self, case: Case, exactly: bool = False) -> Case:
        """With the tensor scales that its outputs call for, or with the next powers of two."""
        given = [each for each in self._signature.outputs if each.given_tensor_scale]
        outputs = dict(zip(self._signature.outputs, self._formula.bounds(case), strict=True)) if given else {}
        for output in given:
            values = cast(outputs[output].middle, FLOATS["float32"])
            factor = self.cast_cases(output).holding(values).arrays["tensor_scale"]
            if exactly and not output.from_amax:
                factor = np.array(np.exp2((np.floor if output.divides else np.ceil)(np.log2(factor))), np.float32)
            case = case.with_arrays(**{str(output.given_tensor_scale): factor})
        return case

    def cast_cases(self, output: Parameter) -> FloatCases:
        cast_ = self._formula.casts[output.name]
        return FloatCases(cast_, cast_.signature.outputs[0], self._level)

    def _next_dtype(self) -> str:
        return self.dtypes[next(self._turns) % len(self.dtypes)]

    # Exact inputs, which carry the ties

    def carrying(self, output: Parameter, case: Case) -> Iterator[Case]:
        """Cases in which `output` is exactly the input of this case of its cast. None, if no inputs give that."""
        x, name = case.arrays["x"], output.given_tensor_scale
        carrier = self._carrier(output, x.dtype.name if x.dtype.name in self.dtypes else self.dtypes[0])
        for carried in carrier.cases(x) if carrier else ():
            whole = self._completed(carried, exactly=True)
            yield replace(whole.with_arrays(**{name: case.arrays["tensor_scale"]}) if name else whole, label=case.label)

    def notes(self) -> Iterable[str]:
        for output in self._signature.outputs:
            if output.kind and not self._has_exact_inputs(output):
                yield f"No inputs were found that make {output.name} exact, so its cast's ties may be unchecked."

    def _has_exact_inputs(self, output: Parameter) -> bool:
        """Whether some inputs carry its cast's cases, or give it exact values other than zero."""
        if any(self._carrier(output, dtype) for dtype in self.dtypes):
            return True
        bounds = self._formula.bounds(self.stand_ins(self.dtypes[0])[0])[self._signature.outputs.index(output)]
        return bool((bounds.is_exact & (bounds.low != 0)).any())

    def stand_ins(self, dtype: str) -> list[Case]:
        """Fixed cases that tell a cast's dialects and bugs apart, for an output that no inputs can carry."""
        dtype, rng = dtype if dtype in self.dtypes else self.dtypes[0], np.random.default_rng(2)
        return [self.of_classes(self._shapes.matrix(96, 256), dtype, rng, "coarse"), self.telling(dtype)]

    def _carrier(self, output: Parameter, dtype: str) -> Carrier | None:
        index, found = self._signature.outputs.index(output), self._formula.carriers
        if (key := (output.name, dtype, self._signature.dimensions)) not in found:
            found[key] = find_carrier(self._signature, output, dtype, lambda case: self._formula.bounds(case)[index])
        return found[key]

    def _exact(self, dtype: str, rng: Rng) -> Iterator[Case]:
        for output in (each for each in self._signature.outputs if each.kind):
            cases, carrier = self.cast_cases(output), self._carrier(output, dtype)
            own = [*cases.survey(dtype), *cases.calibration(dtype)] if carrier else []
            if carrier and carrier.is_whole and self._level != "quick":
                own += cases.sweeps(dtype, rng)
            for case in own:
                yield from self.carrying(output, case)
        for rows in (48,) if self._level == "quick" else (48, 64, 96):
            case = self.of_classes(self._shapes.matrix(rows, 256), dtype, rng, "coarse")
            yield replace(case, label="values of a few bits")

    # Values beside the boundaries between codes

    def _steered(self, dtype: str, rng: Rng) -> Iterator[Case]:
        for index, output in enumerate(self._signature.outputs):
            alike = (each for each in self._signature.inputs if each.kind is None and each.dims == output.dims)
            for parameter in alike if output.kind else ():
                case = self.of_classes(self._shapes.matrix(16 if self._level == "quick" else 64, 512), dtype, rng)
                yield replace(self._steer(case, index, parameter, rng), label="values beside the boundaries of codes")

    @quietly
    def _steer(self, case: Case, index: int, parameter: Parameter, rng: Rng) -> Case:
        """Corrects an input by the missing ratio. If the output is not in proportion to it, that does no harm."""
        values = self._formula.bounds(case)[index].middle
        wanted = _beside_boundaries(self._signature.outputs[index], values, case, rng)
        for _ in range(_STEERING_STEPS):
            ratio, given = np.clip(np.nan_to_num(wanted / values, nan=1.0), 0.5, 2), case.arrays[parameter.key]
            case = case.with_arrays(**{parameter.key: cast(widen(given) * ratio, given.dtype)})
            values = self._formula.bounds(case)[index].middle
        return case

    # What the engine asks for

    def wiring(self) -> Case:
        return self.of_classes(self._shapes.matrix(3, 64), self.dtypes[0], np.random.default_rng(0))

    def telling(self, dtype: str, values: str = "normal") -> Case:
        """A fixed case with enough values to show where a kernel rounds. The first input has the class `values`."""
        first = {self._signature.inputs[0].name: values}
        return self.of_classes(self._shapes.matrix(16, 512), dtype, np.random.default_rng(1), **first)

    def directed(self, rng: Rng) -> Iterator[Case]:
        for dtype in self.dtypes:
            yield replace(self.telling(dtype), label="ordinary values")
        for dtype in self.dtypes:
            yield from self._by_class(dtype, rng)
            yield from self._by_codes(dtype, rng)
        for dtype in self.dtypes:
            yield from self._exact(dtype, rng)
            yield from self._steered(dtype, rng)
        for sizes in self._shapes.directed(self._level, rng):
            yield replace(self._of_sizes(sizes, rng), label="sizes")

    def _of_sizes(self, sizes: Sizes, rng: Rng) -> Case:
        """A long sum's bound would hide a lost term, so sums get values on which they are exact."""
        exact = "coarse" if self._formula.precision.sum_bits >= 24 else "thin"
        # Chance seldom puts the largest of many values into a ragged end.
        dims, outputs = set(self._signature.inputs[0].dims or ()), self._signature.outputs
        reduces = any(dims - set(each.dims or ()) or (each.kind and not each.kind.runs_are_blocks) for each in outputs)
        plain = "rising" if reduces else "normal"
        return self.of_classes(sizes, self._next_dtype(), rng, exact if self.has_sums else plain)

    def _by_class(self, dtype: str, rng: Rng) -> Iterator[Case]:
        """Each class in each input alone, and in all that have the first one's shape."""
        tensors = [each for each in self._signature.inputs if not each.is_number]
        alike = [each.name for each in tensors if each.dims == tensors[0].dims]
        groups = list(dict.fromkeys([tuple(alike), *((each.name,) for each in tensors)]))
        for name in self.classes[1:]:
            for group in groups[:2] if self._level == "quick" else groups:
                case = self.of_classes(self._shapes.matrix(12, 128), dtype, rng, **dict.fromkeys(group, name))
                yield replace(case, label=f"{name} values in {' and '.join(group)}")

    def _by_codes(self, dtype: str, rng: Rng) -> Iterator[Case]:
        """Unusual codes and scales, and NaN, in each input that is codes."""

        def changed(parameter: Parameter, change: Callable[[Tensor, Rng], Tensor], label: str, case: Case) -> Case:
            arrays = change(parameter.tensor(case), rng).to_arrays(parameter.key, parameter.prefix)
            return replace(self._completed(case.with_arrays(**arrays)), label=f"{label} in {parameter.name}")

        sizes = self._shapes.matrix(24, 128)
        for each in self._signature.inputs:
            if (kind := each.kind) is None or kind.dtype in FLOATS.values() or len(each.dims or ()) < 2:
                continue
            if kind.scaled:
                yield changed(each, with_far_scales, "far scales", self.of_classes(sizes, dtype, rng))
            if kind.scaled and kind.element.is_integer:
                yield changed(each, with_any_codes, "any codes", self.of_classes(sizes, dtype, rng, "coarse"))
            if kind.has_signed_scales:
                plain = self.of_classes(sizes, dtype, rng)
                yield changed(each, lambda tensor, _: tensor.with_negative_scales(), "negative scales", plain)
            if kind.scaled and not has_fine_scales(kind):
                # Large partners lift the products into float32's normal range.
                beside_large = self.of_classes(sizes, dtype, rng, "large", **{each.name: "thin"})
                yield changed(each, with_least_scales, "the least scales", beside_large)
            if not self._subject.finite and (kind.scaled or kind.element.nan_code is not None):
                yield changed(each, with_nans, "NaN codes", self.of_classes(sizes, dtype, rng))

    def ordinary(self, rng: Rng) -> Case:
        return self._of_sizes(self._shapes.ordinary(rng), rng)

    def large_sizes(self) -> Iterable[Sizes]:
        return self._shapes.large(self._level)

    def pattern(self, sizes: Sizes, rng: Rng) -> Case:
        return self._of_sizes(self._shapes.shortened(sizes), rng)

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        sizes = {
            each.name: pick_size(pick, each.limit if up_to_limits and each.limit < 1 << 20 else self._shapes.most(each))
            for each in self._signature.dimensions
        }
        usual = ["normal", "normal"] if "normal" in classes else []
        chosen = {each.name: pick([*usual, *classes]) for each in self._signature.inputs}
        return self.of_classes(self._shapes.fit(sizes), pick(self.dtypes), pick_generator(pick), **chosen)

    def from_data(self, tensor: Array, rng: Rng) -> Iterator[Case]:
        """The matrix as each input in turn that is one."""
        data, dtypes = np.nan_to_num(widen(tensor), nan=0.0, posinf=0.0, neginf=0.0), cycle(self.dtypes)
        sizes = self._shapes.matrix(min(len(data), 16 if self._level == "quick" else 64), min(data.shape[1], 4096))
        for each in self._signature.inputs:
            if len(shape := shape_of(each, sizes)) > 1 and not each.holds_integers:
                rows, columns = np.arange(math.prod(shape[:-1])) % len(data), np.arange(shape[-1]) % data.shape[1]
                case = self.of_classes(sizes, dtype := next(dtypes), rng)
                yield self._completed(case.with_arrays(**holding(each, data[rows][:, columns].reshape(shape), dtype)))

    def simpler(self, case: Case) -> Iterator[Case]:
        """Each input that is not yet all ones as ones, and then each with fewer bits."""
        floats = {each.key: case.arrays[each.key] for each in self._signature.inputs if each.kind is None}
        for key, array in floats.items():
            fraction, exponent = np.frexp(widen(array))
            plainer = [np.where(array == 0, 0.0, 1.0), *(np.ldexp(np.rint(fraction * n) / n, exponent) for n in (2, 8))]
            for values in plainer if array.ndim and np.isfinite(fraction).all() else ():
                if other := self._signature.changed(case, {key: cast(values, array.dtype)}):
                    yield other


def _beside_boundaries(output: Parameter, values: Array, case: Case, rng: Rng) -> Array:
    """The nearest boundary to each value, missed by a share from 2^-20 to 2^-9. The largest values keep their place."""
    assert output.kind is not None
    kind, matrix = output.kind, np.nan_to_num(values).reshape(-1, values.shape[-1])
    scales = np.ones(())
    if kind.scaled:
        scales = Tensor.quantized(kind, matrix).with_codes(kind.encode(np.ones(matrix.shape))).values()
    grid = grid_of(kind.element)[:-1] * kind.unit
    boundaries, size = (grid[:-1] + grid[1:]) / 2, np.abs(matrix / scales)
    nearest = boundaries[np.clip(np.searchsorted(grid, size) - 1, 0, len(boundaries) - 1)]
    missed = nearest * (1 + np.exp2(rng.uniform(-20, -9, matrix.shape)) * rng.choice([-1, 1], matrix.shape))
    is_largest = size >= (2.0**kind.emax if kind.scaled else kind.max)
    return np.where(is_largest, matrix, np.copysign(missed * scales, matrix)).reshape(values.shape)
