"""Mistakes in which bytes a kernel reads. They do not depend on the values."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._ops.gemm.causes import cause
from conformance._ops.gemm.judges import Mistake
from conformance._ops.gemm.mistakes import TILES, Kinds, is_nvfp4, is_scaled, on_bytes, on_values, with_tensor_scale
from conformance._ops.gemm.operands import Kind, Matrix
from conformance._ops.gemm.problem import SIDES, Problem, Side


def mistakes(kinds: Kinds, options: Mapping[str, Any], grouped: bool) -> Iterator[Mistake]:
    if grouped:
        yield from _groups(kinds)
    yield from element_order(kinds)
    for tile in (2, 4, 8, *sorted(TILES)):
        summary = f"The products after the last whole tile of {tile} along K are left out."
        yield weighted_terms("k-tail-dropped", summary, partial(_whole_tiles, tile))
    for limit in (256, 512, 1024, 2048, 4096, 8192):
        summary = f"The products from k = {limit} on are left out."
        yield weighted_terms("k-tail-dropped", summary, partial(_before, limit))
    yield from _tensor_scales(kinds)
    yield from _scale_places(kinds)
    for side in SIDES:
        yield from _scale_layouts(side, kinds[side], options.get(f"{side}_scale_layout"))


def _whole_tiles(tile: int, k: int) -> Array:
    return _before(k // tile * tile, k)


def _before(limit: int, k: int) -> Array:
    return np.arange(k) < limit


def weighted_terms(slug: str, summary: str, weights: Callable[[int], Array]) -> Mistake:
    def weigh(matrix: Matrix, values: Array) -> Array:
        factors = weights(matrix.k)
        return np.where(factors == 0, 0.0, values * factors)

    # A dropped term takes the other side's NaN with it; any other weight is applied once.
    return Mistake(cause(slug, summary), "values", weigh, ("a",) if slug == "terms-miscounted" else SIDES)


def element_order(kinds: Kinds) -> Iterator[Mistake]:
    def reordered(order: Callable[[Array], Array]) -> Callable[[Matrix], Matrix]:
        return lambda x: x.with_codes(x.codes[..., np.minimum(order(np.arange(x.k)), x.k - 1)])

    def packed(kind: Kind) -> bool:
        return kind.bits == 4

    yield from on_bytes(
        kinds, packed, "nibbles-swapped", "It reads the high nibble of {} first.", reordered(lambda k: k ^ 1)
    )
    summary = "It takes byte j of a block of {} for elements j and j + 16, as GGUF stores them."
    yield from on_bytes(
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
            for t in TILES[:4]
        ),
    ):
        yield mistake("group-boundary", summary, partial(moved, move))


def _tensor_scales(kinds: Kinds) -> Iterator[Mistake]:
    for slug, verb, power in (
        ("ignored", "ignores", 0),
        ("twice", "multiplies twice by", 2),
        ("inverted", "divides by", -1),
    ):
        change = partial(with_tensor_scale, partial(lambda power, scale: scale**power, power))
        yield from on_bytes(kinds, is_nvfp4, f"tensor-scale-{slug}", f"It {verb} the tensor scale of {{}}.", change)


def _scale_places(kinds: Kinds) -> Iterator[Mistake]:
    def fetched(place: Callable[[Array, Array, int, int], Array], matrix: Matrix) -> Matrix:
        *batch, rows, blocks = matrix.scales.shape
        flat = np.broadcast_to(place(np.arange(rows)[:, None], np.arange(blocks), rows, blocks), (rows, blocks))
        return matrix.with_scales(matrix.scales.reshape(*batch, -1).take(flat, axis=-1, mode="wrap"))

    # From row r and block b of h rows by w blocks, to the flat index of the byte that is read.
    places: dict[str, Callable[..., Array]] = {}
    for n in (2, 4, 8):
        places[f"Every {n} blocks of {{}} use the first one's scale."] = lambda r, b, _, w, n=n: r * w + b // n * n
    for n in (1, 2, 4, 8):
        places[f"The scales of {{}} repeat with a period of {n} blocks."] = lambda r, b, _, w, n=n: r * w + b % n
    for n in (1, 16, 32, 64, 128):
        places[f"The scales of {{}} repeat with a period of {n} rows."] = lambda r, b, _, w, n=n: r % n * w + b
    places |= {
        "Each block of {} uses the scale of the block before.": lambda r, b, _, w: r * w + np.maximum(b - 1, 0),
        "Each block of {} uses the scale of the block after.": lambda r, b, _, w: r * w + np.minimum(b + 1, w - 1),
        "The scales of {} are rotated forward by one block.": lambda r, b, _, w: r * w + (b - 1) % w,
        "The scales of {} are rotated back by one block.": lambda r, b, _, w: r * w + (b + 1) % w,
        "The last block of {} reuses the scale before.": lambda r, b, _, w: r * w + np.minimum(b, max(w - 2, 0)),
        "Neighbouring blocks of {} use each other's scales.": lambda r, b, _, w: r * w + np.minimum(b ^ 1, w - 1),
        "Block b of {} uses scale b / 2, as if blocks were twice as long.": lambda r, b, _, w: r * w + b // 2,
        "Each row of {} uses the scales of the row before.": lambda r, b, _, w: (r - 1) * w + b,
        "Each row of {} uses the scales of the row after.": lambda r, b, _, w: (r + 1) * w + b,
        "The scales of {} are read as if they were column-major.": lambda r, b, h, _: b * h + r,
    }
    for summary, place in places.items():
        yield from on_bytes(kinds, is_scaled, "scales-misplaced", summary, partial(fetched, place))
    yield from on_values(
        kinds,
        is_scaled,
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
