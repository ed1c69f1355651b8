"""The model of encode and quantize.

Its steps, in order: input, amax, exponent (MX) or wanted (NVFP4), scale, divisor, quotient, codes, placed,
stored.
"""

from collections.abc import Sequence

import numpy as np

import mxref
from conformance._casts import nvfp4
from conformance._casts.kinds import BEYOND_FLOAT32, Kind, values_of
from conformance._casts.model import Dialect, Fault, Run, Trial, Verdict, commonest
from conformance._core.case import Array


@np.errstate(all="ignore")
def narrow(trial: Trial, dialect: Dialect, faults: Sequence[Fault] = ()) -> Verdict:
    run = Run(trial, dialect, faults)
    trial = run.trial
    x = run.step("input", trial.given)
    scales = trial.scales
    if run.kind.format:
        run.step("amax", np.abs(x).max(axis=-1, keepdims=True))
        scales = run.step("scale", _scales(run))
        divisor = run.step("divisor", values_of(run.kind.scale)[scales])
        x = _quotient(run, x, divisor)
    quotient = run.step("quotient", x)
    codes = _lawful_codes(run, run.step("placed", run.step("codes", encoded(run, quotient))))
    if run.kind.format:
        codes, scales = _lawful_blocks(run, codes, scales)
    scales = run.step("stored", scales)
    return run.verdict(codes, scales, codes != trial.actual)


def encoded(run: Run, quotient: Array, rounding: str | None = None) -> Array:
    """The reference's codes in the run's dialect. NaN gives 0 where it has no code."""
    element, dialect = run.kind.element, run.dialect
    if element.nan_code is None:
        quotient = np.where(np.isnan(quotient), 0, quotient)
    if element.is_integer and dialect.symmetric:
        quotient = np.maximum(quotient, -element.max)
    codes = mxref.encode(quotient, element, rounding=rounding or dialect.rounding, saturate=dialect.saturate)
    if dialect.subnormals_up:
        codes[(quotient > element.least) & (quotient < 2 * element.least)] = 1
    if dialect.keeps_inf:
        infinite = np.isinf(quotient)
        codes[infinite] = mxref.encode(quotient[infinite], element, saturate=False)
    return codes


@np.errstate(all="ignore")
def quotients(trial: Trial, scales: Array) -> Array:
    """The inputs in units of the bare element under these scale bytes, in float64."""
    kind = trial.kind
    divisors = values_of(kind.scale)[scales] * kind.unit * trial.multiplier if kind.format else np.float64(1)
    return np.asarray(trial.given / divisors)


def significands(kind: Kind, amax: Array) -> tuple[Array, Array]:
    """The significand of each largest magnitude, and its scale byte by the floor rule before any clamp."""
    half, exponent = np.frexp(amax.astype(np.float64))
    return 2 * half, np.where(amax == 0, 0, exponent - 1 - kind.emax + kind.scale.bias)


def _scales(run: Run) -> Array:
    kind, dialect, amax, actual = run.kind, run.dialect, run["amax"], run.trial.scales
    empty = amax == 0
    if kind.is_nvfp4:
        wanted = run.step("wanted", nvfp4.SCALE_STEPS[dialect.scale_step](amax, nvfp4.factors(run.trial)))
        scales = nvfp4.LEAST_SCALES[dialect.least_scale](mxref.encode(wanted, kind.scale))
        # Where the quotient underflows float32, a library cannot tell the block from one of zeros.
        empty = empty | ((wanted == 0) & (not dialect.exact))
        top = kind.scale.max_code
    else:
        significand, exponent = significands(kind, amax)
        exponent = run.step("exponent", exponent + (significand >= dialect.threshold))
        scales = np.clip(exponent, 0, kind.scale.max_code).astype(np.uint8)
        top = kind.scale.max_code - kind.emax
    nan_byte = np.uint8(kind.scale.max_code + 1)
    actual_is_nan = np.isnan(values_of(kind.scale)[actual])
    scales = np.where(np.isfinite(amax), scales, np.where(actual_is_nan, actual, nan_byte))
    if dialect.inf_blocks == "saturate":
        scales = np.where(np.isinf(amax), np.clip(actual, top, kind.scale.max_code), scales)
    if dialect.zero_block_scale is not None:
        return np.where(amax == 0, np.uint8(dialect.zero_block_scale), scales)
    usual = np.uint8(nvfp4.ZERO_BLOCK_SCALES["modelopt"] if kind.is_nvfp4 else 0)
    chosen = np.where(actual_is_nan, usual, actual)
    if dialect.seen_zero_block_scale is not None and (amax == 0).any():
        only_looks_empty = (amax == 0) & run.trial.given.any(axis=-1, keepdims=True)
        chosen = np.where(only_looks_empty, np.uint8(dialect.seen_zero_block_scale), chosen)
    return np.where(empty, chosen, scales)


def _quotient(run: Run, x: Array, divisor: Array) -> Array:
    if run.kind.is_nvfp4:
        step = nvfp4.ELEMENT_STEPS[run.dialect.element_step]
        quotient = step(x, divisor.astype(np.float32), nvfp4.factors(run.trial))
        return np.where((x == 0) | (divisor == 0), np.copysign(0, x), quotient)
    quotient = x / (divisor * run.kind.unit)
    # Exact in float32 but for an underflow, which only the directed roundings notice.
    return np.asarray(quotient.astype(np.float32) if run.dialect.rounding.startswith("nearest") else quotient)


def _lawful_codes(run: Run, codes: Array) -> Array:
    """Take the actual code wherever it differs only in a way that the subject is free to."""
    kind, dialect, actual = run.kind, run.dialect, run.trial.actual
    table = values_of(kind.element)
    if dialect.signed_zero is False and kind.sign_bit:
        codes = np.where(codes == kind.sign_bit, np.uint8(0), codes)
    free = np.zeros(codes.shape, bool)
    if dialect.signed_zero is None and kind.sign_bit:
        free |= ((codes | actual) | kind.sign_bit) == kind.sign_bit
    if kind.element.nan_code is not None:
        is_nan = np.isnan(table)
        free |= is_nan[codes] & is_nan[actual]
    if not kind.element.has_zero and not dialect.exact:
        free |= run.trial.given <= 0
    return np.where(free, actual, codes)


def _lawful_blocks(run: Run, codes: Array, scales: Array) -> tuple[Array, Array]:
    """The same for what depends on the scale."""
    kind, trial = run.kind, run.trial
    table, scale = values_of(kind.element) * kind.unit, values_of(kind.scale)[scales]
    # Under a finite scale only a fault makes NaN. It may then become any one code, with either sign.
    if (made_nan := np.isnan(run["quotient"]) & ~np.isnan(scale)).any():
        magnitudes = trial.actual & ~np.uint8(kind.sign_bit)
        codes = np.where(made_nan & (magnitudes == commonest(magnitudes[made_nan])), trial.actual, codes)
    if run.dialect.exact:
        return np.where(np.isnan(scale), np.uint8(0), codes), scales
    codes = np.where(np.isnan(scale) | (scale == 0) | (trial.factor == 0), trial.actual, codes)
    if (scale * kind.max >= BEYOND_FLOAT32).any():
        beyond = (np.abs(table[codes] * scale) >= BEYOND_FLOAT32).any(axis=-1, keepdims=True) & np.isfinite(run["amax"])
        codes, scales = np.where(beyond, trial.actual, codes), np.where(beyond, trial.scales, scales)
    if np.isinf(run["amax"]).any():
        returned = table[trial.actual] * scale * np.sign(run["input"])
        still_large = np.isinf(run["input"]) & ~(returned < BEYOND_FLOAT32)
        codes = np.where(still_large, trial.actual, codes)
    return codes, scales
