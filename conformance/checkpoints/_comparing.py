"""Compares two checkpoints, tensor by tensor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

from conformance._core.errors import InputError
from conformance._core.kind import Kind
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._stages.cast.trial import ANY, Trial
from conformance.checkpoints import _names
from conformance.checkpoints._diagnosis import TensorDiagnosis
from conformance.checkpoints._dialect import describe, judge_of
from conformance.checkpoints._equality import likeness
from conformance.checkpoints._findings import Advance, Finding, malformed
from conformance.checkpoints._judging import Assessment, assess, sample
from conformance.checkpoints._tensor import FLOAT_DTYPES, Tensor
from conformance.checkpoints._views import Error, Pair, is_customary, line_up

_MOST_PASSES = 3
# How many tensors lend blocks to the inference of a dialect, at first and after each pass that fails.
_WITNESSES = 16

Match = tuple[Tensor | None, Tensor | None]


@dataclass
class Outcome:
    """`verdict` is pass, fail or unchecked. `original` is the name in the first checkpoint."""

    name: str
    original: str | None
    format: str | None
    dtype: str
    shape: tuple[int, ...]
    verdict: str = "unchecked"
    detail: str = ""
    arrangement: str = ""
    largest_error: float | None = None
    relative_error: float | None = None
    findings: list[Finding] = field(default_factory=list)

    def settle(self, findings: Sequence[Finding], detail: str = "", error: Error | None = None) -> "Outcome":
        self.findings = list(findings)
        self.verdict = "fail" if findings else "pass"
        self.detail = ", ".join(finding.cause for finding in findings) or detail
        if error:
            self.largest_error, self.relative_error = error.largest, error.relative
        return self


@dataclass
class Comparison:
    """`dialects` is by format, for the tensors that have an unquantized original."""

    outcomes: list[Outcome]
    dialects: dict[str, dict[str, str]]


def match(
    first: Mapping[str, Tensor],
    second: Mapping[str, Tensor],
    rename: Callable[[str], str],
    wanted: Callable[[str], bool],
) -> list[Match]:
    """The pairs of tensors, and those that have no partner."""
    if not any(tensor.format for tensor in second.values()):
        swapped = "; the first has, so swap the arguments" * any(tensor.format for tensor in first.values())
        raise InputError(f"the second checkpoint has no MX tensor{swapped}")
    paired = list(_names.pairs(list(first), list(second), rename))
    if not any(second[name].format for _, name in paired):
        ours = next(name for name, tensor in second.items() if tensor.format)
        like = [name for name, tensor in first.items() if tensor.shape == second[ours].shape] or list(first)
        theirs = f", which has names like {like[0]!r}" if like else ""
        raise InputError(
            f"no MX tensor, such as {ours!r}, has a namesake in the first checkpoint{theirs}; use --rename OLD=NEW"
        )
    firsts, seconds = (set(names) for names in zip(*paired, strict=True))
    matches: list[Match] = [(first[one], second[other]) for one, other in paired]
    matches += [(None, tensor) for name, tensor in second.items() if name not in seconds]
    matches += [(tensor, None) for name, tensor in first.items() if name not in firsts]
    matches = [pair for pair in matches if any(tensor and wanted(tensor.name) for tensor in pair)]
    if not any(tensor and tensor.format for pair in matches for tensor in pair):
        raise InputError("--only selects no MX tensor, so nothing was compared")
    return matches


def compare(matches: Sequence[Match], may_transpose: bool, advance: Advance) -> Comparison:
    outcomes, quantized = [], dict[str, list[tuple[Outcome, Pair]]]()
    for first, second in matches:
        shown = second or first
        assert shown
        outcomes.append(
            outcome := Outcome(shown.name, first.name if first else None, shown.format, shown.dtype, shown.shape)
        )
        if not (pair := _comparable(first, second, may_transpose, outcome)):
            advance(second.nbytes if second else 0)
        elif shown.format and not pair.first.tensor.format:
            quantized.setdefault(shown.format, []).append((outcome, pair))
        else:
            found = likeness(pair, advance)
            outcome.settle(found.findings, found.text, found.error)
    dialects = {format: _judge_all(Kind.named(format), group, advance) for format, group in quantized.items()}
    return Comparison(outcomes, dialects)


def _comparable(first: Tensor | None, second: Tensor | None, may_transpose: bool, outcome: Outcome) -> Pair | None:
    """The two lined up, or None once `outcome` says why they cannot be."""
    if broken := [malformed(tensor) for tensor in (first, second) if tensor and tensor.format and tensor.problem]:
        outcome.settle(broken)
    elif first is None or second is None:
        outcome.detail = f"only in the {'first' if first else 'second'} checkpoint"
        is_weight = (
            len(outcome.shape) > 1 and outcome.dtype in FLOAT_DTYPES and not _names.may_be_left_out(outcome.name)
        )
        if outcome.format or (first and is_weight):
            outcome.settle([Finding("missing" if first else "no-original", f"It is {outcome.detail}")])
    elif (
        first.problem or second.problem or (second.format is None and second.dtype not in (first.dtype, *FLOAT_DTYPES))
    ):
        outcome.detail = first.problem or second.problem or f"stored as {second.dtype}, which is not an MX format"
        if second.format:
            outcome.settle([Finding("no-original", f"Its original cannot be read: {outcome.detail}")])
    elif second.format and not first.format and first.dtype not in FLOAT_DTYPES:
        outcome.settle([Finding("no-original", f"Its original is {first.dtype}; expected {', '.join(FLOAT_DTYPES)}")])
    elif not (pair := line_up(first, second)):
        outcome.settle(
            [Finding("shape-differs", f"Its shape is {list(second.shape)}, and the first's {list(first.shape)}")]
        )
    elif pair.first.transposed and not (may_transpose or is_customary(pair)):
        outcome.settle([Finding("transposed", "It is the original transposed; pass --transpose if that is intended")])
    else:
        outcome.arrangement = pair.how
        return pair
    return None


@dataclass
class _Pass:
    """One reading of all the tensors of a format."""

    dialect: CastDialect
    results: list[tuple[list[Finding], Error]] = field(default_factory=list)
    whole: Assessment = field(default_factory=Assessment)


def _judge_all(kind: Kind, group: Sequence[tuple[Outcome, Pair]], advance: Advance) -> dict[str, str]:
    """Infer a dialect from a sample and check everything. If what fails points to a better one, start over."""
    pairs = [pair for _, pair in group]
    trials: list[Trial] = [trial for pair in pairs[:: -(-len(pairs) // _WITNESSES)] for trial in sample(pair)]
    judge = judge_of(kind, divides=any(trial.divides for trial in trials))
    inference = judge.inference
    passes = [_read_all(pairs, judge, inference.settled(trials), advance)]
    while (last := passes[-1]).whole.failures and len(passes) < _MOST_PASSES:
        trials += last.whole.witnesses
        better = inference.settled(trials)
        # Half, lest a dialect be picked for happening to hide a few cases of a fault.
        is_much_better = 2 * inference.wrong(trials, better.choices) < inference.wrong(trials, last.dialect.choices)
        if not is_much_better or any(tried.dialect.choices == better.choices for tried in passes):
            break
        passes.append(_read_all(pairs, judge, better, advance))
    best = min(passes, key=lambda one: one.whole.wrong.count)
    named = judge.inference.named(best.dialect)
    is_bounded = kind.has_tensor_scale and ANY in (named.scale_step, named.element_step)
    for (outcome, _), (findings, error) in zip(group, best.results, strict=True):
        outcome.settle(findings, "right, in an unknown order of steps" if is_bounded else "bit-exact", error)
    return describe(judge, best.dialect, best.whole.witnesses)


def _read_all(pairs: Sequence[Pair], judge: CastJudge, dialect: CastDialect, advance: Advance) -> _Pass:
    result, diagnosis = _Pass(dialect), TensorDiagnosis(judge, dialect)
    for pair in pairs:
        assessment, result.dialect = assess(pair, judge.inference, result.dialect, advance)
        result.results.append((diagnosis.findings(pair, assessment), assessment.error))
        result.whole.wrong.count += assessment.wrong.count
        result.whole.failures += assessment.failures[: _WITNESSES - len(result.whole.failures)]
        for side, edge in assessment.edges.items():
            result.whole.note_edge(side, *edge)
    return result
