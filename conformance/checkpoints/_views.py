"""Lines two tensors up where a conversion has transposed or reordered one, and measures how far apart they are."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array
from conformance.checkpoints._names import WHOLE, Cut, role_of
from conformance.checkpoints._scaled import Crosswise, exchanged, lengthwise
from conformance.checkpoints._tensor import Plain, Tensor, boxes, matrix_height, matrix_shape

Piece = mxref.MXArray | Array

_HEAD_SIZES = (32, 48, 64, 80, 96, 128, 256)
# The widest piece of a transposed tensor, which keeps its reads long.
_WIDEST = 2048
_PROBE = slice(256)
# How many times less squared error an arrangement needs, to be preferred to a likelier one.
_CLEARLY = 3
# Rounding to four bits leaves an eighth of the signal as error; unrelated values leave all of it or more.
UNRELATED = 0.7


@dataclass(frozen=True)
class View:
    """Row r is row `source(r)` of a tensor, of which the last two axes may have been `transposed`.

    `original` is the tensor as the checkpoint has it. `tensor` has its blocks along the rows, or is a bias as a column.
    """

    original: Tensor
    tensor: Tensor
    shape: tuple[int, ...]
    how: str = ""
    transposed: bool = False
    source: Callable[[Array], Array] = lambda rows: rows
    # How gate and up were taken to lie in it, if it is one of them.
    fusion: str = ""

    @property
    def is_turned(self) -> bool:
        """Whether its rows are columns of the original."""
        return self.transposed or (isinstance(self.original, Crosswise) and self.tensor is not self.original)

    def taking(self, shape: tuple[int, ...], how: str, source: Callable[[Array], Array]) -> "View":
        how = ", ".join(filter(None, [self.how, how]))
        return replace(self, shape=shape, how=how, source=lambda rows: self.source(source(rows)))

    def read(self, rows: slice, columns: slice) -> Piece:
        height, width = matrix_shape(self.shape)
        wanted, across = self.source(np.arange(*rows.indices(height))), range(width)[columns]
        if not self.transposed:
            return self.tensor._read(wanted, across)
        height, parts = self.tensor.shape[-1], []
        for run in np.split(wanted, np.flatnonzero(np.diff(wanted // height)) + 1):
            down = run % height
            part = self.tensor._read(run[0] // height * width + np.array(across), range(down.min(), down.max() + 1))
            parts.append(np.asarray(part).T[down - down.min()])
        return np.ascontiguousarray(np.concatenate(parts))

    def index(self, row: int, column: int) -> tuple[int, ...]:
        """Where a place of the view is in the original."""
        shape = exchanged(self.original.shape) if self.is_turned else self.original.shape
        flat = int(self.source(np.array([row]))[0]) * matrix_shape(self.shape)[1] + column
        index = tuple(map(int, np.unravel_index(flat, shape)))
        return exchanged(index) if self.is_turned else index


@dataclass(frozen=True)
class Pair:
    """`conventions` are those of the second tensor that are about as close as the one that it is read by."""

    first: View
    second: View
    conventions: frozenset[str | None] = frozenset()
    # The second's one scale serves other matrices too.
    shares_scale: bool = False

    @property
    def how(self) -> str:
        return ", ".join(filter(None, [self.first.how, self.second.how]))

    def boxes(self, run: int = 1) -> Iterator[tuple[slice, slice]]:
        return boxes(self.second.shape, _WIDEST if self.first.transposed else None, run)

    def pieces(self) -> Iterator[tuple[int, int, Piece, Piece]]:
        for rows, columns in self.boxes():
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


def line_up(first: Tensor, second: Tensor, cuts: tuple[Cut, Cut] = (WHOLE, WHOLE)) -> Pair | None:
    """The arrangement and the storage in which the two are closest, or None if none gives them one shape."""
    options = [
        Pair(ours, theirs)
        for reading in (second, *second._rivals)
        for ours in _arrangements(first, cuts[0], reading, may_transpose=True)
        for theirs in _arrangements(reading, cuts[1], first, may_transpose=False)
        if ours.shape == theirs.shape
    ]
    if not options:
        return None
    errors = [0.0] * len(options)
    if len(options) > 1 and 0 not in (*first.shape, *second.shape):
        errors = [_probe(pair) for pair in options]
    close = [pair for pair, error in zip(options, errors, strict=True) if error <= _CLEARLY * min(errors)]
    # If all are far off, none is told from the others.
    if min(errors) > UNRELATED**2:
        close = options
    return replace(close[0], conventions=frozenset(pair.second.original.convention for pair in close))


def _probe(pair: Pair) -> float:
    error = Error()
    error.add(values(pair.first.read(_PROBE, _PROBE)), values(pair.second.read(_PROBE, _PROBE)))
    return error.relative * error.relative if math.isfinite(error.squared + error.signal) else math.inf


def is_wrongly_transposed(pair: Pair) -> bool:
    """Whether one is the other transposed, in a way that the usual conversions do not make."""
    first, second = pair.first.original, pair.second.original
    conv1d = ".c_" in first.name and role_of(second.name).is_gguf
    are_experts = role_of(first.name).modules[0].endswith("_exps") or ".experts." in first.name
    is_converted = first.name != second.name or {"gpt-oss", "GGUF"} & {first.container, second.container}
    return pair.first.is_turned != pair.second.is_turned and not (conv1d or (are_experts and is_converted))


def _arrangements(tensor: Tensor, cut: Cut, other: Tensor, may_transpose: bool) -> list[View]:
    """The views of `tensor` that may be `other`, the likeliest first."""
    role, theirs, read = role_of(tensor.name), role_of(other.name), tensor
    if isinstance(tensor, Plain) and isinstance(other, Plain) and role.is_bias and role.parts:
        read = replace(tensor, shape=(*tensor.shape, 1))
    elif other.format or not may_transpose:
        read = lengthwise(tensor)
    views = [View(tensor, read, read.shape)]
    if may_transpose and tensor.format is None and len(tensor.shape) > 1 and read is tensor:
        is_natural = isinstance(other, Crosswise)
        turned = View(tensor, tensor, exchanged(tensor.shape), "" if is_natural else "transposed", True)
        views = [turned, replace(views[0], how="transposed")] if is_natural else [*views, turned]
    if cut.expert is not None:
        views = [_expert(view, cut.expert) for view in views if len(view.shape) == 3 and cut.expert < view.shape[0]]
    if cut.part:
        views = [part for view in views if len(view.shape) > 1 for part in _parts(view, cut.part, other)]
    elif role.parts == theirs.parts == ["gate", "up"] and tensor.name != other.name:
        even = [view for view in views if len(view.shape) > 1 and view.shape[-2] % 2 == 0]
        views += [_interleaved(view, view.shape[-2], "halves interleaved") for view in even]
    if views and theirs.is_gguf and not role.is_gguf and theirs.parts in (["q"], ["k"]):
        # llama.cpp interleaves the two halves of each of Llama's query and key heads.
        sizes = [size for size in _HEAD_SIZES if matrix_height(views[0].shape) % size == 0]
        views += [_interleaved(views[0], size, f"halves of each {size}-row head interleaved") for size in sizes]
    return views


def _expert(view: View, expert: int) -> View:
    return view.taking(view.shape[1:], f"expert {expert}", lambda rows: rows + expert * view.shape[1])


def _parts(view: View, part: str, other: Tensor) -> Iterator[View]:
    """Gate and up are alternate rows, as in gpt-oss, or halves. Query, key and value follow one another."""
    *leading, height, width = view.shape

    def run(how: str, start: int, count: int) -> View:
        return view.taking((*leading, count, width), how, lambda rows: rows // count * height + start + rows % count)

    if part in ("gate", "up") and height % 2 == 0:
        is_up, half = part == "up", height // 2
        how = "odd rows" if is_up else "even rows"
        yield replace(view.taking((*leading, half, width), how, lambda rows: 2 * rows + is_up), fusion="alternate rows")
        yield replace(run("second half", half, half) if is_up else run("first half", 0, half), fusion="halves")
    elif part in ("q", "k", "v") and other.shape and 0 < (count := other.shape[0]) * (1 if part == "q" else 2) < height:
        yield run(f"rows of {part}", {"q": 0, "k": height - 2 * count, "v": height - count}[part], count)


def _interleaved(view: View, size: int, how: str) -> View:
    return view.taking(view.shape, how, lambda rows: rows - rows % size + rows % size // 2 + rows % 2 * (size // 2))
