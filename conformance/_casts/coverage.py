"""Counts what a case held, in terms of the codes and scales that are right for it."""

import numpy as np

import mxref
from conformance._casts.kinds import values_of
from conformance._casts.model import Dialect, Trial
from conformance._core.case import Array
from conformance._core.operation import Coverage


@np.errstate(all="ignore")
def cover(trial: Trial, narrows: bool, dialect: Dialect, coverage: Coverage) -> None:
    kind, element = trial.kind, trial.kind.element
    codes, scales, classes = trial.matrix(trial.given), trial.scales, coverage.value_classes
    if narrows:
        x = codes
        classes.update({"NaN": int(np.isnan(x).sum()), "Inf": int(np.isinf(x).sum())})
        scales, quotients = _scaled(trial, dialect)
        quotients = quotients[np.isfinite(quotients)] if not np.isfinite(quotients).all() else quotients
        codes = mxref.encode(quotients, element, rounding="nearest_away")
        classes["tie"] += int(
            np.count_nonzero(codes != mxref.encode(quotients, element, rounding="nearest_toward_zero"))
        )
        classes["beyond the range"] += int(np.count_nonzero(np.abs(quotients) > element.max))
    before = coverage.codes.copy() if coverage.codes.size else 0
    coverage.add_codes(codes, element.bits)
    counts, values = coverage.codes - before, np.abs(values_of(element)[: 1 << element.bits])
    least_normal = 0 if element.is_integer else 2.0**element.emin
    named = {"zero": values == 0, "subnormal": (values > 0) & (values < least_normal)}
    named["normal"] = (values > 0) & (values >= least_normal) & np.isfinite(values)
    if not narrows:
        named |= {"NaN": np.isnan(values), "Inf": np.isinf(values)}
    classes.update({name: int(counts[chosen].sum()) for name, chosen in named.items()})
    for name in [name for name, count in classes.items() if not count]:
        del classes[name]
    if kind.format:
        coverage.add_scale_bytes(scales)
    coverage.dtypes[trial.dtype.name] += 1


def _scaled(trial: Trial, dialect: Dialect) -> tuple[Array, Array]:
    kind, x = trial.kind, trial.matrix(trial.given)
    if not kind.format:
        return trial.scales, x
    g = np.float32(trial.multiplier)
    if kind.is_nvfp4:
        scales = mxref.quantize(x, kind.format, tensor_scale=np.clip(g, 2.0**-126, 2.0**126)).scales
    else:
        scales = mxref.quantize(x, kind.format, scale_rule=dialect.threshold).scales
    divisors = (values_of(kind.scale)[scales] * g).astype(np.float32)[..., None]
    return scales, trial.matrix(trial.given / divisors / np.float32(kind.unit))
