"""One input to a subject, and how it becomes a call. Plain data: nothing here needs torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from conformance._core.variants import Variant

Array: TypeAlias = NDArray[Any]

# What a subject returned, one array per tensor; a lone tensor is a tuple of one. Each keeps its shape and dtype, with
# bfloat16 and the FP8 types as ml_dtypes has them, and one-byte types that NumPy lacks (packed FP4) as uint8.
Outputs: TypeAlias = tuple[Array, ...]

# The ways an operand can lie in memory, other than contiguous. The subject sees the same values under each.
VIEWS: Mapping[str, str] = {
    "row_stride": "has a gap after each row",
    "transposed": "is column-major",
    "column_stride": "has a gap after each element",
    "misaligned": "starts one element past an aligned address",
    "far": "has rows more than 2^31 elements past its start",
}
# Any subject may get this one, on a GPU. It returns many copies of the result, and the worst of them is judged.
HUGE = "huge"
ALL_VIEWS: Mapping[str, str] = {**VIEWS, HUGE: "has its rows repeated until a tensor has more than 2^31 elements"}


@dataclass(frozen=True, eq=False)
class Case:
    """Named arrays and a few JSON parameters. The operation chooses the names; saved cases store exactly this.

    `views` maps an operand's name to a key of `VIEWS`. The engine adds views itself.
    `label` says where the case came from, as in "every tie".
    """

    arrays: Mapping[str, Array]
    params: Mapping[str, Any] = field(default_factory=dict)
    views: Mapping[str, str] = field(default_factory=dict)
    label: str = ""

    def with_arrays(self, **arrays: Array) -> "Case":
        return replace(self, arrays={**self.arrays, **arrays})

    def with_views(self, views: Mapping[str, str]) -> "Case":
        return replace(self, views=dict(views))

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays.values())


@dataclass(frozen=True, eq=False)
class Operand:
    """An argument that reaches the subject as a torch tensor of the array's dtype and shape, between guard zones.

    `viewable` is false where strides make no sense: swizzled bytes, offsets, a tensor scale.
    """

    name: str
    array: Array
    viewable: bool = True
    # An output may be written into it.
    writable: bool = False


@dataclass(frozen=True)
class DType:
    """An argument that reaches the subject as `getattr(torch, name)`."""

    name: str


Argument: TypeAlias = Operand | DType | int | float | str | None


@dataclass(frozen=True, eq=False)
class Call:
    """The arguments of one call of a subject. `launch` names a function of the worker's `launches` to make it."""

    args: tuple[Argument, ...]
    kwargs: Mapping[str, Argument] = field(default_factory=dict)
    launch: str | None = None
    variant: Variant = field(default_factory=Variant)
    # For the worker's `in_copies`, if an operand is huge.
    growth: Mapping[int | str, int | None] = field(default_factory=dict)

    @property
    def operands(self) -> list[Operand]:
        return [value for value in (*self.args, *self.kwargs.values()) if isinstance(value, Operand)]


class Poison(NamedTuple):
    """The byte that surrounds the operands, and the byte that fresh allocations hold."""

    guard: int
    fill: int


# 0xFF is NaN in every type that has one. A maximum can drop NaN, so the other byte is huge and finite in all of them.
NAN_POISON = Poison(0xFF, 0xFF)
HUGE_POISON = Poison(0x7B, 0x7B)
# For a sanitizer, which guard zones would blind: every tensor is an allocation of exactly its own size.
NO_POISON = Poison(-1, -1)


def bits_of(array: Array) -> Array:
    """The same memory as unsigned integers."""
    return array.view(np.dtype(f"u{array.dtype.itemsize}"))


def same_bits(first: Outputs, second: Outputs) -> bool:
    return len(first) == len(second) and all(
        a.dtype == b.dtype and a.shape == b.shape and a.tobytes() == b.tobytes()
        for a, b in zip(first, second, strict=True)
    )
