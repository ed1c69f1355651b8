"""Infers the lawful choices that a subject left undeclared, once for the whole subject."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import mxref
from conformance._casts import nvfp4, options
from conformance._casts.kinds import FLOATS, Kind, nudge, values_of
from conformance._casts.model import Dialect, Trial, Verdict, commonest
from conformance._casts.narrowing import significands
from conformance._core.case import Array
from conformance._core.text import number_text
from conformance._subject import Subject

Choice = Mapping[str, Any]
Judge = Callable[[Trial, Dialect], Verdict]

# A threshold this near a named one is a dialect only if it has no exception: a float log2 looks much the same.
_NEAR = 2.0**-14
_MOST_TIE_BREAKS = 40
_SMALL_TRIAL = 1 << 15
_BISECTION_BLOCKS = 256


def alternatives(op: str, kind: Kind) -> dict[str, list[Choice]]:
    """For each question that a subject may answer its own way, the lawful answers."""

    def each(name: str, values: Iterable[Any]) -> dict[str, list[Choice]]:
        return {name: [{name: value} for value in values]}

    element = kind.element
    groups: dict[str, list[Choice]] = {}
    if not options.narrows(op):
        groups |= each("overflow", ("inf", "saturate"))
        return groups | each("product_step", nvfp4.PRODUCT_STEPS) if kind.is_nvfp4 else groups
    if element.is_integer and element.signed:
        groups |= each("symmetric", (True, False))
    if kind.format is None:
        if not element.has_zero:
            groups |= each("rounding", ("nearest_away", "down", "up")) | each("subnormals_up", (False, True))
        if element.nan_code is not None:
            groups |= each("saturate", (True, False)) | each("keeps_inf", (False, True))
        return groups
    if kind.is_nvfp4:
        groups |= each("scale_step", nvfp4.SCALE_STEPS) | each("least_scale", nvfp4.LEAST_SCALES)
        groups |= each("element_step", nvfp4.ELEMENT_STEPS)
    else:
        groups |= each("threshold", named_thresholds(kind))
    return groups | each("inf_blocks", ("nan", "saturate"))


def named_thresholds(kind: Kind) -> dict[float, str]:
    assert kind.format is not None
    return {kind.format.threshold(rule): rule for rule in mxref.SCALE_RULES}


def rule_text(kind: Kind, threshold: float) -> str:
    return named_thresholds(kind).get(threshold) or f"threshold {number_text(threshold)}"


def choice_text(kind: Kind, name: str, value: Any) -> tuple[str, str]:
    """A field of the dialect as the decorator would take it."""
    if name == "threshold":
        return "scale_rule", rule_text(kind, value)
    return name, str(value).lower() if isinstance(value, bool) else str(value)


class Inference:
    """A subject's dialect. Answers that no result has told apart yet stay open, until one does."""

    def __init__(self, subject: Subject, kind: Kind, judge: Judge) -> None:
        self._subject, self._kind, self._judge = subject, kind, judge
        self.declared = options.declared_choices(subject.op, kind, subject.options)
        self.dialect = replace(options.reference_dialect(kind), **self.declared)
        self._questions = alternatives(subject.op, kind)
        self._open = {name: answers for name, answers in self._questions.items() if name not in self.declared}
        self._observed: dict[str, str] = {}
        self._tie_breaks = 0
        self._settled_on: Sequence[Trial] = ()

    @property
    def is_settled(self) -> bool:
        return not self._open

    def restore(self, state: Mapping[str, Any]) -> None:
        """Take the inferred answers of a saved case. Anything else in `state` is ignored."""
        for name in [name for name in self._open if name in state]:
            value = state[name]
            own_threshold = name == "threshold" and isinstance(value, float) and 1 < value <= 2
            if own_threshold or {name: value} in self._questions[name]:
                self.dialect = replace(self.dialect, **{name: value})
                del self._open[name]

    def state(self) -> dict[str, Any]:
        return {name: getattr(self.dialect, name) for name in self._questions}

    def settle(self, trials: Sequence[Trial], quantize: Callable[[Array], Sequence[Trial]] | None = None) -> None:
        """Take the answers that leave the fewest values wrong. `quantize` tries a block for each largest magnitude."""
        if not trials:
            return
        if "threshold" in self._open:
            self._keep("threshold", [{"threshold": value} for value in self._thresholds(trials, quantize)])
        if "scale_step" in self._open:
            orders: Iterable[Choice] = nvfp4.QUANTIZE_ORDERS.values()
            self.dialect = replace(self.dialect, **min(orders, key=lambda order: self._wrong(trials, order)))
        for name in [name for name in self._open if name != "threshold"]:
            counts = [self._wrong(trials, answer) for answer in self._open[name]]
            self._keep(name, [answer for answer, n in zip(self._open[name], counts, strict=True) if n == min(counts)])
        self._observe(trials)
        self._settled_on = trials

    def may_revise(self, answer: Choice, trials: Sequence[Trial]) -> bool:
        """Whether the dialect was inferred from these trials, and the answer is to a question that it left open."""
        is_free = bool(answer) and answer.keys() <= self._questions.keys() - self.declared.keys()
        return is_free and bool(self._settled_on) and self._settled_on[0] in trials

    def revise(self, answer: Choice, trials: Sequence[Trial]) -> bool:
        """Take an answer that fits the calibration better once a fault is allowed for, since that fault misled it."""
        if not self.may_revise(answer, trials):
            return False
        self.dialect = replace(self.dialect, **answer)
        self._open = {name: answers for name, answers in self._open.items() if name not in answer}
        return True

    def verdict(self, trial: Trial) -> Verdict:
        verdict = self._judge(trial, self.dialect)
        cheap = self._tie_breaks < _MOST_TIE_BREAKS and trial.given.size <= _SMALL_TRIAL
        if not self._open or not (verdict.count or cheap):
            return verdict
        self._tie_breaks += 1
        telling = trial.sample(*(at[:256] for at in np.nonzero(verdict.wrong.any(axis=-1)))) if verdict.count else None
        for name, answers in list(self._open.items()):
            hopeful = [answer for answer in answers if telling is None or not self._wrong([telling], answer)]
            if fitting := [answer for answer in hopeful if not self._wrong([trial], answer)]:
                self._keep(name, fitting)
                if verdict.count:
                    return self._judge(trial, self.dialect)
        return verdict

    def describe(self) -> dict[str, str]:
        """The choices that were declared, or that some result has shown."""
        subject, kind, dialect = self._subject, self._kind, self.dialect
        unknown = {name for name, answers in self._open.items() if len(answers) == len(self._questions[name])}
        names = [name for name in self._questions if name not in unknown]
        names += [name for name in ("rounding", "signed_zero", "zero_block_scale") if name in subject.options]
        if not dialect.subnormals_up:
            names = [name for name in names if name != "subnormals_up"]
        if not dialect.saturate or subject.finite:
            names = [name for name in names if name != "keeps_inf"]
        described = dict(choice_text(kind, name, getattr(dialect, name)) for name in names)
        steps = [described.pop(name, None) for name in ("scale_step", "least_scale", "element_step", "product_step")]
        if any(steps):
            inferred = nvfp4.order_text(dialect) if options.narrows(subject.op) else dialect.product_step
            described = {"nvfp4_order": subject.options.get("nvfp4_order", inferred), **described}
        described |= {name: text for name, text in self._observed.items() if name not in self.declared}
        if allowed := subject.options.get("allow"):
            described["allow"] = ", ".join(allowed)
        return described | ({"exact": "true"} if dialect.exact else {})

    def _wrong(self, trials: Sequence[Trial], answer: Choice) -> int:
        return sum(self._judge(trial, replace(self.dialect, **answer)).count for trial in trials)

    def _keep(self, name: str, answers: list[Choice]) -> None:
        if {name: getattr(self.dialect, name)} not in answers:
            self.dialect = replace(self.dialect, **answers[0])
        if len(answers) > 1:
            self._open[name] = answers
        else:
            del self._open[name]

    def _thresholds(self, trials: Sequence[Trial], quantize: Callable[[Array], Sequence[Trial]] | None) -> list[float]:
        f, bumps = bumps_of(trials)
        # A scale that is always too large or too small is a fault, and must not bend the choice of rule.
        offset = commonest(bumps[f == 1]) or 0
        if np.count_nonzero((bumps == offset) | (bumps == offset + 1)) < 0.7 * len(f):
            return list(named_thresholds(self._kind))
        bumped = bumps > offset
        errors = {named: np.count_nonzero((f >= named) != bumped) for named in named_thresholds(self._kind)}
        fewest = min(errors.values())
        below, own, own_errors = best_threshold(f, bumped)
        near = any(abs(own - named) < _NEAR for named in errors)
        if offset or own <= 1 or not fewest or own_errors > (0 if near else fewest // 4):
            return [named for named, count in errors.items() if count == fewest]
        return [self._bisected(below, own, quantize) if quantize else own]

    def _bisected(self, below: float, above: float, quantize: Callable[[Array], Sequence[Trial]]) -> float:
        """The least significand that doubles the scale, to the last bit of the finest dtype."""
        dtype = FLOATS[finest(self._subject.dtypes)]
        while True:
            f = np.unique(np.linspace(below, above, _BISECTION_BLOCKS).astype(dtype).astype(np.float64))
            if float(nudge(np.array(below, dtype), 1)) >= above or not (trials := quantize(f)):
                return above
            seen, bumps = bumps_of(trials)
            lower, upper, _ = best_threshold(seen, bumps > 0)
            if not (below <= lower < upper <= above) or upper - lower >= above - below:
                return above
            below, above = lower, upper

    def _observe(self, trials: Sequence[Trial]) -> None:
        """What the subject does where it is free block by block."""
        kind = self._kind
        if self._subject.op == "quantize":
            seen = np.unique(np.concatenate([trial.scales[~trial.given.any(axis=-1)].ravel() for trial in trials]))
            if seen.size:
                self._observed["zero_block_scale"] = str(seen[0]) if seen.size == 1 else "varies"
            if seen.size == 1:
                self.dialect = replace(self.dialect, seen_zero_block_scale=int(seen[0]))
        if kind.sign_bit:
            table = values_of(kind.element)
            results = (table[trial.actual] if options.narrows(self._subject.op) else trial.actual for trial in trials)
            zeros = np.concatenate([values[values == 0] for values in results])
            if zeros.size > 64:
                self._observed["signed_zero"] = "true" if np.signbit(zeros).any() else "false"


def finest(dtypes: Sequence[str]) -> str:
    return next(name for name in ("float32", "float16", "bfloat16") if name in dtypes)


@np.errstate(all="ignore")
def bumps_of(trials: Sequence[Trial]) -> tuple[Array, Array]:
    """For blocks away from the ends of the range: the significand of amax, and the scale byte less the floor rule's."""
    amax = np.concatenate([np.abs(trial.given).max(axis=-1).ravel() for trial in trials])
    scales = np.concatenate([trial.scales.ravel() for trial in trials])
    f, floor = significands(trials[0].kind, amax)
    middle = np.isfinite(amax) & (floor > 40) & (amax < 2.0**100)
    return f[middle], scales[middle].astype(np.int64) - floor[middle]


def best_threshold(f: Array, bumped: Array) -> tuple[float, float, int]:
    """The two significands between which a threshold makes the fewest errors, and that number."""
    points, index = np.unique(f, return_inverse=True)
    yes, no = (np.bincount(index[chosen], minlength=len(points)) for chosen in (bumped, ~bumped))
    errors = np.concatenate([[0], np.cumsum(yes)]) + np.concatenate([np.cumsum(no[::-1])[::-1], [0]])
    cut = int(errors.argmin())
    edges = [1.0, *points.tolist(), 2.0]
    return edges[cut], edges[cut + 1], int(errors[cut])
