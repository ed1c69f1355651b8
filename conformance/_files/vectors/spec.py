"""What a file of vectors is for, and the words of one vector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.keywords import one_of
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.subject import Subject, dtype_name
from conformance._core.tensor import Tensor
from conformance._operations import operation_of
from conformance._subject import declare

OPERATIONS = ("encode", "decode", "quantize", "dequantize", "swizzle")
# The keywords that a file may carry. Each fixes the expected bits, and is enforced on the outputs.
CHOICES = ("scale_rule", "rounding", "saturate", "nvfp4_order", "finite")

# The block that a vector holds where a scale is for a whole row or tensor.
_WHOLE_BLOCK = (2, 128)


class Field(NamedTuple):
    name: str
    size: int
    bits: int

    def __str__(self) -> str:
        return f"{self.name}[{self.size}]:{self.bits}"


def width(fields: Sequence[Field]) -> int:
    return sum(field.size for field in fields)


@dataclass(frozen=True)
class Spec:
    op: str
    format: str
    dtype: str
    choices: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, op: str, format: str, dtype: str | None, choices: Mapping[str, Any]) -> "Spec":
        """In canonical form. Raises ValueError or TypeError, naming the argument."""
        op = one_of("op", op, OPERATIONS)
        subject = declare(op, [format], choices)
        moves_bytes = op == "swizzle" and mxref.get_layout(format).item_bits
        if moves_bytes and dtype not in (None, "uint8"):
            raise ValueError(f"dtype: a swizzle moves bytes, so it takes none; got {dtype!r}")
        if op == "dequantize" and "nvfp4_order" in choices:
            raise ValueError("nvfp4_order: dequantize vectors hold the exact product, so it is for quantize only")
        if "nvfp4_order" in subject.options:
            one_of("nvfp4_order", subject.options["nvfp4_order"], mxref.NVFP4_ORDERS)
        canonical = {**subject.options, **({"finite": True} if subject.finite else {})}
        return cls(
            op,
            subject.format_names[0],
            "uint8" if moves_bytes else dtype_name(dtype or "float32", "dtype"),
            canonical,
        )

    def subject(self, **keywords: Any) -> Subject:
        """A matrix of it has a vector in each block, whatever the format's own blocks are."""
        fixed: dict[str, Any] = {} if self.dtype == "uint8" else {"dtypes": self.dtype}
        if self.op == "swizzle":
            return declare(self.op, [self.format], {**self.choices, **fixed, **keywords})
        described = self.kind.format or self.kind.element
        return declare(self.op, [described], {**self.choices, **fixed, "row_multiple": self.shape[0], **keywords})

    @cached_property
    def signature(self) -> Signature:
        return operation_of(self.subject()).signature

    @property
    def narrows(self) -> bool:
        return self.op in ("encode", "quantize")

    @cached_property
    def kind(self) -> Kind:
        kind = Kind.named(self.format)
        if kind.format is None:
            return kind
        rows, length = (own if own < mxref.WHOLE else n for own, n in zip(kind.block_shape, _WHOLE_BLOCK, strict=True))
        return Kind.of(replace(kind.format, block_rows=rows, block_size=length))

    @property
    def shape(self) -> tuple[int, int]:
        """Of one vector. A swizzle's is a whole tile, and a part of one beyond each edge."""
        if self.op == "swizzle":
            rows, columns = mxref.get_layout(self.format).tile
            return rows + 3, columns + 1
        return self.kind.height, self.kind.block

    @cached_property
    def fields(self) -> tuple[list[Field], list[Field]]:
        """The inputs and the outputs of one vector."""
        (given,), (result,) = self.signature.inputs, self.signature.outputs
        if self.op == "swizzle":
            layout, bits = mxref.get_layout(self.format), 8 * np.dtype(self.dtype).itemsize
            plain_bits = 4 if layout.item_bits == 4 and not layout.splits_bytes else bits
            swizzled = math.prod(mxref.swizzled_shape(layout, self.shape))
            return [Field("data", math.prod(self.shape), plain_bits)], [Field("swizzled", swizzled, bits)]
        factors = [Field(name, 1, 32) for name in self.signature.tensor_scale_names]
        return factors + self._fields(given), self._fields(result)

    def _fields(self, parameter: Parameter) -> list[Field]:
        kind, size = parameter.kind, math.prod(self.shape)
        if kind is None:
            return [Field(parameter.name, size, 8 * FLOATS[self.dtype].itemsize)]
        scale = [Field("scale", 1, kind.scale.bits)] if kind.scaled else []
        zero_point = [Field("zero_point", 1, kind.element.bits)] if kind.has_zero_point else []
        return [*scale, *zero_point, Field("codes", size, kind.element.bits)]

    def words_of(self, case: Case) -> Array:
        """A case's inputs, a vector a row."""
        words = self._words(self.signature.inputs[0].tensor(case))
        factors = (np.full(len(words), bits_of(case.arrays[name])) for name in self.signature.tensor_scale_names)
        return np.column_stack([*factors, words])

    def _words(self, tensor: Tensor) -> Array:
        height, length = self.shape
        blocks = tensor.codes.reshape(-1, height, tensor.k // length, length).swapaxes(1, 2)
        per_block = (part.ravel() for part in (tensor.scale_codes, tensor.zero_points) if part is not None)
        return np.column_stack([*per_block, blocks.reshape(-1, height * length)]).astype(np.uint32)

    def _tensor(self, parameter: Parameter, words: Array) -> Tensor:
        """The inverse of `_words`, with the vectors one below the other."""
        kind, size = parameter.kind or Kind.of_numbers(self.dtype), math.prod(self.shape)
        codes = words[:, -size:].reshape(-1, self.shape[1]).astype(f"u{kind.dtype.itemsize}")
        scales = words[:, :1].astype(kind.scale_code_dtype) if kind.scaled else None
        return Tensor(kind, codes, scales, None, words[:, 1:2].astype(np.uint8) if kind.has_zero_point else None)

    def case_of(self, inputs: Array) -> Case:
        """The case of vectors that share a tensor scale, or of one swizzle vector."""
        (given,), names = self.signature.inputs, self.signature.tensor_scale_names
        arrays = self._tensor(given, inputs[:, len(names) :]).to_arrays(given.key, given.prefix)
        arrays |= {name: inputs[:1, index].view(np.float32).reshape(()) for index, name in enumerate(names)}
        return Case(arrays, {"dtype": self.dtype} if self.signature.takes_dtype else {})

    def outputs_of(self, words: Array) -> Outputs:
        (result,) = self.signature.outputs
        if result.dims is None:
            return (words.astype(f"u{np.dtype(self.dtype).itemsize}").view(self.dtype),)
        return tuple(self._tensor(result, words).to_arguments(result.layouts))

    def expected(self, case: Case) -> Array:
        """The reference's outputs, a vector a row."""
        arrays, choices = case.arrays, {name: value for name, value in self.choices.items() if name != "finite"}
        if self.op == "swizzle":
            return bits_of(mxref.swizzle(arrays["data"], self.format)).reshape(1, -1).astype(np.uint32)
        if self.op == "encode":
            result = Tensor(self.kind, mxref.encode(arrays["x"], self.format, **choices))
        elif self.op == "quantize":
            assert self.kind.format is not None
            mx = mxref.quantize(arrays["x"], self.kind.format, tensor_scale=arrays.get("tensor_scale"), **choices)
            result = Tensor(self.kind, mx.codes, bits_of(mx.scales), None, mx.zero_points)
        else:
            given = self.signature.inputs[0].tensor(case).for_reference()
            if isinstance(given, mxref.MXArray):
                result = Tensor.of_array(mxref.dequantize(given, FLOATS[self.dtype]))
            else:
                result = Tensor.of_array(mxref.round_to(mxref.decode(given, self.format), FLOATS[self.dtype]))
        return self._words(result)

    def runs(self, inputs: Array) -> list[slice]:
        """The stretches of vectors that each make one case."""
        if self.op == "swizzle":
            starts = np.arange(len(inputs))
        else:
            changes = (inputs[1:, 0] != inputs[:-1, 0]) & self.kind.has_tensor_scale
            starts = np.flatnonzero(np.append(True, changes))
        return [
            slice(start, stop) for start, stop in zip(starts.tolist(), [*starts[1:].tolist(), len(inputs)], strict=True)
        ]
