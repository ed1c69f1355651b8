"""The GEMM for every GPU and the interpreter.

It computes the transposed product, b times a, so that a tile of few rows still has the 64 that wgmma needs.
An operand is (data, its three strides, scales, their three strides), as `locate` takes them.
"""

import triton
import triton.language as tl

from mxgpu import codecs
from mxgpu._describe import element_fact, element_of, format_fact
from mxgpu._gemm.shared import add_bias, apply_outer_scales, group_bounds, place_tile
from mxgpu._tiling import locate

_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def _converted(x: tl.tensor, ARITHMETIC: tl.constexpr) -> tl.tensor:
    """Floats as the tensor core's operand type. The interpreter multiplies only float32 and float16 rightly."""
    if ARITHMETIC == "tf32":
        return codecs.widen(x)
    elif ARITHMETIC == "bf16":
        rounded = x if x.dtype == tl.bfloat16 else codecs.narrow(x, tl.bfloat16)
        return codecs.widen(rounded) if _INTERPRETED else rounded
    else:
        return x.to(tl.float16)


@triton.jit
def _pinned(codes: tl.tensor, HOW: tl.constexpr) -> tl.tensor:
    """Triton would load codes in the tensor core's arrangement, 4 bytes at a time. It moves nothing across this."""
    if HOW.pins:
        pack: tl.constexpr = 32 // codes.dtype.primitive_bitwidth
        codes = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [codes], codes.dtype, False, pack)
    return codes


@triton.jit
def _load(
    operand: tl.tuple, at: tl.tuple, limits: tl.tuple, KIND: tl.constexpr, ROWS: tl.constexpr, HOW: tl.constexpr
) -> tl.tensor:
    """A (ROWS, block_k) tile, with zeros outside the matrix."""
    data, data_strides, scales, scales_strides = operand
    group, first, k = at
    rows, K = limits
    row = first.to(tl.int64) + tl.arange(0, ROWS)
    index = k + tl.arange(0, HOW.block_k)
    if scales is None:
        if HOW.descriptors == "none":
            align: tl.constexpr = 128 // data.dtype.element_ty.primitive_bitwidth if HOW.aligned else 1
            along = index if data_strides[2] is None else index.to(tl.int64)
            x = tl.load(*locate(data, data_strides, group, row, along, rows, K, align), other=0.0)
        else:
            x = data.load([first, k])
        if x.dtype == tl.uint8 and KIND != "uint8":
            x = codecs.decode(_pinned(x, HOW), KIND)
        elif HOW.arithmetic == "tf32" or HOW.a == "uint8" or HOW.b == "uint8":
            x = _pinned(x, HOW)
    else:
        size: tl.constexpr = format_fact(KIND, "block_size")
        per_byte: tl.constexpr = 8 // element_fact(element_of(KIND), "bits")
        byte = (k // per_byte + tl.arange(0, HOW.block_k // per_byte)).to(tl.int64)
        where = locate(data, data_strides, group, row, byte, rows, tl.cdiv(K, per_byte), 16 if HOW.aligned else 1)
        codes = _pinned(tl.load(*where, other=0), HOW)
        if per_byte == 2:
            codes = codecs.unpack(codes)
            if not HOW.aligned:
                codes = tl.where(index[None, :] < K, codes, 0)
        block = (k // size + tl.arange(0, HOW.block_k // size)).to(tl.int64)
        scale = tl.load(*locate(scales, scales_strides, group, row, block, rows, tl.cdiv(K, size), 1), other=0)
        x = codecs.dequantize(tl.reshape(codes, (ROWS, HOW.block_k // size, size)), scale[:, :, None], KIND, tl.float32)
        x = tl.reshape(x, (ROWS, HOW.block_k))
    if HOW.arithmetic != "int8" and not x.dtype.is_fp8():
        x = _converted(x, HOW.arithmetic)
    return x


@triton.jit
def _integer_step(sums: tl.tensor, a: tl.tensor, b: tl.tensor) -> tl.tensor:
    """`tl.dot` takes only int8, so a uint8 goes in as itself less 128, and the difference is added back."""
    if a.dtype == tl.uint8:
        sums += 128 * tl.sum(b.to(tl.int32), axis=1)[:, None]
        a = (a ^ 128).to(tl.int8, bitcast=True)
    if b.dtype == tl.uint8:
        sums += 128 * tl.sum(a.to(tl.int32), axis=1)[None, :]
        b = (b ^ 128).to(tl.int8, bitcast=True)
    return tl.dot(b, tl.trans(a), sums, out_dtype=tl.int32)


@triton.jit
def _step(
    sums: tl.tensor, a: tl.tuple, b: tl.tuple, tile: tl.tuple, sizes: tl.tuple, k: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    group, row, column = tile
    M, N, K = sizes
    left = _load(a, (0, row, k), (M, K), HOW.a, HOW.block_m, HOW)
    right = _load(b, (group, column, k), (N, K), HOW.b, HOW.block_n, HOW)
    if HOW.arithmetic == "int8":
        return _integer_step(sums, left, right)
    elif left.dtype.is_fp8():
        return tl.dot(right, tl.trans(left), sums, max_num_imprecise_acc=HOW.block_k)
    else:
        return tl.dot(right, tl.trans(left), sums, input_precision="tf32" if HOW.ptx else "ieee", out_dtype=sums.dtype)


@triton.jit
def _sum_tile(
    a: tl.tuple, b: tl.tuple, tile: tl.tuple, sizes: tl.tuple, start: tl.tensor, stop: tl.tensor, HOW: tl.constexpr
) -> tl.tensor:
    """The sums over steps `start` to `stop` of K, as (block_n, block_m)."""
    kind: tl.constexpr = (
        tl.int32 if HOW.arithmetic == "int8" else tl.float16 if HOW.arithmetic == "half" else tl.float32
    )
    sums = tl.zeros((HOW.block_n, HOW.block_m), kind)
    if _INTERPRETED:
        # Triton 3.6's interpreter has no `range` over a run-time bound, and its compiler pipelines no `while`.
        while start < stop:
            sums = _step(sums, a, b, tile, sizes, start * HOW.block_k, HOW)
            start += 1
    else:
        for step in range(start, stop):
            sums = _step(sums, a, b, tile, sizes, step * HOW.block_k, HOW)
    return sums.to(tl.float32) if HOW.arithmetic == "half" else sums


@triton.jit
def _store(
    sums: tl.tensor, out: tl.tensor, strides: tl.tuple, at: tl.tuple, limits: tl.tuple, HOW: tl.constexpr
) -> None:
    split, row, column = at
    n, m = column.to(tl.int64) + tl.arange(0, sums.shape[0]), row.to(tl.int64) + tl.arange(0, sums.shape[1])
    values = codecs.narrow(sums, out.dtype.element_ty)
    if HOW.ptx:
        # Triton 3.6 cannot transpose a cluster's sums, and on AMD it stores 16 bits at a time unless they are.
        where, inside = locate(
            out, (strides[0], strides[2], strides[1]), split, n, m, limits[1], limits[0], HOW.out_align
        )
    else:
        where, inside = locate(out, strides, split, m, n, limits[0], limits[1], HOW.out_align)
        values = tl.trans(values)
    tl.store(where, values, inside)


@triton.jit
def _find_group(
    offsets: tl.tensor, groups: tl.tensor, M: tl.tensor, across: tl.tensor, HOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """This program's group and its tile within that. A program past the last tile gets a group past the last."""
    each = tl.arange(0, HOW.groups)
    start, end = group_bounds(offsets, tl.minimum(each, groups - 1), M)
    tiles = tl.where(each < groups, tl.cdiv(end - start, HOW.block_m) * across, 0)
    before = tl.cumsum(tiles) <= tl.program_id(0)
    return tl.sum(before.to(tl.int32)), tl.program_id(0) - tl.sum(tl.where(before, tiles, 0))


_STRIDED = ("out", "a", "a_scales", "b", "b_scales")
_SIZES = [f"{name}_{axis}" for name in _STRIDED for axis in ("batch", "row", "step")]
_SIZES += ["a_scales", "b_scales", "a_scale", "b_scale", "b_scale_group", "bias"]
_SIZES += ["offsets", "groups", "M", "N", "K", "steps"]


@triton.jit(do_not_specialize=_SIZES)
def gemm_kernel(
    out: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor, out_step: tl.tensor,
    a: tl.tensor, a_batch: tl.tensor, a_row: tl.tensor, a_step: tl.tensor,
    a_scales: tl.tensor, a_scales_batch: tl.tensor, a_scales_row: tl.tensor, a_scales_step: tl.tensor,
    b: tl.tensor, b_batch: tl.tensor, b_row: tl.tensor, b_step: tl.tensor,
    b_scales: tl.tensor, b_scales_batch: tl.tensor, b_scales_row: tl.tensor, b_scales_step: tl.tensor,
    a_scale: tl.tensor, b_scale: tl.tensor, b_scale_group: tl.tensor, bias: tl.tensor,
    offsets: tl.tensor, groups: tl.tensor, M: tl.tensor, N: tl.tensor, K: tl.tensor, steps: tl.tensor,
    HOW: tl.constexpr,
) -> None:  # fmt: skip
    """A program sums one tile over one slice of K, `steps` blocks long. Each slice has its own batch of `out`."""
    if offsets is None:
        group, index, found = groups * 0, tl.program_id(0), True
    else:
        group, index = _find_group(offsets, groups, M, tl.cdiv(N, HOW.block_n), HOW)
        found = group < groups
    if found:
        start, end = group_bounds(offsets, group, M)
        row, column, split = place_tile(index, end - start, N, HOW.block_m, HOW.block_n)
        if offsets is not None:
            row += start
        if HOW.descriptors == "device":
            left = tl.make_tensor_descriptor(a, [M, K], [a_row, 1], [HOW.block_m, HOW.block_k])
            right = tl.make_tensor_descriptor(b, [N, K], [b_row, 1], [HOW.block_n, HOW.block_k])
        else:
            left, right = a, b
        sums = _sum_tile(
            (left, (a_batch, a_row, a_step), a_scales, (a_scales_batch, a_scales_row, a_scales_step)),
            (right, (b_batch, b_row, b_step), b_scales, (b_scales_batch, b_scales_row, b_scales_step)),
            (group.to(tl.int64), row, column),
            (end, N, K),
            split * steps,
            tl.minimum(split * steps + steps, tl.cdiv(K, HOW.block_k)),
            HOW,
        )
        rows = tl.minimum(row + tl.arange(0, HOW.block_m), M - 1)[None, :] if HOW.by_row else None
        sums = apply_outer_scales(sums, a_scale, rows, b_scale, group * b_scale_group)
        sums = add_bias(sums, bias, group, column + tl.arange(0, HOW.block_n)[:, None], N)
        _store(sums, out, (out_batch, out_row, out_step), (split.to(tl.int64), row, column), (end, N), HOW)


@triton.jit
def _address(word: tl.tensor, like: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    address = tl.load(word).to(like.dtype)
    if ALIGNED:
        address = tl.multiple_of(address, 16)
    return address


ENTRY_WORDS = tl.constexpr(21)
_LIKE = ["out", "a", "a_scales", "a_scale", "b", "b_scales", "b_scale"]


@triton.jit(do_not_specialize=[*_LIKE, "problems"])
def gemm_list_kernel(
    table: tl.tensor, problems: tl.tensor, out: tl.tensor,
    a: tl.tensor, a_scales: tl.tensor, a_scale: tl.tensor, b: tl.tensor, b_scales: tl.tensor, b_scale: tl.tensor,
    HOW: tl.constexpr,
) -> None:  # fmt: skip
    """The other pointers only give types. An entry is: first program, M, N, K, out, then a and b with their scales."""
    each = tl.arange(0, HOW.groups)
    started = (tl.load(table + each * ENTRY_WORDS, each < problems) <= tl.program_id(0)) & (each < problems)
    entry = table + (tl.sum(started.to(tl.int32)) - 1) * ENTRY_WORDS
    index = tl.program_id(0) - tl.load(entry).to(tl.int32)
    M, N, K = tl.load(entry + 1).to(tl.int32), tl.load(entry + 2).to(tl.int32), tl.load(entry + 3).to(tl.int32)
    row, column, split = place_tile(index, M, N, HOW.block_m, HOW.block_n)
    left = (
        _address(entry + 7, a, HOW.aligned),
        (0, tl.load(entry + 8), None if HOW.aligned else tl.load(entry + 9)),
        None if a_scales is None else _address(entry + 10, a_scales, False),
        (0, tl.load(entry + 11), tl.load(entry + 12)),
    )
    right = (
        _address(entry + 14, b, HOW.aligned),
        (0, tl.load(entry + 15), None if HOW.aligned else tl.load(entry + 16)),
        None if b_scales is None else _address(entry + 17, b_scales, False),
        (0, tl.load(entry + 18), tl.load(entry + 19)),
    )
    sums = _sum_tile(left, right, (0, row, column), (M, N, K), split, tl.cdiv(K, HOW.block_k), HOW)
    left_scale = None if a_scale is None else _address(entry + 13, a_scale, False)
    right_scale = None if b_scale is None else _address(entry + 20, b_scale, False)
    _store(
        apply_outer_scales(sums, left_scale, None, right_scale, 0),
        _address(entry + 4, out, HOW.out_align > 1),
        (0, tl.load(entry + 5), None if HOW.out_align > 1 else tl.load(entry + 6)),
        (0, row, column),
        (M, N),
        HOW,
    )
