"""Finds the bugs under which a model gives what the subject gave."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import islice

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array, bits_of
from conformance._diagnosis.casts.regions import confinements, is_confinable
from conformance._stages.cast.trial import Comparison, Trial

Model = Callable[[Trial, Sequence[Bug]], Comparison]
# The bugs worth trying on a trial, the likeliest first. Some take their parameters from what is still wrong.
Candidates = Callable[[Trial, Comparison], Iterable[Bug]]

_MOST_BUGS = 8
# Bugs are ranked on this many wrong blocks and as many right ones. The best few are tried on the whole.
_SAMPLED_BLOCKS = 64
_SHORTLIST = 6
_MANY_TRIALS = 13
_LARGE_TRIAL = 1 << 17
# Values that must agree before a bug with fitted parameters or a region is believed.
_LEAST_SUPPORT = 4
# An explanation that leaves more than this share wrong may be a coincidence: zeros look like flushing, for one.
_MOST_LEFT = 0.25

ABOUT_NAN = ("nan-lost", "nan-spoils-block", "inf-lost", "nan-as-number", "inf-as-number", "scale-nan-as-number")

_PLAIN, _ABOUT_SPECIALS, _FITTED, _CONFINED, _LOOSE = _DOUBTS = range(5)


@dataclass(frozen=True, eq=False)
class Fit:
    """How the model with some bugs does on each trial."""

    bugs: tuple[Bug, ...]
    comparisons: list[Comparison]

    @cached_property
    def left(self) -> int:
        return sum(comparison.count for comparison in self.comparisons)


class Change:
    """What further bugs do to a fit."""

    def __init__(self, old: Fit, new: Fit) -> None:
        self.old, self.fit = old, new
        pairs = list(zip(old.comparisons, new.comparisons, strict=True))
        self.mends = [before.wrong & ~after.wrong for before, after in pairs]
        self.breaks = [after.wrong & ~before.wrong for before, after in pairs]
        # Values for which the bugs predict a change, and not the one that happened.
        self.misses = [
            before.wrong & after.wrong & ~after.wrong_scales & (bits_of(before.values) != bits_of(after.values))
            for before, after in pairs
        ]
        self.mended, self.broken, self.missed = map(_count, (self.mends, self.breaks, self.misses))
        # A wrong scale makes a whole block wrong, and is still only one observation.
        self.support = sum(
            _count([mends & ~before.wrong_scales, mends.any(axis=-1, keepdims=True) & before.wrong_scales])
            for mends, (before, _) in zip(self.mends, pairs, strict=True)
        )


def _count(masks: Iterable[Array]) -> int:
    return sum(int(np.count_nonzero(mask)) for mask in masks)


def _doubt(bug: Bug) -> int:
    """How readily a bug fits by chance."""
    if bug.loose:
        return _LOOSE if bug.domain is None else _ABOUT_SPECIALS
    return _FITTED if bug.fitted else _CONFINED if bug.region else _PLAIN


def _is_apart(trials: Sequence[Trial], change: Change) -> bool:
    """Whether what stays wrong lies somewhere of its own, away from what was mended.

    If not, the bug may be only a corner of an unknown one: whatever stretches values also moves ties.
    """

    def features(trial: Trial, comparison: Comparison) -> Iterator[tuple[Array, float]]:
        """Each with the share of its values that the remainder may touch."""
        yield comparison.wrong_scales, 0.5
        yield np.asarray(~np.isfinite(trial.given).all(axis=-1, keepdims=True)), 0.5
        yield np.arange(trial.kind.width), 0.5
        yield trial.kind.scale_bytes(comparison.scales), 0.1
        yield comparison.values if trial.narrows else trial.given, 0.15
        yield np.arange(len(trial.given))[:, None, None], 0.1

    wrong = [comparison.wrong for comparison in change.fit.comparisons]
    for alike in zip(*map(features, trials, change.old.comparisons), strict=True):
        values = [np.broadcast_to(of, trial.given.shape) for (of, _), trial in zip(alike, trials, strict=True)]
        left, mended = (
            np.concatenate([of[mask] for of, mask in zip(values, masks, strict=True)])
            for masks in (wrong, change.mends)
        )
        locale, present = np.unique(left), np.unique(np.concatenate([of.ravel() for of, _ in alike]))
        if len(locale) <= max(alike[0][1] * len(present), 1) and np.isin(mended, locale).mean() <= 0.6:
            return True
    return False


def _rank(change: Change, left: int) -> tuple[int, ...]:
    """A complete explanation first. Then the least doubtful step, since a looser one may swallow two bugs."""
    doubt = _doubt(change.fit.bugs[-1])
    is_complete = not change.fit.left and doubt != _LOOSE
    is_sure = change.mended > left // 2 or (not change.broken and change.missed <= change.mended // 2)
    is_proven = doubt == _FITTED and change.support >= 4 * _LEAST_SUPPORT and is_sure and not change.broken
    return not is_complete, not is_sure, _PLAIN if is_proven and not is_complete else doubt, change.fit.left, doubt


class Search:
    """A greedy search over some trials, all of which an explanation has to fit."""

    def __init__(
        self, model: Model, trials: Sequence[Trial], least_support: int = _LEAST_SUPPORT, controls: Sequence[Trial] = ()
    ) -> None:
        """`controls` need no explaining, but a bug with little evidence must not spoil them."""
        self._model, self._trials, self._least_support, self._controls = model, trials, least_support, controls

    def fit(self, bugs: Iterable[Bug]) -> Fit:
        bugs = tuple(bugs)
        return Fit(bugs, [self._model(trial, bugs) for trial in self._trials])

    def change(self, bugs: Sequence[Bug], further: Bug) -> Change:
        return Change(self.fit(bugs), self.fit([*bugs, further]))

    def choose(self, bugs: Sequence[Bug]) -> Fit:
        """Those of `bugs` that the trials need. The later ones are dropped first."""
        fit = self._pruned(self.fit(bugs))
        if fit.left and bugs:
            # Dropping one at a time can lose the right bug behind a wider one that does not hold here.
            grown = self._pruned(self._grown(self.fit(()), lambda trial, comparison: bugs, confine=False))
            fit = min(grown, fit, key=lambda found: found.left)
        return fit

    def explain(self, candidates: Candidates, start: Sequence[Bug] = ()) -> Fit:
        """`start` and further bugs. Where wrong values remain, only those bugs stay that hold up by themselves."""
        first = self.fit(start)
        fit = self._pruned(self._grown(first, candidates, confine=True))
        doubted = [bug for bug in reversed(fit.bugs) if bug not in start and fit.left]
        # What one bug's removal leaves wrong may discredit another, so all are asked twice.
        for bug in doubted * 2:
            if bug in fit.bugs:
                without = self.fit(other for other in fit.bugs if other is not bug)
                change = Change(without, fit)
                fit = fit if change.mended and self._stands_alone(bug, change) else without
        size = sum(trial.given.size for trial in self._trials)
        return first if fit.left > _MOST_LEFT * size or (fit.left and Change(first, fit).broken) else fit

    def _grown(self, fit: Fit, candidates: Candidates, confine: bool) -> Fit:
        while fit.left and len(fit.bugs) < _MOST_BUGS:
            changes = list(self._additions(fit, candidates, confine))
            if not changes:
                break
            fit = min(changes, key=partial(_rank, left=fit.left)).fit
        return fit

    def _pruned(self, fit: Fit) -> Fit:
        for bug in sorted(reversed(fit.bugs), key=_doubt, reverse=True):
            without = self.fit(other for other in fit.bugs if other is not bug)
            if without.left <= fit.left:
                fit = without
        return fit

    def _stands_alone(self, bug: Bug, change: Change) -> bool:
        if bug.loose:
            domains = (np.broadcast_to(bug.domain(t), t.given.shape) for t in self._trials if bug.domain)
            typical = change.mended >= 0.3 * _count(domains)
            is_separate = bug.cause.slug in ABOUT_NAN or _is_apart(self._trials, change)
            return bug.domain is not None and typical and is_separate and change.support >= self._least_support
        if bug.fitted or change.broken or change.missed > change.mended // 8:
            return False
        enough = change.support >= self._least_support * (4 if bug.region else 1)
        return enough and (bug.cause.slug in ABOUT_NAN or _is_apart(self._trials, change))

    def _additions(self, current: Fit, candidates: Candidates, confine: bool) -> Iterator[Change]:
        for bug in self._shortlist(current, candidates):
            change = Change(current, self.fit((*current.bugs, bug)))
            if self._is_credible(change, current, trusted=not confine):
                yield change
                if not change.fit.left and not _doubt(bug):
                    return
            if confine and change.broken and change.support >= self._least_support:
                for narrower in islice(confinements(bug, self._trials, change.mends, change.breaks), 5):
                    confined = Change(current, self.fit((*current.bugs, narrower)))
                    if self._is_credible(confined, current, trusted=False) and confined.missed <= confined.mended // 8:
                        yield confined
                        break

    def _is_credible(self, change: Change, current: Fit, trusted: bool) -> bool:
        bug = change.fit.bugs[-1]
        if not trusted and _doubt(bug) in (_CONFINED, _FITTED) and change.support < self._least_support:
            return False
        if bug.local and (_doubt(bug) in (_CONFINED, _FITTED) or change.support < 2 * _LEAST_SUPPORT):
            others = [other for other in current.bugs if other.local]
            for control in self._controls:
                if (self._model(control, [*others, bug]).wrong & ~self._model(control, others).wrong).any():
                    return False
        # A bug that hides another can look harmful until that one is found too, but not by much.
        slack = change.mended // 4 if change.mended > current.left // 4 else 0
        explains = change.missed <= change.mended or change.mended > current.left // 5
        return change.mended > 0 and change.broken <= slack and explains

    def _shortlist(self, current: Fit, candidates: Candidates) -> list[Bug]:
        """The bugs that do best on a sample, and those that mend most there whatever else they break."""
        scores: list[tuple[float, float, Bug]] = []
        failing = [pair for pair in zip(self._trials, current.comparisons, strict=True) if pair[1].count]
        if len(failing) > _MANY_TRIALS:
            # With one scale to a tensor, a survey takes dozens of calls.
            failing = failing[:: -(-len(failing) // _SHORTLIST)]
        for trial, comparison in failing:
            scores += self._scores(trial, comparison, current, candidates)
        numbered = [(net, gross, number, bug) for number, (net, gross, bug) in enumerate(scores) if gross]
        chosen = []
        for doubt in _DOUBTS:
            alike = [entry for entry in numbered if _doubt(entry[3]) == doubt]
            chosen += sorted(alike, key=lambda entry: -entry[0])[:_SHORTLIST]
        confinable = [entry for entry in numbered if is_confinable(entry[3])]
        chosen += sorted(confinable, key=lambda entry: -entry[1])[:_SHORTLIST]
        ranked = sorted(chosen, key=lambda entry: (_doubt(entry[3]), -entry[1], entry[2]))
        return list(dict.fromkeys(entry[3] for entry in ranked))

    def _scores(
        self, trial: Trial, comparison: Comparison, current: Fit, candidates: Candidates
    ) -> Iterator[tuple[float, float, Bug]]:
        """For each candidate, the wrong values that it would mend less those it would break, and the former alone."""
        sample, weights = _sampled(trial, comparison)
        local = [bug for bug in current.bugs if bug.local]
        can_sample = len(local) == len(current.bugs) or trial.given.size > _LARGE_TRIAL
        on_sample = (sample, local, self._model(sample, local).wrong, weights)
        on_whole = (trial, current.bugs, comparison.wrong, np.ones(1))
        for bug in candidates(trial, comparison):
            if bug not in current.bugs:
                on, bugs, before, weight = on_sample if bug.local and can_sample else on_whole
                after = self._model(on, (*bugs, bug)).wrong
                mended, broken = ((mask.sum(axis=(1, 2)) * weight).sum() for mask in (before & ~after, after & ~before))
                yield mended - broken, mended, bug


def _sampled(trial: Trial, comparison: Comparison) -> tuple[Trial, Array]:
    """Some wrong blocks and some right ones, and how many of the trial's each stands for."""
    is_wrong, rng = comparison.wrong.any(axis=-1), np.random.default_rng(0)
    chosen, weights = [], []
    for group in (np.flatnonzero(is_wrong), np.flatnonzero(~is_wrong)):
        chosen.append(some := rng.choice(group, min(len(group), _SAMPLED_BLOCKS), replace=False))
        weights.append(np.full(len(some), len(group) / max(len(some), 1)))
    return trial.sample(*np.unravel_index(np.concatenate(chosen), is_wrong.shape)), np.concatenate(weights)
