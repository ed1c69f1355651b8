"""One `Scaling` for each way of making scales."""

from functools import cache

from conformance._core.kind import Kind
from conformance._stages.scalings.base import Scaling
from conformance._stages.scalings.float_scales import FloatScales
from conformance._stages.scalings.power_of_two import PowerOfTwo
from conformance._stages.scalings.two_level import TwoLevel
from conformance._stages.scalings.zero_points import ZeroPoints

__all__ = ["Scaling", "scaling_of"]


@cache
def scaling_of(kind: Kind) -> Scaling:
    if kind.format is None:
        return Scaling(kind)
    if kind.has_zero_point:
        return ZeroPoints(kind)
    if kind.has_tensor_scale or kind.scale.name == "e4m3":
        return TwoLevel(kind)
    return FloatScales(kind) if kind.scale.has_zero else PowerOfTwo(kind)
