"""Which arrays of a checkpoint make up a block-scaled tensor, going by their names, types and shapes."""

import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import mxref
from conformance._core.errors import InputError
from conformance.checkpoints._files import stored_arrays
from conformance.checkpoints._safetensors import torchao_name
from conformance.checkpoints._stored import Stored
from conformance.checkpoints._tensor import DTYPES, Inline, Plain, Split, Tensor

FLOAT_DTYPES = ("F64", "F32", "BF16", "F16")
_E8M0_DTYPES = ("U8", "F8_E8M0")
# Types that name their element, and whose shapes count elements.
_ELEMENT_DTYPES = {
    "F4": "mxfp4", "F6_E2M3": "mxfp6_e2m3", "F6_E3M2": "mxfp6_e3m2", "F8_E4M3": "mxfp8_e4m3", "F8_E5M2": "mxfp8_e5m2",
    "I8": "mxint8",
}  # fmt: skip
_GGUF_GROUPS = {"MXFP4": 32, "NVFP4": 64}


@dataclass(frozen=True)
class _Naming:
    """The endings of a tensor's arrays."""

    container: str
    data: str
    scales: str


_NAMINGS = (
    _Naming("gpt-oss", "_blocks", "_scales"),
    _Naming("gpt-oss", ".blocks", ".scales"),
    _Naming("compressed-tensors", "_packed", "_scale"),
    _Naming("torchao", "_qdata", "_scale"),
    _Naming("safetensors", "", "_scale"),
)
# ending of nvfp4's tensor scale: its container, and whether it divides
_FACTORS = {
    "_global_scale": ("compressed-tensors", True),
    "_scale_2": ("ModelOpt", False),
    "_per_tensor_scale": ("torchao", False),
}

Found = tuple[Tensor, list[Stored | None]]


def open_checkpoint(path: str | os.PathLike[str]) -> Mapping[str, Tensor]:
    """The tensors, by name, of a safetensors or GGUF file, a folder of shards or its index. Only headers are read.

    A block-scaled tensor is one entry, named as it was before quantization. An unreadable file raises `ValueError`.
    """
    if not os.fspath(path):
        raise InputError("the checkpoint's path is empty")
    arrays = stored_arrays(Path(path))
    tensors: dict[str, Tensor] = {}
    taken: set[str] = set()
    for array in arrays.values():
        if found := _inline(array, arrays) or _split(array, arrays):
            tensor, parts = found
            # A file may keep the unquantized tensor beside the quantized one.
            if tensor.name in tensors or (tensor.name != array.name and tensor.name in arrays):
                tensor = replace(tensor, name=array.name)
            tensors[tensor.name] = tensor
            taken.update(part.name for part in parts if part)
    for array in arrays.values():
        if array.name not in taken:
            tensors[array.name] = _lone(array, arrays)
    return tensors


def _inline(data: Stored, arrays: Mapping[str, Stored]) -> Found | None:
    if data.dtype not in _GGUF_GROUPS:
        return None
    format, group = data.dtype.lower(), _GGUF_GROUPS[data.dtype]
    factor = arrays.get(data.name.removesuffix(".weight") + ".scale") if format == "nvfp4" else None
    if not data.shape or data.shape[-1] % group:
        problem: str | None = f"the shape {list(data.shape)} does not fit GGUF's blocks of {group}"
    else:
        problem = _factor_problem(factor, data.shape)
    tensor = Inline(data.name, data.shape, format, data.dtype, "GGUF", data.size, problem, data, factor, False, group)
    return tensor, [data, factor]


def _split(data: Stored, arrays: Mapping[str, Stored]) -> Found | None:
    if data.dtype != "U8" and data.dtype not in _ELEMENT_DTYPES:
        return None
    naming = next(naming for naming in _NAMINGS if data.name.endswith(naming.data))
    stem = data.name.removesuffix(naming.data)
    name = torchao_name(data.name) if naming.container == "torchao" else stem
    scales = arrays.get(stem + naming.scales)
    if scales is None or not _are_block_scales(data, scales, naming):
        has_factor = any(stem + ending in arrays for ending in _FACTORS)
        is_packed = data.dtype == "U8" and (has_factor or bool(naming.data and scales is None))
        if not (is_packed or data.dtype in ("F4", "F6_E2M3", "F6_E3M2")):
            return None
        format = "nvfp4" if has_factor else _ELEMENT_DTYPES.get(data.dtype, "mxfp4")
        missing = f"its block scales, {stem + naming.scales} in a one-byte type, are missing"
        return Tensor(name, data.shape, format, data.dtype, naming.container, data.size, missing), [data]

    format, bits = _format(data, scales, naming)
    shape = _element_shape(data, bits, naming)
    swizzled = '"is_swizzled_scales":true' in data.note.replace(" ", "")
    container, factor, divides = naming.container, None, False
    problems = list(_misfits(data, scales, shape, format, bits, naming, swizzled))
    if format == "nvfp4":
        if ending := next((ending for ending in _FACTORS if stem + ending in arrays), None):
            factor, (container, divides) = arrays[stem + ending], _FACTORS[ending]
            problems += filter(None, [_factor_problem(factor, shape)])
        elif container != "torchao":
            problems.append(f"its tensor scale, {stem}_global_scale or {stem}_scale_2, is missing")
    size, problem = data.size + scales.size, problems[0] if problems else None
    tensor = Split(
        name, shape, format, data.dtype, container, size, problem, data, factor, divides, bits, scales, swizzled
    )
    return tensor, [data, scales, factor]


def _are_block_scales(data: Stored, scales: Stored, naming: _Naming) -> bool:
    """False for other schemes that use the same names: integer weights, and FP8 scaled by row or by 128 × 128 tile."""
    # These are MX whatever the scales' type, which is then a finding.
    if naming.container == "gpt-oss" or (
        data.dtype == "U8" and naming.data and data.size == 16 * math.prod(scales.shape)
    ):
        return True
    if scales.dtype == "F8_E4M3":
        return data.dtype in ("U8", "F4")
    tiled = len(data.shape) == 2 and min(data.shape) > 32 and scales.shape == tuple(-(-n // 128) for n in data.shape)
    return scales.dtype in _E8M0_DTYPES and not (tiled and data.dtype.startswith("F8"))


def _format(data: Stored, scales: Stored, naming: _Naming) -> tuple[str, int]:
    """The format, and the bits that an element takes in the file."""
    if scales.dtype == "F8_E4M3" and naming.container != "gpt-oss":
        return "nvfp4", 4
    if data.dtype in _ELEMENT_DTYPES:
        format = _ELEMENT_DTYPES[data.dtype]
        return format, mxref.get_format(format).element.bits
    for element in ("e2m3", "e3m2"):
        if f'"fp6_{element}"' in data.note:
            return f"mxfp6_{element}", 8
    # compressed-tensors tells its one FP6 format from FP4 only by the 24 bytes that a block takes.
    if naming.container == "compressed-tensors" and data.size and data.size == 24 * scales.size:
        return "mxfp6_e2m3", 6
    return "mxfp4", 4


def _element_shape(data: Stored, bits: int, naming: _Naming) -> tuple[int, ...]:
    axes = 2 if naming.container == "gpt-oss" else 1
    width = math.prod(data.shape[-axes:])
    return (*data.shape[:-axes], width * 8 // bits if data.dtype == "U8" else width)


def _misfits(
    data: Stored, scales: Stored, shape: tuple[int, ...], format: str, bits: int, naming: _Naming, swizzled: bool
) -> Iterator[str]:
    expected = mxref.get_format(format).scales_shape(shape)
    if naming.container == "gpt-oss":
        if len(data.shape) < 2 or data.shape[-1] * (8 // bits if data.dtype == "U8" else 1) != 32:
            yield f"the shape of {data} does not fit: its last axis must be one block of 32 elements"
    if format != "nvfp4" and scales.dtype not in _E8M0_DTYPES:
        yield f"the type of {scales} does not fit: expected U8"
    if not data.shape or shape[-1] * bits % 8:
        yield f"the shape of {data} does not fit: its rows must be whole bytes"
    if swizzled:
        if len(shape) != 2 or scales.size != math.prod(mxref.swizzled_shape("blackwell_scale", expected)):
            yield f"the shape of {scales} does not fit {list(expected)} scales in the blackwell_scale layout"
    elif scales.shape not in (expected, (*expected, 1)):
        yield f"the shape of {scales} does not fit {format} elements of shape {list(shape)}: expected {list(expected)}"


def _factor_problem(factor: Stored | None, shape: tuple[int, ...]) -> str | None:
    if factor is None:
        return None
    if factor.dtype not in FLOAT_DTYPES:
        return f"the type of {factor} does not fit: expected F32"
    if math.prod(factor.shape) not in (math.prod(shape[:axes]) for axes in range(len(shape))):
        return f"the shape of {factor} does not fit: expected one number, or one for each index of {list(shape[:-1])}"
    return None


def _lone(array: Stored, arrays: Mapping[str, Stored]) -> Tensor:
    """An array that is no part of a whole block-scaled tensor."""
    if array.dtype in _E8M0_DTYPES or array.dtype == "F8_E4M3":
        namings = [naming for naming in _NAMINGS if array.name.endswith(naming.scales)]
        wanted = [array.name.removesuffix(naming.scales) + naming.data for naming in namings]
        is_weights = array.name.endswith(("scales", "weight_scale")) and len(array.shape) > 1
        if wanted and is_weights and not any(name in arrays for name in wanted):
            format = "nvfp4" if array.dtype == "F8_E4M3" else "mxfp4"
            missing = f"the elements that these scales belong to, such as {wanted[0]}, are missing"
            return Tensor(array.name, array.shape, format, array.dtype, namings[0].container, array.size, missing)
    problem = None if array.dtype in DTYPES else f"mxcheck does not decode {array.dtype}"
    return Plain(array.name, array.shape, None, array.dtype, "plain", array.size, problem, array)
