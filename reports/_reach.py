"""What the views say of how ordinary an input a finding needs, and of how much it changes."""

from collections.abc import Sequence

from conformance._core.results import FindingRecord, Impact, Results

_NEEDS = {
    "ordinary": "It shows on plain tensors of ordinary values.",
    "view": "It needs strides, misalignment or offsets past 2^31.",
    "extreme": "It needs values below 2^-24 or above 2^15.",
    "non-finite": "It needs NaN or Inf.",
}
_NOUNS = {"non-finite": ("NaN", "Inf"), "extreme": ("extreme values",), "view": ("a view",)}


def headline(results: Results) -> str:
    """The new findings by reach, the ordinary first. Empty if there is none, or if one has no reach."""
    new = [finding for subject, finding in results.findings if not subject.accepts(finding)]
    if not new or any(finding.reach is None for finding in new):
        return ""
    rare = [finding for finding in new if finding.rank]
    if ordinary := len(new) - len(rare):
        lead = "1 finding shows" if ordinary == 1 else f"{ordinary:,} findings show"
        return f"{lead} on ordinary input; {_needing(rare, 'more', 'more')}." if rare else f"{lead} on ordinary input."
    checked = [subject for subject in results.subjects if subject.verdict != "unsupported"]
    needing = _needing(rare, "finding", "findings")
    if results.partial or not all(subject.is_right_on_ordinary_input for subject in checked):
        return f"{needing}."
    return f"Right on ordinary input; {needing}."


def _needing(findings: Sequence[FindingRecord], one: str, several: str) -> str:
    reaches = {finding.reach for finding in findings}
    *first, last = (noun for reach, nouns in _NOUNS.items() if reach in reaches for noun in nouns)
    needed = f"{', '.join(first)} or {last}" if first else last
    return f"1 {one} needs {needed}" if len(findings) == 1 else f"{len(findings):,} {several} need {needed}"


def facts(finding: FindingRecord) -> list[tuple[str, str]]:
    reach = [("Reach", f"{finding.reach}. {_NEEDS[finding.reach]}")] if finding.reach else []
    return reach + [
        ("On model-like data" if impact.on == "model-like" else "On your data", _changes(impact))
        for impact in finding.impact
    ]


def _changes(impact: Impact) -> str:
    values = " ".join(filter(None, (f"{impact.compared:,} values", impact.dtype and f"in {impact.dtype}")))
    if not impact.changed:
        return f"It changes none of {values}."
    text = f"It changes {_percent(impact.share)} of {values}"
    if impact.mean is not None and impact.largest is not None:
        text += f", by {_percent(impact.mean)} of the result's RMS on average and {_percent(impact.largest)} at most"
    return f"{text}; {impact.non_finite:,} become NaN or Inf." if impact.non_finite else f"{text}."


def _percent(share: float) -> str:
    percent = 100 * share
    return f"{percent:,.0f}%" if 10 <= percent < 1e6 else f"{percent:.2g}%"
