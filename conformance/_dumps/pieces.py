"""Cuts a recorded call into pieces that are each a call of their own, and small enough to judge whole."""

import itertools
import math
from collections.abc import Iterator

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.reach import Rank, ranks_of_rows
from conformance._dumps.parts import output_parts
from conformance._dumps.recording import Piece, Recording
from conformance._stages.cast.stage import Cast
from conformance._stages.formula.stage import Formula
from conformance._stages.matmul.stage import Matmul
from conformance._stages.rounding import Round

_MOST_VALUES = 1 << 20
# The judge of products only samples a larger result.
_MOST_PRODUCTS = 1 << 18
# Whole tiles of rows are kept together while they are this small, since a wrong layout shows only in those.
_TILE_ROWS, _MOST_IN_TILE = 128, 1 << 23


class Pieces:
    def __init__(self, recording: Recording) -> None:
        self._recording, self._signature, self._sizes = recording, recording.signature, recording.sizes
        self._is_cast = all(isinstance(stage, Cast | Round) for stage in recording.operation.stages)
        self._steps = {dim: self._step(dim) for dim in self._sizes if self._can_cut(dim)}
        self._anchors: dict[str, Array] = {}
        self.all = list(self._cut(self._lengths()))
        self._anchors = {dim: self._largest_rows(dim) for dim in self._steps if self._shares_a_scale(dim)}
        self.all = [self._anchored(piece) for piece in self.all]

    def more_ordinary(self, piece: Piece, case: Case, rank: Rank) -> Piece | None:
        """The piece without the rows that need more than `rank`, if any are left."""
        kept = dict(piece)
        for parameter in self._signature.inputs:
            dims = parameter.dims or ()
            if len(dims) > 1 and (dim := dims[-2]) in self._steps:
                ranks = ranks_of_rows(self._signature, parameter, case).reshape(-1, len(piece[dim])).max(axis=0)
                bands = piece[dim] // self._steps[dim]
                kept[dim] = np.intersect1d(kept[dim], piece[dim][~np.isin(bands, bands[ranks > rank])])
        return self._anchored(kept) if all(map(len, kept.values())) else None

    def _can_cut(self, dim: str) -> bool:
        """Rows of a result are made apart from each other. Along a row, only a plain cast's blocks are."""
        if dim not in self._signature.row_dimensions or dim.isdigit():
            return self._is_cast and not self._shares_a_scale(dim)
        if self._recording.operation.subject.definition and self._mixes(dim):
            return False
        return self._is_cast or not self._shares_a_scale(dim)

    def _mixes(self, dim: str) -> bool:
        """Whether a user's reference gives other values for half of some positions than it does among all of them."""
        (formula,), step = self._recording.operation.stages_of(Formula), self._step(dim)
        count = self._sizes[dim] // step
        if count < 2 or any((output.dims or ()).count(dim) > 1 for output in self._signature.outputs):
            return True
        bands = np.unique(np.linspace(0, count - 1, max(_TILE_ROWS // step, 2)).astype(int))
        halves = [(half[:, None] * step + np.arange(step)).ravel() for half in np.array_split(bands, 2)]
        with np.errstate(all="ignore"):
            made = [formula.bounds(self._recording.cut({dim: rows})[0]) for rows in (np.concatenate(halves), *halves)]
        return not all(
            np.allclose(whole.low, np.concatenate([first.low, second.low], output.axis(dim)), 1e-9, 0, equal_nan=True)
            for output, whole, first, second in zip(self._signature.outputs, *made, strict=True)
        )

    def _shares_a_scale(self, dim: str) -> bool:
        """Whether the subject made one scale from all positions of the dimension."""
        is_whole = any(part.extent(dim) == mxref.WHOLE for part in output_parts(self._signature))
        return is_whole or any(output.returns_tensor_scale for output in self._signature.outputs)

    def _step(self, dim: str) -> int:
        return math.lcm(*{part.extent(dim) for part in self._recording.parts} - {mxref.WHOLE})

    def _lengths(self) -> dict[str, int]:
        lengths = {dim: step << (-(-self._sizes[dim] // step) - 1).bit_length() for dim, step in self._steps.items()}
        offsets = self._signature.offsets
        is_product = bool(self._recording.operation.stages_of(Matmul))
        for parameter in (*self._signature.outputs, *self._signature.inputs):
            most = _MOST_PRODUCTS if is_product and parameter in self._signature.outputs else _MOST_VALUES
            dims = [dim for dim in parameter.dims or () if not (offsets and dim == offsets.into) and dim in self._sizes]
            while (size := math.prod(min(self._sizes[dim], lengths.get(dim, 1 << 62)) for dim in dims)) > most:
                least = _TILE_ROWS if size <= _MOST_IN_TILE else 1
                cuttable = [dim for dim in dims if dim in lengths and lengths[dim] > max(self._steps[dim], least)]
                if not is_product and size <= _MOST_IN_TILE:
                    cuttable = [dim for dim in cuttable if dim != dims[-1]]
                if not cuttable:
                    break
                lengths[max(cuttable, key=lengths.__getitem__) if is_product else cuttable[0]] //= 2
        return lengths

    def _cut(self, lengths: dict[str, int]) -> Iterator[Piece]:
        runs = [np.split(np.arange(self._sizes[dim]), range(n, self._sizes[dim], n)) for dim, n in lengths.items()]
        return (dict(zip(lengths, positions, strict=True)) for positions in itertools.product(*runs))

    def _largest_rows(self, dim: str) -> Array:
        """The rows that decide a scale of the whole tensor: with the largest finite value, with Inf, and with NaN."""
        sizes = []
        for piece in self.all:
            with np.errstate(invalid="ignore"):
                x = np.abs(self._recording.cut(piece)[0].arrays[self._signature.inputs[0].key].astype(np.float32))
            sizes.append([x.max(axis=-1, where=np.isfinite(x), initial=0), np.isinf(x).any(-1), np.isnan(x).any(-1)])
        rows = [of_rows.argmax() for of_rows in np.concatenate(sizes, axis=1) if of_rows.any()]
        positions = np.arange(self._sizes[dim])
        return positions[np.isin(positions // self._steps[dim], np.array(rows, int) // self._steps[dim])]

    def _anchored(self, piece: Piece) -> Piece:
        return {**piece, **{dim: np.union1d(piece[dim], rows) for dim, rows in self._anchors.items()}}
