"""Checks that name the argument at fault and what was expected of it."""

import math
from collections.abc import Mapping, Sequence

import torch

from mxgpu._layouts import find_layout
from mxref.formats import ELEMENTS, FORMATS, Element, Format, get_element, get_format

FLOATS = (torch.float32, torch.bfloat16, torch.float16)
ROW_FP8 = "e4m3:row:float32"
_FORMATS = {**FORMATS, ROW_FP8: get_format(ROW_FP8)}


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


def as_axis(axis: int, shape: Sequence[int], argument: str) -> int:
    """`axis` counted from the front."""
    if len(shape) == 0:
        raise ValueError(f"{argument}: expected at least one axis; got a scalar")
    if not isinstance(axis, int) or not -len(shape) <= axis < len(shape):
        raise ValueError(f"axis: expected {-len(shape)} to {len(shape) - 1} for shape {tuple(shape)}; got {axis!r}")
    return axis % len(shape)


def as_bytes(argument: str, tensor: torch.Tensor) -> torch.Tensor:
    check_tensor(argument, tensor)
    if tensor.dtype.itemsize != 1 or tensor.dtype == torch.bool:
        raise TypeError(f"{argument}: expected torch.uint8 or another one-byte dtype; got {tensor.dtype}")
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def as_format(format: str, served: Mapping[str, Format] = _FORMATS) -> Format:
    """The reference describes more formats than there are kernels for."""
    if isinstance(format, str) and format in served:
        return served[format]
    found = get_format(format)
    if served.get(found.name) != found:
        raise ValueError(f"format: mxgpu has no kernels for {found.name}; expected one of {', '.join(served)}")
    return found


def as_element(element: str) -> Element:
    found = get_element(element)
    if ELEMENTS.get(found.name) != found:
        raise ValueError(f"element: mxgpu has no codec for {found.name}; expected one of {', '.join(ELEMENTS)}")
    return found


def as_scales(scales: torch.Tensor, format: Format) -> torch.Tensor:
    if format.name != ROW_FP8:
        return as_bytes("scales", scales)
    check_tensor("scales", scales)
    check_dtype("scales", scales.dtype, [torch.float32])
    return as_plain(scales)


def as_scale_layout(layout: str | None, format: Format) -> str | None:
    if layout is not None and format.name == ROW_FP8:
        raise ValueError(f"scale_layout: expected None, because layouts move bytes and {ROW_FP8} has float32 scales")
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


def as_tensor_scale(
    scale: float | torch.Tensor | None, format: Format, shape: Sequence[int], axis: int, device: torch.device
) -> torch.Tensor | None:
    """One float32, or one for each matrix of a stack. A tensor's values go unchecked: reading them would wait."""
    if scale is None:
        return None
    if not format.has_tensor_scale:
        raise ValueError(f"tensor_scale: expected None, because {format.name} has no tensor scale")
    if not isinstance(scale, torch.Tensor):
        if not 2.0**-150 < float(scale) <= torch.finfo(torch.float32).max:
            raise ValueError(f"tensor_scale: expected a positive, finite float32; got {scale}")
        return torch.full((), float(scale), dtype=torch.float32, device=device)
    check_dtype("tensor_scale", scale.dtype, [torch.float32])
    check_device("tensor_scale", scale, "the data", device)
    scale = as_plain(scale)
    if scale.numel() == 1:
        return scale.reshape(())
    if axis < len(shape) - 2 or scale.numel() != math.prod(shape[:-2]):
        raise ValueError(
            f"tensor_scale: expected one value, or one for each matrix of {tuple(shape)}; got {tuple(scale.shape)}"
        )
    return scale.reshape(shape[:-2])
