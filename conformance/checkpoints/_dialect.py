"""Blocks of a checkpoint as trials for the judge that `mxcheck run` uses, and its dialect in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

import mxref
from conformance._core.case import Array, bits_of
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks
from conformance._core.subject import Subject
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._operations import operation_of
from conformance._stages.cast.trial import Choices, Trial
from conformance._stages.scalings import floors
from conformance._stages.scalings.orders import LEAST_NORMAL_BYTE
from conformance._stages.scalings.thresholds import rule_text, significands
from conformance.checkpoints._extremes import Extremes
from conformance.checkpoints._tensor import stored_factors
from conformance.checkpoints._views import Pair

# More than the bound on any order of steps, at the top of a binade.
_NEAR_ULPS = 32


@dataclass(frozen=True)
class Blocks:
    """A piece of an original, `x`, beside the same piece of its quantization. It is judged run by run."""

    kind: Kind
    row: int
    column: int
    x: Array
    mx: mxref.MXArray
    # Where a block has several runs.
    extremes: Sequence[Array] | None

    @staticmethod
    def of(pair: Pair) -> Iterator["Blocks"]:
        kind = Kind.named(pair.second.tensor.format or "")
        extremes = None if kind.runs_are_blocks else Extremes(pair, kind)
        for rows, columns in pair.boxes(kind.width):
            x, mx = pair.first.read(rows, columns), pair.second.read(rows, columns)
            assert isinstance(x, np.ndarray) and isinstance(mx, mxref.MXArray)
            yield Blocks(kind, rows.start, columns.start, x, mx, extremes.of(rows, columns, x) if extremes else None)

    @property
    def runs(self) -> tuple[int, int]:
        return self.x.shape[0], self.kind.blocks(self.x.shape[1])

    def suspects(self, choices: Choices) -> Array:
        """The blocks that the model has to judge. The reference, which is much faster, clears the rest."""
        kind, mx = self.kind, self.mx
        if choices.inf_blocks != "nan" or kind.has_wide_scales or not kind.runs_are_blocks:
            return np.ones(self.runs, bool)
        expected = mxref.quantize(
            self.x,
            mx.format,
            scale_rule=choices.threshold,
            symmetric=choices.symmetric,
            tensor_scale=mx.tensor_scale if mx.tensor_divisor is None else None,
            tensor_divisor=mx.tensor_divisor,
        )
        differs = expected.codes != mx.codes
        if kind.sign_bit:
            differs &= (expected.codes | mx.codes) != kind.sign_bit
        suspect = np.asarray(expected.scales != mx.scales)
        if kind.has_tensor_scale:
            suspect |= (expected.scales < LEAST_NORMAL_BYTE) | self._near_ties()
        return suspect | in_blocks(differs, kind.block).any(axis=-1) if differs.any() else suspect

    @np.errstate(all="ignore")
    def _near_ties(self) -> Array:
        """The blocks on which orders of steps may differ. They tell the order even where the reference agrees."""
        kind, factors = self.kind, stored_factors(self.mx).astype(np.float64)[:, None, None]
        g = (factors if self.mx.tensor_divisor is None else 1 / factors).astype(np.float32)
        x = np.abs(in_blocks(self.x.astype(np.float32, copy=False), kind.block))
        quotients = x / (kind.scale_table[self.mx.scales][..., None].astype(np.float32) * g)
        wanted = x.max(axis=-1) / np.float32(kind.max) / g[..., 0]
        return np.asarray(_is_short(quotients, kind.element).any(axis=-1) | _is_short(wanted, kind.scale))

    def trials(self, rows: Array, blocks: Array) -> Iterator[tuple[Array, Trial]]:
        """Some blocks, one to a row, in a trial for each tensor scale: (which of them it holds, the trial)."""
        kind, mx = self.kind, self.mx
        given, codes = (in_blocks(array, kind.width)[rows, blocks, None] for array in (self.x, mx.codes))
        places = rows, blocks * kind.width // mx.description.block_size, None, None
        scales, factors = bits_of(mx.scales)[places], stored_factors(mx)[rows]
        zero_points = None if mx.zero_points is None else mx.zero_points[places]
        if zero_points is not None and (short := self.x.shape[1] % kind.width):
            is_last = blocks == self.runs[1] - 1
            codes[is_last, :, short:] = zero_points[is_last]
        with np.errstate(all="ignore"):
            given = given.astype(np.float32)
        dtype = self.x.dtype if self.x.itemsize < 8 else given.dtype
        order = np.argsort(factors, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(factors[order])) + 1) if len(order) else ():
            divides = mx.tensor_divisor is not None
            parts = given[at], scales[at], codes[at]
            trial = Trial(kind, dtype, *parts, kind.width, float(factors[at[0]]), divides, is_sample=True)
            if zero_points is not None:
                trial = replace(trial, zero_points=zero_points[at])
            if self.extremes:
                extremes = [one[rows[at], blocks[at], None] for one in self.extremes]
                keeps_nan = np.isnan(extremes[0][..., 2:]) & np.isfinite(kind.scale_values(trial.scales))
                trial = replace(trial, picked=(extremes, keeps_nan & (kind.element.nan_code is not None)))
            yield at, trial


def _is_short(values: Array, element: mxref.Element) -> Array:
    """Whether each float32 is near a number that has at most one bit more than the element, as its ties do."""
    lower_bits = (1 << (22 - element.fraction_bits)) - 1
    return np.asarray(((values.view(np.int32) + _NEAR_ULPS) & lower_bits <= 2 * _NEAR_ULPS) & (values > 0))


@np.errstate(all="ignore")
def bumps(kind: Kind, amax: Array, scales: Array) -> tuple[Array, Array, Array]:
    """The significand of each amax, and whether the block shows that its rule keeps the scale there, or doubles it."""
    f, floor = significands(kind, amax)
    telling = np.isfinite(amax) & (amax > 0) & (floor >= 0) & (floor < kind.scale.max_code)
    return f, telling & (scales == floor), telling & (scales == floor + 1)


def judge_of(kind: Kind, trials: Sequence[Trial]) -> CastJudge:
    """compressed-tensors computes in the weights' dtype and stores the scales in it, so that is tried as well."""
    assert kind.format is not None
    options = [{"tensor_scale": "divisor"} if any(trial.divides for trial in trials) else {}]
    if kind.scale.bits == 16 and any(trial.dtype == kind.scale_dtype for trial in trials):
        options.append({"arithmetic": kind.scale.name})
    judges = [CastJudge(operation_of(Subject("quantize", (kind.format,), options=one))) for one in options]
    if len(judges) == 1:
        return judges[0]
    return min(judges, key=lambda judge: judge.inference.wrong(trials, judge.inference.settled(trials).choices))


def describe(judge: CastJudge, dialect: CastDialect, trials: Sequence[Trial]) -> dict[str, str]:
    """In the decorator's terms. `trials` hold the blocks nearest the threshold, so they tell which other rules fit."""
    scaling, inference, choices = judge.stage.scaling, judge.inference, dialect.choices
    described = scaling.described(inference.named(dialect), narrows=True)
    others = (answer for answer in inference.questions.get("threshold", ()) if answer["threshold"] != choices.threshold)
    if alike := [answer["threshold"] for answer in others if not inference.wrong(trials, choices, answer)]:
        described["also_fits"] = ", ".join(rule_text(scaling.kind, threshold) for threshold in alike)
    described |= floors.described(choices)
    if choices.inf_blocks != "nan":
        described["inf_blocks"] = choices.inf_blocks
    return described if choices.symmetric else {**described, "symmetric": "false"}
