"""One `Scaling` for each way of making scales."""

from functools import cache

from conformance._core.kind import Kind
from conformance._stages.scalings.base import Scaling
from conformance._stages.scalings.float_scales import FloatScales
from conformance._stages.scalings.power_of_two import PowerOfTwo
from conformance._stages.scalings.two_level import TwoLevel

__all__ = ["Scaling", "scaling_of"]

_BY_NAME = {"power_of_two": PowerOfTwo, "two_level": TwoLevel, "float": FloatScales}


@cache
def scaling_of(kind: Kind) -> Scaling:
    return _BY_NAME[kind.format.scaling](kind) if kind.format else Scaling(kind)
