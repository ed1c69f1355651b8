"""`f(data) -> bytes`: plain bytes into a hardware layout. The result may have any shape, and is compared flat."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np

import mxref
from conformance._casts import options, recipes
from conformance._casts.moves import Moves
from conformance._casts.ports import not_bytes, wrong_count
from conformance._casts.sizes import Sizes
from conformance._core.case import Array, Call, Case, Operand, Outputs
from conformance._core.errors import InputError
from conformance._core.operation import UNEXPLAINED, Axis, Cause, Checker, Coverage, Evidence, Level, Mismatch, Probe
from conformance._subject import Subject

if TYPE_CHECKING:
    from hypothesis.strategies import SearchStrategy

_AXES = ("batch", "rows", "columns")


class SwizzleChecker(Checker):
    keywords = ("batched", "pad_to", "exact", *options.SIZE_KEYWORDS)
    examples: ClassVar[Mapping[Level, int]] = {"quick": 2, "standard": 60, "exhaustive": 400}

    @classmethod
    def declare(cls, subject: Subject) -> Subject:
        if len(subject.formats) != 1:
            raise TypeError(f"formats: swizzle takes one layout, such as 'blackwell_scale'; got {len(subject.formats)}")
        layout, declared = mxref.get_layout(subject.formats[0]), dict(subject.options)
        for keyword in {"batched", "exact"} & declared.keys():
            options.flag(keyword, declared[keyword])
        if "pad_to" in declared:
            mxref.swizzled_shape(layout, (1, 1), pad_to=declared["pad_to"])
            declared["pad_to"] = np.broadcast_to(declared["pad_to"], 2).tolist()
        subject = replace(subject, formats=(layout.name,), options=declared, k_multiple=subject.k_multiple or 1)
        Sizes.of(subject)
        return subject

    def __init__(self, subject: Subject) -> None:
        super().__init__(subject)
        self._layout = mxref.get_layout(subject.formats[0])
        self._sizes = Sizes.of(subject)
        self._batched = bool(subject.options.get("batched"))
        self._moves = Moves(self._layout, tuple(subject.options.get("pad_to", (1, 1))))
        self._named: dict[str, Cause] = {}

    def wiring_cases(self) -> Iterable[Case]:
        return [self._random(*self._layout.tile, np.random.default_rng(0))]

    def directed(self, level: Level, rng: np.random.Generator) -> Iterator[Case]:
        height, width = self._layout.tile
        yield replace(self._random(2 * height, 3 * width, rng), label="whole tiles")
        yield replace(self._every_byte(1 if level == "quick" else 4, rng), label="every byte")
        shapes = [(1, 1), (height + 3, 2 * width + 1)]
        if level != "quick":
            shapes += [(rows, rows * 7 % (3 * width) + 1) for rows in range(1, 2 * height + 2, 1 + 2 * (height > 128))]
            shapes += [(int(rng.integers(1, 2 * height)), columns) for columns in range(1, max(2 * width, 66) + 2)]
            edges = [n * tile + step for tile in (height, width) for n in (1, 2, 4, 8) for step in (-1, 0, 1)]
            shapes += [(rows, columns) for rows in edges[:12] for columns in (width, 2 * width + 1)]
            shapes += [(height, columns) for columns in edges[12:]] + [(1031, 1029), (65539, 3), (3, 16389)]
        for shape in sorted({self._sizes.fit(*shape) for shape in shapes}, key=lambda shape: (math.prod(shape), shape)):
            yield replace(self._random(*shape, rng), label="sizes")
        batches = [
            (3, height + 5, width + 1),
            (2, 1, 1),
            (1, height, width),
            (5, 2 * height, width),
            (17, 3, 2 * width),
        ]
        for batch, rows, columns in batches[: 1 if level == "quick" else None] * self._batched:
            yield replace(self._random(rows, columns, rng, batch), label="batches")

    def ordinary(self, rng: np.random.Generator) -> Case:
        height, width = self._layout.tile
        return self._random(height + int(rng.integers(1, 9)), width + int(rng.integers(1, 2 * width)), rng)

    def strategy(self, level: Level) -> "SearchStrategy[Case]":
        from hypothesis import strategies as st

        def expand(rows: int, columns: int, batch: int, seed: int) -> Case:
            return self._random(rows, columns, np.random.default_rng(seed), batch)

        height, width = self._layout.tile
        tiles = 2 if level == "quick" else 5
        batches = st.integers(0, 4 * self._batched)
        return st.builds(
            expand, recipes.sizes(tiles * height), recipes.sizes(2 * tiles * width), batches, st.integers(0, 2**32)
        )

    def from_data(self, tensor: Array, level: Level, rng: np.random.Generator) -> Iterable[Case]:
        if tensor.size:
            mx = mxref.quantize(tensor, "mxfp4")
            data = mx.scales if self._layout.holds == "scales" else mxref.pack(mx.codes, "e2m1")
            rows, columns = self._sizes.fit(*data.shape)
            yield Case({"data": data[np.ix_(np.arange(rows) % data.shape[0], np.arange(columns) % data.shape[1])]})

    def call(self, case: Case) -> Call:
        data = case.arrays.get("data")
        if data is None or data.dtype != np.uint8 or data.ndim not in (2, 3) or not data.size:
            raise InputError("data: expected a matrix of bytes, or a batch of them, that is not empty")
        return Call((Operand("data", data),))

    def wiring(self, case: Case, outputs: Outputs) -> Cause | None:
        if len(outputs) != 1:
            return wrong_count(outputs, ["swizzled bytes"])
        if outputs[0].dtype.itemsize != 1:
            return not_bytes("the swizzled bytes", outputs[0])
        return self._moves.wrong_size(case.arrays["data"], _flat(outputs))

    def judge(self, case: Case, outputs: Outputs) -> Mismatch | None:
        expected = self._moves.expected(case.arrays["data"])
        if hint := self.wiring(case, outputs):
            return Mismatch(expected.size, expected.size, hint)
        wrong = int(np.count_nonzero(_flat(outputs) != expected))
        return Mismatch(wrong, expected.size) if wrong else None

    def cover(self, case: Case, coverage: Coverage) -> None:
        data = case.arrays["data"]
        if self._layout.holds == "scales":
            coverage.add_scale_bytes(data)
        else:
            coverage.add_codes(mxref.unpack(data, "e2m1"), 4)
        whole = all(size % tile == 0 for size, tile in zip(data.shape[-2:], self._layout.tile, strict=True))
        coverage.value_classes["whole tiles" if whole else "partial tiles"] += 1
        coverage.dtypes["uint8"] += 1

    def diagnose(self, case: Case, outputs: Outputs, mismatch: Mismatch, probe: Probe) -> Sequence[Cause]:
        if mismatch.detail is not None:
            return [mismatch.detail]

        def swizzle(data: Array) -> Array | None:
            result = probe(case.with_arrays(data=data))
            return None if result is None or self.wiring(case.with_arrays(data=data), result) else _flat(result)

        causes = self._moves.causes(case.arrays["data"], _flat(outputs), swizzle, list(self._named))
        self._named |= {cause.slug: cause for cause in causes if cause is not UNEXPLAINED}
        return causes

    def evidence(
        self, case: Case, outputs: Outputs | None, mismatch: Mismatch | None, cause: Cause | None = None
    ) -> Evidence:
        readable = outputs is not None and self.wiring(case, outputs) is None
        return self._moves.evidence(case.arrays["data"], _flat(outputs) if outputs and readable else None)

    def axes(self, case: Case) -> Sequence[Axis]:
        steps = (1, self._sizes.row_multiple, self._sizes.k_multiple)
        shape = case.arrays["data"].shape
        return [Axis(*axis) for axis in zip(_AXES[-len(shape) :], shape, steps[-len(shape) :], strict=True)]

    def take(self, case: Case, axis: str, indices: Array) -> Case | None:
        data = np.take(case.arrays["data"], indices, _AXES.index(axis) - 3)
        return case.with_arrays(data=data) if self._sizes.admits(*data.shape[-2:]) else None

    def _random(self, rows: int, columns: int, rng: np.random.Generator, batch: int = 0) -> Case:
        """No byte is zero, so none passes for padding. Up to 255 of them are all different."""
        shape = (*[batch] * (batch > 0), *self._sizes.fit(rows, columns))
        size = math.prod(shape)
        values = rng.permutation(255)[:size] + 1 if size <= 255 else rng.integers(1, 256, size, np.uint8)
        return Case({"data": values.astype(np.uint8).reshape(shape)})

    def _every_byte(self, turns: int, rng: np.random.Generator) -> Case:
        shape = self._sizes.fit(256, turns * self._layout.tile[1])
        return Case({"data": ((np.arange(shape[0])[:, None] + rng.integers(0, 256, shape[1])) % 256).astype(np.uint8)})


def _flat(outputs: Outputs) -> Array:
    return outputs[0].view(np.uint8).ravel()
