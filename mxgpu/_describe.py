"""Compile-time answers about elements and formats, for kernels that take them by name.

The imports are local because Triton refuses to compile against a global that is a plain function.
"""

import triton


@triton.constexpr_function
def element_fact(element: str, fact: str) -> int | float | str:
    from mxgpu._arguments import as_element

    answer: int | float | str = getattr(as_element(element), fact)
    return answer


@triton.constexpr_function
def format_fact(format: str, fact: str) -> int | float | str:
    from mxgpu._arguments import as_format

    answer: int | float | str = getattr(as_format(format), fact)
    return answer


@triton.constexpr_function
def scale_fact(format: str, fact: str) -> int | float | str:
    from mxgpu._arguments import as_format

    answer: int | float | str = getattr(as_format(format).scale, fact)
    return answer


@triton.constexpr_function
def element_of(format: str) -> str:
    from mxgpu._arguments import as_format

    return as_format(format).element.name


@triton.constexpr_function
def carry_of(format: str, scale_rule: str | float) -> int:
    """What to add to a float32's bits so that its exponent steps up exactly where `scale_rule` doubles the scale."""
    from mxgpu._arguments import as_format

    return int((2 - as_format(format).threshold(scale_rule)) * 2**23)
