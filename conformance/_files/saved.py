"""Saved cases: one input as plain arrays in an .npz file, with a JSON header that says whose it is."""

import hashlib
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

import mxref
from conformance._core.case import ALL_VIEWS, NAN_POISON, Array, Case, Outputs, Poison, bits_of
from conformance._core.definition import Definition
from conformance._core.errors import InputError
from conformance._core.operation import Operation
from conformance._core.subject import DTYPES, Subject
from conformance._core.variants import Variant
from conformance._diagnosis.referee import Referee
from conformance._files.io import parse_json, read_bytes, write_atomic
from conformance._files.npy import read_npy
from conformance._operations import operation_of

SCHEMA = 1
_HEADER = "mxcheck"
_MOST_BYTES = 2**28
_MOST_ARRAYS = 64


@dataclass(frozen=True, eq=False)
class SavedCase:
    """`output` is a digest of what the subject returned.

    `footprint` maps a digest of each input of the run that saved the case to how badly it failed, 0 for a pass.
    """

    case: Case
    subject: Subject
    target: str
    location: str
    cause: str
    summary: str = ""
    rule: str = ""
    output: str = ""
    poison: Poison = NAN_POISON
    flaky: bool = False
    wiring: bool = False
    state: Mapping[str, Any] = field(default_factory=dict)
    footprint: Mapping[str, int] = field(default_factory=dict)
    variant: Variant = field(default_factory=Variant)

    def fits(self, subject: Subject) -> bool:
        """Whether the case was saved for this subject."""
        return (self.subject.name, self.subject.op, self.subject.formats) == (subject.name, subject.op, subject.formats)

    def is_admitted(self, operation: Operation) -> bool:
        """False if the subject has since declared that it does not take such a case."""
        case, then, now = self.case, self.subject, operation.subject
        used = {array.dtype.name for array in case.arrays.values()} | set(map(str, case.params.values()))
        if not set(case.views.values()) <= set(now.views) or used & (set(then.dtypes) - set(now.dtypes)):
            return False
        if now.finite and not then.finite and not all(np.isfinite(array).all() for array in case.arrays.values()):
            return False
        return operation.signature.admits(case)

    def save(self, folder: Path) -> Path:
        """Write the case under a name that depends only on its input, subject and cause."""
        header = {
            "schema": SCHEMA,
            "subject": asdict(self.subject),
            "target": self.target,
            "location": self.location,
            "cause": self.cause,
            "summary": self.summary,
            "rule": self.rule,
            "output": self.output,
            "wiring": self.wiring,
            "poison": list(self.poison),
            "flaky": self.flaky,
            "state": self.state,
            "footprint": self.footprint,
            "variant": asdict(self.variant),
            "dtypes": {name: array.dtype.name for name, array in self.case.arrays.items()},
            "params": self.case.params,
            "views": self.case.views,
            "label": self.case.label,
        }
        members = {name: _plain(array) for name, array in self.case.arrays.items()}
        members[_HEADER] = np.array(json.dumps(header, default=_json_scalar))
        content = io.BytesIO()
        with zipfile.ZipFile(content, "w") as archive:
            for name, array in members.items():
                member = io.BytesIO()
                np.lib.format.write_array(member, array, allow_pickle=False)
                # A bare ZipInfo has a fixed date, so the same case gives the same bytes.
                archive.writestr(zipfile.ZipInfo(f"{name}.npy"), member.getvalue(), zipfile.ZIP_DEFLATED)
        identity = repr((digest(self.case), self.target, self.subject.name, self.subject.format_names, self.cause))
        identity += str(self.variant)
        path = folder / f"{hashlib.sha256(identity.encode()).hexdigest()[:12]}.npz"
        write_atomic(path, content.getvalue())
        return path


def digest(case: Case) -> str:
    hashed = hashlib.sha256(json.dumps([case.params, case.views], sort_keys=True, default=_json_scalar).encode())
    for name, array in sorted(case.arrays.items()):
        hashed.update(repr((name, array.dtype.name, array.shape)).encode() + array.tobytes())
    return hashed.hexdigest()[:12]


def output_digest(outputs: Outputs) -> str:
    return digest(Case({str(index): output for index, output in enumerate(outputs)}))


def _json_scalar(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else dict(value)


def _plain(array: Array) -> Array:
    """In a dtype that NumPy has by itself: bfloat16 as the float32 of the same value, FP8 as its codes."""
    if array.dtype == ml_dtypes.bfloat16:
        return np.asarray(bits_of(array).astype(np.uint32) << np.uint32(16)).view(np.float32)
    return array if array.dtype.type.__module__ == "numpy" else bits_of(array)


def _restored(plain: Array, dtype: str) -> Array:
    if dtype == plain.dtype.name:
        return plain
    if dtype == "bfloat16" and plain.dtype == np.float32:
        return np.asarray((bits_of(plain) >> np.uint32(16)).astype(np.uint16).view(ml_dtypes.bfloat16))
    if dtype.startswith("float8_") and plain.dtype == np.uint8:
        return np.asarray(plain.view(getattr(ml_dtypes, dtype)))
    raise ValueError(f"an array of {plain.dtype} cannot hold {dtype}")


def load_case(path: str | os.PathLike[str]) -> SavedCase:
    content = read_bytes(path, _MOST_BYTES)
    try:
        arrays = _members(content)
        if _HEADER not in arrays or arrays[_HEADER].dtype.kind != "U":
            raise ValueError("it has no mxcheck header")
        header = parse_json(arrays.pop(_HEADER).item(), "its header")
        if header["schema"] != SCHEMA:
            raise ValueError(f"it has schema {header['schema']!r}, and this version of mxcheck reads schema {SCHEMA}")
        saved = _from_header(header, arrays)
        # Arrays that do not fit each other or the subject fail here, not halfway through a run.
        referee = Referee(saved.subject)
        referee.restore(saved.state)
        referee.signature.call(saved.case)
    except KeyError as error:
        raise InputError(f"{path} is not a saved case: it lacks {error}") from error
    except (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError) as error:
        raise InputError(f"{path} is not a saved case: {error}") from error
    return saved


def load_corpus(folder: Path, required: bool) -> tuple[SavedCase, ...]:
    """A corpus is a folder of saved cases, which `fuzz` fills and every run replays first."""
    if not folder.is_dir() and (required or folder.exists()):
        raise InputError(f"the corpus {folder} is not a folder")
    # Hidden files are not cases: macOS leaves a ._NAME beside each file that it copies.
    return tuple(load_case(path) for path in sorted(folder.glob("[!.]*.npz")))


def _members(content: bytes) -> dict[str, Array]:
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            entries = archive.infolist()
            if len(entries) > _MOST_ARRAYS or sum(entry.file_size for entry in entries) > _MOST_BYTES:
                raise ValueError(f"it holds more than the limit of {_MOST_ARRAYS} arrays or {_MOST_BYTES >> 20} MiB")
            if any(entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for entry in entries):
                raise ValueError("it is compressed in a way that NumPy does not use")
            members = {}
            for entry in entries:
                with archive.open(entry) as member:
                    members[entry.filename.removesuffix(".npy")] = read_npy(member.read(entry.file_size))
            return members
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
        raise ValueError(f"it is damaged, or no .npz file ({error})") from error


def _from_header(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> SavedCase:
    def typed(name: str, kind: type) -> Any:
        if not isinstance(header[name], kind):
            raise ValueError(f"{name} should be a {kind.__name__}")
        return header[name]

    fields: Any = {
        key: tuple(value) if isinstance(value, list) else value for key, value in typed("subject", dict).items()
    }
    fields["formats"] = tuple(map(_described, fields["formats"]))
    fields["options"] = {keyword: _described(value) for keyword, value in fields["options"].items()}
    fields["definition"] = msgspec.convert(fields.get("definition"), Definition | None)
    subject = replace(operation_of(Subject(**fields)).subject, name=str(fields["name"]))
    views, poison, footprint = typed("views", dict), Poison(*typed("poison", list)), typed("footprint", dict)
    if not set(views.values()) <= set(ALL_VIEWS) or not set(subject.dtypes) <= set(DTYPES):
        raise ValueError("it names an unknown view or dtype")
    if not all(type(byte) is int and 0 <= byte < 256 for byte in poison):
        raise ValueError("poison should be two bytes")
    if not all(type(count) is int for count in footprint.values()):
        raise ValueError("footprint should hold integers")
    if any(math.prod(size or 1 for size in array.shape) > _MOST_BYTES for array in arrays.values()):
        raise ValueError("an empty array has an absurd shape")
    restored = {name: _restored(arrays[name], dtype) for name, dtype in typed("dtypes", dict).items()}
    case = Case(restored, typed("params", dict), views, typed("label", str))
    kinds = dict.fromkeys(("target", "location", "cause", "summary", "rule", "output"), str)
    plain = {name: typed(name, kind) for name, kind in {**kinds, "flaky": bool, "wiring": bool, "state": dict}.items()}
    variant = msgspec.convert(header.get("variant", {}), Variant)
    return SavedCase(case, subject, poison=poison, footprint=footprint, variant=variant, **plain)


def _described(value: Any) -> Any:
    """A user's own layout, format or element is saved as its fields."""
    if not isinstance(value, dict) or "name" not in value:
        return value
    return msgspec.convert(
        value, mxref.Layout if "holds" in value else mxref.Format if "element" in value else mxref.Element
    )
