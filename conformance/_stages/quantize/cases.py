"""The cases of a subject that takes floats to codes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.numbers import FLOATS, cast, finite_amax
from conformance._core.operation import Level, Operation
from conformance._core.parameter import Parameter
from conformance._stages.cast.cases import Blocks, CastCases, fixed_rng
from conformance._stages.quantize import floats, tiles
from conformance._stages.quantize.floats import Floats

_SHORT_TIES = "ties under scales that are no power of two"


class FloatCases(CastCases):
    def __init__(self, operation: Operation, parameter: Parameter, level: Level, pin: float | None = None) -> None:
        """`pin` is what the subject takes a largest magnitude to, if that is not the largest element."""
        super().__init__(operation, parameter, level)
        self._pin = None if self.kind.has_zero_point else pin
        has_nan = self.kind.scaled or self.kind.element.nan_code is not None
        nonfinite = () if self.subject.finite else ("inf", "nan") if has_nan else ("inf",)
        self.classes = (*floats.FINITE_CLASSES, *nonfinite)

    def wiring(self) -> Case:
        values, scales, order, k = self._wiring_blocks()
        dtype = self.subject.dtypes[0]
        return self._assemble((cast(values * scales[:, None], FLOATS[dtype]),), order, k, dtype, 1.0)

    def survey(self, dtype: str) -> list[Case]:
        rng = fixed_rng()
        make = self._floats(dtype, rng, g := self.tensor_scale(dtype, rng))
        cases = self._holding((make.survey(),), dtype, g, "ties, thresholds, lanes and the ends of the range")
        if self.kind.has_tensor_scale:
            exact = self._floats(dtype, fixed_rng()).exact_ties()
            cases += self._under_unit_scale(exact, dtype, "every tie that is exact in any order of steps")
        if not self.subject.finite:
            cases += self._holding((make.nonfinite(),), dtype, g, "NaN and Inf in every lane")
        if self.kind.has_tensor_scale and dtype == self.subject.dtypes[0]:
            cases += self._holding((make.zeros(1),), dtype, 1.0, "an all-zero tensor")
            small = self._floats(dtype, rng, g := 1 / self.kind.range)
            blocks = small.mixed(["zeros", "normal"], 32)
            cases += self._holding((blocks,), dtype, g, "all-zero blocks in a small tensor")
        return cases

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        yield from super().directed(rng)
        for dtype in self.subject.dtypes if self.subject.is_random else ():
            yield replace(self.random(self.sizes.fit(256, 1024), dtype, ["normal"], rng), label="enough to show a bias")

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        """Where a scale comes from the whole tensor, only the last row holds the largest magnitude."""
        case = super().pattern(sizes, rng)
        if self.kind.block_shape[0] != mxref.WHOLE and not self.parameter.returns_tensor_scale:
            return case
        x = case.arrays["x"].astype(np.float32)
        x = np.roll(x, -1 - np.abs(x).max(axis=1).argmax(), axis=0)
        x[:-1] /= 2
        return case.with_arrays(x=x.astype(case.arrays["x"].dtype))

    def calibration(self, dtype: str) -> list[Case]:
        rng = np.random.default_rng(6)
        if self.kind.has_wide_scales and not self.kind.has_tensor_scale:
            return self._holding((self._floats(dtype, rng).short_ties(32),), dtype, 1.0, _SHORT_TIES)
        return [case for _ in range(3 if self.kind.has_tensor_scale else 0) for case in self._order_ties(dtype, rng)]

    def with_significands(self, dtype: str, f: Array) -> list[Case]:
        make = self._floats(dtype, fixed_rng())
        return self._holding((make.with_amax(cast(f, make.dtype)),), dtype, 1.0, "the search for the scale rule")

    def sweeps(self, dtype: str, rng: np.random.Generator) -> Iterator[Case]:
        kind = self.kind
        make = self._floats(dtype, rng, g := self.tensor_scale(dtype, rng))
        scales = make.all_scales()
        yield from self._holding((make.every_tie(scales),), dtype, g, "every tie at every scale")
        yield from self._holding((make.every_tie_in_every_lane(),), dtype, g, "every tie in every lane")
        yield from self._holding((make.every_input(),), dtype, g, "every 16-bit input")
        if dtype == "float32":
            yield from self._holding((make.every_sticky_bit(),), dtype, g, "every tie with each lower bit")
        if not self.subject.finite:
            yield from self._holding((make.nonfinite(12),), dtype, g, "NaN and Inf in every lane")
        if kind.format:
            yield from self._holding((make.every_threshold(scales),), dtype, g, "every scale threshold")
            amax = make.every_pattern()[::2] if dtype != "float32" else np.abs(make.bits(256).ravel())
            # Long blocks get a part of them, in as many elements.
            amax = amax[:: kind.width // 32 | 1]
            yield from self._holding((make.with_amax(amax),), dtype, g, "every 16-bit largest magnitude")
        if kind.scaled and not (self.scaling.is_exact or kind.has_tensor_scale):
            yield from self._holding((make.short_ties(256),), dtype, g, _SHORT_TIES)
        if not kind.runs_are_blocks and dtype == self.subject.dtypes[0]:
            for x in tiles.with_every_peak(kind, self.sizes, rng):
                case = self._case(cast(x * self.scaling.pin * g, FLOATS[dtype]), g)
                yield replace(case, label="the largest magnitude in every place of a block")
        if kind.has_tensor_scale:
            if dtype == "float32":
                sticky = self._floats(dtype, rng).every_sticky_bit()
                yield from self._under_unit_scale(sticky, dtype, "every exact tie with each lower bit")
            for g in (1.0, 2.0**-10, self.tensor_scale(dtype, rng, wide=True)):
                yield from self._holding((self._floats(dtype, rng, g).survey(),), dtype, g, "other tensor scales")
            for _ in range(4 if self.level == "standard" else 40):
                yield from self._order_ties(dtype, rng)

    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        make = self._floats(dtype, fixed_rng(), g)
        scales, held = self.kind.scale_values(scale_bytes) * g, make.all_scales()
        scales = scales[(scales >= held[0]) & (scales <= held[-1])]
        if not (scales.size and self.kind.runs_are_blocks):
            return []
        between = make.with_amax(cast(np.outer(scales, np.linspace(1, 2, 48) * make.pin).ravel(), make.dtype))
        blocks = np.concatenate(
            [
                make.every_tie(np.repeat(scales, 2)),
                make.at_scales(np.repeat(scales, 16)),
                between,
                *(make.every_lane() for _ in range(5)),
            ]
        )
        return self._holding((blocks,), dtype, g, "more values like the wrong ones")

    def _of_data(self, tensor: Array, dtype: str) -> Case:
        with np.errstate(all="ignore"):
            x = tensor if tensor.dtype == FLOATS[dtype] else cast(tensor.astype(np.float32), FLOATS[dtype])
            unwanted = ~np.isfinite(x) if self.subject.finite else np.isnan(x) & ("nan" not in self.classes)
        return self.holding(np.where(unwanted, np.zeros((), x.dtype), x))

    def holding(self, x: Array) -> Case:
        """The case for one matrix, with the tensor scale that its largest magnitude calls for."""
        with np.errstate(invalid="ignore"):
            amax = finite_amax(x.astype(np.float32))
        g = max(amax, 2.0**-80) / self.kind.range if amax else 1.0
        return Case({"x": np.abs(x) if self._is_unsigned else x, **self._tensor_scale_array(g)})

    @property
    def _is_unsigned(self) -> bool:
        return self.kind.scaled and not (self.kind.element.signed or self.kind.has_zero_point)

    def _floats(self, dtype: str, rng: np.random.Generator, g: float = 1.0) -> Floats:
        return Floats(self.kind, dtype, rng, g, self._pin)

    def _holding(self, blocks: Blocks, dtype: str, g: float, label: str) -> list[Case]:
        if self.kind.runs_are_blocks:
            return super()._holding(blocks, dtype, g, label)
        return [replace(self._case(x, g), label=label) for x in tiles.holding(self.kind, self.sizes, blocks[0])]

    def _under_unit_scale(self, blocks: Array, dtype: str, label: str) -> list[Case]:
        cases = self._holding((blocks,), dtype, 1.0, label)
        for case in cases if self.parameter.returns_tensor_scale else ():
            # The subject derives its tensor scale from this.
            case.arrays["x"][-1, -1] = self.kind.range
        return cases

    def _order_ties(self, dtype: str, rng: np.random.Generator) -> list[Case]:
        make = self._floats(dtype, rng, g := self.tensor_scale(dtype, rng))
        return self._holding((make.near_order_ties(),), dtype, g, "ties under a tensor scale")

    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks:
        return (self._floats(dtype, rng, g).mixed(classes, count),)

    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        runs = blocks[0][:, : self.kind.width]
        if not self.kind.runs_are_blocks:
            return self._case(tiles.around_one_run(self.kind, runs, order, k), g)
        return self._case(runs[order].reshape(len(order), -1)[:, :k], g)

    def _case(self, x: Array, g: float) -> Case:
        x = np.ascontiguousarray(np.abs(x) if self._is_unsigned else x)
        if self.parameter.returns_tensor_scale:
            # The largest magnitude is made the one from which the subject will derive `g`.
            with np.errstate(invalid="ignore"):
                top, wide = g * self.kind.range, x.astype(np.float32)
                x = np.where(np.isfinite(wide) & (np.abs(wide) > top), cast(np.copysign(top, wide), x.dtype), x)
        return Case({"x": x, **self._tensor_scale_array(g)})
