"""Compile-time answers about elements and formats, for kernels that take them by name."""

import triton

from mxref import formats


@triton.constexpr_function
def element_fact(element: str, fact: str) -> int | float | str:
    answer: int | float | str = getattr(formats.get_element(element), fact)
    return answer


@triton.constexpr_function
def format_fact(format: str, fact: str) -> int | float | str:
    answer: int | float | str = getattr(formats.get_format(format), fact)
    return answer


@triton.constexpr_function
def element_of(format: str) -> str:
    return formats.get_format(format).element.name


@triton.constexpr_function
def carry_of(format: str, scale_rule: str | float) -> int:
    """What to add to a float32's bits so that its exponent steps up exactly where `scale_rule` doubles the scale."""
    return int((2 - formats.get_format(format).threshold(scale_rule)) * 2**23)
