"""Tables of checked timings, printed as Markdown while they are measured."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import ml_dtypes
import numpy as np
import torch

import mxgpu
import mxref
from benchmarks.timing import microseconds


@dataclass
class Table:
    """Cells are text, or times in µs with NaN for a peer that gave none."""

    title: str
    columns: Sequence[str]
    rows: list[list[str | float]] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    missed: int = 0

    def __post_init__(self) -> None:
        print(f"\n### {self.title}\n\n| {' | '.join(self.columns)} |\n{'|---' * len(self.columns)}|")

    def add(self, *cells: str | float) -> None:
        self.rows.append(list(cells))
        print(f"| {' | '.join(map(_text, cells))} |", flush=True)

    def verdict(self, reached: float, target: float, unit: str) -> str:
        """`reached` must be at least `target`. `unit` formats both, as in "{:.0%} of copy"."""
        if reached != reached:
            return f"{unit.format(target)}: no peer to compare with"
        self.missed += reached < target
        return f"{unit.format(target)}: {'met' if reached >= target else '**missed**'}"

    def peer(self, name: str, make: Callable[[], Callable[[], Any]], check: Callable[[Any], None]) -> float:
        """The time of another library's call. Its absence, failure or wrong result costs this figure alone."""
        try:
            return checked_time(make(), check)
        except Exception as error:
            note = f"{name}: {type(error).__name__}: {' '.join(str(error).split())[:200]}"
            self.notes += [note] * (note not in self.notes)
            return float("nan")

    def close(self) -> "Table":
        for note in self.notes:
            print(f"\nNot measured: {note}")
        return self


def _text(cell: str | float) -> str:
    if isinstance(cell, str):
        return cell
    return "n/a" if cell != cell else f"{cell:,.{int(cell < 100)}f}"


def times(ratio: float) -> str:
    return "n/a" if ratio != ratio else f"{ratio:.2f}×"


def checked_time(call: Callable[[], Any], check: Callable[[Any], None]) -> float:
    """The time of `call`, after `check` has accepted what the timed graph wrote."""
    last: dict[str, Any] = {}
    time = microseconds(lambda: last.update(result=call()))
    check(last["result"])
    return time


def sample(length: int, count: int) -> torch.Tensor:
    """About `count` indices from the first to the last, at an odd step so that they visit every lane of a tile."""
    return torch.cat([torch.arange(0, length, length // count | 1), torch.tensor([length - 1])]).unique().cuda()


def on_host(tensor: torch.Tensor) -> np.ndarray:
    if tensor.dtype == torch.bfloat16:
        return tensor.view(torch.int16).cpu().numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy()


def lines_on_host(mx: mxgpu.MXTensor, lines: torch.Tensor) -> mxref.MXArray:
    """Some rows of a matrix whose blocks run along them. They must make up whole tiles, in order."""
    codes = on_host(mx.data[lines])
    codes = mxref.unpack(codes, "e2m1") if codes.shape[1] < mx.shape[1] else codes
    tensor_scale = None if mx.tensor_scale is None else on_host(mx.tensor_scale)
    scales = mx.scales[(lines // mxref.get_format(mx.format).block_rows).unique_consecutive()]
    return mxref.MXArray(codes, on_host(scales), mx.format, tensor_scale=tensor_scale)


def require(holds: object, what: str) -> None:
    if not holds:
        raise AssertionError(f"{what} differs from the reference")
