"""What one subject's cases were, for its record."""

from collections import Counter

from conformance._core.judgement import Coverage
from conformance._core.results import MOST_SHAPES, CoverageRecord
from conformance._engine.caller import Attempt
from conformance._files.saved import digest

_MOST_FOOTPRINT = 4000
_NO_RESULT = 2**40


def badness(attempt: Attempt) -> int:
    """0 for a pass, the number of wrong values, and more than any such number for a call with no result."""
    return _NO_RESULT if attempt.broke else int(attempt.mismatch.wrong) if attempt.mismatch else 0


class Tally:
    def __init__(self) -> None:
        self.cases = 0
        self.skipped = 0
        self.swept = 0
        self.refusals: Counter[str] = Counter()
        self.footprint: dict[str, int] = {}
        self._coverage = Coverage()
        self._views: Counter[str] = Counter()
        self._shapes: dict[tuple[int, ...], None] = {}

    def count(self, attempt: Attempt, judged: bool = True) -> None:
        if attempt.reply.kind == "skipped":
            self.skipped += 1
        elif not attempt.ran:
            self.refusals[attempt.reply.message] += 1
        else:
            self.cases += 1
            attempt.referee.cover(attempt.case, self._coverage)
            if judged and attempt.judgement:
                self._coverage.add_classes(
                    {f"outputs judged: {by}": n for by, n in attempt.judgement.judged_by.items()}
                )
            self._views.update(set(attempt.case.views.values()) or ["contiguous"])
            if len(self._shapes) < MOST_SHAPES:
                self._shapes[tuple(attempt.referee.signature.shape(attempt.case))] = None
            if judged and len(self.footprint) < _MOST_FOOTPRINT:
                self.footprint[digest(attempt.case)] = badness(attempt)

    def coverage(self) -> CoverageRecord:
        return CoverageRecord(
            scale_bytes=self._coverage.scale_bytes.tolist(),
            codes=self._coverage.codes.tolist(),
            value_classes=dict(self._coverage.value_classes),
            dtypes=dict(self._coverage.dtypes),
            views=dict(self._views),
            shapes=[list(shape) for shape in self._shapes],
        )
