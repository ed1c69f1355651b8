"""How far from ordinary an input is, and the nearest inputs that are more ordinary."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from enum import IntEnum

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.errors import InputError
from conformance._core.numbers import cast, in_blocks, in_rows, quietly, widen
from conformance._core.parameter import Parameter
from conformance._core.results import REACHES, Reach
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor

LEAST, MOST = 2.0**-24, 2.0**15
# A tensor scale is a largest magnitude over the format's range, or the inverse of that.
_WIDEST_TENSOR_SCALE = 2.0**36
# Blocks that are too small move to this many binades in turn, since in the lowest only their largest value survives.
_LOW_BINADES = 8


class Rank(IntEnum):
    """The reaches in order: each needs more of an input than the one before."""

    ORDINARY = 0
    VIEW = 1
    EXTREME = 2
    NON_FINITE = 3

    @property
    def reach(self) -> Reach:
        return REACHES[self]


def parse_reaches(option: str, given: str | Iterable[str] | None) -> tuple[Reach, ...]:
    """From names, or from one text with commas. None stands for all."""
    if given is None:
        return REACHES
    names = {str(name).strip().lower() for name in (given.split(",") if isinstance(given, str) else given)}
    if not names or names.difference(REACHES):
        raise InputError(f"{option}: expected one or more of {', '.join(REACHES)}, got {given!r}")
    return tuple(reach for reach in REACHES if reach in names)


def is_ordinary(values: Array) -> Array:
    size = np.abs(values)
    return np.asarray((size == 0) | ((size >= LEAST) & (size <= MOST)))


def rank_of(signature: Signature, case: Case) -> Rank:
    of_inputs = (ranks_of_rows(signature, parameter, case).max(initial=0) for parameter in signature.inputs)
    return Rank(max(*of_inputs, Rank.VIEW if case.views else Rank.ORDINARY))


@quietly
def ranks_of_rows(signature: Signature, parameter: Parameter, case: Case) -> Array:
    """For each row of one input, by its values and the tensor scales."""
    is_extreme = np.array(not all(_is_usual(case.arrays[name]).all() for name in signature.tensor_scale_names))
    if parameter.kind is None:
        values = np.atleast_1d(case.arrays[parameter.key].astype(np.float32, copy=False))
    else:
        tensor = _meant(parameter, case)
        values = tensor.values()
        if tensor.kind.scaled and tensor.codes.size:
            tops = _bare_tops(tensor) * np.abs(tensor.factors()) * _multiplier(tensor)
            is_extreme = is_extreme | (tops > MOST).any(axis=-1)
    tests = [~np.isfinite(values).all(axis=-1), is_extreme | ~is_ordinary(values).all(axis=-1)]
    return np.select(tests, [Rank.NON_FINITE, Rank.EXTREME], Rank.ORDINARY)


def tamer_cases(signature: Signature, case: Case) -> Iterator[Case]:
    """The case with ordinary values only, and then with finite ones, as far as each differs from it."""
    rank = rank_of(signature, case)
    if rank >= Rank.EXTREME:
        yield tamed(signature, case)
    if rank == Rank.NON_FINITE and rank_of(signature, finite := _finite(signature, case)) == Rank.EXTREME:
        yield finite


@quietly
def tamed(signature: Signature, case: Case) -> Case:
    """Ordinary blocks stay. Others move to the nearest end of the range, where a fault of theirs may still reach."""
    case = _finite(signature, case)
    for name in signature.tensor_scale_names:
        given = case.arrays[name]
        case = case.with_arrays(**{name: np.where(_is_usual(given), given, np.float32(1))})
    block = max((output.kind.block for output in signature.outputs if output.kind), default=1)
    for parameter in signature.inputs:
        if parameter.kind is None:
            case = case.with_arrays(**{parameter.key: _moved_floats(case.arrays[parameter.key], block)})
        else:
            case = _with_input(case, parameter, _moved_codes(_meant(parameter, case)))
    return case


def _is_usual(tensor_scale: Array) -> Array:
    return np.asarray((tensor_scale >= 1 / _WIDEST_TENSOR_SCALE) & (tensor_scale <= _WIDEST_TENSOR_SCALE))


def _meant(parameter: Parameter, case: Case) -> Tensor:
    """With its tensor scale as a multiplier."""
    tensor = parameter.tensor(case)
    if tensor.tensor_scale is not None and parameter.divides:
        return replace(tensor, tensor_scale=1 / widen(tensor.tensor_scale))
    return tensor


def _with_input(case: Case, parameter: Parameter, tensor: Tensor) -> Case:
    return case.with_arrays(**replace(tensor, tensor_scale=None).to_arrays(parameter.key, parameter.prefix))


def _multiplier(tensor: Tensor) -> Array:
    return np.ones(1) if tensor.tensor_scale is None else widen(tensor.tensor_scale)[..., None, None]


def _bare_tops(tensor: Tensor) -> Array:
    """The largest element of each block. No quantizer gives zeros a huge scale, so they count as the least element."""
    starts = np.arange(0, tensor.k, tensor.kind.width)
    return np.asarray(np.maximum(np.maximum.reduceat(np.abs(tensor.elements()), starts, axis=-1), tensor.kind.least))


@quietly
def _finite(signature: Signature, case: Case) -> Case:
    for parameter in signature.inputs:
        tensor = parameter.tensor(case)
        is_finite = np.isfinite(tensor.array if parameter.kind is None else tensor.elements())
        tensor = _zeroed(tensor, ~is_finite)
        if tensor.kind.scaled:
            is_finite = np.isfinite(tensor.kind.scale_values(tensor.scales))
            tensor = tensor.with_scales(np.where(is_finite, tensor.scales, tensor.kind.unit_scale))
        case = _with_input(case, parameter, tensor)
    return case


def _zeroed(tensor: Tensor, where: Array) -> Tensor:
    """An element that has no zero takes 1."""
    element = tensor.kind.element
    return tensor.zeroed(where) if element.has_zero else tensor.with_codes(np.where(where, element.bias, tensor.codes))


def _moved_floats(x: Array, block: int) -> Array:
    blocks = in_blocks(matrix := widen(x).reshape(-1, *x.shape[-1:] or (1,)), block)
    amax = np.abs(blocks).max(axis=-1, keepdims=True)
    # Each block is divided down to a largest magnitude from a half up to 1, and then multiplied by its new top.
    fractions = np.ldexp(blocks, -np.frexp(amax)[1])
    low = np.ldexp(2 * LEAST, np.arange(amax.size).reshape(amax.shape) % _LOW_BINADES)
    moved = np.where(is_ordinary(amax), blocks, fractions * np.where(amax > MOST, MOST, low))
    return cast(in_rows(np.where(is_ordinary(moved), moved, 0), matrix.shape[1]), x.dtype).reshape(x.shape).copy()


def _moved_codes(tensor: Tensor) -> Tensor:
    kind = tensor.kind
    if kind.scaled and tensor.codes.size:
        tops = kind.per_block(_bare_tops(tensor), np.maximum) * _multiplier(tensor)
        lowest, highest = (kind.scale_codes(end / tops).astype(np.int64) for end in (LEAST, MOST))
        lowest = np.minimum(lowest + (kind.scale_values(lowest) < LEAST / tops), kind.scale.max_code)
        highest = np.maximum(highest - (kind.scale_values(highest) > MOST / tops), 0)
        is_kept = is_ordinary(tops * kind.scale_values(tensor.scales))
        tensor = tensor.with_scales(np.where(is_kept, tensor.scales, np.clip(tensor.scales, lowest, highest)))
    return _zeroed(tensor, ~is_ordinary(tensor.values()))
