"""Launches the portable GEMM: dense, grouped by offsets, or for a list of problems."""

import contextvars
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from mxgpu._arguments import ROW_FP8
from mxgpu._gemm import memory
from mxgpu._gemm.config import GemmConfig, slice_length
from mxgpu._gemm.operands import DTYPES, Operand
from mxgpu._gemm.portable_kernel import gemm_kernel, gemm_list_kernel
from mxgpu._gemm.problem import most_tiles
from mxgpu._launch import Target, ceil_div, launch

# A CUDA graph copies its table from the same host memory on every replay, so that memory must outlive the call.
_captured_tables: list[torch.Tensor] = []


class _How(NamedTuple):
    by_row: tl.constexpr
    a: tl.constexpr
    b: tl.constexpr
    arithmetic: tl.constexpr
    ptx: tl.constexpr
    pins: tl.constexpr
    block_m: tl.constexpr
    block_n: tl.constexpr
    block_k: tl.constexpr
    descriptors: tl.constexpr
    groups: tl.constexpr
    aligned: tl.constexpr
    out_align: tl.constexpr


@functools.cache
def _constants(
    a: str, b: str, arithmetic: str, config: GemmConfig, target: Target, groups: int, aligned: bool, out_align: int
) -> dict[str, Any]:
    pins = target.sm > 0 and target.sm // 10 not in (10, 11)  # tcgen05 takes no operand from registers
    tile = config.block_m, config.block_n, config.block_k
    capacity = max(256, triton.next_power_of_2(groups))
    kinds = a == ROW_FP8, "e4m3" if a == ROW_FP8 else a, b
    how = (*kinds, arithmetic, target.sm > 0, pins, *tile, config.descriptors or "none", capacity, aligned, out_align)
    options = {"num_warps": config.warps, "num_stages": config.stages, "num_ctas": config.cluster}
    return {"HOW": _How(*map(tl.constexpr, how)), **options}


def _readable(operand: Operand, arithmetic: str, target: Target) -> Operand:
    operand = operand.in_layouts()
    if arithmetic == "fp8" and not target.interpreted:
        return operand._replace(data=operand.data.view(DTYPES[operand.kind]))
    return operand


def _whole_bytes(operand: Operand) -> bool:
    return operand.shape[-1] % 2 == 0 or operand.shape[-1] == operand.data.shape[-1] != 1


def _scales(operand: Operand) -> tuple[Any, ...]:
    return (None,) * 4 if operand.scales is None else (operand.scales, *memory.strides_of(operand.scales))


def run(
    out: torch.Tensor,
    a: Operand,
    b: Operand,
    offsets: torch.Tensor | None,
    bias: torch.Tensor | None,
    arithmetic: str,
    config: GemmConfig,
    target: Target,
) -> None:
    (m, n), k = out.shape, a.shape[-1]
    a, b = _readable(a, arithmetic, target), _readable(b, arithmetic, target)
    left, right = (a.data, b.data) if config.descriptors is None else (memory.for_tma(a.data), memory.for_tma(b.data))
    # One variant for every kind of misalignment keeps the number of compilations small. A group starts on any row.
    found = memory.aligned_strides(left, column_major=offsets is None), memory.aligned_strides(right)
    aligned = None not in found and _whole_bytes(a) and _whole_bytes(b) and config.descriptors is None
    left_strides, right_strides = found if aligned else (memory.strides_of(left), memory.strides_of(right))
    if config.descriptors is not None:
        left_strides, right_strides = (0, left.stride(0), None), (0, right.stride(0), None)
    if config.descriptors == "host":
        left = TensorDescriptor.from_tensor(left, [config.block_m, config.block_k])
        right = TensorDescriptor.from_tensor(right, [config.block_n, config.block_k])

    result = out if config.split == 1 else memory.empty_slices(out, config.split)
    result_strides = memory.aligned_strides(result, column_major=offsets is None)
    out_align = 16 // result.element_size() if result_strides else 1
    groups = 1 if offsets is None else b.shape[0]
    grid = (most_tiles(config, m, n, groups) * config.split,)
    arguments = (
        *(result, *(result_strides or memory.strides_of(result))),
        *(left, *(left_strides or ()), *_scales(a), right, *(right_strides or ()), *_scales(b)),
        *((*memory.outer_scales(a, b), bias) if config.split == 1 else (None, None, 0, None)),
        *(offsets, groups, m, n, k, slice_length(config, k) // config.block_k),
    )
    constants = _constants(a.kind, b.kind, arithmetic, config, target, groups, aligned, out_align)
    constants = constants | memory.rounding_apart(bias)
    if config.descriptors == "device":
        # The allocator is set in a copy of the context, so that the caller's own stays in place.
        context = contextvars.copy_context()
        context.run(triton.set_allocator, lambda size, *_: out.new_empty(size, dtype=torch.uint8))
        context.run(launch, gemm_kernel, grid, *arguments, **constants)
    else:
        launch(gemm_kernel, grid, *arguments, **constants)
    if config.split > 1:
        memory.add_slices(out, result, a, b, bias, target)


def _words(matrix: torch.Tensor | None) -> tuple[int, ...]:
    return (0, 0, 0) if matrix is None else (matrix.data_ptr(), *memory.strides_of(matrix)[1:])


def _to_device(entries: list[list[int]], device: torch.device) -> torch.Tensor:
    if device.type != "cuda":
        return torch.tensor(entries, dtype=torch.int64).to(device)
    table = torch.tensor(entries, dtype=torch.int64, device="cpu", pin_memory=True)
    if torch.cuda.is_current_stream_capturing():
        _captured_tables.append(table)
    return table.to(device, non_blocking=True)


def run_list(
    problems: Sequence[tuple[torch.Tensor, Operand, Operand]], arithmetic: str, config: GemmConfig, target: Target
) -> None:
    """Every result has elements."""
    if target.interpreted and problems[0][0].is_cuda:
        raise ValueError("a: expected tensors on the CPU, because the interpreter follows their addresses")
    problems = [(out, _readable(a, arithmetic, target), _readable(b, arithmetic, target)) for out, a, b in problems]
    entries, programs, aligned, out_aligned = [], 0, True, True
    for out, a, b in problems:
        entry = [programs, *out.shape, a.shape[1], *_words(out)]
        for operand in (a, b):
            entry += [*_words(operand.data), *_words(operand.scales)]
            entry.append(0 if operand.outer_scale is None else operand.outer_scale.data_ptr())
            aligned &= bool(memory.aligned_strides(operand.data, column_major=False)) and _whole_bytes(operand)
        out_aligned &= bool(memory.aligned_strides(out, column_major=False))
        entries.append(entry)
        programs += ceil_div(out.shape[0], config.block_m) * ceil_div(out.shape[1], config.block_n)
    out, a, b = problems[0]
    out_align = 16 // out.element_size() if out_aligned else 1
    constants = _constants(a.kind, b.kind, arithmetic, config, target, len(entries), aligned, out_align)
    table = _to_device(entries, out.device)
    launch(gemm_list_kernel, (programs,), table, len(entries), out, *a[:3], *b[:3], **constants)
