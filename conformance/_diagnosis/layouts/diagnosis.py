"""Names the reason why a swizzle's items are not where they should be."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

import mxref
from conformance._core.case import Array, Case, Outputs
from conformance._core.causes import UNEXPLAINED, Cause, cause
from conformance._core.judgement import Evidence, Probe
from conformance._core.tensor import Tensor
from conformance._core.text import first_few
from conformance._diagnosis.judge import Diagnosis
from conformance._diagnosis.layouts.evidence import describe
from conformance._diagnosis.layouts.tracing import Swizzle, offsets_of, second_opinion, sources_of, with_word_bits
from conformance._stages.layout import Rearrange

Arrange = Callable[[Array], Array]

_MOST_REMEMBERED = 1 << 13


class Moves(Diagnosis):
    def __init__(self, stage: Rearrange, read: Callable[[Case, Outputs], list[Tensor] | Cause]) -> None:
        self.stage, self.layout, self.pad_to, self.expected = stage, stage.layout, stage.pad_to, stage.arranged
        self._read = read
        self._named: set[str] = set()
        # For small shapes that have been traced: the offset at which the subject puts each byte, or -1.
        self._traces: dict[tuple[int, ...], Array] = {}

    def causes(self, case: Case, detail: Array, probe: Probe) -> list[Cause]:
        def swizzle(items: Array) -> Array | None:
            other = case.with_arrays(data=self.stage.data(items, case.arrays["data"].dtype))
            results = None if (outputs := probe(other)) is None else self._read(other, outputs)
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
            rivals = (entry for entry in arrangements if entry[0] and entry[0].slug == "wrong-layout")
            arrangements = [entry for entry in rivals if np.array_equal(entry[1](data), actual)] + arrangements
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
        return describe(self.stage, case, actual, self._traces)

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
            yield in_layout(other, layout), partial(self.expected, layout=other)
        why = cause("wrong-layout", "The transpose is swizzled: blocks are taken to run along the rows.")
        yield why, lambda plain: self.expected(plain.mT)
        yield from self._index_bits(data, swizzle)

    def _index_bits(self, data: Array, swizzle: Swizzle) -> Iterator[tuple[Cause, Arrange]]:
        """A wrong reshape or permute: each bit of a byte's row and column still adds a fixed step to its offset."""
        if data.size > 1 << 18 or self.layout.stored_as or not (sources := sources_of(self.stage, data, swizzle)).size:
            return
        found = np.flatnonzero((sources >= 0) & (sources < data.size))
        offsets: Array = np.full(data.size, -1)
        offsets[sources[found]] = found
        offsets, right = offsets.reshape(data.shape), offsets_of(self.stage, data)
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
                return with_word_bits(self.stage, moved, undo=False)

            summary = f"The bits of the row and column index are in another order: {'; '.join(words[:3])}."
            yield cause("index-bits-permuted", summary), arrange

    def _dropped(self, pairs: Sequence[tuple[Array, Array]]) -> Cause | None:
        """Everything is in place, but the last rows or columns are missing."""
        shape = pairs[0][0].shape
        offsets, blank = offsets_of(self.stage, pairs[0][0]), self.expected(np.zeros_like(pairs[0][0]))
        kept = [with_word_bits(self.stage, got ^ blank, undo=True)[offsets] for _, got in pairs]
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


def in_layout(found: mxref.Layout, wanted: mxref.Layout) -> Cause:
    return cause("wrong-layout", f"The bytes are in the {found.name} layout, not {wanted.name}.")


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
