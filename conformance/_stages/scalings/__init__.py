"""One `Scaling` for each way of making scales."""

from functools import cache

from conformance._core.kind import Kind
from conformance._stages.scalings.base import Scaling
from conformance._stages.scalings.power_of_two import PowerOfTwo
from conformance._stages.scalings.two_level import TwoLevel

__all__ = ["Scaling", "scaling_of"]

_BY_NAME = {"power_of_two": ("e8m0", PowerOfTwo), "two_level": ("e4m3", TwoLevel)}
_BLOCK_SIZES = (8, 16, 32, 64, 128, 256)


@cache
def scaling_of(kind: Kind) -> Scaling:
    """Raises ValueError for a format that `mxref` serves and that no stage has a model of."""
    if kind.element.nonfinite == "fnuz":
        raise ValueError(f"format: {kind.name} cannot be checked, because its element has no negative zero")
    if (format := kind.format) is None:
        return Scaling(kind)
    scale, scaling = _BY_NAME.get(format.scaling, ("", Scaling))
    if (
        format.scale.name != scale
        or format.block_rows > 1
        or format.block_size not in _BLOCK_SIZES
        or not kind.element.signed
    ):
        raise ValueError(
            f"format: {kind.name} cannot be checked; a block must be one row of 8, 16 or up to 256 signed elements, "
            "under an e8m0 scale, or an e4m3 scale and a tensor scale"
        )
    return scaling(kind)
