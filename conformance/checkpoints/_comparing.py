"""Compares two checkpoints, tensor by tensor."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace

from conformance._core.kind import Kind
from conformance._diagnosis.casts.inference import CastDialect
from conformance._diagnosis.casts.judge import CastJudge
from conformance._stages.cast.trial import ANY, Trial
from conformance.checkpoints import _names
from conformance.checkpoints._declarations import RESCALING
from conformance.checkpoints._diagnosis import TensorDiagnosis
from conformance.checkpoints._dialect import describe, judge_of
from conformance.checkpoints._equality import likeness
from conformance.checkpoints._findings import Advance, Finding, malformed
from conformance.checkpoints._judging import Assessment, assess, sample
from conformance.checkpoints._leftovers import UNKNOWN
from conformance.checkpoints._matching import Match
from conformance.checkpoints._nearness import nearness
from conformance.checkpoints._tensor import FLOAT_DTYPES, Tensor
from conformance.checkpoints._views import Error, Pair, is_wrongly_transposed, line_up

_MOST_PASSES = 3
# How many tensors lend blocks to the inference of a dialect, at first and after each pass that fails.
_WITNESSES = 16


@dataclass
class Outcome:
    """`verdict` is pass, fail or unchecked. `original` is the name in the first checkpoint.

    `convention` is the storage that fits the original.
    """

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
    convention: str | None = None

    def settle(
        self, findings: Sequence[Finding], detail: str = "", error: Error | None = None, verdict: str = "pass"
    ) -> None:
        self.findings += findings
        self.verdict = "fail" if self.findings else verdict
        self.detail = ", ".join(finding.cause for finding in self.findings) or detail
        if error:
            self.largest_error, self.relative_error = error.largest, error.relative


@dataclass
class Comparison:
    """`dialects` is by format, for the tensors that have an unquantized original.

    `storages` counts the tensors whose header left the convention open, by the one that fits the original.
    `unknown` are those under a convention that mxcheck does not know.
    """

    outcomes: list[Outcome] = field(default_factory=list)
    dialects: dict[str, dict[str, str]] = field(default_factory=dict)
    storages: Counter[str] = field(default_factory=Counter)
    unknown: list[str] = field(default_factory=list)


def compare(
    matches: Sequence[Match],
    may_transpose: bool,
    advance: Advance,
    method: str | None = None,
    strays: Collection[str] = (),
) -> Comparison:
    """`method` changed the weights before they were rounded. `strays` of the first checkpoint need no partner."""
    result, lined_up, fusions = Comparison(), [], dict[object, str]()
    for one in matches:
        first, shown = one.first, one.second or one.first
        assert shown
        outcome = Outcome(shown.name, first.name if first else None, shown.format, shown.dtype, shown.shape)
        result.outcomes.append(outcome)
        unknown = [tensor.name for tensor in (first, one.second) if tensor and tensor.container == UNKNOWN]
        # If both are, their bytes can still be held against each other.
        if unknown and not (len(unknown) == 2 and first and first.dtype == shown.dtype):
            result.unknown += unknown
            outcome.detail = "quantized under a convention that mxcheck does not know"
        elif one.second is None and shown.name in strays:
            outcome.detail = "only in a file that the first checkpoint's index omits"
        elif pair := _comparable(one, may_transpose, outcome):
            lined_up.append((outcome, pair, shown))
            for view, cut in zip((pair.first, pair.second), one.cuts, strict=True):
                if (
                    view.fusion
                    and (usual := fusions.setdefault((view.original.name, cut.expert), view.fusion)) != view.fusion
                ):
                    summary = f"Gate and up overlap: one is taken as {usual}, and the other as {view.fusion}"
                    outcome.settle([Finding("arrangement-differs", summary)])
    result.unknown = list(dict.fromkeys(result.unknown))
    _check_storages(lined_up, result.storages)
    quantized = dict[str, list[tuple[Outcome, Pair]]]()
    for outcome, pair, _ in lined_up:
        if not outcome.format or pair.first.tensor.format:
            found = likeness(pair, advance)
            if found.findings and not outcome.format and RESCALING.search(method or ""):
                outcome.settle([], f"changed, as {method} may do", found.error, "unchecked")
            else:
                outcome.settle(found.findings, found.text, found.error)
        elif method:
            findings, error = nearness(pair, method, advance)
            outcome.settle(findings, f"changed by {method} before rounding", error, "unchecked")
        else:
            quantized.setdefault(outcome.format, []).append((outcome, pair))
    result.dialects = {format: _judge_all(Kind.named(format), group, advance) for format, group in quantized.items()}
    return result


def _check_storages(lined_up: Sequence[tuple[Outcome, Pair, Tensor]], storages: Counter[str]) -> None:
    """The storage that fits must be one that the checkpoint allows, and the same for all tensors with one header."""
    votes = Counter(
        (second.convention, second.alternatives, pair.second.original.convention)
        for _, pair, second in lined_up
        if second.alternatives and len(pair.conventions) == 1
    )
    commonest = {key[:2]: key[2] for key, _ in reversed(votes.most_common())}
    for outcome, pair, second in lined_up:
        fitting, usual = pair.second.original, commonest.get((second.convention, second.alternatives))
        fits = f"Its values are the original's only if it is read as {fitting._described}"
        if pair.conventions.isdisjoint((second.convention, *second.alternatives)):
            outcome.settle([Finding("storage-differs", f"{fits}, and not as {second._described}")])
        elif usual and usual not in pair.conventions:
            outcome.settle([Finding("storage-differs", f"{fits}, and other tensors' as {usual}")])
        elif second.alternatives and len(pair.conventions) == 1:
            storages[fitting._described] += 1


def _comparable(one: Match, may_transpose: bool, outcome: Outcome) -> Pair | None:
    """The two lined up, or None once `outcome` says why they cannot be."""
    first, second = one.first, one.second
    if broken := [malformed(tensor) for tensor in (first, second) if tensor and tensor.format and tensor.problem]:
        outcome.settle(broken)
    elif first is None or second is None:
        outcome.detail = f"only in the {'first' if first else 'second'} checkpoint"
        outcome.arrangement = str(one.cuts[0]) or str(one.cuts[1])
        is_weight = (
            len(outcome.shape) > 1 and outcome.dtype in FLOAT_DTYPES and not _names.may_be_left_out(outcome.name)
        )
        if outcome.format or (first and is_weight):
            what = f"Its {outcome.arrangement}" if outcome.arrangement else "It"
            outcome.settle([Finding("missing" if first else "no-original", f"{what} is {outcome.detail}")])
    elif (
        first.problem or second.problem or (second.format is None and second.dtype not in (first.dtype, *FLOAT_DTYPES))
    ):
        stored = second.dtype if second.container == "plain" else second.container
        outcome.detail = first.problem or second.problem or f"stored as {stored}, which is not an MX format"
        if second.format:
            outcome.settle([Finding("no-original", f"Its original cannot be read: {outcome.detail}")])
    elif second.format and not first.format and first.dtype not in FLOAT_DTYPES:
        outcome.settle([Finding("no-original", f"Its original is {first.dtype}; expected {', '.join(FLOAT_DTYPES)}")])
    elif not (pair := line_up(first, second, one.cuts)):
        outcome.settle(
            [Finding("shape-differs", f"Its shape is {list(second.shape)}, and the first's {list(first.shape)}")]
        )
    elif not may_transpose and is_wrongly_transposed(pair):
        outcome.settle([Finding("transposed", "It is the original transposed; pass --transpose if that is intended")])
    else:
        fitting = pair.second.original
        outcome.arrangement, outcome.convention = pair.how, fitting.convention
        outcome.format, outcome.shape = fitting.format, fitting.shape
        return replace(pair, shares_scale=one.shares_scale)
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
    judge = judge_of(kind, trials)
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
    is_bounded = not judge.stage.scaling.is_exact and ANY in (named.scale_step, named.element_step)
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
