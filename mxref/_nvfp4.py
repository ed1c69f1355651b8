"""The float32 steps of NVFP4, in each library's order. `factor` is the divisor G for compressed-tensors, else g."""

import numpy as np

from mxref._arguments import Array, Codes
from mxref._elements import encode_piece, value_table, widen
from mxref._tiles import tiles
from mxref.formats import FORMATS

_NVFP4 = FORMATS["nvfp4"]
_NAN_SCALE = 0x7F
_ONE = np.float32(1)
_ELEMENT_MAX = np.float32(_NVFP4.element.max)
_RANGE = np.float32(_NVFP4.element.max * _NVFP4.scale.max)
_FLOAT32 = np.finfo(np.float32)


def default_factor(x: Array, order: str) -> np.float32:
    """The factor that takes the largest finite magnitude to the top of the range; never zero or Inf."""
    amax = np.float32(0)
    for index in tiles(x.shape):
        magnitude = np.abs(widen(x[index]).astype(np.float32, copy=False))
        largest = magnitude.max()
        amax = max(amax, largest if np.isfinite(largest) else magnitude.max(where=np.isfinite(magnitude), initial=0))
    if amax == 0:
        return _ONE
    factor = _ONE / amax * _RANGE if order == "compressed_tensors" else amax / _RANGE
    return np.float32(np.clip(factor, _FLOAT32.smallest_subnormal, _FLOAT32.max))


def block_scales(amax: Array, factor: Array, order: str) -> Codes:
    if order == "modelopt":
        wanted = np.where(amax == 0, _ONE, amax / (_ELEMENT_MAX * factor))
    elif order == "torchao":
        wanted = np.maximum(amax / _ELEMENT_MAX / factor, np.float32(2.0**_NVFP4.scale.emin))
    else:
        wanted = factor * (amax / _ELEMENT_MAX)
    scales = encode_piece(wanted, _NVFP4.scale)
    if order == "compressed_tensors":
        scales[scales == 0] = 0x20
    scales[~np.isfinite(amax)] = _NAN_SCALE
    return scales


def quotients(blocks: Array, scales: Codes, factor: Array, order: str) -> Array:
    """What is encoded as e2m1. Zeros stay zeros, and a block whose divisor is zero becomes zeros, signs kept."""
    scale = value_table(_NVFP4.scale)[scales]
    if order == "torchao":
        multiplier = _ONE / factor / scale
        result = blocks * np.where(scale == 0, np.float32(0), multiplier)
        if np.isinf(multiplier).any():
            result = np.where(blocks == 0, blocks, result)
    else:
        divisor = scale * factor if order == "modelopt" else scale / factor
        result = blocks / np.where(divisor == 0, np.float32(np.inf), divisor)
    return np.asarray(result)
