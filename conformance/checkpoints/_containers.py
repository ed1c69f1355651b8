"""Opens a checkpoint: which arrays make up each quantized tensor, and which convention they follow."""

import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import mxref
from conformance._core.errors import InputError
from conformance.checkpoints._conventions import CONVENTIONS, MX, NAMES
from conformance.checkpoints._declarations import Declaration, Declarations
from conformance.checkpoints._files import read_files
from conformance.checkpoints._fitting import Parts, Reading, broken, factor_problems, parts_of, readings, stated_shape
from conformance.checkpoints._leftovers import leftovers
from conformance.checkpoints._scaled import Inline
from conformance.checkpoints._stored import Stored
from conformance.checkpoints._swizzling import look_swizzled
from conformance.checkpoints._tensor import Tensor

_GGUF_GROUPS = {"MXFP4": 32, "NVFP4": 64}
_DATA_DTYPES = {dtype for convention in CONVENTIONS for coding in convention.codings for dtype in coding.elements}
# Whose a tensor is, where its convention is shared and the config says.
_TITLES = {"modelopt": "ModelOpt", "quark": "Quark", "compressed-tensors": "compressed-tensors"}


class Checkpoint(dict[str, Tensor]):
    """`strays` are the files that the index omits, with their tensors. `left_out` are weight files that were not read.

    `method` names what changed the weights before they were rounded, if the checkpoint says.
    """

    strays: dict[str, list[str]]
    left_out: list[str]
    method: str | None


@dataclass
class _Choice:
    """The readings that the checkpoint allows, the likeliest first, and all that fit the header."""

    allowed: list[Reading]
    fitting: list[Reading]
    # Whether the scales are swizzled, if their shape alone settles that.
    swizzled: bool | None = None


def open_checkpoint(path: str | os.PathLike[str], *, convention: str | Sequence[str] = ()) -> Checkpoint:
    """The tensors, by name, of a safetensors or GGUF file, a folder of shards or its index. They stay in their files.

    A quantized tensor is one entry, named as it was before quantization. `convention` picks among those that share a
    header. An unreadable file raises `ValueError`.
    """
    if not os.fspath(path):
        raise InputError("the checkpoint's path is empty")
    picked = [name.strip().lower() for name in ([convention] if isinstance(convention, str) else convention)]
    if unknown := [name for name in picked if name not in NAMES]:
        raise InputError(f"convention: unknown name {unknown[0]!r}; expected one of {', '.join(NAMES)}")
    files = read_files(Path(path))
    arrays, declarations = files.arrays, Declarations(files.folder, files.arrays)
    choices = {
        array.name: choice
        for array in arrays.values()
        if array.dtype in _DATA_DTYPES and (choice := _choice(array, arrays, declarations.of(array), picked))
    }
    _settle_swizzling(list(choices.values()), arrays)
    found: list[tuple[Stored, Tensor]] = []
    taken: set[str] = set()
    for array in arrays.values():
        if array.name in choices:
            tensor, parts = _chosen(choices[array.name], declarations.of(array))
        elif array.dtype in _GGUF_GROUPS:
            tensor, parts = _inline(array, arrays)
        else:
            continue
        found.append((array, tensor))
        taken.update(part.name for part in parts if part)
    if unused := set(picked) - {tensor.convention for _, tensor in found}:
        raise InputError(f"convention: no tensor of {path} has the names and types of {min(unused)}")
    found += leftovers([array for array in arrays.values() if array.name not in taken], arrays, declarations)

    checkpoint = Checkpoint()
    checkpoint.strays = {stray.name: [] for stray in files.strays}
    checkpoint.left_out = [str(other.relative_to(files.folder)) for other in files.left_out]
    by_names = {"GPTQ", "AWQ"} & {tensor.container for _, tensor in found}
    if any(name.endswith(".pre_quant_scale") for name in arrays):
        by_names = {"AWQ"}
    checkpoint.method = declarations.whole.method or min(by_names, default=None)
    for array, tensor in found:
        # A file may keep the unquantized tensor beside the quantized one.
        if tensor.name in checkpoint or (tensor.name != array.name and tensor.name in arrays):
            tensor = replace(tensor, name=array.name)
        checkpoint[tensor.name] = tensor
        if array.path in files.strays:
            checkpoint.strays[array.path.name].append(tensor.name)
    return checkpoint


def _inline(data: Stored, arrays: Mapping[str, Stored]) -> tuple[Tensor, Sequence[Stored | None]]:
    kind, group = mxref.get_format(data.dtype), _GGUF_GROUPS[data.dtype]
    factor = arrays.get(data.name.removesuffix(".weight") + ".scale") if kind.has_tensor_scale else None
    if not data.shape or data.shape[-1] % group:
        problem: str | None = f"the shape {list(data.shape)} does not fit GGUF's blocks of {group}"
    else:
        problem = next(factor_problems(factor, data.shape), None) if factor else None
    common = data.name, data.shape, kind.name, data.dtype, "GGUF", data.size, problem
    return Inline(*common, kind, factor, "multiplier", data, group, convention="gguf"), [data, factor]


def _choice(data: Stored, arrays: Mapping[str, Stored], declared: Declaration, picked: Sequence[str]) -> _Choice | None:
    """The user's word counts first, then the checkpoint's, and then the shapes."""
    if declared.is_unreadable:
        return None
    named = list(parts_of(data, arrays))
    every = [reading for parts in named for reading in readings(parts, declared)]
    allowed = [reading for reading in every if reading.convention.name in picked]
    if not allowed:
        allowed = _if_any(every, lambda one: declared.writer in one.convention.writers)
        allowed = _if_any(allowed, lambda one: declared.swizzled in (None, one.convention.is_swizzled))
        allowed = _if_any(allowed, lambda one: f"_{declared.element}" in (one.tensor.format or ""))
    if fitting := _distinct(allowed):
        rivals = [one for one in allowed if one.tensor.format == fitting[0].tensor.format]
        is_settled = len(_swizzlings(rivals)) > len(_swizzlings(fitting))
        return _Choice(fitting, _distinct(every), fitting[0].convention.is_swizzled if is_settled else None)
    if declared.foreign or any(map(_has_other_width, named)):
        return None
    if _is_known(allowed):
        return _Choice([max(allowed, key=lambda one: sum(map(bool, one.arrays)))], [])
    faulty = next(filter(None, map(_without_scales, named)), None)
    return _Choice([faulty], []) if faulty else None


def _is_known(misfits: Sequence[Reading]) -> bool:
    """Bytes beside float scales may be anybody's integers, so it is no fault if they are not ModelOpt's."""
    return any(one.tensor.dtype != "U8" or not (one.tensor.format or "").startswith("int4") for one in misfits)


def _if_any(readings: list[Reading], holds: Callable[[Reading], bool]) -> list[Reading]:
    return [reading for reading in readings if holds(reading)] or readings


def _distinct(readings: Iterable[Reading]) -> list[Reading]:
    """Those that fit, but only the first of any that give the same values."""
    found: dict[object, Reading] = {}
    for reading in readings:
        tensor, way = reading.tensor, reading.convention
        if not tensor.problem:
            layouts = way.data_layout, way.scale_layout, way.zero_layout
            found.setdefault((tensor.format, tensor.shape, way.high_nibble_first, *map(id, layouts)), reading)
    return list(found.values())


def _has_other_width(parts: Parts) -> bool:
    """Whether words hold integers of a width that mxcheck does not read."""
    words, count = 0, 0
    if parts.data.dtype == "I32" and parts.shape and (stated := stated_shape(parts.shape)):
        words, count = math.prod(parts.data.shape[-1:]), stated[-1]
    elif parts.data.dtype == "I32" and parts.scales and parts.zero_points and "zero_points" in parts.convention.needs:
        words, count = math.prod(parts.zero_points.shape[-1:]), math.prod(parts.scales.shape[-1:])
    widths = [bits for bits in range(1, 9) if count and words == -(-count * bits // 32)]
    return bool(widths) and 4 not in widths and not (parts.shape and 8 in widths)


def _without_scales(parts: Parts) -> Reading | None:
    """Elements that their name or type gives away, whose scales are absent or of a type that no convention has."""
    data, scales, names = parts.data, parts.scales, parts.convention.names
    is_named = names.data not in ("", "weight")
    format = "nvfp4" if parts.has_factor else "mxfp4"
    missing = f"its block scales, {parts.stem}{names.scales}{' in a one-byte type' if scales else ''}, are missing"
    problem = None
    if scales and (parts.convention.blocked or (is_named and data.size == 16 * math.prod(scales.shape))):
        problem = f"the type of {scales} does not fit: expected U8" if data.dtype in ("U8", "F4") else None
    elif data.dtype in ("F4", "F6_E2M3", "F6_E3M2"):
        problem, format = missing, format if data.dtype == "F4" else f"mxfp6_{MX.elements[data.dtype]}"
    elif data.dtype == "U8" and (parts.has_factor or (is_named and scales is None)):
        problem = missing
    elif data.dtype == "I32" and is_named and scales is None and (parts.zero_points or parts.shape):
        problem, format = missing, "int4:row:float16"
    if problem is None:
        return None
    return Reading(broken(parts, format, data.shape, problem), parts.convention, (data, scales, parts.factor))


def _swizzlings(readings: Iterable[Reading]) -> set[bool]:
    return {reading.convention.is_swizzled for reading in readings}


def _settle_swizzling(choices: Sequence[_Choice], arrays: Mapping[str, Stored]) -> None:
    """Where a header leaves it open whether the scales are swizzled, other tensors may tell, or else the values."""
    open_choices = [one for one in choices if len(_swizzlings(one.allowed)) == 2]
    if len(shown := {one.swizzled for one in choices} - {None}) == 1:
        for choice in open_choices:
            choice.allowed = [one for one in choice.allowed if one.convention.is_swizzled in shown]
    is_swizzled = shown == {True} or (len(shown) != 1 and look_swizzled(map(_both_ways, open_choices)))
    # ModelOpt calibrates the inputs' scales, which ComfyUI does without.
    likelier = "modelopt" if any(name.endswith(".input_scale") for name in arrays) else "comfyui"
    for choice in choices:
        if (is_swizzled or choice.swizzled) and True in _swizzlings(choice.allowed):
            choice.allowed.sort(
                key=lambda one: (not one.convention.is_swizzled, likelier not in one.convention.writers)
            )


def _both_ways(choice: _Choice) -> list[Tensor]:
    return [next(one.tensor for one in choice.allowed if one.convention.is_swizzled == way) for way in (False, True)]


def _chosen(choice: _Choice, declared: Declaration) -> tuple[Tensor, Sequence[Stored | None]]:
    first, *others = choice.allowed
    tensor = first.tensor
    is_shared = len(first.convention.writers) > 1 and declared.writer in first.convention.writers
    container = _TITLES.get(declared.writer or "", tensor.container) if is_shared else tensor.container
    alternatives = tuple(
        dict.fromkeys(one.convention.name for one in others if one.convention.name != tensor.convention)
    )
    rivals = tuple(one.tensor for one in choice.fitting if one.convention.name != tensor.convention)
    return replace(tensor, container=container, alternatives=alternatives, _rivals=rivals), first.arrays
