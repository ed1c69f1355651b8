"""Explains the parts of a result apart, so that an unknown fault in one corner does not hide known ones elsewhere."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from weakref import WeakKeyDictionary

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._core.reach import MOST, is_ordinary
from conformance._diagnosis.casts.search import ABOUT_NAN, Candidates, Change, Fit, Model, Search
from conformance._stages.cast.trial import Comparison, Trial

# An ordinary block whose scale is right can tell how its elements are made, whatever else goes wrong.
_ELEMENTS, _SCALES, _TINY, _HUGE, _INF, _NAN = range(6)
# Any few values fit some bug.
_LEAST_SUPPORT = 8

_Part = Callable[[Trial], Array]


class Parts:
    def __init__(
        self, model: Model, candidates: Candidates, trials: Sequence[Trial], controls: Sequence[Trial]
    ) -> None:
        self._model, self._candidates, self._trials, self._controls = model, candidates, trials, controls
        self._whole = Search(model, trials)
        self._parts: WeakKeyDictionary[Trial, Array] = WeakKeyDictionary()

    def explained(self, fit: Fit) -> Fit:
        """With the bugs that explain a part. Any fault leaves marks on rare values, so the ordinary ones come first."""
        for part in (_ELEMENTS, _SCALES):
            fit = self._with_part(fit, self._is_in(part))
        if (worst := self._worst_scales(fit)).size:
            fit = self._with_part(fit, lambda trial: (self._part(trial) == _ELEMENTS) & ~np.isin(trial.scales, worst))
        if self._left(fit, self._is_in(_ELEMENTS)) or self._left(fit, self._is_in(_SCALES)):
            return fit
        for part in (_TINY, _HUGE, _INF, _NAN):
            fit = self._with_part(fit, self._is_in(part))
        return fit

    def with_plainer_names(self, fit: Fit, start: Sequence[Bug]) -> Fit:
        """A bug that shows only beside NaN or Inf gives way to one that says so."""

        def about_nan(trial: Trial, comparison: Comparison) -> list[Bug]:
            return [bug for bug in self._candidates(trial, comparison) if bug.cause.slug in ABOUT_NAN]

        for bug in fit.bugs:
            if bug in fit.bugs and bug not in start and bug.cause.slug not in ABOUT_NAN:
                without = self._whole.fit(other for other in fit.bugs if other is not bug)
                mends = zip(self._trials, Change(without, fit).mends, strict=True)
                if not any((mended & (self._part(trial) < _INF)).any() for trial, mended in mends):
                    fit = min(self._whole.explain(about_nan, without.bugs), fit, key=lambda found: found.left)
        return fit

    def _with_part(self, fit: Fit, part: _Part) -> Fit:
        # A part that holds all that is left has just been searched.
        if self._left(fit, part) in (0, fit.left):
            return fit
        found = Search(self._within(part), self._trials, controls=self._controls).explain(self._candidates, fit.bugs)
        change = Change(fit, self._whole.fit(dict.fromkeys((*fit.bugs, *found.bugs))))
        # In a block that stays wrong, a value may have been right by chance.
        stages = zip(change.breaks, change.fit.comparisons, strict=True)
        spoils = any((breaks & ~(after.wrong & ~breaks).any(axis=-1, keepdims=True)).any() for breaks, after in stages)
        return change.fit if not (found.left or spoils) and change.support >= _LEAST_SUPPORT else fit

    def _is_in(self, part: int) -> _Part:
        return lambda trial: np.asarray(self._part(trial) == part)

    def _worst_scales(self, fit: Fit) -> Array:
        """A few scales under which far more ordinary elements are wrong than under any other, if there are such."""
        scales, wrong = [], []
        for trial, made in zip(self._trials, fit.comparisons, strict=True):
            blocks = (self._part(trial) == _ELEMENTS).any(axis=-1)
            scales.append(trial.scales[blocks][:, 0])
            wrong.append(made.wrong[blocks].mean(axis=-1))
        codes, index, counts = np.unique(np.concatenate(scales), return_inverse=True, return_counts=True)
        shares = np.bincount(index, np.concatenate(wrong)) / counts
        worst = np.argsort(-shares)[: min(np.count_nonzero(shares), len(codes) // 4 + 1)]
        return codes[worst[: np.argmin(np.diff(shares[worst])) + 1 if len(worst) > 1 else 0]]

    def _left(self, fit: Fit, part: _Part) -> int:
        pairs = zip(self._trials, fit.comparisons, strict=True)
        return sum(int(np.count_nonzero(made.wrong & part(trial))) for trial, made in pairs)

    def _within(self, part: _Part) -> Model:
        def model(trial: Trial, bugs: Sequence[Bug]) -> Comparison:
            made, inside = self._model(trial, bugs), part(trial)
            wrong_scales = made.wrong_scales & inside.any(axis=-1, keepdims=True)
            return replace(made, wrong=made.wrong & inside, wrong_scales=wrong_scales)

        return model

    def _part(self, trial: Trial) -> Array:
        """For each value, or for each block where one value decides the scale of all."""
        if trial not in self._parts:
            kind = trial.kind
            if not trial.narrows:
                size = np.abs(kind.table[trial.given] * kind.scale_values(trial.scales) * trial.multiplier)
            elif kind.scaled:
                size = trial.amax
            else:
                size = np.abs(trial.given)
            tests = [
                np.isnan(size),
                np.isinf(size),
                size > MOST,
                ~is_ordinary(size),
                self._model(trial, ()).wrong_scales,
            ]
            self._parts[trial] = np.select(tests, [_NAN, _INF, _HUGE, _TINY, _SCALES], _ELEMENTS)
        return self._parts[trial]
