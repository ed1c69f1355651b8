"""The quantize stage: its keywords, its lawful choices, and how a subject's result becomes a trial."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import mxref
from conformance._core.bug import Bug
from conformance._core.case import Array, Case, Outputs, bits_of
from conformance._core.causes import Cause, cause
from conformance._core.judgement import Coverage, Expected
from conformance._core.keywords import Keywords, flag, named, number, one_of, only_if, or_varies
from conformance._core.numbers import finite_amax, in_blocks, through, widen
from conformance._core.operation import Level, Operation
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._core.text import number_text
from conformance._stages.cast import placement, scrambling
from conformance._stages.cast.stage import Cast, cover_codes, nearness_to_ties
from conformance._stages.cast.trial import (
    ANY,
    STOCHASTIC,
    Answer,
    Choices,
    Comparison,
    Questions,
    Trial,
    question,
    quotients,
)
from conformance._stages.quantize import bugs_of_amax, bugs_of_rounding, bugs_of_scale, stochastic
from conformance._stages.quantize.cases import FloatCases
from conformance._stages.quantize.model import SCALE_SLACK, SEARCH_RANGE, narrow
from conformance._stages.scalings import floors, orders

# Below this largest magnitude, the float32 steps to and from a tensor scale underflow.
_LEAST_AMAX = 2.0**-100


class Quantize(Cast):
    narrows = True
    model = staticmethod(narrow)
    fitted_causes = ("clamp-too-low", "threshold-misplaced", "wrong-code", "rounding-strays", stochastic.BIASED)
    fitted_causes_of_scales = (
        "nan-lost", "nan-spoils-block", "inf-lost", "zero-block-nan", "amax-rounded", "amax-without-abs",
        "amax-epsilon", "amax-wrong-block", "amax-lane-skipped", "amax-includes-padding", "scale-clamped", "scale-bias",
        "scale-misapplied", "scale-unrounded", "scale-byte-misread", "scale-offset", "scale-zero-as-zero",
        "padding-nonzero", "scale-rule",
    )  # fmt: skip

    def keywords(self) -> Keywords:
        kind, name, has_nan = self.kind, self.kind.name, self.kind.element.nan_code is not None
        is_signed_integer = kind.element.is_integer and kind.element.signed and not kind.has_zero_point
        keywords = {
            "rounding": named(*mxref.ROUNDINGS, STOCHASTIC),
            "symmetric": only_if(is_signed_integer, flag, name, "signed integer elements"),
            "exact": flag,
            "signed_zero": or_varies(flag),
        }
        if not kind.scaled:
            keeps_inf = only_if(has_nan, flag, name, "elements that have Inf or NaN")
            subnormals_up = only_if(not kind.element.has_zero, flag, name, "e8m0")
            return {**keywords, "saturate": self._saturate, "keeps_inf": keeps_inf, "subnormals_up": subnormals_up}
        return {
            **keywords,
            "scale_rule": self._scale_rule,
            "nvfp4_order": only_if(False, flag, name, "nvfp4"),
            "zero_block_scale": only_if(not kind.has_wide_scales, or_varies(self._scale_byte), name, "one-byte scales"),
            "inf_blocks": named("nan", "saturate"),
            **dict.fromkeys(floors.FIELDS if self.scaling.has_floors else (), number),
            **self.scaling.keywords(narrows=True),
        }

    def _saturate(self, keyword: str, value: object) -> bool:
        if value is False and self.kind.element.nan_code is None:
            name = self.kind.name
            raise ValueError(f"{keyword}: {name} has neither Inf nor NaN to overflow to, so it always saturates")
        return flag(keyword, value)

    def _scale_rule(self, keyword: str, value: Any) -> str | float | None:
        assert self.kind.format is not None
        if str(value).strip().lower() == ANY:
            return ANY
        if "threshold" in self.questions():
            if isinstance(value, str) and (printed := re.fullmatch(r"threshold (\d\.\d+)", value)):
                value = float(printed[1])
            self.kind.format.threshold(value)
            return mxref.get_scale_rule(value) if isinstance(value, str) else float(value)
        if str(value).lower() == "floor":
            # As in `mxref.quantize`, the default rule may be passed for every format.
            return None
        if answers := self.questions().get(keyword):
            return one_of(keyword, "round_up" if value == "rceil" else value, [answer[keyword] for answer in answers])
        meant_for = "formats with e8m0 or float scales; nvfp4 takes nvfp4_order"
        raise ValueError(f"{keyword}: {self.kind.name} has no such choice; it is for {meant_for}")

    def _scale_byte(self, keyword: str, value: object) -> int:
        if isinstance(value, str) and re.fullmatch(r"[0-9]{1,3}", value):
            value = int(value)
        if type(value) is not int or not 0 <= value <= self.kind.scale.max_code:
            raise ValueError(f"{keyword}: expected a byte from 0 to {self.kind.scale.max_code}, got {value!r}")
        return value

    def questions(self) -> Questions:
        element = self.kind.element
        questions = (
            question("symmetric", (True, False))
            if element.is_integer and element.signed and not self.kind.has_zero_point
            else {}
        )
        if self.kind.scaled:
            return questions | self.scaling.questions(narrows=True) | question("inf_blocks", ("nan", "saturate"))
        if not element.has_zero:
            questions |= question("rounding", ("nearest_away", "down", "up")) | question("subnormals_up", (False, True))
        if element.nan_code is not None:
            questions |= question("saturate", (True, False)) | question("keeps_inf", (False, True))
        return questions

    def cases(self, operation: Operation, dialect: Any, level: Level) -> FloatCases:
        return FloatCases(operation, self.parameter, level, dialect.choices.scale_to)

    def trial(self, signature: Signature, case: Case, result: Tensor | None) -> Trial:
        x = signature.inputs[0].tensor(case).array
        if result is None:
            result = Tensor.of_codes(self.kind, np.zeros(x.shape, np.uint8))
            if self.kind.has_tensor_scale:
                given = self.parameter.given_tensor_scale
                result = result.with_tensor_scale(case.arrays[given] if given else self._own_tensor_scale(widen(x)))
        trial = Trial.of(self.parameter, result, x, narrows=True)
        if "low" not in case.arrays:
            return trial
        # The input of a fused kernel's cast is known only within bounds.
        low, high = (in_blocks(case.arrays[end], self.kind.width) for end in ("low", "high"))
        return replace(trial, bounds=(low, high))

    def admitted(self, trial: Trial, outputs: Outputs, choices: Choices) -> tuple[Trial, list[Cause]]:
        causes = [*stochastic.bias(trial)] if choices.rounding == STOCHASTIC else []
        if self.kind.is_packed and trial.length % 2 and not (self.parameter.layouts[0] or self.kind.has_zero_point):
            last, is_scaled = outputs[0].view(np.uint8)[:, -1], self.kind.scale_values(trial.scales[:, -1, 0]) > 0
            if ((last > 0x0F) if choices.exact else (last & 0x70 > 0) & is_scaled).any():
                causes.append(cause("padding-nonzero", "The spare nibble after a row of odd length is not zero."))
        is_returned = self.parameter.returns_tensor_scale
        if not (is_returned or trial.from_amax):
            return trial, causes
        amax = np.abs(trial.bounds or trial.given).max()
        # A tensor scale lawfully spoils the tensor if it passes a NaN or Inf on, or if float32 cannot hold it.
        passes_on = not (np.isfinite(amax) or 0 < trial.factor < np.inf)
        if not choices.exact and (passes_on or (is_returned and 0 < amax < _LEAST_AMAX)):
            given, scales = np.full_like(trial.given, np.nan), np.full_like(trial.scales, self.kind.nan_scale)
            return replace(trial, given=given, scales=scales, factor=1.0), causes
        # Against a NaN or an Inf any guard will do, since the blocks are judged under the scale that is returned.
        if not is_returned or not (np.isfinite(amax) or choices.exact):
            return trial, causes
        return trial, [*causes, *self._wrong_tensor_scale(trial, choices)]

    def _own_tensor_scale(self, x: Array) -> float:
        """In the form that the subject returns."""
        amax, top = finite_amax(x), self.kind.range
        if self.parameter.from_amax:
            return amax
        factor = (top / amax if self.parameter.divides else amax / top) if amax else 1
        return float(np.float32(np.clip(factor, 2.0**-149, np.finfo(np.float32).max)))

    def _wrong_tensor_scale(self, trial: Trial, choices: Choices) -> list[Cause]:
        factor, wanted = trial.factor, self._own_tensor_scale(trial.given)
        if trial.from_amax:
            factor = float(np.float32(factor * self.kind.range))
        if not trial.given.any():
            # Zeros times anything finite are zeros.
            lawful = (factor > 0) if trial.divides else np.isfinite(factor)
        else:
            # Behind a formula, the largest magnitude is known only to lie between two ends.
            ends = [self._own_tensor_scale(x) for x in trial.extremes] if trial.bounds else [wanted]
            is_near = min(ends) * (1 - orders.RADIUS) <= factor <= max(ends) * (1 + orders.RADIUS)
            if choices.scale_rule == ANY:
                # A search leaves its block scales room to grow.
                is_near = 1 / max(SEARCH_RANGE) <= factor / wanted <= max(SEARCH_RANGE)
            lawful = is_near or factor in through(np.array([wanted, *ends]), trial.dtype)
        summary = f"It returns the tensor scale {number_text(factor)}, where {number_text(wanted)} is expected."
        return [] if lawful else [cause("tensor-scale-choice", summary)]

    def bugs(self) -> Sequence[Bug]:
        return *placement.fixed(self.parameter, narrows=True), *bugs_of_rounding.fixed(self.kind)

    def observed_bugs(self, trial: Trial, comparison: Comparison, choices: Choices, declared: Answer) -> Iterator[Bug]:
        yield from placement.observed(trial, comparison)
        yield from scrambling.observed(self.parameter, trial, comparison)
        yield from bugs_of_rounding.observed(trial, comparison)
        yield from [stochastic.STRAYING] if choices.rounding == STOCHASTIC else []
        if comparison.wrong_scales.any():
            yield from self.scaling.choosing_bugs(trial, comparison, choices, declared)
            yield from bugs_of_amax.observed(trial, comparison)
            yield from [bugs_of_scale.SEARCHED_TOO_FAR] if choices.scale_rule == ANY else []
        if self.kind.scaled:
            yield from bugs_of_amax.of_nonfinite(self.kind)
            yield from bugs_of_scale.observed(trial, comparison)

    def expected(self, trial: Trial, comparison: Comparison, choices: Choices) -> list[Expected | None]:
        kind = self.kind

        def stored(codes: Array, scales: Array, zero_points: Array | None) -> list[Array]:
            tensor = Tensor(kind, trial.matrix(codes).astype(np.uint8)).with_scales(kind.per_block(scales[..., 0]))
            tensor = tensor if zero_points is None else tensor.with_zero_points(kind.per_block(zero_points[..., 0]))
            return tensor.to_arguments(self.parameter.layouts)

        # A code or a scale is free if the model follows a changed result there.
        free_codes, free_scales = np.zeros(trial.actual.shape, bool), np.zeros(trial.scales.shape, bool)
        # A float32 scale is as good as fixed if it may move only in its last bits.
        is_fine = kind.scaled and kind.scale.bits == 32
        mended = replace(trial, actual=comparison.values, scales=comparison.scales, zero_points=comparison.zero_points)
        for step in np.array([1, -1]):
            codes = (mended.actual + step.astype(np.uint8)) & np.uint8((1 << kind.element.bits) - 1)
            free_codes |= narrow(replace(mended, actual=codes), choices).values == codes
            scales = mended.scales + (step * (16 * SCALE_SLACK if is_fine else 1)).astype(mended.scales.dtype)
            free_scales |= narrow(replace(mended, scales=scales), choices).scales == scales
            if mended.zero_points is not None:
                moved = mended.zero_points + step.astype(np.uint8)
                # A subject that has one of two lawful zero points will keep it.
                is_lawful = narrow(replace(mended, zero_points=moved), choices).zero_points == moved
                free_scales |= is_lawful & comparison.wrong_scales
        # The codes follow the scale, unless they are zero under any.
        free_codes |= free_scales & ((trial.given != 0) | kind.has_zero_point) & kind.scaled
        if kind.scaled and not kind.has_zero_point:
            # Any number is lawful under a zero scale, but whatever mends a zero block's NaN gives zero.
            free_codes &= ~(comparison.wrong & (trial.amax == 0) & ~np.signbit(trial.given))
        free = map(bits_of, stored(free_codes, free_scales, free_scales))
        right = stored(mended.actual & 0x0F if kind.is_packed else mended.actual, mended.scales, mended.zero_points)
        expected: list[Expected | None] = [
            Expected(values, mask == 0 if mask.any() else None, _slack(values))
            for values, mask in zip(right, free, strict=True)
        ]
        if self.parameter.returns_tensor_scale:
            own = np.array([self._own_tensor_scale(trial.given)], np.float32)
            expected.append(Expected(own, tolerance=own * 2.0**-7) if trial.given.any() else None)
        return expected

    def pressure(self, trial: Trial) -> float:
        element = self.kind.element
        return nearness_to_ties(quotients(trial, trial.scales), element.fraction_bits, element.emin)

    def cover(self, operation: Operation, case: Case, dialect: Any, coverage: Coverage) -> None:
        """Counts the codes and the scales that are right for the case."""
        trial, kind = self.trial(operation.signature, case, None), self.kind
        scaled = x = trial.matrix(trial.given)
        if kind.format:
            keywords = self.scaling.reference_keywords(dialect.choices, float(trial.multiplier))
            mx = mxref.quantize(x if kind.element.signed or kind.has_zero_point else np.abs(x), kind.format, **keywords)
            right = Tensor(kind, mx.codes, bits_of(mx.scales))
            coverage.add_scale_bytes(kind.scale_bytes(right.scales))
            divisors = (right.factors() * np.float32(trial.multiplier)).astype(np.float32)[..., None]
            offsets = (
                np.float32(0)
                if mx.zero_points is None
                else mxref.decode(right.per_run(mx.zero_points), kind.element)[..., None]
            )
            scaled = trial.matrix(trial.given / divisors / np.float32(kind.unit) + offsets)
        scaled = scaled if np.isfinite(scaled).all() else scaled[np.isfinite(scaled)]
        codes = mxref.encode(scaled, kind.element, rounding="nearest_away")
        ties = codes != mxref.encode(scaled, kind.element, rounding="nearest_toward_zero")
        classes = {"NaN": np.isnan(x), "Inf": np.isinf(x), "tie": ties}
        classes["beyond the range"] = np.abs(scaled) > kind.element.max
        coverage.add_classes({name: np.count_nonzero(mask) for name, mask in classes.items()})
        cover_codes(kind, codes, coverage)


def _slack(part: Array) -> Array | None:
    """How far the order of steps may move each float32 scale."""
    return np.nan_to_num(np.abs(part), posinf=0) * orders.RADIUS if part.dtype == np.float32 else None
