"""The cases of a cast subject: blocks from the generators, cut to the shapes that it admits."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count, cycle

import numpy as np

from conformance._core.case import HUGE, Array, Case
from conformance._core.numbers import FLOAT32, FLOATS, cast, grid_of, largest
from conformance._core.operation import Cases, Level, Operation
from conformance._core.parameter import Parameter
from conformance._core.picking import Pick, pick_generator, pick_size, pick_some
from conformance._stages.cast.simplifying import plainer_cases
from conformance._stages.cast.sizes import Shape, Sizes
from conformance._stages.scalings import scaling_of

# Arrays with one entry per block: (x,) or (codes, scales).
Blocks = tuple[Array, ...]

# A prime, so that a large case, which repeats its blocks, has no period that a tile could share.
_DISTINCT_BLOCKS = 1021
_ORDINARY_SIZES = ((5, 3), (3, 5), (7, 2), (13, 9), (34, 6), (9, 17))


class CastCases(Cases):
    """`g` is always the tensor scale as a multiplier, whichever form the subject takes."""

    def __init__(self, operation: Operation, parameter: Parameter, level: Level) -> None:
        assert parameter.kind is not None
        self.subject, self.signature, self.level = operation.subject, operation.signature, level
        self.parameter, self.kind, self.scaling = parameter, parameter.kind, scaling_of(parameter.kind)
        rows, k = operation.signature.dimensions
        self.sizes = Sizes(rows, k, parameter.tile)
        self._turns = count()

    @abstractmethod
    def survey(self, dtype: str) -> list[Case]:
        """A few fixed cases that tell dialects and bugs apart."""

    @abstractmethod
    def sweeps(self, dtype: str, rng: np.random.Generator) -> Iterator[Case]: ...

    @abstractmethod
    def around(self, dtype: str, scale_bytes: Array, g: float) -> list[Case]:
        """Many more values under these scale bytes."""

    @abstractmethod
    def _of_data(self, tensor: Array, dtype: str) -> Case: ...

    @abstractmethod
    def _mixed(self, classes: Sequence[str], count: int, dtype: str, rng: np.random.Generator, g: float) -> Blocks: ...

    @abstractmethod
    def _assemble(self, blocks: Blocks, order: Array, k: int, dtype: str, g: float) -> Case:
        """The case whose blocks are those numbered in the matrix `order`."""

    def calibration(self, dtype: str) -> list[Case]:
        """What it takes to tell dialects apart, beyond the survey."""
        return []

    def directed(self, rng: np.random.Generator) -> Iterator[Case]:
        dtypes, level = self.subject.dtypes, self.level
        for dtype in dtypes:
            yield from self.survey(dtype)
        length = max(self.kind.block, self.kind.width) if self.kind.scaled else 1
        shapes = self.sizes.shapes(level, length, self.kind.height, rng)
        turns = cycle(np.roll(dtypes, rng.integers(3)).tolist())
        small = [shape for shape in shapes if shape[0] * shape[1] <= 1 << 16]
        # A bug at one size of one dtype's path must not slip between the turns, so small shapes meet every dtype.
        for shape in small:
            for dtype in dtypes if level != "quick" and shape[0] * shape[1] <= 1 << 11 else [next(turns)]:
                yield replace(self.random(shape, dtype, ["normal"], rng), label="sizes")
        for dtype in dtypes if level != "quick" else ():
            for name in ("one_sign", "zeros", "sparse"):
                yield replace(
                    self.random(self.sizes.fit(9, 8 * self.kind.width), dtype, [name], rng),
                    label=f"blocks of one kind: {name}",
                )
            yield from self.sweeps(dtype, rng)
        for shape in shapes[len(small) :]:
            yield replace(self.random(shape, next(turns), ["normal"], rng), label="large sizes")

    def ordinary(self, rng: np.random.Generator) -> Case:
        rows, blocks = _ORDINARY_SIZES[rng.integers(len(_ORDINARY_SIZES))]
        dtype = self.subject.dtypes[next(self._turns) % len(self.subject.dtypes)]
        # Several rows of tiles and several blocks to a row, so that a view of the scales differs from a copy.
        rows = max(rows, 2 * self.kind.height + rows % 8) if self.kind.height > 1 else rows
        k = max(blocks * self.kind.width, 2 * self.kind.block)
        return self.random(self.sizes.fit(rows, k), dtype, ["normal"], rng)

    def large_sizes(self) -> list[dict[str, int]]:
        return self.sizes.large(self.level, self.kind.width)

    def pattern(self, sizes: Mapping[str, int], rng: np.random.Generator) -> Case:
        rows, k = sizes[self.sizes.rows.name], sizes[self.sizes.k.name]
        dtype = self.subject.dtypes[next(self._turns) % len(self.subject.dtypes)]
        few = max(32 if k < 1 << 14 else 5, 3 * self.parameter.height)
        return self.random(self.sizes.fit(min(rows, few), k), dtype, ["normal"], rng)

    def huge(self, rng: np.random.Generator) -> Iterator[Case]:
        rows = 3 * self.parameter.whole_rows
        dtype = min(self.subject.dtypes, key=lambda name: FLOATS[name].itemsize)
        case = self.random(self.sizes.fit(rows, 8192 if rows < 256 else 2048), dtype, ["normal"], rng)
        yield case.with_views({self.signature.inputs[0].name: HUGE})

    def drawn(self, pick: Pick, classes: Sequence[str], up_to_limits: bool = False) -> Case:
        most_rows, most_k = (12, 256) if self.level == "quick" else (140, 1100)
        if up_to_limits:
            most_rows, most_k = self.sizes.rows.limit, self.sizes.k.limit
        block = self.kind.block
        if not up_to_limits:
            most_rows, most_k = max(most_rows, 3 * self.kind.height), max(most_k, 3 * block)
        rows, blocks, short = pick_size(pick, most_rows), pick_size(pick, -(-most_k // block)), pick(range(block))
        shape = self.sizes.fit(rows, min(blocks * block - short, most_k))
        # Only a few of the classes, or NaN blocks would hide all else.
        bulk, planted = pick_some(pick, classes, (1, 2, 3)), pick_some(pick, classes, (0, 1, 2))
        return self.random(shape, pick(self.subject.dtypes), bulk, pick_generator(pick), planted)

    def from_data(self, tensor: Array, rng: np.random.Generator) -> Iterator[Case]:
        quick = self.level == "quick"
        matrix = self.sizes.cropped(tensor, 1 << (16 if quick else 20))
        dtypes = sorted(self.subject.dtypes, key=lambda name: name != tensor.dtype.name)
        return (self._of_data(matrix, dtype) for dtype in (dtypes[:1] if quick else dtypes))

    def simpler(self, case: Case) -> Iterator[Case]:
        return plainer_cases(case, self.kind)

    def random(
        self, shape: Shape, dtype: str, classes: Sequence[str], rng: np.random.Generator, planted: Sequence[str] = ()
    ) -> Case:
        """Blocks of these value classes, with blocks of the `planted` classes at the corners and at tile edges."""
        rows, across = shape[0], -(-shape[1] // self.kind.width)
        g, distinct = self.tensor_scale(dtype, rng), min(rows * across, _DISTINCT_BLOCKS)
        if self.kind.has_tensor_scale and "ties" in classes:
            # Only under a power of two is a tie exact in every order of steps.
            g = 2.0 ** round(np.log2(g) - 0.5)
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
        """Mostly what a real tensor would get: a largest magnitude that the dtype holds, over the format's range."""
        if not self.kind.has_tensor_scale:
            return 1.0
        exponent = rng.uniform(-50, 60) if wide and dtype != "float16" else rng.uniform(3, 14)
        amax = float(cast(np.array(2.0**exponent), FLOATS[dtype]))
        return float(np.float32(amax / self.kind.range))

    def _holding(self, blocks: Blocks, dtype: str, g: float, label: str) -> list[Case]:
        width = self.kind.width
        return [
            replace(self._assemble(blocks, order, self.sizes.fit(1, order.shape[1] * width)[1], dtype, g), label=label)
            for order in self.sizes.arrangements(len(blocks[0]), width)
        ]

    def _tensor_scale_array(self, g: float) -> dict[str, Array]:
        if not self.parameter.given_tensor_scale:
            return {}
        if self.parameter.from_amax:
            return {"tensor_scale": np.array(min(g * self.kind.range, largest(FLOAT32)), np.float32)}
        return {"tensor_scale": np.array(1 / g if self.parameter.divides else g, np.float32)}

    def _wiring_blocks(self) -> tuple[Array, Array, Array, int]:
        """Element values, scales that are powers of two, their order, and the length of a row."""
        rows, k = self.sizes.fit(3, 2 * self.kind.width)
        count, grid = rows * -(-k // self.kind.width), grid_of(self.kind.element) * self.kind.unit
        pin = min(self.scaling.pin, self.kind.max if self.kind.scaled else 8)
        steps = grid[(grid >= pin / 4) & (grid <= pin)][::-1]
        values = np.resize(steps[:: -(-len(steps) // 5)], (count, self.kind.width))
        values[:, 2::3] *= -1 if self.kind.element.signed else 1
        exponents = np.arange(count) % 5 - 2 - max(0, self.kind.emax - 8) if self.kind.format else np.zeros(count, int)
        return values, np.ldexp(1.0, exponents), np.arange(count).reshape(rows, -1), k


def _edge(size: int, rng: np.random.Generator) -> int:
    tile = 1 << int(rng.integers(0, size.bit_length()))
    return int(rng.choice([0, size - 1, min(tile, size - 1), tile - 1, (size - 1) // tile * tile]))


def fixed_rng() -> np.random.Generator:
    """The same survey for every seed and shard, so that they all infer one choices."""
    return np.random.default_rng(2688)
