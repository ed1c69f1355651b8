"""The real engine on a NumPy function in this process, so that a subject costs little."""

import contextlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from conformance._core.case import NAN_POISON, DType, Operand
from conformance._core.numbers import FLOATS
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Caller
from conformance._engine.collector import Collector, StopError
from conformance._engine.schedule import Schedule
from conformance._engine.settings import EFFORT, Settings, Shard
from conformance._subject import declare
from conformance._worker.client import Worker
from conformance._worker.messages import Reply

# No limit of time, so that a busy machine changes no result.
_PATIENT = replace(EFFORT["quick"], shrink_seconds=600, triage_seconds=600, case_seconds=600)


def _silent(status):
    pass


class _NumpyWorker(Worker):
    def __init__(self, function):
        super().__init__()
        self._function = function

    def run(self, method, name, call, views, poison, seconds):
        def argument(value):
            if isinstance(value, Operand):
                return value.array.copy()
            return FLOATS[value.name] if isinstance(value, DType) else value

        self.served.add(name)
        try:
            with np.errstate(all="ignore"):
                result = self._function(*map(argument, call.args), **{k: argument(v) for k, v in call.kwargs.items()})
        except NotImplementedError as error:
            return Reply("unsupported", message=str(error))
        except MemoryError:
            return Reply("exception", message="MemoryError")
        return Reply("returned", tuple(map(np.asarray, result if isinstance(result, tuple) else (result,))))

    def _request(self, *_): ...
    def replace(self): ...
    def close(self): ...


def referee_for(op, *formats, level="standard", **keywords):
    return Referee(declare(op, formats, keywords), level)


def caller_for(referee, function):
    return Caller(_NumpyWorker(function), referee, None)


def directed(referee, level="standard", seed=0):
    return referee.operation.cases(referee.dialect, level).directed(np.random.default_rng(seed))


class Engine:
    """A subject in the engine, for a test that chooses which cases it gets."""

    def __init__(self, referee, function):
        self.referee = referee
        self.caller = caller_for(referee, function)
        self.schedule = Schedule(self.caller, Settings(Path(), referee.level), Shard(), _silent)
        self.collector = self.schedule.collector = Collector(self.caller, _PATIENT, [], _silent)
        self.findings = self.collector.findings

    def check(self, cases):
        """The slugs found so far."""
        for case in cases:
            self.collector.check(case, NAN_POISON)
        return set(self.findings)

    def mismatch(self, case, outputs=None):
        return self.referee.judge(case, self.caller.probe(case) if outputs is None else outputs).mismatch

    @property
    def found(self):
        return {slug: Found(finding) for slug, finding in self.findings.items()}


class Found:
    """A finding with its shrunk case, and the evidence of that case and of the first one that failed."""

    def __init__(self, finding):
        self.cause, self.case, attempt = finding.failure.cause, finding.failure.attempt.case, finding.failure.attempt
        self.shape = attempt.referee.signature.shape(self.case)
        self.small, self.large = (
            call.referee.evidence(call.case, call.reply.outputs, call.mismatch, self.cause)
            for call in (attempt, finding.first.attempt)
        )


def examine(op, format, function, level="quick", seed=0, **keywords):
    """After the wiring case, the calibration and the directed cases."""
    engine = Engine(referee_for(op, format, level=level, **keywords), function)
    with contextlib.suppress(StopError):
        engine.schedule.start()
        engine.check(directed(engine.referee, level, seed))
    return engine
