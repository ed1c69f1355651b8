"""`gemm`, `grouped_gemm` and the questions that can be asked about them: check the arguments and make the results."""

from collections.abc import Sequence
from typing import Any, TypeAlias, TypeVar, overload

import torch

from mxgpu._arguments import FLOATS, ROW_FP8, as_plain, check_device, check_dtype, check_like, check_writable
from mxgpu._folding import fold
from mxgpu._gemm import dispatch, table
from mxgpu._gemm.config import GemmConfig, accumulator_of, to_text
from mxgpu._gemm.operands import Operand, arithmetic_of, as_operand, folded, sums_of
from mxgpu._gemm.problem import Problem
from mxgpu._launch import on_hopper
from mxgpu._layouts import FOLDED, PREPARED
from mxgpu._tensor import MXTensor

Matrix: TypeAlias = torch.Tensor | MXTensor
_Weight = TypeVar("_Weight", bound=Matrix)


def gemm(
    a: Matrix,
    b: Matrix,
    out_dtype: torch.dtype | None = None,
    *,
    out: torch.Tensor | None = None,
    accumulate: str | torch.dtype = "float32",
    config: GemmConfig | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor:
    """The product of `a` (M, K) and `b` (N, K), as (M, N). The same arguments give the same bits on every call.

    Args:
        a, b: An `MXTensor` with blocks along K, or a bfloat16, float16, FP8, int8 or uint8 tensor. Any strides.
        out_dtype: bfloat16 (the default), float16 or float32. Integers give int32.
        out: Where to write the result, with any strides.
        accumulate: "float32"; "float16" for two float16 operands; "fp8" for the FP8 tensor core's short sums.
        config: Forces a configuration.
        bias: (N,) float32, added in float32 after every scale and before the result is rounded.
    """
    return _product(*_pair(a, b, ("N", "K"), accumulate), None, out_dtype, out, accumulate, config, bias)


@overload
def grouped_gemm(
    a: Matrix, b: Matrix, offsets: torch.Tensor, out_dtype: torch.dtype | None = None, *,
    out: torch.Tensor | None = None, accumulate: str | torch.dtype = "float32", config: GemmConfig | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor: ...  # fmt: skip
@overload
def grouped_gemm(
    a: Sequence[Matrix], b: Sequence[Matrix], offsets: None = None, out_dtype: torch.dtype | None = None, *,
    out: Sequence[torch.Tensor] | None = None, accumulate: str | torch.dtype = "float32",
    config: GemmConfig | None = None,
) -> list[torch.Tensor]: ...  # fmt: skip
def grouped_gemm(
    a: Any,
    b: Any,
    offsets: torch.Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *,
    out: Any = None,
    accumulate: str | torch.dtype = "float32",
    config: GemmConfig | None = None,
    bias: torch.Tensor | None = None,
) -> torch.Tensor | list[torch.Tensor]:
    """Many products in one launch, in either of two forms. The keywords are those of `gemm`.

    With `offsets`, rows `offsets[g]:offsets[g + 1]` of `a` (rows, K) meet `b[g]` of `b` (groups, N, K). The host never
    reads offsets that are on a GPU, so it cannot check that they run from 0 to `rows`: other rows are left unwritten.
    `bias` is (groups, N).

    With lists, `a[i]` (M, K) meets `b[i]` (N, K), each pair with sizes of its own, and the result is a list.
    """
    if isinstance(a, list | tuple):
        if offsets is not None:
            raise ValueError("offsets: expected None, because a is a list of problems")
        if bias is not None:
            raise ValueError("bias: expected None, because a is a list of problems")
        return _list_product(*_pairs(a, b), out_dtype, out, accumulate, config)
    left, right = _pair(a, b, ("groups", "N", "K"), accumulate)
    if not isinstance(offsets, torch.Tensor):
        raise TypeError(f"offsets: expected a torch.Tensor on the device of a; got {type(offsets).__name__}")
    check_dtype("offsets", offsets.dtype, (torch.int32, torch.int64))
    check_device("offsets", offsets, "a", left.data.device)
    groups = right.shape[0]
    if groups == 0:
        raise ValueError(f"b: expected at least one group; got shape {tuple(right.shape)}")
    if offsets.shape != (groups + 1,):
        raise ValueError(f"offsets: expected shape ({groups + 1},) for {groups} groups; got {tuple(offsets.shape)}")
    return _product(left, right, offsets.contiguous(), out_dtype, out, accumulate, config, bias)


def prepare(weight: _Weight, *, accumulate: str | torch.dtype = "float32") -> _Weight:
    """The same numbers in the layout in which `gemm` and `grouped_gemm` read `b` fastest on its device.

    `accumulate` is what they will be given. For "fp8" and mxfp4 this waits for the device, to see if the weight folds.
    """
    stacked = len(getattr(weight, "shape", ())) > 2
    operand = as_operand("weight", weight, ("groups", "N", "K") if stacked else ("N", "K"))
    for_fp8 = sums_of(accumulate) == "fp8" and operand.kind == "mxfp4"
    result: Any = weight
    if not isinstance(weight, MXTensor):
        result = result.contiguous()
    elif weight.format in PREPARED and weight.shape[-1] % 2 == 0 and on_hopper(operand.data):
        result = _prepare_for_fp8(weight.to_layout()) if for_fp8 else weight.to_layout(*PREPARED[weight.format])
    else:
        result = weight.to_layout().contiguous()
    prepared: _Weight = result
    return prepared


def _prepare_for_fp8(plain: MXTensor) -> MXTensor:
    folding = fold(plain.data, plain.scales)
    prepared = plain.to_layout(*PREPARED["mxfp4" if folding is None else FOLDED])
    prepared._folding = folding
    return prepared


def gemm_configs(
    a: Matrix | Sequence[Matrix], b: Matrix | Sequence[Matrix], *, accumulate: str | torch.dtype = "float32"
) -> list[GemmConfig]:
    """Configurations that `gemm` or `grouped_gemm` can run on these operands. The first is the one it selects."""
    return table.candidates(_problem(a, b, accumulate))


def gemm_accumulator(
    a: Matrix | Sequence[Matrix],
    b: Matrix | Sequence[Matrix],
    *,
    accumulate: str | torch.dtype = "float32",
    config: GemmConfig | None = None,
) -> str:
    """How this product is summed, as an `accumulator` for `mxref.gemm`.

    On a Hopper GPU the model gives every bit. Elsewhere it gives the bound, through `mxref.error_bound`.
    """
    problem = _problem(a, b, accumulate)
    model = accumulator_of(dispatch.settled(problem, to_text(config)), problem.arithmetic, problem.k, problem.target)
    return f"{model},scales=last" if problem.a == ROW_FP8 else model


def _pair(
    a: Matrix, b: Matrix, b_axes: Sequence[str], accumulate: str | torch.dtype, index: str = ""
) -> tuple[Operand, Operand]:
    left, right = as_operand(f"a{index}", a, ("M", "K")), as_operand(f"b{index}", b, b_axes)
    check_device(f"b{index}", right.data, f"a{index}", left.data.device)
    if left.shape[-1] != right.shape[-1]:
        raise ValueError(
            f"b{index}: expected shape ({', '.join(b_axes)}) with K = {left.shape[-1]} as in a{index} "
            f"{tuple(left.shape)}; got {tuple(right.shape)}"
        )
    if right.kind == ROW_FP8 or (index and left.kind == ROW_FP8):
        raise ValueError(
            f"{'b' if right.kind == ROW_FP8 else 'a'}{index}: {ROW_FP8} is taken only as a, and not in a list"
        )
    return left, folded(b, right) if left.kind == ROW_FP8 and sums_of(accumulate) == "fp8" else right


def _pairs(a: Sequence[Matrix], b: Any) -> tuple[list[Operand], list[Operand]]:
    if not isinstance(b, list | tuple) or len(b) != len(a) or len(a) == 0:
        found = f"{len(b)} matrices" if isinstance(b, list | tuple) else type(b).__name__
        raise ValueError(f"b: expected a list as long as a, which has {len(a)}, and at least one; got {found}")
    pairs = [_pair(a[i], b[i], ("N", "K"), "float32", f"[{i}]") for i in range(len(a))]
    for i, pair in enumerate(pairs):
        for name, operand, first in zip("ab", pair, pairs[0], strict=True):
            check_device(f"{name}[{i}]", operand.data, "a[0]", first.data.device)
            if operand.kind != first.kind:
                raise TypeError(f"{name}[{i}]: expected {first.kind} as in {name}[0]; got {operand.kind}")
    return [pair[0] for pair in pairs], [pair[1] for pair in pairs]


def _problem(a: Any, b: Any, accumulate: str | torch.dtype) -> Problem:
    if isinstance(a, list | tuple):
        lefts, rights = _pairs(a, b)
        return dispatch.list_problem_of(lefts, rights, arithmetic_of(lefts[0].kind, rights[0].kind, accumulate))
    left, right = _pair(a, b, ("groups", "N", "K") if len(getattr(b, "shape", ())) > 2 else ("N", "K"), accumulate)
    return dispatch.problem_of(left, right, arithmetic_of(left.kind, right.kind, accumulate))


def _result(
    argument: str, out: torch.Tensor | None, dtype: torch.dtype | None, a: Operand, b: Operand, arithmetic: str
) -> torch.Tensor:
    shape = (a.shape[0], b.shape[-2])
    allowed, usual = ((torch.int32,), torch.int32) if arithmetic == "int8" else (FLOATS, torch.bfloat16)
    if dtype is not None:
        check_dtype("out_dtype", dtype, allowed)
    if out is None:
        return a.data.new_empty(*shape, dtype=usual if dtype is None else dtype)
    check_like(argument, out, shape, allowed if dtype is None else [dtype], "a", a.data.device)
    check_writable(argument, out)
    return out


def _product(
    a: Operand,
    b: Operand,
    offsets: torch.Tensor | None,
    dtype: torch.dtype | None,
    out: torch.Tensor | None,
    accumulate: str | torch.dtype,
    config: GemmConfig | None,
    bias: torch.Tensor | None,
) -> torch.Tensor:
    arithmetic = arithmetic_of(a.kind, b.kind, accumulate)
    out = _result("out", out, dtype, a, b, arithmetic)
    if bias is not None:
        if arithmetic == "int8":
            raise TypeError("bias: expected None, because a product of integers is int32")
        check_like("bias", bias, b.shape[:-1], [torch.float32], "a", a.data.device)
        bias = as_plain(bias).contiguous()
    dispatch.multiply(out, offsets, bias, arithmetic, to_text(config), *a, *b)
    return out


def _list_product(
    a: list[Operand],
    b: list[Operand],
    dtype: torch.dtype | None,
    out: Sequence[torch.Tensor] | None,
    accumulate: str | torch.dtype,
    config: GemmConfig | None,
) -> list[torch.Tensor]:
    arithmetic = arithmetic_of(a[0].kind, b[0].kind, accumulate)
    if out is not None and (not isinstance(out, list | tuple) or len(out) != len(a)):
        raise ValueError(f"out: expected a list of {len(a)} tensors, one for each problem")
    results: list[torch.Tensor] = []
    for i in range(len(a)):
        results.append(_result(f"out[{i}]", None if out is None else out[i], dtype, a[i], b[i], arithmetic))
        dtype = results[0].dtype
    fields: list[Any] = []
    for side in (a, b):
        plain = [operand.in_layouts() for operand in side]
        fields += [[operand[field] for operand in plain] for field in range(3)] + [side[0].kind]
    dispatch.multiply_list(results, arithmetic, to_text(config), [operand.shape[1] for operand in a], *fields)
    return results
