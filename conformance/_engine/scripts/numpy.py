"""A script in NumPy, and one in JAX, which differs only in what the kernel is handed."""

from dataclasses import replace

from conformance._engine.scripts import Words

_IMPORTS = "import ml_dtypes  # It gives NumPy bfloat16 and FP8.\nimport numpy as np"
_JAX_HEAD = f"""import jax
{_IMPORTS}

device = jax.devices({{device!r}})[0]
jax.config.update("jax_default_device", device)"""

_PLACE = '''
def place(values, strides, offset, length, poison):
    """The values under these strides, in memory that otherwise holds the poison byte."""
    size, guard = values.itemsize, 1 << 16
    memory = np.full(2 * guard + length * size, poison, np.uint8)
    view = np.ndarray(values.shape, values.dtype, memory, guard + offset * size, [size * step for step in strides])
    placed.append((memory, view, poison))
    view[...] = values
    return view

placed = []
'''

_FAR = """
def far(values, strides, length):
    memory = np.empty(length, values.dtype)
    view = np.ndarray(values.shape, values.dtype, memory, 0, [values.itemsize * step for step in strides])
    view[...] = values
    return view
"""

_ALLOCATIONS = '''
def Poisoned(poison):
    """Fills the arrays that the kernel leaves empty."""
    from unittest import mock

    def filling(make):
        def made(*args, **kwargs):
            array = make(*args, **kwargs)
            array.ravel("K").view(np.uint8)[:] = poison
            return array
        return made

    return mock.patch.multiple(np, empty=filling(np.empty), empty_like=filling(np.empty_like))
'''

_COMPARE = """
def check(actual, expected, checked=True, tolerance=0.0, **naming):
    actual, expected = np.asarray(actual).flatten(), expected.flatten()
    if expected.dtype == np.uint8:
        actual = actual.view(np.uint8)
    assert actual.size == expected.size, f"{actual.size} values in place of {expected.size}"
    with np.errstate(all="ignore"):
        a, e = actual.astype(float), expected.astype(float)
        wrong = ~((a == e) | (np.isnan(a) & np.isnan(e)) | (abs(a - e) <= tolerance)) & checked
    at = np.flatnonzero(wrong)[:8]
    return [text for each in zip(at.tolist(), e[at].tolist(), a[at].tolist()) for text in describe(*each, **naming)]
"""

_BYTES = """
def as_bytes(results):
    return [np.asarray(part).tobytes() for part in results]
"""

_UNPACK = """
def unpack(text, dtype, shape):
    return np.frombuffer(bytearray(lzma.decompress(base64.b64decode(text))), dtype).reshape(shape)
"""

_STRAY_STORES = """for memory, view, poison in placed:
    view[...] = np.full(view.itemsize, poison, np.uint8).view(view.dtype)[0]
    assert (memory == poison).all(), f"a store outside the array of shape {view.shape}"
"""

NUMPY = Words(
    head=_IMPORTS,
    helpers={
        "place(": _PLACE,
        "far(": _FAR,
        "Poisoned(": _ALLOCATIONS,
        "check(": _COMPARE,
        "as_bytes(": _BYTES,
        "unpack(": _UNPACK,
    },
    dtype='np.dtype("{name}")',
    literal="np.array({values}, {dtype})",
    empty="np.empty({shape}, {dtype})",
    moved="{variable}.copy()",
    far="far({variable}, {strides}, {length})",
    decoy="np.zeros_like(t) if t.ndim > 1 else t",
    is_array='lambda part: hasattr(part, "__array__")',
    wait=(),
    stray_stores=_STRAY_STORES,
)

JAX = replace(
    NUMPY,
    head=_JAX_HEAD,
    moved="jax.device_put({variable}.copy(), device)",
    decoy="jax.numpy.zeros_like(t) if t.ndim > 1 else t",
    wait=("jax.block_until_ready(result)",),
)
