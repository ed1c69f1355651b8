"""From prepared mxfp4 in shared memory to bfloat16 in the registers from which wgmma takes its left operand.

In `hopper_value_mma3`, one 32-bit word is one thread's share of a 16 × 16 fragment, and in `hopper_scale_w4` one word
holds the four scales that the thread needs for 64 elements of K. So no value moves between threads.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

CHUNK = gl.constexpr(64)  # elements of K decoded at a time

# A byte shifted into the exponent field is right but for 0, which must be 2^-127, and 255, where Inf·0 gives NaN.
_SCALE_PAIRS = gl.constexpr(
    "{ .reg .b32 zero, least, s; mov.b32 zero, 0; mov.b32 least, 0x00400040;"
    + "".join(
        f"prmt.b32 s, $2, 0, {selector}; shl.b32 s, s, 7; max.bf16x2 s, s, least; fma.rn.bf16x2 ${pair}, s, zero, s;"
        for pair, selector in enumerate(("0x4140", "0x4342"))
    )
    + "}"
)

# A shift and a mask leave two elements times 2^-126. The first product undoes that exactly, and the second rounds.
_ELEMENTS = gl.constexpr(
    """{
    .reg .b32 x<4>, s<2>, t, unbias;
    .reg .b16 upper, lower;
    mov.b32 unbias, 0x7E807E80;
    mov.b32 {upper, lower}, $9; mov.b32 s0, {upper, upper}; mov.b32 s1, {lower, lower};
    and.b32 x0, $8, 0x81C081C0;
    shl.b32 t, $8, 3; and.b32 x1, t, 0x81C081C0;
    shl.b32 t, $8, 6; and.b32 x2, t, 0x81C081C0;
    shl.b32 t, $8, 1; and.b32 x3, t, 0x80008000;
    shr.b32 t, $8, 3; lop3.b32 x3, t, 0x01800180, x3, 0xEA;
    shr.b32 t, $8, 7; lop3.b32 x3, t, 0x00400040, x3, 0xEA;
    """
    + "".join(
        f"mul.rn.bf16x2 t, x{i}, unbias; mul.rn.bf16x2 t, t, s{i % 2}; mov.b32 {{${2 * i}, ${2 * i + 1}}}, t;"
        for i in range(4)
    )
    + "}"
)


@gluon.jit
def _scale_pairs(tile: gl.shared_memory_descriptor, second_half: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    """For each row of a fragment's upper half and each of two blocks: its scale and that of the row 8 below."""
    layout: gl.constexpr = gl.DistributedLinearLayout(
        [[0, 8]], [[0, 0], [0, 0], [0, 1], [0, 2], [0, 4]], [[1, 0], [2, 0]], [], [4, 16]
    )
    words = tile.load(layout).reshape(4, 2, 8)
    if ROWS == 128:
        words = words.permute(1, 0, 2)
    else:
        first, second = gl.split(words.permute(0, 2, 1))
        words = gl.where(second_half, second, first)
    early, late = gl.inline_asm_elementwise(_SCALE_PAIRS, "=r,=r,r", [words], (gl.int32, gl.int32), True, 1)
    return gl.join(early, late).reshape(ROWS // 4, 2, 2)


@gluon.jit
def decode_chunk(
    data: gl.shared_memory_descriptor,
    scales: gl.shared_memory_descriptor,
    second_half: gl.tensor,
    ROWS: gl.constexpr,
    MMA: gl.constexpr,
) -> gl.tensor:
    """(ROWS, CHUNK) weights. A tile of scales covers 128 rows; with 64 ROWS, `second_half` says which are ours."""
    words = data.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])).reshape(ROWS // 4, 2, 4, 2, 2)
    shared_by: gl.constexpr = gl.SliceLayout(2, gl.SliceLayout(4, words.type.layout))
    pairs = gl.convert_layout(_scale_pairs(scales, second_half, ROWS), shared_by, assert_trivial=True)
    x = gl.inline_asm_elementwise(
        _ELEMENTS,
        "=h,=h,=h,=h,=h,=h,=h,=h,r,r",
        [words, pairs[:, :, None, :, None]],
        (gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16, gl.bfloat16),
        True,
        1,
    )
    left = gl.join(gl.join(x[0], x[1]), gl.join(x[2], x[3]))
    right = gl.join(gl.join(x[4], x[5]), gl.join(x[6], x[7]))
    # Axes: 16 rows, row, column pair, 16 columns, column, 8 rows, 8 columns.
    weights = gl.join(left, right).reshape(ROWS // 16, 8, 4, 4, 2, 2, 2).permute(0, 5, 1, 3, 6, 2, 4)
    return gl.convert_layout(weights.reshape(ROWS, CHUNK), gl.DotOperandLayout(0, MMA, 2), assert_trivial=True)
