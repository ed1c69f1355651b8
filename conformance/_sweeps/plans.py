"""Which sweeps a subject gets. Nothing here needs torch."""

from typing import Any

import numpy as np

import mxref
from conformance._core.operation import Checker, Sweep
from conformance._subject import Subject
from conformance._sweeps.spans import Span, magnitudes

_SWEPT = ("encode", "quantize")
_ELEMENTS_A_CHUNK = 1 << 27
# With one pattern a block there are 16 times as many elements. Waiting for the device costs more than they do.
_AMAX_ELEMENTS_A_CHUNK = 1 << 29
_LEAST_ELEMENTS_A_CALL = 1 << 18
# An encoder has no blocks; its inputs are only grouped to be compared.
_ENCODER_GROUP = 32


def is_swept(subject: Subject) -> bool:
    return subject.op in _SWEPT and _obstacle(subject) is None


def plan(checker: Checker) -> list[Sweep]:
    """The sweeps for a calibrated checker. If an encoder or a quantizer cannot be swept, a note says why."""
    subject = checker.subject
    if subject.op not in _SWEPT:
        return []
    if obstacle := _obstacle(subject):
        checker.notes.append(f"not swept: {obstacle}")
        return []
    if subject.op == "encode":
        return [_encoder_sweep(checker)]
    return [_element_sweep(checker), _amax_sweep(checker)]


def _obstacle(subject: Subject) -> str | None:
    options = subject.options
    if "float32" not in subject.dtypes:
        return "it takes no float32"
    if "scale_layout" in options or "data_layout" in options:
        return "its result is swizzled"
    if str(options.get("tensor_scale")).startswith("returned"):
        return "it picks its own tensor scale, so no block's scale can be pinned"
    if options.get("max_rows", np.inf) * min(options.get("max_k", np.inf), 4096) < _LEAST_ELEMENTS_A_CALL:
        return "it takes too few elements a call"
    return None


def _encoder_sweep(checker: Checker) -> Sweep:
    nonfinite = not checker.subject.finite
    has_nan = mxref.get_element(checker.subject.formats[0]).nonfinite != "none"
    spans = [
        Span(start, stop, negative, range(_ENCODER_GROUP))
        for negative in (False, True)
        for start, stop in magnitudes(_ELEMENTS_A_CHUNK, infinity=nonfinite, nan=nonfinite and has_nan)
    ]
    return _sweep(checker, "every float32", spans, _ENCODER_GROUP)


def _element_sweep(checker: Checker) -> Sweep:
    """One lane, the first or the last, pins the scale at 1 under every rule until the others outgrow it."""
    format, nonfinite = mxref.get_format(checker.subject.formats[0]), not checker.subject.finite
    pin = np.float32(format.max if format.has_tensor_scale else 2.0**format.emax)
    block = format.block_size
    spans = [
        Span(start, stop, negative, range(block - 1) if negative else range(1, block), int(pin.view(np.int32)))
        for negative in (False, True)
        for start, stop in magnitudes(_ELEMENTS_A_CHUNK // block * (block - 1), nonfinite, nonfinite)
    ]
    return _sweep(checker, "every float32 as an element", spans, block)


def _amax_sweep(checker: Checker) -> Sweep:
    """Each magnitude is alone in its block. Its lane and its sign change from chunk to chunk."""
    block, nonfinite = mxref.get_format(checker.subject.formats[0]).block_size, not checker.subject.finite
    spans = [
        Span(start, stop, (index + index // block) % 2 == 1, range(index % block, index % block + 1))
        for index, (start, stop) in enumerate(magnitudes(_AMAX_ELEMENTS_A_CHUNK // block, nonfinite, nonfinite))
    ]
    return _sweep(checker, "every magnitude as amax", spans, block)


def _sweep(checker: Any, label: str, spans: list[Span], block: int) -> Sweep:
    # At this amax an nvfp4 tensor scale is 1.
    template = checker.case_of(np.full((1, block), 2688, np.float32))
    params = {
        "subject": checker.subject,
        "state": checker.state(),
        "template": template,
        "block": block,
        "spans": spans,
    }
    return Sweep(label, "conformance._sweeps.device:sweep", params, len(spans))
