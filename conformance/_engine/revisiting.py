"""Saved cases in a run: those of known findings and of the corpus, or the one that is replayed."""

from dataclasses import replace

from conformance._core.causes import OF_CALLS, Cause
from conformance._engine import causes, spread
from conformance._engine.caller import Attempt
from conformance._engine.collector import Collector
from conformance._engine.findings import Finding
from conformance._engine.triage import (
    FLAKY_CALLS,
    Failure,
    decoy,
    launch_failure,
    other_poison,
    repeats,
    restated,
    triage,
)
from conformance._files.known import Known
from conformance._files.saved import SavedCase, output_digest

_NEEDS_A_GPU = "a saved case needs a stream or a graph, and so a GPU"


def replay(collector: Collector, saved: SavedCase) -> None:
    for failure in _failures_of(collector, saved):
        collector.add(failure)


def replay_known(collector: Collector) -> list[Known]:
    """Gives the entries that no longer fail."""
    others, stale = [], []
    by_cause: dict[str, list[tuple[Failure, SavedCase]]] = {}
    for entry in collector.known:
        untried = collector.tally.skipped, collector.tally.refusals[_NEEDS_A_GPU]
        failures = _failures_of(collector, entry.saved)
        accepted = [failure for failure in failures if failure.cause.slug == entry.cause]
        for failure in accepted:
            collector.findings.setdefault(entry.cause, Finding(failure, failure, known=entry.reason))
            by_cause.setdefault(entry.cause, []).append((failure, entry.saved))
        if not accepted and (collector.tally.skipped, collector.tally.refusals[_NEEDS_A_GPU]) == untried:
            stale.append(entry)
        others += failures
    # Whatever else an accepted case shows is a finding like any other.
    for failure in others:
        collector.add(failure)
    for pairs in by_cause.values():
        _check_edges(collector, pairs)
    return stale


def _check_edges(collector: Collector, accepted: list[tuple[Failure, SavedCase]]) -> None:
    """Of several entries for one cause, the least case says how far it goes."""
    failure, saved = min(accepted, key=lambda pair: (pair[0].attempt.rank, pair[1].case.size))
    if attempt := spread.past_an_edge(collector.caller_of(failure.attempt.variant), failure, saved):
        collector.add_spread(restated(failure, attempt))


def _failures_of(collector: Collector, saved: SavedCase) -> list[Failure]:
    with collector.under(saved.variant or None):
        if collector.has_lent_dialect() and not saved.wiring:
            collector.infer_own_dialect()
        return _replayed(collector, saved)


def _replayed(collector: Collector, saved: SavedCase) -> list[Failure]:
    if not saved.is_admitted(collector.caller.referee.operation):
        collector.tally.refusals["the subject no longer admits a saved case"] += 1
        return []
    if (saved.flaky or saved.cause == causes.OVERWRITES.slug) and (
        other := decoy(collector.caller.referee, saved.case)
    ):
        collector.caller.run(other, saved.poison)
    attempt = collector.call(saved.case, saved.poison)
    if saved.cause in causes.LAUNCHED and attempt.returned and not attempt.can_be_launched:
        collector.tally.refusals[_NEEDS_A_GPU] += 1
        return []
    hint = collector.wiring_failure(attempt) if saved.wiring else None
    collector.count(attempt, judged=False)
    if hint:
        return [hint]
    twin = collector.call(saved.case, other_poison(saved.poison)) if attempt.returned else None
    failures = triage(collector.caller, attempt, twin, ())
    if saved.cause in causes.LAUNCHED and attempt.returned:
        failures += filter(None, [launch_failure(collector.caller, saved.cause, saved.case, saved.poison)])
        if not failures:
            collector.tally.note_pass(attempt, saved.cause)
        return failures
    slugs = {failure.cause.slug for failure in failures}
    if saved.cause in slugs or not attempt.ran:
        return failures
    # On one small input several explanations may fit, and the diagnosis may now prefer another.
    if shown := _shows(collector, attempt, saved):
        return [shown] + [failure for failure in failures if failure.cause.slug in OF_CALLS]
    for again in repeats(collector.caller, saved.case, saved.poison, 3 * FLAKY_CALLS if saved.flaky else 0):
        if again.differs(attempt):
            return [*failures, Failure(causes.NONDETERMINISTIC, attempt if attempt.wrong else again, flaky=True)]
        if again.broke or again.reply.did_damage:
            return failures + [replace(failure, flaky=True) for failure in triage(collector.caller, again, None, ())]
    if not failures:
        collector.tally.note_pass(attempt, flaky=saved.flaky)
    return failures


def _shows(collector: Collector, attempt: Attempt, saved: SavedCase) -> Failure | None:
    cause, mismatch = Cause(saved.cause, saved.summary, saved.rule), attempt.mismatch
    if mismatch is None or saved.wiring or cause.slug in OF_CALLS:
        return None
    outputs = attempt.reply.outputs
    shown = output_digest(outputs) == saved.output or collector.caller.referee.shows(
        attempt.case, mismatch, cause, collector.caller.probe
    )
    return Failure(cause, attempt) if shown else None
