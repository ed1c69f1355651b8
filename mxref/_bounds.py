"""How far an accumulator's result can be from the exact product. docs/accumulators.md derives every term."""

from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np

from mxref._arguments import Array
from mxref._exact import Floats, finite_part, nonfinite_sums
from mxref._operands import EXPONENT_RANGE, Operand
from mxref._summation import LANE_GROUP, scaled_chains, scales_each_block, scales_last
from mxref.accumulators import Accumulator

_FLOAT32_ROUNDOFF = 2.0**-24
_FLOAT32_TINY = 2.0**-149
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def product_bound(a: Operand, b: Operand, out_dtype: np.dtype[Any], model: Accumulator) -> Floats:
    """Inf where nothing can be promised: a non-finite operand, or a possible overflow."""
    left, right = a.rounded(), b.rounded()
    x, y = finite_part(a.scaled_values()), finite_part(b.scaled_values())
    # This function's own float64 arithmetic errs by less than this share.
    slack = (x.shape[1] + 16) * 2.0**-52
    with np.errstate(all="ignore"):
        error = _scaled_sum_error(left, right, model)
        if a.rounds_to or b.rounds_to:
            x_rounded, y_rounded = finite_part(left.scaled_values()), finite_part(right.scaled_values())
            error += np.abs(x_rounded - x) @ np.abs(y_rounded).T + np.abs(x) @ np.abs(y_rounded - y).T
        size = np.abs(x @ y.T) + slack * (np.abs(x) @ np.abs(y).T)
        scale = abs(a.tensor_scale * b.tensor_scale)
        if (a.tensor_scale, b.tensor_scale) != (1.0, 1.0) and not model.is_exact:
            error = _scaling_error(error, size, scale)
        else:
            error *= scale
        error = (error + _output_error(size * scale + error, out_dtype)) * (1 + slack)
    special = nonfinite_sums(left.scaled_values(), right.scaled_values())
    unbounded = np.isnan(error) if special is None else np.isnan(error) | (special != 0)
    return np.where(unbounded, np.inf, error)


def _scaled_sum_error(a: Operand, b: Operand, model: Accumulator) -> Floats:
    """With the scales that multiply sums. It is the same for every `scale_order`, fused or not."""
    if scales_each_block(a, b):
        total, error = _blockwise_error(a, b, model)
    elif scales_last(a, b):
        total, error = _total(a, b), _summation_error(a, b, model)
    else:
        return _summation_error(a, b, model)
    return _times_scales(total, error, a.row_scales(), b.row_scales())[1] if scales_last(a, b) else error


def _blockwise_error(a: Operand, b: Operand, model: Accumulator) -> tuple[Floats, Floats]:
    length = a.values.shape[1]
    starts = range(0, length, model.split or max(1, length))
    chains = [each for start in starts for each in scaled_chains(a, b, start, min(start + starts.step, length), model)]
    total, error = np.zeros((2, len(a.values), len(b.values)))
    for first, last in chains:
        left, right = a.columns(slice(first, last)), b.columns(slice(first, last))
        own_error = _summation_error(left, right, replace(model, promote=last - first, split=None))
        part, part_error = _times_scales(_total(left, right), own_error, a.block_scales(first), b.block_scales(first))
        total += part
        error += part_error
    growth = len(chains) * _FLOAT32_ROUNDOFF
    reach = (total + error) * np.exp(growth)
    return total, np.where(reach > _FLOAT32_MAX, np.inf, error + growth * reach)


def _times_scales(total: Floats, error: Floats, a: Array, b: Array) -> tuple[Floats, Floats]:
    """A sum's total and error after two float32 multiplications, in any order, by a row's and a column's scale."""
    sa, sb, reach = np.abs(a.astype(np.float64)), np.abs(b.astype(np.float64)).T, total + error
    both, relative = sa * sb, (1 + _FLOAT32_ROUNDOFF) ** 2 - 1
    # The first product may underflow, and is then multiplied by the third factor.
    underflow = np.where(reach > 0, _FLOAT32_TINY * (np.maximum(reach, np.maximum(sa, sb)) + 1), 0.0)
    largest = np.maximum(both, reach * np.maximum(both, np.maximum(sa, sb))) * (1 + relative)
    return total * both, np.where(largest > _FLOAT32_MAX, np.inf, (error + relative * reach) * both + underflow)


def _summation_error(a: Operand, b: Operand, model: Accumulator) -> Floats:
    length = max(1, a.values.shape[1])
    if model.is_exact:
        return np.zeros((len(a.values), len(b.values)))
    products = (a.values != 0).astype(np.float64) @ (b.values != 0).astype(np.float64).T
    total = _total(a, b)
    slice_length = min(length, model.split or length)
    chain = min(slice_length, model.promote or length)
    slices, chains = -(-length // slice_length), -(-slice_length // chain)
    if model.lanes == "pairs":
        chain += -chain % LANE_GROUP
    relative = (slices - 1 + chains - 1) * _FLOAT32_ROUNDOFF + np.zeros_like(total)
    least, most = EXPONENT_RANGE[model.sum_type]
    if model.terms is None:
        relative += _FLOAT32_ROUNDOFF
        absolute = products * _FLOAT32_TINY
    else:
        roundoff = 2.0 ** -(model.sum_bits + (model.rounding == "nearest_even"))
        steps = np.minimum(products, -(-chain // model.terms))
        relative += steps * roundoff
        absolute = products * 2.0 ** (least - model.sum_bits)
        if model.alignment_bits is None:
            relative += roundoff  # a product that is rounded before it is added
        else:
            relative += (np.minimum(products, chain) + steps) * 2.0**-model.alignment_bits
            absolute += 2 * products * 2.0 ** (max(least, model.zero_exponent) - model.alignment_bits)
    # Rounding to nearest can grow a partial sum past the total, and errors then compound. Truncation cannot.
    growth = (slices + chains) * _FLOAT32_ROUNDOFF
    if model.terms is not None and model.rounding == "nearest_even":
        growth += (-(-chain // model.terms) + 1) * 2.0 ** -(model.sum_bits + 1)
    reach = (total + absolute) * np.exp(growth)
    largest = min(_FLOAT32_MAX, (2 - 2.0**-model.sum_bits) * 2.0**most)
    return np.where(reach > largest, np.inf, relative * reach + absolute)


def _total(a: Operand, b: Operand) -> Floats:
    return _nominal(a) @ _nominal(b).T


def _nominal(operand: Operand) -> Floats:
    """Magnitudes, with a subnormal raised to the exponent at which the hardware aligns it."""
    magnitude = np.abs(finite_part(operand.values))
    return np.where(magnitude != 0, np.maximum(magnitude, np.ldexp(1.0, operand.least_exponents)), 0.0)


def _scaling_error(error: Floats, size: Floats, scale: float) -> Floats:
    """After `float32(sum * float32(ga * gb))`."""
    factor_error = max(scale * _FLOAT32_ROUNDOFF, _FLOAT32_TINY) if scale <= _FLOAT32_MAX else np.inf
    error = error * scale + (size + error) * factor_error
    return error + _output_error(size * scale + error, np.dtype(np.float32))


def _output_error(size: Floats, out_dtype: np.dtype[Any]) -> Floats:
    """Half a unit in the last place of any number up to `size`."""
    if out_dtype == np.int32:
        return np.where(size < 2**31 - 0.5, 0.5, np.inf)
    info = ml_dtypes.finfo(out_dtype)
    exponent = np.maximum(np.frexp(size)[1] - 1, info.minexp)
    half_ulp = np.where(size > 0, np.ldexp(0.5, exponent - info.nmant), 0.0)
    return np.where(size < float(info.max) + np.ldexp(0.5, info.maxexp - 1 - info.nmant), half_ulp, np.inf)
