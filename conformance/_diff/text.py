"""A comparison of two subjects in words."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from conformance._core.case import Array, Case
from conformance._core.numbers import quietly, widen
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._core.text import first_few, number_text, table
from conformance._diff.pairs import Pair
from conformance._diff.reasons import Choice, Fault, Freedom, Reason
from conformance._diff.search import Comparison, Difference

_MOST_VALUES = 8


def described(comparison: Comparison, names: Sequence[str], endings: Mapping[Difference, str]) -> Iterator[str]:
    """`endings` say where each input was saved."""
    dialects = [caller.referee.describe() for caller in comparison.callers]
    keywords = list(dialects[0] | dialects[1])
    if keywords:
        rows = [[keyword, *(dialect.get(keyword, "-") for dialect in dialects)] for keyword in keywords]
        yield from (*table([["Dialect", *names], *rows]), "")
    for found in comparison.differences:
        title, *sentences = _why(found.reason, found.pair, names, dialects)
        yield f"{title} ({found.rank.reach})"
        example = _example(comparison.referee.signature, found.pair, names)
        yield from (f"  {line}" for line in (*sentences, *_shares(comparison, found.reason), *example, endings[found]))
        yield ""
    yield from _summary(comparison, names)


def _why(reason: Reason, pair: Pair, names: Sequence[str], dialects: Sequence[dict[str, str]]) -> list[str]:
    if isinstance(reason, Fault):
        cause, other = reason.failure.cause, 1 - reason.side
        remark = f"On this input {names[other]} is {'wrong too' if pair.attempts[other].wrong else 'right'}."
        return [f"{names[reason.side]} is wrong: {cause.slug}", cause.summary, remark]
    keywords = [reason.keyword] if isinstance(reason, Choice) else []
    if isinstance(reason, Freedom) and reason.are_sums:
        keywords = [key for key in dialects[0] | dialects[1] if dialects[0].get(key) != dialects[1].get(key)]
    if keywords:
        answers = (", ".join(f"{key}={dialect.get(key, 'unset')}" for key in keywords) for dialect in dialects)
        sentence = ", and ".join(f"{name} has {text}" for name, text in zip(names, answers, strict=True))
        return [f"A lawful choice differs: {', '.join(keywords)}", f"{sentence}."]
    if any(call.wrong for call in pair.attempts):
        return ["Both are wrong, and their bits differ", "mxcheck run names the causes of each."]
    examples = "the order of a sum or of float32 steps, the bits of a NaN, or the elements under a NaN scale"
    return ["Both are lawful, in a choice that has no name", f"Such a choice is {examples}."]


def _shares(comparison: Comparison, reason: Reason | None) -> Iterator[str]:
    def share(pair: Pair) -> float:
        if reason is None:
            return pair.share
        return reason.share(pair) if pair.differs and reason.holds(pair) else 0.0

    def sentence(data: str, shares: Mapping[str | None, float]) -> str:
        parts = [f"{100 * part:.3g}%{f' in {dtype}' if dtype else ''}" for dtype, part in shares.items() if part]
        what = "that it changes" if reason else "whose bits differ"
        return f"On {data}, the share of values {what}: {', '.join(parts) or 'none'}."

    signature = comparison.referee.signature
    if comparison.usual:
        yield sentence("model-like data", {signature.dtype(pair.case): share(pair) for pair in comparison.usual})
    if comparison.own:
        weights = [signature.result_size(pair.case) for pair in comparison.own]
        yield sentence("your data", {None: np.average([share(pair) for pair in comparison.own], weights=weights)})


def _example(signature: Signature, pair: Pair, names: Sequence[str]) -> Iterator[str]:
    axes = signature.axes(pair.case)
    yield f"Smallest input: {' × '.join(axis.label for axis in axes)} = {' × '.join(str(axis.size) for axis in axes)}"
    yield from (f"  {_input(parameter, pair.case)}" for parameter in signature.inputs)
    keys = {name for parameter in signature.inputs for name in (parameter.key, *parameter.part_names)}
    for name, array in pair.case.arrays.items():
        if name not in keys:
            values = [number_text(value) for value in array.ravel()[: _MOST_VALUES + 1]]
            yield f"  {name}: {first_few(values, _MOST_VALUES)}"
    yield from (f"  {name}: {value}" for name, value in (*pair.case.params.items(), *pair.case.views.items()))
    for output, places, *tensors in zip(signature.outputs, pair.places, *pair.results, strict=False):
        if places.shape == tensors[0].codes.shape == tensors[1].codes.shape:
            # Where a scale differs, the zeros under it say least.
            telling = places & ((tensors[0].codes != 0) | (tensors[1].codes != 0))
            shown = np.argwhere(telling)[:_MOST_VALUES] if telling.any() else np.argwhere(places)[:1]
            rows = [[f"{output.name}{at.tolist()}", *(_value(tensor, at) for tensor in tensors)] for at in shown]
            if tensors[0].tensor_scale is not None:
                rows.append(["tensor scale", *(number_text(float(np.ravel(each.tensor_scale)[0])) for each in tensors)])
            yield from table([["Results:", *names], *rows]) if rows else ()


@quietly
def _input(parameter: Parameter, case: Case) -> str:
    if parameter.is_number:
        return f"{parameter.name}: {number_text(case.arrays[parameter.key].item())}"
    tensor = parameter.tensor(case)
    is_shown = tensor.codes != 0
    entries = [f"{at.tolist()} = {_value(tensor, at, bits=False)}" for at in np.argwhere(is_shown)[: _MOST_VALUES + 1]]
    rest = "" if len(entries) > _MOST_VALUES or is_shown.all() else "; the rest is 0"
    return f"{parameter.name}, {tensor.kind.name}: {first_few(entries, _MOST_VALUES) + rest if entries else 'all 0'}"


@quietly
def _value(tensor: Tensor, at: Array, bits: bool = True) -> str:
    """An element times its block's scale."""
    kind, code = tensor.kind, tensor.codes[*at]
    text = number_text(kind.table[code] if kind.element.bits <= 8 else float(widen(tensor.array[*at])))
    codes = f"{code:#04x}"
    if kind.scaled:
        run = (*at[:-1], at[-1] // kind.width)
        if tensor.zero_points is not None:
            text = f"({text} - {tensor.per_run(tensor.zero_points)[run]})"
        text += f" × {number_text(tensor.factors()[run])}"
        codes += f", scale {tensor.per_run(tensor.scales)[run]:#04x}"
    return f"{text} ({codes})" if bits else text


def _summary(comparison: Comparison, names: Sequence[str]) -> Iterator[str]:
    count, subject = len(comparison.differences), comparison.referee.subject
    cases = f"{comparison.compared:,} cases of {subject.op} {' × '.join(subject.format_names)}".rstrip()
    if count:
        yield f"{' and '.join(names)} differ in {count} way{'s' if count > 1 else ''}, on {cases}."
        yield from _shares(comparison, None)
    else:
        yield f"{' and '.join(names)} gave the same bits on {cases}. Whether those are right is for mxcheck run to say."
    if comparison.left_out:
        yield f"{comparison.left_out:,} more were not compared: a subject refused them, was too slow or kept failing."
