"""`MXTensor`: packed elements, their scales, and how both are laid out."""

import math
from collections.abc import Sequence

import torch

from mxgpu._arguments import (
    as_axis,
    as_bytes,
    as_format,
    as_layout,
    as_scale_layout,
    as_scales,
    as_tensor_scale,
    check_device,
)
from mxgpu._folding import Folding
from mxgpu._launch import ceil_div
from mxgpu._layouts import find_layout
from mxgpu._swizzle import swizzle, unswizzle
from mxref.formats import FORMATS, Format
from mxref.layouts import get_layout, swizzled_shape


def resized(shape: Sequence[int], axis: int, length: int) -> tuple[int, ...]:
    return (*shape[:axis], length, *shape[axis + 1 :])


def elements_per_byte(format: Format) -> int:
    return 8 // format.element.bits


def plain_shapes(format: Format, shape: Sequence[int], axis: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The shapes of the data and of the scales."""
    data, scales = list(shape), list(shape)
    data[axis] = ceil_div(data[axis], elements_per_byte(format))
    if format.name not in FORMATS:
        return tuple(data), format.scales_shape(shape, axis)
    scales[axis] = ceil_div(scales[axis], format.block_size)
    return tuple(data), tuple(scales)


class MXTensor:
    """Block-scaled numbers on a device. It wraps the given bytes and copies nothing.

    `data` holds two 4-bit codes a byte along `axis`, the even index in the low nibble, and other codes one a byte.
    `shape` counts elements; it is needed for an odd length of 4-bit codes and for swizzled data.
    `quantize` sets `tensor_divisor` in the order of compressed-tensors. Kernels read only its inverse, `tensor_scale`.
    """

    tensor_divisor: torch.Tensor | None = None
    _folding: Folding | None = None

    def __init__(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        format: str,
        *,
        axis: int = -1,
        shape: Sequence[int] | None = None,
        tensor_scale: float | torch.Tensor | None = None,
        data_layout: str | None = None,
        scale_layout: str | None = None,
    ) -> None:
        description = as_format(format)
        data, scales = as_bytes("data", data), as_scales(scales, description)
        check_device("scales", scales, "data", data.device)
        self.format = description.name
        self.data_layout = as_layout("data_layout", data_layout, description.element.name)
        self.scale_layout = as_scale_layout(scale_layout, description)
        self.axis = as_axis(axis, data.shape if shape is None else shape, "data")
        if shape is None:
            if data_layout is not None:
                raise ValueError("shape: expected the shape in elements, which swizzled data does not show")
            shape = resized(data.shape, self.axis, data.shape[self.axis] * elements_per_byte(description))
        self.shape = tuple(shape)
        data_shape, scales_shape = plain_shapes(description, self.shape, self.axis)
        self.data = self._fitted("data", data, data_shape, self.data_layout)
        self.scales = self._fitted("scales", scales, scales_shape, self.scale_layout)
        if tensor_scale is None and description.has_tensor_scale:
            tensor_scale = 1.0
        self.tensor_scale = as_tensor_scale(tensor_scale, description, self.shape, self.axis, data.device)

    @staticmethod
    def _unchecked(
        data: torch.Tensor, scales: torch.Tensor, format: str, axis: int, shape: Sequence[int],
        tensor_scale: torch.Tensor | None, scale_layout: str | None,
    ) -> "MXTensor":  # fmt: skip
        """For what `quantize` has just made, where the checks would cost as much as the launch."""
        mx = object.__new__(MXTensor)
        mx.data, mx.scales, mx.tensor_scale = data, scales, tensor_scale
        mx.format, mx.axis, mx.shape, mx.data_layout, mx.scale_layout = format, axis, tuple(shape), None, scale_layout
        return mx

    def _fitted(self, argument: str, found: torch.Tensor, plain: tuple[int, ...], layout: str | None) -> torch.Tensor:
        expected = plain if layout is None else swizzled_shape(find_layout(layout), plain, axis=self.axis)
        if found.shape == expected:
            return found
        folded = found.ndim == 1 or len(expected) < len(plain)
        if layout is not None and folded and found.numel() == math.prod(expected):
            return found.reshape(expected)
        raise ValueError(
            f"{argument}: expected shape {expected} for {self.format} elements of shape {self.shape} with blocks along "
            f"axis {self.axis}{'' if layout is None else ' in ' + layout}; got {tuple(found.shape)}"
        )

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "MXTensor":
        """The same bytes with the last two axes swapped. Swizzled data stays in the hardware's order."""
        rank = len(self.shape)
        if rank < 2:
            raise ValueError(f"mT: expected at least two axes; got shape {self.shape}")
        flat = self.scale_layout is not None and get_layout(self.scale_layout).flat
        return MXTensor(
            self.data.mT,
            self.scales if flat else self.scales.mT,
            self.format,
            axis={rank - 1: rank - 2, rank - 2: rank - 1}.get(self.axis, self.axis),
            shape=(*self.shape[:-2], self.shape[-1], self.shape[-2]),
            tensor_scale=self.tensor_scale,
            data_layout=self.data_layout,
            scale_layout=self.scale_layout,
        )

    def contiguous(self) -> "MXTensor":
        data, scales = self.data.contiguous(), self.scales.contiguous()
        result = self._with(data, scales, self.tensor_scale, self.data_layout, self.scale_layout)
        result._folding = self._folding
        return result

    def to(self, device: torch.device | str | int) -> "MXTensor":
        tensor_scale = None if self.tensor_scale is None else self.tensor_scale.to(device)
        data, scales = self.data.to(device), self.scales.to(device)
        result = self._with(data, scales, tensor_scale, self.data_layout, self.scale_layout)
        if self._folding is not None:
            result._folding = Folding(self._folding.shifts.to(device), self._folding.row_scales.to(device))
        return result

    def to_layout(self, data_layout: str | None = None, scale_layout: str | None = None) -> "MXTensor":
        """The same numbers in these layouts. None is the plain layout."""
        if data_layout == self.data_layout and scale_layout == self.scale_layout:
            return self
        description = as_format(self.format)
        data_layout = as_layout("data_layout", data_layout, description.element.name)
        scale_layout = as_scale_layout(scale_layout, description)
        data_shape, scales_shape = plain_shapes(description, self.shape, self.axis)
        data = self._moved(self.data, data_shape, self.data_layout, data_layout)
        scales = self._moved(self.scales, scales_shape, self.scale_layout, scale_layout)
        return self._with(data, scales, self.tensor_scale, data_layout, scale_layout)

    def _moved(self, part: torch.Tensor, plain: tuple[int, ...], source: str | None, goal: str | None) -> torch.Tensor:
        if source == goal:
            return part
        if source is not None:
            part = unswizzle(part, source, plain, axis=self.axis)
        return part if goal is None else swizzle(part, goal, axis=self.axis)

    def _with(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        tensor_scale: torch.Tensor | None,
        data_layout: str | None,
        scale_layout: str | None,
    ) -> "MXTensor":
        return MXTensor(
            data,
            scales,
            self.format,
            axis=self.axis,
            shape=self.shape,
            tensor_scale=tensor_scale,
            data_layout=data_layout,
            scale_layout=scale_layout,
        )

    def __repr__(self) -> str:
        layouts = "".join(f", {layout}" for layout in (self.data_layout, self.scale_layout) if layout)
        return f"MXTensor({self.format}, shape={self.shape}, axis={self.axis}{layouts}, device={self.device})"
