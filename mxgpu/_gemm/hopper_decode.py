"""From prepared weights in shared memory to the registers from which wgmma takes its left operand.

In the prepared layouts a thread's share of each fragment is whole words, and one word holds its scales for two
blocks of a row and of the row 8 below. So no value moves between threads. A format's decoder is a piece of PTX that
turns one thread's words for a chunk of four fragments into sixteen registers, `$(4 * register + fragment)`.
"""

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from mxgpu._layouts import FOLDED

_TWO_TO_126 = "0x7E807E80"


def _e2m1_pairs() -> list[str]:
    """The words $16 to $19 as x0 to x15. A shift and a mask leave two elements times 2^-126."""
    lines = []
    for word in range(4):
        lines += [f"shl.b32 t, ${16 + word}, {3 * i}; and.b32 x{4 * i + word}, t, 0x81C081C0;" for i in range(3)]
        lines += [
            f"shl.b32 t, ${16 + word}, 1; and.b32 k, t, 0x80008000;",
            f"shr.b32 t, ${16 + word}, 3; lop3.b32 k, t, 0x01800180, k, 0xEA;",
            f"shr.b32 t, ${16 + word}, 7; lop3.b32 x{12 + word}, t, 0x00400040, k, 0xEA;",
        ]
    return lines


def _e4m3_pairs(word: str, first: str, second: str) -> list[str]:
    """Four e4m3 as two pairs of bfloat16. Hopper converts them only to float16."""
    lines = [f"mov.b32 {{first, second}}, {word};"]
    for half, pair in (("first", first), ("second", second)):
        lines += [
            f"cvt.rn.f16x2.e4m3x2 t, {half}; mov.b32 {{upper, lower}}, t;",
            f"cvt.f32.f16 t, upper; cvt.f32.f16 k, lower; prmt.b32 {pair}, t, k, 0x7632;",
        ]
    return lines


def _e8m0_pairs(word: str, bias: int) -> list[str]:
    """Four bytes, each plus `bias`, in the exponent fields of s0 and s1."""
    spread = (("s0", 0x4140), ("s1", 0x4342))
    return [f"prmt.b32 t, {word}, 0, {bytes_}; mad.lo.u32 {s}, t, 128, {bias * 0x800080};" for s, bytes_ in spread]


def _e8m0_ends() -> list[str]:
    """A byte in the exponent field is right but for 0, which must be 2^-127, and for 255, where Inf·0 makes NaN."""
    repairs = [f"max.bf16x2 {s}, {s}, k; fma.rn.bf16x2 {s}, {s}, t, {s};" for s in ("s0", "s1")]
    return ["mov.b32 k, 0x00400040; mov.b32 t, 0;", *repairs]


def _times_two_to_126() -> list[str]:
    return [f"mov.b32 k, {_TWO_TO_126};", *(f"mul.rn.bf16x2 x{i}, x{i}, k;" for i in range(16))]


def _scaled(fragments_per_block: int) -> list[str]:
    """The results: each x times its row's half of its block's s."""
    lines = []
    for i in range(16):
        half = "lower" if i // 4 % 2 else "upper"
        lines += [
            f"mov.b32 {{upper, lower}}, s{i % 4 // fragments_per_block}; mov.b32 t, {{{half}, {half}}};",
            f"mul.rn.bf16x2 ${i}, x{i}, t;",
        ]
    return lines


def _mxfp4() -> list[str]:
    """Below byte 128 the scale can undo the 2^-126 too, which saves a product."""
    return [
        *_e2m1_pairs(),
        *_e8m0_pairs("$20", 126),
        "and.b32 t, $20, 0x80808080; setp.ne.u32 large, t, 0; vote.sync.any.pred large, large, -1;",
        "@!large bra.uni SCALE;",
        *_times_two_to_126(),
        *_e8m0_pairs("$20", 0),
        *_e8m0_ends(),
        "SCALE:",
        *_scaled(2),
    ]


def _nvfp4() -> list[str]:
    scales = [*_e4m3_pairs("$20", "s0", "s1"), *_e4m3_pairs("$24", "s2", "s3")]
    return [*_e2m1_pairs(), *_times_two_to_126(), *scales, *_scaled(1)]


def _mxfp8() -> list[str]:
    lines = []
    for word in range(8):
        fragment, register = word // 2, word % 2 * 2
        lines += _e4m3_pairs(f"${16 + word}", f"x{4 * register + fragment}", f"x{4 * register + 4 + fragment}")
    return [*lines, *_e8m0_pairs("$24", 0), *_e8m0_ends(), *_scaled(2)]


def _folded() -> list[str]:
    """A block's shift moves a table of the eight e4m3 magnitudes, in s0 and s1, and the codes select from it."""
    lines = []
    for word in range(8):
        fragment, below, codes = word // 2, word % 2, f"${16 + word}"
        lines += [
            f"prmt.b32 t, ${24 + word // 4 * 4}, 0, {0x4440 + word % 4};",
            "mad.lo.u32 s0, t, 0x08080800, 0x14100800; mad.lo.u32 s1, t, 0x08080808, 0x24201C18;",
            f"and.b32 k, {codes}, 0x77777777; prmt.b32 t, s0, s1, k;",
            f"lop3.b32 ${4 * below + fragment}, {codes}, 0x80808080, t, 0xEA;",
            f"shr.b32 k, k, 16; prmt.b32 t, s0, s1, k; shl.b32 k, {codes}, 4;",
            f"lop3.b32 ${8 + 4 * below + fragment}, k, 0x80808080, t, 0xEA;",
        ]
    return lines


def decoder(kind: str) -> str:
    registers = ".reg .b32 x<16>, s<4>, t, k; .reg .b16 first, second, upper, lower; .reg .pred large;"
    lines = {"mxfp4": _mxfp4, "nvfp4": _nvfp4, "mxfp8_e4m3": _mxfp8, FOLDED: _folded}[kind]()
    return "{" + "\n".join([registers, *lines]) + "}"


@triton.constexpr_function
def _constraints(operands: int) -> str:
    return ",".join(["=&r"] * 16 + ["r"] * 4 * operands)


@gluon.jit
def _data_words(tile: gl.shared_memory_descriptor, INDEX: gl.constexpr) -> gl.tensor:
    """Four words for each thread and 64 rows."""
    words = tile.slice(INDEX * 32, 32, dim=1).load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))
    return words.reshape(tile.shape[0], 2, 16)


@gluon.jit
def _scale_word(tile: gl.shared_memory_descriptor, INDEX: gl.constexpr, data: gl.tensor) -> gl.tensor:
    """The word that goes with each thread's `data`. The tile's axes are the warp, the pair of blocks and the row."""
    halves: gl.constexpr = tile.shape[2] // 8
    lanes: gl.constexpr = [[0, 0, 0], [0, 0, 0], [0, 0, 1], [0, 0, 2], [0, 0, 4]]
    registers: gl.constexpr = [[0, 0, 8]] if halves == 2 else []
    layout: gl.constexpr = gl.DistributedLinearLayout(registers, lanes, [[1, 0, 0], [2, 0, 0]], [], [4, 1, 8 * halves])
    words = tile.slice(INDEX, 1, dim=1).load(layout).reshape(4, halves, 8).permute(1, 0, 2).reshape(16 * halves, 2)
    return gl.convert_layout(words, gl.SliceLayout(2, data.type.layout), assert_trivial=True)[:, :, None]


@gluon.jit
def _elements(words: gl.tensor, SHAPE: gl.constexpr) -> gl.tensor:
    """What each register holds, along one or two new axes. The compiler puts it together again, at no cost."""
    if SHAPE.folded:
        even = gl.join(words.to(gl.int8), (words >> 16).to(gl.int8))
        odd = gl.join((words >> 8).to(gl.int8), (words >> 24).to(gl.int8))
        return gl.join(even, odd).to(gl.float8e4nv, bitcast=True)
    else:
        types: gl.constexpr = (gl.bfloat16, gl.bfloat16)
        even, odd = gl.inline_asm_elementwise("mov.b32 {$0, $1}, $2;", "=h,=h,r", [words], types, True, 1)
        return gl.join(even, odd)


@gluon.jit
def decode_chunk(
    data: gl.shared_memory_descriptor, scales: gl.shared_memory_descriptor, INDEX: gl.constexpr, SHAPE: gl.constexpr
) -> gl.tensor:
    """(columns, chunk) weights."""
    data_loads: gl.constexpr = data.shape[1] // 32 // (SHAPE.block_k // SHAPE.chunk)
    scale_loads: gl.constexpr = scales.shape[1] // (SHAPE.block_k // SHAPE.chunk)
    words: gl.tuple = ()
    for load in gl.static_range(data_loads):
        words += (_data_words(data, INDEX * data_loads + load),)
    for load in gl.static_range(scale_loads):
        words += (_scale_word(scales, INDEX * scale_loads + load, words[0]),)
    types: gl.constexpr = (gl.int32, gl.int32, gl.int32, gl.int32)
    x = gl.inline_asm_elementwise(SHAPE.decoder, _constraints(len(words)), words, types, True, 4)
    x = [_elements(each, SHAPE) for each in x]
    # Axes: 16 rows, row, thread, fragment, element of a register, 8 rows, half of a fragment.
    weights = gl.join(gl.join(x[0], x[1]), gl.join(x[2], x[3])).reshape(
        SHAPE.columns // 16, 8, 4, 4, SHAPE.chunk // 32, 2, 2
    )
    return weights.permute(0, 5, 1, 3, 6, 2, 4).reshape(SHAPE.columns, SHAPE.chunk)
