"""The calling conventions: a case becomes arguments, and results become a trial or a hint about the wiring."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

import mxref
from conformance._casts import options
from conformance._casts.causes import cause
from conformance._casts.kinds import FLOATS, Kind, in_blocks, through
from conformance._casts.model import Trial, Verdict
from conformance._core.case import Argument, Array, Call, Case, DType, Operand, Outputs
from conformance._core.errors import InputError
from conformance._core.operation import Cause, Expected
from conformance._core.text import number_text

NVFP4_RANGE = 2688.0
# Below this largest magnitude, the float32 steps to and from a tensor scale underflow.
_LEAST_AMAX = 2.0**-100


class Port(ABC):
    def __init__(self, kind: Kind, declared: options.Options) -> None:
        self.kind, self._options = kind, declared
        self._layouts: Sequence[str | None] = (declared.get("data_layout"), declared.get("scale_layout"))

    @abstractmethod
    def call(self, case: Case) -> Call:
        """Raises InputError unless the case holds what it should, since a saved one may have been edited."""

    @abstractmethod
    def read(self, case: Case, outputs: Outputs) -> Trial | Cause:
        """The trial, or why the outputs cannot be read as one."""

    @abstractmethod
    def blank(self, case: Case) -> Trial:
        """The trial for a call that gave nothing."""

    @abstractmethod
    def expected(self, trial: Trial, verdict: Verdict, free: Array, free_scales: Array) -> list[Expected | None]:
        """The right outputs, as the subject would return them."""

    def beside_values(self, case: Case, outputs: Outputs) -> list[Cause]:
        """What is wrong with readable outputs and is no part of the trial."""
        return []

    def _tensor_scale(self, case: Case) -> dict[str, Argument]:
        if not self.kind.is_nvfp4 or options.returns_tensor_scale(self._options):
            return {}
        factor = required(case, "tensor_scale", ["float32"], ())
        if not 0 < factor < np.inf:
            raise InputError(f"tensor_scale: expected a positive, finite number, got {factor}")
        return {"tensor_scale": Operand("tensor_scale", factor, viewable=False)}

    def _trial(self, dtype: np.dtype[np.generic], given: Array, scales: Array | None, actual: Array, g: float) -> Trial:
        blocks = in_blocks(given, self.kind.width)
        scales = np.zeros(blocks.shape[:2], np.uint8) if scales is None else scales
        returned = in_blocks(actual, self.kind.width)
        divides = options.divides(self._options)
        return Trial(self.kind, dtype, blocks, scales[..., None], returned, given.shape[1], g, divides)


def _factor(case: Case) -> float:
    return float(case.arrays.get("tensor_scale", 1.0))


def required(case: Case, name: str, dtypes: Sequence[str], shape: tuple[int, ...] | None = None) -> Array:
    """One array of a case: of this shape, or else a matrix that is not empty."""
    array = case.arrays.get(name)
    if array is None:
        raise InputError(f"{name}: it is missing")
    if array.dtype.name not in dtypes:
        raise InputError(f"{name}: expected {' or '.join(dtypes)}, got {array.dtype}")
    if array.shape != shape if shape is not None else array.ndim != 2 or not array.size:
        raise InputError(
            f"{name}: expected {'a matrix that is not empty' if shape is None else f'shape {shape}'}, got {array.shape}"
        )
    return array


def _stored(plain: Array, layout: str | None) -> Array:
    return mxref.swizzle(plain, layout) if layout else plain


def wrong_count(outputs: Outputs, names: Sequence[str]) -> Cause:
    wanted = f"one tensor, the {names[0]}," if len(names) == 1 else f"({', '.join(names)})"
    returned = "one tensor" if len(outputs) == 1 else f"{len(outputs)} tensors"
    hint = ' If the third is its own tensor scale, declare tensor_scale="returned".' * (
        len(outputs) == len(names) + 1 == 3
    )
    return cause("wrong-count", f"It returns {returned} where {wanted} is expected.{hint}")


def not_bytes(name: str, output: Array) -> Cause:
    hint = "view or convert the codes, not their values, to uint8"
    return cause("wrong-dtype", f"It returns {name} as {output.dtype}, where one byte each is expected: {hint}.")


def _wrong_shape(name: str, found: tuple[int, ...], wanted: tuple[int, ...], unpacked: tuple[int, ...] = ()) -> Cause:
    hint = ""
    if found == wanted[::-1]:
        hint = " That is the transpose."
    elif found == unpacked:
        hint = " Pack two codes into each byte."
    elif np.prod(found) == np.prod(wanted):
        hint = " The size is right: reshape it."
    elif name == "scales":
        sizes = {layout: mxref.swizzled_shape(layout, wanted) for layout in mxref.LAYOUTS if "scale" in layout}
        if fitting := [layout for layout, shape in sizes.items() if np.prod(shape) == np.prod(found)]:
            hint = (
                f' If they are swizzled, declare it, as in scale_layout="{max(fitting, key=lambda n: "black" in n)}".'
            )
    return cause("wrong-shape", f"It returns {name} of shape {found}, where {wanted} is expected.{hint}")


class NarrowingPort(Port):
    def call(self, case: Case) -> Call:
        return Call((Operand("x", required(case, "x", list(FLOATS))),), self._tensor_scale(case))

    def read(self, case: Case, outputs: Outputs) -> Trial | Cause:
        x, kind = case.arrays["x"], self.kind
        names = ["data", "scales"] if kind.format else ["codes"]
        names += ["tensor scale"] * options.returns_tensor_scale(self._options)
        if len(outputs) != len(names):
            return wrong_count(outputs, names)
        plain = self._plain(x, outputs, names)
        if isinstance(plain, Cause):
            swapped = kind.format and not isinstance(self._plain(x, (*outputs[1::-1], *outputs[2:]), names), Cause)
            return cause("outputs-swapped", "It returns (scales, data): swap them.") if swapped else plain
        codes = kind.unpack(plain[0])[:, : x.shape[1]]
        if kind.element.name == "int4" and outputs[0].dtype == np.int8:
            codes = np.where(codes >= 0xF8, codes & 0x0F, codes)
        factor = float(outputs[2].reshape(())) if len(outputs) == 3 else _factor(case)
        with np.errstate(invalid="ignore"):
            given = x.astype(np.float32, copy=False)
        trial = self._trial(x.dtype, given, plain[1] if kind.format else None, codes, factor)
        return self._free(trial) if len(outputs) == 3 and self._is_unscalable(given, factor) else trial

    def blank(self, case: Case) -> Trial:
        x = case.arrays["x"]
        scales = np.zeros(self.kind.scales_shape(*x.shape), np.uint8) if self.kind.format else None
        with np.errstate(invalid="ignore"):
            given = x.astype(np.float32)
        own = options.returns_tensor_scale(self._options)
        factor = self._own_factor(given) if own else _factor(case)
        return self._trial(x.dtype, given, scales, np.zeros(x.shape, np.uint8), factor)

    def expected(self, trial: Trial, verdict: Verdict, free: Array, free_scales: Array) -> list[Expected | None]:
        kind = self.kind
        codes = np.ascontiguousarray(trial.matrix(verdict.values))
        loose = np.where(trial.matrix(free), np.uint8(1), np.uint8(0))
        pairs = [(kind.pack(codes & 0x0F if kind.is_packed else codes), kind.pack(loose))]
        pairs += [(verdict.scales[..., 0], free_scales[..., 0].astype(np.uint8))] if kind.format else []
        expected: list[Expected | None] = [
            Expected(_stored(values, layout), _stored(mask, layout) == 0 if mask.any() else None)
            for (values, mask), layout in zip(pairs, self._layouts, strict=False)
        ]
        if options.returns_tensor_scale(self._options):
            own = np.array([self._own_factor(trial.given)], np.float32)
            expected.append(Expected(own, tolerance=own * 2.0**-7) if trial.given.any() else None)
        return expected

    def beside_values(self, case: Case, outputs: Outputs) -> list[Cause]:
        x, causes = case.arrays["x"], []
        for name, output, shape, layout in zip(
            ("data", "scales"), outputs, self._shapes(x), self._layouts, strict=False
        ):
            if layout and output.view(np.uint8).ravel()[mxref.padding_mask(layout, shape).ravel()].any():
                causes.append(cause("padding-nonzero", f"The padding of the swizzled {name} is not zero."))
        if self.kind.is_packed and x.shape[1] % 2 and not self._layouts[0]:
            last = outputs[0].view(np.uint8)[:, -1]
            scaled = mxref.decode(outputs[1].view(np.uint8), self.kind.scale)[:, -1] > 0 if not self._layouts[1] else 0
            if ((last > 0x0F) if self._options.get("exact") else (last & 0x70 > 0) & scaled).any():
                causes.append(cause("padding-nonzero", "The spare nibble after a row of odd length is not zero."))
        if len(outputs) == 3:
            causes += self._check_factor(x, float(outputs[2].reshape(())))
        return causes

    def _shapes(self, x: Array) -> list[tuple[int, int]]:
        return [self.kind.data_shape(*x.shape), self.kind.scales_shape(*x.shape)][: 2 if self.kind.format else 1]

    def _plain(self, x: Array, outputs: Outputs, names: Sequence[str]) -> list[Array] | Cause:
        plain = []
        for name, output, shape, layout in zip(names, outputs, self._shapes(x), self._layouts, strict=False):
            if output.dtype.itemsize != 1:
                return not_bytes(name, output)
            stored = mxref.swizzled_shape(layout, shape) if layout else shape
            if output.size != np.prod(stored) or not (layout or output.shape == shape):
                return _wrong_shape(
                    f"{layout} {name}" if layout else name, output.shape, stored, x.shape * (name == "data")
                )
            data = output.view(np.uint8)
            plain.append(mxref.unswizzle(data.ravel(), layout, shape) if layout else data)
        if len(outputs) == 3 and outputs[2].size != 1:
            return cause("wrong-shape", f"It returns a tensor scale of shape {outputs[2].shape}, not one number.")
        if len(outputs) == 3 and outputs[2].dtype not in FLOATS.values():
            return cause("wrong-dtype", f"It returns the tensor scale as {outputs[2].dtype}, not float32.")
        return plain

    def _own_factor(self, x: Array) -> float:
        amax = float(np.abs(x).max(where=np.isfinite(x), initial=0))
        factor = (NVFP4_RANGE / amax if options.divides(self._options) else amax / NVFP4_RANGE) if amax else 1
        return float(np.float32(np.clip(factor, 2.0**-149, np.finfo(np.float32).max)))

    def _is_unscalable(self, x: Array, factor: float) -> bool:
        """Whether the tensor scale lawfully spoils the tensor: it passes a NaN or Inf on, or float32 cannot hold it."""
        if self._options.get("exact"):
            return False
        amax = np.abs(x).max()
        return bool(0 < amax < _LEAST_AMAX or not (np.isfinite(amax) or 0 < factor < np.inf))

    def _free(self, trial: Trial) -> Trial:
        """A trial that any result passes."""
        zeros = np.zeros((len(trial.given), trial.length), np.uint8)
        return self._trial(trial.dtype, zeros.astype(np.float32), np.zeros_like(trial.scales[..., 0]), zeros, 1.0)

    @np.errstate(all="ignore")
    def _check_factor(self, x: Array, factor: float) -> list[Cause]:
        given = x.astype(np.float32)
        wanted = self._own_factor(given)
        if self._is_unscalable(given, factor):
            return []
        if not given.any():
            # Zeros times anything finite are zeros.
            lawful = (factor > 0) if options.divides(self._options) else np.isfinite(factor)
        else:
            lawful = abs(factor - wanted) <= wanted * 2.0**-21 or factor == through(np.array(wanted), x.dtype.name)
        summary = f"It returns the tensor scale {number_text(factor)}, where {number_text(wanted)} is expected."
        return [] if lawful else [cause("tensor-scale-choice", summary)]


class WideningPort(Port):
    def call(self, case: Case) -> Call:
        codes, name = required(case, "codes", ["uint8"]), case.params.get("dtype")
        if not isinstance(name, str) or name not in FLOATS:
            raise InputError(f"dtype: expected one of {', '.join(FLOATS)}, got {name!r}")
        if codes.max() >> self.kind.element.bits:
            raise InputError(f"codes: expected {self.kind.element.name} codes, one per byte; got {codes.max()}")
        dtype = DType(name)
        if not self.kind.format:
            return Call((Operand("codes", codes), dtype))
        plain = (self.kind.pack(codes), required(case, "scales", ["uint8"], self.kind.scales_shape(*codes.shape)))
        data, scales = (
            Operand(name, _stored(array, layout), viewable=not layout)
            for name, array, layout in zip(("data", "scales"), plain, self._layouts, strict=True)
        )
        shape = {"rows": len(codes), "k": codes.shape[1]} if self._options.get("pass_shape") else {}
        return Call((data, scales, dtype), {**self._tensor_scale(case), **shape})

    def read(self, case: Case, outputs: Outputs) -> Trial | Cause:
        codes, dtype = case.arrays["codes"], FLOATS[case.params["dtype"]]
        if len(outputs) != 1:
            return wrong_count(outputs, ["values"])
        if outputs[0].dtype != dtype:
            hint = "Convert the result, or list only the dtypes that it makes in dtypes=."
            return cause("wrong-dtype", f"It returns {outputs[0].dtype} when asked for {dtype}. {hint}")
        if outputs[0].shape != codes.shape:
            return _wrong_shape("values", outputs[0].shape, codes.shape)
        with np.errstate(invalid="ignore"):
            values = outputs[0].astype(np.float32, copy=False)
        return self._trial(dtype, codes, case.arrays.get("scales"), values, _factor(case))

    def blank(self, case: Case) -> Trial:
        codes, dtype = case.arrays["codes"], FLOATS[case.params["dtype"]]
        return self._trial(dtype, codes, case.arrays.get("scales"), np.ones(codes.shape, np.float32), _factor(case))

    def expected(self, trial: Trial, verdict: Verdict, free: Array, free_scales: Array) -> list[Expected | None]:
        with np.errstate(invalid="ignore"):
            values = trial.matrix(verdict.values).astype(trial.dtype)
        return [Expected(values, ~trial.matrix(free) if free.any() else None)]
