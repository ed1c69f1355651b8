"""The formula stage: from a case to the bounds of each output, under a kernel's roundings and some bugs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from conformance._core.bug import Bug, Steps
from conformance._core.case import Array, Case
from conformance._core.errors import InputError
from conformance._core.kind import Kind
from conformance._core.numbers import FLOAT32, FLOATS, in_blocks, in_rows, quietly, widen
from conformance._core.operation import Level, Operation, Stage
from conformance._core.parameter import Parameter
from conformance._core.signature import Signature
from conformance._core.tensor import Tensor
from conformance._intervals import Bounds, Precision
from conformance._stages.dequantize.model import decode, fetch
from conformance._stages.formula import bugs as common_bugs
from conformance._stages.formula.carriers import Carrier
from conformance._stages.formula.cases import FormulaCases
from conformance._stages.formula.evaluation import Evaluation, Request, Rounding

# Every combination of them may have to be tried.
_MOST_SITES = 7
_NARROW = ("bfloat16", "float16")


@dataclass(eq=False)
class Formula(Stage):
    """Its steps: for each coded input, tensor and the dequantize stage's; inputs; outputs; the rounding stage's.

    A bug's `choices` are keyword arguments of the reference. `casts` holds, for each output that is codes, the
    operation that makes them from floats.
    """

    signature: Signature
    reference: Callable[[Request], Evaluation]
    casts: Mapping[str, Operation]
    precision: Precision
    own_bugs: Sequence[Bug] = ()
    # By output, dtype and admitted sizes, as far as they have been looked for.
    carriers: dict[object, Carrier | None] = field(default_factory=dict)

    def connect(self, ask: Callable[[Any], Any]) -> None:
        if self.reference is absent:
            self.reference = ask

    def cases(self, operation: Operation, dialect: Any, level: Level) -> FormulaCases:
        return FormulaCases(operation, self, level)

    def bugs(self) -> Sequence[Bug]:
        return self._bugs

    @cached_property
    def _bugs(self) -> list[Bug]:
        return [*self.own_bugs, *common_bugs.of_any_formula(self.signature)]

    def bounds(self, case: Case, rounding: Rounding = Rounding(), bugs: Sequence[Bug] = ()) -> list[Bounds]:  # noqa: B008
        """Of each output, before it is quantized or rounded to its dtype."""
        steps = Steps(Kind.of_numbers("float32"), FLOAT32, bugs)
        read = {each.name: self._read(each, case, rounding, bugs) for each in self.signature.inputs}
        inputs = steps.step("inputs", read)
        choices = {name: value for bug in bugs for name, value in bug.choices.items()}
        request = Request(list(inputs.values()), rounding, steps.step("precision", self.precision), choices)
        outputs = steps.step("outputs", self._named(self.reference(request).outputs, case))
        return [
            rounding.apply(_site_before(each), outputs[each.name]) if each.kind else outputs[each.name]
            for each in self.signature.outputs
        ]

    @quietly
    def _read(self, parameter: Parameter, case: Case, rounding: Rounding, bugs: Sequence[Bug]) -> Bounds | Array:
        array, kind = case.arrays[parameter.key], parameter.kind
        if kind is None or array.dtype in FLOATS.values():
            return Bounds.of(widen(array))
        if parameter.holds_integers:
            return array.astype(np.int64)
        tensor = Steps(kind, FLOAT32, bugs, parameter.name).step("tensor", parameter.tensor(case))
        values = _misread(tensor, parameter.name, bugs) if bugs and array.ndim > 1 else tensor.values()
        bounds = Bounds.of(values)
        if tensor.tensor_scale is not None:
            # Two scales are two steps.
            error = np.where(np.frexp(tensor.tensor_scale)[0] == 0.5, 0.0, 2.0**-23)[..., None, None] * np.abs(values)
            bounds = Bounds(bounds.low - error, bounds.high + error)
        is_summed = not any(each.axis(dim) for dim in (parameter.dims or ())[-1:] for each in self.signature.outputs)
        if kind.has_zero_point and is_summed and _site_after(parameter) not in rounding.sites:
            # A kernel may take the zero point from a block's sum, in which its error grows with each term.
            offsets = np.abs(tensor.with_codes(np.zeros_like(tensor.codes)).values())
            error = np.nan_to_num(offsets) * min(kind.block, tensor.k) * 2.0**-21
            bounds = Bounds(bounds.low - error, bounds.high + error)
        return rounding.apply(_site_after(parameter), bounds)

    def _named(self, outputs: Sequence[Bounds], case: Case) -> dict[str, Bounds]:
        declared, sizes = self.signature.outputs, self.signature.sizes(case)
        if len(outputs) != len(declared):
            names = ", ".join(each.name for each in declared)
            raise InputError(
                f"the reference returns {len(outputs)} values, and `outputs` lists {len(declared)}: {names}"
            )
        for parameter, bounds in zip(declared, outputs, strict=True):
            if bounds.low.shape != (shape := tuple(sizes[name] for name in parameter.dims or ())):
                raise InputError(
                    f"the reference returns {parameter.name} with shape {bounds.low.shape}, and `outputs` gives it "
                    f"[{', '.join(parameter.dims or ())}], which is {shape} here"
                )
        return {parameter.name: bounds for parameter, bounds in zip(declared, outputs, strict=True)}

    # Roundings

    def sites(self, case: Case) -> tuple[str, ...]:
        """The names of the values that a kernel may round, in the order of the computation."""
        inputs = [self._read(each, case, Rounding(), ()) for each in self.signature.inputs]
        sites = (
            *(_site_after(each) for each in self.signature.inputs if _has_long_values(each)),
            *self.reference(Request(inputs, Rounding(), self.precision)).sites,
            *(_site_before(each) for each in self.signature.outputs if each.kind),
        )
        if len(sites) > _MOST_SITES:
            raise InputError(f"at most {_MOST_SITES} values may be rounded, and here these may: {', '.join(sites)}")
        return sites

    def narrow_dtypes(self, case: Case) -> tuple[str, ...]:
        """What the kernel's 16-bit dtype may be: that of its inputs, or either if none tells."""
        held = {case.arrays[each.key].dtype.name for each in self.signature.inputs}
        if held.isdisjoint(_NARROW) and self.signature.dtype(case) is None:
            return _NARROW
        return tuple(name for name in _NARROW if name in held)


def absent(request: Request) -> Evaluation:
    """Stands for a user's reference, until the stage is connected to the worker that has it."""
    raise InputError("the reference of this operation is in the user's file, which has not been loaded")


def _site_before(output: Parameter) -> str:
    return f"{output.name} before its cast" if output.prefix else "result"


def _site_after(coded: Parameter) -> str:
    return f"dequantized {coded.name}"


def _has_long_values(parameter: Parameter) -> bool:
    """Whether an element times its scales can have more bits than a 16-bit dtype."""
    kind = parameter.kind
    return kind is not None and (kind.has_tensor_scale or kind.has_wide_scales)


def _misread(tensor: Tensor, name: str, bugs: Sequence[Bug]) -> Array:
    """The values that a kernel with these bugs of the dequantize stage works on."""
    if tensor.codes.ndim > 2:
        return np.stack([_misread(tensor.take(-tensor.codes.ndim, i), name, bugs) for i in range(len(tensor.codes))])
    kind, steps = tensor.kind, Steps(tensor.kind, FLOAT32, bugs, name)
    codes = in_blocks(tensor.codes, kind.width)
    scales = tensor.per_run(tensor.scales) if kind.scaled else np.zeros(codes.shape[:2], np.uint8)
    zero_points = None if tensor.zero_points is None else tensor.per_run(tensor.zero_points)[..., None]
    element, factor = decode(steps, *fetch(steps, codes, scales[..., None]), zero_points)
    values = in_rows(steps.step("product", element * factor), tensor.k)
    return values if tensor.tensor_scale is None else values * steps.step("tensor_scale", tensor.tensor_scale)
