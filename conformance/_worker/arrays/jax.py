"""JAX arrays, which are copies of the operands on JAX's own device."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from conformance._worker.arrays import Adapted, converting
from conformance._worker.arrays.numpy import as_numpy

_NOTE = (
    "JAX owns its arrays' memory, so there were no views, guard zones, poison, side streams or graphs: a stray load or"
    " store, a changed input or a result left unwritten may be missed."
)


def adapt(function: Callable[..., Any], device: str | None) -> Adapted | None:
    kind, _, index = (device or "").partition(":")
    try:
        place = jax.devices(kind or None)[int(index or 0)]
    except (RuntimeError, IndexError):
        return None

    def argument(value: object) -> object:
        value = as_numpy(value)
        return jax.device_put(value.copy(), place) if isinstance(value, np.ndarray) else value

    def result(value: object) -> object:
        return np.asarray(value) if isinstance(value, jax.Array) else value

    def on_device(*args: Any, **kwargs: Any) -> Any:
        with jax.default_device(place):
            return converting(function, argument, result)(*args, **kwargs)

    return Adapted(on_device, _NOTE, None if place.platform == "cpu" else place.device_kind)
