"""A least amax or a least scale, with which a quantizer guards against dividing by zero."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from conformance._core.case import Array
from conformance._stages.cast.trial import Answer, Choices, Trial

# Each keyword, and the field of `Choices` that it sets.
FIELDS = {"least_amax": "least_amax", "least_scale": "least_scale_value"}
# A guard above both of these would spoil ordinary weights. It is a fault unless it is declared.
MOST_AMAX, MOST_SCALE = 2.0**-4, 2.0**-13


def declared(options: Mapping[str, Any]) -> Answer:
    return {name: options[keyword] for keyword, name in FIELDS.items() if keyword in options}


def described(choices: Choices) -> dict[str, str]:
    return {keyword: repr(value) for keyword, name in FIELDS.items() if (value := getattr(choices, name))}


def may_hold(trial: Trial) -> Array:
    """The blocks that are small enough for a guard, and not empty."""
    kind, amax = trial.kind, trial.amax
    most_scale = max(MOST_SCALE, 2.0**kind.scale.emin)
    return np.asarray(
        (amax > 0) & np.isfinite(amax) & ((amax <= MOST_AMAX) | (kind.scale_values(trial.scales) <= most_scale))
    )


def guesses(trials: Sequence[Trial], top: float) -> Iterator[Answer]:
    """The round numbers that may stand behind the least scale of these blocks, the roundest first."""
    kind = trials[0].kind
    scales = np.concatenate([kind.scale_values(trial.scales).ravel() for trial in trials])
    scale = float(scales.min(where=scales > 0, initial=np.inf))
    amax = scale * top * float(trials[0].multiplier)
    if not (0 < amax <= MOST_AMAX or scale <= max(MOST_SCALE, 2.0**kind.scale.emin)) or not 0 < amax < math.inf:
        return
    for of_amax, of_scale in zip(_round_numbers(amax), _round_numbers(scale), strict=True):
        yield from ({"least_amax": of_amax}, {"least_scale_value": of_scale})


def _round_numbers(value: float) -> list[float]:
    """A power of ten that may have been rounded up to `value`, and the nearest power of two and single digit."""
    return [float(f"1e{math.floor(math.log10(value * 1.1))}"), 2.0 ** round(math.log2(value)), float(f"{value:.1g}")]
