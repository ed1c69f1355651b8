"""Finds inputs under which an output is exactly one of the inputs, so that they can carry a cast's own cases."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.numbers import FLOATS, largest, widen
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._intervals import Bounds
from conformance._stages.formula.values import holding, shape_of

# 64 saturates an activation. Beside the square of 2^14 an epsilon is lost, and 3 makes a mean of 1 a power of 4.
_ORDINARY = (1.0, 0.0, 64.0, 2.0**14), (3.0, 1.0)
# Beside the last of these a mean is lost, which frees a norm from rows whose length is a power of two.
_EXTREME = (1.0, 0.0, 2.0**50), (2.0**100, 1.0)
_FACTORS = [2.0**exponent for exponent in range(-8, 9)]
# Gemma's norm multiplies by 1 + weight.
_OFFSETS = (0.0, 1.0)
_MOST_TRIES = 300
# Only over a power of two is a mean exact, and only over a power of four is the root of a sum.
_ROW_LENGTHS = (4096, 1024, 256, 64, 2048, 512, 128, 32, 16)
_SOME_ROWS = 12


@dataclass(frozen=True)
class Carrier:
    """With the other inputs at these constants, `output` is `factor` times the sum of `parameter` and `offset`."""

    signature: Signature
    output: Parameter
    parameter: Parameter
    constants: Mapping[str, float]
    dtype: str
    factor: float = 1.0
    offset: float = 0.0

    @property
    def is_whole(self) -> bool:
        """False if it has only the output's last dimension, as a norm's weight has."""
        return len(self.parameter.dims or ()) > 1 or len(self.output.dims or ()) == 1

    def cases(self, x: Array) -> Iterator[Case]:
        """Those whose output holds the rows of `x`, or their blocks in longer rows."""
        with np.errstate(invalid="ignore"):
            values = widen(x) / self.factor
        if self.constants:
            # A kernel that multiplies in another order than the reference must still stay within float32's range.
            factors = (self.constants.get(each.name, 1.0) for each in self.signature.inputs if not each.is_number)
            most = 2.0**120 / math.prod(max(factor, 1.0) for factor in factors)
            is_moderate = ~np.isfinite(values) | ((np.abs(values) >= 1 / most) & (np.abs(values) <= most))
            values = np.where(is_moderate, values, 0.0)
        values = values - self.offset
        if self.is_whole and len(self.output.dims or ()) > 1:
            yield self.case(values)
            return
        length = _row_length(self.signature, self.output)
        rows = np.resize(values, (-(-values.size // length), length))
        # A cast's cases begin with its ties, and end with the ends of its range.
        spread = np.linspace(0, len(rows) - 1, _SOME_ROWS, dtype=int)
        for row in rows[np.unique([*range(min(len(rows), _SOME_ROWS)), *spread])]:
            yield self.case(row[None])

    def case(self, matrix: Array) -> Case:
        *leading, last = self.output.dims or ()
        wanted = {**dict.fromkeys(leading[-1:], len(matrix)), last: matrix.shape[1]}
        sizes = {each.name: each.fit(wanted.get(each.name, 1)) for each in self.signature.dimensions}
        values = np.resize(matrix, (math.prod(sizes[name] for name in leading), matrix.shape[1]))
        values = values[:, np.arange(sizes[last]) % matrix.shape[1]].reshape(shape_of(self.output, sizes))
        if self.is_whole:
            values = values.transpose([(self.output.dims or ()).index(name) for name in self.parameter.dims or ()])
        else:
            values = values.reshape(-1, sizes[last])[0]
        arrays = holding(self.parameter, np.ascontiguousarray(values), self.dtype)
        for each in self.signature.inputs:
            if each is not self.parameter:
                arrays |= holding(each, np.full(shape_of(each, sizes), self.constants[each.name]), self.dtype, True)
        return Case(arrays)


def find_carrier(
    signature: Signature, output: Parameter, dtype: str, bounds_of: Callable[[Case], Bounds]
) -> Carrier | None:
    """The first that works, of those that have ordinary constants and then of the others."""
    probe = np.random.default_rng(0).choice([-1.75, -1.25, 0.75, 1, 1.5], (2, _row_length(signature, output)))
    for carrier in islice(_candidates(signature, output, dtype), _MOST_TRIES):
        case = carrier.case(probe)
        bounds, given = bounds_of(case), widen(case.arrays[carrier.parameter.key])
        if carrier.is_whole:
            given = given.transpose([(carrier.parameter.dims or ()).index(name) for name in output.dims or ()])
        for offset in _OFFSETS if bounds.is_exact.all() else ():
            factors = np.unique(bounds.low / (given + offset))
            if len(factors) == 1 and factors[0] in _FACTORS:
                return replace(carrier, factor=float(factors[0]), offset=offset)
    return None


def _row_length(signature: Signature, output: Parameter) -> int:
    dimension = signature.dimension((output.dims or ())[-1])
    return next((size for size in _ROW_LENGTHS if dimension.fit(size) == size), dimension.fit(2048))


def _candidates(signature: Signature, output: Parameter, dtype: str) -> Iterator[Carrier]:
    def fits(parameter: Parameter) -> bool:
        dims, wanted = parameter.dims or (), output.dims or ()
        return parameter.kind is None and (dims == wanted[-1:] or sorted(dims) == sorted(set(wanted)) == sorted(wanted))

    def constants(parameter: Parameter, floats: Sequence[float], numbers: Sequence[float]) -> Sequence[float]:
        if parameter.is_number:
            return numbers
        if parameter.kind is not None:
            return (0.0,) if parameter.indexes else (1.0, 0.0)
        held = FLOATS[dtype if dtype in parameter.dtypes else parameter.dtypes[0]]
        return [value for value in floats if value <= largest(held)]

    for values in (_ORDINARY, _EXTREME):
        for parameter in sorted(filter(fits, signature.inputs), key=lambda each: -len(each.dims or ())):
            others = [each for each in signature.inputs if each is not parameter]
            for chosen in product(*(constants(each, *values) for each in others)):
                named = {each.name: value for each, value in zip(others, chosen, strict=True)}
                yield Carrier(signature, output, parameter, named, dtype)
