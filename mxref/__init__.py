"""A bit-exact NumPy reference for microscaling formats."""

from mxref._swizzle import padding_mask, swizzle, unswizzle
from mxref.layouts import LAYOUTS, Layout, get_layout, swizzled_shape

__all__ = ["LAYOUTS", "Layout", "get_layout", "padding_mask", "swizzle", "swizzled_shape", "unswizzle"]
