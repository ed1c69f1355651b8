"""Where a swizzle's items should have gone, where they went, and why."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.causes import UNEXPLAINED, Cause, cause
from conformance._core.judgement import Evidence, Expected, Judgement, Mismatch, Probe
from conformance._core.kind import layout_bytes
from conformance._core.operation import Operation
from conformance._core.results import Move, MovesPicture, Picture
from conformance._core.tensor import Tensor
from conformance._core.text import first_few
from conformance._diagnosis.evidence import confined, map_picture, periodic, row, table, value_cell
from conformance._diagnosis.judge import Diagnosis, Judge, Memory
from conformance._stages.layout import Rearrange

# Calls the subject on other items of the same shape.
Swizzle = Callable[[Array], Array | None]
Arrange = Callable[[Array], Array]

_MOST_MOVES = 512
_MOST_ROWS = 32
_MOST_REMEMBERED = 1 << 13


class LayoutJudge(Judge[None]):
    def __init__(self, operation: Operation) -> None:
        super().__init__(operation)
        (self.stage,) = operation.stages_of(Rearrange)

    def read(self, case: Case, outputs: Outputs) -> list[Tensor] | Cause:
        results = super().read(case, tuple(layout_bytes(output, self.stage.layout) for output in outputs))
        if isinstance(results, Cause):
            return results
        data, actual = case.arrays["data"], results[0].codes.ravel()
        if wrong_size := self._wrong_size(data, actual):
            return wrong_size
        if self.signature.any_padding:
            actual = np.where(self.stage.padding(data), bits_of(self.stage.expected(data)), actual)
        return [results[0].with_codes(actual)]

    def padding(self, case: Case) -> list[Array | None]:
        return [self.stage.padding(case.arrays["data"])]

    def compare(self, case: Case, outputs: Outputs, results: Sequence[Tensor], dialect: None) -> Judgement[None]:
        actual = self.stage.result_items(results[0].codes)
        wrong = int(np.count_nonzero(actual != self.stage.arranged(self.stage.items(case.arrays["data"]))))
        return Judgement(Mismatch(wrong, actual.size, actual) if wrong else None, None)

    def declared(self) -> None:
        return None

    def diagnosis(self, memory: Memory[None]) -> Diagnosis:
        return _Moves(self)

    def _wrong_size(self, data: Array, actual: Array) -> Cause | None:
        size = actual.size
        wanted = math.prod(mxref.swizzled_shape(self.stage.layout, data.shape, pad_to=self.stage.pad_to))
        if size == wanted:
            return None
        for other in self.stage.rivals(data):
            if np.array_equal(bits_of(self.stage.expected(data, other)), actual):
                return _in_layout(other, self.stage.layout)
        if data.ndim == 3 and size == self.stage.expected(data.reshape(-1, data.shape[-1])).size:
            return cause("batch-padding", f"It returns {size} bytes, not {wanted}: the batch is padded as one matrix.")
        tile = " × ".join(map(str, self.stage.layout.tile))
        hint = f"Pad with zeros to whole tiles of {tile}." if size < wanted else "If it pads further, declare pad_to."
        return cause(
            "wrong-shape", f"It returns {size} bytes for shape {data.shape}, where {wanted} are expected. {hint}"
        )


class _Moves(Diagnosis):
    def __init__(self, judge: LayoutJudge) -> None:
        self._judge, self.layout, self.pad_to = judge, judge.stage.layout, judge.stage.pad_to
        self.stage, self.expected = judge.stage, judge.stage.arranged
        self._named: set[str] = set()
        # For small shapes that have been traced: the offset at which the subject puts each byte, or -1.
        self._traces: dict[tuple[int, ...], Array] = {}

    def causes(self, case: Case, detail: Array, probe: Probe) -> list[Cause]:
        def swizzle(items: Array) -> Array | None:
            other = case.with_arrays(data=self.stage.data(items, case.arrays["data"].dtype))
            results = None if (outputs := probe(other)) is None else self._judge.read(other, outputs)
            return self.stage.result_items(results[0].codes) if isinstance(results, list) else None

        causes = self._causes(self.stage.items(case.arrays["data"]), detail, swizzle)
        self._named |= {found.slug for found in causes}
        return causes

    def _causes(self, data: Array, actual: Array, swizzle: Swizzle) -> list[Cause]:
        """An explanation has to reproduce this result and a second one, since a few bytes agree by chance."""
        pairs = [(data, actual)]
        ones = self.stage.all_ones(data)
        other = second_opinion(data.shape, ones)
        if (result := swizzle(other)) is not None:
            pairs.append((other, result))
        arrangements = [
            (None, self.expected),
            *sorted(self._arrangements(data, swizzle), key=lambda entry: entry[0].slug not in self._named),
        ]
        if self.layout.item_bits == 4 or self.layout.stored_as:
            # Another layout that gives these very items says more than a list of changed values.
            arrangements.sort(key=lambda entry: not np.array_equal(entry[1](data), actual))
        for why, arrange in arrangements:
            real = arrange(np.full_like(data, ones))
            if real.size != actual.size:
                continue
            real ^= (blank := arrange(np.zeros_like(data)))
            if not self.layout.is_simple and not self.layout.word_bits:
                real[real > 0] = ones
            made = [(arrange(plain), got) for plain, got in pairs]
            changed = _changed_values(made, real == ones, self.stage.noun)
            if changed is not None or all(np.array_equal(want & real, got & real) for want, got in made):
                causes = [found for found in (why, changed, _padding(actual, real, blank)) if found]
                # Padding that is not zero could hide any data byte, so it proves nothing about where the data is.
                if causes and (why is None or np.count_nonzero(real) >= 3 or not (actual & ~real).any()):
                    return causes
        return [self._dropped(pairs) or UNEXPLAINED]

    def evidence(
        self, case: Case, results: Sequence[Tensor] | None, actual: Array | None, wanted: Cause | None
    ) -> Evidence:
        data, noun = self.stage.items(case.arrays["data"]), self.stage.noun
        expected, right = self.expected(data), [Expected(self.stage.expected(case.arrays["data"]))]
        if actual is None:
            return Evidence(expected=right)
        offsets, wrong = self._offsets(data), actual != expected
        sources = np.full(expected.size, -1)
        sources[offsets.ravel()] = np.arange(data.size)
        rows, dtype = [], case.arrays["data"].dtype
        for offset in np.flatnonzero(wrong)[:_MOST_ROWS]:
            source = np.unravel_index(max(sources[offset], 0), data.shape)
            label = f"offset {offset}, " + (f"from {list(map(int, source))}" if sources[offset] >= 0 else "padding")
            given = value_cell(data.view(dtype), source) if sources[offset] >= 0 else None
            rows.append(row(label, True, given, *(value_cell(each.view(dtype), offset) for each in (expected, actual))))
        plain = wrong[offsets].reshape(-1, data.shape[-1])
        pattern = [
            f"{np.count_nonzero(plain):,} of {data.size:,} {noun}s of shape {data.shape} are not in their place."
        ]
        if count := np.count_nonzero(wrong[sources < 0]):
            pattern.append(f"{count:,} {noun}s of padding are not {self._padding_text}.")
        pictures: list[Picture] = [] if self.layout.word_bits else [self._picture(data, actual, offsets, expected)]
        if plain.any():
            pictures.append(map_picture(f"{noun.title()}s that are not in their place", plain, tile=self.stage.tile))
            pattern += confined(plain, {"row": np.arange(len(plain))[:, None], "column": np.arange(plain.shape[1])})
            pattern += periodic("row", np.flatnonzero(plain.any(axis=1))) + periodic(
                "column", np.flatnonzero(plain.any(axis=0))
            )
        return Evidence([table(f"The first wrong {noun}s", rows)], pictures, pattern, right)

    @property
    def _padding_text(self) -> str:
        return "the layout's" if self.layout.padding or self.layout.addend else "zero"

    def _offsets(self, items: Array) -> Array:
        """Where each plain item goes, before any bits move."""
        layout, shape = replace(self.layout, word_bits=None, padding=0, addend=0, stored_as=None), items.shape
        sources = self._traced(items, lambda plane: self.expected(plane, layout))
        assert sources is not None
        offsets = np.zeros(math.prod(shape), np.int64)
        offsets[sources[sources >= 0]] = np.flatnonzero(sources >= 0)
        return offsets.reshape(shape)

    def _picture(self, data: Array, actual: Array, offsets: Array, right: Array) -> MovesPicture:
        """A misplaced byte is where the trace found it, or else where its value alone appears."""
        moves, trace = [], self._traces.get(data.shape)
        stored = right[offsets]
        misplaced = (actual[offsets] != stored).ravel()
        for index in np.sort(np.argsort(~misplaced, kind="stable")[:_MOST_MOVES]):
            expected, found = int(offsets.flat[index]), None
            if not misplaced[index]:
                found = expected
            elif trace is not None and (at := int(trace.flat[index])) >= 0 and actual[at] == stored.flat[index]:
                found = at
            elif data.size <= 1 << 16 and (same := np.flatnonzero(actual == stored.flat[index])).size == 1:
                found = int(same[0])
            moves.append(Move(list(map(int, np.unravel_index(index, data.shape))), expected, found))
        return MovesPicture(f"Where each {self.stage.noun} went", moves)

    def _padded(self, data: Array) -> Array:
        plain = self.stage.data(data)
        multiples = [math.lcm(*pair) for pair in zip(self.layout.tile, self.pad_to, strict=True)]
        extra = [(0, -size % multiple) for size, multiple in zip(plain.shape[-2:], multiples, strict=True)]
        return self.stage.items(np.pad(plain, [(0, 0)] * (data.ndim - 2) + extra))

    def _arrangements(self, data: Array, swizzle: Swizzle) -> Iterator[tuple[Cause, Arrange]]:
        layout, items = self.layout, f"{self.stage.noun}s"
        yield (
            cause("not-swizzled", f"The {items} are padded, but stay in row-major order."),
            lambda d: self._padded(d).ravel(),
        )
        order = "by row, not by column" if layout.by_columns else "by column, not by row"
        yield (
            cause("tile-order", f"Each tile is right, but the tiles follow one another {order}."),
            partial(self.expected, layout=replace(layout, by_columns=not layout.by_columns)),
        )
        if data.ndim == 3:

            def as_one(plain: Array) -> Array:
                merged = self.expected(plain.reshape(-1, plain.shape[-1]))
                return np.pad(merged, (0, self.expected(plain).size - merged.size))

            yield cause("batch-padding", "The batch is padded as one tall matrix, not matrix by matrix."), as_one
        if layout.word_bits:
            still = replace(layout, word_bits=None)
            yield (
                cause("word-bits", "The bytes are in place, but their bits are not rearranged."),
                lambda d: self.expected(d, still),
            )
        swapped = cause("nibbles-swapped", "The two nibbles of each byte are swapped.")
        if layout.item_bits == 4:
            yield swapped, lambda plain: self.expected(plain).reshape(-1, 2)[:, ::-1].ravel()
        if layout.splits_bytes:
            yield swapped, lambda plain: self.expected(plain[..., np.arange(plain.shape[-1]) ^ 1])
        if layout.item_bits == 8:
            yield swapped, lambda plain: self.expected(plain << 4 | plain >> 4)
        for other in self.stage.rivals(self.stage.data(data)):
            yield _in_layout(other, layout), partial(self.expected, layout=other)
        why = cause("wrong-layout", "The transpose is swizzled: blocks are taken to run along the rows.")
        yield why, lambda plain: self.expected(plain.mT)
        yield from self._index_bits(data, swizzle)

    def _index_bits(self, data: Array, swizzle: Swizzle) -> Iterator[tuple[Cause, Arrange]]:
        """A wrong reshape or permute: each bit of a byte's row and column still adds a fixed step to its offset."""
        if data.size > 1 << 18 or self.layout.stored_as or not (sources := self._sources(data, swizzle)).size:
            return
        found = np.flatnonzero((sources >= 0) & (sources < data.size))
        offsets: Array = np.full(data.size, -1)
        offsets[sources[found]] = found
        offsets, right = offsets.reshape(data.shape), self._offsets(data)
        if data.size <= _MOST_REMEMBERED:
            self._traces[data.shape] = offsets
        rebuilt, words = np.zeros(data.shape, np.int64), []
        for axis, name in zip(range(-data.ndim, 0), ("batch", "row", "column")[-data.ndim :], strict=True):
            index = np.arange(data.shape[axis]).reshape((-1,) + (1,) * (-axis - 1))
            for bit in range((data.shape[axis] - 1).bit_length()):
                step, wanted = (int(np.take(array, 1 << bit, axis).flat[0]) for array in (offsets, right))
                rebuilt += (index >> bit & 1) * step
                if step != wanted:
                    words.append(f"{name} {1 << bit} is at offset {step}, not {wanted}")
        if words and offsets.min() == 0 and np.array_equal(rebuilt, offsets):

            def arrange(plain: Array) -> Array:
                moved = np.full(sources.size, self.layout.padding, plain.dtype)
                moved[offsets] = plain
                moved = moved + self.layout.addend % 16 & self.stage.all_ones(plain)
                return self._with_word_bits(moved, undo=False)

            summary = f"The bits of the row and column index are in another order: {'; '.join(words[:3])}."
            yield cause("index-bits-permuted", summary), arrange

    def _sources(self, items: Array, swizzle: Swizzle) -> Array:
        def placed(plane: Array) -> Array | None:
            result = swizzle(plane)
            return None if result is None else self._with_word_bits(result, undo=True) + -self.layout.addend % 16 & ones

        ones = self.stage.all_ones(items)
        sources, blank = self._traced(items, placed), placed(np.zeros_like(items))
        return np.zeros(0, np.int64) if sources is None or blank is None else np.where(blank == 0, sources, -1)

    def _traced(self, items: Array, move: Swizzle) -> Array | None:
        """For each item of the result, the flat index of its source, or -1."""
        total: Array | int = 0
        bits = self.layout.item_bits or 8
        for place, plane in enumerate(index_planes(items.shape, bits)):
            if (moved := move(plane.astype(items.dtype))) is None:
                return None
            total = total + (moved.astype(np.int64) << bits * place)
        return np.asarray(total - 1)

    def _with_word_bits(self, flat: Array, undo: bool) -> Array:
        if self.layout.word_bits is None:
            return flat
        bits = np.unpackbits(flat[:, None], axis=1, count=self.layout.item_bits, bitorder="little")
        order = np.array(self.layout.word_bits)
        moved = bits.reshape(-1, 32)[:, order if undo else np.argsort(order)]
        return np.packbits(moved.reshape(bits.shape), axis=1, bitorder="little").ravel()

    def _dropped(self, pairs: Sequence[tuple[Array, Array]]) -> Cause | None:
        """Everything is in place, but the last rows or columns are missing."""
        shape = pairs[0][0].shape
        offsets, blank = self._offsets(pairs[0][0]), self.expected(np.zeros_like(pairs[0][0]))
        kept = [self._with_word_bits(got ^ blank, undo=True)[offsets] for _, got in pairs]
        used = np.any(kept, axis=0).reshape(-1, *shape[-2:]).any(axis=0)
        rows, columns = (int(np.flatnonzero(used.any(axis=axis)).max(initial=-1)) + 1 for axis in (1, 0))
        inside = (np.arange(shape[-2]) < rows)[:, None] & (np.arange(shape[-1]) < columns)
        if not all(np.array_equal(self.expected(plain * inside), got) for plain, got in pairs):
            return None
        missing = [
            f"{noun} from {start} on"
            for noun, start, size in (("rows", rows, shape[-2]), ("columns", columns, shape[-1]))
            if start < size
        ]
        what = " and ".join(missing) if rows else f"all the {self.stage.noun}s"
        return cause("tail-dropped", f"In shape {shape}, {what} come out as zero.")


def _in_layout(found: mxref.Layout, wanted: mxref.Layout) -> Cause:
    return cause("wrong-layout", f"The bytes are in the {found.name} layout, not {wanted.name}.")


def second_opinion(shape: tuple[int, ...], ones: int = 0xFF) -> Array:
    """Items that are not zero. Wide ones are ordinary numbers in every float of their size."""
    shift = ones.bit_length() - 8
    low, high = (0x3C << shift, 0x44 << shift) if shift > 0 else (1, ones + 1)
    return np.random.default_rng(2688).integers(low, high, shape, np.min_scalar_type(ones))


def index_planes(shape: tuple[int, ...], bits: int = 8) -> list[Array]:
    """Each position's number, counted from 1, so many bits at a time."""
    numbers = np.arange(1, math.prod(shape) + 1).reshape(shape)
    return [
        (numbers >> shift & (1 << bits) - 1).astype(np.uint8) for shift in range(0, numbers.size.bit_length(), bits)
    ]


def _padding(actual: Array, real: Array, blank: Array) -> Cause | None:
    if not ((actual ^ blank) & ~real).any():
        return None
    values, right = np.unique(actual[real == 0]), blank[real == 0].max(initial=0)
    holds = f"0x{values[0]:02X}" if len(values) == 1 else "other bytes"
    return cause("padding-nonzero", f"The padding holds {holds}, not {f'0x{right:02X}' if right else 'zero'}.")


def _changed_values(made: Sequence[tuple[Array, Array]], is_real: Array, noun: str) -> Cause | None:
    """If every item is in place and a few values always come out as certain others."""
    want, got = (np.concatenate([pair[side][is_real] for pair in made]) for side in (0, 1))
    wrong = want != got
    if want.itemsize > 1:
        is_rounded = wrong.any() and (np.abs(want.astype(np.int64) - got) <= 1 << 8 * want.itemsize - 14).all()
        return cause("bytes-changed", "The scales are in place, but lose their last bits.") if is_rounded else None
    mapping = np.arange(256, dtype=np.uint8)
    mapping[want[wrong]] = got[wrong]
    changed = np.unique(want[wrong])
    # One wrong byte fits any mapping, so each value has to be seen changed more than once, or be the only thing wrong.
    believable = np.count_nonzero(wrong) >= 2 * len(changed) or (len(made) == 2 and np.array_equal(*made[1]))
    if not (wrong.any() and believable and np.array_equal(mapping[want], got)):
        return None
    listed = first_few([f"0x{value:02X} becomes 0x{mapping[value]:02X}" for value in changed])
    return cause("bytes-changed", f"The {noun}s are in place, but {listed}.")
