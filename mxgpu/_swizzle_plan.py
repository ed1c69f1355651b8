"""Turns a layout's description into the constants of the swizzle kernels.

A program moves one block. Every layout only reorders the bits of a byte's index in that block, so a program loads the
block in one order of those bits, permutes it, and stores it in another. Triton gives the low bits of a tensor's index
to one access, the next to the threads and the top to registers; the orders are chosen with that in mind.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations

from mxref.layouts import Digit, Layout

# One bit of the row ("r") or column ("c") index, by its position.
_Bit = tuple[str, int]

ACCESS_BYTES = 16
_ACCESS_BITS = 4
# The next two bits stay with the threads, so that a warp touches at least 64 adjacent bytes.
_COALESCED_BITS = 6


@dataclass(frozen=True)
class Moves:
    """A reordering of bits: the union of each shift (left, or right if negative) under its mask."""

    masks: tuple[int, ...]
    shifts: tuple[int, ...]


@dataclass(frozen=True)
class Placement:
    """Finds a byte in a layout from its plain row and column."""

    tile_rows: int
    tile_columns: int
    bands: int
    run: int
    row_to_band: Moves
    column_to_band: Moves
    row_to_run: Moves
    column_to_run: Moves


# Triton hashes a kernel's constants on every launch. `plan_of` makes each plan once, so its identity will do.
@dataclass(frozen=True, eq=False)
class Plan:
    """One block's way between plain and swizzled memory. On both sides it is a tensor of (accesses, 16) bytes."""

    placement: Placement
    rows: int
    columns: int
    accesses: int
    along_rows: bool
    plain_row: Moves
    plain_column: Moves
    swizzled_row: Moves
    swizzled_column: Moves
    digit_sizes: tuple[int, ...]
    digit_order: tuple[int, ...]
    word_stages: tuple[Moves, ...]


def _log2(power: int) -> int:
    return power.bit_length() - 1


def _span(axis: str, start: int, stop: int) -> list[_Bit]:
    return [(axis, bit) for bit in range(_log2(start), _log2(stop))]


def _bits(digits: Sequence[Digit]) -> list[_Bit]:
    """Least significant first."""
    return [bit for axis, step, size in reversed(digits) for bit in _span(axis, step, step * size)]


def _moves(destinations: Mapping[int, int]) -> Moves:
    masks: dict[int, int] = {}
    for source, destination in destinations.items():
        masks[destination - source] = masks.get(destination - source, 0) | 1 << destination
    return Moves(tuple(masks.values()), tuple(masks))


def _gather(order: Sequence[_Bit], axis: str) -> Moves:
    """From an index whose bits are `order` to its row or column."""
    return _moves({place: bit for place, (of, bit) in enumerate(order) if of == axis})


def _scatter(order: Sequence[_Bit], axis: str) -> Moves:
    """From a row or column to its share of an index whose bits are `order`."""
    return _moves({bit: place for place, (of, bit) in enumerate(order) if of == axis})


@functools.cache
def placement_of(layout: Layout) -> Placement:
    band, run = _bits(layout.row_digits), _bits(layout.column_digits)
    scatters = _scatter(band, "r"), _scatter(band, "c"), _scatter(run, "r"), _scatter(run, "c")
    return Placement(*layout.tile, layout.bands, layout.run, *scatters)


def _word_stages(word_bits: Sequence[int], inverse: bool) -> tuple[Moves, ...]:
    """The bit map in the fewest shifts. A first exchange that lets bits share a shift takes Hopper's from 17 to 11."""
    candidates = [[dict(enumerate(word_bits))]]
    for low, high in combinations(range(5), 2):
        exchange = {bit: bit ^ (bit >> low ^ bit >> high) % 2 * (1 << low | 1 << high) for bit in range(32)}
        candidates.append([exchange, {exchange[bit]: word_bits[bit] for bit in range(32)}])
    stages = min(candidates, key=lambda stages: sum(len(_moves(stage).masks) for stage in stages))
    if inverse:
        stages = [{destination: source for source, destination in stage.items()} for stage in reversed(stages)]
    return tuple(_moves(stage) for stage in stages)


def _tensor_order(own: list[_Bit], other: list[_Bit], registers: int) -> list[_Bit]:
    """`own` memory order, with the bits that a thread should keep in registers moved to the top.

    Bits that are in registers on both sides cross shared memory together, in wide accesses.
    """
    wanted = other[:_ACCESS_BITS] + [bit for bit in reversed(sorted(own)) if bit not in other[:_COALESCED_BITS]]
    kept = [bit for bit in wanted if bit not in own[:_COALESCED_BITS]][:registers]
    return [bit for bit in own if bit not in kept] + kept


def _permutation(source: list[_Bit], result: list[_Bit]) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The `reshape` and `permute` between two orders; bits that stay together share an axis."""
    runs: list[list[int]] = []
    for place in (result.index(bit) for bit in reversed(source)):
        if runs and runs[-1][-1] == place + 1:
            runs[-1].append(place)
        else:
            runs.append([place])
    return tuple(1 << len(run) for run in runs), tuple(sorted(range(len(runs)), key=lambda axis: -runs[axis][0]))


@functools.cache
def plan_of(layout: Layout, rows: int, columns: int, threads: int, along_rows: bool, inverse: bool) -> Plan:
    """The plan for a block of whole tiles. `along_rows`: plain memory is contiguous down the rows."""
    if layout.run < ACCESS_BYTES:
        raise ValueError(f"layout {layout.name}: a tile must take at least {ACCESS_BYTES} adjacent bytes")
    height, width = layout.tile
    row_bits, column_bits = _span("r", 1, rows), _span("c", 1, columns)
    plain_memory = row_bits + column_bits if along_rows else column_bits + row_bits
    swizzled_memory = [
        *_bits(layout.column_digits), *_span("c", width, columns), *_bits(layout.row_digits), *_span("r", height, rows)
    ]  # fmt: skip
    accesses = rows * columns // ACCESS_BYTES
    registers = _log2(max(accesses // threads, 1))
    plain = _tensor_order(plain_memory, swizzled_memory, registers)
    swizzled = _tensor_order(swizzled_memory, plain_memory, registers)
    sizes, order = _permutation(swizzled, plain) if inverse else _permutation(plain, swizzled)
    return Plan(
        placement_of(layout),
        rows,
        columns,
        accesses,
        along_rows,
        plain_row=_gather(plain[_ACCESS_BITS:], "r"),
        plain_column=_gather(plain[_ACCESS_BITS:], "c"),
        swizzled_row=_gather(swizzled[_ACCESS_BITS:], "r"),
        swizzled_column=_gather(swizzled[_ACCESS_BITS:], "c"),
        digit_sizes=sizes,
        digit_order=order,
        word_stages=_word_stages(layout.word_bits, inverse) if layout.word_bits else (),
    )
