"""The cases of a cast subject: blocks from the generators, cut to the shapes that it admits."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import count, cycle
from typing import ClassVar

import numpy as np

import mxref
from conformance._casts import codes, floats, options
from conformance._casts.codes import Codes
from conformance._casts.floats import Floats
from conformance._casts.kinds import FLOATS, Kind, cast, grid_of, values_of
from conformance._casts.ports import NVFP4_RANGE
from conformance._casts.sizes import Shape, Sizes
from conformance._core.case import Array, Case
from conformance._core.operation import Level
from conformance._subject import Subject

# Arrays with one entry per block: (x,) or (codes, scales).
Blocks = tuple[Array, ...]

# A prime, so that a large case, which repeats its blocks, has no period that a tile could share.
_DISTINCT_BLOCKS = 1021
_ORDINARY_SIZES = ((5, 3), (3, 5), (7, 2), (13, 9), (34, 6), (9, 17))


class Cases(ABC):
    """`g` is always NVFP4's tensor scale as a multiplier, whichever form the subject takes."""

    finite_classes: ClassVar[tuple[str, ...]]

    def __init__(self, subject: Subject, kind: Kind) -> None:
        self.subject, self.kind, self.sizes = subject, kind, Sizes.of(subject)
        self._turns = count()

    @property
    def classes(self) -> tuple[str, ...]:
        return self.finite_classes if self.subject.finite else (*self.finite_classes, "inf", "nan")

    @abstractmethod
    def wiring(self) -> Case: ...

    @abstractmethod
    def survey(self, dtype: str) -> list[Case]:
        """A few fixed cases that tell dialects and faults apart."""

    @abstractmethod
    def sweeps(self, level: Level, dtype: str, rng: np.random.Generator) -> Iterator[Case]: ...

    @abstractmethod
    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        """Many more values under these scale bytes."""

    @abstractmethod
    def from_data(self, tensor: Array, dtype: str) -> Case: ...

    @abstractmethod
    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks: ...

    @abstractmethod
    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        """The case whose blocks are those numbered in the matrix `order`."""

    def calibration(self, dtype: str) -> list[Case]:
        """What it takes to tell dialects apart, beyond the survey."""
        return []

    def directed(self, level: Level, rng: np.random.Generator) -> Iterator[Case]:
        dtypes = self.subject.dtypes
        for dtype in dtypes:
            yield from self.survey(dtype)
        shapes = self.sizes.shapes(level, self.kind.block, rng)
        turns = cycle(np.roll(dtypes, rng.integers(3)).tolist())
        small = [shape for shape in shapes if shape[0] * shape[1] <= 1 << 16]
        # A fault at one size of one dtype's path must not slip between the turns, so small shapes meet every dtype.
        for shape in small:
            for dtype in dtypes if level != "quick" and shape[0] * shape[1] <= 1 << 11 else [next(turns)]:
                yield replace(self.random(shape, dtype, ["normal"], rng), label="sizes")
        for dtype in dtypes if level != "quick" else ():
            for name in ("one_sign", "zeros", "sparse"):
                yield replace(
                    self.random(self.sizes.fit(9, 8 * self.kind.width), dtype, [name], rng),
                    label=f"blocks of one kind: {name}",
                )
            yield from self.sweeps(level, dtype, rng)
        for shape in shapes[len(small) :]:
            yield replace(self.random(shape, next(turns), ["normal"], rng), label="large sizes")

    def ordinary(self, rng: np.random.Generator) -> Case:
        rows, blocks = _ORDINARY_SIZES[rng.integers(len(_ORDINARY_SIZES))]
        dtype = self.subject.dtypes[next(self._turns) % len(self.subject.dtypes)]
        return self.random(self.sizes.fit(rows, blocks * self.kind.width), dtype, ["normal"], rng)

    def random(
        self, shape: Shape, dtype: str, classes: Sequence[str], rng: np.random.Generator, planted: Sequence[str] = ()
    ) -> Case:
        """Blocks of these value classes, with blocks of the `planted` classes at the corners and at tile edges."""
        rows, across = shape[0], -(-shape[1] // self.kind.width)
        g, distinct = self.tensor_scale(dtype, rng), min(rows * across, _DISTINCT_BLOCKS)
        blocks = self._mixed(classes, distinct, dtype, rng, g)
        order = np.arange(distinct) if distinct == rows * across else rng.integers(0, distinct, rows * across)
        order = order.reshape(rows, across)
        if planted:
            spots = [(_edge(rows, rng), _edge(across, rng)) for _ in range(2 * len(planted))]
            extra = self._mixed(planted, len(spots), dtype, rng, g)
            blocks = tuple(np.concatenate(pair) for pair in zip(blocks, extra, strict=True))
            order[tuple(zip(*spots, strict=True))] = distinct + np.arange(len(spots))
        return self._assemble(blocks, order, shape[1], dtype, g)

    def tensor_scale(self, dtype: str, rng: np.random.Generator, wide: bool = False) -> float:
        """Mostly what a real tensor would get: a largest magnitude that the dtype holds, over 2688."""
        if not self.kind.is_nvfp4:
            return 1.0
        exponent = rng.uniform(-50, 60) if wide and dtype != "float16" else rng.uniform(3, 14)
        amax = float(cast(np.array(2.0**exponent), FLOATS[dtype]))
        return float(np.float32(amax / NVFP4_RANGE))

    def _holding(self, blocks: Blocks, dtype: str, g: float, label: str) -> list[Case]:
        width = self.kind.width
        return [
            replace(self._assemble(blocks, order, self.sizes.fit(1, order.shape[1] * width)[1], dtype, g), label=label)
            for order in self.sizes.arrangements(len(blocks[0]), width)
        ]

    def _tensor_scale_array(self, g: float) -> dict[str, Array]:
        if not self.kind.is_nvfp4 or options.returns_tensor_scale(self.subject.options):
            return {}
        return {"tensor_scale": np.array(1 / g if options.divides(self.subject.options) else g, np.float32)}

    def _wiring_blocks(self) -> tuple[Array, Array, Array, int]:
        """Element values, scales that are powers of two, their order, and the length of a row."""
        rows, k = self.sizes.fit(3, 2 * self.kind.width)
        count, grid = rows * -(-k // self.kind.width), grid_of(self.kind.element) * self.kind.unit
        pin = (
            self.kind.max if self.kind.is_nvfp4 else min(2.0**self.kind.emax, self.kind.max if self.kind.format else 8)
        )
        steps = grid[(grid >= pin / 4) & (grid <= pin)][::-1]
        values = np.resize(steps[:: -(-len(steps) // 5)], (count, self.kind.width))
        values[:, 2::3] *= -1 if self.kind.element.signed else 1
        exponents = np.arange(count) % 5 - 2 - max(0, self.kind.emax - 8) if self.kind.format else np.zeros(count, int)
        return values, np.ldexp(1.0, exponents), np.arange(count).reshape(rows, -1), k


def _edge(size: int, rng: np.random.Generator) -> int:
    tile = 1 << int(rng.integers(0, size.bit_length()))
    return int(rng.choice([0, size - 1, min(tile, size - 1), tile - 1, (size - 1) // tile * tile]))


def _fixed_rng() -> np.random.Generator:
    """The same survey for every seed and shard, so that they all infer one dialect."""
    return np.random.default_rng(2688)


class FloatCases(Cases):
    finite_classes = floats.FINITE_CLASSES

    @property
    def classes(self) -> tuple[str, ...]:
        has_nan = self.kind.format is not None or self.kind.element.nan_code is not None
        return tuple(name for name in super().classes if has_nan or name != "nan")

    def wiring(self) -> Case:
        values, scales, order, k = self._wiring_blocks()
        dtype = self.subject.dtypes[0]
        return self._assemble((cast(values * scales[:, None], FLOATS[dtype]),), order, k, dtype, 1.0)

    def survey(self, dtype: str) -> list[Case]:
        rng = _fixed_rng()
        make = Floats(self.kind, dtype, rng, g := self.tensor_scale(dtype, rng))
        cases = self._holding((make.survey(),), dtype, g, "ties, thresholds, lanes and the ends of the range")
        if not self.subject.finite:
            cases += self._holding((make.nonfinite(),), dtype, g, "NaN and Inf in every lane")
        if self.kind.is_nvfp4 and dtype == self.subject.dtypes[0]:
            cases += self._holding((make.zeros(1),), dtype, 1.0, "an all-zero tensor")
        return cases

    def calibration(self, dtype: str) -> list[Case]:
        rng = np.random.default_rng(6)
        return [case for _ in range(3 if self.kind.is_nvfp4 else 0) for case in self._order_ties(dtype, rng)]

    def with_significands(self, dtype: str, f: Array) -> list[Case]:
        make = Floats(self.kind, dtype, _fixed_rng())
        return self._holding((make.with_amax(cast(f, make.dtype)),), dtype, 1.0, "the search for the scale rule")

    def sweeps(self, level: Level, dtype: str, rng: np.random.Generator) -> Iterator[Case]:
        kind = self.kind
        make = Floats(kind, dtype, rng, g := self.tensor_scale(dtype, rng))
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
            yield from self._holding((make.with_amax(amax),), dtype, g, "every 16-bit largest magnitude")
        if kind.is_nvfp4:
            for g in (1.0, 2.0**-10, self.tensor_scale(dtype, rng, wide=True)):
                yield from self._holding((Floats(kind, dtype, rng, g).survey(),), dtype, g, "other tensor scales")
            for _ in range(4 if level == "standard" else 40):
                yield from self._order_ties(dtype, rng)

    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        make = Floats(self.kind, dtype, _fixed_rng(), g)
        scales = values_of(self.kind.scale)[scale_bytes] * g if self.kind.format else np.ones(1)
        scales = scales[np.isin(scales, make.all_scales())]
        if not scales.size:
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

    def from_data(self, tensor: Array, dtype: str) -> Case:
        with np.errstate(all="ignore"):
            x = tensor if tensor.dtype == FLOATS[dtype] else cast(tensor.astype(np.float32), FLOATS[dtype])
            unwanted = ~np.isfinite(x) if self.subject.finite else np.isnan(x) & ("nan" not in self.classes)
        return self.holding(np.where(unwanted, np.zeros((), x.dtype), x))

    def holding(self, x: Array) -> Case:
        """The case for one matrix, with the tensor scale that its largest magnitude calls for."""
        with np.errstate(invalid="ignore"):
            magnitudes = np.abs(x.astype(np.float32))
        amax = float(magnitudes.max(where=np.isfinite(magnitudes), initial=0))
        return Case({"x": x, **self._tensor_scale_array(max(amax, 2.0**-80) / NVFP4_RANGE if amax else 1.0)})

    def _order_ties(self, dtype: str, rng: np.random.Generator) -> list[Case]:
        make = Floats(self.kind, dtype, rng, g := self.tensor_scale(dtype, rng))
        return self._holding((make.near_order_ties(),), dtype, g, "ties under a tensor scale")

    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks:
        return (Floats(self.kind, dtype, rng, g).mixed(classes, count),)

    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        x = np.ascontiguousarray(blocks[0][order].reshape(len(order), -1)[:, :k])
        if options.returns_tensor_scale(self.subject.options):
            # The largest magnitude is made the one from which the subject will derive `g`.
            with np.errstate(invalid="ignore"):
                top, wide = g * NVFP4_RANGE, x.astype(np.float32)
                x = np.where(np.isfinite(wide) & (np.abs(wide) > top), cast(np.copysign(top, wide), x.dtype), x)
        return Case({"x": x, **self._tensor_scale_array(g)})


class CodeCases(Cases):
    finite_classes = codes.FINITE_CLASSES

    def wiring(self) -> Case:
        values, scales, order, k = self._wiring_blocks()
        table = values_of(self.kind.element) * self.kind.unit
        element_codes = (values[..., None] == table).argmax(axis=-1).astype(np.uint8)
        scale_values = values_of(self.kind.scale) if self.kind.format else np.ones(1)
        scale_bytes = (scales[:, None] == scale_values).argmax(axis=-1).astype(np.uint8)
        return self._assemble((element_codes, scale_bytes), order, k, self.subject.dtypes[0], 1.0)

    def survey(self, dtype: str) -> list[Case]:
        make = self._maker(rng := _fixed_rng())
        g = self.tensor_scale(dtype, rng)
        pairs = make.every_pair(1 if self.kind.format else self.kind.width)
        return self._holding(pairs, dtype, g, "every code with every scale" if self.kind.format else "every code")

    def calibration(self, dtype: str) -> list[Case]:
        rng = np.random.default_rng(6)
        scales = [self.tensor_scale(dtype, rng) * 64.0**n for n in (0, 0, 1)] if self.kind.is_nvfp4 else []
        return [case for g in scales for case in self._under(g, dtype, rng)]

    def sweeps(self, level: Level, dtype: str, rng: np.random.Generator) -> Iterator[Case]:
        kind, make = self.kind, self._maker(rng)
        if kind.format:
            turns = kind.width if level == "exhaustive" or kind.element.bits < 8 else 8
            g = self.tensor_scale(dtype, rng)
            yield from self._holding(make.every_pair(turns), dtype, g, "every code with every scale, lane by lane")
        if kind.is_nvfp4:
            some = [self.tensor_scale(dtype, rng, wide=n % 2 == 0) for n in range(4 if level == "standard" else 60)]
            for g in (1.0, 2.0**-10, 2.0**-20, 50.0, *some):
                yield from self._under(g, dtype, rng)

    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        make = self._maker(_fixed_rng())
        make.scales = scale_bytes
        return self._holding(make.every_pair(self.kind.width), dtype, g, "more values like the wrong ones")

    def from_data(self, tensor: Array, dtype: str) -> Case:
        with np.errstate(invalid="ignore"):
            x = tensor.astype(np.float32)
        if self.subject.finite or not (self.kind.format or self.kind.element.nan_code):
            x = np.where(np.isfinite(x), x, np.float32(0))
        if not self.kind.format:
            return Case(
                {"codes": mxref.encode(x if self.kind.element.signed else np.abs(x), self.kind.element)},
                {"dtype": dtype},
            )
        mx = mxref.quantize(x, self.kind.format)
        g = max(float(mx.tensor_scale or 1), 2.0**-90)
        return Case({"codes": mx.codes, "scales": mx.scales, **self._tensor_scale_array(g)}, {"dtype": dtype})

    def _under(self, g: float, dtype: str, rng: np.random.Generator) -> list[Case]:
        return self._holding(self._maker(rng).every_pair(), dtype, g, "other tensor scales")

    def _maker(self, rng: np.random.Generator) -> Codes:
        return Codes(self.kind, rng, finite=self.subject.finite, signed_scales=bool(self.subject.options.get("exact")))

    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks:
        return self._maker(rng).mixed(classes, count)

    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        arrays = {"codes": np.ascontiguousarray(blocks[0][order].reshape(len(order), -1)[:, :k])}
        if self.kind.format:
            arrays["scales"] = np.ascontiguousarray(blocks[1][order][:, : -(-k // self.kind.block)])
        return Case({**arrays, **self._tensor_scale_array(g)}, {"dtype": dtype})


def fitted_matrix(tensor: Array, sizes: Sizes, most: int) -> Array:
    """A real matrix in an admitted shape of about `most` elements: cropped, or filled up with zeros."""
    rows, k = tensor.shape
    k = sizes.fit(1, max(min(k, most // 2) // sizes.k_multiple, 1) * sizes.k_multiple)[1]
    rows = sizes.fit(max(min(rows, most // k), 1), 1)[0]
    result = np.zeros((rows, k), tensor.dtype)
    result[: len(tensor), : tensor.shape[1]] = tensor[:rows, :k]
    return result
