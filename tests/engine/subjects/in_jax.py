"""Subjects that take and return JAX's arrays."""

import jax
import jax.numpy as jnp

import conformance


@conformance.subject("decode", "e4m3", arrays="jax", dtypes="bfloat16")
@jax.jit(static_argnums=1)
def jax_decode(codes, dtype):
    return codes.view(jnp.float8_e4m3fn).astype(dtype)


@conformance.subject("encode", "e4m3", arrays="jax", dtypes="bfloat16", finite=True)
@jax.jit
def clamps_too_low(x):
    return jnp.clip(x, -240, 240).astype(jnp.float8_e4m3fn)
