"""The steps of fused kernels that inference libraries ship, written again in NumPy's float32."""

import ml_dtypes
import numpy as np

import mxref

F32 = np.float32


def rounder(like, *wanted):
    """`bf(value, name)` rounds to the input's dtype if the kernel does so at that place."""
    return lambda value, name: value.astype(like.dtype).astype(F32) if name in wanted else value


def fast_exp(x):
    return np.exp2(x * F32(np.log2(np.e)))


def rough_tanh(x):
    return np.tanh(x).astype(np.float16).astype(F32)


SILUS = {
    "divides": lambda x: x / (1 + np.exp(-x)),
    "multiplies": lambda x: x * (1 / (1 + fast_exp(-x))),
    "tanh.approx": lambda x: x / 2 * (1 + rough_tanh(x / 2)),
}


def to_format(format, **keywords):
    def cast(y, **tensor_scale):
        mx, element = mxref.quantize(y, format, **keywords, **tensor_scale), mxref.get_format(format).element
        return mxref.pack(mx.codes, element) if element.bits == 4 else mx.codes, mx.scales

    return cast


def to_fp8(width=None, least_amax=0.0, least_scale=0.0):
    """By groups of `width` or by rows, with a guard for a zero block."""

    def cast(y):
        groups = y.reshape(len(y), -1, width or y.shape[1])
        scales = np.maximum(np.abs(groups).max(-1), F32(least_amax)) * F32(1 / 448)
        scales = np.maximum(scales, F32(least_scale))
        return np.clip(groups / scales[..., None], -448, 448).astype(ml_dtypes.float8_e4m3fn).reshape(y.shape), scales

    return cast


def to_static_fp8(y, scale):
    return np.clip(y * (1 / scale), -448, 448).astype(ml_dtypes.float8_e4m3fn)


def silu_mul(silu, cast, *rounds):
    def kernel(gate, up, *args, **keywords):
        bf = rounder(gate, *rounds)
        return cast(bf(bf(SILUS[silu](gate.astype(F32)), "silu") * up.astype(F32), "result"), *args, **keywords)

    return kernel


def rms_norm(cast, *rounds):
    def kernel(x, weight, eps, *args, total=None, **keywords):
        bf, w = rounder(x, *rounds), weight.astype(F32)
        total = x.astype(F32) if total is None else total
        # Summed one lane of a warp at a time.
        squares = sum((total[:, lane::32] ** 2).sum(-1, keepdims=True) for lane in range(32))
        r = 1 / np.sqrt(squares * F32(1 / x.shape[1]) + F32(eps))
        total = bf(total, "stored sum")
        y = bf(total * w, "x·weight") * r if "x·weight" in rounds else bf(total * r, "normalized") * w
        return cast(bf(y, "result"), *args, **keywords)

    return kernel


def add_rms_norm(cast, *rounds):
    def kernel(x, residual, weight, eps):
        total = x.astype(F32) + residual.astype(F32)
        normed = rms_norm(cast, *rounds)(x, weight, eps, total=rounder(x, *rounds)(total, "sum"))
        return *normed, total.astype(x.dtype)

    return kernel
