"""Reads what a subject returned by its signature, or says how it is hooked up wrongly."""

import math
from collections.abc import Iterator

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.causes import Cause, cause
from conformance._core.kind import layout_bytes
from conformance._core.numbers import FLOATS
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor


class _MisfitError(Exception):
    def __init__(self, slug: str, summary: str) -> None:
        self.cause = cause(slug, summary)


def read_outputs(signature: Signature, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
    """A tensor for each output parameter, unpacked and in plain rows. Any outputs get an answer, never an error."""
    outputs = outputs[:-1] if signature.annotated_by else outputs
    names = [name for parameter in signature.outputs for name in _returned_names(parameter)]
    if len(outputs) != len(names):
        return _wrong_count(outputs, names)
    try:
        return _tensors(signature, case, outputs)
    except _MisfitError as misfit:
        if names[1:2] == [signature.outputs[0].scales_name] and _fits(
            signature, case, (outputs[1], outputs[0], *outputs[2:])
        ):
            return cause("outputs-swapped", "It returns (scales, data): swap them.")
        return misfit.cause


def annotation(outputs: Outputs) -> str:
    """The text that the worker's wrapper adds to the outputs of an annotated signature."""
    return outputs[-1].tobytes().decode()


def padding_causes(signature: Signature, case: Case, outputs: Outputs) -> Iterator[Cause]:
    """For outputs that can be read: what is wrong with the bytes that their layouts add."""
    sizes = signature.sizes(case)
    for parameter, parts in zip(signature.outputs, parts_of(signature, outputs), strict=True):
        shapes = parameter.kind.part_shapes(_shape(parameter, sizes)) if parameter.kind and parameter.dims else []
        for name, part, shape, layout in zip(parameter.part_names, parts, shapes, parameter.layouts, strict=False):
            if layout and not signature.any_padding and not _is_padded(layout_bytes(part, layout), layout, shape):
                right = f"what {layout.name} puts there" if layout.padding or layout.addend else "zero"
                yield cause("padding-nonzero", f"The padding of the swizzled {name} is not {right}.")


def _is_padded(part: Array, layout: mxref.Layout, shape: tuple[int, ...]) -> bool:
    padding = mxref.padding_mask(layout, shape).ravel()
    return bool((bits_of(part).ravel() == mxref.swizzle(np.zeros(shape, np.uint8), layout).ravel())[padding].all())


def parts_of(signature: Signature, outputs: Outputs) -> list[Outputs]:
    """The tensors that belong to each output parameter."""
    remaining = iter(outputs)
    return [tuple(next(remaining) for _ in _returned_names(parameter)) for parameter in signature.outputs]


def _returned_names(parameter: Parameter) -> list[str]:
    return [*parameter.part_names, "tensor scale"] if parameter.returns_tensor_scale else parameter.part_names


def _shape(parameter: Parameter, sizes: dict[str, int]) -> tuple[int, ...]:
    return tuple(sizes[name] for name in parameter.dims or ())


def _fits(signature: Signature, case: Case, outputs: Outputs) -> bool:
    try:
        _tensors(signature, case, outputs)
    except _MisfitError:
        return False
    return True


def _tensors(signature: Signature, case: Case, outputs: Outputs) -> list[Tensor]:
    sizes, tensors = signature.sizes(case), []
    for parameter, parts in zip(signature.outputs, parts_of(signature, outputs), strict=True):
        shape = _shape(parameter, sizes)
        if parameter.kind is None:
            tensors.append(_numbers(parameter, parts[0], shape, signature.dtype(case)))
        else:
            tensors.append(_codes(parameter, parts, shape, case))
    return tensors


def _numbers(parameter: Parameter, part: Array, shape: tuple[int, ...], asked_for: str | None) -> Tensor:
    if asked_for and parameter.takes_any_float and part.dtype.name != asked_for:
        hint = "Convert the result, or list only the dtypes that it makes in dtypes=."
        raise _MisfitError("wrong-dtype", f"It returns {part.dtype} when asked for {asked_for}. {hint}")
    if part.dtype.name not in parameter.dtypes:
        raise _MisfitError("wrong-dtype", f"It returns {part.dtype}, not one of {', '.join(parameter.dtypes)}.")
    if parameter.dims is not None and part.shape != shape:
        raise _wrong_shape(parameter.name, part.shape, shape)
    return Tensor.of_array(part)


def _codes(parameter: Parameter, parts: Outputs, shape: tuple[int, ...], case: Case) -> Tensor:
    kind, plain = parameter.kind, []
    assert kind is not None
    shapes = kind.part_shapes(shape if parameter.dims else parts[0].shape)
    named = zip(parameter.part_names, parts, shapes, kind.part_dtypes, parameter.layouts, strict=False)
    for name, returned, wanted, dtype, layout in named:
        part = layout_bytes(returned, layout)
        if dtype.itemsize > 1 and part.dtype != dtype:
            raise _MisfitError("wrong-dtype", f"It returns {name} as {part.dtype}, where {kind.name} has {dtype}.")
        if part.dtype.itemsize != dtype.itemsize:
            hint = "view or convert the codes, not their values, to uint8"
            summary = f"It returns {name} as {part.dtype}, where one byte each is expected: {hint}."
            raise _MisfitError("wrong-dtype", summary)
        if layout and part.size != math.prod(stored := mxref.swizzled_shape(layout, wanted)):
            raise _wrong_shape(f"{layout.name} {name}", part.shape, stored)
        if not layout and part.shape != wanted:
            raise _wrong_shape(name, part.shape, wanted, unpacked=shape if name == parameter.name else None)
        typed = part.view(dtype if dtype.itemsize > 1 else np.uint8)
        items = bits_of(mxref.unswizzle(typed.ravel(), layout, wanted) if layout else typed)
        if name == parameter.name and kind.is_packed:
            items = kind.unpack(items)[..., : shape[-1]]
        elif kind.element.name == "int4" and part.dtype == np.int8 and name != parameter.scales_name:
            # A signed byte extends the sign of its four bits.
            items = np.where(items >= 0xF8, items & 0x0F, items)
        plain.append(items)
    factor = case.arrays[parameter.given_tensor_scale] if parameter.given_tensor_scale else None
    if parameter.returns_tensor_scale:
        factor = _tensor_scale(parts[-1])
    return Tensor(kind, plain[0], plain[1] if kind.scaled else None, factor, plain[2] if kind.has_zero_point else None)


def _tensor_scale(part: Array) -> Array:
    if part.size != 1:
        raise _MisfitError("wrong-shape", f"It returns a tensor scale of shape {part.shape}, not one number.")
    if part.dtype not in FLOATS.values():
        raise _MisfitError("wrong-dtype", f"It returns the tensor scale as {part.dtype}, not float32.")
    return part.reshape(()).astype(np.float32)


def _wrong_count(outputs: Outputs, names: list[str]) -> Cause:
    wanted = f"one tensor, the {names[0]}," if len(names) == 1 else f"({', '.join(names)})"
    returned = "one tensor" if len(outputs) == 1 else f"{len(outputs)} tensors"
    summary = f"It returns {returned} where {wanted} is expected."
    if len(outputs) == 3 and len(names) == 2:
        summary += ' If the third is its own tensor scale, declare tensor_scale="returned".'
    return cause("wrong-count", summary)


def _wrong_shape(
    name: str, found: tuple[int, ...], wanted: tuple[int, ...], unpacked: tuple[int, ...] | None = None
) -> _MisfitError:
    summary = f"It returns {name} of shape {found}, where {wanted} is expected."
    if found == wanted[::-1]:
        summary += " That is the transpose."
    elif found == unpacked:
        summary += " Pack two codes into each byte."
    elif math.prod(found) == math.prod(wanted):
        summary += " The size is right: reshape it."
    elif name == "scales" and (layout := _layout_of_size(math.prod(found), wanted)):
        summary += f' If they are swizzled, declare it, as in scale_layout="{layout}".'
    return _MisfitError("wrong-shape", summary)


def _layout_of_size(size: int, shape: tuple[int, ...]) -> str | None:
    # Blackwell's is by far the commonest, so it is tried first.
    for name in dict.fromkeys(("blackwell_scale", *mxref.ALL_LAYOUTS)):
        if mxref.ALL_LAYOUTS[name].holds == "scales" and math.prod(mxref.swizzled_shape(name, shape)) == size:
            return name
    return None
