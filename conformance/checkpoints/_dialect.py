"""Blocks of a checkpoint as trials for the judge that `mxcheck run` uses, and its dialect in words."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import mxref
from conformance._core.case import Array
from conformance._core.kind import Kind
from conformance._core.numbers import in_blocks
from conformance._core.subject import Subject
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._operations import operation_of
from conformance._stages.cast.trial import Choices, Trial
from conformance._stages.scalings.orders import LEAST_NORMAL_BYTE
from conformance._stages.scalings.thresholds import rule_text, significands
from conformance.checkpoints._tensor import stored_factors

# More than the bound on any order of steps, at the top of a binade.
_NEAR_ULPS = 32


@dataclass(frozen=True)
class Blocks:
    """A piece of an original, `x`, beside the same piece of its quantization."""

    x: Array
    mx: mxref.MXArray

    @property
    def kind(self) -> Kind:
        return Kind.named(self.mx.format)

    def suspects(self, choices: Choices) -> Array:
        """The blocks that the model has to judge. The reference, which is much faster, clears the rest."""
        kind, mx = self.kind, self.mx
        if choices.inf_blocks != "nan":
            return np.ones(mx.scales.shape, bool)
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
        given, codes = (in_blocks(array, kind.block)[rows, blocks, None] for array in (self.x, mx.codes))
        scales, factors = mx.scales[rows, blocks, None, None], stored_factors(mx)[rows]
        with np.errstate(all="ignore"):
            given = given.astype(np.float32)
        dtype = self.x.dtype if self.x.itemsize < 8 else given.dtype
        order = np.argsort(factors, kind="stable")
        for at in np.split(order, np.flatnonzero(np.diff(factors[order])) + 1) if len(order) else ():
            divides = mx.tensor_divisor is not None
            parts = given[at], scales[at], codes[at]
            yield at, Trial(kind, dtype, *parts, kind.block, float(factors[at[0]]), divides, is_sample=True)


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


def judge_of(kind: Kind, divides: bool = False) -> CastJudge:
    assert kind.format is not None
    options = {"tensor_scale": "divisor"} if divides else {}
    return CastJudge(operation_of(Subject("quantize", (kind.format,), options=options)))


def describe(judge: CastJudge, dialect: CastDialect, trials: Sequence[Trial]) -> dict[str, str]:
    """In the decorator's terms. `trials` hold the blocks nearest the threshold, so they tell which other rules fit."""
    scaling, inference, choices = judge.stage.scaling, judge.inference, dialect.choices
    described = scaling.described(inference.named(dialect), narrows=True)
    others = (answer for answer in inference.questions.get("threshold", ()) if answer["threshold"] != choices.threshold)
    if alike := [answer["threshold"] for answer in others if not inference.wrong(trials, choices, answer)]:
        described["also_fits"] = ", ".join(rule_text(scaling.kind, threshold) for threshold in alike)
    if choices.inf_blocks != "nan":
        described["inf_blocks"] = choices.inf_blocks
    return described if choices.symmetric else {**described, "symmetric": "false"}
