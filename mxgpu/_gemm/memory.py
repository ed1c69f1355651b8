"""How a GEMM's matrices lie in memory, and the workspaces that it needs."""

import torch

from mxgpu._arguments import ROW_FP8
from mxgpu._gemm.operands import Operand
from mxgpu._gemm.shared import add_slices_kernel
from mxgpu._launch import Target, ceil_div, launch, scratch

Strides = tuple[int | None, int | None, int | None]
_SUMS_PER_PROGRAM = 1024


def strides_of(matrix: torch.Tensor) -> tuple[int, int, int]:
    """Batch, row and step. An axis of one element gets 0, whatever torch says."""
    *batch, row, step = [stride if size > 1 else 0 for size, stride in zip(matrix.shape, matrix.stride(), strict=True)]
    return batch[0] if batch else 0, row, step


def aligned_strides(matrix: torch.Tensor, column_major: bool = True) -> Strides | None:
    """The strides with None for the contiguous axis, if whole 16-byte accesses cover the matrix."""
    batch, row, step = strides_of(matrix)
    width = 16 // matrix.element_size()
    if matrix.data_ptr() % 16 == 0 and batch % width == 0:
        if step == 1 and row % width == 0 and matrix.shape[-1] % width == 0:
            return batch, row, None
        if column_major and row == 1 and step % width == 0 and matrix.shape[-2] % width == 0:
            return batch, None, step
    return None


def empty_for_tma(like: torch.Tensor, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
    padded = ceil_div(shape[-1] * dtype.itemsize, 16) * 16 // dtype.itemsize
    return like.new_empty((*shape[:-1], padded), dtype=dtype)[..., : shape[-1]]


def suits_tma(matrix: torch.Tensor) -> bool:
    """Whether a tensor descriptor can describe it, with the matrices of a stack one below the other."""
    row, step = matrix.stride()[-2:]
    stacked = matrix.ndim == 2 or len(matrix) == 1 or matrix.stride(0) == matrix.shape[1] * row
    return stacked and step == 1 and row > 0 and (row * matrix.element_size() | matrix.data_ptr()) % 16 == 0


def for_tma(matrix: torch.Tensor) -> torch.Tensor:
    return matrix if suits_tma(matrix) else empty_for_tma(matrix, matrix.shape, matrix.dtype).copy_(matrix)


def outer_scales(a: Operand, b: Operand) -> tuple[torch.Tensor | None, torch.Tensor | None, int]:
    """Both pointers, and the step of b's from group to group."""
    per_group = len(b.shape) == 3 and b.outer_scale is not None and b.outer_scale.ndim > 0
    return a.outer_scale, b.outer_scale, b.outer_scale.stride(0) if b.outer_scale is not None and per_group else 0


def rounding_apart(bias: torch.Tensor | None) -> dict[str, bool]:
    """The compiler's option under which a scaled sum is rounded before the bias is added, as in the interpreter."""
    return {} if bias is None else {"enable_fp_fusion": False}


def empty_slices(out: torch.Tensor, split: int) -> torch.Tensor:
    dtype = torch.float32 if out.is_floating_point() else torch.int32
    return scratch(out, split * out.numel(), dtype).view(split, *out.shape)


def add_slices(
    out: torch.Tensor, slices: torch.Tensor, a: Operand, b: Operand, bias: torch.Tensor | None, target: Target
) -> None:
    split, m, n = slices.shape
    aligned = aligned_strides(out, column_major=False)
    early = target.sm >= 90
    launch(
        add_slices_kernel,
        (m * ceil_div(n, _SUMS_PER_PROGRAM),),
        *(out, *(aligned or strides_of(out))[1:], slices, a.outer_scale, b.outer_scale, bias, m, n),
        SPLIT=split,
        BLOCK=_SUMS_PER_PROGRAM,
        ALIGN=16 // out.element_size() if aligned else 1,
        EARLY=early,
        BY_ROW=a.kind == ROW_FP8,
        num_warps=4 if target.sm else 2,
        **rounding_apart(bias),
        **({"launch_pdl": True} if early else {}),
    )
