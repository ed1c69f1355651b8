"""Checks that name the argument at fault and what was expected of it."""

import math
from collections.abc import Sequence

import torch

from mxgpu._layouts import find_layout
from mxref.formats import ELEMENTS, FORMATS, NVFP4_ORDERS, Element, Format, _look_up, _named, get_element, get_format

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ROW_FP8 = "e4m3:row:float32"
SPELLED = (
    *(f"e4m3:{block}:{scale}" for scale in ("float32", "e8m0") for block in ("1x128", "128x128", "row", "tensor")),
    "e2m1:16x16:e4m3:tensor_scale",
)
_FORMATS = {**FORMATS, **{name: get_format(name) for name in SPELLED}}


def check_dtype(argument: str, dtype: torch.dtype, allowed: Sequence[torch.dtype]) -> None:
    if dtype not in allowed:
        raise TypeError(f"{argument}: expected {' or '.join([str(each) for each in allowed])}; got {dtype!r}")


def check_tensor(argument: str, tensor: torch.Tensor) -> None:
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"{argument}: expected a torch.Tensor; got {type(tensor).__name__}")


def as_plain(tensor: torch.Tensor) -> torch.Tensor:
    """With its values in its memory, where a kernel reads them. A view such as `z.conj().imag` negates lazily."""
    return (tensor.detach() if tensor.requires_grad else tensor).resolve_neg()


def check_device(argument: str, tensor: torch.Tensor, other: str, device: torch.device) -> None:
    if tensor.device != device:
        raise ValueError(f"{argument}: expected the device of {other}, {device}; got {tensor.device}")


def check_writable(argument: str, tensor: torch.Tensor) -> None:
    if tensor.numel() and any(
        [size > 1 and step == 0 for size, step in zip(tensor.shape, tensor.stride(), strict=True)]
    ):
        raise ValueError(f"{argument}: expected memory of its own for each element; got strides {tensor.stride()}")
    if not torch.compiler.is_compiling() and tensor.is_neg():
        raise ValueError(f"{argument}: expected a plain tensor; got a lazily negated view")


def check_like(
    argument: str, tensor: torch.Tensor, shape: Sequence[int], dtypes: Sequence[torch.dtype], other: str,
    device: torch.device,
) -> None:  # fmt: skip
    """`device` is that of the argument named `other`."""
    check_tensor(argument, tensor)
    check_dtype(argument, tensor.dtype, dtypes)
    check_device(argument, tensor, other, device)
    if tensor.shape != tuple(shape):
        raise ValueError(f"{argument}: expected shape {tuple(shape)}; got {tuple(tensor.shape)}")


def as_axis(axis: int, shape: Sequence[int], argument: str) -> int:
    """`axis` counted from the front."""
    rank = len(shape)
    if rank == 0:
        raise ValueError(f"{argument}: expected at least one axis; got a scalar")
    if not isinstance(axis, int) or not -rank <= axis < rank:
        raise ValueError(f"axis: expected {-rank} to {rank - 1} for shape {tuple(shape)}; got {axis!r}")
    return axis % rank


def as_bytes(argument: str, tensor: torch.Tensor) -> torch.Tensor:
    check_tensor(argument, tensor)
    if tensor.dtype.itemsize != 1 or tensor.dtype == torch.bool:
        raise TypeError(f"{argument}: expected torch.uint8 or another one-byte dtype; got {tensor.dtype}")
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def as_format(format: str) -> Format:
    """The reference describes more formats than there are kernels for."""
    if isinstance(format, str) and format in _FORMATS:
        return _FORMATS[format]
    found = get_format(format)
    if _FORMATS.get(found.name) != found:
        raise ValueError(f"format: mxgpu has no kernels for {found.name}; expected one of {', '.join(_FORMATS)}")
    return found


def as_element(element: str) -> Element:
    found = get_element(element)
    if ELEMENTS.get(found.name) != found:
        raise ValueError(f"element: mxgpu has no codec for {found.name}; expected one of {', '.join(ELEMENTS)}")
    return found


def as_scales(scales: torch.Tensor, format: Format) -> torch.Tensor:
    if format.scale.bits == 8:
        return as_bytes("scales", scales)
    check_tensor("scales", scales)
    check_dtype("scales", scales.dtype, [torch.float32])
    return as_plain(scales)


def as_scale_layout(layout: str | None, format: Format) -> str | None:
    if layout is None:
        return None
    if format.name not in FORMATS:
        raise ValueError(f"scale_layout: expected None, because mxgpu has no layouts for the scales of {format.name}")
    return as_layout("scale_layout", layout, "scales")


def as_layout(argument: str, layout: str | None, holds: str) -> str | None:
    if layout is None:
        return None
    found = find_layout(layout)
    if not found.is_simple:
        raise ValueError(f"{argument}: mxgpu has no kernel for {found.name}")
    if found.holds != holds:
        raise ValueError(f"{argument}: expected a layout of {holds}; {found.name} holds {found.holds}")
    return found.name


def as_order(order: str) -> str:
    return order if order in NVFP4_ORDERS else _look_up(order, _named(NVFP4_ORDERS), "nvfp4_order")


def as_tensor_scale(
    scale: float | torch.Tensor | None, format: Format, shape: Sequence[int], axis: int, device: torch.device,
    argument: str = "tensor_scale",
) -> torch.Tensor | None:  # fmt: skip
    """One float32, or one for each matrix of a stack. A tensor's values go unchecked: reading them would wait."""
    if scale is None:
        return None
    if not format.has_tensor_scale:
        raise ValueError(f"{argument}: expected None, because {format.name} has no tensor scale")
    if not isinstance(scale, torch.Tensor):
        if not 2.0**-150 < float(scale) <= torch.finfo(torch.float32).max:
            raise ValueError(f"{argument}: expected a positive, finite float32; got {scale}")
        return torch.full((), float(scale), dtype=torch.float32, device=device)
    check_dtype(argument, scale.dtype, [torch.float32])
    check_device(argument, scale, "the data", device)
    scale = as_plain(scale)
    if scale.numel() == 1:
        return scale.reshape(())
    if axis < len(shape) - 2 or scale.numel() != math.prod(shape[:-2]):
        raise ValueError(
            f"{argument}: expected one value, or one for each matrix of {tuple(shape)}; got {tuple(scale.shape)}"
        )
    return scale.reshape(shape[:-2])
