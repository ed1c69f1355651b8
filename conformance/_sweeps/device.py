"""One chunk of a sweep, in the worker.

Along a span the reference is monotonic. So if a subject gives one result for a run of blocks, and that result is right
for the first and the last of them, it is right for all. The device finds the runs, and only their ends come back to be
judged against `mxref`.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from conformance._core.case import Case, Operand, Outputs
from conformance._core.signature import Signature
from conformance._diagnosis.referee import Referee
from conformance._sweeps.spans import INFINITY, SIGN, Span
from conformance._worker.tensors import to_array

_WIDTH = 4096
_ELEMENTS_A_CPU_CALL = 1 << 21
# Room for a subject that makes a dozen float32 copies of its input, and for other workers.
_GPU_BYTES_AN_ELEMENT = 128
_BLOCKS_A_CASE = 2048
_CASES_A_CHUNK = 3

# The argument above fails where one end of a run is free to be anything, so runs are also cut after zero, and finely
# in the top binade, where an element times its scale can leave float32.
_CUTS = np.array([1, *range(INFINITY - (1 << 23), INFINITY, 1 << 15)])


def _shape(signature: Signature, blocks: int, block: int, width: int) -> tuple[int, int]:
    """The least rows of about `width` that hold these blocks, or as many as the subject takes."""
    step = math.lcm(block, signature.steps["k"])
    k = max(min(width, signature.dimension("k").limit) // step, 1) * step
    return signature.dimension("rows").fit(math.ceil(blocks * block / k)), k


def sweep(function: Callable[..., Any], device: str, params: Mapping[str, Any], chunk: int) -> tuple[int, list[Case]]:
    """How many patterns were checked, and a few small cases that hold wrong ones."""
    referee = Referee(params["subject"])
    referee.restore(params["state"])
    span, template, block = params["spans"][chunk], params["template"], params["block"]
    keywords = {
        name: torch.tensor(value.array, device=device) if isinstance(value, Operand) else value
        for name, value in referee.signature.call(template).kwargs.items()
    }

    def call(x: torch.Tensor) -> Sequence[Any]:
        result = function(x, **keywords)
        return result if isinstance(result, tuple | list) else (result,)

    rows, k = _shape(referee.signature, min(span.blocks, _elements_a_call(device) // block), block, _WIDTH)
    count = rows * k // block
    failing: list[Case] = []
    for first in range(0, span.blocks, count):
        x = _fill(span, torch.arange(first, first + count, dtype=torch.int32, device=device), block)
        parts = [_per_block(part, count) for part in call(x.view(rows, k))]
        for ends, shape in _batches(_run_ends(parts, span, first), referee.signature, block):
            if len(failing) == _CASES_A_CHUNK:
                return span.patterns, failing
            # Made again, in case the subject wrote over its input.
            small = _fill(span, ends.cpu().int() + first, block).view(shape)
            case = template.with_arrays(x=small.numpy())
            if referee.judge(case, _matrices((part[ends] for part in parts), shape[0])).mismatch is None:
                continue
            if referee.judge(case, _matrices(call(small.to(device, copy=True)), shape[0])).mismatch is None:
                raise RuntimeError(
                    f"a {rows} × {k} input of the magnitudes from 0x{span.start:08X} gave wrong results, but the same"
                    " blocks are right in a small one: the fault depends on the size, the position or the call"
                )
            failing.append(case)
    return span.patterns, failing


def _elements_a_call(device: str) -> int:
    if device == "cpu":
        return _ELEMENTS_A_CPU_CALL
    room: int = torch.cuda.get_device_properties(device).total_memory // _GPU_BYTES_AN_ELEMENT
    return 1 << (room.bit_length() - 1)


def _fill(span: Span, blocks: torch.Tensor, block: int) -> torch.Tensor:
    """The float32 blocks at these int32 positions in the span."""
    lanes = len(span.lanes)
    offsets = (blocks * lanes)[:, None] + torch.arange(lanes, dtype=torch.int32, device=blocks.device)
    bits = torch.full((len(blocks), block), span.filler, dtype=torch.int32, device=blocks.device)
    first = span.start - SIGN if span.negative else span.start
    bits[:, span.lanes.start : span.lanes.stop] = offsets.clamp_(max=span.patterns - 1).add_(first)
    return bits.view(torch.float32)


def _per_block(output: Any, blocks: int) -> torch.Tensor:
    if isinstance(output, np.ndarray):
        output = np.array(output, order="C").view(np.uint8)
    return torch.as_tensor(output).view(torch.uint8).reshape(blocks, -1)


def _matrices(outputs: Iterable[Any], rows: int) -> Outputs:
    return tuple(to_array(_per_block(output, rows)) for output in outputs)


def _run_ends(parts: list[torch.Tensor], span: Span, first: int) -> torch.Tensor:
    """The blocks on either side of each change in the subject's result and of each fixed cut."""
    count, device = len(parts[0]), parts[0].device
    cuts = (_CUTS - span.start) // len(span.lanes) - first
    cuts = np.concatenate([[0, count], cuts[(cuts >= 0) & (cuts < count)]])
    starts = [torch.from_numpy(np.concatenate([cuts, cuts + 1])).to(device)]
    for part in parts:
        whole_words = part.shape[1] % 8 == 0 and part.storage_offset() % 8 == 0
        words = part.contiguous().view(torch.int64) if whole_words else part
        starts.append((words[1:] != words[:-1]).reshape(-1).nonzero()[:, 0] // words.shape[1] + 1)
    after = torch.cat(starts)
    ends: torch.Tensor = torch.cat([after - 1, after]).clamp_(0, count - 1).unique()
    return ends


def _batches(ends: torch.Tensor, signature: Signature, block: int) -> Iterator[tuple[torch.Tensor, tuple[int, int]]]:
    """The blocks, a narrow matrix at a time. The last block repeats to fill the last matrix."""
    while len(ends):
        rows, k = _shape(signature, min(len(ends), _BLOCKS_A_CASE), block, block)
        count = rows * k // block
        yield ends[torch.arange(count, device=ends.device).clamp_(max=len(ends) - 1)], (rows, k)
        ends = ends[count:]
