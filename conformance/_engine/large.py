"""Cases of real size. Each repeats the rows of a small pattern, so its result must repeat the pattern's."""

import math
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from conformance._core.case import HUGE_POISON, NAN_POISON, Array, Case, same_bits
from conformance._core.causes import Cause
from conformance._core.signature import Signature
from conformance._core.wiring import padding_causes, read_outputs
from conformance._diagnosis.referee import Referee
from conformance._engine.caller import Attempt
from conformance._engine.collector import Collector
from conformance._engine.scouts import Scouts, Task
from conformance._engine.settings import Effort

_MOST_CALLS = 8
_FEW_BLOCKS = 4


class LargeCases:
    """Those that are sure to end in time are started at once. Their pace may then show the same of others."""

    def __init__(
        self,
        collector: Collector,
        scouts: Scouts,
        cases: Iterable[tuple[Mapping[str, int], np.random.Generator]],
        effort: Effort,
    ) -> None:
        self._collector, self._scouts, self._seconds = collector, scouts, effort.large_seconds
        self._repeat_seconds, self._left = effort.repeat_seconds / 2, list(cases)
        self._wave = self._start()

    def _start(self) -> Iterator[tuple[Any, bool]] | None:
        caller = self._collector.caller
        ready = [each for each in self._left if caller.can_finish(each[0], self._seconds)]
        self._left = [each for each in self._left if each not in ready]
        tasks = [large_task(caller.referee, sizes, rng, self._repeat_seconds) for sizes, rng in ready]
        return self._scouts.run(tasks) if tasks else None

    def finish(self, after_each: Callable[[Any], None] = lambda task: None) -> list[str]:
        """Gives notes."""
        tally, dimensions = self._collector.tally, self._collector.caller.referee.signature.dimensions
        refused = tally.refusals.total()
        while self._wave is not None:
            for task, is_sound in self._wave:
                after_each(task)
                if not is_sound:
                    return []
            self._wave = self._start()
        left_out = len(self._left) + tally.refusals.total() - refused
        return [
            f"{left_out} of the cases of real size did not run: it is too slow for them, or refuses them. "
            f"The largest shape was {' × '.join(each.label or each.name for each in dimensions[-len(shape) :])} = "
            f"{' × '.join(map(str, shape))}."
            for shape in tally.largest_shapes(min(left_out, 1))
        ]


def check_large(collector: Collector, sizes: Mapping[str, int], rng: np.random.Generator, seconds: float) -> bool:
    """Whether the large case fared no worse than its pattern. It is repeated for about `seconds`, to show races."""
    return large_task(collector.caller.referee, sizes, rng, seconds)(collector)


def large_task(referee: Referee, sizes: Mapping[str, int], rng: np.random.Generator, seconds: float) -> Task[bool]:
    """The same case wherever and however often it is run."""
    pattern, seed = referee.cases.pattern(sizes, rng), int(rng.integers(2**63))
    return partial(_check, pattern=pattern, sizes=sizes, seed=seed, seconds=seconds)


def _check(collector: Collector, pattern: Case, sizes: Mapping[str, int], seed: int, seconds: float) -> bool:
    signature, rng = collector.caller.referee.signature, np.random.default_rng(seed)
    small = collector.check(replace(pattern, label="large sizes"), NAN_POISON)
    if not small.ran and collector.caller is not collector.base:
        # A configuration may be meant for large shapes only.
        small = collector.base.run(small.case)
    if not small.returned:
        return not small.broke
    case, positions = _spread(signature, small.case, sizes, rng)
    started = time.monotonic()
    first = collector.call(case)
    # On a GPU a slow first call was compiling.
    is_repeatable = time.monotonic() - started < seconds or collector.caller.is_on_gpu
    if _repeats(signature, small, first, positions) and not _damages(first):
        collector.tally.count_repetition(first)
    else:
        # Only the judge can tell a lawful difference, such as another order of summation, from a fault.
        collector.count(first)
        collector.settle(first)
        if first.wrong or _damages(first):
            return False
    started = time.monotonic()
    # Every repeat of a random result would have to be judged in full.
    is_repeatable = is_repeatable and not first.referee.subject.is_random
    for number in range(1, _MOST_CALLS if first.returned and is_repeatable else 0):
        again = collector.call(case, HUGE_POISON if number % 2 else NAN_POISON)
        if again.broke or again.differs(first) or _damages(again):
            collector.settle(first, again)
            return False
        if time.monotonic() - started > seconds:
            break
    collector.tally.note_pass(first)
    return True


def _damages(attempt: Attempt) -> bool:
    return bool(attempt.reply.changed or attempt.reply.overrun)


def _spread(
    signature: Signature, pattern: Case, sizes: Mapping[str, int], rng: np.random.Generator
) -> tuple[Case, dict[str, Array]]:
    """The large case, and for each dimension that grew, the position in the pattern that each of its own repeats."""
    case, positions = pattern, {}
    for name, have in signature.sizes(pattern).items():
        offsets = signature.offsets
        if sizes.get(name, 0) <= have or (offsets and name == offsets.into):
            continue
        edges = pattern.arrays[offsets.name] if offsets and name == offsets.cuts else np.array([0, have])
        height = math.lcm(*(each.height for each in (*signature.inputs, *signature.outputs) if each.axis(name) == -2))
        step = math.lcm(signature.dimension(name).multiple, height)
        lengths = np.diff(edges.astype(np.int64) * sizes[name] // (have * step) * step)
        runs = zip(edges, np.diff(edges), lengths, strict=False)
        drawn = np.concatenate([start + _drawn(count, length, height, rng) for start, count, length in runs if count])
        if grown := signature.take(case, name, drawn):
            case, positions[name] = grown, drawn
    return case, positions


def _drawn(count: int, length: int, height: int, rng: np.random.Generator) -> Array:
    """Each block of `height` positions about equally often, in an order without a period that a tile could share.

    The last of many comes only at the end, where a reduction over the whole tensor has to reach it.
    """
    kinds = max(count // height, 1)
    blocks = rng.permutation(length // height) % (kinds - (kinds > _FEW_BLOCKS))
    if kinds > _FEW_BLOCKS:
        blocks[-1:] = kinds - 1
    return np.asarray((blocks[:, None] * height + np.arange(height)) % count).ravel()


def _repeats(signature: Signature, small: Attempt, large: Attempt, positions: Mapping[str, Array]) -> bool:
    if not large.returned:
        return False
    wanted, found = (read_outputs(signature, each.case, each.reply.outputs) for each in (small, large))
    if isinstance(wanted, Cause) or isinstance(found, Cause):
        return False
    for parameter, tensor, result in zip(signature.outputs, wanted, found, strict=True):
        for name in sorted(positions, key=lambda name: -(parameter.axis(name) or 0)):
            if axis := parameter.axis(name):
                tensor = tensor.take(axis, positions[name])
        if not same_bits(*(tuple(each.to_arrays("", "").values()) for each in (tensor, result))):
            return False
    return not any(padding_causes(signature, large.case, large.reply.outputs))
