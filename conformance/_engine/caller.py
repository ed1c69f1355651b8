"""One subject in a worker: call it on a case, with a time limit, and judge what comes back."""

import contextlib
import math
import time
import zlib
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.case import HUGE, NAN_POISON, Array, Case, Outputs, Poison, bits_of
from conformance._core.growth import growth_of
from conformance._core.judgement import Judgement, Mismatch
from conformance._core.reach import Rank, rank_of
from conformance._core.variants import Tuning, Variant, declared_variants
from conformance._diagnosis.referee import Referee
from conformance._worker.client import Worker
from conformance._worker.messages import Reply, Sweep

# A call that is seen to be compiling gets longer than any of these.
_FIRST_CALL_SECONDS = 30.0
_CALL_SECONDS = 10.0
_MOST_EXTRA_SECONDS = 300.0
_IMPATIENT_SECONDS = 1.0
_TELLING_WORK = 2**15
_HUGE_SECONDS = 30.0
_LARGE_GPU_SECONDS = 8.0
_SWEEP_SECONDS = 600.0


class WorkerLostError(Exception):
    """The GPU is unusable and the worker cannot be replaced, so no later result would mean anything."""


@dataclass(frozen=True, eq=False)
class Attempt:
    """One call of the subject."""

    referee: Referee
    case: Case
    poison: Poison
    reply: Reply
    launch: str | None = None
    variant: Variant = field(default_factory=Variant)

    @property
    def pinned(self) -> Variant:
        """The variant that was asked for, with the configuration that it came to."""
        if self.variant.kernel or not self.reply.tunings:
            return self.variant
        return replace(self.variant, kernel=self.reply.tunings[0].kernel, config=self.reply.tunings[0].used)

    @property
    def returned(self) -> bool:
        return self.reply.kind == "returned"

    @property
    def ran(self) -> bool:
        return self.reply.kind not in ("unsupported", "skipped")

    @property
    def broke(self) -> bool:
        """Whether the subject took the case and gave no result."""
        return self.ran and not self.returned

    @cached_property
    def rank(self) -> Rank:
        return rank_of(self.referee.signature, self.case)

    @property
    def can_be_launched(self) -> bool:
        """Whether the same call could be made on a side stream or from a CUDA graph."""
        is_on_gpu = (self.reply.ran_on or {}).get("kind") == "gpu"
        return self.returned and is_on_gpu and self.referee.subject.arrays == "torch"

    @cached_property
    def judgement(self) -> Judgement[Any] | None:
        return self.referee.judge(self.case, self.reply.outputs) if self.returned else None

    @property
    def mismatch(self) -> Mismatch | None:
        return self.judgement.mismatch if self.judgement else None

    @property
    def wrong(self) -> bool:
        return self.broke or self.mismatch is not None

    @property
    def _has_wrong_values(self) -> bool:
        return self.mismatch is not None and self.mismatch.detail is not None

    def differs(self, other: "Attempt") -> bool:
        """Whether both returned, with results that differ by more than a NaN's payload or a lawful draw."""
        if not (self.returned and other.returned):
            return False
        if self.referee.subject.is_random:
            return self._has_wrong_values != other._has_wrong_values
        ours, theirs = self.reply.outputs, other.reply.outputs
        return len(ours) != len(theirs) or not all(map(_same, ours, theirs))


def _same(first: Array, second: Array) -> bool:
    if first.dtype != second.dtype or first.shape != second.shape:
        return False
    if first.tobytes() == second.tobytes():
        return True
    with np.errstate(invalid="ignore"):
        return bool(np.all((bits_of(first) == bits_of(second)) | ((first != first) & (second != second))))


def _checksum(case: Case) -> tuple[object, ...]:
    """Much quicker than a digest."""
    arrays = [(array.dtype, array.shape, zlib.crc32(bits_of(array).ravel().data)) for array in case.arrays.values()]
    return *arrays, case.params, case.views


@dataclass(frozen=True, eq=False)
class Called:
    """A call without its case. `seconds` is None if it says nothing of the subject's pace."""

    key: tuple[object, ...]
    sizes: dict[str, int]
    reply: Reply
    seconds: float | None

    def without_outputs(self) -> "Called":
        return replace(self, reply=replace(self.reply, outputs=()))


class Caller:
    def __init__(self, worker: Worker, referee: Referee, timeout: float | None) -> None:
        self.worker = worker
        self.referee = referee
        self.variant = declared_variants(referee.subject.variants)[0]
        self._tunings: dict[Tuning, None] = {}
        self._was_refused = False
        self.ran_on: Mapping[str, str] | None = None
        self.notes: dict[str, None] = {}
        self._name = referee.subject.name
        self._timeout = timeout or referee.subject.timeout
        self._slowest = 0.0
        self._largest = 0
        self._seconds_per_work = 0.0
        self._timings: list[tuple[dict[str, int], float]] = []
        self._warm_up: Case | None = None
        self._impatient = False
        self._recorded: list[Called] | None = None
        self._replayed: deque[Called] = deque()
        self.connect(referee)

    def connect(self, referee: Referee) -> None:
        """Let a referee of this subject run the user's reference, which only the worker has."""
        for stage in referee.operation.stages:
            # A scout has another worker.
            stage.connect(lambda *args: self.worker.evaluate(self._name, *args))

    def run(self, case: Case, poison: Poison = NAN_POISON, launch: str | None = None) -> Attempt:
        is_cold = self._name not in self.worker.served and not self._replayed
        if is_cold and self._warm_up is not None and self._impatient:
            self._call(self._warm_up, poison)
        attempt = Attempt(self.referee, case, poison, self._call(case, poison, launch), launch, self.variant)
        if attempt.returned and self._warm_up is None:
            self._warm_up = case
        return attempt

    def of_variant(self, variant: Variant) -> "Caller":
        """A variant has a pace of its own, and may have a dialect of its own."""
        other = Caller(self.worker, self.referee.lent(), self._timeout)
        other.variant, other.ran_on, other.notes = variant, self.ran_on, self.notes
        if not self.is_on_gpu and self._warm_up is not None:
            # Under an interpreter a small tile can be a thousand times as slow, which must not be taken for a hang.
            other.run(self._warm_up)
            other.take_news()
        return other

    def take_news(self) -> tuple[list[Tuning], bool]:
        """Since the last time: what was done with autotuned kernels, and whether a call was refused."""
        news = list(self._tunings), self._was_refused
        self._tunings, self._was_refused = {}, False
        return news

    @property
    def has_returned(self) -> bool:
        return self._warm_up is not None

    @property
    def is_on_gpu(self) -> bool:
        return self.ran_on is not None and self.ran_on["kind"] == "gpu"

    def probe(self, case: Case) -> Outputs | None:
        attempt = self.run(case)
        return attempt.reply.outputs if attempt.returned else None

    def sweep(self, sweep: Sweep, chunk: int) -> Reply:
        return self._note(self.worker.run("sweep", self._name, sweep, chunk, self.variant, seconds=_SWEEP_SECONDS))

    @contextlib.contextmanager
    def impatient(self, wanted: bool = True) -> Iterator[None]:
        """Give up on calls sooner, for a subject that is already known to hang."""
        before, self._impatient = self._impatient, wanted
        try:
            yield
        finally:
            self._impatient = before

    @contextlib.contextmanager
    def recording(self) -> Iterator[list[Called]]:
        self._recorded = []
        yield self._recorded
        self._recorded = None

    @contextlib.contextmanager
    def replaying(self, calls: Iterable[Called]) -> Iterator[None]:
        """Another worker's calls stand in for the next ones here, for as long as they are the same calls."""
        self._replayed.extend(calls)
        try:
            yield
        finally:
            self._replayed.clear()

    def learn(self, called: Called) -> Reply:
        if called.seconds is not None:
            work = math.prod(called.sizes.values()) or 1
            self._slowest, self._largest = max(self._slowest, called.seconds), max(self._largest, work)
            self._seconds_per_work = min(self._seconds_per_work or math.inf, called.seconds / work)
            self._timings.append((called.sizes, called.seconds))
        self._tunings |= dict.fromkeys(called.reply.tunings)
        self._was_refused |= called.reply.kind == "unsupported"
        return self._note(called.reply)

    def _call(self, case: Case, poison: Poison, launch: str | None = None) -> Reply:
        signature = self.referee.signature
        sizes = signature.sizes(case)
        key = (_checksum(case), poison) if self._replayed or self._recorded is not None else ()
        if self._replayed:
            called = self._replayed.popleft()
            if called.key == key:
                return self.learn(called)
            self._replayed.clear()
        first = self._name not in self.worker.served
        call = replace(signature.call(case), launch=launch, variant=self.variant, growth=growth_of(signature, case))
        started = time.monotonic()
        reply = self.worker.run("call", self._name, call, case.views, poison, seconds=self._limit(case, first))
        shows_pace = reply.kind == "returned" and not (first or launch or call.growth)
        seconds = time.monotonic() - started if shows_pace else None
        if reply.kind == "returned":
            reply = replace(reply, outputs=self.referee.without_free_padding(case, reply.outputs))
        called = Called(key, sizes, reply, seconds)
        if self._recorded is not None:
            self._recorded.append(called)
        return self.learn(called)

    def _limit(self, case: Case, first: bool) -> float:
        """A subject that is slow throughout, as under an interpreter, gets time in proportion."""
        expected = max(self._slowest, self._seconds_per_work * self._work(case))
        extra = min(10 * expected, _MOST_EXTRA_SECONDS)
        limit = self._timeout or (_FIRST_CALL_SECONDS if first else _CALL_SECONDS) + extra
        if HUGE in case.views.values():
            return limit + _HUGE_SECONDS
        if self._impatient and not (first and case is self._warm_up):
            return min(limit, _IMPATIENT_SECONDS + 2 * self._slowest)
        return limit

    def least_seconds(self, case: Case) -> float:
        """How long the case would take at the best pace seen, once a case has been large enough to show a pace."""
        return self._seconds_per_work * self._work(case) if self._largest >= _TELLING_WORK else 0.0

    def can_finish(self, sizes: Mapping[str, int], seconds: float) -> bool:
        """Whether some earlier call shows that these sizes take no longer, if time grows in proportion to each."""
        # On a GPU the earlier calls were nearly all overhead.
        seconds = max(seconds, _LARGE_GPU_SECONDS) if self.is_on_gpu else seconds
        limit = min(seconds, self._timeout / 2) if self._timeout else seconds
        return any(
            took * math.prod(max(1, size / max(seen.get(name, 1), 1)) for name, size in sizes.items()) <= limit
            for seen, took in reversed(self._timings)
        )

    def _work(self, case: Case) -> int:
        return math.prod(self.referee.signature.shape(case)) or 1

    def _note(self, reply: Reply) -> Reply:
        if reply.kind == "crash" and not self.worker.isolated:
            raise WorkerLostError(f"{self._name} {reply.message}; run without --in-process to go on past that")
        # One launch under the interpreter is enough: the result is then not a GPU's.
        if reply.ran_on and (self.ran_on is None or reply.ran_on["kind"] == "interpreter"):
            self.ran_on = reply.ran_on
        self.notes.update(dict.fromkeys(reply.notes))
        return reply
