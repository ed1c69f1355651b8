"""Lines two tensors up where a conversion has transposed or reordered one, and measures how far apart they are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array
from conformance.checkpoints._names import gguf_names, short_name
from conformance.checkpoints._tensor import Tensor, boxes, matrix_shape, stored_factors

Piece = mxref.MXArray | Array

_HEAD_SIZES = (32, 48, 64, 80, 96, 128, 256)
# The widest piece of a rearranged tensor, which keeps the reads of a transposed one long.
_WIDEST = 2048
_PROBE = slice(256)


@dataclass(frozen=True)
class View:
    """`tensor` with its last two axes exchanged if `transposed`, and then row r taken from `source(r)`."""

    tensor: Tensor
    shape: tuple[int, ...]
    how: str = ""
    transposed: bool = False
    source: Callable[[Array], Array] | None = None

    def read(self, rows: slice, columns: slice) -> Piece:
        wanted = range(matrix_shape(self.shape)[0])[rows]
        if self.source is None:
            return self._read(wanted, columns)
        sources = self.source(np.arange(wanted.start, wanted.stop))
        piece = self._read(range(sources.min(), sources.max() + 1), columns)
        return _take(piece, sources - sources.min())

    def _read(self, rows: range, columns: slice) -> Piece:
        if not self.transposed:
            return self.tensor.read_part(slice(rows.start, rows.stop), columns)
        width, height = self.tensor.shape[-2:]
        across, parts = range(width)[columns], []
        for batch in range(rows.start // height, -(-rows.stop // height)):
            down = slice(max(rows.start - batch * height, 0), rows.stop - batch * height)
            part = self.tensor.read_part(slice(batch * width + across.start, batch * width + across.stop), down)
            parts.append(np.asarray(part).T)
        return np.ascontiguousarray(np.concatenate(parts))


@dataclass(frozen=True)
class Pair:
    first: View
    second: View

    @property
    def how(self) -> str:
        return self.first.how or self.second.how

    def pieces(self) -> Iterator[tuple[int, int, Piece, Piece]]:
        for rows, columns in boxes(self.second.shape, _WIDEST if self.how else None):
            yield rows.start, columns.start, self.first.read(rows, columns), self.second.read(rows, columns)


@dataclass
class Error:
    """How far the second tensor's values are from the first's, where both are finite."""

    largest: float = 0.0
    squared: float = 0.0
    signal: float = 0.0

    @np.errstate(all="ignore")
    def add(self, first: Array, second: Array) -> None:
        first, difference = first.reshape(-1), (second - first).reshape(-1)
        if not math.isfinite(squared := _sum_of_squares(difference)):
            finite = np.isfinite(difference)
            first, difference = first[finite], difference[finite]
            squared = _sum_of_squares(difference)
        self.largest = max(self.largest, float(difference.max(initial=0)), -float(difference.min(initial=0)))
        self.squared += squared
        self.signal += _sum_of_squares(first)

    @property
    def relative(self) -> float:
        """The root mean square of the error over that of the first tensor."""
        return math.sqrt(self.squared / self.signal) if self.signal else math.inf if self.squared else 0.0


def _sum_of_squares(values: Array) -> float:
    # `dot` would wake BLAS's threads, which then spin.
    return float(np.einsum("i,i", values, values))


@np.errstate(all="ignore")
def values(piece: Piece) -> Array:
    if isinstance(piece, mxref.MXArray):
        return mxref.dequantize(piece, np.float64)
    return piece.real.astype(np.float64) if piece.dtype.kind == "c" else piece.astype(np.float64)


def line_up(first: Tensor, second: Tensor) -> Pair | None:
    """The arrangement in which the two are closest, or None if none gives them one shape."""
    options = [Pair(view, View(second, second.shape)) for view in _arrangements(first, second, may_transpose=True)]
    options += [
        Pair(View(first, first.shape), view) for view in _arrangements(second, first, may_transpose=False) if view.how
    ]
    if len(options) < 2 or not math.prod(second.shape):
        return options[0] if options else None
    errors = []
    for pair in options:
        errors.append(error := Error())
        error.add(values(pair.first.read(_PROBE, _PROBE)), values(pair.second.read(_PROBE, _PROBE)))
    best = min(range(len(options)), key=lambda number: errors[number].squared)
    return options[best if errors[best].squared < errors[0].squared / 4 else 0]


def is_customary(pair: Pair) -> bool:
    """Whether a transposition is one that the usual conversions make."""
    first, second = pair.first.tensor, pair.second.tensor
    conv1d = ".c_" in first.name and short_name(second.name) in gguf_names(first.name)
    return conv1d or (".experts." in first.name and (second.container in ("gpt-oss", "GGUF") or "_exps" in second.name))


def _arrangements(tensor: Tensor, other: Tensor, may_transpose: bool) -> Iterator[View]:
    """The views of `tensor` that have the shape of `other`, the plain one first."""
    views = [View(tensor, tensor.shape)]
    if may_transpose and tensor.format is None and len(tensor.shape) > 1:
        views.append(View(tensor, (*tensor.shape[:-2], *tensor.shape[:-3:-1]), "transposed", True))
    target = short_name(other.name)
    if target in gguf_names(tensor.name) and len(tensor.shape) > 1:
        if "gate_up_proj" in tensor.name and not target.endswith("bias"):
            views = [_every_other_row(view, odd="ffn_up" in target) for view in views if view.shape[-2] % 2 == 0]
        elif target.endswith(("attn_q", "attn_k")):
            views += [_rotary_pairs(views[0], size) for size in _HEAD_SIZES if tensor.shape[-2] % size == 0]
    return (view for view in views if view.shape == other.shape)


def _every_other_row(view: View, odd: bool) -> View:
    """gpt-oss interleaves the gate and up projections; llama.cpp keeps them apart."""
    shape = (*view.shape[:-2], view.shape[-2] // 2, view.shape[-1])
    how = f"{view.how} {'odd' if odd else 'even'} rows".strip()
    return replace(view, shape=shape, how=how, source=lambda rows: 2 * rows + odd)


def _rotary_pairs(view: View, size: int) -> View:
    """llama.cpp interleaves the two halves of each of Llama's query and key heads."""
    how = f"halves of each {size}-row head interleaved"
    return replace(view, how=how, source=lambda rows: rows - rows % size + rows % size // 2 + rows % 2 * (size // 2))


def _take(piece: Piece, rows: Array) -> Piece:
    if not isinstance(piece, mxref.MXArray):
        return np.asarray(piece[rows])
    factors = stored_factors(piece)[rows] if piece.tensor_scale is not None else None
    multiplier, divisor = (factors, None) if piece.tensor_divisor is None else (None, factors)
    return mxref.MXArray(
        piece.codes[rows], piece.scales[rows], piece.format, tensor_scale=multiplier, tensor_divisor=divisor
    )
