"""Runs a checker against a NumPy function in this process, which is quick enough to try many subjects."""

from dataclasses import dataclass, field
from functools import partial

import numpy as np

import conformance
import mxref
from conformance._core.case import Operand
from conformance._subject import collecting


def checker_for(*formats, op="gemm", level="standard", **keywords):
    with collecting() as found:
        conformance.subject(op, *formats, **keywords)(print)
    checker = found[0].subject.checker()
    checker.level = level
    return checker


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


@dataclass
class Bench:
    """`function` takes a and b as `mxref.gemm` does, and the offsets if there are groups."""

    checker: object
    function: object
    failures: dict = field(default_factory=dict)

    def run(self, case):
        call = self.checker.call(case)
        a, a_scales, b, b_scales, *offsets = (x.array if isinstance(x, Operand) else x for x in call.args)
        factors = [getattr(call.kwargs.get(f"{side}_tensor_scale"), "array", None) for side in "ab"]
        if layout := self.checker.subject.options.get("b_scale_layout"):
            b_scales = mxref.unswizzle(b_scales, layout, case.arrays["b_scales"].shape)
        given = self.checker.subject.formats, (a, b), (a_scales, b_scales), factors
        operands = map(partial(operand, k=case.arrays["a"].shape[1]), *given)
        try:
            with np.errstate(all="ignore"):
                return (self.function(*operands, *offsets),)
        except NotImplementedError:
            return None

    def check(self, labels=None, most_elements=40_000, seed=0):
        """The slugs that the directed cases give. Large ones are left out to save time."""
        for case in self.checker.directed(self.checker.level, np.random.default_rng(seed)):
            if (labels and case.label not in labels) or case.size > most_elements or not (outputs := self.run(case)):
                continue
            if mismatch := self.checker.judge(case, outputs):
                for cause in self.checker.diagnose(case, outputs, mismatch, self.run):
                    self.failures.setdefault(cause.slug, (cause, case, outputs, mismatch))
        return set(self.failures)


def bench(function, *formats, identify=True, **keywords):
    """Without `identify` the checker only sees the wiring case, which tells it the output's dtype."""
    found = Bench(checker_for(*formats, **keywords), function)
    if identify:
        found.checker.calibrate(found.run)
    else:
        (case,) = found.checker.wiring_cases()
        found.checker.wiring(case, found.run(case))
    return found
