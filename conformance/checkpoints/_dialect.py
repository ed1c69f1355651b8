"""Judges blocks by the model that `mxcheck run` uses, and infers the one dialect that fits them best."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

import mxref
from conformance._casts import nvfp4
from conformance._casts.dialects import alternatives, best_threshold, named_thresholds, rule_text
from conformance._casts.kinds import Kind, in_blocks
from conformance._casts.model import Dialect, Trial
from conformance._casts.narrowing import narrow, significands
from conformance._core.case import Array
from conformance.checkpoints._tensor import stored_factors

# Thresholds in use that have no name: compressed-tensors', and that of the specification's version 1.1.
_OTHER_THRESHOLDS = (1.75, 1.875)


@dataclass(frozen=True)
class Blocks:
    """A piece of an original, `x`, beside the same piece of its quantization."""

    x: Array
    mx: mxref.MXArray

    @property
    def kind(self) -> Kind:
        return Kind.named(self.mx.format)

    def suspects(self, dialect: Dialect) -> Array:
        """The blocks that the model has to judge. The reference, which is much faster, clears the rest."""
        kind, mx, order = self.kind, self.mx, nvfp4.order_name(dialect)
        if order is None or dialect.inf_blocks != "nan":
            return np.ones(mx.scales.shape, bool)
        expected = mxref.quantize(
            self.x,
            mx.format,
            scale_rule=dialect.threshold,
            symmetric=dialect.symmetric,
            nvfp4_order=order,
            tensor_scale=mx.tensor_scale if mx.tensor_divisor is None else None,
            tensor_divisor=mx.tensor_divisor,
        )
        differs = expected.codes != mx.codes
        if kind.sign_bit:
            differs &= (expected.codes | mx.codes) != kind.sign_bit
        suspect = np.asarray(expected.scales != mx.scales)
        return suspect | in_blocks(differs, kind.block).any(axis=-1) if differs.any() else suspect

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
            yield at, Trial(kind, dtype, given[at], scales[at], codes[at], kind.block, float(factors[at[0]]), divides)


def wrong_count(trials: Sequence[Trial], dialect: Dialect) -> int:
    return sum(narrow(trial, dialect).count for trial in trials)


def infer(trials: Sequence[Trial]) -> Dialect:
    """The dialect that leaves the fewest values wrong. Where the trials cannot tell, the usual choice stands."""
    kind, dialect = trials[0].kind, Dialect()
    questions: list[Sequence[Mapping[str, Any]]] = [
        answers for name, answers in alternatives("quantize", kind).items() if name != "threshold"
    ]
    if kind.is_nvfp4:
        usual: Mapping[str, Any] = nvfp4.QUANTIZE_ORDERS["compressed_tensors" if trials[0].divides else "modelopt"]
        dialect = replace(dialect, **usual)
        questions.insert(0, list(nvfp4.QUANTIZE_ORDERS.values()))
    else:
        dialect = replace(dialect, threshold=_threshold(trials))
    fewest = wrong_count(trials, dialect)
    for answers in questions:
        start = dialect
        for answer in answers if fewest else ():
            # Half, lest a dialect be picked for happening to hide a few cases of a fault.
            if 2 * (count := wrong_count(trials, replace(start, **answer))) < fewest:
                dialect, fewest = replace(start, **answer), count
    return dialect


@np.errstate(all="ignore")
def bumps(kind: Kind, amax: Array, scales: Array) -> tuple[Array, Array, Array]:
    """The significand of each amax, and whether the block shows that its rule keeps the scale there, or doubles it."""
    f, floor = significands(kind, amax)
    telling = np.isfinite(amax) & (amax > 0) & (floor >= 0) & (floor < kind.scale.max_code)
    return f, telling & (scales == floor), telling & (scales == floor + 1)


def _threshold(trials: Sequence[Trial]) -> float:
    kind = trials[0].kind
    amax = np.concatenate([np.abs(trial.given).max(axis=-1).ravel() for trial in trials])
    f, kept, doubled = bumps(kind, amax, np.concatenate([trial.scales.ravel() for trial in trials]))
    f, doubled = f[kept | doubled], doubled[kept | doubled]
    usual = (*named_thresholds(kind), *_OTHER_THRESHOLDS)
    errors = {threshold: int(np.count_nonzero((f >= threshold) != doubled)) for threshold in usual}
    best = min(errors, key=errors.__getitem__)
    _, own, own_errors = best_threshold(f, doubled)
    return own if own > 1 and 4 * own_errors < errors[best] else best


def describe(kind: Kind, dialect: Dialect, trials: Sequence[Trial]) -> dict[str, str]:
    """In the decorator's terms. `trials` hold the blocks nearest the threshold, so they tell which other rules fit."""
    if kind.is_nvfp4:
        described = {"nvfp4_order": nvfp4.order_text(dialect)}
    else:
        described = {"scale_rule": rule_text(kind, dialect.threshold)}
        others = {t: rule for t, rule in named_thresholds(kind).items() if t != dialect.threshold}
        if alike := [rule for t, rule in others.items() if not wrong_count(trials, replace(dialect, threshold=t))]:
            described["also_fits"] = ", ".join(alike)
    if dialect.inf_blocks != "nan":
        described["inf_blocks"] = dialect.inf_blocks
    return described if dialect.symmetric else {**described, "symmetric": "false"}
