"""Infers the lawful choices that a cast subject left undeclared."""

import itertools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.keywords import VARIES
from conformance._core.numbers import FLOATS, commonest, nudge, rounded
from conformance._core.subject import Subject
from conformance._diagnosis.casts.habits import Habits, kept
from conformance._stages.cast.stage import Cast
from conformance._stages.cast.trial import ANY, Answer, Choices, Comparison, Questions, Trial
from conformance._stages.scalings import floors
from conformance._stages.scalings.thresholds import best_threshold, bumps_of, named_thresholds

# Quantizes one block for each of these largest magnitudes.
Bisect = Callable[[Array], Sequence[Trial]]

# A threshold this near a named one is a dialect only if it has no exception: a float log2 looks much the same.
_NEAR = 2.0**-14
# Thresholds in use that have no name: compressed-tensors', and that of the specification's version 1.1.
_CUSTOMARY_THRESHOLDS = (1.75, 1.875)
_MOST_TIE_BREAKS = 40
_SMALL_TRIAL = 1 << 15
_STRAYS = 0.05
_BISECTION_BLOCKS = 256
# The fields of `Choices` that are read off the results, not chosen from a list.
SHOWN = ("exact_scale_ties", "exact_tensor_scale", "exact_element_ties", *floors.FIELDS.values())


@dataclass(frozen=True, eq=False)
class CastDialect:
    """A subject's choices. Answers that no result has told apart stay `open`, until one does."""

    choices: Choices
    open: Questions
    tie_breaks: int = 0
    habits: Habits = field(default_factory=dict)
    # By dtype, the trials that it was inferred from.
    surveys: Mapping[str, list[Trial]] = field(default_factory=dict)
    # The forms in which the subject has the bugs that it declares with `allow`.
    conventions: tuple[Bug, ...] = ()

    def keeping(self, name: str, answers: list[Answer]) -> "CastDialect":
        """With only these answers left to one question."""
        stands = {name: getattr(self.choices, name)} in answers
        still_open = {**self.open, name: answers}
        if len(answers) == 1:
            del still_open[name]
        return replace(self, choices=self.choices if stands else replace(self.choices, **answers[0]), open=still_open)

    def answered(self, answer: Answer) -> "CastDialect":
        still_open = {name: answers for name, answers in self.open.items() if name not in answer}
        return replace(self, choices=replace(self.choices, **answer), open=still_open)


class Inference:
    def __init__(self, stage: Cast, subject: Subject) -> None:
        self._stage, self._subject, self._kind = stage, subject, stage.kind
        self.declared, self.questions = stage.declared_choices(subject.options), stage.questions()
        habits = {name: values for name, values in stage.habits().items() if name not in self.declared}
        self.start = CastDialect(stage.reference_choices, self.questions, habits=habits)
        for name, value in self.declared.items():
            if isinstance(value, tuple):
                self.start = self.start.keeping(name, [{name: each} for each in value])
            else:
                self.start = self.start.answered({name: value})

    def restored(self, state: Mapping[str, Any]) -> CastDialect:
        """With the inferred answers of a saved case. Anything else in `state` is ignored."""

        def is_lawful(name: str, value: object) -> bool:
            is_own_threshold = name == "threshold" and isinstance(value, float) and 1 < value <= 2
            if name in SHOWN:
                return name not in self.declared and type(value) is type(getattr(self.start.choices, name))
            return name in self.start.open and (is_own_threshold or {name: value} in self.start.open[name])

        return self.start.answered({name: value for name, value in state.items() if is_lawful(name, value)})

    def settled(self, trials: Sequence[Trial], bisect: Bisect | None = None) -> CastDialect:
        """With the answers that leave the fewest values wrong."""
        dialect = self.start
        if not trials:
            return dialect
        is_seen = self._stage.stores_scales
        if "threshold" in dialect.open and is_seen:
            dialect = dialect.keeping("threshold", [{"threshold": value} for value in self._thresholds(trials, bisect)])
        if self._stage.narrows:
            dialect = dialect.answered(self._stage.scaling.shown(trials))
        has_floors = self._stage.narrows and self._stage.scaling.has_floors and is_seen
        firm = self._plainest(trials, dialect) if has_floors else {}
        dialect = replace(dialect, choices=replace(dialect.choices, **firm))
        if has_floors:
            dialect = dialect.answered(self.floor(trials, dialect.choices))
        for name, answers in dialect.open.items():
            if name != "threshold" or not is_seen:
                counts = [self.wrong(trials, dialect.choices, answer) for answer in answers]
                best = counts[answers.index({name: firm[name]})] if name in firm else min(counts)
                dialect = dialect.keeping(name, [a for a, n in zip(answers, counts, strict=True) if n == best])
        for trial in trials:
            dialect = self.noting_habits(trial, self._stage.model(trial, dialect.choices), dialect)
        if len(seen := dialect.habits.get("zero_block_scale", ())) == 1:
            return dialect.answered({"seen_zero_block_scale": seen[0]})
        return dialect

    def noting_habits(self, trial: Trial, comparison: Comparison, dialect: CastDialect) -> CastDialect:
        habits = kept(dialect.habits, self._stage, trial, comparison, dialect.choices, dialect.conventions)
        return dialect if habits == dialect.habits else replace(dialect, habits=habits)

    def named(self, dialect: CastDialect) -> Choices:
        """With an order of steps that every result has kept to, if one is known: a library's, or else the plainest."""
        scaling, choices = self._stage.scaling, dialect.choices
        steps = {name: dialect.habits.get(name, ()) for name in scaling.habits(self._stage.narrows)}
        for preset in scaling.presets(self._stage.parameter.divides).values() if self._stage.narrows else ():
            if all(value in steps[name] for name, value in preset.items()):
                return replace(choices, **preset)
        unset = {name: values[0] for name, values in steps.items() if values and getattr(choices, name) not in values}
        return replace(choices, **unset)

    def presets(self, divides: bool) -> dict[str, Answer]:
        """The libraries' sets of answers, if the subject has left those questions open."""
        presets = self._stage.scaling.presets(divides)
        return {name: preset for name, preset in presets.items() if self.is_undeclared(preset)}

    def is_undeclared(self, answer: Answer) -> bool:
        if "least_amax" in answer:
            return self._infers_floor
        is_open = bool(answer) and answer.keys() <= self.start.open.keys()
        return is_open and ("threshold" in answer or all(answer in self.start.open[name] for name in answer))

    def compare(self, trial: Trial, dialect: CastDialect) -> tuple[Comparison, CastDialect]:
        """Under whichever open answer fits, and the dialect without those that do not."""
        comparison = self._stage.model(trial, dialect.choices)
        is_cheap = dialect.tie_breaks < _MOST_TIE_BREAKS and trial.given.size <= _SMALL_TRIAL
        if not dialect.open or not (comparison.count or is_cheap):
            return comparison, dialect
        dialect = replace(dialect, tie_breaks=dialect.tie_breaks + 1)
        # A few of the wrong blocks rule out most answers, at little cost.
        wrong_blocks = (at[:256] for at in np.nonzero(comparison.wrong.any(axis=-1)))
        tests = [trial.sample(*wrong_blocks), trial] if comparison.count else [trial]
        for name, answers in dialect.open.items():
            if fitting := [a for a in answers if not any(self.wrong([test], dialect.choices, a) for test in tests)]:
                dialect = dialect.keeping(name, fitting)
                if comparison.count:
                    return self._stage.model(trial, dialect.choices), dialect
        return comparison, dialect

    def describe(self, dialect: CastDialect) -> dict[str, str]:
        """The choices that were declared, or that some result has shown."""
        choices, options, scaling = dialect.choices, self._subject.options, self._stage.scaling
        unknown = {name for name, answers in dialect.open.items() if len(answers) == len(self.questions[name])}
        names = [name for name in self.questions if name not in unknown]
        names += [name for name in ("rounding", "signed_zero", "zero_block_scale") if name in options]
        habits = self._stage.habits()
        seen = {name: values for name, values in dialect.habits.items() if len(values) < len(habits[name])}
        hidden = {*scaling.questions(self._stage.narrows), *scaling.habits(self._stage.narrows)}
        is_told = bool(hidden.intersection((*names, *seen, *self.declared)))
        described = scaling.described(self.named(dialect), self._stage.narrows) if is_told else {}
        described |= floors.described(choices) | ({"scale_rule": ANY} if choices.scale_rule == ANY else {})
        if "nvfp4_order" in options:
            described["nvfp4_order"] = options["nvfp4_order"]
        if not choices.subnormals_up:
            hidden.add("subnormals_up")
        if not choices.saturate or self._subject.finite:
            hidden.add("keeps_inf")
        described |= {name: choice_text(getattr(choices, name)) for name in names if name not in hidden}
        for name, values in seen.items():
            if name not in hidden:
                described[name] = choice_text(values[0]) if values else VARIES
        if allowed := options.get("allow"):
            described["allow"] = ", ".join(allowed)
        return described | ({"exact": "true"} if choices.exact else {})

    def wrong(self, trials: Sequence[Trial], choices: Choices, answer: Answer | None = None) -> int:
        return sum(self._stage.model(trial, replace(choices, **answer or {})).count for trial in trials)

    @property
    def _infers_floor(self) -> bool:
        return not self.declared.keys() & floors.FIELDS.values()

    def _plainest(self, trials: Sequence[Trial], dialect: CastDialect) -> Answer:
        """The first answers on how scales are made that do half as well as any. Under a bug, some fit by chance."""
        names = [name for name in self._stage.scaling.questions(narrows=True) if name != "threshold"]
        groups = itertools.product(*(dialect.open[name] for name in names if name in dialect.open))
        answers = [{name: value for answer in group for name, value in answer.items()} for group in groups]
        large = _samples(trials, lambda trial: ~floors.may_hold(trial) & np.isfinite(trial.amax)) or trials
        for wrong in (self._wrong_scales, self.wrong) if len(answers) > 1 else ():
            counts = [wrong(large, dialect.choices, answer) for answer in answers]
            answers = [answer for answer, count in zip(answers, counts, strict=True) if count <= 2 * min(counts)]
        return answers[0]

    def _wrong_scales(self, trials: Sequence[Trial], choices: Choices, answer: Answer) -> int:
        """Whatever the elements and the zero points are."""
        choices = replace(choices, **answer)
        return sum(int(np.count_nonzero(self._stage.model(t, choices).scales != t.scales)) for t in trials)

    def floor(self, trials: Sequence[Trial], choices: Choices) -> Answer:
        """The guard that explains the least scales, if they need one."""
        if not self._infers_floor:
            return {}
        top = self._stage.scaling.top(choices)
        small = _samples(trials, floors.may_hold)
        guesses = [{}, *floors.guesses(small, float(top))] if small else [{}]
        counts = [self._wrong_scales(small, choices, guess) for guess in guesses]
        # Where a bug changes the scales, a wrong guess mends a few of them by chance.
        best = guesses[counts.index(min(counts))] if 4 * min(counts) <= 3 * counts[0] else {}
        if len(guesses) == 1 or not min(counts):
            return best
        # Scales that are stored in the wrong places still show which of them are made.
        absent = [sum(self._absent_scales(trial, replace(choices, **guess)) for trial in trials) for guess in guesses]
        return guesses[absent.index(min(absent))] if 4 * min(absent) < absent[guesses.index(best)] else best

    def _absent_scales(self, trial: Trial, choices: Choices) -> int:
        """How many of the small blocks' right scales have no match in the result, to within a few last bits."""
        right = self._stage.model(trial, choices).scales[(trial.amax > 0) & (trial.amax <= floors.MOST_AMAX)]
        wanted, stored = (rounded(self._kind.scale_values(scales), 12) for scales in (right, trial.scales))
        return (Counter(wanted.tolist()) - Counter(stored.ravel().tolist())).total()

    def _thresholds(self, trials: Sequence[Trial], bisect: Bisect | None) -> list[float]:
        f, bumps = bumps_of(trials)
        # A scale that is always too large or too small is a fault, and must not bend the choice of rule.
        offset = commonest(bumps[f == 1]) or 0
        if offset == -1 and not bisect and np.mean(bumps == offset) < _STRAYS:
            # In real data these are likelier to be a few blocks whose amax the kernel saw a little lower.
            offset = 0
        if np.count_nonzero((bumps == offset) | (bumps == offset + 1)) < 0.7 * len(f):
            return list(named_thresholds(self._kind))
        bumped = bumps > offset
        errors = {named: np.count_nonzero((f >= named) != bumped) for named in named_thresholds(self._kind)}
        fewest = min(errors.values())
        below, own, own_errors = best_threshold(f, bumped)
        near = any(abs(own - named) < _NEAR for named in errors)
        if offset or own <= 1 or not fewest or own_errors > (0 if near else fewest // 4):
            return [named for named, count in errors.items() if count == fewest]
        if bisect:
            return [self._bisected(below, own, bisect)]
        return [next((usual for usual in _CUSTOMARY_THRESHOLDS if below < usual <= own), own)]

    def _bisected(self, below: float, above: float, bisect: Bisect) -> float:
        """The least significand that doubles the scale, to the last bit of the finest dtype."""
        dtype = FLOATS[finest(self._subject.dtypes)]
        while True:
            f = np.unique(np.linspace(below, above, _BISECTION_BLOCKS).astype(dtype).astype(np.float64))
            if float(nudge(np.array(below, dtype), 1)) >= above or not (trials := bisect(f)):
                return above
            seen, bumps = bumps_of(trials)
            lower, upper, _ = best_threshold(seen, bumps > 0)
            if not (below <= lower < upper <= above) or upper - lower >= above - below:
                return above
            below, above = lower, upper


def _samples(trials: Sequence[Trial], is_wanted: Callable[[Trial], Array]) -> list[Trial]:
    samples = (trial.sample(*np.nonzero(is_wanted(trial)[..., 0])) for trial in trials)
    return [sample for sample in samples if sample.given.size]


def choice_text(value: object) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)


def finest(dtypes: Sequence[str]) -> str:
    return next(name for name in ("float32", "float16", "bfloat16") if name in dtypes)
