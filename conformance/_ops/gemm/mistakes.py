"""The mistakes that GEMM kernels are known to make, as changes to a sound one."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np

import mxref
from conformance._case import Array
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.identification import describe
from conformance._ops.gemm.judges import Mistake, Stage
from conformance._ops.gemm.operands import BFLOAT16, FLOAT16, FLOAT32, LEAST_NORMAL, Kind, Matrix, kind_named, through
from conformance._ops.gemm.problem import SIDES, Problem, Side

_TILES = (64, 128, 32, 16, 256, 512)
_SIBLINGS = {
    "e4m3": "e5m2",
    "e5m2": "e4m3",
    "e2m3": "mxfp6_e3m2",
    "e3m2": "mxfp6_e2m3",
    "int8": "uint8",
    "uint8": "int8",
}

Kinds = Mapping[Side, Kind]


def _sides(kinds: Kinds, applies: Callable[[Kind], object]) -> list[tuple[Side, ...]]:
    single: list[tuple[Side, ...]] = [(side,) for side in SIDES if applies(kinds[side])]
    return [*single, SIDES] if len(single) == 2 else single


def _on_values(
    kinds: Kinds, applies: Callable[[Kind], object], stage: Stage, slug: str, summary: str, bend: Callable[..., Array]
) -> Iterator[Mistake]:
    for sides in _sides(kinds, applies):
        yield Mistake(cause(slug, summary.format(" and ".join(sides))), stage, bend, sides)


def _on_bytes(
    kinds: Kinds, applies: Callable[[Kind], object], slug: str, summary: str, change: Callable[[Matrix], Matrix | None]
) -> Iterator[Mistake]:
    def apply(problem: Problem, sides: tuple[Side, ...]) -> Problem:
        for side in sides:
            problem = problem.with_side(side, change(problem.side(side)) or problem.side(side))
        return problem

    for sides in _sides(kinds, applies):
        yield Mistake(cause(slug, summary.format(" and ".join(sides))), "problem", partial(apply, sides=sides))


# Indexing: these do not depend on the values


def indexing(kinds: Kinds, options: Mapping[str, Any], grouped: bool) -> Iterator[Mistake]:
    if grouped:
        yield from _groups(kinds)
    yield from element_order(kinds)
    for tile in (2, 4, 8, *sorted(_TILES)):
        summary = f"The products after the last whole tile of {tile} along K are left out."
        yield weighted_terms("k-tail-dropped", summary, lambda k, t=tile: np.arange(k) < k // t * t)  # type: ignore[misc]
    yield from _tensor_scales(kinds)
    yield from _scale_places(kinds)
    for side in SIDES:
        yield from _scale_layouts(side, kinds[side], options.get(f"{side}_scale_layout"))


def weighted_terms(slug: str, summary: str, weights: Callable[[int], Array]) -> Mistake:
    def weigh(matrix: Matrix, values: Array) -> Array:
        factors = weights(matrix.k)
        return np.where(factors == 0, 0.0, values * factors)

    # A dropped term must take the other side's NaN with it; any other weight is applied once.
    drops = not np.any(weights(1024) * (weights(1024) - 1.0)) and slug != "terms-miscounted"
    return Mistake(cause(slug, summary), "values", weigh, SIDES if drops else ("a",))


def element_order(kinds: Kinds) -> Iterator[Mistake]:
    def reordered(order: Callable[[Array], Array]) -> Callable[[Matrix], Matrix]:
        return lambda x: x.with_codes(x.codes[..., np.minimum(order(np.arange(x.k)), x.k - 1)])

    def packed(kind: Kind) -> bool:
        return kind.bits == 4

    yield from _on_bytes(
        kinds, packed, "nibbles-swapped", "It reads the high nibble of {} first.", reordered(lambda k: k ^ 1)
    )
    summary = "It takes byte j of a block of {} for elements j and j + 16, as GGUF stores them."
    yield from _on_bytes(
        kinds, packed, "lanes-permuted", summary, reordered(lambda k: k // 32 * 32 + k % 16 * 2 + k % 32 // 16)
    )


def _groups(kinds: Kinds) -> Iterator[Mistake]:
    def compacted(problem: Problem) -> Problem:
        return replace(problem, b=problem.b.group(np.maximum(np.cumsum(problem.group_sizes > 0) - 1, 0)))

    def first(problem: Problem) -> Matrix:
        return problem.b.group(np.zeros(len(problem.b.codes), int))

    def moved(move: Callable[[Array], Array], problem: Problem) -> Problem:
        assert problem.offsets is not None
        inner = np.clip(move(problem.offsets[1:-1]), 0, problem.shape.m)
        return replace(problem, offsets=np.concatenate([[0], inner, [problem.shape.m]]))

    def mistake(slug: str, summary: str, apply: Callable[[Problem], Problem]) -> Mistake:
        return Mistake(cause(slug, summary), "problem", apply)

    yield mistake(
        "empty-group-shifts", "An empty group is not counted, so later groups use an earlier weight.", compacted
    )
    yield mistake("group-weight-wrong", "Every group uses the first weight.", lambda p: replace(p, b=first(p)))
    summary = "Every group uses the first weight's elements."
    yield mistake("group-weight-wrong", summary, lambda p: replace(p, b=p.b.with_codes(first(p).codes)))
    if kinds["b"].scaled:
        summary = "Every group uses the first weight's block scales."
        yield mistake("group-scales-shared", summary, lambda p: replace(p, b=p.b.with_scales(first(p).scales)))
    if kinds["b"].is_nvfp4:
        summary = "Every group uses the first weight's tensor scale."
        yield mistake(
            "tensor-scale-shared", summary, lambda p: replace(p, b=replace(p.b, tensor_scale=first(p).tensor_scale))
        )
    for summary, move in (
        ("A group's first row uses the weight of the group before.", lambda edges: edges + 1),
        ("A group's first row uses the weight of the group before.", lambda edges: edges + (edges > 0)),
        ("A group's last row uses the weight of the group after.", lambda edges: edges - 1),
        *(
            (f"All rows of a tile of {t} use its first row's weight.", lambda edges, t=t: edges + -edges % t)
            for t in _TILES[:4]
        ),
    ):
        yield mistake("group-boundary", summary, partial(moved, move))


def _tensor_scales(kinds: Kinds) -> Iterator[Mistake]:
    for slug, verb, power in (
        ("ignored", "ignores", 0),
        ("twice", "multiplies twice by", 2),
        ("inverted", "divides by", -1),
    ):
        change = partial(_with_tensor_scale, lambda scale, power=power: scale**power)
        yield from _on_bytes(kinds, _is_nvfp4, f"tensor-scale-{slug}", f"It {verb} the tensor scale of {{}}.", change)


def _with_tensor_scale(change: Callable[[Array], Array], matrix: Matrix) -> Matrix:
    with np.errstate(all="ignore"):
        return matrix.with_tensor_scale(change(np.asarray(matrix.tensor_scale, np.float64)))


def _is_nvfp4(kind: Kind) -> bool:
    return kind.is_nvfp4


def _is_scaled(kind: Kind) -> bool:
    return kind.scaled


def _scale_places(kinds: Kinds) -> Iterator[Mistake]:
    def fetched(place: Callable[[Array, Array, int, int], Array], matrix: Matrix) -> Matrix:
        *batch, rows, blocks = matrix.scales.shape
        flat = np.broadcast_to(place(np.arange(rows)[:, None], np.arange(blocks), rows, blocks), (rows, blocks))
        return matrix.with_scales(matrix.scales.reshape(*batch, -1).take(flat, axis=-1, mode="wrap"))

    places: dict[str, Callable[..., Array]] = {
        **{f"Every {n} blocks of {{}} use the first one's scale.": lambda r, b, _, w, n=n: r * w + b // n * n for n in (2, 4, 8)},
        **{f"The scales of {{}} start again after {n} blocks.": lambda r, b, _, w, n=n: r * w + b % n for n in (1, 2, 4, 8)},
        **{f"The scales of {{}} start again after {n} rows.": lambda r, b, _, w, n=n: r % n * w + b for n in (1, 16, 32, 64, 128)},
        "Each block of {} uses the scale of the block before.": lambda r, b, _, w: r * w + np.maximum(b - 1, 0),
        "Each block of {} uses the scale of the block after.": lambda r, b, _, w: r * w + np.minimum(b + 1, w - 1),
        "The scales of {} are rotated forward by one block.": lambda r, b, _, w: r * w + (b - 1) % w,
        "The scales of {} are rotated back by one block.": lambda r, b, _, w: r * w + (b + 1) % w,
        "The last block of {} uses the scale of the block before.": lambda r, b, _, w: r * w + np.minimum(b, max(w - 2, 0)),
        "Neighbouring blocks of {} use each other's scales.": lambda r, b, _, w: r * w + np.minimum(b ^ 1, w - 1),
        "Block b of {} uses scale b / 2, as if blocks were twice as long.": lambda r, b, _, w: r * w + b // 2,
        "Each row of {} uses the scales of the row before.": lambda r, b, _, w: (r - 1) * w + b,
        "Each row of {} uses the scales of the row after.": lambda r, b, _, w: (r + 1) * w + b,
        "The scales of {} are read as if they were column-major.": lambda r, b, h, _: b * h + r,
    }  # fmt: skip
    for summary, place in places.items():
        yield from _on_bytes(kinds, _is_scaled, "scales-misplaced", summary, partial(fetched, place))
    yield from _on_values(
        kinds,
        _is_scaled,
        "factors",
        "scales-ignored",
        "It ignores the block scales of {}.",
        lambda _, x: np.ones_like(x),
    )


def _scale_layouts(side: Side, kind: Kind, declared: str | None) -> Iterator[Mistake]:
    def misread(taken_for: str | None, problem: Problem) -> Problem:
        matrix = problem.side(side)
        shape = matrix.scales.shape
        stored = mxref.swizzle(matrix.scales, declared) if declared else matrix.scales
        read = np.resize(stored, mxref.swizzled_shape(taken_for, shape) if taken_for else shape)
        return problem.with_side(
            side, matrix.with_scales(mxref.unswizzle(read, taken_for, shape) if taken_for else read)
        )

    layouts = [None, *(name for name, layout in mxref.LAYOUTS.items() if layout.holds == "scales")]
    for layout in (other for other in layouts if kind.scaled and other != declared):
        summary = (
            f"It reads the scales of {side} as {layout or 'plain rows'}, and they come as {declared or 'plain rows'}."
        )
        yield Mistake(cause("scale-layout", summary), "problem", partial(misread, layout))


# Values: these show only on some numbers


def numeric(kinds: Kinds, dtype: np.dtype[Any]) -> Iterator[Mistake]:
    yield from _scale_values(kinds)
    yield from _element_values(kinds)
    yield from _roundings(dtype)
    for narrow in (FLOAT32,) if dtype.kind == "i" else (BFLOAT16, FLOAT16):
        yield from _narrow_sums(narrow)
    yield from _narrow_operands(kinds)


def byte_as(byte: int, value: float) -> Callable[[Matrix, Array], Array]:
    return lambda matrix, factors: np.where(matrix.scales == byte, value, factors)


def _scale_values(kinds: Kinds) -> Iterator[Mistake]:
    def is_mx(kind: Kind) -> bool:
        return kind.is_mx

    yield from _on_values(
        kinds, is_mx, "factors", "scale-zero-as-zero", "It reads scale byte 0 of {} as zero.", byte_as(0, 0.0)
    )
    for text, value in {
        "Inf": np.inf,
        "2^128": 2.0**128,
        "2^127": 2.0**127,
        "zero": 0.0,
        "1": 1.0,
        "480": 480.0,
        "448": 448.0,
    }.items():
        bend = partial(lambda value, _, x: np.where(np.isnan(x), value, x), value)
        yield from _on_values(
            kinds, _is_scaled, "factors", "scale-nan-as-number", f"It reads a NaN scale of {{}} as {text}.", bend
        )
    summary = "It reads a subnormal e4m3 scale of {} as zero."
    yield from _on_values(kinds, _is_nvfp4, "factors", "subnormals-flushed", summary, lambda _, x: _flushed(x, 2.0**-6))


def _flushed(x: Array, least: float) -> Array:
    return np.where(np.abs(x) < least, 0.0, x)


def _element_values(kinds: Kinds) -> Iterator[Mistake]:
    def is_float(kind: Kind) -> bool:
        return not kind.is_integer

    def has(test: Callable[[Array], Array]) -> Callable[[Kind], bool]:
        return lambda kind: bool(test(kind.table).any())

    def as_normal(matrix: Matrix, x: Array) -> Array:
        least = matrix.kind.least_normal
        return np.where((np.abs(x) < least) & (x != 0), np.copysign(least + np.abs(x), x) / 2, x)

    def as_number(where: Callable[[Array], Array], matrix: Matrix, x: Array) -> Array:
        kind, codes = matrix.kind, matrix.codes.astype(np.int64)
        steps = 1 << kind.precision - 1
        field, fraction = np.divmod(codes % (1 << kind.bits - 1), steps)
        size = np.ldexp((1 + fraction / steps) * kind.least_normal / 2, field.astype(np.int32))
        return np.where(where(x), np.where(codes >> kind.bits - 1, -size, size), x)

    def sibling(kind: Kind) -> str | None:
        return None if kind.name == "mxint8" else _SIBLINGS.get(kind.element.name if kind.element else kind.name)

    on = partial(_on_values, kinds)
    summary = "It flushes values of {} that are subnormal in float32 to zero."
    yield from on(
        lambda kind: kind.is_wide, "values", "subnormals-flushed", summary, lambda _, x: _flushed(x, LEAST_NORMAL)
    )
    summary = "It flushes subnormal elements of {} to zero."
    yield from on(is_float, "elements", "subnormals-flushed", summary, lambda m, x: _flushed(x, m.kind.least_normal))
    yield from on(
        is_float, "elements", "subnormal-misread", "It gives subnormal elements of {} a leading 1.", as_normal
    )
    summary = "It decodes the elements of {} as the other type of the same width."
    yield from on(
        sibling, "elements", "wrong-element", summary, lambda m, _: kind_named(str(sibling(m.kind))).table.take(m.codes)
    )
    yield from on(
        has(np.isnan), "elements", "nan-as-number", "It decodes NaN in {} as a number.", partial(as_number, np.isnan)
    )
    yield from on(
        has(np.isinf), "elements", "inf-as-number", "It decodes Inf in {} as a number.", partial(as_number, np.isinf)
    )
    summary = "It clamps Inf in {} to the largest finite element."
    yield from on(has(np.isinf), "elements", "inf-as-number", summary, lambda m, x: np.clip(x, -m.kind.max, m.kind.max))
    yield from on(
        lambda _: True, "values", "nan-lost", "It takes NaN in {} for zero.", lambda _, x: np.where(np.isnan(x), 0.0, x)
    )


def _narrow_operands(kinds: Kinds) -> Iterator[Mistake]:
    for dtype in (FLOAT16, BFLOAT16):
        bend = partial(lambda dtype, _, x: through(x, dtype), dtype)
        passes = f"{{}} pass through {dtype.name}."
        yield from _on_values(kinds, lambda _: True, "values", "narrow-intermediate", f"The values of {passes}", bend)
        yield from _on_values(
            kinds, _is_scaled, "factors", "narrow-intermediate", f"The block scales of {passes}", bend
        )
        change = partial(_with_tensor_scale, partial(through, dtype=dtype))
        yield from _on_bytes(kinds, _is_nvfp4, "narrow-intermediate", f"The tensor scales of {passes}", change)


def _roundings(output: np.dtype[Any]) -> Iterator[Mistake]:
    def mistake(slug: str, summary: str, change: Callable[[Array], Array]) -> Mistake:
        return Mistake(cause(slug, summary), "rounding", lambda x, dtype: through(change(x), dtype))

    if output.kind == "i":
        return
    for dtype in (output,) if output.itemsize == 2 else (BFLOAT16, FLOAT16):
        summary = f"The sum is truncated to {dtype.name}, not rounded."
        yield mistake("output-truncated", summary, partial(_rounded_by, np.trunc, dtype))
    if output.itemsize == 2:
        for words, rule in (
            ("to nearest with ties away from zero", lambda x: np.copysign(np.floor(np.abs(x) + 0.5), x)),
            ("to nearest with ties toward zero", lambda x: np.copysign(np.ceil(np.abs(x) - 0.5), x)),
            ("away from zero", lambda x: np.copysign(np.ceil(np.abs(x)), x)),
            ("down", np.floor),
            ("up", np.ceil),
        ):
            yield mistake(
                "output-rounding", f"The sum is rounded to {output.name} {words}.", partial(_rounded_by, rule, output)
            )
    least = float(ml_dtypes.finfo(output).smallest_normal)
    yield mistake("subnormals-flushed", "It flushes subnormal results to zero.", partial(_flushed, least=least))
    yield mistake("nan-lost", "A NaN result comes out as zero.", lambda x: np.where(np.isnan(x), 0.0, x))
    for dtype in {BFLOAT16, FLOAT16} - {output}:
        yield mistake("narrow-sum", f"The result passes through {dtype.name}.", partial(through, dtype=dtype))


def _rounded_by(rule: Callable[[Array], Array], dtype: np.dtype[Any], x: Array) -> Array:
    info = ml_dtypes.finfo(dtype)
    spacing = np.ldexp(1.0, np.maximum(np.frexp(np.where(np.isfinite(x), x, 0.0))[1] - 1, info.minexp) - info.nmant)
    return np.asarray(rule(x / spacing) * spacing)


def _narrow_sums(dtype: np.dtype[Any]) -> Iterator[Mistake]:
    def sums(length: Callable[[int], int], parts: bool, running: bool, a: Array, b: Array) -> Array:
        total, step = np.zeros((len(a), len(b))), max(length(a.shape[1]), 1)
        for start in range(0, a.shape[1], step):
            part = a[:, start : start + step] @ b[:, start : start + step].T
            total += through(part, dtype) if parts else part
            total = through(total, dtype) if running else total
        return total

    def mistake(summary: str, terms: int, *how: Any) -> Mistake:
        # One bit fewer covers rounding both a part and the total.
        bits, sum_type = ml_dtypes.finfo(dtype).nmant - 1, "float16" if dtype == FLOAT16 else "float32"
        text = f"ampere_16bit,terms={min(terms, 256)},sum_bits={bits},rounding=nearest_even,sum_type={sum_type}"
        return Mistake(cause("narrow-sum", summary), "sums", partial(sums, *how), envelope=mxref.get_accumulator(text))

    name = dtype.name
    yield mistake(f"The sum passes through {name}.", 256, lambda k: k, True, False)
    for tile in _TILES:
        fixed = partial(lambda tile, _: tile, tile)
        yield mistake(f"The running sum is rounded to {name} every {tile} terms.", tile, fixed, False, True)
        yield mistake(f"Sums of {tile} terms are rounded to {name} and added in {name}.", tile, fixed, True, True)
        yield mistake(f"Sums of {tile} terms are rounded to {name} before they are added.", tile, fixed, True, False)
    for count in (2, 4, 8):
        for running in (False, True):
            summary = f"K is split in {count}, and the parts are {'added in' if running else 'stored as'} {name}."
            yield mistake(summary, 16, partial(lambda count, k: -(-k // (32 * count)) * 32, count), True, running)
    yield mistake(f"Each product is rounded to {name}.", 1, lambda k: 1 if k <= 256 else k, True, False)


def weak_accumulator(model: mxref.Accumulator) -> Mistake:
    summary = f'It sums as {model}: {describe(model)}. If that is meant, declare accumulator="{model}".'
    return Mistake(
        cause("narrow-sum", summary), "sums", lambda a, b: mxref.gemm(a, b, np.float64, model), envelope=model
    )
