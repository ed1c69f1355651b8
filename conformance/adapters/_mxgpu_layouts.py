"""Subjects for mxgpu's swizzles, and for kernels built from its public device functions."""

import functools
import itertools

import torch

import conformance
import mxgpu
import mxref
from conformance.adapters import _mxgpu_codecs
from conformance.adapters._mxgpu_hopper import hopper_dequantize, swizzled_on_host

_subject = functools.partial(conformance.subject, library="mxcheck")


def _swizzle_transposed(data: torch.Tensor, layout: mxref.Layout) -> torch.Tensor:
    swizzled = mxgpu.swizzle(data.mT.contiguous(), layout, axis=-2)
    return swizzled if layout.flat else swizzled.mT


def _unswizzle(data: torch.Tensor, layout: str) -> torch.Tensor:
    """A swizzle loses nothing, so between two of the reference's this is right only if `unswizzle` is."""
    return swizzled_on_host(mxgpu.unswizzle(swizzled_on_host(data, layout), layout, data.shape), layout)


for _name, _layout in mxref.LAYOUTS.items():
    _swizzles = functools.partial(_subject, "swizzle", _name, batched=True)
    _swizzles(name=f"swizzle_{_name}")(functools.partial(mxgpu.swizzle, layout=_layout))
    _swizzles(name=f"swizzle_{_name}_first_axis", strided=False)(functools.partial(_swizzle_transposed, layout=_layout))
    _swizzles(name=f"unswizzle_{_name}", strided=False)(functools.partial(_unswizzle, layout=_name))

for _mma, _warps, _axis in itertools.product((2, 3), (4, 8), (1, 0)):
    _name = f"hopper_dequantize_mma{_mma}_w{_warps}_axis{_axis}"
    _subject("dequantize", "mxfp4", name=_name, dtypes="bfloat16", strided=False, exact=True)(
        functools.partial(hopper_dequantize, mma=_mma, warps=_warps, axis=_axis)
    )

# These kernels do their own indexing, of contiguous tensors: what is under test is the arithmetic.
_codec = functools.partial(_subject, strided=False, exact=True)

for _name, _element in mxref.ELEMENTS.items():
    if _element.has_zero:
        _codec("encode", _name, name=f"codecs_encode_{_name}")(functools.partial(_mxgpu_codecs.encode, element=_name))
    _codec("decode", _name, name=f"codecs_decode_{_name}")(functools.partial(_mxgpu_codecs.decode, element=_name))

for _name in mxref.FORMATS:
    for _op, _function in (("quantize", _mxgpu_codecs.quantize), ("dequantize", _mxgpu_codecs.dequantize)):
        _codec(_op, _name, name=f"codecs_{_op}_{_name}")(functools.partial(_function, format=_name))
