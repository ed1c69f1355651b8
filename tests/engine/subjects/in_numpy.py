"""Subjects that take and return NumPy's arrays."""

import ctypes
import functools

import numpy as np

import conformance
import mxref

encoder = functools.partial(conformance.subject, "encode", "e4m3", arrays="numpy", dtypes="bfloat16")


@conformance.subject("quantize", "nvfp4", arrays="numpy", tensor_scale="returned")
def quantize(x):
    assert type(x) is np.ndarray
    mx = mxref.quantize(x, "nvfp4")
    return mxref.pack(mx.codes, "e2m1"), mx.scales, mx.tensor_scale


@conformance.subject("decode", "e5m2", arrays="numpy")
def decode(codes, dtype):
    return mxref.decode(codes, "e5m2").astype(dtype)


@encoder()
def truncates(x):
    return mxref.encode(x, "e4m3", rounding="toward_zero")


@encoder(strided="transposed")
def reads_in_memory_order(x):
    return mxref.encode(x.ravel("K").reshape(x.shape), "e4m3")


@encoder(strided=False)
def negates_in_place(x):
    codes = mxref.encode(x, "e4m3")
    np.negative(x, out=x)
    return codes


@encoder(strided=False)
def stores_past_its_input(x):
    ctypes.memset(x.ctypes.data + x.nbytes, 1, 1)
    return mxref.encode(x, "e4m3")
