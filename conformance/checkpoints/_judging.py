"""Whether one tensor is the bit-exact quantization of another, in a given dialect."""

import itertools
from dataclasses import dataclass, field

import numpy as np

import mxref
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
from conformance.checkpoints._views import Error, Pair, Piece, values

_SAMPLE_BLOCKS = 512
# Each tensor scale makes a trial of its own.
_SAMPLE_TRIALS = 4


@dataclass
class Assessment:
    """`wrong` counts blocks. `elements` leaves out those of blocks with a wrong scale."""

    error: Error = field(default_factory=Error)
    wrong: Tally = field(default_factory=Tally)
    scales: int = 0
    elements: int = 0
    # For each scale byte, how much more often it is stored than expected.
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
    for _, _, x, mx in itertools.islice(pair.pieces(), 1):
        blocks = _blocks(x, mx)
        if not bad_tensor_scale(stored_factors(blocks.mx)):
            rows, columns = np.divmod(_spread(blocks.mx.scales.size), blocks.mx.scales.shape[1])
            return [trial for _, trial in itertools.islice(blocks.trials(rows, columns), _SAMPLE_TRIALS)]
    return []


def assess(pair: Pair, inference: Inference, dialect: CastDialect, advance: Advance) -> tuple[Assessment, CastDialect]:
    """Also the dialect without the orders of steps that this tensor rules out."""
    result = Assessment()
    for row, column, x, mx in pair.pieces():
        blocks = _blocks(x, mx)
        result.error.add(values(x), values(mx))
        if bad := bad_tensor_scale(stored_factors(blocks.mx)):
            result.bad_factor = result.bad_factor or bad
        else:
            dialect = _judge_piece(blocks, inference, dialect, row, column, result)
            if scaling_of(blocks.kind).is_exact:
                _note_edges(blocks, result)
        advance(share_of_bytes(pair.second.tensor, blocks.x.size))
    return result, dialect


def _blocks(x: Piece, mx: Piece) -> Blocks:
    assert isinstance(x, np.ndarray) and isinstance(mx, mxref.MXArray)
    return Blocks(x, mx)


def _spread(count: int) -> Array:
    """Seeded, and not evenly spaced: a stride could keep to one column."""
    return np.sort(np.random.default_rng(0).choice(count, min(count, _SAMPLE_BLOCKS), replace=False))


def _judge_piece(
    blocks: Blocks, inference: Inference, dialect: CastDialect, row: int, column: int, result: Assessment
) -> CastDialect:
    rows, columns = np.nonzero(blocks.suspects(dialect.choices))
    wrong, examples = np.zeros(blocks.mx.scales.shape, bool), []
    for at, trial in blocks.trials(rows, columns):
        comparison = narrow(trial, dialect.choices)
        dialect = inference.noting_habits(trial, comparison, dialect)
        if not (failed := np.flatnonzero(comparison.wrong.any(axis=-1))).size:
            continue
        wrong[rows[at[failed]], columns[at[failed]]] = True
        scales = int(np.count_nonzero(comparison.wrong_scales))
        result.scales += scales
        result.scale_balance += np.bincount(trial.scales.ravel(), minlength=256)
        result.scale_balance -= np.bincount(comparison.scales.ravel(), minlength=256)
        result.elements += comparison.count - scales * trial.kind.block
        examples.append((at[failed[0]], *_example(trial, comparison, failed[0])))
        if len(result.failures) < _SAMPLE_TRIALS:
            chosen = failed[_spread(len(failed))]
            result.failures.append(trial.sample(chosen, np.zeros_like(chosen)))
    if result.wrong.add(wrong, row, column, blocks.kind.block):
        _, result.lane, result.example = min(examples)
    return dialect


def _example(trial: Trial, comparison: Comparison, block: int) -> tuple[int, str]:
    kind, given, byte = trial.kind, trial.given[block, 0], int(trial.scales[block, 0, 0])
    if comparison.wrong_scales[block, 0, 0]:
        largest, expected = number_text(np.abs(given).max()), comparison.scales[block, 0, 0]
        return (
            0,
            f"a block whose largest magnitude is {largest} has scale byte {byte}; expected {expected}",
        )
    lane = int(comparison.wrong[block, 0].argmax())
    found, wanted = (_code_text(kind, codes[block, 0, lane]) for codes in (trial.actual, comparison.values))
    return lane, f"{number_text(given[lane])} under scale byte {byte} is stored as {found}; expected {wanted}"


def _code_text(kind: Kind, code: int) -> str:
    return f"{number_text(values_of(kind.element)[code] * kind.unit)} (code 0x{code:02X})"


@np.errstate(all="ignore")
def _note_edges(blocks: Blocks, result: Assessment) -> None:
    magnitudes = np.abs(blocks.x.astype(np.float32, copy=False)).view(np.int32)
    amax = np.maximum.reduceat(magnitudes, np.arange(0, magnitudes.shape[1], blocks.kind.block), axis=1)
    f, kept, doubled = bumps(blocks.kind, amax.view(np.float32), blocks.mx.scales)
    for side, nearness in (("kept", np.where(kept, f, 0)), ("doubled", np.where(doubled, 2 - f, 0))):
        if nearest := float(nearness.max()):
            row, column = np.divmod([nearness.argmax()], nearness.shape[1])
            result.note_edge(side, nearest, next(blocks.trials(row, column))[1])


def first_wrong(result: Assessment, pair: Pair) -> tuple[int, ...] | None:
    if result.wrong.first is None:
        return None
    row, column = result.wrong.first
    return pair.second.index(row, min(column + result.lane, pair.second.shape[-1] - 1))
