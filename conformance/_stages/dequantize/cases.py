"""The cases of a subject that takes codes to floats."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.operation import Level, Operation
from conformance._core.parameter import Parameter
from conformance._core.tensor import Tensor
from conformance._stages.cast.cases import Blocks, CastCases, fixed_rng
from conformance._stages.dequantize import codes
from conformance._stages.dequantize.codes import Codes

# For one sweep of a format with large blocks, in elements and in cases.
_MOST_SWEPT, _MOST_CASES = 1 << 19, 12


class CodeCases(CastCases):
    def __init__(self, operation: Operation, parameter: Parameter, level: Level) -> None:
        super().__init__(operation, parameter, level)
        self.classes = codes.FINITE_CLASSES if self.subject.finite else codes.VALUE_CLASSES

    def wiring(self) -> Case:
        values, scales, order, k = self._wiring_blocks()
        element_codes = (values[..., None] == self.kind.table).argmax(axis=-1).astype(np.uint8)
        scale_codes = self.kind.scale_codes(scales) if self.kind.scaled else np.zeros(len(scales), np.uint8)
        blocks = element_codes, scale_codes, np.zeros(len(scales), np.uint8)
        return self._assemble(blocks, order, k, self.subject.dtypes[0], 1.0)

    def survey(self, dtype: str) -> list[Case]:
        make = self._maker(rng := fixed_rng())
        g = self.tensor_scale(dtype, rng)
        pairs = make.every_pair(1 if self.kind.format else self.kind.width)
        cases = self._holding(pairs, dtype, g, "every code with every scale" if self.kind.format else "every code")
        if self.kind.has_tensor_scale:
            # Under one tensor scale the products have few significands, and a wrong bug can fit them all.
            cases += self._holding(pairs, dtype, self.tensor_scale(dtype, rng), "another tensor scale")
            # Here products are exact in any order of steps, and some are ties among the subnormals of float16.
            cases += self._holding(pairs, dtype, 2.0**-20, "every code under a tensor scale that is a power of two")
        if self.kind.has_signed_scales:
            case = self.random(self.sizes.fit(8, 4 * self.kind.width), dtype, ["normal"], rng)
            scales = self.parameter.tensor(case).with_negative_scales().scale_array
            cases.append(replace(case.with_arrays(scales=scales), label="negative scales"))
        return cases

    def calibration(self, dtype: str) -> list[Case]:
        rng = np.random.default_rng(6)
        scales = [self.tensor_scale(dtype, rng) * 64.0**n for n in (0, 0, 1)] if self.kind.has_tensor_scale else []
        return [case for g in scales for case in self._under(g, dtype, rng)]

    def sweeps(self, dtype: str, rng: np.random.Generator) -> Iterator[Case]:
        kind, make = self.kind, self._maker(rng)
        if kind.format:
            turns = kind.width if self.level == "exhaustive" or kind.element.bits < 8 else 8
            g = self.tensor_scale(dtype, rng)
            yield from self._holding(make.every_pair(turns), dtype, g, "every code with every scale, lane by lane")
        if kind.has_tensor_scale:
            some = [
                self.tensor_scale(dtype, rng, wide=n % 2 == 0) for n in range(4 if self.level == "standard" else 60)
            ]
            for g in (1.0, 2.0**-10, 2.0**-20, 50.0, *some):
                yield from self._under(g, dtype, rng)

    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        make = self._maker(fixed_rng())
        make.scales = scale_bytes
        return self._holding(make.every_pair(self.kind.width), dtype, g, "more values like the wrong ones")

    def _of_data(self, tensor: Array, dtype: str) -> Case:
        with np.errstate(invalid="ignore"):
            x = tensor.astype(np.float32)
        if self.subject.finite or not (self.kind.format or self.kind.element.nan_code):
            x = np.where(np.isfinite(x), x, np.float32(0))
        if not self.kind.format:
            return Case(
                {"codes": mxref.encode(x if self.kind.element.signed else np.abs(x), self.kind.element)},
                {"dtype": dtype},
            )
        coded = Tensor.quantized(self.kind, x)
        g = max(float(coded.tensor_scale or 1), 2.0**-90)
        return Case({**coded.to_arrays("codes", ""), **self._tensor_scale_array(g)}, {"dtype": dtype})

    def _holding(self, blocks: Blocks, dtype: str, g: float, label: str) -> list[Case]:
        """Where a block has several runs, each scale needs a block to itself, which is filled with many codes."""
        kind = self.kind
        if kind.format is None or kind.runs_are_blocks:
            return super()._holding(blocks, dtype, g, label)
        # The first run under each scale, in the order in which they come.
        firsts = np.sort(np.unique(blocks[1], return_index=True)[1])
        rows, k = self.sizes.of_blocks(kind.block_shape, len(firsts))
        scales_shape, runs = kind.format.scales_shape((rows, k)), kind.blocks(k)
        count = min(-(-len(firsts) // math.prod(scales_shape)), max(_MOST_SWEPT // (rows * k), 1), _MOST_CASES)
        if count * math.prod(scales_shape) < len(firsts):
            # The ends of the range and NaN must be among those that there is room for.
            by_size = firsts[np.argsort(blocks[1][firsts])]
            firsts = np.array(list(dict.fromkeys([*firsts[:2], *by_size[[-1, 0, -2, 1]], *firsts])))
        orders = np.resize(np.arange(len(blocks[0])), (count, rows, runs))
        cases = []
        for order, chosen in zip(orders, np.resize(firsts, (count, *scales_shape)), strict=True):
            case = self._assemble(blocks, order, k, dtype, g)
            cases.append(replace(case, label=label).with_arrays(**self._per_block(blocks, chosen)))
        return cases

    def _under(self, g: float, dtype: str, rng: np.random.Generator) -> list[Case]:
        return self._holding(self._maker(rng).every_pair(), dtype, g, "other tensor scales")

    def _maker(self, rng: np.random.Generator) -> Codes:
        return Codes(self.kind, rng, finite=self.subject.finite, signed_scales=bool(self.subject.options.get("exact")))

    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks:
        return self._maker(rng).mixed(classes, count)

    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        arrays = {"codes": np.ascontiguousarray(blocks[0][order].reshape(len(order), -1)[:, :k])}
        if self.kind.format:
            arrays |= self._per_block(blocks, self.kind.per_block(order[:, : self.kind.blocks(k)]))
        return Case({**arrays, **self._tensor_scale_array(g)}, {"dtype": dtype})

    def _per_block(self, blocks: Blocks, chosen: Array) -> dict[str, Array]:
        """The scales and any zero points of these runs."""
        parts = zip(self.parameter.part_names[1:], blocks[1:], self.kind.part_dtypes[1:], strict=False)
        return {name: np.ascontiguousarray(part[chosen]).view(dtype) for name, part, dtype in parts}
