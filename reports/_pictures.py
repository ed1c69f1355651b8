"""The geometry of the pictures. Coordinates are percentages, so that labels keep their size on a narrow screen."""

import base64
import math
import re
import struct
import zlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice

from conformance._core.results import MapPicture, Move, MovesPicture, NumberLinePicture

from . import _wording

_LARGEST_MAP = 256
_MOST_RINGS = 4
_MOST_OUTLINED = 520
# Not checked, right, some wrong, all wrong. They differ in lightness on a light and on a dark page.
_STATES = bytes(max(" .xX".find(chr(byte)), 0) for byte in range(256))
_PALETTE = bytes.fromhex("000000 808a99 f0a030 d92d3c")
_OPACITY = bytes((0, 56, 255, 255))


@dataclass(frozen=True)
class Map:
    image: str
    height: int
    rows: int
    columns: int
    row_ticks: list[tuple[float, int]]
    column_ticks: list[tuple[float, int]]
    tile_edges: str
    outlines: str
    rings: list[tuple[float, float]]
    states: set[str]
    caption: str


def draw_map(picture: MapPicture) -> Map | None:
    """A bitmap, since 65,536 cells of noise would take a megabyte as shapes."""
    cells = [row[:_LARGEST_MAP] for row in picture.cells[:_LARGEST_MAP]]
    width = max(map(len, cells), default=0)
    if not width:
        return None
    cells = [row.ljust(width) for row in cells]
    step_down, step_across = _pair(picture.cell) or (1, 1)
    rows, columns = len(cells) * step_down, width * step_across
    everywhere = ((r, found.start()) for r, row in enumerate(cells) for found in re.finditer("[xX]", row))
    wrong = list(islice(everywhere, _MOST_OUTLINED + 1))
    tile = _pair(picture.tile or ())
    said = []
    if wrong:
        down = _wrong_indices(picture.wrong_rows, cells, step_down, picture.rows or rows)
        across = _wrong_indices(
            picture.wrong_columns, zip(*cells, strict=True), step_across, picture.columns or columns
        )
        said.append(f"Wrong at {picture.row_label} {down}; {picture.column_label} {across}.")
        if (step_down > 1 and not picture.wrong_rows) or (step_across > 1 and not picture.wrong_columns):
            said.append("That is only to the nearest cell.")
    if (step_down, step_across) != (1, 1):
        said.append(f"A cell covers {step_down} × {step_across} values.")
    if tile:
        said.append(f"Lines mark tiles of {_wording.times(tile)}.")
    # A few cells of a large map are a pixel each, and easy to miss.
    is_large = max(width, len(cells)) > 64
    faint = wrong if is_large and len(wrong) <= _MOST_OUTLINED else []
    ringed = faint if len(faint) <= _MOST_RINGS else []
    tallest = 256 if tile or len(cells) > 128 else 160
    # In proportion at 600 px wide, unless that makes the rows too thin or too tall.
    height = max(600 * len(cells) / width, min(10 * len(cells), 160))
    return Map(
        image=_png(cells),
        height=round(min(height, 24 * len(cells), tallest)),
        rows=rows,
        columns=columns,
        row_ticks=_ticks(rows, min(picture.rows or rows, rows)),
        column_ticks=_ticks(columns, min(picture.columns or columns, columns)),
        tile_edges=_tile_edges(rows, columns, tile) if tile else "",
        outlines=_outlines(cells, step_down, step_across) if faint else "",
        rings=[(_percent(c + 0.5, width), _percent(r + 0.5, len(cells))) for r, c in ringed],
        states={state for state in " .xX" if any(state in row for row in cells)},
        caption=" ".join(said),
    )


def _pair(numbers: Sequence[int]) -> tuple[int, int] | None:
    return (numbers[0], numbers[1]) if len(numbers) == 2 and min(numbers) > 0 else None


def _percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 2)


def _wrong_indices(exact: Sequence[Sequence[int]], lines: Iterable[Sequence[str]], step: int, size: int) -> str:
    if spans := [(span[0], span[1]) for span in exact if len(span) == 2]:
        return _wording.indices(spans)
    hit = [i for i, line in enumerate(lines) if "X" in line or "x" in line]
    return _wording.indices((i * step, min((i + 1) * step, size) - 1) for i in hit)


def _ticks(extent: int, size: int) -> list[tuple[float, int]]:
    """Round indices, and the last one."""
    step = 1 << max((size - 1).bit_length() - 2, 0)
    indices = [i for i in range(0, size, step) if size - 1 - i >= step / 2] + [size - 1]
    return [(_percent(index + 0.5, extent), index) for index in indices]


def _tile_edges(rows: int, columns: int, tile: tuple[int, int]) -> str:
    """An SVG path, without the lines of an axis where they would be too dense to tell apart."""
    down = range(tile[0], rows, tile[0]) if rows <= 64 * tile[0] else ()
    across = range(tile[1], columns, tile[1]) if columns <= 64 * tile[1] else ()
    return "".join([*(f"M0 {r}H{columns}" for r in down), *(f"M{c} 0V{rows}" for c in across)])


def _outlines(cells: Sequence[str], down: int, across: int) -> str:
    """An SVG path round each run of wrong cells, whose stroke keeps a width at any zoom."""
    runs = ((r, *run.span()) for r, row in enumerate(cells) for run in re.finditer("[xX]+", row))
    return "".join(f"M{start * across} {r * down}H{stop * across}v{down}H{start * across}z" for r, start, stop in runs)


def _png(cells: Sequence[str]) -> str:
    def chunk(kind: bytes, data: bytes) -> bytes:
        return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))

    pixels = b"".join(b"\0" + row.encode("ascii", "replace").translate(_STATES) for row in cells)
    image = b"\x89PNG\r\n\x1a\n" + b"".join(
        (
            chunk(b"IHDR", struct.pack(">IIBBBBB", len(cells[0]), len(cells), 8, 3, 0, 0, 0)),
            chunk(b"PLTE", _PALETTE),
            chunk(b"tRNS", _OPACITY),
            chunk(b"IDAT", zlib.compress(pixels, 3)),
            chunk(b"IEND", b""),
        )
    )
    return "data:image/png;base64," + base64.b64encode(image).decode()


@dataclass(frozen=True)
class Stop:
    """A code on the number line. A result that is neither neighbour stands on a dotted part, not to scale."""

    x: int
    value: str
    expected: bool
    actual: bool


@dataclass(frozen=True)
class NumberLine:
    x: float
    anchor: str
    stops: list[Stop]
    neighbours: tuple[int, int]
    caption: str


def draw_number_line(picture: NumberLinePicture) -> NumberLine:
    side = _side(picture)
    left, right = {-1: (48, 86), 0: (14, 86), 1: (14, 52)}[side]
    stops = [
        Stop(x, value, _same(value, picture.expected), _same(value, picture.actual))
        for x, value in ((left, picture.below), (right, picture.above))
    ]
    caption = f"{picture.input} should become {picture.expected} and became {picture.actual}"
    caption += "." if any(stop.actual for stop in stops) else ", which is neither neighbour."
    if side:
        stops.append(Stop(50 + 36 * side, picture.actual, expected=False, actual=True))
    x = round(left + (right - left) * min(max(picture.position, 0.0), 1.0), 2)
    has_room = len(picture.input) < 5 or 28 <= x <= 72
    nearer_edge = "start" if x < 28 else "end"
    anchor = "middle" if has_room else nearer_edge
    return NumberLine(x, anchor, stops, (left, right), caption)


def _side(picture: NumberLinePicture) -> int:
    """-1 if the actual result lies below both neighbours, and 1 if above."""
    try:
        actual = float(picture.actual)
        return (actual > float(picture.above)) - (actual < float(picture.below))
    except ValueError:
        return 0


def _same(left: str, right: str) -> bool:
    try:
        return left == right or float(left) == float(right)
    except ValueError:
        return False


@dataclass(frozen=True)
class Moves:
    extent: int
    right: str
    wrong: str
    lost: str
    misplaced: list[Move]


def draw_moves(picture: MovesPicture) -> Moves:
    """SVG paths from each byte's expected offset (y = 0) to its actual one (y = 10). A lost byte stops short."""
    moves = picture.moves[:512]
    misplaced = [move for move in moves if move.actual != move.expected]
    return Moves(
        extent=max((max(move.expected, move.actual or 0, 1) for move in moves), default=1),
        right="".join(f"M{move.expected} 0V10" for move in moves if move.actual == move.expected),
        wrong="".join(f"M{move.expected} 0L{move.actual} 10" for move in misplaced if move.actual is not None),
        lost="".join(f"M{move.expected} 0V4" for move in misplaced if move.actual is None),
        misplaced=misplaced,
    )


def histogram(counts: Sequence[int]) -> str:
    """An SVG outline 9 high. Heights are logarithmic, so a value met once still shows."""
    top = math.log(max([*counts, 2]))
    path, height = "M0 9", 0
    for index, number in enumerate(counts):
        level = 2 + round(7 * math.log(number) / top) if number else 0
        if level != height:
            path += f"H{index}V{9 - level}"
            height = level
    return f"{path}H{len(counts)}V9z"


def gaps(counts: Sequence[int]) -> str:
    return _wording.ranges((index, index) for index, number in enumerate(counts) if number <= 0)


@dataclass(frozen=True)
class Scatter:
    """`dots` is an SVG path in a box of 200 by 40, and each tick a percentage with its size."""

    dots: str
    row_ticks: list[tuple[float, int]]
    column_ticks: list[tuple[float, int]]


def scatter(shapes: Sequence[Sequence[int]]) -> Scatter:
    """Each shape as its longest other axis against its last, both logarithmic."""
    points = [(math.log2(max([*shape[:-1], 1])), math.log2(max([*shape[-1:], 1]))) for shape in shapes[:200]]
    down, across = (max(math.ceil(max(axis)), 1) for axis in zip(*points, strict=True))

    def ticks(top: int, most: int) -> list[tuple[float, int]]:
        return [(_percent(power, top), 2**power) for power in range(0, top + 1, -(-top // most))]

    dots = dict.fromkeys(f"M{round(200 * x / across)} {40 - round(40 * y / down)}h0" for y, x in points)
    return Scatter("".join(dots), ticks(down, 4), ticks(across, 4))
