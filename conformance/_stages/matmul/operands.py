"""The dequantize stage's bugs as those of a GEMM's operand: a, b or both."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from conformance._core.bug import Bug, Steps
from conformance._core.causes import Cause, cause
from conformance._stages.dequantize.bugs import SCALES_IGNORED

# The slugs that GEMMs were released with, where they differ from a cast's for the same bug.
_GEMM_SLUGS = {
    "narrow-scale": "narrow-intermediate",
    "output-flushed": "subnormals-flushed",
    "scale-zero-misread": "scale-byte-misread",
}


def as_gemm_bug(bug: Bug) -> Bug:
    slug = "scales-ignored" if bug is SCALES_IGNORED else _GEMM_SLUGS.get(bug.cause.slug, bug.cause.slug)
    return replace(bug, cause=cause(slug, bug.cause.summary))


def in_operands(by_name: Mapping[str, Bug]) -> Bug:
    """One bug, in the form that it has for each of these operands."""

    def bend(step: str, value: Any, steps: Steps) -> Any:
        return by_name[steps.name].bends[step](value, steps) if steps.name in by_name else value

    bug = as_gemm_bug(next(iter(by_name.values())))
    summary = f"{'Operand' if len(by_name) == 1 else 'Operands'} {' and '.join(by_name)}: {bug.cause.summary}"
    bends = {step: partial(bend, step) for step in bug.bends}
    return replace(bug, cause=cause(bug.cause.slug, summary), bends=bends)


def in_each_and_both(by_name: Mapping[str, Iterable[Bug]]) -> Iterator[Bug]:
    """Each operand's bugs alone, and those that they share together."""
    forms: dict[tuple[Cause, int], dict[str, Bug]] = {}
    for name, bugs in by_name.items():
        seen: Counter[Cause] = Counter()
        for bug in bugs:
            seen[bug.cause] += 1
            forms.setdefault((bug.cause, seen[bug.cause]), {})[name] = bug
    for alike in forms.values():
        yield from (in_operands({name: bug}) for name, bug in alike.items())
        if len(alike) > 1:
            yield in_operands(alike)
