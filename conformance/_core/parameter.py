"""One input or output of an operation: its type, its dimensions, and how a subject is given it."""

import math
from dataclasses import dataclass

import mxref
from conformance._core.case import Case, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import FLOATS
from conformance._core.tensor import Tensor


@dataclass(frozen=True)
class Parameter:
    """One input or output. A block-scaled one is two tensors to a subject, data and scales.

    Its zero points, if it has any, are a keyword argument of an input, and a third tensor of an output.
    """

    name: str
    # None for an output that may have any shape.
    dims: tuple[str, ...] | None
    # None for plain numbers in any of `dtypes`.
    kind: Kind | None = None
    dtypes: tuple[str, ...] = tuple(FLOATS)
    # What stands before "scales", "zero_points" and "tensor_scale" in their names.
    prefix: str = ""
    # The name of its codes in a case, if that differs.
    saved_as: str = ""
    # Of the data, the scales and the zero points.
    layouts: tuple[mxref.Layout | None, ...] = (None, None, None)
    # The tensor scale comes as its inverse; an output's tensor scale is returned, not given.
    divides: bool = False
    returns_tensor_scale: bool = False
    # In place of the tensor scale stands the largest magnitude that it is made from.
    from_amax: bool = False
    # It takes two arguments even without scales, and the second is then None.
    paired: bool = False
    # Its first dimension may be left out.
    batched: bool = False
    # Its entries are positions along this dimension.
    indexes: str = ""
    # It is passed as a Python float; as a keyword argument; and the subject may write to it.
    is_number: bool = False
    by_keyword: bool = False
    is_written: bool = False

    @property
    def takes_any_float(self) -> bool:
        """Whether it has whichever of the subject's `dtypes` a case is in."""
        return self.kind is None and len(self.dtypes) > 1

    @property
    def holds_integers(self) -> bool:
        return self.kind is not None and self.kind.element.is_integer and not self.kind.scaled

    @property
    def key(self) -> str:
        return self.saved_as or self.name

    @property
    def scales_name(self) -> str:
        return f"{self.prefix}scales"

    @property
    def part_names(self) -> list[str]:
        names = [self.name, self.scales_name, f"{self.prefix}zero_points"]
        return names[: len(self.kind.part_dtypes) if self.kind else 1]

    @property
    def zero_points_name(self) -> str | None:
        return self.part_names[2] if self.kind and self.kind.has_zero_point else None

    @property
    def given_tensor_scale(self) -> str | None:
        """The keyword by which the subject gets this tensor's tensor scale, if it does."""
        is_given = self.kind is not None and self.kind.has_tensor_scale and not self.returns_tensor_scale
        return f"{self.prefix}tensor_scale" if is_given else None

    @property
    def tile(self) -> tuple[int, int]:
        """The rows and the elements of a row that hold a tile of each of its layouts."""
        per_entry = (1 + self.kind.is_packed, self.kind.block) if self.kind else (1, 1)
        tiles = [(each.tile[0], each.tile[1] * n) for each, n in zip(self.layouts, per_entry, strict=False) if each]
        return max((tile[0] for tile in tiles), default=1), max((tile[1] for tile in tiles), default=1)

    @property
    def height(self) -> int:
        return self.kind.height if self.kind else 1

    @property
    def whole_rows(self) -> int:
        """A number of rows that no block, layout or common tile of a kernel cuts."""
        return math.lcm(256 if any(self.layouts) else 16, self.tile[0], self.height)

    def axis(self, dimension: str) -> int | None:
        """Counted from the end."""
        return self.dims.index(dimension) - len(self.dims) if self.dims and dimension in self.dims else None

    def tensor(self, case: Case) -> Tensor:
        array = case.arrays[self.key]
        if self.kind is None:
            return Tensor.of_array(array)
        scales = bits_of(case.arrays[self.scales_name]) if self.kind.scaled else None
        factor = case.arrays[self.given_tensor_scale] if self.given_tensor_scale else None
        zero_points = case.arrays[self.zero_points_name] if self.zero_points_name else None
        return Tensor(self.kind, bits_of(array), scales, factor, zero_points)
