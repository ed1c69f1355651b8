"""GEMM subjects in NumPy, for the engine of `tests.harness`."""

from functools import partial

import numpy as np

import mxref
from tests.harness import Engine, directed, referee_for


def gemm_referee(*formats, op="gemm", **keywords):
    return referee_for(op, *formats, **keywords)


def operand(format, data, scales, tensor_scale, k):
    """What a subject is given, as the reference takes it."""
    if scales is None:
        return data
    codes = mxref.unpack(data, "e2m1", length=k) if format.endswith("fp4") else data
    return mxref.MXArray(codes, scales, format, tensor_scale=tensor_scale)


def values(x):
    with np.errstate(invalid="ignore"):
        return mxref.dequantize(x, np.float64) if isinstance(x, mxref.MXArray) else x.astype(np.float64)


def plain(a, b):
    return (values(a) @ values(b).T).astype(np.float32)


def engine_for(function, *formats, identify=True, **keywords):
    """`function` takes a and b as `mxref.gemm` does, and the offsets if there are groups.

    Without `identify`, all that is learnt of the subject is its output's dtype.
    """

    def subject(a, a_scales, b, b_scales, *offsets, a_tensor_scale=None, b_tensor_scale=None):
        k = a.shape[1] * (2 if names[0].endswith("fp4") else 1)
        if layout := keywords.get("b_scale_layout"):
            b_scales = mxref.unswizzle(b_scales, layout, (len(b), k // 32))
        operands = map(partial(operand, k=k), names, (a, b), (a_scales, b_scales), (a_tensor_scale, b_tensor_scale))
        return function(*operands, *offsets)

    engine = Engine(referee := gemm_referee(*formats, **keywords), subject)
    names = referee.subject.format_names
    if identify:
        referee.calibrate(engine.caller.probe)
    else:
        referee.restore({"output": engine.caller.probe(referee.cases.wiring())[0].dtype.name})
    return engine


def check(engine, labels=None, most_elements=40_000):
    """The slugs that the directed cases give. Large ones are left out to save time."""
    cases = directed(engine.referee, engine.referee.level)
    return engine.check(case for case in cases if (not labels or case.label in labels) and case.size <= most_elements)
