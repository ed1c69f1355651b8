"""Spare workers run one subject's tasks ahead of it, so that compiling and judging use every core.

A scout makes no finding. It hands back the calls of each task, and their tally if nothing was amiss. The collector
takes these in the order of the tasks, and goes through any other task itself, on the scout's calls. So the findings are
those of a run with no scouts.
"""

import contextlib
import itertools
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias, TypeVar

from conformance._core.case import Case
from conformance._core.errors import InputError
from conformance._core.variants import Variant
from conformance._engine import causes
from conformance._engine.caller import Called
from conformance._engine.collector import AmissError, Collector
from conformance._engine.tally import Tally
from conformance._worker.client import ForkedWorker
from conformance._worker.forks import end_with

_T = TypeVar("_T")
# It can be pickled, and so can its result. It gives None if it is left out for want of time.
Task: TypeAlias = Callable[[Collector], _T]

_AHEAD_A_SCOUT = 8
_MOST_SENT_BYTES = 2**24
_MOST_FORESEEN = 2**20
_START_SECONDS = 30.0

# In a scout's own process.
_collector: Collector


@dataclass(frozen=True, eq=False)
class _Report:
    """`tally` is None if the task has to be gone through again, which `calls` may spare the subject."""

    calls: list[Called]
    tally: Tally | None = None
    result: Any = None
    stance: object = None
    kinds_of_case: Any = None


_Sent: TypeAlias = tuple[Task[Any], Variant | None, Future[_Report] | None]


class Scouts:
    def __init__(self, collector: Collector, count: int) -> None:
        """The workers start at once, and load the target while the collector infers the dialect."""
        worker = collector.caller.worker
        self._collector = collector
        self._workers = worker.siblings(count) if count and isinstance(worker, ForkedWorker) else []
        self._starting = ThreadPoolExecutor(max(count, 1))
        self._pool: ProcessPoolExecutor | None = None
        name = collector.caller.referee.subject.name
        self._started = {sibling: self._starting.submit(sibling.prepare, name) for sibling in self._workers}
        self._foreseen: set[object] = set()

    def begin(self) -> None:
        """Each scout is a fork of this process, with all that it knows of the subject."""
        wait(self._started.values(), _START_SECONDS)
        # A target may hold something that only one process can have, such as a port or the whole GPU.
        for sibling, future in self._started.items():
            if not future.done() or future.exception() or not future.result():
                sibling.server.hang_up()
                self._workers.remove(sibling)
        self._starting.shutdown()
        if not (self._workers and self._collector.returned):
            return
        context = multiprocessing.get_context("fork")
        arguments = self._collector, self._workers, context.Value("i", 0)
        self._pool = ProcessPoolExecutor(len(self._workers), context, _become_a_scout, arguments)
        # The first task makes the pool fork.
        self._pool.submit(int)
        if self._collector.base.is_on_gpu:
            self._collector.foresee = self.foresee

    def foresee(self, cases: Iterable[Case]) -> None:
        """Have shapes compiled that the collector may soon call, into the cache on disk that it shares with them."""
        caller = self._collector.caller
        for case in itertools.islice(cases, len(self._workers)):
            key = caller.variant, *case.views.items(), *((each.dtype, each.shape) for each in case.arrays.values())
            if key not in self._foreseen and case.size <= _MOST_FORESEEN and "far" not in case.views.values():
                self._foreseen.add(key)
                self._send(partial(_call, case=case), caller.variant)

    def close(self) -> None:
        # Without its worker, a scout's task ends at once.
        for worker in self._workers:
            worker.server.hang_up()
        if self._pool is not None:
            self._pool.shutdown(cancel_futures=True)
        self._starting.shutdown()
        self._pool, self._workers = None, []

    def run(self, tasks: Iterable[Task[_T]], variants: Iterable[Variant] = ()) -> Iterator[tuple[Any, _T]]:
        """Each task with its result, in order. The scouts start on them before the first is asked for."""
        pairs = zip(tasks, itertools.chain(variants, itertools.repeat(None)), strict=False)
        sent = ((task, variant, self._send(task, variant)) for task, variant in pairs)
        return self._results(deque(itertools.islice(sent, _AHEAD_A_SCOUT * len(self._workers))), sent)

    def _results(self, ahead: deque[_Sent], sent: Iterator[_Sent]) -> Iterator[tuple[Any, Any]]:
        while True:
            ahead.extend(itertools.islice(sent, 1))
            if not ahead:
                return
            task, variant, future = ahead.popleft()
            with self._collector.under(variant) as caller:
                caller.take_news()
                result = self._finish(task, self._receive(future))
            yield task, result

    def _send(self, task: Task[Any], variant: Variant | None) -> Future[_Report] | None:
        with contextlib.suppress(BrokenExecutor):
            return self._pool.submit(_scout, task, variant) if self._pool else None
        return None

    def _receive(self, future: Future[_Report] | None) -> _Report:
        if future is None or self._pool is None:
            return _Report([])
        try:
            report = future.result()
        except BrokenExecutor:
            return _Report([])
        if any(called.reply.kind in causes.LETHAL_SLUGS for called in report.calls):
            # A hung kernel would slow every other worker on its GPU.
            self.close()
        return report

    def _finish(self, task: Task[_T], report: _Report) -> _T:
        collector, caller = self._collector, self._collector.caller
        if report.tally is None or report.stance != collector.stance():
            with caller.replaying(report.calls if all(map(_can_stand, report.calls)) else ()):
                return task(collector)
        for called in report.calls:
            caller.learn(called)
        collector.merge(report.tally)
        caller.referee.note_kinds(report.kinds_of_case)
        result: _T = report.result
        return result


def _call(collector: Collector, case: Case) -> bool:
    return collector.call(case).returned


def _can_stand(called: Called) -> bool:
    """False for a call that was not kept whole, or that may have suffered from the other workers."""
    reply = called.reply
    if reply.kind in ("timeout", "skipped") or "out of memory" in reply.message.lower():
        return False
    return reply.kind != "returned" or bool(reply.outputs)


def _become_a_scout(collector: Collector, workers: list[ForkedWorker], taken: Any) -> None:
    global _collector
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    threading.Thread(target=end_with, args=(os.getppid(),), daemon=True).start()
    with taken.get_lock():
        collector.only_look(workers[taken.value])
        taken.value += 1
    _collector = collector


def _scout(task: Task[Any], variant: Variant | None) -> _Report:
    with contextlib.suppress(InputError), _collector.under(variant):
        return _look(_collector, task)
    # Its worker is gone.
    return _Report([])


def _look(collector: Collector, task: Task[Any]) -> _Report:
    caller = collector.caller
    collector.tally, dialect, stance = Tally(), caller.referee.dialect, collector.stance()
    caller.referee.kinds_of_case.clear()
    with caller.recording() as calls:
        try:
            result = task(collector)
        except AmissError:
            result = None
    # What a result has taught the referee, the collector's own must learn too.
    is_plain = result is not None and caller.referee.dialect is dialect and not collector.tally.skipped
    if sum(output.nbytes for called in calls for output in called.reply.outputs) > _MOST_SENT_BYTES:
        calls = [called.without_outputs() for called in calls]
    if not is_plain:
        return _Report(calls)
    return _Report(calls, collector.tally, result, stance, caller.referee.kinds_of_case)
