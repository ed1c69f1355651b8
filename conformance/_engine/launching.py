"""On a GPU, some cases that have run are called again on a side stream and from a CUDA graph."""

from dataclasses import replace

import numpy as np

from conformance._core.case import Case
from conformance._core.reach import Rank, rank_of
from conformance._core.signature import Signature
from conformance._engine import causes
from conformance._engine.collector import Collector
from conformance._engine.triage import Failure, is_spoilt_by_launch

_MOST_ELEMENTS = 2**22
# With any of these the bits may change for reasons that have nothing to do with the launch.
_UNSTEADY = {
    causes.NONDETERMINISTIC.slug, causes.UNWRITTEN.slug, causes.READS_OUTSIDE.slug, "out-of-bounds-write",
    "input-changed", *causes.LETHAL_SLUGS,
}  # fmt: skip


class Launches:
    def __init__(self) -> None:
        self._cases: dict[tuple[int, ...], tuple[Rank, Case]] = {}

    def remember(self, signature: Signature, case: Case) -> None:
        """One case of each rough shape, by which a kernel picks its path: an ordinary one, if any comes."""
        if 0 < case.size <= _MOST_ELEMENTS and not case.views:
            key = tuple(size.bit_length() // 3 for size in signature.shape(case))
            kept = self._cases.get(key)
            if kept is None or kept[0] > Rank.ORDINARY:
                self._cases[key] = rank_of(signature, case), case

    def check(self, collector: Collector, count: int) -> list[str]:
        """Try up to `count` cases in each way, from the largest to the smallest. Gives notes."""
        ranked = sorted((case for _, case in self._cases.values()), key=lambda case: -case.size)
        if not ranked:
            return []
        if reasons := sorted(_UNSTEADY & collector.findings.keys()):
            return [f"No side stream or CUDA graph was tried, because {reasons[0]} would hide what they do."]
        cases = [ranked[at] for at in np.linspace(0, len(ranked) - 1, min(count, len(ranked))).astype(int)]
        notes = [_check(collector, causes.WRONG_STREAM.slug, "called on a side stream", cases)]
        if not collector.caller.worker.isolated:
            notes.append("No CUDA graph was tried, because a failed capture needs a new process.")
        # What runs on another stream is not captured either, and one fault keeps one name.
        elif causes.WRONG_STREAM.slug not in collector.findings:
            notes.append(_check(collector, causes.GRAPH_REPLAY.slug, "captured in a CUDA graph", cases))
        return list(filter(None, notes))


def _check(collector: Collector, slug: str, how: str, cases: list[Case]) -> str | None:
    caller, (cause, launches) = collector.caller, causes.LAUNCHED[slug]
    for case in cases:
        for launch in launches:
            attempt = caller.run(replace(case, label=f"a case {how}"), launch=launch)
            if attempt.reply.kind not in ("returned", *causes.LETHAL_SLUGS):
                return f"It could not be {how}: {attempt.reply.message}"
            if is_spoilt_by_launch(caller, attempt):
                collector.add(Failure(cause, attempt))
                return None
        collector.tally.note_pass(attempt, slug)
    return f"{len(cases)} cases were also {how}." if len(cases) > 1 else f"One case was also {how}."
