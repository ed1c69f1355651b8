"""A GEMM's operand as plain fields, and the arithmetic that a pair of them gets."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from mxgpu._arguments import ROW_FP8, as_plain
from mxgpu._layouts import FOLDED, PREPARED
from mxgpu._tensor import MXTensor
from mxref.formats import FORMATS

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "int8": torch.int8,
    "uint8": torch.uint8,
}
FP8 = ("e4m3", "e5m2")
INTEGERS = ("int8", "uint8")
_MATRICES = (MXTensor, torch.Tensor)
_KINDS = {dtype: kind for kind, dtype in DTYPES.items()}
_ACCUMULATIONS = {"float32": "float32", "fp32": "float32", "float16": "float16", "fp16": "float16", "fp8": "fp8"}


class Operand(NamedTuple):
    """`kind` is a format, `FOLDED` or a key of `DTYPES`. FP8 data is viewed as uint8, which every target accepts.

    `scales` multiply the elements, and `outer_scale` the sums: it is a tensor scale, or one scale for each row.
    """

    data: torch.Tensor
    scales: torch.Tensor | None
    outer_scale: torch.Tensor | None
    kind: str
    shape: Sequence[int]
    data_layout: str | None = None
    scale_layout: str | None = None

    @property
    def is_prepared(self) -> bool:
        return (self.data_layout, self.scale_layout) == PREPARED.get(self.kind)

    def in_layouts(self, data_layout: str | None = None, scale_layout: str | None = None) -> "Operand":
        if self.scales is None or (self.data_layout, self.scale_layout) == (data_layout, scale_layout):
            return self
        layouts = {"data_layout": self.data_layout, "scale_layout": self.scale_layout}
        mx = MXTensor(self.data, self.scales, self.kind, axis=-1, shape=self.shape, tensor_scale=None, **layouts)
        mx = mx.to_layout(data_layout, scale_layout)
        return self._replace(data=mx.data, scales=mx.scales, data_layout=data_layout, scale_layout=scale_layout)

    def rows(self, first: int, count: int) -> "Operand":
        """A run of a matrix's rows."""
        if count >= self.shape[0]:
            return self
        plain = self.in_layouts()
        data = plain.data[first : first + count]
        scales = None if plain.scales is None else plain.scales[first : first + count]
        outer = plain.outer_scale
        outer = outer[first : first + count] if outer is not None and self.kind == ROW_FP8 else outer
        return plain._replace(data=data, scales=scales, outer_scale=outer, shape=(len(data), self.shape[1]))


def as_operand(argument: str, value: torch.Tensor | MXTensor, axes: Sequence[str]) -> Operand:
    """`axes` names the axes that it must have."""
    if not isinstance(value, _MATRICES):
        raise TypeError(f"{argument}: expected a torch.Tensor or an MXTensor; got {type(value).__name__}")
    shape = value.shape
    if len(shape) != len(axes):
        raise ValueError(f"{argument}: expected shape ({', '.join(axes)}); got {tuple(shape)}")
    if isinstance(value, MXTensor):
        if value.axis != len(axes) - 1:
            raise ValueError(
                f"{argument}: expected blocks along K, the last axis; got axis {value.axis}. "
                "For a weight stored as (K, N), pass its `.mT`"
            )
        if value.format == ROW_FP8:
            return Operand(value.to_layout().data, None, value.scales.contiguous(), ROW_FP8, shape)
        if value.format not in FORMATS:
            known = ", ".join([*FORMATS, ROW_FP8])
            raise ValueError(f"{argument}: mxgpu has no GEMM for {value.format}; expected one of {known}")
        layouts = value.data_layout, value.scale_layout
        return Operand(value.data, value.scales, value.tensor_scale, value.format, shape, *layouts)
    kind = _KINDS.get(value.dtype)
    if kind is None:
        known = ", ".join([str(dtype) for dtype in _KINDS])
        raise TypeError(f"{argument}: expected an MXTensor or one of {known}; got {value.dtype}")
    value = as_plain(value)
    return Operand(value.view(torch.uint8) if kind in FP8 else value, None, None, kind, shape)


def folded(weight: torch.Tensor | MXTensor, operand: Operand) -> Operand:
    """The weight as the FP8 tensor core reads it, if it was prepared for that. Otherwise `operand`."""
    if not isinstance(weight, MXTensor) or weight._folding is None:
        return operand
    return Operand(weight.data, *weight._folding, FOLDED, weight.shape, *PREPARED[FOLDED])


def sums_of(accumulate: str | torch.dtype) -> str:
    if isinstance(accumulate, str) and accumulate in _ACCUMULATIONS:
        return _ACCUMULATIONS[accumulate]
    sums = _ACCUMULATIONS.get(str(accumulate).lower().removeprefix("torch."))
    if sums is None:
        raise ValueError(f"accumulate: expected 'float32', 'float16' or 'fp8'; got {accumulate!r}")
    return sums


def arithmetic_of(a: str, b: str, accumulate: str | torch.dtype) -> str:
    """What the tensor core is given: "bf16", "fp16", "tf32", "int8", "fp8", or "half" for fp16 with fp16 sums."""
    sums = sums_of(accumulate)
    if sums == "float16":
        if a != "fp16" or b != "fp16":
            raise ValueError(f"accumulate: 'float16' needs two float16 operands; got {a} and {b}")
        return "half"
    if sums == "fp8":
        if a == ROW_FP8 and b in ("mxfp4", FOLDED):
            return "fp8" if b == FOLDED else "bf16"
        if a not in FP8 or b not in FP8:
            raise ValueError(
                f"accumulate: 'fp8' needs two unscaled FP8 operands, or {ROW_FP8} and mxfp4; got {a} and {b}"
            )
        return "fp8"
    if a in INTEGERS or b in INTEGERS:
        if a not in INTEGERS or b not in INTEGERS:
            raise TypeError(f"b: expected integers on both sides or on neither; got {a} and {b}")
        return "int8"
    if a in ("fp16", *FP8) and b in ("fp16", *FP8):
        return "fp16"
    # tf32 is the one type that holds both float16's precision and the range of a scale.
    return "tf32" if "fp16" in (a, b) else "bf16"
