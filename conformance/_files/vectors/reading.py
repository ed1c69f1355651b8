"""Reads a file of vectors, and a file of someone's outputs for it."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conformance._core.case import Array
from conformance._core.errors import InputError
from conformance._core.keywords import from_text
from conformance._files.vectors.exporting import MAGIC, VERSION
from conformance._files.vectors.spec import CHOICES, Field, Spec, width

MOST_BYTES = 128 << 20

_COMMENT = re.compile(r"//|#")
_SEPARATORS = str.maketrans(',;"', "   ")
_WORD = re.compile(r"(?:0x)?[0-9a-f]+(?:_[0-9a-f]+)*", re.IGNORECASE)
_PLAIN_LINE = re.compile(r"[0-9a-fA-F \t]*")
_HEADING = re.compile(r"\s*//\s*(\w+)\s*:(.*)")
_KEYS = ("op", "format", "dtype", "inputs", "outputs", "vectors")


@dataclass(frozen=True, eq=False)
class Words:
    """A vector a row, and the line on which each starts."""

    values: Array
    lines: Array


@dataclass(frozen=True, eq=False)
class Vectors:
    spec: Spec
    inputs: Words


def read_vectors(text: str, source: object) -> Vectors:
    spec, count = _header(text, source)
    inputs, outputs = spec.fields
    words = _table(text, source)
    if len(words.lengths) != count:
        raise InputError(f"{source} has {len(words.lengths):,} vectors, and its header says {count:,}")
    table = words.rows(inputs + outputs, source)
    given = table.values[:, : width(inputs)]
    if spec.op != "swizzle":
        _check_values(spec, Words(given, table.lines), source)
    return Vectors(spec, Words(given, table.lines))


def read_outputs(text: str, source: object, vectors: Vectors) -> Words:
    """Lines of outputs, lines of inputs and then outputs, or one word a line as `$writememh` gives."""
    inputs, outputs = vectors.spec.fields
    words, count = _table(text, source), len(vectors.inputs.values)
    if not len(words.lengths):
        raise InputError(f"{source} holds no outputs; expected {count:,} lines")
    if (words.lengths == 1).all() and len(words.lengths) != count and width(outputs) > 1:
        if len(words.lengths) != count * width(outputs):
            raise InputError(
                f"{source} has one word a line, {len(words.lengths):,} in all; expected {count * width(outputs):,}"
            )
        words = _Table(words.values, np.full(count, width(outputs)), words.lines[:: width(outputs)])
    echoes = words.lengths[0] == width(inputs) + width(outputs)
    table = words.rows(inputs + outputs if echoes else outputs, source)
    if len(table.values) != count:
        raise InputError(f"{source} has outputs for {len(table.values):,} vectors; expected {count:,}, in their order")
    if echoes and (differs := (table.values[:, : width(inputs)] != vectors.inputs.values).any(axis=1)).any():
        index = int(differs.argmax())
        raise InputError(f"{source}: line {table.lines[index]} does not start with the inputs of vector {index}")
    return Words(table.values[:, -width(outputs) :], table.lines)


@dataclass(frozen=True, eq=False)
class _Table:
    """All the words, and for each line that has some, how many and its number."""

    values: Array
    lengths: Array
    lines: Array

    def rows(self, fields: Sequence[Field], source: object) -> Words:
        if (odd := self.lengths != width(fields)).any():
            index, names = int(odd.argmax()), " ".join(map(str, fields))
            raise InputError(
                f"{source}: line {self.lines[index]} has {self.lengths[index]} words; expected {width(fields)}: {names}"
            )
        table = self.values.reshape(-1, width(fields))
        owners = [field for field in fields for _ in range(field.size)]
        if (wide := table > np.array([(1 << field.bits) - 1 for field in owners], np.uint32)).any():
            row, column = np.argwhere(wide)[0]
            name, bits = owners[column].name, owners[column].bits
            raise InputError(
                f"{source}: line {self.lines[row]}: {table[row, column]:x} does not fit the {bits} bits of {name}"
            )
        return Words(table, self.lines)


def _table(text: str, source: object) -> _Table:
    lengths, lines = [], []

    def words() -> Iterator[int]:
        for number, line in enumerate(text.split("\n"), 1):
            is_plain = _PLAIN_LINE.fullmatch(line)
            tokens = (line if is_plain else _COMMENT.split(line, maxsplit=1)[0].translate(_SEPARATORS)).split()
            for token in tokens:
                if not (is_plain or _WORD.fullmatch(token)) or (value := int(token, 16)) >> 32:
                    raise InputError(f"{source}: line {number}: {_not_a_word(token)}")
                yield value
            if tokens:
                lengths.append(len(tokens))
                lines.append(number)

    values = np.fromiter(words(), np.uint32)
    return _Table(values, np.array(lengths, np.int64), np.array(lines, np.int64))


def _not_a_word(token: str) -> str:
    shown = repr(token if len(token) <= 40 else token[:40] + "…")
    if _WORD.fullmatch(token):
        return f"{shown} is wider than 32 bits; write each code or value as a word of its own"
    if re.fullmatch(r"[0-9a-fxz]+", token, re.IGNORECASE):
        return f"{shown} has unknown (x) or undriven (z) bits"
    return f"{shown} is not a hexadecimal word; write bit patterns, and start any remark with // or #"


def _header(text: str, source: object) -> tuple[Spec, int]:
    lines = (line for line in text[: 1 << 16].split("\n") if line.strip())
    first = re.fullmatch(rf"\s*//\s*{MAGIC}\s+(\S+)\s*", next(lines, ""), re.IGNORECASE)
    if not first:
        raise InputError(f"{source} is not a file of vectors: it does not start with '// {MAGIC} {VERSION}'")
    if first[1] != str(VERSION):
        raise InputError(f"{source} has vectors of version {first[1][:20]}, and this mxcheck reads version {VERSION}")
    header: dict[str, str] = {}
    for line in lines:
        if not line.lstrip().startswith(("//", "#")):
            break
        if found := _HEADING.fullmatch(line):
            header.setdefault(found[1].lower(), " ".join(found[2].lower().split()))
    if missing := [key for key in _KEYS if key not in header]:
        raise InputError(f"{source}: the header has no line '// {missing[0]}: ...'")
    try:
        choices = {key: from_text(header[key]) for key in CHOICES if key in header}
        spec = Spec.of(header["op"], header["format"], header["dtype"], choices)
    except (TypeError, ValueError) as error:
        raise InputError(f"{source}: in the header, {error}") from None
    for key, fields in zip(("inputs", "outputs"), spec.fields, strict=True):
        if header[key] != (wanted := " ".join(map(str, fields))):
            raise InputError(f"{source}: in the header, {key} should be {wanted}")
    if not re.fullmatch(r"[1-9][0-9]{0,9}", header["vectors"]):
        raise InputError(f"{source}: in the header, vectors should be a positive number")
    return spec, int(header["vectors"])


def _check_values(spec: Spec, inputs: Words, source: object) -> None:
    """Inputs for which the reference has no answer, as only an edit could put there."""
    kind, bad = spec.kind, np.zeros(len(inputs.values), bool)
    with np.errstate(invalid="ignore"):
        if kind.has_tensor_scale:
            factors = inputs.values[:, 0].view(np.float32)
            bad, what = ~((factors > 0) & np.isfinite(factors)), "the tensor scale is not positive and finite"
        elif spec.narrows and not kind.format and kind.element.nan_code is None:
            bad, what = np.isnan(spec.case_of(inputs.values).arrays["x"][:, 0]), f"NaN has no code in {kind.name}"
    if bad.any():
        raise InputError(f"{source}: line {inputs.lines[bad.argmax()]}: {what}")
