"""GEMM subjects in NumPy, for the engine of `tests.harness`."""

import numpy as np

import mxref
from tests.harness import Engine, directed, referee_for


def gemm_referee(*formats, op="gemm", **keywords):
    return referee_for(op, *formats, **keywords)


def values(x):
    with np.errstate(invalid="ignore"):
        return mxref.dequantize(x, np.float64) if isinstance(x, mxref.MXArray) else x.astype(np.float64)


def plain(a, b):
    return (values(a) @ values(b).T).astype(np.float32)


def changed(x, **parts):
    names = ("codes", "scales", "tensor_scale", "zero_points")
    return mxref.MXArray(format=x.description, **{name: getattr(x, name) for name in names} | parts)


def engine_for(function, *formats, identify=True, **keywords):
    """`function` takes a and b as `mxref.gemm` does, and the offsets if there are groups.

    Without `identify`, all that is learnt of the subject is its output's dtype.
    """

    def operand(side, format, data, scales, k, extras):
        if scales is None:
            return data
        format = mxref.get_format(format)
        codes = mxref.unpack(data, format.element, length=k) if format.element.bits == 4 else data
        if layout := keywords.get(f"{side}_scale_layout"):
            scales = mxref.unswizzle(scales, layout, format.scales_shape(codes.shape))
        own = {name: extras.get(f"{side}_{name}") for name in ("tensor_scale", "zero_points")}
        return mxref.MXArray(codes, scales, format, axis=-1, **own)

    def subject(a, a_scales, b, b_scales, *offsets, **extras):
        k = a.shape[1] * (1 + referee.signature.inputs[0].kind.is_packed)
        operands = operand("a", formats[0], a, a_scales, k, extras), operand("b", formats[1], b, b_scales, k, extras)
        return function(*operands, *offsets)

    engine = Engine(referee := gemm_referee(*formats, **keywords), subject)
    if identify:
        referee.calibrate(engine.caller.probe)
    else:
        referee.restore({"output": engine.caller.probe(referee.cases.wiring())[0].dtype.name})
    return engine


def check(engine, labels=None, most_elements=40_000):
    """The slugs that the directed cases give. Large ones are left out to save time."""
    cases = directed(engine.referee, engine.referee.level)
    return engine.check(case for case in cases if (not labels or case.label in labels) and case.size <= most_elements)
