"""What one subject's cases were, for its record."""

import heapq
import math
from collections import Counter

from conformance._core.case import Case
from conformance._core.judgement import Coverage
from conformance._core.results import MOST_SHAPES, CoverageRecord
from conformance._core.variants import Variant
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Attempt
from conformance._engine.gaps import Offer
from conformance._engine.spread import badness, mark, recheck_mark

_MOST_FOOTPRINT = 4000
_MOST_PASSED = 8000
# A larger case is there for its size, so its values are not worth counting if it does not run.
_MOST_COVERED = 2**20


def _offer(referee: Referee, case: Case, excuse: str | None) -> tuple[Offer, Coverage]:
    coverage, signature = Coverage(), referee.signature
    if excuse is None or case.size <= _MOST_COVERED:
        referee.cover(case, coverage)
    ends = {"very small scales": coverage.scale_bytes[:8], "very large scales": coverage.scale_bytes[240:255]}
    classes = frozenset(coverage.value_classes).union(name for name, counts in ends.items() if counts.any())
    return Offer(
        signature.dtype(case), signature.sizes(case), frozenset(case.views.values()), classes, excuse
    ), coverage


class Tally:
    def __init__(self) -> None:
        self.cases = 0
        self.skipped = 0
        self.swept = 0
        self.refusals: Counter[str] = Counter()
        self.judged_by: Counter[str] = Counter()
        self.offers: list[Offer] = []
        self.extra_offers: list[Offer] = []
        # The cases of each variant, why one did not take a case, and all the configurations of each kernel.
        self.variants: Counter[Variant] = Counter()
        self.excuses: dict[Variant, str] = {}
        self.configs: dict[tuple[tuple[tuple[str, str], ...], str], tuple[str, ...]] = {}
        self.footprint: dict[str, int] = {}
        self.passed: set[str] = set()
        self._coverage = Coverage()
        self._views: Counter[str] = Counter()
        self._shapes: dict[tuple[int, ...], None] = {}

    def count(self, attempt: Attempt, judged: bool = True, is_extra: bool = False) -> None:
        """An extra case is one that another variant of the subject has had its turn on."""
        referee, case = attempt.referee, attempt.case
        if attempt.reply.kind == "skipped":
            self.skipped += 1
            return
        self._count_variants(attempt)
        if is_extra and not attempt.ran:
            return
        offer, coverage = _offer(referee, case, None if attempt.ran else attempt.reply.message)
        (self.extra_offers if is_extra else self.offers).append(offer)
        if not attempt.ran:
            self.refusals[attempt.reply.message] += 1
            return
        self.cases += 1
        self._coverage.add(coverage)
        self._views.update(offer.views or ["contiguous"])
        self._shapes[tuple(referee.signature.shape(case))] = None
        if judged and attempt.judgement:
            self.judged_by.update(attempt.judgement.judged_by)
        if judged and len(self.footprint) < _MOST_FOOTPRINT:
            self.footprint[mark(attempt)] = badness(attempt)

    def note_pass(self, attempt: Attempt, slug: str = "", flaky: bool = False) -> None:
        if attempt.returned and len(self.passed) < _MOST_PASSED:
            self.passed.add(recheck_mark(attempt, slug, flaky))

    def _count_variants(self, attempt: Attempt) -> None:
        variant, tunings = attempt.variant, attempt.reply.tunings
        if not attempt.ran:
            is_of_tuner = attempt.reply.message in ("pruned", "unfit")
            self.excuses.setdefault(variant, attempt.reply.message if is_of_tuner else "refused")
        elif variant.kernel or not tunings:
            self.variants[variant] += 1
        else:
            self.variants.update(dict.fromkeys((Variant(variant.keywords, t.kernel, t.used) for t in tunings), 1))
        self.configs |= {(variant.keywords, each.kernel): each.configs for each in tunings}

    def merge(self, other: "Tally") -> None:
        self.cases += other.cases
        self.skipped += other.skipped
        self.refusals += other.refusals
        self.judged_by.update(other.judged_by)
        self.offers += other.offers
        self.extra_offers += other.extra_offers
        self.variants += other.variants
        self.excuses = other.excuses | self.excuses
        self.configs |= other.configs
        self._coverage.add(other._coverage)
        self._views += other._views
        self._shapes |= other._shapes
        if len(self.footprint) < _MOST_FOOTPRINT:
            self.footprint |= other.footprint
        if len(self.passed) < _MOST_PASSED:
            self.passed |= other.passed

    def leave_out(self, referee: Referee, case: Case, excuse: str) -> None:
        self.offers.append(_offer(referee, case, excuse)[0])

    def count_repetition(self, attempt: Attempt) -> None:
        """A case that repeats the values of one that was counted."""
        self.cases += 1
        self._count_variants(attempt)
        if dtype := attempt.referee.signature.dtype(attempt.case):
            self._coverage.dtypes[dtype] += 1
        self._views["contiguous"] += 1
        self._shapes[tuple(attempt.referee.signature.shape(attempt.case))] = None

    def largest_shapes(self, count: int) -> list[tuple[int, ...]]:
        return heapq.nlargest(count, self._shapes, key=math.prod)

    def coverage(self) -> CoverageRecord:
        judged = {f"outputs judged: {by}": count for by, count in self.judged_by.items() if count}
        shapes = dict.fromkeys([*self.largest_shapes(MOST_SHAPES // 8), *self._shapes])
        return CoverageRecord(
            scale_bytes=self._coverage.scale_bytes.tolist(),
            codes=self._coverage.codes.tolist(),
            value_classes={**self._coverage.value_classes, **judged},
            dtypes=dict(self._coverage.dtypes),
            views=dict(self._views),
            variants={str(variant): count for variant, count in self.variants.items() if variant},
            shapes=[list(shape) for shape in shapes][:MOST_SHAPES],
        )
