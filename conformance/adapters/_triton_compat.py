"""Importing triton_kernels, wherever it is installed and on a Triton older than it expects."""

import importlib.util
import sys

import triton
import triton.language.target_info

from conformance.adapters._finding import triton_kernels_home


def import_triton_kernels() -> None:
    """Make `import triton_kernels` give OpenAI's package. vLLM's copy is loaded without importing vLLM."""
    _supply_newer_attributes()
    home = triton_kernels_home()
    if home is not None and "triton_kernels" not in sys.modules:
        spec = importlib.util.spec_from_file_location("triton_kernels", home / "__init__.py")
        assert spec is not None and spec.loader is not None
        sys.modules["triton_kernels"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["triton_kernels"])


def _supply_newer_attributes() -> None:
    """The 2026 interface wants three names that Triton 3.6 lacks: one names an AMD chip, two place error messages."""
    if not hasattr(triton.language.target_info, "is_hip_gfx1250"):
        triton.language.target_info.is_hip_gfx1250 = triton.constexpr_function(_is_not_gfx1250)
    for name in ("def_file_line_number", "def_file_col_number"):
        if not hasattr(triton.JITFunction, name):
            setattr(triton.JITFunction, name, 1)


def _is_not_gfx1250() -> bool:
    return False
