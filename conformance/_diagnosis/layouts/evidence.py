"""The table, the pictures and the sentences that show a swizzle's failing case."""

import math
from collections.abc import Mapping

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.judgement import Evidence, Expected
from conformance._core.results import MapPicture, Move, MovesPicture, Picture
from conformance._diagnosis.evidence import confined, map_picture, periodic, row, table, value_cell
from conformance._diagnosis.layouts.tracing import offsets_of
from conformance._stages.layout import Rearrange

_MOST_MOVES = 512
_MOST_ROWS = 32


def describe(stage: Rearrange, case: Case, actual: Array | None, traces: Mapping[tuple[int, ...], Array]) -> Evidence:
    data, noun = stage.items(case.arrays["data"]), stage.noun
    expected, right = stage.arranged(data), [Expected(stage.expected(case.arrays["data"]))]
    if actual is None:
        return Evidence(expected=right)
    offsets, wrong = offsets_of(stage, data), actual != expected
    sources = np.full(expected.size, -1)
    sources[offsets.ravel()] = np.arange(data.size)
    rows, dtype = [], case.arrays["data"].dtype
    for offset in np.flatnonzero(wrong)[:_MOST_ROWS]:
        source = np.unravel_index(max(sources[offset], 0), data.shape)
        label = f"offset {offset}, " + (f"from {list(map(int, source))}" if sources[offset] >= 0 else "padding")
        given = value_cell(data.view(dtype), source) if sources[offset] >= 0 else None
        rows.append(row(label, True, given, *(value_cell(each.view(dtype), offset) for each in (expected, actual))))
    plain = wrong[offsets].reshape(-1, data.shape[-1])
    pattern = [f"{np.count_nonzero(plain):,} of {data.size:,} {noun}s of shape {data.shape} are not in their place."]
    pictures: list[Picture] = []
    if count := np.count_nonzero(wrong[sources < 0]):
        # Where items are misplaced, they are what spoils the padding.
        if not plain.any():
            pattern = [f"Every {noun} of shape {data.shape} is in its place."]
            pictures.append(_padding_map(stage, data, wrong))
        padding = "the layout's" if stage.layout.padding or stage.layout.addend else "zero"
        pattern.append(f"{count:,} {noun}s of padding are not {padding}.")
    if plain.any():
        if not stage.layout.word_bits:
            pictures.append(_picture(stage, actual, offsets, expected, traces.get(data.shape)))
        title, stacked = f"{noun.title()}s that are not in their place", _stacked(data.shape)
        # Tiles start anew in each matrix of a batch.
        pictures.append(map_picture(title + stacked, plain, tile=None if stacked else stage.tile))
        pattern += confined(plain, {"row": np.arange(len(plain))[:, None], "column": np.arange(plain.shape[1])})
        pattern += periodic("row", np.flatnonzero(plain.any(axis=1))) + periodic(
            "column", np.flatnonzero(plain.any(axis=0))
        )
    return Evidence([table(f"The first wrong {noun}s", rows)], pictures, pattern, right)


def _stacked(shape: tuple[int, ...]) -> str:
    count = math.prod(shape[:-2])
    return f", with the batch's {count} matrices of {shape[-2]} rows one under another" if count > 1 else ""


def _padding_map(stage: Rearrange, data: Array, wrong: Array) -> MapPicture:
    """The padding where it lies beside the plain matrix, or else in the order in which it is stored."""
    multiples = map(math.lcm, stage.tile, (stage.pad_to[0], stage.pad_to[1] * stage.tile[1] // stage.layout.tile[1]))
    sizes = (size + -size % multiple for size, multiple in zip(data.shape[-2:], multiples, strict=True))
    padded = np.zeros((*data.shape[:-2], *sizes), data.dtype)
    title = f"{np.count_nonzero(wrong):,} wrong {stage.noun}s of padding"
    if padded.size == wrong.size:
        places, title = offsets_of(stage, padded).reshape(-1, padded.shape[-1]), title + _stacked(padded.shape)
    else:
        places, title = np.arange(wrong.size)[None], f"{title}, as stored"
    picture = map_picture(title, wrong[places])
    picture.shrunk = True
    return picture


def _picture(stage: Rearrange, actual: Array, offsets: Array, right: Array, trace: Array | None) -> MovesPicture:
    """A misplaced byte is where the trace found it, or else where its value alone appears."""
    moves = []
    stored = right[offsets]
    misplaced = (actual[offsets] != stored).ravel()
    for index in np.sort(np.argsort(~misplaced, kind="stable")[:_MOST_MOVES]):
        expected, found = int(offsets.flat[index]), None
        if not misplaced[index]:
            found = expected
        elif trace is not None and (at := int(trace.flat[index])) >= 0 and actual[at] == stored.flat[index]:
            found = at
        elif offsets.size <= 1 << 16 and (same := np.flatnonzero(actual == stored.flat[index])).size == 1:
            found = int(same[0])
        moves.append(Move(list(map(int, np.unravel_index(index, offsets.shape))), expected, found))
    return MovesPicture(f"Where each {stage.noun} went", moves)
