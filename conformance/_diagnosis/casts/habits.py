"""What a cast does where it is free: its order of float32 steps, its signs of zero, the scale of its empty blocks.

A habit is named for as long as every result keeps to it, so that it can be declared. It never makes a result wrong.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from conformance._core.bug import Bug
from conformance._core.case import Array
from conformance._stages.cast.stage import Cast
from conformance._stages.cast.trial import Choices, Comparison, Trial

# For fields of `Choices`, the values that every result so far has kept to.
Habits: TypeAlias = Mapping[str, Sequence[Any]]

_MOST_RUNS = 512


def kept(
    habits: Habits, stage: Cast, trial: Trial, comparison: Comparison, choices: Choices, conventions: Sequence[Bug] = ()
) -> Habits:
    """Without the values that, if they were declared, would make more of this trial wrong."""
    bugs = [bug for bug in conventions if bug.local]

    def fitting(name: str, values: Sequence[Any], telling: Array | None) -> list[Any]:
        if not values or telling is None or not telling.any():
            return list(values)
        rows, runs = np.nonzero(telling.any(axis=-1))
        # Every float32 scale tells something, so a part of them will do.
        step = -(-len(rows) // _MOST_RUNS) if name == "scale_step" and trial.kind.has_wide_scales else 1
        sample = trial.sample(rows[::step], runs[::step])
        is_right = ~stage.model(sample, choices, bugs).wrong if comparison.count else True
        return [
            v for v in values if not (stage.model(sample, replace(choices, **{name: v}), bugs).wrong & is_right).any()
        ]

    narrowed: dict[str, Sequence[Any]] = {}
    for name, values in habits.items():
        if name == "zero_block_scale":
            narrowed[name] = _zero_block_scales(values, trial)
        elif name == "signed_zero":
            narrowed[name] = [sign for v in values for sign in fitting(name, [v], _other_zeros(trial, signed=v))]
        else:
            narrowed[name] = fitting(name, values, comparison.telling.get(name))
    return narrowed


def _zero_block_scales(values: Sequence[int], trial: Trial) -> Sequence[int]:
    seen = set(np.unique(trial.scales[trial.amax == 0]).tolist()) if values else set()
    return [byte for byte in values if seen <= {byte}]


def _other_zeros(trial: Trial, signed: bool) -> Array:
    """The zero results whose sign is not that of their input if `signed`, or else not positive."""
    sign = np.uint8(trial.kind.sign_bit)
    if trial.narrows:
        is_zero, is_negative, was_negative = trial.actual | sign == sign, trial.actual == sign, np.signbit(trial.given)
    else:
        is_zero, is_negative, was_negative = trial.actual == 0, np.signbit(trial.actual), trial.given & sign != 0
    return np.asarray(is_zero & (is_negative != (was_negative & signed)))
