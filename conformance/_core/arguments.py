"""Between a case and the `inputs` of `assert_conforms`: a subject's tensors in order, and then those by keyword."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

import mxref
from conformance._core.case import Array, Case, DType, Operand, Outputs
from conformance._core.errors import InputError
from conformance._core.kind import layout_bytes
from conformance._core.numbers import FLOATS
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature


def inputs_of(signature: Signature, case: Case) -> tuple[Any, ...]:
    call = signature.call(case)
    arguments = (*call.args, *(call.kwargs[name] for name in signature.keyword_tensors))
    return tuple(each.array if isinstance(each, Operand) else each for each in arguments if not isinstance(each, DType))


def case_of(signature: Signature, inputs: Sequence[Array | None], outputs: Outputs) -> tuple[Case, Outputs]:
    """The case that these inputs are, and its outputs. Further leading axes are folded into the rows of both."""
    named = _named(signature, inputs)
    outputs = _fold(signature, named, outputs)
    sizes = sizes_of(signature, named, outputs)
    arrays = {signature.offsets.name: named[signature.offsets.name]} if signature.offsets else {}
    for parameter in signature.inputs:
        arrays |= _plain(parameter, named, sizes, signature.offsets_of(parameter, named))
    for parameter in (*signature.inputs, *signature.outputs):
        if name := parameter.given_tensor_scale:
            # One tensor scale may stand for that of every group.
            factor, stack = named[name].astype(np.float32), [sizes.get(dim, 1) for dim in (parameter.dims or ())[:-2]]
            arrays[name] = np.full(stack, factor.reshape(())) if factor.size == 1 else factor
    params = {}
    if signature.takes_dtype:
        params["dtype"] = outputs[0].dtype.name if outputs and outputs[0].dtype.name in FLOATS else "float32"
    return Case(arrays, params), outputs


def input_names(signature: Signature) -> list[str]:
    names = []
    for parameter in (each for each in signature.inputs if not each.by_keyword):
        names += [parameter.name, parameter.scales_name] if parameter.paired else parameter.part_names[:2]
    names += [signature.offsets.name] if signature.offsets else []
    return names + signature.keyword_tensors


def _named(signature: Signature, inputs: Sequence[Array | None]) -> dict[str, Array]:
    names = input_names(signature)
    needless = {each.scales_name for each in signature.inputs if each.paired and len(each.part_names) == 1}
    if len(inputs) != len(names):
        raise TypeError(f"inputs: expected ({', '.join(names)}), got {len(inputs)}")
    named = {name: array for name, array in zip(names, inputs, strict=True) if array is not None}
    if missing := [name for name in names if name not in named and name not in needless]:
        raise TypeError(f"{missing[0]}: expected a tensor or an array, got None")
    for parameter in signature.inputs:
        if parameter.kind and parameter.kind.dtype == np.uint8:
            for name, dtype, layout in zip(
                parameter.part_names, parameter.kind.part_dtypes, parameter.layouts, strict=False
            ):
                if dtype == np.uint8:
                    named[name] = _bytes(layout_bytes(named[name], layout), name)
        elif parameter.is_number or (parameter.indexes and named[parameter.name].dtype.kind in "iu"):
            named[parameter.name] = named[parameter.name].astype(np.int32 if parameter.indexes else np.float32)
    return named


def _bytes(array: Array, name: str) -> Array:
    if array.dtype.itemsize != 1:
        raise TypeError(f"{name}: expected a one-byte dtype, got {array.dtype}")
    return array.view(np.uint8)


def _fold(signature: Signature, named: dict[str, Array], outputs: Outputs) -> Outputs:
    """Changes `named`. What does not have the first input's leading axes, as swizzled bytes do not, stays."""
    first = signature.inputs[0]
    kept = len(first.dims or ()) - 1
    shape = named[first.name].shape or (1,)
    leading = shape[:-kept]
    if kept < 1 or len(leading) == 1 or (not leading and (first.batched or first.layouts[0])):
        return outputs

    if len(leading) > 1 and first.kind and first.kind.block_shape[0] > 1:
        raise ValueError(f"{first.name}: expected one matrix, since a block of {first.kind.name} spans rows")

    def folded(array: Array) -> Array:
        own = array.shape or (1,)
        return array.reshape(math.prod(leading), *own[-kept:]) if own[:-kept] == leading else array

    alike = [each for each in signature.inputs if (each.dims or ())[:1] == (first.dims or ())[:1]]
    named |= {name: folded(named[name]) for each in alike for name in each.part_names}
    return tuple(map(folded, outputs))


def sizes_of(signature: Signature, named: dict[str, Array], outputs: Outputs) -> dict[str, int]:
    """From the inputs where they tell. Packed and swizzled data hide their true length, which the result may show."""
    sizes: dict[str, int] = {}
    result = signature.outputs[0]
    if result.kind is None and outputs and outputs[0].ndim == len(result.dims or ()):
        sizes.update(zip(result.dims or (), outputs[0].shape, strict=True))
    if signature.offsets:
        sizes[signature.offsets.into] = named[signature.offsets.name].size - 1
    for parameter in sorted(signature.inputs, key=_is_packed):
        shape, dims = list(named[parameter.name].shape), parameter.dims or ()
        if shape and not parameter.layouts[0]:
            if _is_packed(parameter):
                is_odd = sizes.get(dims[-1]) == 2 * shape[-1] - 1
                shape[-1] = 2 * shape[-1] - is_odd
            sizes.update(zip(reversed(dims), reversed(shape), strict=False))
    for parameter in (each for each in signature.inputs if each.layouts[0]):
        sizes = dict(zip((parameter.dims or ())[:-1], named[parameter.name].shape, strict=False)) | sizes
    if (last := (signature.inputs[0].dims or ())[-1]) not in sizes:
        sizes[last] = _length(signature, named, sizes)
    return sizes


def _is_packed(parameter: Parameter) -> bool:
    return parameter.kind is not None and parameter.kind.is_packed


def _length(signature: Signature, named: dict[str, Array], sizes: dict[str, int]) -> int:
    """The longest rows that fit every part, where all the data has a layout. Its padding is zero and adds nothing."""

    def fits(parameter: Parameter, length: int) -> bool:
        assert parameter.kind is not None and parameter.dims is not None
        shapes = parameter.kind.part_shapes((*(sizes.get(dim, 1) for dim in parameter.dims[:-1]), length))
        offsets = signature.offsets_of(parameter, named)
        groups = None if offsets is None else len(offsets) - 1
        return all(
            named[name].shape == shape
            or (layout and named[name].size == math.prod(mxref.swizzled_shape(layout, shape, groups=groups)))
            for name, shape, layout in zip(parameter.part_names, shapes, parameter.layouts, strict=False)
        )

    first = signature.inputs[0]
    most = named[first.name].size // max(sizes.get((first.dims or ())[0], 1), 1) * 2
    return next((k for k in range(most, 0, -2) if all(fits(each, k) for each in signature.inputs)), most)


def _plain(
    parameter: Parameter, named: dict[str, Array], sizes: dict[str, int], offsets: Array | None
) -> dict[str, Array]:
    """A part that has a layout is swizzled, unless it has the very shape of plain rows and the layout gives another."""
    kind, parts = parameter.kind, [named[name] for name in parameter.part_names]
    if kind is None or not (kind.scaled or parameter.layouts[0]):
        return {parameter.key: parts[0]}
    shape = tuple(sizes.get(dim, 1) for dim in parameter.dims or ())
    for index, (wanted, layout) in enumerate(zip(kind.part_shapes(shape), parameter.layouts, strict=False)):
        groups, part = None if offsets is None else len(offsets) - 1, parts[index]
        if layout and (part.shape != wanted or wanted == mxref.swizzled_shape(layout, wanted, groups=groups)):
            try:
                parts[index] = mxref.unswizzle(part.ravel(), layout, wanted, offsets=offsets).view(part.dtype)
            except ValueError:
                expected = f"shape {wanted}, or those bytes in the {layout.name} layout"
                name, found = parameter.part_names[index], parts[index].shape
                raise InputError(f"{name}: expected {expected}, got {found}") from None
    codes = kind.unpack(parts[0])
    has_spare_nibble = kind.is_packed and codes.shape[-1] == shape[-1] + 1
    per_block = dict(zip(parameter.part_names[1:], parts[1:], strict=True))
    return {parameter.key: codes[..., :-1] if has_spare_nibble else codes, **per_block}
