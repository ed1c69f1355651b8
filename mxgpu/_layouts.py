"""The layouts in which the Hopper GEMM reads weights. Those that no other library shares are described here."""

from mxref.layouts import Digit, Layout, get_layout

FOLDED = "folded mxfp4"  # see `_folding`

# In each value layout a warp's 16 rows are spread over four, and a thread's four words of a 16 × 32 tile are adjacent.
_BANDS, _THREAD = (Digit("r", 2, 4),), (Digit("r", 1, 2), Digit("c", 2, 4))
# A word holds two columns of a row, and of the row 8 below.
_E4M3_WORDS = (Digit("c", 8, 4), Digit("r", 8, 2), Digit("c", 1, 2))
# A word holds eight codes of one block. Their signs move to the top of each byte, and to the top of its low nibble.
_FOLDED_WORDS = (Digit("c", 16, 2), Digit("r", 8, 2), Digit("c", 8, 2), Digit("c", 1, 2))
_FOLDED_BITS = tuple(bit if bit % 4 < 3 else bit // 4 % 4 * 8 + 7 - bit // 16 * 4 for bit in range(32))
_OWN = {
    layout.name: layout
    for layout in (
        Layout("hopper_value_e4m3", "e4m3", _BANDS, _THREAD + _E4M3_WORDS),
        Layout("hopper_value_folded", "e2m1", _BANDS, _THREAD + _FOLDED_WORDS, _FOLDED_BITS),
    )
}

# For each kind of weights that the kernel decodes, the layouts of its data and of its scales.
PREPARED = {
    "mxfp4": ("hopper_value_mma3", "hopper_scale_w4"),
    "nvfp4": ("hopper_value_mma3", "hopper_scale_w4"),
    "mxfp8_e4m3": ("hopper_value_e4m3", "hopper_scale_w4"),
    FOLDED: ("hopper_value_folded", "hopper_scale_w4"),
}


def find_layout(layout: str | Layout) -> Layout:
    return _OWN[layout] if isinstance(layout, str) and layout in _OWN else get_layout(layout)
