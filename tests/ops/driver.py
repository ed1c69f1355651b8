"""Takes a NumPy function through a checker as the engine would, with no worker, so that a subject costs little."""

import itertools
from dataclasses import dataclass, field

import numpy as np

import conformance
from conformance._casts.kinds import FLOATS
from conformance._core.case import Case, DType, Operand
from conformance._core.operation import Cause, Checker, Coverage, Evidence
from conformance._engine.shrinking import Shrinker, shape_of
from conformance._subject import collecting


def declared(op, format, **keywords):
    with collecting() as registrations:
        conformance.subject(op, format, **keywords)(declared)
    return registrations[0].subject


@dataclass
class Found:
    cause: Cause
    case: Case
    shape: list[int]
    small: Evidence
    large: Evidence


@dataclass
class Examined:
    checker: Checker
    found: dict[str, Found] = field(default_factory=dict)
    coverage: Coverage = field(default_factory=Coverage)


def prober(checker, function):
    def argument(value):
        if isinstance(value, Operand):
            return value.array.copy()
        return FLOATS[value.name] if isinstance(value, DType) else value

    def probe(case):
        call = checker.call(case)
        with np.errstate(all="ignore"):
            result = function(*map(argument, call.args), **{name: argument(v) for name, v in call.kwargs.items()})
        return tuple(map(np.asarray, result if isinstance(result, tuple) else (result,)))

    return probe


def examine(op, format, function, level="quick", seed=0, **keywords):
    checker = declared(op, format, **keywords).checker()
    examined, probe = Examined(checker), prober(checker, function)
    (wiring,) = checker.wiring_cases()
    if hint := checker.wiring(wiring, outputs := probe(wiring)):
        evidence = checker.evidence(wiring, outputs, checker.judge(wiring, outputs), hint)
        examined.found[hint.slug] = Found(hint, wiring, shape_of(checker, wiring), evidence, evidence)
        return examined
    checker.calibrate(probe)
    for case in itertools.chain([wiring], checker.directed(level, np.random.default_rng(seed))):
        checker.cover(case, examined.coverage)
        mismatch = checker.judge(case, outputs := probe(case))
        for cause in checker.diagnose(case, outputs, mismatch, probe) if mismatch else ():
            if cause.slug not in examined.found:
                small = _shrunk(checker, probe, case, cause)
                views = [_evidence(checker, probe, shown, cause) for shown in (small, case)]
                examined.found[cause.slug] = Found(cause, small, shape_of(checker, small), *views)
    return examined


def _shrunk(checker, probe, case, cause):
    def fails(smaller):
        mismatch = checker.judge(smaller, outputs := probe(smaller))
        return mismatch is not None and checker.shows(smaller, outputs, mismatch, cause, probe)

    shrinker = Shrinker(checker, case, fails, seconds=600, lethal=False)
    shrinker.shrink_shape()
    shrinker.shrink_values()
    return shrinker.case


def _evidence(checker, probe, case, cause):
    outputs = probe(case)
    return checker.evidence(case, outputs, checker.judge(case, outputs), cause)
