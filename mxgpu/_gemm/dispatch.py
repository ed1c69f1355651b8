"""The operations behind `gemm` and `grouped_gemm`: settle the configuration, and hand over to its kernel."""

from collections.abc import Sequence

import torch

from mxgpu._gemm import hopper, portable, table
from mxgpu._gemm.config import GemmConfig, from_text
from mxgpu._gemm.operands import Operand
from mxgpu._gemm.problem import Problem
from mxgpu._launch import operation, target_of
from mxgpu._replay import replayed


def _supported(problem: Problem) -> Problem:
    if problem.arithmetic == "fp8" and problem.target.sm < 89 and not problem.target.interpreted:
        raise NotImplementedError("accumulate: 'fp8' needs an NVIDIA GPU of sm89 or later")
    return problem


def problem_of(a: Operand, b: Operand, arithmetic: str) -> Problem:
    form, groups = ("dense", 1) if len(b.shape) == 2 else ("offsets", b.shape[0])
    sizes = a.shape[0], b.shape[-2], a.shape[1]
    return _supported(Problem(a.kind, b.kind, b.is_prepared, arithmetic, form, groups, *sizes, target_of(a.data)))


def list_problem_of(a: Sequence[Operand], b: Sequence[Operand], arithmetic: str) -> Problem:
    sizes = sum(each.shape[0] for each in a), max(each.shape[0] for each in b), max(each.shape[1] for each in a)
    return _supported(Problem(a[0].kind, b[0].kind, False, arithmetic, "list", len(a), *sizes, target_of(a[0].data)))


def settled(problem: Problem, forced: str | None) -> GemmConfig:
    if forced is None:
        return table.choose(problem)
    config = from_text(forced)
    if missing := table.obstacle(config, problem):
        raise ValueError(f"config: {config} needs {missing}")
    return config


def _check_edges(edges: list[int], rows: int) -> None:
    if edges[0] != 0 or edges[-1] != rows:
        raise ValueError(f"offsets: expected them to run from 0 to the {rows} rows of a; got {edges[0]} to {edges[-1]}")
    if edges != sorted(edges):
        raise ValueError("offsets: expected them never to decrease")


def _empty_sums(out: torch.Tensor, offsets: torch.Tensor | None, bias: torch.Tensor | None) -> torch.Tensor:
    if bias is None:
        return out.new_zeros(())
    if offsets is not None:
        rows = torch.arange(len(out), dtype=offsets.dtype, device=out.device)
        bias = bias[torch.searchsorted(offsets[1:-1], rows, right=True)]
    return bias + 0.0


@operation("out")
@replayed
def multiply(
    out: torch.Tensor, offsets: torch.Tensor | None, bias: torch.Tensor | None, arithmetic: str, forced: str | None,
    a: torch.Tensor, a_scales: torch.Tensor | None, a_scale: torch.Tensor | None, a_kind: str, a_shape: Sequence[int],
    a_layout: str | None, a_scale_layout: str | None,
    b: torch.Tensor, b_scales: torch.Tensor | None, b_scale: torch.Tensor | None, b_kind: str, b_shape: Sequence[int],
    b_layout: str | None, b_scale_layout: str | None,
) -> None:  # fmt: skip
    left = Operand(a, a_scales, a_scale, a_kind, a_shape, a_layout, a_scale_layout)
    right = Operand(b, b_scales, b_scale, b_kind, b_shape, b_layout, b_scale_layout)
    problem = problem_of(left, right, arithmetic)
    config = settled(problem, forced)
    if offsets is not None and offsets.is_cpu:
        _check_edges(offsets.tolist(), problem.m)
    if out.numel() == 0 or problem.k == 0:
        out.copy_(_empty_sums(out, offsets, bias))
    elif config.kernel == "portable":
        portable.run(out, left, right, offsets, bias, arithmetic, config, problem.target)
    else:
        hopper.run(out, left, right, offsets, bias, config, problem.target)


@operation("out")
def multiply_list(
    out: list[torch.Tensor], arithmetic: str, forced: str | None, depths: Sequence[int],
    a: list[torch.Tensor], a_scales: list[torch.Tensor | None], a_scale: list[torch.Tensor | None], a_kind: str,
    b: list[torch.Tensor], b_scales: list[torch.Tensor | None], b_scale: list[torch.Tensor | None], b_kind: str,
) -> None:  # fmt: skip
    """The operands are in the plain layout."""
    left = [Operand(a[i], a_scales[i], a_scale[i], a_kind, (len(a[i]), k)) for i, k in enumerate(depths)]
    right = [Operand(b[i], b_scales[i], b_scale[i], b_kind, (len(b[i]), k)) for i, k in enumerate(depths)]
    problem = list_problem_of(left, right, arithmetic)
    config = settled(problem, forced)
    if problems := [each for each in zip(out, left, right, strict=True) if each[0].numel()]:
        portable.run_list(problems, arithmetic, config, problem.target)
