"""From prepared weights to the four registers from which wgmma takes a fragment: 64 rows by 32 bytes, once decoded.

In the prepared layouts a thread's share of each fragment is whole words, and one word holds its scales for two
blocks of a row and of the row 8 below. So no value moves between threads. A decoder writes the PTX for one of a chunk's
four fragments, from the thread's words of that chunk. ptxas finds the work that fragments have in common.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from mxgpu._layouts import FOLDED

TEMPORARIES = ".reg .b32 t, k, s, table; .reg .b16 half<2>;"


class Fragment(NamedTuple):
    """Its place in the chunk, and the names of registers. Of `results`, the odd ones are for the row 8 below."""

    place: int
    data: Sequence[str]
    scales: Sequence[str]
    results: Sequence[str]


Decoder = Callable[[Fragment], list[str]]


def _e2m1_pairs(fragment: Fragment) -> list[str]:
    """A shift and a mask leave two elements times 2^-126."""
    word, results = fragment.data[fragment.place], fragment.results
    return [
        *(f"shl.b32 t, {word}, {3 * i}; and.b32 {results[i]}, t, 0x81C081C0;" for i in range(3)),
        f"shl.b32 t, {word}, 1; and.b32 k, t, 0x80008000;",
        f"shr.b32 t, {word}, 3; lop3.b32 k, t, 0x01800180, k, 0xEA;",
        f"shr.b32 t, {word}, 7; lop3.b32 {results[3]}, t, 0x00400040, k, 0xEA;",
    ]


def _e4m3_pair(words: Sequence[str], index: int, result: str) -> str:
    """Two e4m3 as bfloat16. Hopper converts them only to float16."""
    return (
        f"mov.b32 {{half0, half1}}, {words[index // 2]}; cvt.rn.f16x2.e4m3x2 t, half{index % 2}; "
        f"mov.b32 {{half0, half1}}, t; cvt.f32.f16 t, half0; cvt.f32.f16 k, half1; prmt.b32 {result}, t, k, 0x7632;"
    )


def _e8m0_pair(fragment: Fragment, bias: int) -> str:
    """The two scale bytes, each plus `bias`, in the exponent fields of s."""
    spread = (0x4140, 0x4342)[fragment.place // 2]
    return f"prmt.b32 t, {fragment.scales[0]}, 0, {spread}; mad.lo.u32 s, t, 128, {bias * 0x800080};"


def _any_e8m0_pair(fragment: Fragment) -> str:
    """A byte in the exponent field is right but for 0, which must be 2^-127, and for 255, where Inf·0 makes NaN."""
    repairs = "mov.b32 k, 0x00400040; max.bf16x2 s, s, k; mov.b32 k, 0; fma.rn.bf16x2 s, s, k, s;"
    return f"{_e8m0_pair(fragment, 0)} {repairs}"


def _times_two_to_126(fragment: Fragment) -> list[str]:
    return ["mov.b32 k, 0x7E807E80;", *(f"mul.rn.bf16x2 {pair}, {pair}, k;" for pair in fragment.results)]


def _scaled(fragment: Fragment) -> list[str]:
    """Each pair times its row's half of s."""
    return [
        f"mov.b32 {{half0, half1}}, s; mov.b32 t, {{half{i % 2}, half{i % 2}}}; mul.rn.bf16x2 {pair}, {pair}, t;"
        for i, pair in enumerate(fragment.results)
    ]


def _mxfp4(fragment: Fragment) -> list[str]:
    return [*_e2m1_pairs(fragment), *_times_two_to_126(fragment), _any_e8m0_pair(fragment), *_scaled(fragment)]


def _mxfp4_under_small_scales(fragment: Fragment) -> list[str]:
    """The scale can undo the 2^-126 too, which saves a product."""
    return [*_e2m1_pairs(fragment), _e8m0_pair(fragment, 126), *_scaled(fragment)]


def _nvfp4(fragment: Fragment) -> list[str]:
    scales = _e4m3_pair(fragment.scales, fragment.place, "s")
    return [*_e2m1_pairs(fragment), *_times_two_to_126(fragment), scales, *_scaled(fragment)]


def _mxfp8(fragment: Fragment) -> list[str]:
    pairs = [_e4m3_pair(fragment.data, 4 * fragment.place + i, pair) for i, pair in enumerate(fragment.results)]
    return [*pairs, _any_e8m0_pair(fragment), *_scaled(fragment)]


def _folded(fragment: Fragment) -> list[str]:
    """A block's shift moves a table of the eight e4m3 magnitudes, in s and `table`, and the codes select from it."""
    lines = []
    for below in range(2):
        word = 2 * fragment.place + below
        codes, first, second = fragment.data[word], *fragment.results[below::2]
        lines += [
            f"prmt.b32 t, {fragment.scales[word // 4]}, 0, {0x4440 + word % 4};",
            "mad.lo.u32 s, t, 0x08080800, 0x14100800; mad.lo.u32 table, t, 0x08080808, 0x24201C18;",
            f"and.b32 k, {codes}, 0x77777777; prmt.b32 t, s, table, k;",
            f"lop3.b32 {first}, {codes}, 0x80808080, t, 0xEA;",
            f"shr.b32 k, k, 16; prmt.b32 t, s, table, k; shl.b32 k, {codes}, 4;",
            f"lop3.b32 {second}, k, 0x80808080, t, 0xEA;",
        ]
    return lines


DECODERS: dict[str, Decoder] = {"mxfp4": _mxfp4, "nvfp4": _nvfp4, "mxfp8_e4m3": _mxfp8, FOLDED: _folded}
# For a step in which every scale byte is below 128.
SHORTCUTS: dict[str, Decoder] = {"mxfp4": _mxfp4_under_small_scales}
