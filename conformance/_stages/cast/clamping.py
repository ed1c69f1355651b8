"""Elements that saturate early, on their way to codes or back."""

from collections.abc import Iterator
from functools import partial

import numpy as np

import mxref
from conformance._core.bug import Bug, Steps, bending, fitted
from conformance._core.case import Array
from conformance._core.numbers import commonest, values_of
from conformance._core.text import number_text


def low_clamps(element: mxref.Element, wrong: Array, step: str, unit: float = 1.0) -> Iterator[Bug]:
    """From the bare elements that came out `wrong`. In `step` an element of bare value 1 counts `unit`."""
    limit = commonest(np.abs(wrong[np.isfinite(wrong)]))
    if limit is None or not 1 <= limit < element.max:
        return
    sides = (("Elements", -limit, limit), ("Positive elements", -np.inf, limit), ("Negative elements", -limit, np.inf))
    # If only the last code of one sign is missing, that is one wrong code.
    is_one_code = limit == values_of(element)[element.max_code - 1]
    for words, low, high in sides[:1] if is_one_code else sides:
        summary = f"{words} saturate at {number_text(limit)}, not at {number_text(element.max)}."
        for keeps_inf in (False, True):
            clamp = partial(_clamped, low=low * unit, high=high * unit, keeps_inf=keeps_inf)
            yield fitted(bending("clamp-too-low", summary, **{step: clamp}))


def _clamped(values: Array, steps: Steps, low: float, high: float, keeps_inf: bool) -> Array:
    return np.where(np.isinf(values) & keeps_inf, values, np.clip(values, low, high))
