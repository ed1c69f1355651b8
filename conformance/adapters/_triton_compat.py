"""Lets triton_kernels from 2026 import on Triton 3.6 and 3.7."""

import triton
import triton.language.target_info


def supply_newer_attributes() -> None:
    """Add the three names it expects of a newer Triton: one names an AMD chip, two place error messages."""
    if not hasattr(triton.language.target_info, "is_hip_gfx1250"):
        triton.language.target_info.is_hip_gfx1250 = triton.constexpr_function(_is_not_gfx1250)
    for name in ("def_file_line_number", "def_file_col_number"):
        if not hasattr(triton.JITFunction, name):
            setattr(triton.JITFunction, name, 1)


def _is_not_gfx1250() -> bool:
    return False
