"""Matrix products: exact, or as an accumulator model forms them, and the bound between the two."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from mxref._arguments import as_array
from mxref._array import MXArray
from mxref._bounds import product_bound
from mxref._exact import Floats, exact_product
from mxref._operands import Operand, Stack
from mxref._rounding import round_to
from mxref._summation import model_product
from mxref._tensors import from_dtype
from mxref.accumulators import Accumulator, get_accumulator

_OUTPUTS = tuple(map(np.dtype, (np.float32, ml_dtypes.bfloat16, np.float16, np.int32, np.float64)))
# The most values of an operand, and the most outputs, that are held in float64 at once.
_TILE_VALUES = 1 << 21
_TILE_OUTPUTS = 1 << 20

_TileFunction = Callable[[Operand, Operand, np.dtype[Any], Accumulator], NDArray[Any]]


def gemm(
    a: MXArray | NDArray[Any],
    b: MXArray | NDArray[Any],
    out_dtype: DTypeLike = np.float32,
    accumulator: str | Accumulator = "exact",
) -> NDArray[Any]:
    """The product of `a` (..., M, K) and `b` (..., N, K), as (..., M, N). Leading axes broadcast.

    By default it is the exact product, rounded once to `out_dtype`: float32, bfloat16, float16, float64 or int32.
    Any other `accumulator` gives the bits which that hardware gives. NaN and Inf follow IEEE 754.
    """
    dtype, model = _output_dtype(out_dtype), get_accumulator(accumulator)
    return _batched(_product, Stack(a, "a", model), Stack(b, "b", model), dtype, dtype)


def error_bound(
    a: MXArray | NDArray[Any],
    b: MXArray | NDArray[Any],
    out_dtype: DTypeLike = np.float32,
    accumulator: str | Accumulator = "float32",
) -> Floats:
    """Per element, the most by which `gemm` with these arguments can differ from the exact, unrounded product.

    It holds for every order of the terms and of the scales, and unless the accumulator says where scales enter, also
    for operands that are dequantized first. It is Inf where an operand is not finite or a sum may overflow.
    """
    dtype, model = _output_dtype(out_dtype), get_accumulator(accumulator)
    left, right = Stack(a, "a", model), Stack(b, "b", model)
    bound = _batched(product_bound, left, right, dtype, np.dtype(np.float64))
    if model.scales is None and (left.scales_enter, right.scales_enter) != ("operands", "operands"):
        np.maximum(bound, error_bound(a, b, dtype, replace(model, scales="operands")), out=bound)
    return bound


def grouped_gemm(
    a: MXArray | NDArray[Any],
    b: MXArray | NDArray[Any],
    offsets: ArrayLike,
    out_dtype: DTypeLike = np.float32,
    accumulator: str | Accumulator = "exact",
) -> NDArray[Any]:
    """Rows `offsets[g]:offsets[g + 1]` of `a` (rows, K) times `b[g]` of `b` (groups, N, K), as (rows, N)."""
    dtype, model = _output_dtype(out_dtype), get_accumulator(accumulator)
    left, right = Stack(a, "a", model), Stack(b, "b", model)
    if len(left.shape) != 2:
        raise ValueError(f"a: expected shape (rows, K), got {left.shape}")
    if len(right.shape) != 3:
        raise ValueError(f"b: expected shape (groups, N, K), got {right.shape}")
    _check_k(left, right)
    edges = _checked_offsets(offsets, rows=left.shape[0], groups=right.shape[0])
    result = np.zeros((left.shape[0], right.shape[1]), dtype)
    for group in range(right.shape[0]):
        _fill(result, range(edges[group], edges[group + 1]), _product, left, right, (group,), dtype)
    return result


def _batched(
    function: _TileFunction, a: Stack, b: Stack, out_dtype: np.dtype[Any], result_dtype: np.dtype[Any]
) -> NDArray[Any]:
    _check_k(a, b)
    try:
        batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    except ValueError:
        raise ValueError(f"b: its leading axes {b.shape[:-2]} do not broadcast with a's {a.shape[:-2]}") from None
    result = np.zeros((*batch, a.shape[-2], b.shape[-2]), result_dtype)
    if result.size:
        for index in np.ndindex(batch):
            _fill(result[index], range(a.shape[-2]), function, a, b, index, out_dtype)
    return result


def _fill(
    result: NDArray[Any],
    rows: range,
    function: _TileFunction,
    a: Stack,
    b: Stack,
    index: tuple[int, ...],
    out_dtype: np.dtype[Any],
) -> None:
    """Compute these rows of one matrix a tile at a time, so that the working memory does not grow with M or N."""
    n, k = b.shape[-2:]
    if not rows or not n:
        return
    most = max(1, _TILE_VALUES // max(1, k))
    height = min(len(rows), most, max(math.isqrt(_TILE_OUTPUTS), _TILE_OUTPUTS // n))
    width = min(most, _TILE_OUTPUTS // height)
    for top in rows[::height]:
        band = slice(top, min(top + height, rows.stop))
        left = a.matrix(index, band)
        for start in range(0, n, width):
            columns = slice(start, start + width)
            result[band, columns] = function(left, b.matrix(index, columns), out_dtype, a.model)


def _product(a: Operand, b: Operand, dtype: np.dtype[Any], model: Accumulator) -> NDArray[Any]:
    a, b = a.rounded(), b.rounded()
    with np.errstate(all="ignore"):
        if model.is_exact:
            # `get_format` refuses a format whose values float64 cannot hold, so these products are exact.
            sums = exact_product(a.values * a.tensor_scale, b.values * b.tensor_scale, final=dtype == np.float64)
        else:
            scale = np.float32(a.tensor_scale * b.tensor_scale)
            sums = (model_product(a, b, model).astype(np.float32) * scale).astype(np.float64)
    if dtype == np.int32:
        sums = np.rint(sums)
        if not ((sums >= -(2**31)) & (sums < 2**31)).all():
            raise ValueError("out_dtype: the product holds NaN or values beyond the range of int32")
    return sums.astype(dtype) if dtype in (np.int32, np.float64) else round_to(sums, dtype)


def _output_dtype(out_dtype: DTypeLike) -> np.dtype[Any]:
    for dtype in _OUTPUTS:
        try:
            if out_dtype is not None and from_dtype(out_dtype) == dtype:
                return dtype
        except TypeError:
            break
    raise TypeError(f"out_dtype: expected one of {', '.join(dtype.name for dtype in _OUTPUTS)}, got {out_dtype!r}")


def _check_k(a: Stack, b: Stack) -> None:
    if a.shape[-1] != b.shape[-1]:
        raise ValueError(f"b: expected shape (N, K) with K = {a.shape[-1]} as in a {a.shape}, got {b.shape}")


def _checked_offsets(offsets: ArrayLike, rows: int, groups: int) -> list[int]:
    array = as_array(offsets, "offsets")
    if array.dtype.kind not in "iu":
        raise TypeError(f"offsets: expected integers, got {array.dtype}")
    if array.shape != (groups + 1,):
        raise ValueError(f"offsets: expected shape ({groups + 1},) for {groups} groups, got {array.shape}")
    edges: list[int] = array.tolist()
    if edges[0] != 0 or edges[-1] != rows:
        raise ValueError(f"offsets: expected them to run from 0 to the {rows} rows of a, got {edges[0]} to {edges[-1]}")
    if edges != sorted(edges):
        raise ValueError("offsets: expected them never to decrease")
    return edges
