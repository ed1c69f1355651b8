"""Subjects for mxgpu's casts, which are allowed no dialect."""

import functools
from typing import Any

import torch

import conformance
import mxgpu
import mxref
from mxgpu._arguments import SPELLED

_subject = functools.partial(conformance.subject, library="mxcheck", exact=True)
ON_GPU = torch.cuda.is_available()
# The interpreter is slow, and the formats with short names already take every dtype through the same code.
FEW_DTYPES: dict[str, Any] = {} if ON_GPU else {"dtypes": "bfloat16"}


def in_words(format: str) -> str:
    return format.removesuffix(":tensor_scale").replace(":", "_")


def _quantize(
    x: torch.Tensor,
    tensor_scale: torch.Tensor | None = None,
    *,
    format: str,
    **options: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    mx = mxgpu.quantize(x, format, tensor_scale=tensor_scale, **options)
    return mx.data, mx.scales


def _quantize_first_axis(
    x: torch.Tensor, tensor_scale: torch.Tensor | None = None, *, format: str
) -> tuple[torch.Tensor, torch.Tensor]:
    mx = mxgpu.quantize(x.mT.contiguous(), format, 0, tensor_scale=tensor_scale).mT
    return mx.data, mx.scales


def _dequantize(
    data: torch.Tensor,
    scales: torch.Tensor,
    dtype: torch.dtype,
    *,
    format: str,
    tensor_scale: torch.Tensor | None = None,
    first_axis: bool = False,
) -> torch.Tensor:
    mx = mxgpu.MXTensor(data, scales, format, tensor_scale=tensor_scale)
    return mxgpu.dequantize(mx.mT.contiguous(), dtype).mT if first_axis else mxgpu.dequantize(mx, dtype)


for _name, _format in mxref.FORMATS.items():
    _rule = None if _format.has_tensor_scale else "floor"
    _length = 8 // _format.element.bits
    _quantizes = functools.partial(_subject, "quantize", _name, k_multiple=_length, scale_rule=_rule)
    _dequantizes = functools.partial(_subject, "dequantize", _name, k_multiple=_length)
    _quantizes(name=f"quantize_{_name}")(functools.partial(_quantize, format=_name))
    _dequantizes(name=f"dequantize_{_name}")(functools.partial(_dequantize, format=_name))
    if _name in ("mxfp4", "mxfp8_e4m3", "nvfp4"):
        _quantizes(name=f"quantize_{_name}_first_axis", strided=False)(
            functools.partial(_quantize_first_axis, format=_name)
        )
        _dequantizes(name=f"dequantize_{_name}_first_axis", strided=False)(
            functools.partial(_dequantize, format=_name, first_axis=True)
        )

# The interpreter runs the same code for a kind of block under either scale, so there one of the two will do.
_SAMPLE = ("e4m3:1x128:float32", "e4m3:128x128:e8m0", "e4m3:row:float32", "e4m3:tensor:float32", SPELLED[-1])
for _name in SPELLED if ON_GPU else _SAMPLE:
    _length = 8 // mxref.get_format(_name).element.bits
    for _verb, _function in (("quantize", _quantize), ("dequantize", _dequantize)):
        _subject(_verb, _name, name=f"{_verb}_{in_words(_name)}", k_multiple=_length, **FEW_DTYPES)(
            functools.partial(_function, format=_name)
        )

for _order in mxref.NVFP4_ORDERS[1:]:
    _keywords = {"exact": False, "nvfp4_order": _order, "strided": False, **FEW_DTYPES}
    _subject("quantize", "nvfp4", name=f"quantize_nvfp4_{_order}", **_keywords)(
        functools.partial(_quantize, format="nvfp4", nvfp4_order=_order)
    )

for _name, _rule in (("mxfp4", "even"), ("mxfp4", "round_up"), ("mxfp4", "ceil"), ("mxfp8_e4m3", "round_up")):
    _subject("quantize", _name, name=f"quantize_{_name}_{_rule}", scale_rule=_rule, strided=False)(
        functools.partial(_quantize, format=_name, scale_rule=_rule)
    )

for _name, _layout in (("mxfp8_e4m3", "blackwell_scale"), ("mxfp4", "hopper_scale_w4")):
    _subject("quantize", _name, name=f"quantize_{_name}_{_layout}", scale_layout=_layout, strided=False)(
        functools.partial(_quantize, format=_name, scale_layout=_layout)
    )


@_subject("quantize", "nvfp4", tensor_scale="returned", strided=False)
def quantize_nvfp4_own_tensor_scale(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    mx = mxgpu.quantize(x, "nvfp4")
    return mx.data, mx.scales, mx.tensor_scale
