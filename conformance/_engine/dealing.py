"""Deals the tasks that one variant of a subject has run to its other variants, so that time stays bounded.

Every variant gets a few telling cases. Beyond those, the variants share some passes over all the tasks equally.
"""

import math
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from conformance._core.variants import Variant, declared_variants
from conformance._engine.collector import Collector
from conformance._engine.scouts import Scouts
from conformance._engine.settings import Effort
from conformance._engine.tasks import check_case

_MOST_TELLING_ELEMENTS = 2**17
_LEAST_CASES = 3
_MOST_WAVES = 4
# How many other declared variants are asked to take a case that the first refused.
_MOST_STAND_INS = 8


class Dealer:
    def __init__(self, collector: Collector, effort: Effort, seed: int) -> None:
        self._collector, self._effort, self._random = collector, effort, random.Random(seed)
        self._signature = collector.base.referee.signature
        self._declared = declared_variants(collector.base.referee.subject.variants)
        # For each variant, the tasks that it could run and has not been dealt.
        self._open: defaultdict[Variant, dict[Any, None]] = defaultdict(dict)
        self._dealt: defaultdict[Variant, set[Any]] = defaultdict(set)
        self._refused: list[Any] = []
        self._for_all: dict[Any, float] = {}
        self._tasks = 0

    @property
    def variants(self) -> list[Variant]:
        """Those that are known, each with a configuration if it launches an autotuned kernel."""
        known = dict.fromkeys([*self._collector.tally.variants, *self._open, *self._declared])
        tuned = {variant.keywords for variant in known if variant.kernel}
        return [variant for variant in known if variant.kernel or variant.keywords not in tuned]

    def note(self, task: Any, variant: Variant | None = None) -> None:
        """After each task, to learn which variants could run it."""
        caller = self._collector.caller_of(variant)
        tunings, was_refused = caller.take_news()
        if variant is None:
            self._tasks += 1
            self._offer(task, *(other for other in self._declared if other != caller.variant))
            if was_refused and len(self._declared) > 1:
                self._refused.append(task)
        for tuning in () if caller.variant.kernel else tunings:
            others = (config for config in tuning.kept if config != tuning.used)
            self._offer(task, *(replace(caller.variant, kernel=tuning.kernel, config=config) for config in others))

    def note_for_all(self, task: Any, seconds: float) -> None:
        """A task with sizes that the user asked for. Every variant gets it that is sure to take no longer."""
        self._for_all[task] = seconds
        self.note(task)

    def _offer(self, task: Any, *variants: Variant) -> None:
        for variant in variants:
            if task not in self._dealt[variant]:
                self._open[variant][task] = None

    def any_open(self, task: Any) -> Variant | None:
        """For fuzzing: one variant that could also run the task last noted. Nothing is kept."""
        able = [variant for variant, tasks in self._open.items() if tasks.pop(task, True) is None]
        self._refused.clear()
        return self._random.choice(able) if able else None

    def deal(self, scouts: Scouts) -> None:
        """A later wave is for variants that an earlier one revealed, or that took too few of its tasks."""
        hands = list(self._stand_ins())
        for _ in range(_MOST_WAVES):
            hands += [(task, variant) for variant in self._open for task in self._hand(variant)]
            self._play(scouts, hands)
            hands = []
        # Only now is each variant's pace known.
        self._play(scouts, [(task, variant) for variant in self._open for task in self._large_hand(variant)])

    def _play(self, scouts: Scouts, hands: list[tuple[Any, Variant]]) -> None:
        tasks, variants = [task for task, _ in hands], [variant for _, variant in hands]
        for (task, _), variant in zip(scouts.run(tasks, variants), variants, strict=True):
            self.note(task, variant)

    def _stand_ins(self) -> Iterator[tuple[Any, Variant]]:
        others = [variant for variant in self._declared if variant != self._collector.base.variant]
        for task in (task for task in self._refused if "case" in task.keywords):
            for variant in self._random.sample(others, min(len(others), _MOST_STAND_INS)):
                yield self._take(variant, [task])[0], variant

    def _hand(self, variant: Variant) -> list[Any]:
        tasks = [task for task in self._open[variant] if "case" in task.keywords]
        if self._dealt[variant] - set(self._refused) and self._cases_of(variant) >= _LEAST_CASES:
            return []
        chosen = {*self._telling(tasks), *self._random.sample(tasks, min(len(tasks), self._share(self._tasks)))}
        return self._take(variant, [task for task in tasks if task in chosen])

    def _large_hand(self, variant: Variant) -> list[Any]:
        caller, usual = self._collector.caller_of(variant), self._effort.large_seconds
        large = [task for task in self._open[variant] if "sizes" in task.keywords]
        if not self._dealt[variant]:
            # It is pruned from every smaller shape.
            return self._take(variant, [task for task in large if task is large[0] or task in self._for_all])
        share = self._effort.variant_passes / len(self._open)
        drawn = [task for task in large if task in self._for_all or self._random.random() < share]
        in_time = (task for task in drawn if caller.can_finish(task.keywords["sizes"], self._for_all.get(task, usual)))
        return self._take(variant, list(in_time))

    def _share(self, tasks: int) -> int:
        return math.ceil(tasks * self._effort.variant_passes / len(self._open))

    def _take(self, variant: Variant, tasks: list[Any]) -> list[Any]:
        for task in tasks:
            del self._open[variant][task]
        self._dealt[variant].update(tasks)
        return tasks

    def _telling(self, tasks: list[Any]) -> Iterator[Any]:
        """The first case of each dtype, and the raggedest that are long on each axis and on all at once."""
        cases = {task: task.keywords["case"] for task in tasks if task.func is check_case}
        yield from {self._signature.dtype(case): task for task, case in reversed(cases.items())}.values()
        small = (task for task, case in cases.items() if case.size <= _MOST_TELLING_ELEMENTS and not case.views)
        spans = {task: list(map(_span, self._signature.shape(cases[task]))) for task in small}
        if spans:
            yield max(spans, key=lambda task: sum(span**0.5 for span in spans[task]))
            for axis in range(1, min(map(len, spans.values())) + 1):
                yield max(spans, key=lambda task, axis=axis: (spans[task][-axis], sum(spans[task])))  # type: ignore[misc]

    def _cases_of(self, variant: Variant) -> int:
        counts = self._collector.tally.variants
        return counts[variant] or sum(
            count for other, count in counts.items() if not variant.kernel and other.keywords == variant.keywords
        )

    def summary(self) -> tuple[list[str], list[str]]:
        """Notes and gaps."""
        tally, variants = self._collector.tally, self.variants
        configs = {Variant(*key, config) for key, labels in tally.configs.items() for config in labels}
        ran = [tally.variants[variant] for variant in variants if tally.variants[variant]]
        idle = [variant for variant in dict.fromkeys([*variants, *configs]) if not tally.variants[variant]]
        if len(ran) + len(idle) < 2 or not ran:
            return [], []
        untried = [variant for variant in idle if variant in self._open and variant not in tally.excuses]
        excuses = Counter(tally.excuses.get(variant, "pruned") for variant in idle if variant not in untried)
        note = f"{len(ran)} of {len(ran) + len(idle)} configurations ran, none timed, each on "
        note += f"{min(ran)} cases." if min(ran) == max(ran) else f"{min(ran)} to {max(ran)} cases."
        if excuses:
            note += f" Left out: {', '.join(f'{count} {excuse}' for excuse, count in sorted(excuses.items()))}."
        if not untried:
            return [note], []
        return [note], [f"{len(untried)} configurations ran on no case for want of time, such as {untried[0]}."]


def _span(size: int) -> float:
    """It grows with the number of tiles up to a few of the widest, and a size that ends inside a tile counts more."""
    return math.log2(min(size, 2048) or 1) + 2 * (size % 64 != 0)
