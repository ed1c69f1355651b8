"""Writes the directed cases as lines of hexadecimal words, with the reference's bits."""

from collections.abc import Iterator, Mapping

import numpy as np

import mxref
from conformance._core.case import Array, Case
from conformance._core.operation import Level
from conformance._diagnosis.layouts.tracing import index_planes, second_opinion
from conformance._diagnosis.referee import Referee
from conformance._files.vectors.spec import Field, Spec
from conformance._stages.cast.cases import CastCases
from conformance._stages.layout import Rearrange

MAGIC, VERSION = "mxcheck-vectors", 1

# A word of a group's label -> the causes that it is made to show.
_TARGETS: Mapping[str, str] = {
    "ends of the range": "ties-away double-rounding saturation-missing subnormals-flushed scale-offset scale-wraps",
    "NaN": "nan-lost inf-lost",
    "all-zero": "zero-block-nan",
    "every code": "subnormal-misread code-misread nan-as-number scale-zero-as-zero scale-nan-as-number narrow-scale",
    "lower bit": "sticky-bits-lost double-rounding",
    "every tie": "ties-away ties-toward-zero carry-lost scale-byte-misread",
    "16-bit input": "truncation threshold-misplaced subnormal-rounding input-flushed",
    "threshold": "scale-rule scale-float-log2 amax-rounded",
    "largest magnitude": "scale-rule-mixed amax-lane-skipped amax-without-abs",
    "tensor scale": "tensor-scale-ignored tensor-scale-twice reciprocal output-truncated",
    "bytes": "wrong-layout padding-nonzero bytes-changed",
    "indices": "tile-order index-bits-permuted",
}


def export(spec: Spec, level: Level, seed: int) -> tuple[str, int]:
    """The file's text, and how many vectors it holds."""
    inputs, outputs = spec.fields
    lines, seen, label = [], set[bytes](), None
    for case in _cases(spec, level, np.random.default_rng(seed)):
        words = _unseen(spec.words_of(case), seen)
        if not len(words):
            continue
        if case.label != label:
            label = case.label
            targets = [f"// targets: {causes}" for word, causes in _TARGETS.items() if word in label]
            lines += [f"// group: {label}", *targets[:1]]
        lines += _lines(np.concatenate([words, spec.expected(spec.case_of(words))], axis=1), inputs + outputs)
    header = {
        "op": spec.op,
        "format": spec.format,
        "dtype": spec.dtype,
        **{name: str(value).lower() for name, value in spec.choices.items()},
        **({"shape": " ".join(map(str, spec.shape))} if spec.shape[0] > 1 else {}),
        "inputs": " ".join(map(str, inputs)),
        "outputs": " ".join(map(str, outputs)),
        "vectors": len(seen),
    }
    heading = [f"// {MAGIC} {VERSION}", *(f"// {key}: {value}" for key, value in header.items())]
    return "\n".join([*heading, *lines, ""]), len(seen)


def _cases(spec: Spec, level: Level, rng: np.random.Generator) -> Iterator[Case]:
    if spec.op == "swizzle":
        shape, dtype, bits = spec.shape, np.dtype(spec.dtype), spec.fields[0][0].bits
        layout = mxref.get_layout(spec.format)
        stage, ones = Rearrange(layout, (1, 1)), (1 << (layout.item_bits or bits)) - 1
        # A diagnosis asks for these very items.
        items = stage.items(np.zeros(shape, dtype))
        planes = (plane.astype(items.dtype) for plane in index_planes(items.shape, layout.item_bits or 8))
        for _ in range(1 if level == "quick" else 8):
            random = rng.integers(1, 1 << min(bits, 8), shape, np.uint8)
            yield Case({"data": random if bits <= 8 else (random / 7).astype(dtype)}, label="random bytes")
        yield Case({"data": stage.data(second_opinion(items.shape, ones), dtype)}, label="random bytes")
        yield from (Case({"data": stage.data(plane, dtype)}, label="indices") for plane in (items, *planes))
        return
    cases = Referee(spec.subject(), level).cases
    assert isinstance(cases, CastCases)
    yield from cases.survey(spec.dtype)
    if level != "quick":
        yield from cases.sweeps(spec.dtype, rng)


def _unseen(words: Array, seen: set[bytes]) -> Array:
    fresh = []
    for index, row in enumerate(words):
        if (key := row.tobytes()) not in seen:
            seen.add(key)
            fresh.append(index)
    return words[fresh]


def _lines(words: Array, fields: list[Field]) -> list[str]:
    pattern = " ".join(f"%0{-(-field.bits // 4)}x" for field in fields for _ in range(field.size))
    return [pattern % tuple(row) for row in words.tolist()]
