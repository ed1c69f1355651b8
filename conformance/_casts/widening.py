"""The model of decode and dequantize. Its steps, in order: element, scale_bytes, factor, product, result."""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._casts import nvfp4
from conformance._casts.kinds import BEYOND_FLOAT32, largest, values_of
from conformance._casts.model import Dialect, Fault, Run, Trial, Verdict
from conformance._core.case import Array


@np.errstate(all="ignore")
def widen(trial: Trial, dialect: Dialect, faults: Sequence[Fault] = ()) -> Verdict:
    run = Run(trial, dialect, faults)
    trial, dialect, kind, actual = run.trial, run.dialect, run.kind, run.trial.actual
    true_element = (values_of(kind.element) * kind.unit)[trial.given]
    scale_values = values_of(kind.scale) if kind.format else np.ones(256)
    element = run.step("element", true_element)
    true_scale = scale_values[run.step("scale_bytes", trial.scales)]
    scale = run.step("factor", true_scale)
    product = run.step("product", _product(run, element, scale))
    values = run.step("result", mxref.round_to(product, trial.dtype).astype(np.float32))

    if dialect.overflow == "saturate":
        top = np.float32(largest(trial.dtype))
        # An element that is itself Inf may stay so.
        values = np.where(np.isinf(element) & (values == actual), values, np.clip(values, -top, top))
    if dialect.signed_zero is False:
        values = values + np.float32(0)
    free = np.isnan(values) & np.isnan(actual)
    if dialect.signed_zero is None:
        free |= values == actual
    if not dialect.exact and (true_scale * 2 * kind.max >= BEYOND_FLOAT32).any():
        free |= np.isfinite(true_element) & (np.abs(true_element * true_scale) >= BEYOND_FLOAT32)
    values = np.where(free, actual, values)
    return run.verdict(values, trial.scales, values.view(np.uint32) != actual.view(np.uint32))


def _product(run: Run, element: Array, scale: Array) -> Array:
    if not run.kind.is_nvfp4:
        return np.asarray(element * scale)
    step = nvfp4.PRODUCT_STEPS[run.dialect.product_step]
    return step(element.astype(np.float32), scale.astype(np.float32), nvfp4.factors(run.trial)).astype(np.float64)
