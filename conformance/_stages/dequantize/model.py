"""The model of decoding. Its steps, in order: fetched, scale_bytes, zero_codes, code, byte, element, zero_point, factor
and product.

Codes are (rows, runs, width), and scales and zero points (rows, runs, 1). A GEMM's operands go through the same steps.
"""

from collections.abc import Sequence

import numpy as np

from conformance._core.bug import Bug, Steps
from conformance._core.case import Array
from conformance._core.numbers import BEYOND_FLOAT32, largest, quietly
from conformance._stages.cast.trial import CastSteps, Choices, Comparison, Trial
from conformance._stages.rounding import to_output
from conformance._stages.scalings import scaling_of


def fetch(steps: Steps, codes: Array, scales: Array) -> tuple[Array, Array]:
    """The codes and the scale bytes that are used at each place. This needs the whole matrix."""
    return steps.step("fetched", codes), steps.step("scale_bytes", scales)


def fetch_zero_points(steps: Steps, zero_points: Array | None) -> Array | None:
    return None if zero_points is None else steps.step("zero_codes", zero_points)


def decode(steps: Steps, codes: Array, scales: Array, zero_points: Array | None = None) -> tuple[Array, Array]:
    """The values of the elements, less any zero points, and of the scales. This can take any part of a matrix."""
    codes, scales = steps.step("code", codes), steps.step("byte", scales)
    element = steps.step("element", steps.kind.table.take(codes))
    if zero_points is not None:
        element = element - steps.step("zero_point", steps.kind.table.take(zero_points))
    return element, steps.step("factor", steps.kind.scale_values(scales))


@quietly
def to_floats(trial: Trial, choices: Choices, bugs: Sequence[Bug] = ()) -> Comparison:
    steps = CastSteps(trial, choices, bugs)
    trial, choices, kind, actual = steps.trial, steps.choices, steps.kind, trial.actual
    codes, scales = fetch(steps, trial.given, trial.scales)
    element, factor = decode(steps, codes, scales, fetch_zero_points(steps, trial.zero_points))
    values, *others = (_result(steps, element, end) for end in scaling_of(kind).multiply(steps, element, factor))
    for other in others:
        steps.telling["product_step"] = (values != other) & ~np.isnan(values)
        is_between = (np.minimum(values, other) <= actual) & (actual <= np.maximum(values, other))
        values = np.where(is_between & (actual != values), actual, values)
    if choices.signed_zero is False:
        values = values + np.float32(0)
    free = np.isnan(values) & np.isnan(actual)
    if choices.signed_zero is None:
        free |= values == actual
    true_scale = np.abs(kind.scale_values(scales))
    if not choices.exact and (true_scale * 4 * kind.max >= BEYOND_FLOAT32).any():
        true_element = np.abs(kind.table[trial.given])
        if trial.zero_points is not None:
            true_element = true_element + np.abs(kind.table[trial.zero_points])
        free |= np.isfinite(true_element) & (true_element * true_scale >= BEYOND_FLOAT32)
    values = np.where(free, actual, values)
    return steps.comparison(values, trial.scales, values.view(np.uint32) != actual.view(np.uint32))


def _result(steps: CastSteps, element: Array, product: Array) -> Array:
    values = to_output(steps, steps.step("product", product)).astype(np.float32)
    if steps.choices.overflow != "saturate":
        return values
    top = np.float32(largest(steps.dtype))
    # An element that is itself Inf may stay so.
    return np.where(np.isinf(element) & (values == steps.trial.actual), values, np.clip(values, -top, top))
