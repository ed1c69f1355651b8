"""The values of a formula's inputs, by class. Each class makes some part of a fused kernel matter."""

import math
from collections.abc import Callable, Mapping

import numpy as np

from conformance._core.case import Array
from conformance._core.numbers import FLOATS, cast
from conformance._core.parameter import Parameter
from conformance._core.tensor import Tensor
from conformance._stages.matmul.scales import in_unlike_groups

Shape = tuple[int, int]
Rng = np.random.Generator

# What kernels are given as a Python float: an epsilon, or a factor.
_NUMBERS = (1e-6, 1e-5, 1e-6, 1e-3, 0.125, 1.702)


def _per_row(shape: Shape, rng: Rng, least: float, most: float) -> Array:
    return np.exp2(rng.uniform(least, most, (shape[0], 1)))


def _of_one_sign(shape: Shape, rng: Rng) -> Array:
    """Each row about one size, so that an activation's flat side fills whole blocks."""
    sizes = rng.uniform(1, rng.choice([13, 13, 80], (shape[0], 1)))
    # Past the range of exp, which a softmax leaves if its largest value starts from zero.
    sizes[11::12] = 120
    return np.asarray(np.abs(sizes + rng.standard_normal(shape) / 2))


def _sparse(shape: Shape, rng: Rng) -> Array:
    """Some rows are all zero."""
    return np.where(rng.random(shape) < rng.choice([0, 0.02, 0.3], (shape[0], 1)), rng.standard_normal(shape), 0.0)


def _coarse(shape: Shape, rng: Rng) -> Array:
    """Values of a few bits, whose sums and products are exact and often ties."""
    values = rng.choice([0.5, 1, 1, 1.5, 2, 3, 4], shape) * rng.choice([-1, 1], shape)
    return np.where(rng.random(shape) < rng.choice([0.1, 0.4, 1], (shape[0], 1)), values, 0.0)


def _thin(shape: Shape, rng: Rng) -> Array:
    """So few that the product of two rows has about 16 terms, which even an FP8 tensor core sums exactly."""
    return np.where(rng.random(shape) < 4 / math.sqrt(shape[1]), rng.choice([-1.0, 1.0], shape), 0.0)


def _rising(shape: Shape, rng: Rng) -> Array:
    """Some rows are largest at their end, and so is the whole."""
    values = FINITE_CLASSES["normal"](shape, rng)
    values[1::3, -1], values[1:][-1:, -1] = 32, 64
    return values


def _planted(*specials: float) -> Callable[[Shape, Rng], Array]:
    def make(shape: Shape, rng: Rng) -> Array:
        values, rows = rng.standard_normal(shape), np.arange(0, shape[0], 2)
        values[rows, rng.integers(0, shape[1], len(rows))] = rng.choice(specials, len(rows))
        return values

    return make


FINITE_CLASSES: Mapping[str, Callable[[Shape, Rng], Array]] = {
    "normal": lambda shape, rng: rng.standard_normal(shape) * _per_row(shape, rng, -1, 1),
    "small": lambda shape, rng: rng.standard_normal(shape) * _per_row(shape, rng, -14, -4),
    "large": lambda shape, rng: rng.standard_normal(shape) * _per_row(shape, rng, 2, 5.5),
    "negative": lambda shape, rng: -_of_one_sign(shape, rng),
    "positive": _of_one_sign,
    "outliers": lambda shape, rng: rng.standard_normal(shape) * np.where(rng.random(shape) < 0.01, 400, 1),
    "sparse": _sparse,
    "coarse": _coarse,
    "thin": _thin,
    "huge": lambda shape, rng: rng.standard_normal(shape) * _per_row(shape, rng, 14, 18),
}
EXACT_CLASSES = ("coarse", "thin")
CLASSES = {**FINITE_CLASSES, "nan": _planted(np.nan), "inf": _planted(np.inf, -np.inf)}


def of_class(
    parameter: Parameter, name: str, sizes: Mapping[str, int], dtype: str, rng: Rng, is_weight: bool = False
) -> dict[str, Array]:
    """One input's arrays, as a case holds them. A weight shrinks with its rows, so that its sums do not grow."""
    shape = shape_of(parameter, sizes)
    if parameter.indexes:
        return {parameter.key: _indices(name, shape, sizes[parameter.indexes], rng).astype(np.int32)}
    if parameter.is_number:
        return {parameter.key: np.array(rng.choice((0.125, 1) if name in EXACT_CLASSES else _NUMBERS), np.float32)}
    matrix = {**CLASSES, "rising": _rising}[name]((math.prod(shape[:-1]), math.prod(shape[-1:])), rng)
    if is_weight and (parameter.kind is None or parameter.kind.scaled):
        matrix = np.ldexp(matrix, -(shape[-1].bit_length() // 2))
    if parameter.kind and parameter.kind.scaled:
        # Scales differ from block to block, so that a misplaced one shows.
        exponents = rng.integers(-1, 2, (len(matrix), parameter.kind.blocks(shape[-1])))
        exponents = parameter.kind.per_run(parameter.kind.per_block(exponents), *exponents.shape)
        matrix = np.ldexp(matrix, parameter.kind.per_element(exponents, shape[-1]))
    if math.prod(shape) == 1 and name not in EXACT_CLASSES:
        # A lone number is a scale or an epsilon.
        matrix = np.where(matrix == 0, 1.0, np.abs(matrix))
    return holding(parameter, matrix.reshape(shape), dtype, exactly=name in EXACT_CLASSES)


def holding(parameter: Parameter, values: Array, dtype: str, exactly: bool = False) -> dict[str, Array]:
    """The nearest that an input holds. With `exactly`, a block-scaled one gets scales that are powers of two."""
    kind = parameter.kind
    if kind is None:
        return {parameter.key: cast(values, FLOATS[dtype if dtype in parameter.dtypes else parameter.dtypes[0]])}
    if kind.dtype in FLOATS.values():
        return {parameter.key: cast(values, kind.dtype)}
    values = np.nan_to_num(values, nan=0.0, posinf=0.0, neginf=0.0)
    if not kind.scaled:
        return {parameter.key: Tensor(kind, kind.encode(values)).array.reshape(values.shape)}
    matrix = values.reshape(-1, values.shape[-1])
    if exactly:
        tops = np.maximum.reduceat(np.abs(matrix), np.arange(0, matrix.shape[1], kind.width), axis=1)
        exponents = np.frexp(kind.per_block(tops, np.maximum))[1] - 2 - (kind.max >= 8) + (kind.max < 2)
        per_run = kind.per_run(exponents, *tops.shape)
        tensor = Tensor.of_values(kind, np.ldexp(matrix, -kind.per_element(per_run, matrix.shape[1])), per_run)
    else:
        tensor = Tensor.quantized(kind, matrix)
    if values.ndim > 2:
        tensor = in_unlike_groups(tensor, len(values))
    return tensor.to_arrays(parameter.key, parameter.prefix)


def shape_of(parameter: Parameter, sizes: Mapping[str, int]) -> tuple[int, ...]:
    return tuple(sizes[name] for name in parameter.dims or ())


def _indices(name: str, shape: tuple[int, ...], count: int, rng: Rng) -> Array:
    if name == "sparse":
        # Most are unused, and the rest repeat within a row.
        return np.asarray(rng.choice(rng.integers(0, count, 2), shape))
    if name in ("negative", "positive"):
        return np.full(shape, 0 if name == "negative" else count - 1)
    indices = np.asarray(rng.integers(0, count, shape))
    if indices.size > 1:
        # The largest is the first to overflow a narrow integer.
        indices.flat[rng.integers(indices.size)] = count - 1
    return indices
