"""From prepared mxfp4 in shared memory to bfloat16 in the registers from which wgmma takes its left operand.

In `hopper_value_mma3`, one 32-bit word is one thread's share of a 16 × 16 fragment, and in `hopper_scale_w4` one word
holds the four scales that the thread needs for 64 elements of K. So no value moves between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

CHUNK = gl.constexpr(64)  # elements of K decoded at a time


def _chunk_program() -> str:
    """Four words of elements, $16 to $19, and one of scales, $20, as sixteen pairs of bfloat16.

    A shift and a mask leave two elements times 2^-126. Below byte 128 the scale can undo that too, in one product.
    Otherwise a product of its own does, and the byte goes into the exponent field as it is. That is right but for 0,
    which must be 2^-127, and for 255, where Inf·0 makes NaN.
    """
    lines = [".reg .b32 x<16>, s<2>, t, k; .reg .b16 upper, lower; .reg .pred large;"]
    for word in range(4):
        lines += [f"shl.b32 t, ${16 + word}, {3 * i}; and.b32 x{4 * i + word}, t, 0x81C081C0;" for i in range(3)]
        lines += [
            f"shl.b32 t, ${16 + word}, 1; and.b32 k, t, 0x80008000;",
            f"shr.b32 t, ${16 + word}, 3; lop3.b32 k, t, 0x01800180, k, 0xEA;",
            f"shr.b32 t, ${16 + word}, 7; lop3.b32 x{12 + word}, t, 0x00400040, k, 0xEA;",
        ]
    lines += [
        "prmt.b32 t, $20, 0, 0x4140; mad.lo.u32 s0, t, 128, 0x3F003F00;",
        "prmt.b32 t, $20, 0, 0x4342; mad.lo.u32 s1, t, 128, 0x3F003F00;",
        "and.b32 t, $20, 0x80808080; setp.ne.u32 large, t, 0; vote.sync.any.pred large, large, -1;",
        "@!large bra.uni SCALE; mov.b32 k, 0x7E807E80;",
        *(f"mul.rn.bf16x2 x{i}, x{i}, k;" for i in range(16)),
        "mov.b32 k, 0x00400040; mov.b32 t, 0;",
        *(
            f"sub.u32 {s}, {s}, 0x3F003F00; max.bf16x2 {s}, {s}, k; fma.rn.bf16x2 {s}, {s}, t, {s};"
            for s in ("s0", "s1")
        ),
        "SCALE:",
    ]
    for i in range(16):
        half = "lower" if i // 4 % 2 else "upper"
        lines.append(
            f"mov.b32 {{upper, lower}}, s{i % 4 // 2}; mov.b32 t, {{{half}, {half}}}; mul.rn.bf16x2 ${i}, x{i}, t;"
        )
    return "{" + "\n".join(lines) + "}"


_CHUNK_PROGRAM = gl.constexpr(_chunk_program())
_CHUNK_CONSTRAINTS = gl.constexpr(",".join(["=r"] * 16 + ["r"] * 8))


@gluon.jit
def _scale_words(tile: gl.shared_memory_descriptor, second_half: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """For each row of a fragment's upper half: its scale and that of the row 8 below, for two blocks."""
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 8]], [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]], [[1, 0], [2, 0]], [], [4, 16]
    )
    words = tile.load(layout).reshape(4, 2, 8)
    if ROWS == 128:
        words = words.permute(1, 0, 2)
    else:
        first, second = gl.split(words.permute(0, 2, 1))
        words = gl.where(second_half, second, first)
    return words.reshape(ROWS // 4, 2)


@gluon.jit
def _halves(pairs: gl.tensor) -> gl.tensor:
    even, odd = gl.inline_asm_elementwise(
        "mov.b32 {$0, $1}, $2;", "=h,=h,r", [pairs], (gl.bfloat16, gl.bfloat16), True, 1
    )
    return gl.join(even, odd)


@gluon.jit
def decode_chunk(
    data: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    second_half: gl.tensor,
    ROWS: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """(ROWS, CHUNK) weights. A tile of scales covers 128 rows; with 64 ROWS, `second_half` says which are ours."""
    words = data.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])).reshape(ROWS // 4, 2, 16)
    shared_by: gl.constexpr = gl.SliceLayout(2, words.type.layout)
    scale = gl.convert_layout(_scale_words(scales, second_half, ROWS), shared_by, assert_trivial=True)
    x = gl.inline_asm_elementwise(
        _CHUNK_PROGRAM,
        _CHUNK_CONSTRAINTS,
        [words, scale[:, :, None]],
        (gl.int32, gl.int32, gl.int32, gl.int32),
        True,
        4,
    )
    left, right = gl.join(_halves(x[0]), _halves(x[1])), gl.join(_halves(x[2]), _halves(x[3]))
    # Axes: 16 rows, row, column pair, 16 columns, column, 8 rows, 8 columns.
    weights = gl.join(left, right).reshape(ROWS // 16, 8, 4, 4, 2, 2, 2).permute(0, 5, 1, 3, 6, 2, 4)
    return gl.convert_layout(weights.reshape(ROWS, CHUNK), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
