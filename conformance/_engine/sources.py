"""The cases that the engine adds or draws for any operation: views, and examples from a Hypothesis strategy."""

import contextlib
import zlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from conformance._core.case import Case
from conformance._core.operation import Checker, Level

_BATCH = 50


def generator(seed: int, checker: Checker, purpose: str) -> np.random.Generator:
    """A stream that depends only on the seed and the kind of subject, so that any run can be repeated in part."""
    subject = checker.subject
    return np.random.default_rng(
        [abs(seed), seed < 0, zlib.crc32(repr((subject.op, subject.formats, purpose)).encode())]
    )


def viewable(checker: Checker, case: Case) -> list[str]:
    return [operand.name for operand in checker.call(case).operands if operand.viewable and operand.array.ndim]


def viewed_cases(checker: Checker, view: str, rounds: int, rng: np.random.Generator) -> Iterator[Case]:
    """Ordinary cases with every operand under the view, and then with each operand alone under it."""
    for number in range(rounds):
        case = replace(_tall(checker, rng) if view == "far" else checker.ordinary(rng), label=f"view: {view}")
        names = viewable(checker, case)
        singly = [[name] for name in names]
        # Far operands take gigabytes of a GPU's memory, so they come one at a time.
        groups = singly[: 1 if rounds == 1 else None] if view == "far" else singly if number == 1 else [names]
        if view != "far" or number < max(1, rounds // 3):
            yield from (case.with_views(dict.fromkeys(group, view)) for group in groups if group)


def _tall(checker: Checker, rng: np.random.Generator) -> Case:
    """A case with three rows or more if one comes up: with two, the stride alone needs 64 bits, and gets them."""
    for _ in range(8):
        case = checker.ordinary(rng)
        if all(len(part.array) > 2 for part in checker.call(case).operands if part.viewable and part.array.ndim):
            break
    return case


def enlarged(checker: Checker, case: Case) -> Case:
    """The case repeated along each axis, as far as the subject admits, to about a million elements."""
    for _ in range(10):
        for axis in checker.axes(case):
            if case.size < 2**19 and axis.size:
                size = axis.size + -(-axis.size // axis.step) * axis.step
                case = checker.take(case, axis.name, np.arange(size) % axis.size) or case
    return case


def drawn_cases(checker: Checker, level: Level, count: int, rng: np.random.Generator) -> Iterator[Case]:
    """Cases from the checker's strategy, a third of them under random views."""
    views = [view for view in checker.subject.views if view != "far"]
    for start in range(0, count, _BATCH):
        for case in _draw(checker, level, min(_BATCH, count - start), int(rng.integers(2**63))):
            if views and not case.views and rng.random() < 1 / 3:
                names = [name for name in viewable(checker, case) if rng.random() < 0.7]
                case = case.with_views({name: views[rng.integers(len(views))] for name in names})
            yield replace(case, label=case.label or "drawn at random")


def _draw(checker: Checker, level: Level, count: int, seed: int) -> list[Case]:
    import hypothesis

    cases: list[Case] = []

    # Every setting is explicit, or the user's profile and Hypothesis's own profile for CI would change the cases.
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=count + 1,
        phases=[hypothesis.Phase.generate],
        database=None,
        deadline=None,
        derandomize=False,
        suppress_health_check=list(hypothesis.HealthCheck),
        verbosity=hypothesis.Verbosity.quiet,
        backend="hypothesis",
    )
    @hypothesis.given(checker.strategy(level))
    def collect(case: Case) -> None:
        cases.append(case)

    with _without_local_constants():
        collect()
    # The first example is always the simplest, whatever the seed.
    return cases[1:] or cases


@contextlib.contextmanager
def _without_local_constants() -> Iterator[None]:
    """Hypothesis also draws literals from whichever modules are loaded, so a seed alone would not fix the cases.

    It has no setting for this. It also caches those literals in the current folder.
    """
    from hypothesis.internal.conjecture import providers

    if not all(hasattr(providers, name) for name in ("_get_local_constants", "Constants", "CONSTANTS_CACHE")):
        yield
        return
    names = vars(providers)
    saved = {name: names[name] for name in ("_get_local_constants", "CONSTANTS_CACHE")}
    names.update(_get_local_constants=names["Constants"], CONSTANTS_CACHE={})
    try:
        yield
    finally:
        names.update(saved)
