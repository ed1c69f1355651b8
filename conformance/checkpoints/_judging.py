"""Whether one tensor is the bit-exact quantization of another, in a given dialect."""

import itertools
import math
from dataclasses import dataclass, field

import numpy as np

from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import values_of
from conformance._core.text import number_text
from conformance._diagnosis.casts.inference import CastDialect, Inference
from conformance._stages.cast.trial import Comparison, Trial
from conformance._stages.quantize.model import narrow
from conformance._stages.scalings import scaling_of
from conformance.checkpoints._dialect import Blocks, bumps
from conformance.checkpoints._findings import Advance, Finding, Tally, bad_tensor_scale, share_of_bytes
from conformance.checkpoints._tensor import stored_factors
from conformance.checkpoints._views import Error, Pair, values

_SAMPLE_BLOCKS = 512
# Each tensor scale makes a trial of its own.
_SAMPLE_TRIALS = 4


@dataclass
class Assessment:
    """`wrong` counts runs. `elements` leaves out those of runs with a wrong scale."""

    error: Error = field(default_factory=Error)
    wrong: Tally = field(default_factory=Tally)
    scales: int = 0
    elements: int = 0
    # For each scale byte, or class of wider scales, how much more often it is stored than expected.
    scale_balance: Array = field(default_factory=lambda: np.zeros(256, np.int64))
    lane: int = 0
    example: str = ""
    bad_factor: Finding | None = None
    failures: list[Trial] = field(default_factory=list)
    # The blocks between which the scale rule's threshold must lie: "kept" or "doubled" -> how near, and the block.
    edges: dict[str, tuple[float, Trial]] = field(default_factory=dict)

    def note_edge(self, side: str, nearness: float, trial: Trial) -> None:
        if side not in self.edges or nearness > self.edges[side][0]:
            self.edges[side] = nearness, trial

    @property
    def witnesses(self) -> list[Trial]:
        return [*self.failures, *(trial for _, trial in self.edges.values())]


def sample(pair: Pair) -> list[Trial]:
    """Blocks from all over the first piece."""
    for blocks in itertools.islice(Blocks.of(pair), 1):
        if not bad_tensor_scale(stored_factors(blocks.mx)):
            rows, columns = np.divmod(_spread(math.prod(blocks.runs)), blocks.runs[1])
            return [trial for _, trial in itertools.islice(blocks.trials(rows, columns), _SAMPLE_TRIALS)]
    return []


def assess(pair: Pair, inference: Inference, dialect: CastDialect, advance: Advance) -> tuple[Assessment, CastDialect]:
    """Also the dialect without the orders of steps that this tensor rules out."""
    result = Assessment()
    for blocks in Blocks.of(pair):
        result.error.add(values(blocks.x), values(blocks.mx))
        if bad := bad_tensor_scale(stored_factors(blocks.mx)):
            result.bad_factor = result.bad_factor or bad
        else:
            dialect = _judge_piece(blocks, inference, dialect, result)
            if scaling_of(blocks.kind).is_exact:
                _note_edges(blocks, result)
        advance(share_of_bytes(pair.second.tensor, blocks.x.size))
    return result, dialect


def _census(scales: Array) -> Array:
    # A prime, so that every bit of a wide scale counts.
    return np.bincount((scales if scales.itemsize == 1 else scales % 251).ravel().astype(np.intp), minlength=256)


def _spread(count: int) -> Array:
    """Seeded, and not evenly spaced: a stride could keep to one column."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLE_BLOCKS), replace=False))


def _judge_piece(blocks: Blocks, inference: Inference, dialect: CastDialect, result: Assessment) -> CastDialect:
    rows, columns = np.nonzero(blocks.suspects(dialect.choices))
    wrong, examples = np.zeros(blocks.runs, bool), []
    for at, trial in blocks.trials(rows, columns):
        comparison = narrow(trial, dialect.choices)
        dialect = inference.noting_habits(trial, comparison, dialect)
        if not (failed := np.flatnonzero(comparison.wrong.any(axis=-1))).size:
            continue
        wrong[rows[at[failed]], columns[at[failed]]] = True
        scales = int(np.count_nonzero(comparison.wrong_scales))
        result.scales += scales
        result.scale_balance += _census(trial.scales) - _census(comparison.scales)
        result.elements += comparison.count - scales * trial.kind.width
        examples.append((at[failed[0]], *_example(trial, comparison, failed[0])))
        if len(result.failures) < _SAMPLE_TRIALS:
            chosen = failed[_spread(len(failed))]
            result.failures.append(trial.sample(chosen, np.zeros_like(chosen)))
    if result.wrong.add(wrong, blocks.row, blocks.column, blocks.kind.width):
        _, result.lane, result.example = min(examples)
    return dialect


def _example(trial: Trial, comparison: Comparison, block: int) -> tuple[int, str]:
    kind, given, scale = trial.kind, trial.given[block, 0], _scale_text(trial.kind, trial, block)
    if comparison.wrong_scales[block, 0, 0]:
        largest = number_text(np.abs(trial.extremes[0][block]).max())
        expected = _scale_text(kind, comparison, block).removeprefix("scale byte ")
        return 0, f"a block whose largest magnitude is {largest} has {scale}; expected {expected}"
    lane = int(comparison.wrong[block, 0].argmax())
    found, wanted = (_code_text(kind, codes[block, 0, lane]) for codes in (trial.actual, comparison.values))
    return lane, f"{number_text(given[lane])} under {scale} is stored as {found}; expected {wanted}"


def _scale_text(kind: Kind, holder: Trial | Comparison, block: int) -> str:
    code = holder.scales[block, 0, 0]
    text = f"scale {kind.scale_values(code):.9g}" if kind.has_wide_scales else f"scale byte {code}"
    if holder.zero_points is None:
        return text
    return f"{text} and zero point {values_of(kind.element)[holder.zero_points[block, 0, 0]]:g}"


def _code_text(kind: Kind, code: int) -> str:
    return f"{number_text(values_of(kind.element)[code] * kind.unit)} (code 0x{code:02X})"


@np.errstate(all="ignore")
def _note_edges(blocks: Blocks, result: Assessment) -> None:
    kind = blocks.kind
    if blocks.extremes:
        amax = np.abs(blocks.extremes[0]).max(axis=-1)
        scales = blocks.mx.scales[:, np.arange(blocks.runs[1]) * kind.width // blocks.mx.description.block_size]
    else:
        magnitudes = np.abs(blocks.x.astype(np.float32, copy=False)).view(np.int32)
        amax = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[1], kind.width), axis=1).view(np.float32)
        scales = blocks.mx.scales
    f, kept, doubled = bumps(kind, amax, scales)
    for side, nearness in (("kept", np.where(kept, f, 0)), ("doubled", np.where(doubled, 2 - f, 0))):
        if nearest := float(nearness.max()):
            row, column = np.divmod([nearness.argmax()], nearness.shape[1])
            result.note_edge(side, nearest, next(blocks.trials(row, column))[1])


def first_wrong(result: Assessment, pair: Pair) -> tuple[int, ...] | None:
    if result.wrong.first is None:
        return None
    row, column = result.wrong.first
    return pair.second.index(row, min(column + result.lane, pair.second.shape[-1] - 1))
