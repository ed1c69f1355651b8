"""What a file of vectors is for, and the words of one vector."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.keywords import one_of
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS
from conformance._core.subject import Subject, dtype_name
from conformance._subject import declare

OPERATIONS = ("encode", "decode", "quantize", "dequantize", "swizzle")
# The keywords that a file may carry. Each fixes the expected bits, and is enforced on the outputs.
CHOICES = ("scale_rule", "rounding", "saturate", "nvfp4_order", "finite")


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
        if op == "swizzle" and dtype not in (None, "uint8"):
            raise ValueError(f"dtype: a swizzle moves bytes, so it takes none; got {dtype!r}")
        subject = declare(op, [format], choices)
        if op == "dequantize" and "nvfp4_order" in choices:
            raise ValueError("nvfp4_order: dequantize vectors hold the exact product, so it is for quantize only")
        if "nvfp4_order" in subject.options:
            one_of("nvfp4_order", subject.options["nvfp4_order"], mxref.NVFP4_ORDERS)
        canonical = {**subject.options, **({"finite": True} if subject.finite else {})}
        return cls(
            op,
            subject.format_names[0],
            "uint8" if op == "swizzle" else dtype_name(dtype or "float32", "dtype"),
            canonical,
        )

    def subject(self, **keywords: Any) -> Subject:
        dtypes = {} if self.op == "swizzle" else {"dtypes": self.dtype}
        return declare(self.op, [self.format], {**self.choices, **dtypes, **keywords})

    @property
    def narrows(self) -> bool:
        return self.op in ("encode", "quantize")

    @cached_property
    def kind(self) -> Kind:
        return Kind.named(self.format)

    @property
    def plain_shape(self) -> tuple[int, int]:
        """A swizzle's input: a whole tile, and a part of one beyond each edge."""
        rows, columns = mxref.get_layout(self.format).tile
        return rows + 3, columns + 1

    @cached_property
    def fields(self) -> tuple[list[Field], list[Field]]:
        """The inputs and the outputs of one vector."""
        if self.op == "swizzle":
            swizzled = math.prod(mxref.swizzled_shape(self.format, self.plain_shape))
            return [Field("data", math.prod(self.plain_shape), 8)], [Field("swizzled", swizzled, 8)]
        kind, narrows = self.kind, self.narrows
        factor = [Field("tensor_scale", 1, 32)] if kind.has_tensor_scale else []
        values = [Field("x" if narrows else "values", kind.block, 8 * FLOATS[self.dtype].itemsize)]
        scale = [Field("scale", 1, 8)] if kind.scaled else []
        coded = [*scale, Field("codes", kind.block, kind.element.bits)]
        return (factor + values, coded) if narrows else (factor + coded, values)

    def words_of(self, case: Case) -> Array:
        """A case's inputs, a vector a row."""
        if self.op == "swizzle":
            return case.arrays["data"].reshape(1, -1).astype(np.uint32)
        main = bits_of(case.arrays["x" if self.narrows else "codes"]).reshape(-1, self.kind.block)
        before = [case.arrays[name] for name in ("tensor_scale", "scales") if name in case.arrays]
        columns = [np.broadcast_to(bits_of(array).reshape(-1, 1), (len(main), 1)) for array in before]
        return np.concatenate([*columns, main], axis=1, dtype=np.uint32)

    def case_of(self, inputs: Array) -> Case:
        """The case of vectors that share a tensor scale, or of one swizzle vector."""
        if self.op == "swizzle":
            return Case({"data": inputs.astype(np.uint8).reshape(self.plain_shape)})
        kind, main = self.kind, inputs[:, -self.kind.block :]
        factor = {"tensor_scale": inputs[:1, 0].view(np.float32).reshape(())} if kind.has_tensor_scale else {}
        if self.narrows:
            return Case({"x": self._floats(main), **factor})
        scales = {"scales": inputs[:, -kind.block - 1, None].astype(np.uint8)} if kind.format else {}
        return Case({"codes": main.astype(np.uint8), **scales, **factor}, {"dtype": self.dtype})

    def outputs_of(self, words: Array) -> Outputs:
        if self.op in ("swizzle", "encode"):
            return (words.astype(np.uint8),)
        if self.op == "quantize":
            return self.kind.pack(words[:, 1:].astype(np.uint8)), words[:, :1].astype(np.uint8)
        return (self._floats(words),)

    def expected(self, case: Case) -> Array:
        """The reference's outputs, a vector a row."""
        arrays, choices = case.arrays, {name: value for name, value in self.choices.items() if name != "finite"}
        factor = arrays.get("tensor_scale")
        if self.op == "swizzle":
            result = mxref.swizzle(arrays["data"], self.format).reshape(1, -1)
        elif self.op == "encode":
            result = mxref.encode(arrays["x"], self.format, **choices)
        elif self.op == "decode":
            result = mxref.round_to(mxref.decode(arrays["codes"], self.format), FLOATS[self.dtype])
        elif self.op == "quantize":
            mx = mxref.quantize(arrays["x"], self.format, tensor_scale=factor, **choices)
            result = np.concatenate([mx.scales, mx.codes], axis=1)
        else:
            mx = mxref.MXArray(arrays["codes"], arrays["scales"], self.format, tensor_scale=factor)
            result = mxref.dequantize(mx, FLOATS[self.dtype])
        return bits_of(result).astype(np.uint32)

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

    def _floats(self, words: Array) -> Array:
        dtype = FLOATS[self.dtype]
        return words.astype(f"u{dtype.itemsize}").view(dtype)
