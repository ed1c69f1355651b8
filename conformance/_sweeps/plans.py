"""Which sweeps a subject gets. Nothing here needs torch."""

import numpy as np

from conformance._core.kind import Kind
from conformance._core.operation import Operation
from conformance._diagnosis.referee import Referee
from conformance._stages.quantize.cases import FloatCases
from conformance._stages.quantize.stage import Quantize
from conformance._stages.scalings import scaling_of
from conformance._sweeps.spans import Span, magnitudes
from conformance._worker.messages import Sweep

_ELEMENTS_A_CHUNK = 1 << 27
# With one pattern a block there are 16 times as many elements. Waiting for the device costs more than they do.
_AMAX_ELEMENTS_A_CHUNK = 1 << 29
_LEAST_ELEMENTS_A_CALL = 1 << 18
# An encoder has no blocks; its inputs are only grouped to be compared.
_ENCODER_GROUP = 32


def is_swept(operation: Operation) -> bool:
    return bool(operation.stages_of(Quantize)) and obstacle(operation) is None


def obstacle(operation: Operation) -> str | None:
    """Why an encoder or a quantizer cannot be swept."""
    if not operation.stages_of(Quantize):
        return None
    (result,), (rows, k) = operation.signature.outputs, operation.signature.dimensions
    if result.kind is None:
        return "it returns no codes"
    if "float32" not in operation.subject.dtypes:
        return "it takes no float32"
    kind = operation.stages_of(Quantize)[0].kind
    if (
        kind.has_wide_scales
        or kind.has_zero_point
        or not kind.runs_are_blocks
        or (kind.scaled and not kind.element.signed)
    ):
        return "sweeps take only signed elements, in short blocks of one row with one scale byte each"
    if any(result.layouts):
        return "its result is swizzled"
    if result.returns_tensor_scale:
        return "it picks its own tensor scale, so no block's scale can be pinned"
    if rows.sizes or k.sizes:
        return "it takes only listed sizes"
    if rows.limit * min(k.limit, 4096) < _LEAST_ELEMENTS_A_CALL:
        return "it takes too few elements a call"
    return None


def plan(referee: Referee) -> list[Sweep]:
    """The sweeps for a subject whose dialect is settled."""
    if not is_swept(referee.operation):
        return []
    (stage,) = referee.operation.stages_of(Quantize)
    if not stage.kind.scaled:
        return [_encoder_sweep(referee, stage.kind)]
    return [_element_sweep(referee, stage.kind), _amax_sweep(referee, stage.kind)]


def _encoder_sweep(referee: Referee, kind: Kind) -> Sweep:
    nonfinite = not referee.subject.finite
    has_nan = kind.element.nonfinite != "none"
    spans = [
        Span(start, stop, negative, range(_ENCODER_GROUP))
        for negative in (False, True)
        for start, stop in magnitudes(_ELEMENTS_A_CHUNK, infinity=nonfinite, nan=nonfinite and has_nan)
    ]
    return _sweep(referee, "every float32", spans, _ENCODER_GROUP)


def _element_sweep(referee: Referee, kind: Kind) -> Sweep:
    """One lane, the first or the last, pins the scale at 1 under every rule until the others outgrow it."""
    nonfinite = not referee.subject.finite
    pin = np.float32(scaling_of(kind).pin)
    block = kind.block
    spans = [
        Span(start, stop, negative, range(block - 1) if negative else range(1, block), int(pin.view(np.int32)))
        for negative in (False, True)
        for start, stop in magnitudes(_ELEMENTS_A_CHUNK // block * (block - 1), nonfinite, nonfinite)
    ]
    return _sweep(referee, "every float32 as an element", spans, block)


def _amax_sweep(referee: Referee, kind: Kind) -> Sweep:
    """Each magnitude is alone in its block. Its lane and its sign change from chunk to chunk."""
    block, nonfinite = kind.block, not referee.subject.finite
    spans = [
        Span(start, stop, (index + index // block) % 2 == 1, range(index % block, index % block + 1))
        for index, (start, stop) in enumerate(magnitudes(_AMAX_ELEMENTS_A_CHUNK // block, nonfinite, nonfinite))
    ]
    return _sweep(referee, "every magnitude as amax", spans, block)


def _sweep(referee: Referee, label: str, spans: list[Span], block: int) -> Sweep:
    assert isinstance(referee.cases, FloatCases)
    # Zeros get the tensor scale 1.
    template = referee.cases.holding(np.zeros((1, block), np.float32))
    params = {
        "subject": referee.subject,
        "state": referee.state(),
        "template": template,
        "block": block,
        "spans": spans,
    }
    return Sweep(label, "conformance._sweeps.device:sweep", params, len(spans))
