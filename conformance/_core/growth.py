"""How the arguments of a call grow when the rows of one input are repeated."""

import numpy as np

from conformance._core.case import HUGE, Array, Case, Operand, same_bits
from conformance._core.signature import UNLIMITED, Signature


def growth_of(signature: Signature, case: Case) -> dict[int | str, int | None]:
    """What the worker's `in_copies` takes. Empty unless an input is huge, and repeating arguments can make it so."""
    huge = [
        parameter.dims[-2]
        for parameter in signature.inputs
        if parameter.dims and case.views.get(parameter.name) == HUGE
    ]
    if not huge or signature.dimension(huge[0]).limit < UNLIMITED:
        return {}
    size = signature.sizes(case)[huge[0]]
    doubled = signature.take(case, huge[0], np.arange(2 * size) % size)
    if doubled is None:
        return {}
    once, twice = ({**dict(enumerate(call.args)), **call.kwargs} for call in map(signature.call, (case, doubled)))
    growth: dict[int | str, int | None] = {}
    for key, value in once.items():
        other = twice[key]
        if isinstance(value, Operand) and isinstance(other, Operand):
            ways = _ways(
                value.array, other.array, signature.offsets is not None and value.name == signature.offsets.name
            )
            if not ways and not same_bits((value.array,), (other.array,)):
                return {}
            if ways:
                growth[key] = ways[0]
        elif isinstance(value, int) and value != other:
            growth[key] = None
    return growth


def _ways(once: Array, twice: Array, is_offsets: bool) -> list[int | None]:
    if is_offsets:
        return [None] if twice[-1] > once[-1] else []
    return [axis for axis in range(once.ndim) if same_bits((np.concatenate([once, once], axis),), (twice,))]
