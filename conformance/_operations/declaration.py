"""Reads a subject's formats and keywords for an operation. A keyword that nothing asks for is refused."""

import contextlib
import math
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

import mxref
from conformance._core.causes import RULES
from conformance._core.keywords import Check, Keywords, listed_sizes, named, positive, some_of
from conformance._core.kind import Kind, part_held
from conformance._core.operation import Operation, Stage
from conformance._core.signature import MOST_INPUT_SIZE, UNLIMITED, Dimension, Signature
from conformance._core.subject import Described, Subject

_COMMON_KEYWORDS = ("name", "device", "dtypes", "k_multiple", "strided", "finite", "library", "timeout", "variants")
_Described = TypeVar("_Described", mxref.Element, mxref.Format, mxref.Layout)


class Declaration:
    """`subject` is as the user wrote it, and `options` holds the canonical form of the keywords read so far."""

    def __init__(self, subject: Subject) -> None:
        self.subject = subject
        self.options: dict[str, Any] = {}
        self._formats: list[Described] = []
        self.keywords: list[str] = []
        self._k_multiple = 1
        self._sizes: Mapping[str, list[int]] = self.get("sizes", listed_sizes, {})

    # Formats

    def formats(self, count: int, wanted: str) -> tuple[Any, ...]:
        if len(self.subject.formats) != count:
            raise TypeError(f"formats: {self.subject.op} takes {wanted}; got {len(self.subject.formats)}")
        return self.subject.formats

    def element(self, given: Any) -> Kind:
        return Kind.of(self._note(mxref.get_element(given), mxref.ALL_ELEMENTS))

    def block_format(self, given: Any) -> Kind:
        return Kind.of(self._note(mxref.get_format(given), mxref.FORMATS))

    def operand(self, given: Any) -> Kind:
        if isinstance(given, mxref.Format) or (name := mxref.get_operand(given)) not in mxref.OPERANDS:
            return self.block_format(given)
        self._formats.append(name)
        return Kind.of_numbers(name)

    def layout(self, given: Any) -> mxref.Layout:
        return self._note(mxref.get_layout(given), mxref.ALL_LAYOUTS)

    def _note(self, described: _Described, built_in: Mapping[str, _Described]) -> _Described:
        self._formats.append(_portable(described, built_in))
        return described

    # Keywords

    def get(self, keyword: str, check: Check, default: Any = None) -> Any:
        self.keywords.append(keyword)
        given = self.subject.options.get(keyword)
        if given is not None and (value := check(keyword, given)) is not None:
            self.options[keyword] = value
        return self.options.get(keyword, default)

    def accept(self, keywords: Keywords) -> None:
        for keyword, check in keywords.items():
            self.get(keyword, check)

    def dimension(self, name: str, multiple: str, limit: str, label: str = "", default: int = 1) -> Dimension:
        """With the sizes that these two keywords admit."""
        return self._limited(Dimension(name, self.get(multiple, positive, default), label=label), multiple, limit)

    def last_dimension(self, name: str, default: int, label: str = "", even: bool = False) -> Dimension:
        default = math.gcd(default, *self._sizes.get(name, ()))
        self._k_multiple = math.lcm(positive("k_multiple", self.subject.k_multiple or default), 2 if even else 1)
        return self._limited(Dimension(name, self._k_multiple, label=label), "k_multiple", "max_k")

    def _limited(self, dimension: Dimension, multiple: str, limit: str) -> Dimension:
        most = self.get(limit, positive, UNLIMITED)
        if most < dimension.multiple:
            raise ValueError(f"{limit}: expected at least {multiple}, {dimension.multiple}; got {most}")
        return replace(dimension, limit=most, keywords=(multiple, limit))

    def layouts(self, kind: Kind, of_data: str, prefix: str = "") -> tuple[mxref.Layout | None, ...]:
        """Of the data, the scales and the zero points."""
        keywords = {"data": of_data, "scales": f"{prefix}scale_layout", "zero_points": f"{prefix}zero_point_layout"}
        chosen = (self.get(keyword, partial(_layout, part, kind)) for part, keyword in keywords.items())
        return tuple(layout and mxref.get_layout(layout) for layout in chosen)

    def operation(self, signature: Signature, *stages: Stage, allowable: Iterable[str] = ()) -> Operation:
        """`allow` takes the cause of each bug of the stages, and those in `allowable`, whose bugs a judge fits."""
        with np.errstate(all="ignore"):
            modelled = {*allowable, *(bug.cause.slug for stage in stages for bug in stage.bugs())}
        allowable = tuple(slug for slug in RULES if slug in modelled)
        if allowable:
            self.get("allow", some_of(*allowable))
        signature = replace(signature, any_padding=self.get("padding", named("zero", "any")) == "any")
        signature = self._with_sizes(signature)
        for keyword in self.subject.options:
            if keyword not in self.keywords:
                known = ", ".join((*_COMMON_KEYWORDS, *dict.fromkeys(self.keywords)))
                raise TypeError(f"{keyword}: not a keyword of {self.subject.op} subjects; expected one of {known}")
        subject = replace(self.subject, formats=tuple(self._formats), k_multiple=self._k_multiple, options=self.options)
        return Operation(subject, signature, stages, allowable)

    def _with_sizes(self, signature: Signature) -> Signature:
        names = [dimension.name for dimension in signature.dimensions]
        if unknown := [name for name in self._sizes if name not in names]:
            raise ValueError(f"sizes: unknown dimension {unknown[0]!r}; expected one of {', '.join(names)}")
        dimensions = []
        for dimension in signature.dimensions:
            listed = self._sizes.get(dimension.name, [])
            for size in (size for size in listed if dimension.fit(size) != size):
                rule = f"at most {dimension.limit}" if size > dimension.limit else f"a multiple of {dimension.multiple}"
                raise ValueError(f"sizes: expected {dimension.name} to be {rule}, got {size}")
            dimensions.append(dimension.only(listed) if listed else dimension)
        if signature.input_size({name: sizes[-1] for name, sizes in self._sizes.items()}) > MOST_INPUT_SIZE:
            raise ValueError(f"sizes: the inputs would have more than the limit of {MOST_INPUT_SIZE:,} elements")
        return replace(signature, dimensions=tuple(dimensions))


def require_row_blocks(kind: Kind) -> None:
    """For a stage that has a model only of the MX formats and of NVFP4, in blocks of any usual length."""
    format = kind.format
    is_modelled = kind.element.nonfinite != "fnuz" and (
        format is None
        or (
            (format.scaling, format.scale.name) in (("power_of_two", "e8m0"), ("two_level", "e4m3"))
            and kind.block_shape in [(1, 8 << shift) for shift in range(6)]
            and kind.element.signed
        )
    )
    if not is_modelled:
        raise ValueError(f"format: {kind.name} cannot be checked in this operation")


def format_keyword(keyword: str, given: Any) -> Described:
    try:
        return _portable(mxref.get_format(given), mxref.FORMATS)
    except ValueError as error:
        raise ValueError(f"{keyword}: {str(error).removeprefix('format: ')}") from None


def _portable(described: _Described, built_in: Mapping[str, _Described]) -> Described:
    if isinstance(described, mxref.Format) and ":" in described.name:
        with contextlib.suppress(ValueError):
            built_in = {described.name: mxref.get_format(described.name)}  # type: ignore[dict-item]
    return described.name if built_in.get(described.name) == described else described


def _layout(part: str, kind: Kind, keyword: str, given: Any) -> Described:
    def fits(layout: mxref.Layout) -> bool:
        takes = layout.takes(kind.format) if kind.format else layout.holds in ("data", "8bit", kind.name)
        return part_held(layout) == part and takes and kind.dtype.itemsize == 1

    try:
        layout = mxref.get_layout(given)
    except ValueError as error:
        raise ValueError(f"{keyword}: {str(error).removeprefix('layout: ')}") from None
    if not fits(layout):
        if not (known := ", ".join(other.name for other in mxref.ALL_LAYOUTS.values() if fits(other))):
            lacks = "data that a layout takes" if part == "data" else part.replace("_", " ")
            raise ValueError(f"{keyword}: {kind.name} has no {lacks}")
        holds = "one-byte scales" if layout.holds == part == "scales" else layout.holds
        raise ValueError(f"{keyword}: {layout.name} holds {holds}; for {kind.name}, expected one of {known}")
    return _portable(layout, mxref.ALL_LAYOUTS)
