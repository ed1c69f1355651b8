"""Descriptions of hardware layouts, and the shapes that follow from them. No data is moved here."""

import math
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

from mxref.formats import Format, _look_up

__all__ = ["ALL_LAYOUTS", "LAYOUTS", "Digit", "Layout", "get_layout", "swizzled_shape"]


class Digit(NamedTuple):
    """`index // step % size`, of a plain item's row index (axis "r") or column index ("c")."""

    axis: Literal["r", "c"]
    step: int
    size: int


@dataclass(frozen=True)
class Layout:
    """Where each item of a (rows, columns) array goes. Blocks run along the columns.

    The digits cut up the position inside a tile, and are listed most significant first. An item's row in the result is
    its tile's row followed by `row_digits`; its column is its tile's column followed by `column_digits`. Afterwards bit
    i of each little-endian 32-bit word moves to bit `word_bits[i]`. A `flat` layout's result has one axis.
    """

    name: str
    holds: str
    """One of "scales", "zero_points", "data" of any element, "4bit" data, or the name of the one element."""
    row_digits: tuple[Digit, ...]
    column_digits: tuple[Digit, ...]
    word_bits: tuple[int, ...] | None = None
    flat: bool = False
    by_columns: bool = False
    """A tile's row and column change places in the result, so that tiles follow one another down the columns."""
    item_bits: Literal[4, 8] | None = 8
    """What the digits count. 4: nibbles, low first; plain data has two to a byte and zero points one. None: whole
    scales, of any dtype."""
    padding: int = 0
    """The plain byte that fills whole tiles."""
    addend: int = 0
    """Added to each nibble as it is stored, modulo 16."""
    gated: bool = False
    """Before all else the two halves of the rows are interleaved: 0, R/2, 1, R/2 + 1 and so on."""
    stored_as: tuple[int, ...] | None = None
    """The byte that is stored for each of the 256 plain bytes. Where several share one, the first comes back."""

    def __post_init__(self) -> None:
        # A record that was built from lists must still be hashable.
        for key in ("row_digits", "column_digits"):
            object.__setattr__(self, key, tuple([Digit(*digit) for digit in getattr(self, key)]))
        for key in ("word_bits", "stored_as"):
            if getattr(self, key) is not None:
                object.__setattr__(self, key, tuple(getattr(self, key)))
        if flaw := self._flaw():
            raise ValueError(f"layout {self.name}: {flaw}")

    def _flaw(self) -> str | None:
        if any([digit.axis not in ("r", "c") for digit in self.digits]):
            return 'the axis of a digit is "r" or "c"'
        for axis in "rc":
            reached = 1
            for _, step, size in sorted(digit for digit in self.digits if digit.axis == axis):
                if step != reached or size < 1 or size & (size - 1):
                    return f"the digits of {axis} must be adjoining powers of two"
                reached *= size
        if self.word_bits is not None and (sorted(self.word_bits) != list(range(32)) or self.run < 4):
            return "word_bits must reorder the 32 bits of whole words"
        if self.item_bits not in (4, 8, None):
            return f"item_bits is 4, 8 or None; got {self.item_bits!r}"
        if self.item_bits == 4 and 0 in (self.run, self.tile[1]):
            return "a tile of nibbles must take whole bytes, both plain and swizzled"
        if self.item_bits is None and (self.word_bits or self.padding):
            return "word_bits and padding need items of a known size"
        if self.addend and self.item_bits != 4:
            return "only nibbles take an addend"
        if (table := self.stored_as) is not None:
            if self.item_bits != 8 or len(table) != 256 or min(table) < 0 or max(table) > 255:
                return "stored_as lists 256 bytes, for items that are bytes"
        most = 15 if self.item_bits == 4 and not self.splits_bytes else 255
        return None if 0 <= self.padding <= most else f"padding is from 0 to {most}; got {self.padding}"

    def takes(self, format: Format) -> bool:
        """Whether an array in `format` has the part that this layout holds."""
        if self.holds == "scales":
            return self.item_bits is None or format.scale.bits <= self.item_bits
        if self.holds == "zero_points":
            return format.has_zero_point and format.element.bits <= (self.item_bits or 8)
        return self.holds in ("data", f"{format.element.bits}bit", format.element.name)

    @property
    def splits_bytes(self) -> bool:
        """Whether each plain byte is two items."""
        return self.item_bits == 4 and self.holds != "zero_points"

    @property
    def is_simple(self) -> bool:
        """Whether it moves bytes, padded with zeros, in tiles that follow one another along the rows."""
        return self.item_bits == 8 and not (self.by_columns or self.padding or self.gated or self.stored_as)

    @property
    def digits(self) -> tuple[Digit, ...]:
        return self.row_digits + self.column_digits

    @property
    def tile(self) -> tuple[int, int]:
        """The plain rows and columns of one tile."""
        return (
            math.prod([digit.size for digit in self.digits if digit.axis == "r"]),
            math.prod([digit.size for digit in self.digits if digit.axis == "c"]) // (2 if self.splits_bytes else 1),
        )

    @property
    def bands(self) -> int:
        """How many rows of the result one tile is spread over."""
        return math.prod([digit.size for digit in self.row_digits])

    @property
    def run(self) -> int:
        """How many adjacent bytes, or whole scales, a tile takes in each of those rows."""
        return math.prod([digit.size for digit in self.column_digits]) // (2 if self.item_bits == 4 else 1)


def _r(step: int, size: int) -> Digit:
    return Digit("r", step, size)


def _c(step: int, size: int) -> Digit:
    return Digit("c", step, size)


# For each byte of a word: where a nibble's mantissa, low exponent, high exponent and sign bits go within a half word.
_HOPPER_HALF_BITS = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 10, 11, 14))
_HOPPER_WORD_BITS = tuple(half + bit for bits in _HOPPER_HALF_BITS for half in (0, 16) for bit in bits)


def _hopper_value(mma: int, width: int) -> Layout:
    columns = (_r(1, 2), _c(width, 4), _c(4 * width, 8 // width), _r(8, 2), _c(1, width))
    return Layout(f"hopper_value_mma{mma}", "e2m1", (_r(2, 4),), columns, _HOPPER_WORD_BITS)


def _hopper_scale(warps: int) -> Layout:
    return Layout(
        f"hopper_scale_w{warps}", "scales", (_r(16, warps),), (_r(16 * warps, 2), _r(1, 8), _c(1, 2), _r(8, 2))
    )


LAYOUTS: Mapping[str, Layout] = {
    layout.name: layout
    for layout in (
        _hopper_value(mma=2, width=4),
        _hopper_value(mma=3, width=1),
        _hopper_scale(warps=4),
        _hopper_scale(warps=8),
        Layout("blackwell_scale", "scales", (), (_r(1, 32), _r(32, 4), _c(1, 4)), flat=True),
        Layout("cdna4_scale", "scales", (), (_c(1, 4), _r(1, 16), _c(4, 2), _r(16, 2))),
    )
}


def _packed_words(name: str, holds: str, *nibbles: Digit, bands: tuple[Digit, ...] = (), addend: int = 0) -> Layout:
    return Layout(name, holds, bands, nibbles, by_columns=True, item_bits=4, addend=addend)


def _column_major(name: str, *digits: Digit) -> Layout:
    return Layout(name, "scales", (), digits, by_columns=True, item_bits=None)


_TRTLLM_16, _TRTLLM_32 = (_r(1, 2), _r(2, 8)), (_r(1, 4), _r(4, 8))
_TRTLLM = (
    Layout("trtllm_value_16", "data", _TRTLLM_16, ()),
    Layout("trtllm_value_32", "data", _TRTLLM_32, ()),
    Layout("trtllm_scale_16", "scales", (), (_r(16, 2), *_TRTLLM_16, _r(32, 4), _c(1, 4)), flat=True),
    Layout("trtllm_scale_32", "scales", (), (*_TRTLLM_32, _r(32, 4), _c(1, 4)), flat=True),
)
_EVEN_ROWS_FIRST = (_r(1, 2), _r(2, 4))
_MARLIN_FP4 = Layout("marlin_fp4_scale", "scales", (), (_r(1, 8), _r(32, 2), _r(8, 2), _r(16, 2)), by_columns=True)
# Bits 14 to 7 of float16(128 × scale), for an e4m3 scale. Subnormal and negative ones become zero, and NaN stays NaN.
_MARLIN_E5M3 = tuple(0xFF if byte & 0x7F == 0x7F else byte + 120 if 8 <= byte < 128 else 0 for byte in range(256))

# Programs loop over LAYOUTS and hand each to a kernel, so it keeps to those that every package takes.
ALL_LAYOUTS: Mapping[str, Layout] = {
    layout.name: layout
    for layout in (
        *LAYOUTS.values(),
        Layout("flashinfer_8x4_scale", "scales", (), (_r(1, 8), _c(1, 4)), flat=True),
        Layout("deepgemm_ue8m0_scale", "scales", (), (_r(1, 4), _c(1, 4)), by_columns=True),
        _column_major("column_major_scale"),
        _column_major("deepgemm_float_scale", _r(1, 4)),
        Layout("scaled_mm_tile_scale", "scales", (), (_c(1, 4),), item_bits=None),
        Layout("aiter_value", "data", (), (_r(1, 16), _c(1, 16)), flat=True),
        Layout("aiter_scale", "scales", (_r(32, 8),), LAYOUTS["cdna4_scale"].column_digits, flat=True),
        Layout("aiter_gfx1250_scale", "scales", (), (_r(1, 32), _c(1, 4)), flat=True, padding=0x7F),
        *_TRTLLM,
        *(replace(layout, name=layout.name.replace("trtllm", "trtllm_gated"), gated=True) for layout in _TRTLLM),
        _packed_words("gptq_value", "4bit", _c(1, 8)),
        _packed_words("gptq_v1_zeros", "zero_points", _r(1, 8), addend=-1),
        _packed_words("gptq_v2_zeros", "zero_points", _r(1, 8)),
        _packed_words("awq_value", "4bit", *_EVEN_ROWS_FIRST, bands=(_c(1, 2),)),
        _packed_words("awq_zeros", "zero_points", *_EVEN_ROWS_FIRST),
        _packed_words("marlin_value", "4bit", _r(1, 8), _c(2, 4), _r(16, 4), _c(1, 2), _r(8, 2), _c(8, 2)),
        _column_major("marlin_scale", _r(1, 8), _r(8, 8)),
        _column_major("marlin_row_scale", _r(2, 4), _r(8, 4), _r(1, 2)),
        _packed_words("marlin_zeros", "zero_points", _r(1, 8), _r(8, 2), _r(16, 4)),
        _MARLIN_FP4,
        replace(_MARLIN_FP4, name="marlin_nvfp4_scale", stored_as=_MARLIN_E5M3),
    )
}


def get_layout(layout: str | Layout) -> Layout:
    return layout if isinstance(layout, Layout) else _look_up(layout, ALL_LAYOUTS, "layout")


class _Geometry(NamedTuple):
    """The sizes of one swizzle. Rows and columns are counted with the blocks along the columns."""

    layout: Layout
    batch: tuple[int, ...]
    rows: int
    columns: int
    padded_rows: int
    padded_columns: int
    group_multiple: int
    transposed: bool

    @property
    def stored_shape(self) -> tuple[int, ...]:
        """The result's shape before it is transposed back."""
        tile_rows, tile_columns = self.layout.tile
        down, across = self.padded_rows // tile_rows, self.padded_columns // tile_columns
        if self.layout.by_columns:
            down, across = across, down
        height, width = down * self.layout.bands, across * self.layout.run
        return (*self.batch, height * width) if self.layout.flat else (*self.batch, height, width)

    @property
    def transposes_back(self) -> bool:
        return self.transposed and not self.layout.flat

    @property
    def shape(self) -> tuple[int, ...]:
        stored = self.stored_shape
        return (*stored[:-2], stored[-1], stored[-2]) if self.transposes_back else stored

    def check_swizzled(self, found: Sequence[int]) -> None:
        """Swizzled bytes come in their own shape or flat; a flat layout's may be folded in any way."""
        flat = self.layout.flat or len(found) == 1
        if tuple(found) != self.shape and not (flat and math.prod(found) == math.prod(self.shape)):
            raise ValueError(
                f"data: expected shape {self.shape} in {self.layout.name}, got {tuple(found)}; "
                "give the shape, axis, pad_to and offsets that it was swizzled with"
            )


def _is_count(n: Any) -> bool:
    # torch.compile traces this, and can answer only the first question about a symbolic size.
    return (isinstance(n, int) or hasattr(n, "__index__")) and n >= 0


def _multiples(pad_to: int | Sequence[int]) -> tuple[int, int]:
    pair = tuple(pad_to) if isinstance(pad_to, Sequence) else (pad_to, pad_to)
    if len(pair) != 2 or not all(_is_count(n) and n > 0 for n in pair):
        raise ValueError(f"pad_to: expected a positive integer or a pair of them, got {pad_to!r}")
    return operator.index(pair[0]), operator.index(pair[1])


def _geometry(
    layout: str | Layout, shape: Sequence[int], axis: int, pad_to: int | Sequence[int], groups: int | None
) -> _Geometry:
    layout = get_layout(layout)
    if not isinstance(shape, Sequence) or len(shape) < 2 or not all(_is_count(n) for n in shape):
        raise ValueError(f"shape: a layout needs at least two axes, rows and columns; got {shape!r}")
    if axis not in (-1, -2, len(shape) - 1, len(shape) - 2):
        raise ValueError(f"axis: blocks must run along one of the last two axes of {tuple(shape)}, got {axis!r}")
    transposed = axis % len(shape) == len(shape) - 2
    across, along = (-1, -2) if transposed else (-2, -1)
    rows, columns, multiples = shape[across], shape[along], _multiples(pad_to)
    row_multiple = math.lcm(layout.tile[0], multiples[across])
    column_multiple = math.lcm(layout.tile[1], multiples[along])
    if groups is not None and (groups < 1 or len(shape) != 2):
        raise ValueError(f"offsets: groups need one matrix and at least two offsets; got shape {tuple(shape)}")
    # Room for the worst split into groups, so that the size is known without reading the offsets.
    spare = (row_multiple - 1) * (groups or 1) if rows else 0
    padded_rows = (rows + spare) // row_multiple * row_multiple
    padded_columns = (columns + column_multiple - 1) // column_multiple * column_multiple
    return _Geometry(layout, tuple(shape[:-2]), rows, columns, padded_rows, padded_columns, row_multiple, transposed)


def swizzled_shape(
    layout: str | Layout,
    shape: Sequence[int],
    *,
    axis: int = -1,
    pad_to: int | Sequence[int] = 1,
    groups: int | None = None,
) -> tuple[int, ...]:
    """The shape that `swizzle` gives plain bytes of this shape. `groups` is `len(offsets) - 1`."""
    return _geometry(layout, shape, axis, pad_to, groups).shape
